"""What an inference request asks for, and the outputs that answer it, over REST and gRPC alike."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from asyncflow.frontend.interface import check_names
from asyncflow.ir import STRING, Array
from asyncflow.serving.models.batching import Batcher
from asyncflow.serving.models.contract import Contract
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.merging import Tensors
from asyncflow.serving.models.triton_config import Config
from asyncflow.serving.refusals import Code, Refusal

T = TypeVar("T")
Parameters: TypeAlias = Mapping[str, Any]


class Wanted(NamedTuple):
    is_raw: bool
    # How many of the largest values to give in its place, or 0.
    classes: int


@dataclass(slots=True)
class Asked:
    signature: str
    inputs: Tensors
    # In the order asked for.
    outputs: dict[str, Wanted]
    timeout: float | None
    id: str
    # Whether a stream of replies is to end with an empty one.
    wants_end: bool


class Output(NamedTuple):
    name: str
    array: Array
    wanted: Wanted
    has_rows: bool
    labels: Sequence[bytes]

    def tensor(self) -> Array:
        """The classification extension gives the largest as `value:index[:label]`: of each row, or of all."""
        scores, count = self.array, self.wanted.classes
        if not count:
            return scores
        if scores.dtype == STRING or not scores.size:
            raise Refusal(f"output '{self.name}' has no scores to classify")
        by_row = self.has_rows and scores.ndim > 0
        rows = scores.reshape(len(scores) if by_row else 1, -1)
        best = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count]
        spell = str if scores.dtype.kind in "iu" else lambda value: f"{float(value):f}"

        def text(value: Any, at: int) -> bytes:
            return b":".join([f"{spell(value)}:{at}".encode(), *self.labels[at : at + 1]])

        texts = np.array([[text(row[at], at) for at in top] for row, top in zip(rows, best)], STRING)
        return texts if by_row else texts[0]


Writer: TypeAlias = Callable[[dict[str, str], list[Output]], T]


def asked(
    contract: Contract,
    inputs: Sequence[tuple[str, Array]],
    outputs: Sequence[tuple[str, Parameters]],
    parameters: Parameters,
    id: str,
    is_always_raw: bool,
) -> Asked:
    ports, named = contract.ports(parameter(parameters, "signature_name", str)), dict(inputs)
    if len(named) < len(inputs) or len(dict(outputs)) < len(outputs):
        raise Refusal("an input or an output is named twice")
    check_names(ports.inputs, named)
    wanted, all_raw = {}, parameter(parameters, "binary_data_output", bool)
    known = [*ports.outputs, *(name for name in ports.emitted if name not in ports.outputs)]
    for name, options in outputs or [(name, {}) for name in known]:
        refuse_shared_memory(options)
        if name not in known:
            raise Refusal(f"there is no output {name!r:.80}. The outputs are: {', '.join(known)}")
        is_raw = parameter(options, "binary_data", bool)
        is_raw = is_always_raw or bool(all_raw if is_raw is None else is_raw)
        wanted[name] = Wanted(is_raw, parameter(options, "classification", int) or 0)
    microseconds = parameter(parameters, "timeout", int)
    wants_end = bool(parameter(parameters, "triton_enable_empty_final_response", bool))
    return Asked(ports.signature, named, wanted, microseconds / 1e6 if microseconds else None, id, wants_end)


async def infer(inference: Inference, request: Asked, write: Writer[T]) -> T:
    inference.timing.shorten(request.timeout)
    return await reply(inference, request, await inference.run(request.signature, request.inputs), write)


def is_decoupled(inference: Inference, request: Asked) -> bool:
    return inference.version.signatures[request.signature].interface.emits


async def stream(
    inference: Inference, request: Asked, write: Writer[T], send: Callable[[T], Awaitable[None]]
) -> None:
    """Sends a reply for each value that the function emits."""

    async def deliver(arrays: Tensors) -> None:
        await send(await reply(inference, request, arrays, write))

    inference.timing.shorten(request.timeout)
    await inference.stream(request.signature, request.inputs, deliver)


async def reply(inference: Inference, request: Asked, arrays: Tensors, write: Writer[T]) -> T:
    version = inference.version
    batcher, config = version.signatures[request.signature], version.config
    outputs = [
        Output(
            name,
            arrays[name],
            wanted,
            bool(wanted.classes) and _has_rows(batcher, config),
            config.labels.get(name, ()),
        )
        for name, wanted in request.outputs.items()
        if name in arrays
    ]
    head = {"model_name": version.name, "model_version": str(version.number)}
    listed, raw = list[Array](), list[Array]()
    for output in outputs:
        (raw if output.wanted.is_raw and not output.wanted.classes else listed).append(output.array)
    return await inference.write(
        listed, raw, write, head | {"id": request.id} if request.id else head, outputs
    )


def _has_rows(batcher: Batcher, config: Config) -> bool:
    """Unless it is told, Triton takes a model to batch if every input and output has a free first size."""
    if config.max_batch_size is not None or config.steps:
        return bool(config.max_batch_size)
    ports = (*batcher.interface.inputs.values(), *batcher.interface.outputs.values())
    shapes = [port.spec.shape for port in ports if not port.optional]
    return batcher.merges or all(
        shape is None or (shape and not isinstance(shape[0], int)) for shape in shapes
    )


def parameter(parameters: Parameters, name: str, kind: Any) -> Any:
    value: Any = parameters.get(name)
    if value is not None and (type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**64)):
        expected = {int: "an integer, 0 or more", bool: "true or false", str: "text"}[kind]
        raise Refusal(f"parameter '{name}' must be {expected}")
    return value


def refuse_shared_memory(parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise Refusal("shared memory is not supported; send the tensors themselves", Code.UNIMPLEMENTED)
