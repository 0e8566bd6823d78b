"""Python's own functions, as converted code calls them: on lists whose items or length may be traced."""

import itertools
from collections.abc import Callable, ValuesView
from functools import partial, reduce
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from asyncflow.frontend import nests
from asyncflow.frontend.flow import statements
from asyncflow.frontend.flow.branches import branch, by_option, is_one_of_numbers
from asyncflow.frontend.flow.iterables import grouped
from asyncflow.frontend.numpy.dispatch import check
from asyncflow.frontend.rebinding import original
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying import columns
from asyncflow.frontend.varying.lists import TracedList, one_form, spliced
from asyncflow.frontend.varying.ranges import TracedRange
from asyncflow.frontend.varying.reading import as_traced, held, is_traced, read
from asyncflow.ir import Leaf


def listed(items: Any = (), /) -> list[Any]:
    if type(items) is TracedRange:
        return [nests.Rows(Leaf(weak=True), (items.as_array(),))]
    return spliced(items)


def _keys(items: list[Any], key: Callable[[Any], Any] | None) -> list[Any]:
    return items if key is None else statements.collected(items, lambda item: [held(_as_called(key)(item))])


def _order(keys: list[Any], reverse: bool) -> Any:
    """Where the items go, with equal ones in their own order, as Python's sort leaves them."""
    parts = TracedList(keys).rows.columns
    if any(columns.is_sequence(part) or part.ndim != 1 for part in parts):
        raise trace_error("a key for sorting traced values must be a number, or a tuple of them")
    for part in parts:
        if part.dtype.kind == "f":
            check(~np.isnan(part), "Python's order for NaN depends on where it is; use np.sort or np.argmax")
    if not reverse:
        return np.lexsort(parts[::-1])
    return (parts[0].shape[0] - 1 - np.lexsort(tuple(part[::-1] for part in parts[::-1])))[::-1]


def sorted_list(items: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = listed(items)
    keys = _keys(items, key)
    if not is_traced(keys):
        return [items[at] for at in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]
    with one_form():
        return [columns.picked(columns.rows_of(items), _order(keys, reverse))]


def _extreme(rebound: Callable[..., Any], is_max: bool, /, *args: Any, **options: Any) -> Any:
    for place, x in enumerate(args):
        if is_one_of_numbers(x):
            rest = partial(_extreme, rebound, is_max, *args[:place], **options)
            return by_option(x, rest, *args[place + 1 :])
    args = tuple(map(read, args))
    key, is_array = options.get("key"), len(args) == 1 and isinstance(args[0], Tracer)
    if not options and (is_array or (len(args) > 1 and all(map(columns.is_data, args)))):
        return rebound(*args)
    items = listed(args[0]) if len(args) == 1 else list(args)
    keys = _keys(items, key)
    if not items or not is_traced(keys):
        at = rebound(range(len(items)), key=keys.__getitem__) if items else None
        return rebound(items, **options) if at is None else items[at]
    if key is None and not nests.has_rows(items) and all(map(columns.is_data, items)):
        return rebound(items)
    traced = TracedList(items)

    def best() -> Any:
        if type(TracedList(keys).rows.tree) is not Leaf:
            return traced[_order(keys, is_max)[0]]
        # Python keeps the first item beside a NaN, and skips any later NaN.
        numbers = TracedList(keys).as_array()
        numbers = np.where(np.isnan(numbers), numbers[0], numbers) if numbers.dtype.kind == "f" else numbers
        return traced[numbers.argmax() if is_max else numbers.argmin()]

    if "default" in options and isinstance(traced.length, Tracer):
        return branch(traced.length > 0, best, lambda: options["default"])
    return best()


def spread(items: Any) -> Any:
    """The arguments of `f(*items)`, each as if it had been named."""
    return map(as_traced, items)


def _as_called(function: Any) -> Callable[..., Any]:
    """For a function that Python's own code calls, on items that no converted code has read."""
    return lambda *args: callee(function)(*spread(args))


def _with_callback(real: Any, function: Any, /, *args: Any, **options: Any) -> Any:
    return real(_as_called(bool if function is None else function), *args, **options)


def _chained(parts: Any) -> Any:
    if isinstance(parts, list | tuple | ValuesView) and any(nests.has_rows(held(part)) for part in parts):
        return TracedList([item for part in parts for item in spliced(part)])
    return itertools.chain.from_iterable(spread(parts))


_FILTERS = (itertools.dropwhile, itertools.filterfalse, itertools.takewhile)
_FORMS: dict[Any, Callable[..., Any]] = {
    bool: lambda x=False: statements.truth(x),
    list: listed,
    sorted: sorted_list,
    itertools.groupby: grouped,
    **{real: partial(_with_callback, real) for real in (map, filter, reduce, *_FILTERS)},
    itertools.chain: lambda *parts: _chained(parts),
    itertools.chain.from_iterable: _chained,
}


def callee(function: Any) -> Any:
    """What converted code calls in place of a function."""
    real = original(function)
    if real is min or real is max:
        return partial(_extreme, function, real is max)
    if type(real) is BuiltinFunctionType and (owner := as_traced(real.__self__)) is not real.__self__:
        return getattr(owner, real.__name__)  # It was taken from a list before that had a traced length.
    return _FORMS.get(real, function) if type(real) in (type, BuiltinFunctionType) else function
