"""Stand-ins for objects, modules and classes: what is read from them comes rebound."""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from functools import cached_property, lru_cache
from inspect import getattr_static
from types import MemberDescriptorType, MethodType
from typing import Any

import numpy as np

from asyncflow.frontend.rebinding import rules
from asyncflow.frontend.rebinding.session import (
    SESSION,
    carried_state,
    class_of,
    is_traced,
    original,
    settled,
)
from asyncflow.frontend.trace.locations import REBOUND

# The special methods that a proxy has of its own, or that make no sense on one.
_NOT_FORWARDED = {
    "__class__", "__class_getitem__", "__del__", "__delattr__", "__getattr__", "__getattribute__", "__init__",
    "__init_subclass__", "__new__", "__setattr__", "__subclasshook__",
}  # fmt: skip
_MISSING = object()


def _real(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "real")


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
            return rules.rebound(real.__class__) if asked else real.__class__
        if name == "__dict__":
            return _Attributes(real) if hasattr(real, name) else real.__dict__
        declared = getattr_static(type(real), name, None)
        if type(declared) is property and declared.fget is not None:
            return rules.rebound(declared.fget)(self)
        session = SESSION.get()
        made = session is not None and id(real) in session.made
        if made and type(declared) is cached_property and name not in vars(real):
            vars(real)[name] = original(rules.rebound(declared.func)(self))
        value = getattr(real, name)
        if session is not None and (id(real), name) not in session.written:
            session.read.add((id(real), name))
        return rules.rebound(value)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr_static(type(_real(self)), name, None)
        if type(declared) is property and declared.fset is not None:
            rules.rebound(declared.fset)(self, value)
        else:
            _assign(_real(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_real(self), name)


class _Attributes(MutableMapping[str, Any]):
    """A proxy's `__dict__`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, name: str) -> Any:
        return rules.rebound(vars(self._real)[name])

    def __setitem__(self, name: str, value: Any) -> None:
        _assign(self._real, name, value, lambda real, *item: vars(real).__setitem__(*item))

    def __delitem__(self, name: str) -> None:
        del vars(self._real)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(vars(self._real)))

    def __len__(self) -> int:
        return len(vars(self._real))

    def copy(self) -> dict[str, Any]:
        return dict(self)


def _assign(real: Any, name: str, value: Any, store: Callable[..., None] = setattr) -> None:
    session = SESSION.get()
    if session is not None and id(real) not in session.made:
        if is_traced(value) and (id(real), name) in session.read:
            raise carried_state(name)
        if (id(real), name) not in session.written:
            session.written.add((id(real), name))
            session.at_end(lambda: _settle(real, name, store))
            before = getattr(real, name, _MISSING)
            session.changed(
                f"'{name}'", lambda: delattr(real, name) if before is _MISSING else store(real, name, before)
            )
    store(real, name, original(value))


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
                return rules.rebound(bound)(*args, **kwargs)
            return rules.rebound(bound(*map(original, args), **kwargs))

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
        return rules.rebound(getattr(cls._real, name))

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
