"""Triton's generate extension: a JSON object whose keys name the inputs, and replies of the same form."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from asyncflow.frontend.interface import Port
from asyncflow.ir import Array
from asyncflow.serving.models.contract import Contract
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.open_inference import inferring
from asyncflow.serving.refusals import Refusal
from asyncflow.serving.transport.json_tensors import array_from_json, dump, json_ready, parse_object


async def generate(inference: Inference, body: bytes) -> bytes:
    return await inferring.infer(inference, await inference.read(len(body), _read, body), _write)


async def generate_stream(
    inference: Inference, body: bytes, send: Callable[[bytes], Awaitable[None]]
) -> None:
    """A function that never emits has its results as the one event."""
    asked = await inference.read(len(body), _read, body)
    if inferring.is_decoupled(inference, asked):
        await inferring.stream(inference, asked, _write, send)
    else:
        await inference.timing.within(send(await inferring.infer(inference, asked, _write)))


def _read(contract: Contract, body: bytes) -> inferring.Asked:
    """As in Triton, a key is at the top or under `parameters`, and is a parameter unless it is an input."""
    fields = parse_object(body)
    nested = fields.pop("parameters") if type(fields.get("parameters")) is dict else {}
    for name in fields.keys() & nested.keys():
        raise Refusal(f"{name!r:.80} is given both at the top and under 'parameters'")
    fields |= nested
    ports = contract.ports(inferring.parameter(fields, "signature_name", str)).inputs
    inputs = [(name, _tensor(fields.pop(name), port)) for name, port in ports.items() if name in fields]
    id = (inferring.parameter(fields, "id", str) or "").encode(errors="replace").decode()
    parameters = {name: fields.get(name) for name in ("signature_name", "timeout")}
    return inferring.asked(contract, inputs, [], parameters, id, is_always_raw=False)


def _tensor(value: Any, port: Port) -> Array:
    """A lone value or a flat list takes the input's rank. The last free size then holds what is left over."""
    array, sizes = array_from_json(value, port.spec.dtype, port.name), port.spec.shape
    if sizes is None or array.ndim > 1 or array.ndim == len(sizes):
        return array
    shape = [size if isinstance(size, int) else 1 for size in sizes]
    for axis in [axis for axis, size in enumerate(sizes) if not isinstance(size, int)][-1:]:
        shape[axis] = array.size // max(math.prod(shape), 1)
    if math.prod(shape) != array.size:
        raise Refusal(f"input '{port.name}' is {port.type}, which {array.size} values don't fill")
    return array.reshape(shape)


def _write(head: dict[str, str], outputs: list[inferring.Output]) -> bytes:
    """As in Triton, an output is flat, and one element stands alone."""
    fields = dict[str, Any]()
    for name, array, *_ in outputs:
        try:
            fields[name] = json_ready(array.reshape(() if array.size == 1 else -1), name, bytes.decode)
        except UnicodeDecodeError:
            raise Refusal(f"output '{name}' is not UTF-8 text; ask for it over gRPC") from None
    return dump(head | fields)
