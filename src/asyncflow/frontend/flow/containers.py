"""Python's own lists, tuples, dicts and strings, where a traced value indexes, searches or sorts them."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from asyncflow.frontend import nests
from asyncflow.frontend.flow.branches import branch
from asyncflow.frontend.flow.functions import listed, sorted_list
from asyncflow.frontend.flow.loop_kinds import is_weight
from asyncflow.frontend.flow.regions import current_converter
from asyncflow.frontend.numpy.dispatch import check
from asyncflow.frontend.rebinding.dicts import WatchedDict
from asyncflow.frontend.trace.aliasing import is_scalar
from asyncflow.frontend.trace.forwarding import FUNCTIONS
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, is_weak, type_of, weakened
from asyncflow.frontend.varying import columns
from asyncflow.frontend.varying.choices import Choice
from asyncflow.frontend.varying.lists import TracedList, equal_numbers, spliced
from asyncflow.frontend.varying.ranges import TracedRange
from asyncflow.frontend.varying.reading import held, is_traced, without_rows
from asyncflow.frontend.varying.sets import TracedSet
from asyncflow.ops.strings.text import text_join

_MISSING = object()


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
        # An iterator may look at what it has added so far.
        self._real.extend(items if isinstance(items, Iterator) else spliced(items))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        self._real.reverse  # noqa: B018 (a tuple has no `sort`)
        held(self._real)[:] = sorted_list(self._real, key=key, reverse=reverse)


def _is_traced_key(key: Any) -> bool:
    return isinstance(key, Tracer) or (type(key) is tuple and is_traced(key))


class _Mapping(_Container):
    def __getitem__(self, key: Any) -> Any:
        return self._looked_up(key, _MISSING) if _is_traced_key(key) else self._real[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self._looked_up(key, default) if _is_traced_key(key) else self._real.get(key, default)

    def _looked_up(self, key: Any, default: Any) -> Any:
        keys, values = list(self._real), list(self._real.values())
        if type(key) is tuple:
            fits = all(type(each) is tuple and len(each) == len(key) for each in keys)
        else:
            fits = not key.ndim and all(map(columns.is_data, keys))
        if not keys or not fits:
            return self._real[key]
        _refuse_to_stack_weights(values)
        matches = TracedList(keys).matches(key, is_hashed=True)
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
        items = listed(items)
        if not is_traced(items):
            return self._real.join(items)
        return text_join(TracedList(items).as_array(), separator=self._real.encode())


def contains(items: Any, x: Any) -> Any:
    is_array = isinstance(items, Tracer) and items.labels is None
    if (is_array or isinstance(items, str)) and is_traced((items, x)):
        is_text = not is_array or (is_scalar(items) and items.dtype.hasobject)
        return weakened(FUNCTIONS[np.strings.find](items, x) >= 0 if is_text else np.any(items == x))
    if type(items) is range and is_traced(x):
        items = TracedRange((items.start, items.stop, items.step))
    if type(items) in (TracedRange, TracedSet):
        return items.has(x)
    if type(items) is TracedList:
        return weakened(items.matches(x).any())
    if isinstance(items, list | tuple | set | frozenset | dict) and is_traced((x, tuple(items))):
        return _among(list(items), x, is_hashed=not isinstance(items, list | tuple))
    if type(items) in (dict, WatchedDict) and type(x) is str and type(value := items.get(x)) is Choice:
        return value.is_assigned()  # It may be an object's `__dict__`.
    return x in (without_rows(items) if isinstance(x, list | dict | set) else items)


def _among(items: list[Any], x: Any, is_hashed: bool) -> Any:
    if type(x) is tuple and items and all(type(each) is tuple and len(each) == len(x) for each in items):
        return weakened(TracedList(items).matches(x, is_hashed).any())
    if not all(columns.is_data(each) and not np.ndim(each) for each in (x, *items)):
        return without_rows(x) in without_rows(items)
    if items and not is_traced(items):
        return weakened(equal_numbers(np.array(items), all(map(is_weak, items)), x, is_hashed).any())
    return reduce(lambda found, item: weakened(np.logical_or(found, item == x)), items, False)
