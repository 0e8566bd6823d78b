"""What the protocol's calls do. Replies are dicts, which serve as JSON and as a message's fields alike."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import asyncflow
from asyncflow.frontend.interface import Port, check_names
from asyncflow.ir import STRING, Array
from asyncflow.serving.models.batching import Batcher
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.versions import Version
from asyncflow.serving.open_inference.tensors import DATATYPES
from asyncflow.serving.refusals import Code, Refusal

Parameters: TypeAlias = Mapping[str, Any]

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
]
_STATES = {"AVAILABLE": "READY", "END": "UNAVAILABLE"}


def version_number(version: str | None) -> int | None:
    if version and not re.fullmatch("[0-9]{1,19}", version):
        raise Refusal(f"there is no version {version!r:.40}: versions are numbers", Code.NOT_FOUND)
    return int(version) if version else None


def server_metadata() -> dict[str, Any]:
    return {"name": "asyncflow", "version": asyncflow.__version__, "extensions": _EXTENSIONS}


def is_ready(repository: Repository, name: str, version: str | None) -> bool:
    try:
        repository.model(name).find(version_number(version))
    except Refusal:
        return False
    return not repository.draining


def model_metadata(repository: Repository, name: str, version: str | None) -> dict[str, Any]:
    model = repository.model(name)
    found = model.find(version_number(version))
    interface = found.batcher(None).interface

    def described(port: Port) -> dict[str, Any]:
        return {
            "name": port.name,
            "datatype": DATATYPES.get(port.spec.dtype, "INVALID"),
            "shape": _shape(port),
        }

    return {
        "name": name,
        "versions": [str(number) for number in ([found.number] if version else sorted(model.versions))],
        "platform": found.platform,
        "inputs": [described(port) for port in interface.inputs.values()],
        "outputs": [described(port) for port in interface.outputs.values()],
    }


def model_config(repository: Repository, name: str, version: str | None) -> dict[str, Any]:
    """In Triton's terms, a model with a `max_batch_size` leaves the rows out of its `dims`."""
    found = repository.model(name).find(version_number(version))
    batcher = found.batcher(None)
    batches = batcher.merges and not batcher.interface.shared_inputs

    def described(port: Port) -> dict[str, Any]:
        datatype = DATATYPES.get(port.spec.dtype, "INVALID").replace("BYTES", "STRING")
        return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": _shape(port)[batches:]}

    return {
        "name": name,
        "platform": found.platform,
        "backend": "asyncflow",
        "max_batch_size": found.settings.max_batch_size if batches else 0,
        "input": [
            described(port) | {"optional": port.optional} for port in batcher.interface.inputs.values()
        ],
        "output": [described(port) for port in batcher.interface.outputs.values()],
    }


def _shape(port: Port) -> list[int]:
    shape = (None,) if port.spec.shape is None else port.spec.shape
    return [size if isinstance(size, int) else -1 for size in shape]


def index(repository: Repository, only_ready: bool) -> list[dict[str, str]]:
    return [
        {
            "name": name,
            "version": str(status.number),
            "state": _STATES.get(status.state, status.state),
            "reason": status.error or ("unloaded" if status.state == "END" else ""),
        }
        for name, model in sorted(repository.models.items())
        for status in reversed(model.statuses())
        if status.state == "AVAILABLE" or not only_ready
    ]


async def load(repository: Repository, name: str, parameters: Parameters) -> None:
    if parameters:
        message = "a load call can't carry a config or files. Put the model in the repository"
        raise Refusal(message, Code.PERMISSION_DENIED)
    await repository.load(name)


def batcher_for(version: Version, parameters: Parameters) -> Batcher:
    return version.batcher(parameter(parameters, "signature_name", str))


async def infer(
    version: Version,
    inputs: Sequence[tuple[str, Array]],
    wanted: Sequence[tuple[str, Parameters]],
    parameters: Parameters,
    timeout: float | None = None,
) -> list[tuple[str, Array, Parameters]]:
    """The outputs that were asked for, in order, each with the parameters that it was asked for with."""
    batcher, named = batcher_for(version, parameters), dict(inputs)
    if len(named) < len(inputs) or len(dict(wanted)) < len(wanted):
        raise Refusal("an input or an output is named twice")
    check_names(batcher.interface.inputs, named)
    for name, options in wanted:
        refuse_shared_memory(options)
        parameter(options, "classification", int)
        if name not in batcher.interface.outputs:
            known = ", ".join(batcher.interface.outputs)
            raise Refusal(f"there is no output {name!r:.80}. The outputs are: {known}")
    if microseconds := parameter(parameters, "timeout", int):
        timeout = min(microseconds / 1e6, version.settings.timeout if timeout is None else timeout)
    outputs = await batcher.run(named, timeout)
    return [
        (name, _classified(name, outputs[name], options.get("classification")), options)
        for name, options in wanted or [(name, {}) for name in outputs]
        if name in outputs
    ]


def parameter(parameters: Parameters, name: str, kind: Any) -> Any:
    value: Any = parameters.get(name)
    if value is not None and (type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**64)):
        expected = {int: "an integer, 0 or more", bool: "true or false", str: "text"}[kind]
        raise Refusal(f"parameter '{name}' must be {expected}")
    return value


def refuse_shared_memory(parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise Refusal("shared memory is not supported; send the tensors themselves", Code.UNIMPLEMENTED)


def _classified(name: str, scores: Array, count: int | None) -> Array:
    """The classification extension: each row's largest values, as `value:index`."""
    if not count:
        return scores
    if scores.dtype == STRING or not scores.size:
        raise Refusal(f"output '{name}' has no scores to classify")
    rows = scores.reshape(len(scores) if scores.ndim > 1 else 1, -1)
    best = np.argsort(-rows.astype(np.float64), kind="stable")[:, :count]
    spell = str if scores.dtype.kind in "iu" else lambda value: f"{float(value):f}"
    texts = np.array(
        [[f"{spell(row[at])}:{at}".encode() for at in top] for row, top in zip(rows, best)], STRING
    )
    return texts if scores.ndim > 1 else texts[0]
