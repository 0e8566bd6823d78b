"""A call's arguments, from NAME=FILE.npy, NAME=FILE.json and NAME=JSON."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

import asyncflow as af
from asyncflow.frontend import nests
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.frontend.interface import input_names, leaf_names
from asyncflow.ir import STRING, Container, Fixed, Leaf, TensorType, Trace, Tree, Type
from asyncflow.ir.dtypes import as_array, is_float, portable
from asyncflow.ir.program import count_leaves
from asyncflow.ir.text import decode_text

# NumPy reads a header as Python, so a damaged one can raise the last two.
_UNREADABLE = ValueError, TypeError, EOFError, RecursionError, af.FormatError, SyntaxError, TokenError


def pairs(items: Iterable[str], form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not (name and equals):
            raise af.Error(f"expected {form}, not {item!r:.80}")
        if name in found:
            raise af.Error(f"{name!r} is given twice")
        found[name] = text
    return found


def parameter_types(trace: Trace) -> dict[str, list[Type]]:
    """The types of each parameter's leaves."""
    types = (value.type for value in trace.graph.parameters)
    return {each.name: [next(types) for _ in range(count_leaves(each.tree))] for each in trace.parameters}


def read_arguments(function: af.Function, items: Iterable[str]) -> dict[str, Any]:
    traces = signature_of(function).traces
    # Where traces disagree, the first one counts.
    parameters = {each.name: each.tree for trace in reversed(traces) for each in trace.parameters}
    types = {
        name: value.type
        for trace in reversed(traces)
        for name, value in zip(input_names(trace), trace.graph.parameters)
    }
    arguments = {}
    for name, text in pairs(items, "NAME=FILE.npy or NAME=JSON").items():
        type, tree = types.get(name), parameters.get(name, Leaf())
        try:
            takes_text = isinstance(tree.value, str) if isinstance(tree, Fixed) else _holds_text(type)
            value = _read(text, takes_text)
            if isinstance(value, np.ndarray) and isinstance(type, TensorType):
                value = _narrowed(value, type.dtype)
            arguments[name] = _as_tuples(value, tree) if traces else _as_arrays(value)
        except OSError as error:
            raise af.Error(f"argument {name!r}: can't read {text}: {error.strerror or error}") from None
        except _UNREADABLE as error:
            raise af.Error(f"argument {name!r}: can't read {text:.80}: {error}") from None
    for name, tree in parameters.items():
        paths = leaf_names(tree, name)
        if isinstance(tree, Container) and name not in arguments and not arguments.keys().isdisjoint(paths):
            for path in paths:
                if path not in arguments:
                    raise af.SignatureError(f"argument '{path}' is missing")
            arguments[name] = nests.unflatten(tree, map(arguments.pop, paths))
    return arguments


def _holds_text(type: Type | None) -> bool:
    return isinstance(type, TensorType) and type.dtype == STRING


def _read(text: str, takes_text: bool) -> Any:
    if text.lower().endswith(".npy"):
        with open(text, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    if text.lower().endswith(".json"):
        return json.loads(decode_text(Path(text).read_bytes()))
    # A shell takes the quotes off a string.
    if takes_text and not text.lstrip().startswith(("[", '"')):
        return text
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not a .npy or .json file, nor JSON such as [1, 2] ({error})") from None


def _narrowed(array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """A .npy file can't hold bfloat16 and its kin, so a wider dtype stands in for them."""
    if portable(dtype) == dtype or array.dtype.kind != portable(dtype).kind:
        return array
    narrow = array.astype(dtype)
    return narrow if is_float(dtype) or np.array_equal(narrow.astype(array.dtype), array) else array


def _as_tuples(value: Any, tree: Tree) -> Any:
    """JSON has no tuples, and a static argument must be the very kind that was traced."""
    if isinstance(tree, Fixed) and isinstance(value, list):
        return tuple(_as_tuples(item, tree) for item in value)
    return value


def _as_arrays(value: Any) -> Any:
    """With no trace to say otherwise, a JSON list is an array."""
    if isinstance(value, dict):
        return {key: _as_arrays(item) for key, item in value.items()}
    return as_array(value) if isinstance(value, list) else value


def bound(function: af.Function, arguments: dict[str, Any]) -> Callable[[], Any]:
    """The call, in which the name of `*args` stands for a list and that of `**kwargs` for an object."""
    keywords = dict(arguments)
    positional = list(_positional(function, keywords))
    return lambda: function(*positional, **keywords)


def _positional(function: af.Function, keywords: dict[str, Any]) -> Iterator[Any]:
    """Takes out of `keywords` what can only be passed by position."""
    parameters = next((trace.parameters for trace in signature_of(function).traces), ())
    for parameter in parameters:
        value = keywords.get(parameter.name)
        if parameter.kind == "**kwargs" and isinstance(value, dict):
            keywords.update(keywords.pop(parameter.name))
        elif parameter.kind == "*args" and isinstance(value, list | tuple):
            before = [each.name for each in parameters if each.kind == "positional"]
            for name in before:
                if name not in keywords:
                    raise af.SignatureError(f"argument '{name}' is missing")
                yield keywords.pop(name)
            yield from keywords.pop(parameter.name)
