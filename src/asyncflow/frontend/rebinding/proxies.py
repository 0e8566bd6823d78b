"""Stand-ins for objects, modules and classes: what is read from them comes rebound."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from inspect import getattr_static
from types import MemberDescriptorType, MethodType
from typing import Any

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import MISSING
from asyncflow.frontend.rebinding import libraries, rules
from asyncflow.frontend.rebinding.origins import Origin, origin_of
from asyncflow.frontend.rebinding.session import (
    SESSION,
    carried_state,
    class_of,
    is_traced,
    note_class,
    original,
    originals,
    settled,
    unbound,
)
from asyncflow.frontend.trace.locations import REBOUND

# The special methods that a proxy has of its own, or that make no sense on one.
_NOT_FORWARDED = {
    "__class__", "__class_getitem__", "__del__", "__delattr__", "__getattr__", "__getattribute__", "__init__",
    "__init_subclass__", "__new__", "__setattr__", "__subclasshook__",
}  # fmt: skip
# As `object` has them, these go by identity.
_READ_NO_STATE = {"__hash__", "__repr__", "__str__", "__format__"}


def _real(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "real")


def note_member(x: Any, name: str) -> None:
    """For what Python looks up on the class alone, which a test or a notebook may replace there."""
    kind = class_of(x)
    if (session := SESSION.get()) is not None and origin_of(kind, session.package) is Origin.USER:
        session.reads.note(reads.attribute, kind, name, getattr(kind, name, MISSING))


class Proxy:
    """Its methods run with the proxy as `self`, so `self.table` is rebound too."""

    __slots__ = ("real",)

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        real = _real(self)
        if name == "__class__":
            # For `self.__class__(...)`, but not for `isinstance`.
            caller = sys._getframe(1)
            asked = REBOUND in caller.f_globals and name in caller.f_code.co_names
            if asked:
                note_class(self)
            return rules.rebound(real.__class__) if asked else real.__class__
        declared = getattr_static(type(real), name, None)
        if type(declared) is property and declared.fget is not None:
            note_member(self, name)
            return rules.rebound(declared.fget)(self)
        session = SESSION.get()
        made = session is not None and id(real) in session.made
        if made and type(declared) is cached_property and name not in vars(real):
            vars(real)[name] = original(rules.rebound(declared.func)(self))
        try:
            value = getattr(real, name)
        except AttributeError:
            rules.seen(reads.attribute, real, name, MISSING)
            raise
        if type(value) is MethodType and value.__self__ is real:
            function = rules.seen(reads.method, real, name, value.__func__)
            return MethodType(function, rules.rebound(real))
        return rules.seen(reads.attribute, type(real) if made and value is declared else real, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr_static(type(_real(self)), name, None)
        if type(declared) is property and declared.fset is not None:
            rules.rebound(declared.fset)(self, value)
        else:
            _assign(_real(self), name, value)

    def __delattr__(self, name: str) -> None:
        _assign(_real(self), name, getattr(self, name))
        delattr(_real(self), name)


class SteadyModule(Proxy):
    """NumPy, say. Each guard costs a call a little, and nobody replaces these functions."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return rules.rebound(getattr(_real(self), name))


def _assign(real: Any, name: str, value: Any, store: Callable[..., None] = setattr) -> None:
    session = SESSION.get()
    if session is not None and id(real) not in session.made:
        if is_traced(unbound(value)) and session.reads.has(reads.attribute, real, name):
            raise carried_state(name)
        session.assignments += 1
        if (id(real), name) not in session.written:
            session.written.add((id(real), name))
            session.at_end(lambda: _settle(real, name, store))
            own = getattr(real, "__dict__", None)
            is_inherited = (
                own is not None
                and name not in own
                and getattr_static(real, name, None) is getattr(real, name, None)
            )
            before = MISSING if is_inherited else getattr(real, name, MISSING)
            session.changed(f"'{name}'", lambda: _restore(real, name, before, store))
    store(real, name, original(value))


def _restore(real: Any, name: str, before: Any, store: Callable[..., None]) -> None:
    if before is not MISSING:
        store(real, name, before)
    else:
        with suppress(AttributeError):
            delattr(real, name)


def _settle(real: Any, name: str, store: Callable[..., None]) -> None:
    value = getattr(real, name, None)
    if settled(value) is not value:
        store(real, name, settled(value))


@lru_cache(maxsize=256)
def proxy_class(kind: type) -> type:
    """Python looks special methods up on the class, so a proxy's class has those of the real one."""

    def forwarded(name: str) -> Callable[..., Any]:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = getattr(_real(self), name)
            if isinstance(bound, MethodType):
                note_member(self, name)
                return rules.rebound(bound)(*args, **kwargs)
            handed = [] if name in _READ_NO_STATE else [_real(self)]
            if (session := SESSION.get()) is not None:
                session.reads.pinned.add(id(_real(self)))
                handed = [x for x in handed if id(x) not in session.made]
            plain = partial(bound, *originals(args, handed), **kwargs)
            result = libraries.unwatched(name, plain, handed, list(args), plain)
            return rules.rebound(result, made=True)

        return method

    special = [name for name in dir(kind) if name.startswith("__") and name not in _NOT_FORWARDED]
    members: dict[str, Any] = {
        name: forwarded(name) for name in special if callable(getattr_static(kind, name, None))
    }
    members.update({name: getattr(kind, name) for name in special if name.startswith("__dataclass")})
    # `object.__setattr__(self, ...)` passes the proxy's own method by, so it must find the real storage.
    slots = (name for name in dir(kind) if type(getattr_static(kind, name, None)) is MemberDescriptorType)
    members.update({name: _slot(name) for name in slots if name != "real" and not name.startswith("__")})
    return type(kind.__name__, (Proxy,), members)


def _slot(name: str) -> property:
    return property(
        lambda self: getattr(self, name),
        lambda self, value: _assign(_real(self), name, value, object.__setattr__),
    )


def proxy_of(real: Any) -> Any:
    kind: type = type(real)
    proxy = proxy_class(kind)(real)
    if type(getattr(real, "__dict__", None)) is dict:
        object.__setattr__(proxy, "__dict__", vars(real))
    return proxy


class ClassStandIn(type):
    """A class that is called differently, and otherwise passes for the real one."""

    _real: Any
    _call: Callable[..., Any]

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls._call(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        value = rules.seen(reads.attribute, cls._real, name, getattr(cls._real, name, MISSING))
        return getattr(cls._real, name) if value is MISSING else value

    def __setattr__(cls, name: str, value: Any) -> None:
        _assign(cls._real, name, value)

    def __getitem__(cls, key: Any) -> Any:
        found = cls._real[key]
        return cls if getattr(found, "__origin__", None) is cls._real else found

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(class_of(instance), cls._real)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(original(subclass), cls._real)

    def __eq__(cls, other: object) -> bool:
        return cls is other or bool(cls._real == other)

    def __hash__(cls) -> int:
        return hash(cls._real)

    def __repr__(cls) -> str:
        return repr(cls._real)


STAND_INS = (Proxy, ClassStandIn)


def class_stand_in(real: type, call: Callable[..., Any]) -> Any:
    members = {"_real": real, "_call": staticmethod(call), "__module__": real.__module__}
    if real in (int, float) or issubclass(real, np.generic):
        members["dtype"] = np.dtype(real)  # NumPy takes anything with this attribute as a dtype.
    return ClassStandIn(real.__name__, (), members)
