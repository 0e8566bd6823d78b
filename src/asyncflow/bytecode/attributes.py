"""Checks an op's attributes against the annotations of its type rule, which code generators trust."""

import inspect
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncflow.ir import Attributes, ChainType, Graph, Resource, SequenceType, TensorType
from asyncflow.ops.registry import OpDef

_NAMES: dict[Any, str] = {
    np.ndarray: "tensor",
    np.dtype: "dtype",
    Graph: "function",
    Resource: "resource",
    TensorType: "tensor type",
    SequenceType: "sequence type",
    ChainType: "chain type",
    type(None): "none",
}


class Kind(NamedTuple):
    """The values that an annotation allows."""

    description: str
    allows: Callable[[Any], bool]


class Declared(NamedTuple):
    kinds: dict[str, Kind]
    required: frozenset[str]
    # The rule takes `**attributes`, and checks those itself.
    open: bool


@cache
def declared_attributes(definition: OpDef) -> Declared:
    parameters = inspect.signature(definition.infer, eval_str=True).parameters.values()
    keywords = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return Declared(
        {parameter.name: _kind(parameter.annotation) for parameter in keywords},
        frozenset(parameter.name for parameter in keywords if parameter.default is parameter.empty),
        any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
    )


def check_attributes(definition: OpDef, attributes: Attributes) -> None:
    """Raises ValueError for an attribute that is missing, unknown or of the wrong kind."""
    declared = declared_attributes(definition)
    for name, value in attributes.items():
        kind = declared.kinds.get(name)
        if kind is None:
            if not declared.open:
                known = ", ".join(declared.kinds) or "none"
                raise ValueError(f"it has no attribute {name!r:.60} (its attributes: {known})")
        elif not kind.allows(value):
            raise ValueError(f"the attribute '{name}' must be {kind.description}, not {_shown(value)}")
    if not attributes.keys() >= declared.required:
        raise ValueError(f"it lacks the attribute {', '.join(sorted(declared.required - attributes.keys()))}")


def _shown(value: Any, depth: int = 0) -> str:
    if isinstance(value, tuple):
        items = [] if depth else [_shown(item, 1) for item in value[:8]]
        return f"({', '.join(items + ['...'] * (len(items) < len(value)))})"
    return (
        f"a {_NAMES[type(value)]}" if isinstance(value, np.ndarray | Graph | Resource) else f"{value!r:.60}"
    )


def _kind(annotation: Any) -> Kind:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (Any, object, inspect.Parameter.empty):
        return Kind("anything", lambda value: True)
    if origin is Literal:
        return Kind(
            " | ".join(f'"{choice}"' if isinstance(choice, str) else str(choice) for choice in arguments),
            lambda value: any(type(value) is type(choice) and value == choice for choice in arguments),
        )
    if origin in (types.UnionType, typing.Union):
        kinds = [_kind(argument) for argument in arguments]
        return Kind(
            " | ".join(kind.description for kind in kinds),
            lambda value: any(kind.allows(value) for kind in kinds),
        )
    if arguments and issubclass(tuple, origin):
        return _tuple_kind(arguments, origin is tuple and arguments[-1] is not ...)
    if annotation is int:
        return Kind("int", lambda value: type(value) is int)
    if annotation is float:
        return Kind("float", lambda value: type(value) in (float, int))
    if annotation is bool:
        return Kind("bool", lambda value: type(value) in (bool, int) and value in (0, 1))
    cls = type(None) if annotation is None else origin or annotation
    return Kind(_NAMES.get(cls, cls.__name__), lambda value: isinstance(value, cls))


def _tuple_kind(arguments: tuple[Any, ...], fixed_length: bool) -> Kind:
    if not fixed_length:
        item = _kind(arguments[0])
        return Kind(
            f"({item.description}, ...)", lambda value: type(value) is tuple and all(map(item.allows, value))
        )
    kinds = [_kind(argument) for argument in arguments]
    return Kind(
        f"({', '.join(kind.description for kind in kinds)})",
        lambda value: (
            type(value) is tuple
            and len(value) == len(kinds)
            and all(kind.allows(item) for kind, item in zip(kinds, value))
        ),
    )
