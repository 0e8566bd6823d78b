"""The globals and class attributes that installed packages' own code may have read during a run.

That code runs as it is, so each name in a function that is entered counts as read, if it leads to data.
"""

import gc
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import MISSING, Reads
from asyncflow.frontend.outside.states import CACHED_FUNCTION, MAX_OBJECTS, is_stateless, note_state
from asyncflow.frontend.trace.locations import is_library_file

# Past this many items, it is usually quicker to call the library again than to compare them.
MAX_ITEMS = 2000
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# The last three change as threads and objects come and go.
_NOT_DATA = (type, ModuleType, np.ufunc, threading.Thread, threading.local, weakref.WeakSet)
# What a library has put in its thread-local object, on a thread that had nothing there.
_DEFAULTS: weakref.WeakKeyDictionary[threading.local, Any] = weakref.WeakKeyDictionary()


class _Place(NamedTuple):
    fetch: reads.Fetch
    owner: Any
    key: Any = None

    def value(self) -> Any:
        return self.fetch(self.owner, self.key)

    def note(self, noted: Reads) -> Reads:
        value = noted.note(*self, self.value()).value
        with suppress(Exception):  # A lazy object may fail until it is set up.
            note_state(noted, [value], len(noted.walked) + MAX_OBJECTS, _is_data)
        return noted


class LibraryGlobals:
    def __init__(self) -> None:
        self._entered: set[Hashable] = set()
        # Each with what it held when it was first met, unless that is a lot to compare.
        self._places: dict[Hashable, tuple[_Place, Reads | None]] = {}

    def enter(self, frame: FrameType) -> None:
        code = frame.f_code
        has_receiver = code.co_varnames[:1] in (("self",), ("cls",))
        receiver = frame.f_locals.get(code.co_varnames[0]) if has_receiver else None
        visit = (code, id(receiver if issubclass(type(receiver), type) else type(receiver)))
        if visit not in self._entered:
            self._entered.add(visit)
            for place in _places(frame, receiver):
                if (identity := (id(place.owner), place.key)) not in self._places:
                    self._places[identity] = place, place.note(Reads()) if _is_small(place.value()) else None

    def join(self, other: "LibraryGlobals") -> None:
        self._places = other._places | self._places

    def are_changed(self) -> bool:
        return any(before and any(before.changed()) for _, before in self._places.values())

    def are_costly(self, noted: Reads) -> bool:
        """Whether some are large, or have changed between calls, as a shared cache does."""
        volatile = noted.treatment.volatile
        return any(
            before is None
            or noted.place(place.owner, place.key) in volatile
            or any((identity,) in volatile for identity in before.walked)
            for place, before in self._places.values()
        )

    def note(self, noted: Reads) -> None:
        """As the run leaves them. What it has filled counts; what it keeps changing is a library's tally."""
        for place, before in self._places.values():
            if place.fetch is _in_thread and before and before.all[0].value is None:
                _DEFAULTS[place.owner] = place.value()
            if before is None or _was_empty(before) or not any(before.changed()):
                place.note(noted)


def _places(frame: FrameType, receiver: Any) -> Iterator[_Place]:
    for place, value in _named(frame, receiver):
        if type(value) is ContextVar:
            yield _Place(_in_context, value)
        elif issubclass(type(value), threading.local):
            yield _Place(_in_thread, value)
        elif type(value) is CACHED_FUNCTION and _takes_nothing(value.__wrapped__):
            yield _Place(_loaded, value)
        elif _is_data(value):
            yield place


def _named(frame: FrameType, receiver: Any) -> Iterator[tuple[_Place, Any]]:
    """The function's names, looked up in its globals and in each module or class that it can reach."""
    names = [name for name in frame.f_code.co_names if not name.startswith("__")]
    scope = frame.f_globals
    yield from ((_Place(reads.item, scope, name), scope[name]) for name in names if name in scope)
    holders: list[Any] = [type(receiver), receiver, *map(scope.get, names), *map(sys.modules.get, names)]
    holders += [sys.modules.get(f"{scope.get('__package__')}.{name}".rstrip(".")) for name in names]
    for holder in (met := list({id(x): x for x in holders if _is_library_holder(x)}.values())):
        layers = [vars(each) for each in (holder.__mro__ if issubclass(type(holder), type) else [holder])]
        # A class method may look its settings up with `getattr`.
        others = [name for each in layers for name in each if name[:1] != "_"] if holder is receiver else []
        for name in (*names, *others):
            if (layer := next((each for each in layers if name in each), None)) is not None:
                yield _Place(reads.attribute, holder, name), (value := layer[name])
                if _is_library_holder(value) and not any(value is each for each in met):
                    met.append(value)


def _in_context(variable: ContextVar[Any], _: None) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _in_thread(local: threading.local, _: None) -> Any:
    """By value, so that threads share a trace."""
    return reads.Snapshot(_atoms(vars(local), depth=6)) if vars(local) else _DEFAULTS.get(local)


def _atoms(x: Any, depth: int) -> Iterator[Any]:
    if depth and type(x) in _CONTAINERS:
        for each in x.items() if type(x) is dict else x:
            yield from _atoms(each, depth - 1)
    else:
        yield x if is_stateless(x) else type(x)


def _loaded(loader: Any, _: None) -> Any:
    return loader() if loader.cache_info().currsize else MISSING


def _takes_nothing(function: Any) -> bool:
    return type(function) is FunctionType and not any(inspect.getargs(function.__code__))


def _is_library_holder(x: Any) -> bool:
    if issubclass(type(x), type):
        x = sys.modules.get(str(x.__module__))
    return issubclass(type(x), ModuleType) and is_library_file(vars(x).get("__file__") or "")


def _is_data(x: Any) -> bool:
    is_code = hasattr(type(x), "__get__") or (callable(x) and not type(x).__dictoffset__)
    return not (is_code or issubclass(type(x), _NOT_DATA) or type(x).__module__ == "typing")


def _was_empty(before: Reads) -> bool:
    value, *inside = (read.value for read in before.all)
    if issubclass(type(value), _CONTAINERS):
        return not any(inside)
    return value is None or value is False or value is MISSING


def _is_small(value: Any) -> bool:
    waiting, seen, items = [value], set(), 0
    while waiting and items <= MAX_ITEMS:
        x = waiting.pop()
        if id(x) in seen or is_stateless(x) or not _is_data(x):
            continue
        seen.add(id(x))
        if hasattr(type(x), "__array__"):
            items += x.nbytes // 64 if issubclass(type(x), np.ndarray) else MAX_ITEMS
        elif type(x) in _CONTAINERS and len(x) > MAX_ITEMS:
            return False
        waiting += (held := gc.get_referents(x))
        items += 1 + len(held)
    return items <= MAX_ITEMS
