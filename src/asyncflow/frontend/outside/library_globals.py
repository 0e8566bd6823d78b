"""The globals and class attributes that installed packages' own code may have read during a run.

That code runs as it is, so each name in a function that is entered counts as read, if it leads to data or to
a function that is entered too. So do those functions' defaults and closed-over variables. A run that may have
read more than that is opaque.
"""

import dis
import functools
import gc
import inspect
import sys
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import MISSING, Reads
from asyncflow.frontend.outside.states import (
    CACHED_FUNCTION,
    hides_state,
    is_native,
    is_native_function,
    is_stateless,
    note_state,
)
from asyncflow.frontend.trace.locations import is_library_file

# Past this many items, it is usually quicker to call the library again than to compare them.
MAX_ITEMS = 2000
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# The last three change as threads and objects come and go.
_NOT_DATA = (type, ModuleType, np.ufunc, threading.Thread, threading.local, weakref.WeakSet)
# With these, code can read an attribute or a global whose name it works out.
_LOOKUPS = frozenset({"getattr", "vars", "__dict__", "globals", "attrgetter"})
# These keep no setting in native code, nor where `_named` doesn't look.
_STEADY = frozenset({
    "numpy", "scipy", "uarray", "pandas", "pyarrow", "sklearn", "narwhals", "pybind11_builtins", "builtins",
    "abc", "bisect", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions",
    "functools", "heapq", "itertools", "json", "logging", "math", "numbers", "operator", "re", "statistics",
    "string", "struct", "types", "typing", "warnings",
})  # fmt: skip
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
            note_state(noted, [value], follows=_is_data)
        return noted


class LibraryGlobals:
    def __init__(self) -> None:
        self._entered: set[Hashable] = set()
        # Each with what it held when it was first met, unless that is a lot to compare.
        self._places: dict[Hashable, tuple[_Place, Reads | None]] = {}
        # A frame doesn't show its function, so each that is named waits here, with its place, to be entered.
        self._expected: dict[CodeType, list[tuple[FunctionType, _Place | None]]] = {}
        # The code whose closure and defaults are known, or were made during the run.
        self._accounted: set[int] = set()
        self.is_opaque = False

    def expect(self, called: Any, place: _Place | None = None) -> None:
        called = called.fget if type(called) is property else called
        function = called.__func__ if type(called) in (MethodType, classmethod, staticmethod) else called
        if type(function) is FunctionType and is_library_file(function.__code__.co_filename):
            self._expected.setdefault(function.__code__, []).append((function, place))
            self._accounted.add(id(function.__code__))
        elif type(function) is functools.partial:
            self.expect(function.func)

    def expect_call(self, called: Any) -> None:
        self.expect(called)
        self.is_opaque |= _is_unseen(called)

    def expect_within(self, state: Reads) -> None:
        """For the functions that a registry or an object holds."""
        self.is_opaque |= any(hides_state(x) and _is_unseen(x) for x in state.walked.values())
        for read in state.all:
            for each in read.value if issubclass(type(read.value), tuple) else ():
                if callable(each):
                    self.expect_call(each)

    def enter(self, frame: FrameType) -> None:
        code = frame.f_code
        has_receiver = code.co_varnames[:1] in (("self",), ("cls",))
        receiver = frame.f_locals.get(code.co_varnames[0]) if has_receiver else None
        visit = (code, id(_class_of(receiver)))
        if has_receiver and visit not in self._entered:
            # No code names a special method, or a property that the user reads.
            for each in _class_of(receiver).__mro__:
                self.expect(vars(each).get(code.co_name))
        for function, place in self._expected.pop(code, ()):
            self._meet(_held_by(function))
            if place is not None:
                self._add(place)
        if visit not in self._entered:
            self._entered.add(visit)
            named = list(_named(frame, receiver))
            self._meet(named)
            self._accounted.update(map(id, code.co_consts))
            if not self.is_opaque and _top(frame.f_globals.get("__name__")) not in _STEADY:
                self.is_opaque = id(code) not in self._accounted or _reads_more(code, named)

    def _meet(self, named: Iterable[tuple[_Place, Any]]) -> None:
        for place, value in named:
            if type(value) is ContextVar:
                self._add(_Place(_in_context, value))
            elif issubclass(type(value), threading.local):
                self._add(_Place(_in_thread, value))
            elif type(value) is CACHED_FUNCTION and _takes_nothing(value.__wrapped__):
                self._add(_Place(_loaded, value))
            elif _is_data(value):
                self._add(place)
            else:
                self.expect(value, place)

    def _add(self, place: _Place) -> None:
        if (identity := (id(place.owner), place.key)) not in self._places:
            before = place.note(Reads()) if _is_small(place.value()) else None
            self._places[identity] = place, before
            self.expect_within(before or Reads())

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


def _held_by(function: FunctionType) -> Iterator[tuple[_Place, Any]]:
    owners: list[tuple[Any, str]] = [(cell, "cell_contents") for cell in function.__closure__ or ()]
    owners += [(function, name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
    for owner, name in owners:
        with suppress(ValueError):  # The cell is empty.
            yield _Place(reads.attribute, owner, name), getattr(owner, name)


def _named(frame: FrameType, receiver: Any) -> Iterator[tuple[_Place, Any]]:
    """The function's names, looked up in its globals and each module, class or function that it reaches."""
    code, scope = frame.f_code, frame.f_globals
    names = [name for name in code.co_names if not name.startswith("__")]
    looks_up = not _LOOKUPS.isdisjoint(code.co_names)
    yield from ((_Place(reads.item, scope, name), scope[name]) for name in names if name in scope)
    reached: list[Any] = [receiver, *map(scope.get, names), *map(sys.modules.get, names)]
    reached += [sys.modules.get(f"{scope.get('__package__')}.{name}".rstrip(".")) for name in names]
    if looks_up and not {"globals", "modules"}.isdisjoint(names):
        reached.append(sys.modules.get(scope.get("__name__", "")))
    met: set[int] = set()
    for holder in map(_holder_of, reached):
        if holder is None or id(holder) in met:
            continue
        met.add(id(holder))
        layers = [vars(each) for each in (holder.__mro__ if issubclass(type(holder), type) else [holder])]
        is_open = holder is receiver or (looks_up and _package_of(holder) == _top(scope.get("__name__")))
        others = [name for each in layers for name in each if name[:1] != "_"] if is_open else []
        for name in (*names, *others):
            if (layer := next((each for each in layers if name in each), None)) is not None:
                yield _Place(reads.attribute, holder, name), layer[name]
                if name in names:
                    reached.append(layer[name])


def _reads_more(code: CodeType, named: list[tuple[_Place, Any]]) -> bool:
    imported = (
        sys.modules.get(step.argval) for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"
    )
    code_used = [value for _, value in named if callable(value) or not _is_data(value)]
    return not _LOOKUPS.isdisjoint(code.co_names) or any(map(_is_unseen, (*imported, *code_used)))


def _is_unseen(x: Any) -> bool:
    """Whether it is from an extension or Python's library, and so may read settings that no name shows."""
    if issubclass(type(x), ModuleType):
        name, is_python = x.__name__, str(vars(x).get("__file__")).endswith((".py", ".pyc"))
    elif type(x) is FunctionType:
        name, is_python = x.__globals__.get("__name__"), True
    elif type(x) in (MethodType, classmethod, staticmethod):
        return _is_unseen(x.__func__)
    elif type(x) is functools.partial:
        return _is_unseen(x.func)
    elif type(x) is BuiltinFunctionType and x.__module__ is None and x.__self__ is not None:
        return _is_unseen(x.__self__)
    elif is_native_function(x):
        name, is_python = x.__module__, False
    else:
        kind = _class_of(x)
        name, is_python = kind.__module__, not any(map(is_native, kind.__mro__[:-1]))
    package = _top(name).lstrip("_")
    return package not in _STEADY and (not is_python or package in sys.stdlib_module_names)


def _class_of(x: Any) -> type:
    return x if issubclass(type(x), type) else type(x)


def _holder_of(x: Any) -> Any:
    """Where a package keeps the attributes of `x` that aren't an object's own state, if it does."""
    holder = x if issubclass(type(x), ModuleType | FunctionType) else _class_of(x)
    module = holder if issubclass(type(holder), ModuleType) else sys.modules.get(str(holder.__module__))
    is_library = issubclass(type(module), ModuleType) and is_library_file(vars(module).get("__file__") or "")
    return holder if is_library else None


def _package_of(holder: Any) -> str:
    return _top(holder.__name__ if issubclass(type(holder), ModuleType) else holder.__module__)


def _top(module: Any) -> str:
    return str(module).partition(".")[0]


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


def _is_data(x: Any) -> bool:
    if type(x) in (MethodType, BuiltinFunctionType):
        return x.__self__ is not None and _is_data(x.__self__)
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
