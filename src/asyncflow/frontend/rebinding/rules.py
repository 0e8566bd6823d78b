"""The stand-in for each kind of thing that a function can reach from outside."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import threading
import weakref
from abc import ABCMeta
from collections.abc import Callable, Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.states import CACHED_FUNCTION, hides_state, is_native_function, note_state
from asyncflow.frontend.outside.unknown import Unknown
from asyncflow.frontend.rebinding import (
    containers,
    dicts,
    functions,
    inputs,
    libraries,
    namespaces,
    proxies,
    sources,
)
from asyncflow.frontend.rebinding.origins import Origin, origin_of
from asyncflow.frontend.rebinding.session import SESSION, Session, class_of
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Tracer

PLAIN = {bool, int, float, complex, str, bytes, type(None), object, Tracer, Unknown}
# Classes of Python and NumPy whose instances are there to hold other things.
_HOLDERS = (
    SimpleNamespace,
    argparse.Namespace,
    MappingProxyType,
    threading.local,
    np.lib.npyio.NpzFile,
    *weakref.ProxyTypes,
)
_LEFT_ALONE = (enum.Enum, BaseException, str, bytes, int, float, np.ndarray, np.generic, Tracer)
_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_CONTEXT_MANAGER = contextlib.contextmanager(iter).__code__


def seen(fetch: reads.Fetch, owner: Any, key: Any, value: Any, path: reads.Path | None = None) -> Any:
    """What traced code sees of `value`, which it has just read from a place outside."""
    session = SESSION.get()
    if session is None or current_tracing() is None or type(value) is Unknown:
        return value
    if id(owner) in session.made or (id(owner), key) in session.written:
        return rebound(value, made=True)
    if (path or session.reads.place(owner, key)) in session.reads.treatment.carried:
        return Unknown()
    read = session.reads.note(fetch, owner, key, value, path)
    if type(value) is Tracer and value.home.finished and value.known is not None:
        value = value.known  # An earlier trace built the object that holds it.
    number = inputs.number(read, session) if reads.same(value, read.value) else None
    return rebound(value) if number is None else number


def rebound(x: Any, made: bool = False) -> Any:
    """What traced code sees in place of `x`. Outside a trace, that is `x`.

    If the function has `made` it, what is read from it needs no guard.
    """
    session = SESSION.get()
    if type(x) in PLAIN or session is None or current_tracing() is None or id(x) in session.originals:
        return x
    if id(x) not in session.stand_ins:
        if made and not callable(x) and not isinstance(x, ModuleType):
            session.made[id(x)] = x
        if session.reads.path_of(x) in session.reads.treatment.carried:
            return Unknown()
        session.remember(x, _stand_in(x, session))
    return session.stand_ins[id(x)][1]


def _stand_in(x: Any, session: Session) -> Any:
    if type(x) in (np.ndarray, np.memmap):
        return inputs.array(x, session)
    if issubclass(type(x), (*proxies.STAND_INS, dicts.WatchedDict)):
        return x  # An earlier trace left it behind.
    if isinstance(x, containers.KINDS):
        session.reads.replaceable.add(id(x))
        return dicts.watched(x) if type(x) is dict else containers.container(x, session)
    named = isinstance(x, FunctionType | BuiltinFunctionType | ModuleType | type) or is_native_function(x)
    origin = origin_of(x if named else type(x), session.package)
    special = namespaces.stand_in(x)
    if special is None:
        special = sources.stand_in(x, origin is Origin.USER, session)
    if special is None:
        special = _wrapper(x, session)
    if special is not None:
        return special
    if isinstance(x, ModuleType):
        is_steady = x.__name__.partition(".")[0] in ("numpy", "math", "asyncflow")
        return proxies.SteadyModule(x) if is_steady else proxies.Proxy(x)
    if origin is Origin.NUMPY and callable(x) and not isinstance(x, type) and hasattr(x, "__name__"):
        return namespaces.numpy_function(x)
    if origin in (Origin.SYSTEM, Origin.NUMPY) and not isinstance(x, _HOLDERS):
        return _as_it_is(x, session)
    if isinstance(x, FunctionType):
        return x if isinstance(x.__globals__, functions.Globals) else functions.copied(x, origin, session)
    if isinstance(x, type):
        return _class(x, session) if origin is Origin.USER else x
    if named:
        return libraries.library_function(x, x)
    in_python = hasattr(x, "__dict__") or hasattr(x, "__slots__") or isinstance(x, _HOLDERS)
    is_opaque = origin is Origin.LIBRARY and hides_state(x) and not callable(x) and id(x) not in session.made
    if isinstance(x, _LEFT_ALONE) or not (in_python or is_opaque):
        return _as_it_is(x, session)
    session.reads.replaceable.add(id(x))
    return proxies.proxy_of(x)


def _as_it_is(x: Any, session: Session) -> Any:
    if id(x) not in session.made:
        note_state(session.reads, [x])
    if not isinstance(x, enum.Enum) and origin_of(type(x), session.package) is Origin.USER:
        rebound(type(x))  # For the attributes that it inherits.
    return x


def _wrapper(x: Any, session: Session) -> Any:
    """The stand-in for something that only leads to a function, and None for anything else."""
    if isinstance(x, MethodType):
        return MethodType(rebound(x.__func__), rebound(x.__self__))
    if isinstance(x, BuiltinFunctionType | MethodWrapperType) and isinstance(
        x.__self__, (np.ndarray, Iterator, *containers.KINDS)
    ):
        return getattr(rebound(x.__self__), x.__name__)
    if type(x) is functools.partial:
        return functools.partial(rebound(x.func), *rebound(x.args), **rebound(x.keywords))
    if type(x) is weakref.ref:
        follow = functools.partial(x)
        return lambda: seen(reads.called, x, follow, x())
    if isinstance(x, CACHED_FUNCTION):
        return x if session.is_own_cache(x) else libraries.library_function(x, x)
    if isinstance(x, FunctionType) and x.__code__ is _SINGLE_DISPATCH:
        return _single_dispatch(x)
    if isinstance(x, FunctionType) and x.__code__ is _CONTEXT_MANAGER:
        wrapped = vars(x)["__wrapped__"]
        is_users = origin_of(wrapped, session.package) is Origin.USER
        return contextlib.contextmanager(rebound(wrapped)) if is_users else None
    return _replace if x is dataclasses.replace else None


def _class(kind: type, session: Session) -> Any:
    if type(kind) in (type, ABCMeta) and not issubclass(kind, (*_LEFT_ALONE, *containers.KINDS)):
        return proxies.class_stand_in(kind, functools.partial(_instantiate, kind))
    note_state(session.reads, kind if issubclass(kind, enum.Enum) else ())
    # It has no stand-in that could see which of its attributes are read.
    bases = [base for base in kind.__mro__[::-1] if origin_of(base, session.package) is Origin.USER]
    members = {name: value for base in bases for name, value in vars(base).items()}
    for name, value in members.items() if not issubclass(kind, enum.Enum) else ():
        if not name.startswith("_") and not hasattr(type(value), "__get__"):
            note_state(session.reads, [session.reads.note(reads.attribute, kind, name, value).value])
    is_container = type(kind) in (type, ABCMeta) and issubclass(kind, containers.KINDS)
    return containers.with_rebound_methods(kind, session) if is_container else kind


def _instantiate(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = kind.__new__(kind, *args, **kwargs)
    # A singleton's `__new__` gives an object that was there before.
    if (session := SESSION.get()) is not None and id(instance) not in session.reads.walked:
        session.made[id(instance)] = instance
    if isinstance(instance, kind):
        proxies.note_member(instance, "__init__")
        written_in_python = isinstance(type(instance).__init__, FunctionType)
        receiver = rebound(instance) if written_in_python else instance
        rebound(type(instance).__init__)(receiver, *args, **kwargs)
    return rebound(instance)


def _replace(instance: Any, /, **changes: Any) -> Any:
    """`dataclasses.replace`, which would call the real class."""
    kept = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init}
    return rebound(class_of(instance))(**kept | changes)


def _single_dispatch(real: Any) -> Callable[..., Any]:
    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        kind = class_of(args[0])
        choose = functools.partial(real.dispatch, kind)
        return seen(reads.called, real, choose, choose(), (id(real), kind))(*args, **kwargs)

    return function
