"""The protocol's REST routes, under /v2, with binary tensors."""

import math
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from asyncflow.ir import STRING, Array
from asyncflow.serving.children import COPY_DISCOUNT, LIGHT
from asyncflow.serving.models.contract import Contract, Ports
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.open_inference import calls, generating, inferring, tensors
from asyncflow.serving.refusals import Code, Refusal
from asyncflow.serving.transport.budget import Allowance
from asyncflow.serving.transport.http import EventStream, Request, Response, json_response
from asyncflow.serving.transport.json_tensors import array_from_json, dump, field_of, json_ready, parse_object

_POSTED = ("/infer", "/generate", "/generate_stream")
_MODEL_ROUTE = re.compile(
    rf"/v2/models/([^/]+)(?:/versions/([^/]+))?(|/ready|/config|/stats|{'|'.join(_POSTED)})"
)
_CONTROL_ROUTE = re.compile(r"/v2/repository/models/([^/]+)/(load|unload)")
_UNSUPPORTED_ROUTE = re.compile(r"/v2/(?:.*/)?(trace|logging|(?:system|cuda)sharedmemory)\b.*")
_DESCRIPTIONS = {"": calls.model_metadata, "/config": calls.model_config, "/stats": calls.statistics}
_JSON_LENGTH = b"inference-header-content-length"


async def respond(repository: Repository, request: Request) -> Response | EventStream:
    path = request.path.removesuffix("/")
    if path == "/v2/models/stats" and "stats" not in repository.models:
        return await _about_model(repository, request, None, None, "/stats")
    if match := _MODEL_ROUTE.fullmatch(path):
        return await _about_model(repository, request, *match.groups())
    if path in ("/v2", "/v2/health/live", "/v2/health/ready"):
        request.require_method("GET")
        if path == "/v2":
            return json_response(calls.server_metadata())
        ready = repository.ready
        return json_response({"live": True, "ready": ready}, 200 if ready or path.endswith("live") else 400)
    if path == "/v2/repository/index":
        only_ready = inferring.parameter(await _optional_body(request), "ready", bool)
        return json_response(calls.index(repository, only_ready))
    if match := _CONTROL_ROUTE.fullmatch(path):
        parameters = _parameters(await _optional_body(request))
        await (
            calls.load(repository, match[1], parameters)
            if match[2] == "load"
            else repository.unload(match[1])
        )
        return json_response({})
    if match := _UNSUPPORTED_ROUTE.fullmatch(path):
        raise Refusal(f"Triton's '{match[1]}' extension is not supported; see /metrics", Code.UNIMPLEMENTED)
    raise Refusal(f"nothing is at {path!r:.200}. Try POST /v2/models/NAME/infer", Code.NOT_FOUND)


async def _about_model(repository: Repository, request: Request, *route: Any) -> Response | EventStream:
    name, version, action = route
    request.require_method("POST" if action in _POSTED else "GET")
    if action in _POSTED:
        body = await request.read()
        answering = partial(
            Answering, repository, "v2-rest", request.headers, name, calls.version_number(version)
        )

        async def produce(send: Callable[[bytes], Awaitable[None]]) -> None:
            with answering() as inference:
                await generating.generate_stream(inference, body, send)

        if action == "/generate_stream":
            return EventStream(produce)
        with answering() as inference:
            if action == "/generate":
                response = Response(await generating.generate(inference, body))
            else:
                response = await _infer(inference, body, request.headers.get(_JSON_LENGTH))
            return await request.compressed(response)
    if action == "/ready":
        ready = calls.is_ready(repository, name, version)
        return json_response({"name": name, "ready": ready}, 200 if ready else 400)
    return json_response(_DESCRIPTIONS[action](repository, name, version))


async def _optional_body(request: Request) -> dict[str, Any]:
    request.require_method("POST")
    return parse_object((await request.read()).strip() or b"{}")


async def _infer(inference: Inference, body: bytes, header: bytes | None) -> Response:
    if header is not None and (not re.fullmatch(b"[0-9]{1,19}", header) or int(header) > len(body)):
        raise Refusal(
            f"Inference-Header-Content-Length must be a number from 0 to the body's {len(body)} bytes"
        )
    length = None if header is None else int(header)
    weight: float = len(body)
    if length is not None and length <= LIGHT and not re.search(rb"BYTES|\\u", body[:length]):
        weight = length + (len(body) - length) / COPY_DISCOUNT
    return await inferring.infer(inference, await inference.read(weight, _read, body, length), _write)


def _read(contract: Contract, body: bytes, json_length: int | None) -> inferring.Asked:
    if json_length == 0:
        fields, binary = _bare_tensor(contract.ports(None), body)
    else:
        fields, binary = parse_object(body[:json_length]), memoryview(body)[json_length or len(body) :]
    parameters, id = _parameters(fields), field_of(fields, "id", str, "").encode(errors="replace").decode()
    inputs = _read_inputs(_objects(fields, "inputs", None), binary, contract.max_request_bytes)
    wanted = [(field_of(each, "name", str), _parameters(each)) for each in _objects(fields, "outputs", [])]
    return inferring.asked(contract, inputs, wanted, parameters, id, is_always_raw=False)


def _write(head: dict[str, str], outputs: list[inferring.Output]) -> Response:
    described, raw = list[dict[str, Any]](), list[bytes]()
    for output in outputs:
        name, array = output.name, output.tensor()
        described.append({"name": name, "datatype": tensors.datatype_of(name, array), "shape": array.shape})
        if output.wanted.is_raw:
            raw.append(tensors.to_raw(array))
            described[-1]["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            described[-1]["data"] = _json_data(name, array)
    text = dump({**head, "outputs": described})
    if not raw:
        return Response(text)
    return Response(
        b"".join([text, *raw]), 200, b"application/octet-stream", [(_JSON_LENGTH, b"%d" % len(text))]
    )


def _bare_tensor(signature: Ports, body: bytes) -> tuple[dict[str, Any], memoryview]:
    """The request that a body of one tensor's bytes stands for."""
    ports = signature.required or list(signature.inputs.values())
    if len(ports) != 1 or ports[0].spec.shape is None:
        raise Refusal("a body without JSON needs a model with one input, of known rank")
    name, dtype = ports[0].name, ports[0].spec.dtype
    shape = [size if isinstance(size, int) else 1 for size in ports[0].spec.shape]
    free = [axis for axis, size in enumerate(ports[0].spec.shape) if not isinstance(size, int)]
    if dtype == STRING:
        body = len(body).to_bytes(4, "little") + body
    elif len(free) > 1 + (0 in free):
        raise Refusal(f"input '{name}' has too many free sizes for a body without JSON")
    elif free:
        shape[free[-1]] = len(body) // max(1, math.prod(shape) * dtype.itemsize)
    size = {"binary_data_size": len(body)}
    input = {"name": name, "datatype": tensors.DATATYPES.get(dtype, ""), "shape": shape, "parameters": size}
    return {"inputs": [input], "parameters": {"binary_data_output": True}}, memoryview(body)


def _read_inputs(listed: list[dict[str, Any]], binary: memoryview, limit: int) -> list[tuple[str, Array]]:
    inputs, allowance = [], Allowance(limit)
    for input in listed:
        name, shape, parameters = (
            field_of(input, "name", str),
            field_of(input, "shape", list),
            _parameters(input),
        )
        dtype = tensors.dtype_of(name, field_of(input, "datatype", str))
        if any(type(size) is not int for size in shape):
            raise Refusal(f"the shape of input {name!r:.80} must be a list of integers")
        allowance.spend(name, shape, dtype.itemsize)
        inferring.refuse_shared_memory(parameters)
        size = inferring.parameter(parameters, "binary_data_size", int)
        if (size is None) == (input.get("data") is None):
            raise Refusal(f"input {name!r:.80} needs exactly one of 'data' and 'binary_data_size'")
        if size is None:
            inputs.append((name, tensors.shaped(name, array_from_json(input["data"], dtype, name), shape)))
            continue
        if size > len(binary):
            raise Refusal(f"input {name!r:.80} is said to have {size} bytes, but only {len(binary)} are left")
        # The copy is aligned, which a view after the JSON needn't be.
        inputs.append((name, tensors.from_raw(name, bytes(binary[:size]), dtype, shape)))
        binary = binary[size:]
    if binary:
        raise Refusal(f"{len(binary)} bytes at the end of the body belong to no input")
    return inputs


def _json_data(name: str, array: Array) -> Any:
    try:
        return json_ready(array.ravel(), name, bytes.decode)
    except UnicodeDecodeError:
        raise Refusal(f"output '{name}' is not UTF-8 text; ask for it with binary_data") from None


def _parameters(fields: dict[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = field_of(fields, "parameters", dict, {})
    return parameters


def _objects(fields: dict[str, Any], name: str, default: Any) -> list[dict[str, Any]]:
    items: list[Any] = field_of(fields, name, list, default)
    if any(type(item) is not dict for item in items):
        raise Refusal(f"'{name}' must be a list of objects")
    return items
