"""The calls about the server and its models. Replies are dicts, for JSON and a message's fields alike."""

import re
from collections.abc import Mapping
from typing import Any

import asyncflow
from asyncflow.frontend.interface import Interface, Port
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.open_inference.tensors import DATATYPES
from asyncflow.serving.refusals import Code, Refusal

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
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
        "outputs": [described(port) for port in _outputs(interface).values()],
    }


def model_config(repository: Repository, name: str, version: str | None) -> dict[str, Any]:
    """In Triton's terms, a model with a `max_batch_size` leaves the rows out of its `dims`."""
    found = repository.model(name).find(version_number(version))
    batcher = found.batcher(None)
    rows = found.config.max_batch_size
    if rows is None:
        rows = found.settings.max_batch_size if batcher.merges and not batcher.interface.shared_inputs else 0

    def described(port: Port) -> dict[str, Any]:
        datatype = DATATYPES.get(port.spec.dtype, "INVALID").replace("BYTES", "STRING")
        return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": _shape(port)[bool(rows) :]}

    labelled = {name: tensor.label_file for name, tensor in found.config.outputs.items()}
    return {
        "name": name,
        "platform": found.platform,
        "backend": "asyncflow",
        "max_batch_size": rows,
        "input": [
            described(port) | {"optional": port.optional} for port in batcher.interface.inputs.values()
        ],
        "output": [
            described(port) | ({"label_filename": labelled[name]} if labelled.get(name) else {})
            for name, port in _outputs(batcher.interface).items()
        ],
        **({"model_transaction_policy": {"decoupled": True}} if batcher.interface.emits else {}),
    }


def _outputs(interface: Interface) -> dict[str, Port]:
    """Its results, and then what it only emits."""
    return interface.outputs | interface.emitted | interface.outputs


def _shape(port: Port) -> list[int]:
    shape = (None,) if port.spec.shape is None else port.spec.shape
    return [size if isinstance(size, int) else -1 for size in shape]


def statistics(repository: Repository, name: str | None, version: str | None) -> dict[str, Any]:
    """Of one version, of a model's versions, or of every model's."""
    models = (
        [repository.model(name)] if name else [repository.models[each] for each in sorted(repository.models)]
    )
    versions = [model.versions[number] for model in models for number in sorted(model.versions)]
    if name and (version or not versions):
        versions = [models[0].find(version_number(version))]
    listed = [
        {"name": each.name, "version": str(each.number), **each.statistics.in_tritons_terms()}
        for each in versions
    ]
    return {"model_stats": listed}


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


async def load(repository: Repository, name: str, parameters: Mapping[str, Any]) -> None:
    if parameters:
        message = "a load call can't carry a config or files. Put the model in the repository"
        raise Refusal(message, Code.PERMISSION_DENIED)
    await repository.load(name)
