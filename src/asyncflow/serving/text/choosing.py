"""These protocols name the model in the body, and know nothing of signatures, so both are worked out."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from asyncflow.frontend.interface import DEFAULT_SIGNATURE, Port
from asyncflow.ir import STRING, Array
from asyncflow.ir.dtypes import dtype_name
from asyncflow.serving.models.contract import Contract, Ports
from asyncflow.serving.models.inference import step
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.timing import Timing
from asyncflow.serving.refusals import Refusal
from asyncflow.serving.transport.http import Request
from asyncflow.serving.transport.json_tensors import field_of, parse_object

T = TypeVar("T")
# A signature's one output that a route can use, or None if the signature doesn't suit the route.
Suits = Callable[[Ports], Port | None]


async def read_body(
    repository: Repository, request: Request, read: Callable[[dict[str, Any], int], T], suits: Suits
) -> tuple[str, T, Timing]:
    """The model's name, and what `read` makes of the body's fields. The only suitable one needs no name."""
    request.require_method("POST")
    body, settings = await request.read(), repository.settings
    timing, arguments = Timing(settings.timeout), (body, read, settings.max_request_bytes)
    name, asked = await step(repository.facilities, timing, "read", len(body), _parsed, arguments)
    if name is None:
        contracts = [model.find().contract for model in repository.models.values() if model.versions]
        names = [each.model for each in contracts if any(map(suits, each.signatures.values()))]
        if len(names) != 1:
            raise Refusal(f"'model' is missing. Those that suit this route are: {', '.join(names) or 'none'}")
        name = names[0]
    return name, asked, timing


def _parsed(body: bytes, read: Callable[[dict[str, Any], int], T], limit: int) -> tuple[str | None, T]:
    fields = parse_object(body)
    return optional(fields, "model", str), read(fields, limit)


def optional(fields: dict[str, Any], name: str, kind: type) -> Any:
    value = None if fields.get(name) is None else field_of(fields, name, kind)
    if type(value) is int and value < 1:
        raise Refusal(f"'{name}' must be 1 or more")
    return value


def suitable(contract: Contract, suits: Suits, needs: str) -> tuple[Ports, Port]:
    found = {name: (ports, port) for name, ports in contract.signatures.items() if (port := suits(ports))}
    if DEFAULT_SIGNATURE in found or len(found) == 1:
        return found.get(DEFAULT_SIGNATURE) or found.popitem()[1]
    if found:
        raise Refusal(f"several signatures of model '{contract.model}' suit this route: {', '.join(found)}")
    offered = "; ".join(
        f"({_listed(ports.required)}) -> {_listed(list(ports.outputs.values()))}"
        for ports in contract.signatures.values()
    )
    raise Refusal(f"this route needs a model with {needs}, but '{contract.model}' has {offered}")


def _listed(ports: list[Port]) -> str:
    return ", ".join(
        f"{each.name}: {dtype_name(each.spec.dtype)}{list(each.spec.shape or ())}" for each in ports
    )


def holds_one_a_row(port: Port) -> bool:
    """As `[n]`, or as `[n, 1]`, which Keras and Triton prefer."""
    shape = port.spec.shape
    return shape is None or len(shape) == 1 or (len(shape) == 2 and shape[1] == 1)


def takes_texts(port: Port) -> bool:
    return port.spec.dtype == STRING and holds_one_a_row(port)


def as_input(texts: Array, port: Port) -> Array:
    return texts[:, np.newaxis] if len(port.spec.shape or ()) == 2 else texts
