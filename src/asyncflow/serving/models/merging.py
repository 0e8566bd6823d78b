"""Which requests may share a call, and how their rows are put together and taken apart."""

import asyncio
from collections.abc import Container, Hashable, Mapping, Sequence
from contextvars import Context
from typing import Any, TypeAlias

import numpy as np

from asyncflow.frontend.interface import Interface
from asyncflow.ir import Array
from asyncflow.ir.dtypes import contents_key
from asyncflow.serving import logs

Tensors: TypeAlias = Mapping[str, Array]

# More bytes than this are copied on a thread, and are not compared.
LARGE_BYTES = 2**20
# The packages whose context variables only say which trace a request is in.
_TRACERS = ("opentelemetry", "ddtrace", "sentry_sdk")


def merge_key(interface: Interface, inputs: Tensors, context: Context) -> frozenset[Hashable]:
    """Requests with equal keys may share a call."""
    shared = interface.shared_inputs
    parts: list[Hashable] = [
        (name, array.shape, _contents(array)) if name in shared else (name, array.shape[1:])
        for name, array in inputs.items()
    ]
    # A Python kernel may read a context variable, such as the tenant's name, and a call has only one context.
    if interface.kernels:
        parts += [
            (variable, _Value(value))
            for variable, value in context.items()
            if variable is not logs.REQUEST and not str(type(value).__module__).startswith(_TRACERS)
        ]
    return frozenset(parts)


def _contents(array: Array) -> Hashable:
    return contents_key(array) if array.nbytes <= LARGE_BYTES else object()


class _Value:
    """A context variable's value, which may have no hash, or an `==` that gives no plain answer."""

    __slots__ = ("_hash", "_value")

    def __init__(self, value: Any) -> None:
        self._value = value
        try:
            self._hash = hash(value)
        except Exception:
            self._hash = 0

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        ours, theirs = self._value, other._value
        try:
            return ours is theirs or (type(ours) is type(theirs) and (ours == theirs) is True)
        except Exception:
            return False


def size_of(tensors: Tensors) -> int:
    return sum([array.nbytes for array in tensors.values()])


def rows_of(tensors: Tensors, start: int, count: int, shared: Container[str] = ()) -> Tensors:
    return {
        name: array if name in shared else array[start : start + count] for name, array in tensors.items()
    }


async def joined(parts: Sequence[Tensors], size: int, shared: Container[str] = ()) -> Tensors:
    def join() -> Tensors:
        return {
            name: array if name in shared else np.concatenate([part[name] for part in parts])
            for name, array in parts[0].items()
        }

    return join() if size <= LARGE_BYTES else await asyncio.to_thread(join)
