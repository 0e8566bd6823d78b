"""The form of a call: all about its arguments that decides which trace fits, and how.

Checking a call takes far longer than running a small function, so a function remembers the forms that fitted.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting
from asyncflow.frontend.calling.looks import keys_with_twins
from asyncflow.ir import Array, Trace

# From a call's leaves to its graph's arguments; or to None, if the trace no longer holds.
Route = Callable[[list[Array]], list[Array] | None]

# A longer list is likely to stand for an array, and a longer string to be data.
MAX_LENGTH = 256
_NUMBERS = frozenset([bool, int, float, *(np.dtype(code).type for code in "?bhilqBHILQefd")])


class Converted(Exception):
    """The graph's arguments aren't simply the call's leaves, so the next call must be checked too."""


def form_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...] | None, list[Array]]:
    """The form, if the call holds only plain things; and its arrays and numbers, as arrays."""
    form: list[Any] = [len(args), *kwargs]
    leaves: list[Array] = []
    is_plain = _describe((*args, *kwargs.values()) if kwargs else args, form, leaves)
    return tuple(form) if is_plain else None, leaves


def with_spelled_keys(form: tuple[Any, ...]) -> tuple[Any, ...]:
    """A form in which the keys 1, 1.0 and True differ. Calls whose keys are all text never pay for it."""
    keys = [after for each, after in pairwise(form) if each is dict and keys_with_twins(after)]
    return (*form, repr(keys)) if keys else form


def _describe(values: Iterable[Any], form: list[Any], leaves: list[Array]) -> bool:
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            dtype = value.dtype
            if dtype.kind == "O" and not {bytes}.issuperset(map(type, value.flat)):
                return False
            form += kind, value.shape, dtype
            leaves.append(value)
        elif kind in _NUMBERS:
            leaves.append(np.asarray(value))
            form += kind, leaves[-1].dtype  # An int may be too large for int64.
        elif value is None or (kind is str and len(value) <= MAX_LENGTH):
            form += kind, value
        elif kind in (dict, list, tuple) and len(value) <= MAX_LENGTH:
            form += kind, tuple(value) if kind is dict else len(value)
            if not _describe(value.values() if kind is dict else value, form, leaves):
                return False
        else:
            return False
    return True


def route(
    trace: Trace, args: Sequence[Any], kwargs: dict[str, Any], leaves: list[Array], fitted: Sequence[Any]
) -> Route | None:
    """How any call of this form gives the arguments `fitted`. None if they are its leaves in order."""
    positions: dict[object, int] = {}
    marked_args, marked_kwargs = _marked((tuple(args), kwargs), positions)
    given = fitting.bind_names(trace.parameters, marked_args, marked_kwargs)
    order: list[int] = []
    defaults: list[Array] = []
    for parameter in trace.parameters:
        if parameter.name not in given:
            for array in parameter.default or ():
                order.append(len(leaves) + len(defaults))
                defaults.append(array)
            continue
        try:
            found = nests.leaves_like(parameter.tree, given[parameter.name], "")
            order += [positions[mark] for _, _, mark in found]
        except (ValueError, TypeError, KeyError):  # A static number, or a list or string made into an array.
            raise Converted from None
    sources = [*leaves, *defaults]
    if not all(_is_unchanged(sources[at], argument) for at, argument in zip(order, fitted, strict=True)):
        raise Converted
    if order == list(range(len(leaves))):
        return None
    return lambda leaves: [*map((leaves + defaults).__getitem__, order)]


def _marked(value: Any, positions: dict[object, int]) -> Any:
    """The value with a mark in place of each leaf, since a caller may pass one array twice."""
    if type(value) is dict:
        return {key: _marked(item, positions) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_marked(item, positions) for item in value)
    if value is None or type(value) is str:
        return value
    positions[mark := object()] = len(positions)
    return mark


def _is_unchanged(leaf: Array, argument: Any) -> bool:
    """Fitting makes a new array of a number, and of bytes objects, with the same contents."""
    is_remade = leaf.dtype.kind == "O" or (leaf.ndim == 0 and leaf.dtype.kind in "biuf")
    return argument is leaf or (is_remade and type(argument) is np.ndarray and argument.dtype == leaf.dtype)
