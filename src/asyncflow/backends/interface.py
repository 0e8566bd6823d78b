"""What a device implements. A buffer is any object that the device's own streams and kernels understand."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from asyncflow.ir import Array, DType, TensorType

# Each kind of device whose class has been defined.
KINDS: dict[str, type[Device]] = {}


class Event(Protocol):
    """A point in a stream. `threading.Event` is one."""

    def is_set(self) -> bool: ...
    def wait(self) -> object: ...


class Stream(ABC):
    """A queue of work, done in order. A method may return as soon as its work is enqueued.

    Only one thread at a time calls a device's streams and kernels. Every array and buffer that they take or
    give is kept alive until that work has ended.
    """

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """A new buffer, which gets the elements of a C-contiguous array."""

    @abstractmethod
    def download(self, buffer: Any, array: Array) -> None:
        """Copies a buffer into a C-contiguous array of its shape and dtype."""

    @abstractmethod
    def record(self) -> Event:
        """An event that is set once everything enqueued so far has ended."""

    @abstractmethod
    def wait(self, event: Any) -> None:
        """Holds later work back until an event of another of this device's streams is set."""

    def clock(self) -> Callable[[], float]:
        """Marks this point for a profile. Once it has passed, the result gives its `time.perf_counter()`."""
        self.record().wait()
        now = time.perf_counter()
        return lambda: now


# (stream, operands, the results' types) -> a new buffer for each result. One more buffer may follow, a bool
# scalar that is true if the op failed on its data.
DeviceKernel = Callable[[Any, Sequence[Any], Sequence[TensorType]], Sequence[Any]]


class Device(ABC):
    """Defining `class Mine(af.Device, kind="mine")` adds the devices `mine:0`, `mine:1` and so on."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            if not kind.isidentifier() or kind == "cpu":
                raise ValueError(f"a kind of device needs a plain name other than 'cpu', not {kind!r}")
            cls.kind, KINDS[kind] = kind, cls

    def __init__(self, index: int) -> None:
        self.index = index

    @classmethod
    def count(cls) -> int:
        """How many this machine has. Raise `af.Error` to say why it has none."""
        return 1

    @abstractmethod
    def stream(self) -> Stream:
        """A new stream."""

    @abstractmethod
    def kernel(self, op: str, attributes: Mapping[str, Any], dtypes: Sequence[DType]) -> DeviceKernel | None:
        """The kernel for an op whose operands have these dtypes, or None to leave it to the host."""

    def holds(self, dtype: DType) -> bool:
        """Whether its buffers can have this dtype."""
        return dtype.kind in "biufc" and dtype.isbuiltin == 1

    def host_array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """An empty array in the host memory that copies are fastest with."""
        return np.empty(shape, dtype)
