"""Python's own lists, tuples, dicts and strings, where a traced value indexes, searches or sorts them."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from asyncflow.frontend import nests
from asyncflow.frontend.flow import statements
from asyncflow.frontend.flow.branches import branch
from asyncflow.frontend.flow.loop_kinds import is_weight
from asyncflow.frontend.flow.regions import current_converter
from asyncflow.frontend.numpy.calls import TracedRange
from asyncflow.frontend.numpy.dispatch import check
from asyncflow.frontend.rebinding import original
from asyncflow.frontend.rebinding.dicts import WatchedDict
from asyncflow.frontend.trace.forwarding import FUNCTIONS
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, type_of, weakened
from asyncflow.frontend.varying import columns
from asyncflow.frontend.varying.choices import Choice
from asyncflow.frontend.varying.lists import TracedList, one_form, spliced
from asyncflow.frontend.varying.reading import held
from asyncflow.frontend.varying.sets import TracedSet
from asyncflow.ir import Leaf
from asyncflow.ops.strings.text import text_join

_MISSING = object()


def is_traced(x: Any) -> bool:
    """Whether it is, or holds, a value that Python can't compare."""
    if type(x) is slice:
        return is_traced((x.start, x.stop, x.step))
    if isinstance(x, tuple | list):
        return any(map(is_traced, x))
    return type(x) in (TracedList, nests.Rows, Choice) or (isinstance(x, Tracer) and x.known is None)


def container(x: Any) -> Any:
    """What converted code indexes, or calls a method of."""
    kind = type(x)
    if kind in (list, tuple, TracedList):
        return _Sequence(x)
    if kind is set:
        return _Set(x)
    return _Mapping(x) if kind in (dict, WatchedDict) else _Text(x) if kind is str else x


def _refuse_to_stack_weights(items: Any) -> None:
    """A loop over a model's layers is better unrolled, and is, once this has failed."""
    converter = current_converter()
    if converter is not None and converter.rolling and type(items) is not TracedList:
        arrays = (
            x
            for x in nests.split([x for x in items if type(x) is not nests.Rows][:1])[0]
            if columns.is_data(x)
        )
        if any(is_weight(type_of(x)) for x in arrays):
            raise trace_error("this would copy every array of the list into one")


class _Container:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._real[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._real[key]


class _Sequence(_Container):
    def _for(self, *arguments: Any) -> Any:
        real = self._real
        if not is_traced(arguments):
            return real
        _refuse_to_stack_weights(real)
        return TracedList(list(real) if type(real) is tuple else real)

    def __getitem__(self, key: Any) -> Any:
        if type(self._real) is tuple and type(key) is slice:
            return self._real[key]
        return self._for(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._to_change(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._to_change(key)[key]

    def _to_change(self, key: Any) -> Any:
        return self._real if type(self._real) is tuple else self._for(key)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._real, name)
        if name in ("index", "count", "remove"):
            return lambda *args: getattr(self._for(args, self._real), name)(*args)
        return (
            (lambda *args: getattr(self._for(args[:1]), name)(*args)) if name in ("pop", "insert") else method
        )

    def extend(self, items: Any) -> None:
        self._real.extend(spliced(items))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        self._real.reverse  # noqa: B018 (a tuple has no `sort`)
        held(self._real)[:] = _sorted(self._real, key=key, reverse=reverse)


class _Mapping(_Container):
    def __getitem__(self, key: Any) -> Any:
        return self._looked_up(key, _MISSING) if isinstance(key, Tracer) else self._real[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self._looked_up(key, default) if isinstance(key, Tracer) else self._real.get(key, default)

    def _looked_up(self, key: Tracer, default: Any) -> Any:
        keys, values = list(self._real), list(self._real.values())
        if key.ndim or not keys or not all(map(columns.is_data, keys)):
            return self._real[key]
        _refuse_to_stack_weights(values)
        matches = TracedList(keys).matches(key)
        found = weakened(matches.any())
        if default is _MISSING:
            check(found, "KeyError: the dict has no such key")
            return TracedList(values)[matches.argmax()]
        return branch(found, lambda: TracedList(values)[matches.argmax()], lambda: held(default))


class _Set(_Container):
    def add(self, item: Any) -> None:
        (TracedSet(self._real) if is_traced(item) else self._real).add(item)

    def discard(self, item: Any) -> None:
        (TracedSet(self._real) if is_traced(item) else self._real).discard(item)


class _Text(_Container):
    def __getitem__(self, key: Any) -> Any:
        return TracedList(list(self._real))[key] if isinstance(key, Tracer) else self._real[key]

    def join(self, items: Any) -> Any:
        items = _list(items)
        if not is_traced(items):
            return self._real.join(items)
        return text_join(TracedList(items).as_array(), separator=self._real.encode())


def contains(items: Any, x: Any) -> Any:
    if isinstance(items, Tracer) and items.labels is None and is_traced((items, x)):
        return weakened(np.any(items == x))
    if type(items) is TracedRange or (type(items) is range and is_traced(x)):
        bounds = items.bounds if type(items) is TracedRange else (items.start, items.stop, items.step)
        return weakened(np.any(FUNCTIONS[np.arange](*bounds) == x))
    if type(items) is TracedSet:
        return items.has(x)
    if type(items) is TracedList:
        return weakened(items.matches(x).any())
    if isinstance(items, list | tuple | set | frozenset | dict) and is_traced((x, tuple(items))):
        return _among(list(items), x)
    if isinstance(items, str) and isinstance(x, Tracer):
        return weakened(np.strings.find(items, x) >= 0)
    return x in items


def _among(items: list[Any], x: Any) -> Any:
    if type(x) is tuple and items and all(type(each) is tuple and len(each) == len(x) for each in items):
        return weakened(TracedList(items).matches(x).any())
    if not all(columns.is_data(each) and not np.ndim(each) for each in (x, *items)):
        return x in items
    if items and not is_traced(items):
        return weakened(np.any(np.array(items) == x))
    return reduce(lambda found, item: weakened(np.logical_or(found, item == x)), items, False)


def _list(items: Any = (), /) -> list[Any]:
    if type(items) is TracedRange:
        return [nests.Rows(Leaf(weak=True), (FUNCTIONS[np.arange](*items.bounds),))]
    return spliced(items)


def _keys(items: list[Any], key: Callable[[Any], Any] | None) -> list[Any]:
    return items if key is None else statements.collected(items, lambda item: [held(key(item))])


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


def _sorted(items: Any, /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = _list(items)
    keys = _keys(items, key)
    if not is_traced(keys):
        return [items[at] for at in sorted(range(len(items)), key=keys.__getitem__, reverse=reverse)]
    with one_form():
        return [columns.picked(columns.rows_of(items), _order(keys, reverse))]


def _extreme(rebound: Callable[..., Any], is_max: bool, /, *args: Any, **options: Any) -> Any:
    key, is_array = options.get("key"), len(args) == 1 and isinstance(args[0], Tracer)
    if not options and (is_array or (len(args) > 1 and all(map(columns.is_data, args)))):
        return rebound(*args)
    items = _list(args[0]) if len(args) == 1 else list(args)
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


def builtin(function: Any) -> Any:
    """What converted code calls in place of one of Python's functions."""
    real = original(function)
    if real is min or real is max:
        return partial(_extreme, function, real is max)
    return {id(list): _list, id(sorted): _sorted, id(bool): _bool}.get(id(real), function)


def _bool(x: Any = False, /) -> Any:
    return statements.truth(x)
