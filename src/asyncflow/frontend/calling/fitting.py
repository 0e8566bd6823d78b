"""Fits a call's arguments to a trace's parameters, or says why they don't fit."""

from collections.abc import Iterator, Sequence
from typing import Any

from asyncflow import ops
from asyncflow.backends.driver import DeviceArray, to_host
from asyncflow.backends.names import received
from asyncflow.errors import SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.frontend.trace.tracer import Tracer, is_weak
from asyncflow.ir import (
    Dim,
    Fixed,
    Leaf,
    Parameter,
    SequenceType,
    Size,
    TensorType,
    Trace,
    Tree,
    Type,
)
from asyncflow.ir.dtypes import as_array, conformed, takes_numbers_of
from asyncflow.ir.program import RESULT_KINDS, count_leaves
from asyncflow.ir.types import conflicts, differ, loosened
from asyncflow.runtime.values import AsyncValue

# Each named size that the arguments have settled so far, and the argument that did.
Sizes = dict[Dim, tuple[Size, str]]


def bind_names(
    parameters: Sequence[Parameter], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The argument given for each parameter, as Python would bind them. Defaults are left out."""
    kinds = {parameter.name: parameter.kind for parameter in parameters}
    positional = [name for name, kind in kinds.items() if kind == "positional"]
    given = dict(zip(positional, args))
    rest = tuple(args[len(positional) :])
    if rest and "*args" not in kinds.values():
        named = ", ".join(f"{name}=" for name, kind in kinds.items() if kind == "keyword")
        raise SignatureError(
            f"expected at most {len(positional)} positional arguments, got {len(args)}"
            + f"; pass these by name: {named}" * bool(named)
        )
    extra: dict[str, Any] = {}
    for name, value in kwargs.items():
        if name in given:
            raise SignatureError(f"argument '{name}' is given twice")
        (given if kinds.get(name) in ("positional", "keyword") else extra)[name] = value
    given.update({name: rest for name, kind in kinds.items() if kind == "*args"})
    given.update({name: extra for name, kind in kinds.items() if kind == "**kwargs"})
    if extra and "**kwargs" not in kinds.values():
        raise SignatureError(f"there is no argument '{next(iter(extra))}'")
    return given


def fit(trace: Trace, args: Sequence[Any], kwargs: dict[str, Any], exact: bool) -> list[Any]:
    """The graph's arguments for a call. Raises SignatureError, naming the argument that doesn't fit.

    Unless `exact`, a list may stand for an array, and a 0-d array and a Python number for each other.
    """
    given = bind_names(trace.parameters, args, kwargs)
    types = (value.type for value in trace.graph.parameters)
    sizes: Sizes = {}
    fitted: list[Any] = []
    for parameter in trace.parameters:
        path = f"argument '{parameter.name}'"
        if parameter.name in given:
            try:
                found = nests.leaves_like(parameter.tree, given[parameter.name], path)
            except ValueError as error:
                raise SignatureError(str(error)) from None
        elif parameter.default is not None:
            found = [(path, Leaf(), array) for array in parameter.default]
        else:
            raise SignatureError(f"{path} is missing")
        for (path, leaf, value), type in zip(found, types):
            if exact and (isinstance(value, list | tuple) or leaf.weak != is_weak(value)):
                raise SignatureError(f"{path} should be {'a number' if leaf.weak else type}")
            if exact and leaf.weak and as_array(value).dtype != getattr(type, "dtype", None):
                raise SignatureError(f"{path} should be {type}, not {value!r}")
            fitted.append(_fit_value(value, type, sizes, path))
    return fitted


def _fit_value(value: Any, type: Type, sizes: Sizes, path: str) -> Any:
    if isinstance(value, AsyncValue):
        if conflicts(loosened(type), loosened(value.type)):
            raise SignatureError(f"{path} should be {type}, not {value.type}")
        return value.checked(lambda ready: _fit_value(ready, type, sizes, path))
    if isinstance(value, Tracer):
        if value.weak and isinstance(type, TensorType) and takes_numbers_of(type.dtype, value.dtype):
            value = astype(value, type.dtype)
        _check_type(value.type, type, sizes, path)
        return value
    if isinstance(type, SequenceType):
        if type.optional:
            value = [] if value is None else [value]
        if not isinstance(value, list | tuple):
            raise SignatureError(f"{path} should be a list of {type.item}, not {nests.describe(value)}")
        return tuple(
            to_host(_fit_value(item, loosened(type.item), {}, f"{path}[{at}]"))
            for at, item in enumerate(value)
        )
    if not isinstance(type, TensorType):
        return None
    try:
        value = received(value)
        array = value if isinstance(value, DeviceArray) else conformed(value, type.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise SignatureError(f"{path} should be {type}, not {nests.describe(value)}: {error}") from None
    _check_type(TensorType(array.shape, array.dtype), type, sizes, path)
    return array


def as_argument(value: Any) -> Any:
    value = received(value)
    return value if isinstance(value, DeviceArray) else as_array(value)


def _check_type(given: Type, wanted: Type, sizes: Sizes, path: str) -> None:
    if conflicts(loosened(wanted), given):
        raise SignatureError(f"{path} should be {wanted}, not {given}")
    if isinstance(given, TensorType) and isinstance(wanted, TensorType):
        for size, actual in zip(wanted.shape or (), given.shape or ()):
            if isinstance(size, Dim):
                settled, source = sizes.setdefault(size, (actual, path))
                if differ(settled, actual):
                    raise SignatureError(
                        f"{path} should be {wanted}, not {given}: {source} has {size} = {settled}"
                    )


def with_checked_sizes(trace: Trace, arguments: list[Any]) -> list[Any]:
    """Traced arguments, with a run-time check wherever their types don't prove that they fit."""
    settled: dict[Dim, tuple[Any, int]] = {}
    checked = []
    for argument, parameter in zip(arguments, trace.graph.parameters):
        if isinstance(parameter.type, TensorType) and parameter.type.shape is not None:
            if isinstance(argument, Tracer) and not argument.value.ranked:
                argument = ops.ensure_shape(argument, *[-1] * parameter.ndim)
            wanted: list[Any] = []
            for axis, size in enumerate(parameter.shape):
                source, at = (
                    settled.setdefault(size, (argument, axis)) if isinstance(size, Dim) else (None, 0)
                )
                want = size if source is None else source.shape[at]
                wanted.append(-1 if (want == argument.shape[axis]) is True else want)
            if any(isinstance(want, Tracer) or want != -1 for want in wanted):
                argument = ops.ensure_shape(argument, *wanted)
        checked.append(argument)
    return checked


def describe(name: str, trace: Trace) -> str:
    """A trace as `name(x: float32[n, 3]) -> float32[n]`."""
    types = (value.type for value in trace.graph.parameters)
    prefixes = {"*args": "*", "**kwargs": "**"}
    parameters = ", ".join(
        f"{prefixes.get(parameter.kind, '')}{parameter.name}: {_describe_tree(parameter.tree, types)}"
        + (" = ..." if parameter.default is not None and count_leaves(parameter.tree) else "")
        for parameter in trace.parameters
    )
    return f"{name}({parameters}) -> {_describe_tree(trace.results, (v.type for v in trace.graph.results))}"


def _describe_tree(tree: Tree, types: Iterator[Type]) -> str:
    if isinstance(tree, Leaf):
        return str(next(types))
    if isinstance(tree, Fixed):
        return tree.spelling
    parts = [_describe_tree(child, types) for child in tree.children]
    if tree.keys:
        parts = [f"{key}: {part}" for key, part in zip(tree.keys, parts)]
    brackets = {"dict": "{}", "list": "[]"}.get(tree.kind, "()")
    return tree.kind * (tree.kind in RESULT_KINDS) + brackets[0] + ", ".join(parts) + brackets[1]
