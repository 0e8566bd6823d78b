"""The stand-in for each kind of thing that a function can reach from outside."""

import argparse
import builtins
import copy
import enum
import functools
import math
import random
from abc import ABCMeta
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from asyncflow.frontend.aliasing import CLOSED_OVER, known
from asyncflow.frontend.numpy.calls import Arguments
from asyncflow.frontend.rebinding import namespaces, proxies
from asyncflow.frontend.rebinding.origins import Origin, origin_of
from asyncflow.frontend.rebinding.session import (
    SESSION,
    Session,
    carried_state,
    is_traced,
    originals,
    settled,
)
from asyncflow.frontend.tracer import Tracer
from asyncflow.frontend.tracing import current_tracing

_PLAIN = {bool, int, float, complex, str, bytes, type(None), Tracer}
# Classes of Python and NumPy whose instances are there to hold other things.
_HOLDERS = (SimpleNamespace, argparse.Namespace, MappingProxyType, np.lib.npyio.NpzFile)
_LEFT_ALONE = (enum.Enum, BaseException, str, bytes, int, float, np.ndarray, np.generic)
_CACHED_FUNCTION = type(functools.cache(len))
_EMPTY = object()


def rebound(x: Any) -> Any:
    """What traced code sees in place of `x`. Outside a trace, that is `x`."""
    session = SESSION.get()
    if type(x) in _PLAIN or session is None or current_tracing() is None or id(x) in session.originals:
        return x
    if id(x) not in session.stand_ins:
        session.remember(x, _stand_in(x, session))
    return session.stand_ins[id(x)][1]


def _stand_in(x: Any, session: Session) -> Any:
    if type(x) in (np.ndarray, np.memmap):
        view = x.view(np.ndarray)
        view.flags.writeable = False
        return known(view, CLOSED_OVER)
    if issubclass(type(x), proxies.Proxy | proxies.ClassStandIn):
        return x  # An earlier trace left it behind.
    if isinstance(x, tuple | list | dict | set | frozenset):
        return _container(x, session)
    if (special := namespaces.stand_in(x)) is not None:
        return special
    if isinstance(x, MethodType):
        return MethodType(rebound(x.__func__), rebound(x.__self__))
    if isinstance(x, BuiltinFunctionType) and type(x.__self__) is np.ndarray:
        return getattr(rebound(x.__self__), x.__name__)
    if type(x) is functools.partial:
        return functools.partial(rebound(x.func), *map(rebound, x.args), **rebound(x.keywords))
    if isinstance(x, _CACHED_FUNCTION):
        return _library_function(x, x, shared=True)
    named = isinstance(x, FunctionType | BuiltinFunctionType | ModuleType | type)
    origin = origin_of(x if named else type(x), session.package)
    if isinstance(x, ModuleType):
        return proxies.Proxy(x) if origin is not Origin.SYSTEM or x in (math, random) else x
    if origin is Origin.NUMPY and callable(x) and not isinstance(x, type) and hasattr(x, "__name__"):
        return namespaces.numpy_function(x)
    if origin in (Origin.SYSTEM, Origin.NUMPY) and not isinstance(x, _HOLDERS):
        return x
    if isinstance(x, FunctionType):
        return x if isinstance(x.__globals__, Globals) else _function(x, origin, session)
    if isinstance(x, type):
        plain = (
            origin is Origin.USER and type(x) in (type, ABCMeta) and not issubclass(x, (*_LEFT_ALONE, tuple))
        )
        return proxies.class_stand_in(x, functools.partial(_instantiate, x)) if plain else x
    if named:
        return _library_function(x, x)
    in_python = hasattr(x, "__dict__") or hasattr(x, "__slots__") or isinstance(x, _HOLDERS)
    if isinstance(x, _LEFT_ALONE) or not in_python:
        return x
    return proxies.proxy_class(type(x))(x)


def _instantiate(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = kind.__new__(kind, *args, **kwargs)
    if (session := SESSION.get()) is not None:
        session.made[id(instance)] = instance
    if isinstance(instance, kind):
        rebound(type(instance).__init__)(instance, *args, **kwargs)
    return rebound(instance)


def _container(real: Any, session: Session) -> Any:
    """The container itself if none of its items needs a stand-in, and otherwise a copy."""
    session.remember(real, real)  # It may hold itself.
    items = _items(real)
    changed = items if set(map(type, items)) <= _PLAIN else list(map(rebound, items))
    if isinstance(real, tuple | frozenset):
        return real if _same(items, changed) else getattr(real, "_make", type(real))(changed)
    seen = real if _same(items, changed) else _refilled(copy.copy(real), changed)

    def write_back() -> None:
        now = _items(seen)
        if _same(now, changed):
            return
        if isinstance(real, dict):
            for key, value in zip(changed[::2], changed[1::2]):
                if (
                    is_traced(seen.get(key))
                    and isinstance(value, Tracer | int | float)
                    and not is_traced(value)
                ):
                    _refilled(real, items)
                    raise carried_state(str(key))
        _refilled(real, list(map(settled, now)))

    session.at_end(write_back)
    return seen


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [item for pair in container.items() for item in pair]
    return list(container)


def _refilled(container: Any, items: list[Any]) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container


def _same(a: list[Any], b: list[Any]) -> bool:
    return a is b or (len(a) == len(b) and all(x is y for x, y in zip(a, b)))


class Globals(dict[str, Any]):
    """A module's globals, rebound as they are read. Python stores assignments in the dict itself."""

    def __init__(self, real: dict[str, Any], session: Session) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self["__builtins__"] = {
            **vars(builtins),
            **{name: rebound(vars(builtins)[name]) for name in namespaces.BUILTINS},
        }
        self.real = real
        self.read: set[str] = set()
        session.at_end(self._write_back)

    def __missing__(self, name: str) -> Any:
        self.read.add(name)
        return rebound(self.real[name])

    def _write_back(self) -> None:
        for name in [name for name in self if not name.startswith("__")]:
            value = self.pop(name)
            if is_traced(value) and name in self.read:
                raise carried_state(name)
            self.real[name] = settled(value)


def _function(real: FunctionType, origin: Origin, session: Session) -> Any:
    if id(real.__globals__) not in session.scopes:
        session.scopes[id(real.__globals__)] = Globals(real.__globals__, session)
    unseen = [cell for cell in real.__closure__ or () if id(cell) not in session.stand_ins]
    for cell in unseen:
        session.remember(cell, CellType())
    cells = [session.stand_ins[id(cell)][1] for cell in real.__closure__ or ()]
    function = FunctionType(
        real.__code__, session.scopes[id(real.__globals__)], real.__name__, None, tuple(cells)
    )
    functools.update_wrapper(function, real, updated=())
    function.__dict__ = real.__dict__
    # Before the cells are filled, as one may hold the function.
    stand_in = session.remember(
        real, function if origin is Origin.USER else _library_function(real, function)
    )
    function.__defaults__ = real.__defaults__ and tuple(map(rebound, real.__defaults__))
    function.__kwdefaults__ = rebound(real.__kwdefaults__)
    for name, cell, own in zip(real.__code__.co_freevars, real.__closure__ or (), cells):
        if any(cell is other for other in unseen):
            _fill(own, cell, name, session)
    return stand_in


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _fill(own: CellType, real: CellType, name: str, session: Session) -> None:
    before = _contents(real) if name == "__class__" else rebound(_contents(real))
    if before is not _EMPTY:
        own.cell_contents = before

    def write_back() -> None:
        now = _contents(own)
        if now is not before and now is not _EMPTY:
            if is_traced(now) and isinstance(before, Tracer | int | float) and not is_traced(before):
                raise carried_state(name)
            real.cell_contents = settled(now)

    session.at_end(write_back)


def _library_function(real: Any, traced: Callable[..., Any], shared: bool = False) -> Callable[..., Any]:
    """Another package's function gets real arrays whenever it can. `shared` results may be kept by it."""

    @functools.wraps(real, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(originals(args), {name: originals(value) for name, value in kwargs.items()})
        if arguments.traced:
            return traced(*args, **kwargs)
        if shared:
            return rebound(real(*arguments.args, **arguments.kwargs))
        return arguments.pass_to(real)

    function.__dict__.update({name: getattr(real, name) for name in dir(real) if not name.startswith("_")})
    return function
