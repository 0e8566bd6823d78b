"""A call from Python, which joins the server's batches."""

from collections.abc import Iterator, Mapping
from typing import Any

from asyncflow.errors import Error, SignatureError
from asyncflow.frontend.interface import Port, check_names
from asyncflow.ir import Array
from asyncflow.ir.dtypes import conformed
from asyncflow.scopes import setting
from asyncflow.serving import logs
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.refusals import Refusal


async def call(repository: Repository, model: str, given: dict[str, Any]) -> Any:
    try:
        with (
            setting(logs.REQUEST, logs.REQUEST.get() or logs.request_id("")),
            Answering(repository, "python", {}, model) as inference,
        ):
            ports = inference.version.contract.ports(given.pop("signature_name", None))
            values = dict(pair for name in given for pair in _flattened(name, given[name], ports.inputs))
            check_names(ports.inputs, values)
            inputs = {name: _array(value, ports.inputs[name]) for name, value in values.items()}
            interface = inference.version.signatures[ports.signature].interface
            return interface.results_of(await inference.run(ports.signature, inputs))
    except Refusal as refusal:
        error = refusal.__cause__ if isinstance(refusal.__cause__, Error) else refusal
    # The caller is the program itself, so nothing is kept from it.
    raise error


def _flattened(name: str, value: Any, ports: Mapping[str, Port]) -> Iterator[tuple[str, Any]]:
    is_nest = isinstance(value, Mapping | list | tuple) and any(each.startswith(f"{name}.") for each in ports)
    if name in ports or not is_nest:
        yield name, value
        return
    keys = value.keys() if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
    for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value):
        yield from _flattened(f"{name}.{key}", item, ports)


def _array(value: Any, port: Port) -> Array:
    try:
        return conformed(value, port.spec.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise SignatureError(f"input '{port.name}' should be {port.type}: {error}") from None
