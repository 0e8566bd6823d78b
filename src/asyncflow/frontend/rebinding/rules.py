"""The stand-in for each kind of thing that a function can reach from outside."""

import argparse
import builtins
import dataclasses
import enum
import functools
import math
import random
import traceback
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

from asyncflow.errors import TraceError
from asyncflow.frontend.numpy import scipy_special
from asyncflow.frontend.numpy.calls import Arguments, call
from asyncflow.frontend.rebinding import containers, namespaces, proxies, python_builtins
from asyncflow.frontend.rebinding.origins import Origin, origin_of
from asyncflow.frontend.rebinding.session import (
    SESSION,
    Session,
    carried_state,
    class_of,
    is_traced,
    originals,
    replaces_number,
    settled,
)
from asyncflow.frontend.trace.aliasing import CLOSED_OVER, known
from asyncflow.frontend.trace.locations import REBOUND, trace_error, uncatchable_errors
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Tracer

PLAIN = {bool, int, float, complex, str, bytes, type(None), Tracer}
# Classes of Python and NumPy whose instances are there to hold other things.
_HOLDERS = (SimpleNamespace, argparse.Namespace, MappingProxyType, np.lib.npyio.NpzFile)
_LEFT_ALONE = (enum.Enum, BaseException, str, bytes, int, float, np.ndarray, np.generic)
_CACHED_FUNCTION = type(functools.cache(len))
_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
# What these give differs from call to call.
_CHANGING_MODULES = {"time", "datetime", "secrets", "uuid"}
_EMPTY = object()


def rebound(x: Any) -> Any:
    """What traced code sees in place of `x`. Outside a trace, that is `x`."""
    session = SESSION.get()
    if type(x) in PLAIN or session is None or current_tracing() is None or id(x) in session.originals:
        return x
    if id(x) not in session.stand_ins:
        session.remember(x, _stand_in(x, session))
    return session.stand_ins[id(x)][1]


def _stand_in(x: Any, session: Session) -> Any:
    if type(x) in (np.ndarray, np.memmap):
        view = x.view(np.ndarray)
        view.flags.writeable = False
        return known(view, CLOSED_OVER)
    if issubclass(type(x), proxies.STAND_INS):
        return x  # An earlier trace left it behind.
    if isinstance(x, containers.KINDS):
        return containers.container(x, session)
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
    if isinstance(x, FunctionType) and x.__code__ is _SINGLE_DISPATCH:
        return _single_dispatch(x)
    if x is dataclasses.replace:
        return _replace
    named = isinstance(x, FunctionType | BuiltinFunctionType | ModuleType | type)
    origin = origin_of(x if named else type(x), session.package)
    if named and (x.__name__ if isinstance(x, ModuleType) else x.__module__) in _CHANGING_MODULES:
        session.doubts.append(f"uses {x.__name__}")
    if isinstance(x, ModuleType):
        return proxies.Proxy(x) if origin is not Origin.SYSTEM or x in (dataclasses, math, random) else x
    if origin is Origin.NUMPY and callable(x) and not isinstance(x, type) and hasattr(x, "__name__"):
        return namespaces.numpy_function(x)
    if origin in (Origin.SYSTEM, Origin.NUMPY) and not isinstance(x, _HOLDERS):
        return x
    if isinstance(x, FunctionType):
        return x if isinstance(x.__globals__, Globals) else _function(x, origin, session)
    if isinstance(x, type):
        if origin is not Origin.USER or type(x) not in (type, ABCMeta) or issubclass(x, _LEFT_ALONE):
            return x
        if issubclass(x, containers.KINDS):
            return containers.with_rebound_methods(x, session)
        return proxies.class_stand_in(x, functools.partial(_instantiate, x))
    if named:
        return _library_function(x, x)
    in_python = hasattr(x, "__dict__") or hasattr(x, "__slots__") or isinstance(x, _HOLDERS)
    if isinstance(x, _LEFT_ALONE) or not in_python:
        return x
    return proxies.proxy_of(x)


def _instantiate(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = kind.__new__(kind, *args, **kwargs)
    if (session := SESSION.get()) is not None:
        session.made[id(instance)] = instance
    if isinstance(instance, kind):
        written_in_python = isinstance(type(instance).__init__, FunctionType)
        receiver = rebound(instance) if written_in_python else instance
        rebound(type(instance).__init__)(receiver, *args, **kwargs)
    return rebound(instance)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Globals(dict[str, Any]):
    """A module's globals, rebound as they are read. Python stores assignments in the dict itself."""

    def __init__(self, real: dict[str, Any], is_users: bool, session: Session) -> None:
        super().__init__({name: value for name, value in real.items() if _is_special(name)})
        self.update({"__builtins__": _Builtins(self, real), REBOUND: is_users})
        self.real = real
        self.read: set[str] = set()
        session.at_end(lambda: self._write_back(session))

    def __missing__(self, name: str) -> Any:
        self.read.add(name)
        return rebound(self.real[name])

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.real

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _write_back(self, session: Session) -> None:
        for name in [name for name in self if not _is_special(name)]:
            value = self.pop(name)
            if is_traced(value) and name in self.read:
                raise carried_state(name)
            if not session.is_rehearsal:
                before = {name: self.real[name]} if name in self.real else {}
                session.changed(f"'{name}'", functools.partial(self.real.update, before))
                self.real[name] = settled(value)


class _Builtins(dict[str, Any]):
    """The body of a class doesn't ask the globals for a missing name, but it does ask the built-ins."""

    def __init__(self, scope: Globals, real: dict[str, Any]) -> None:
        super().__init__(vars(builtins))
        self.update({name: rebound(self[name]) for name in python_builtins.BUILTINS})
        for name in self.keys() & real.keys():
            del self[name]
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name]


def _function(real: FunctionType, origin: Origin, session: Session) -> Any:
    if id(real.__globals__) not in session.scopes:
        session.scopes[id(real.__globals__)] = Globals(real.__globals__, origin is Origin.USER, session)
    if origin is Origin.USER:
        session.codes.append(real.__code__)
    unseen = [cell for cell in real.__closure__ or () if id(cell) not in session.stand_ins]
    for cell in unseen:
        session.remember(cell, CellType())
    cells = [session.stand_ins[id(cell)][1] for cell in real.__closure__ or ()]
    function = FunctionType(
        real.__code__, session.scopes[id(real.__globals__)], real.__name__, None, tuple(cells)
    )
    functools.update_wrapper(function, real, updated=())
    function.__dict__ = rebound(real.__dict__) if origin is Origin.USER else real.__dict__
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
        if now is not before and now is not _EMPTY and not session.is_rehearsal:
            if replaces_number(now, before):
                raise carried_state(name)
            session.changed(f"'{name}'", functools.partial(setattr, real, "cell_contents", _contents(real)))
            real.cell_contents = settled(now)

    session.at_end(write_back)


def _replace(instance: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`, which would call the real class."""
    kept = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init}
    return rebound(class_of(instance))(**kept | changes)


def _single_dispatch(real: Any) -> Callable[..., Any]:
    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        return rebound(real.dispatch(class_of(args[0])))(*args, **kwargs)

    return function


def _library_function(real: Any, traced: Callable[..., Any], shared: bool = False) -> Callable[..., Any]:
    """Another package's function gets real arrays whenever it can. `shared` results may be kept by it."""
    package = str(getattr(real, "__module__", "")).split("._")[0]
    name = f"{package}.{getattr(real, '__qualname__', real)}"

    @functools.wraps(real, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(originals(args), {name: originals(value) for name, value in kwargs.items()})
        if not arguments.traced:
            return rebound(real(*arguments.args, **arguments.kwargs)) if shared else arguments.pass_to(real)
        if name in scipy_special.FUNCTIONS:
            return call(name, real, scipy_special.FUNCTIONS[name], "new", args, kwargs)
        with _blaming(name):
            return traced(*args, **kwargs)

    function.__dict__.update({name: getattr(real, name) for name in dir(real) if not name.startswith("_")})
    return function


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """The remedy for a line of a library is no use to its caller."""
    try:
        with uncatchable_errors():
            yield
    except (TraceError, TypeError, ValueError, AttributeError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get(REBOUND) for frame, _ in frames):
            raise  # It came from a function of the user's that the library called.
        raise trace_error(
            f"{name} can't be traced. Use NumPy's own functions, or call it in an @af.op"
        ) from error
