"""Stand-ins for objects, modules and classes: what is read from them comes rebound."""

from collections.abc import Callable
from functools import lru_cache
from inspect import getattr_static
from types import MethodType
from typing import Any

import numpy as np

from asyncflow.frontend.rebinding import rules
from asyncflow.frontend.rebinding.session import SESSION, carried_state, is_traced, original, settled

# The special methods that a proxy has of its own, or that make no sense on one.
_NOT_FORWARDED = {
    "__class__", "__class_getitem__", "__del__", "__delattr__", "__getattr__", "__getattribute__", "__init__",
    "__init_subclass__", "__new__", "__setattr__", "__subclasshook__",
}  # fmt: skip


def _real(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "real")


class Proxy:
    """Its methods run with the proxy as `self`, so `self.table` is rebound too."""

    __slots__ = ("real",)

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        real = _real(self)
        if name in ("__class__", "__dict__"):
            return getattr(real, name)
        declared = getattr_static(type(real), name, None)
        if type(declared) is property and declared.fget is not None:
            return rules.rebound(declared.fget)(self)
        value = getattr(real, name)
        session = SESSION.get()
        if session is not None and (id(real), name) not in session.written:
            session.read.add((id(real), name))
        return rules.rebound(value)

    def __setattr__(self, name: str, value: Any) -> None:
        _assign(_real(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_real(self), name)


def _assign(real: Any, name: str, value: Any) -> None:
    session = SESSION.get()
    if session is not None and id(real) not in session.made:
        if is_traced(value) and (id(real), name) in session.read:
            raise carried_state(name)
        if (id(real), name) not in session.written:
            session.written.add((id(real), name))
            session.at_end(lambda: _settle(real, name))
    setattr(real, name, original(value))


def _settle(real: Any, name: str) -> None:
    value = getattr(real, name, None)
    if settled(value) is not value:
        setattr(real, name, settled(value))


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
    return type(kind.__name__, (Proxy,), {**members, "__slots__": ()})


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
        return cls._real[key]

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls._real)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(original(subclass), cls._real)

    def __eq__(cls, other: object) -> bool:
        return cls is other or bool(cls._real == other)

    def __hash__(cls) -> int:
        return hash(cls._real)

    def __repr__(cls) -> str:
        return repr(cls._real)


def class_stand_in(real: type, call: Callable[..., Any]) -> Any:
    members = {"_real": real, "_call": staticmethod(call), "__module__": real.__module__}
    if real in (int, float) or issubclass(real, np.generic):
        members["dtype"] = np.dtype(real)  # NumPy takes anything with this attribute as a dtype.
    return ClassStandIn(real.__name__, (), members)
