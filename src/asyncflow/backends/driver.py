"""Runs a device: one stream each for uploads, kernels and downloads, and the order between them.

An array is handed on as soon as the work that makes it is enqueued. It carries that work's event, which any
other stream waits for before reading it.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from asyncflow.backends.interface import Device, DeviceKernel, Event
from asyncflow.ir import BOOL, Array, DType, Op, TensorType
from asyncflow.ir.dtypes import as_dtype

T = TypeVar("T")

# How far the host may run ahead of a stream. This bounds a loop's memory, and the wait after a cancellation.
MAX_IN_FLIGHT = 32


class DeviceArray:
    """An array in a device's memory. `np.asarray` copies it to the host, and DLPack shares it."""

    __slots__ = ("_buffer", "_driver", "_lane", "_ready", "dtype", "shape")

    def __init__(
        self, driver: Driver, buffer: Any, shape: tuple[int, ...], dtype: DType, lane: _Lane, ready: Event
    ) -> None:
        self._driver, self._buffer, self._lane, self._ready = driver, buffer, lane, ready
        self.shape, self.dtype = shape, dtype

    @property
    def device(self) -> str:
        return self._driver.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<{TensorType(self.shape, self.dtype)} on {self.device}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.device} can't come to the host without a copy")
        return np.array(to_host(self), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        buffer, lend = self._shared(), getattr(self._lane.stream, "lend", None)
        return buffer.__dlpack__(**options) if lend is None else lend(buffer, options)

    def __dlpack_device__(self) -> Any:
        return self._shared().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"an array on {self.device} can't be pickled; use np.asarray(x)")

    def _shared(self) -> Any:
        if not hasattr(self._buffer, "__dlpack__"):
            raise BufferError(f"{self.device} doesn't share its memory; use np.asarray(x)")
        self._ready.wait()
        return self._buffer


class Label(NamedTuple):
    """What a profile calls a piece of work."""

    name: str
    ops: Sequence[Op] = ()


class Span(NamedTuple):
    label: Label
    lane: str
    start: Callable[[], float]
    end: Callable[[], float]


class Enqueued:
    """What one call has handed to devices."""

    def __init__(self, timed: bool) -> None:
        self.last: dict[_Lane, Event] = {}
        self.spans: list[Span] | None = [] if timed else None

    def has_ended(self) -> bool:
        return all(event.is_set() for event in self.last.values())

    def wait(self) -> None:
        """Waits for all of it. A failure here has already reached the values that depend on it."""
        for lane, event in self.last.items():
            with suppress(Exception):
                event.wait()
            lane.release()


ENQUEUED: ContextVar[Enqueued | None] = ContextVar("enqueued", default=None)


class _Lane:
    """A stream, with what must stay alive until each piece of its work has ended."""

    def __init__(self, name: str, device: Device) -> None:
        self.name, self.stream = name, device.stream()
        self._in_flight: deque[tuple[Event, object]] = deque()
        self._lock = threading.Lock()

    def hold(self, event: Event, objects: object) -> None:
        self._in_flight.append((event, objects))

    def catch_up(self, leaving: int = MAX_IN_FLIGHT) -> None:
        """Waits until at most that many pieces of work are in flight."""
        with self._lock:
            event = self._in_flight[-leaving - 1][0] if len(self._in_flight) > leaving else None
        if event is not None:
            with suppress(Exception):
                event.wait()
        self.release()

    def release(self) -> None:
        """Lets go of what the work that has ended needed."""
        with self._lock:
            while self._in_flight and self._in_flight[0][0].is_set():
                self._in_flight.popleft()


class _Lanes(NamedTuple):
    uploads: _Lane
    compute: _Lane
    downloads: _Lane


class Driver:
    def __init__(self, name: str, device: Device) -> None:
        self.name, self.device = name, device
        self._lock = threading.RLock()
        self._opened: _Lanes | None = None
        self._residents: dict[int, DeviceArray] = {}

    @property
    def _lanes(self) -> _Lanes:
        """Opened at first use, so that naming a device costs nothing on it."""
        if self._opened is None:
            with self._lock:
                lanes = (_Lane(f"{self.name} {purpose}", self.device) for purpose in _Lanes._fields)
                self._opened = self._opened or _Lanes(*lanes)
        return self._opened

    def upload(self, array: Array) -> DeviceArray:
        staged = self._host_array(array)
        staged[...] = array
        return self._upload(staged)

    def resident(self, array: Array) -> DeviceArray:
        """The one copy here of an array that never changes. It goes when the array does."""
        with self._lock:
            if id(array) not in self._residents:
                self._residents[id(array)] = self._upload(np.asarray(array, order="C"))
                weakref.finalize(array, self._residents.pop, id(array), None).atexit = False
            return self._residents[id(array)]

    def buffer_for_kernels(self, array: DeviceArray) -> Any:
        """The buffer of an array that the caller keeps, for any kernel that is launched from now on."""
        with self._lock:
            self._lanes.compute.stream.wait(array._ready)
        return array._buffer

    def adopt(self, foreign: Any) -> DeviceArray:
        """Another library's array, through DLPack. It waits for nothing, as it may be on a loop."""
        lane: Any = self._lanes.compute
        buffer, ready = self._enqueue(lane, Label("adopt"), [], foreign, lambda: lane.stream.adopt(foreign))
        return DeviceArray(self, buffer, buffer.shape, as_dtype(buffer.dtype), lane, ready)

    def download(self, source: DeviceArray) -> tuple[Array, Event]:
        """An array that has the elements once the event is set."""
        array, lane = self._host_array(source), self._lanes.downloads
        lane.catch_up()
        _, ready = self._enqueue(
            lane, Label("download"), [source], array, lambda: lane.stream.download(source._buffer, array)
        )
        return array, ready

    def launch(
        self, kernel: DeviceKernel, operands: Sequence[Any], types: Sequence[TensorType], label: Label
    ) -> list[DeviceArray]:
        """The kernel's results, then its flag of failure if it has one."""
        lane = self._lanes.compute
        lane.catch_up()
        arrays = [operand for operand in operands if type(operand) is DeviceArray]
        given = [operand._buffer if type(operand) is DeviceArray else operand for operand in operands]
        buffers, ready = self._enqueue(lane, label, arrays, kernel, lambda: kernel(lane.stream, given, types))
        if len(buffers) - len(types) not in (0, 1):
            raise TypeError(f"the kernel on {self.name} returned {len(buffers)} buffers, not {len(types)}")
        forms: list[Any] = [*types, TensorType((), BOOL)]
        return [DeviceArray(self, each, t.shape, t.dtype, lane, ready) for each, t in zip(buffers, forms)]

    def _host_array(self, like: Array | DeviceArray) -> Array:
        return self._with_memory(lambda: self.device.host_array(like.shape, like.dtype))

    def _upload(self, array: Array) -> DeviceArray:
        lane = self._lanes.uploads
        lane.catch_up()
        buffer, ready = self._enqueue(lane, Label("upload"), [], array, lambda: lane.stream.upload(array))
        return DeviceArray(self, buffer, array.shape, array.dtype, lane, ready)

    def _enqueue(
        self, lane: _Lane, label: Label, reads: Sequence[DeviceArray], needs: object, work: Callable[[], T]
    ) -> tuple[T, Event]:
        call, stream = ENQUEUED.get(), lane.stream
        with self._lock:
            for array in reads:
                if array._lane is not lane:
                    stream.wait(array._ready)
            start = stream.clock() if call is not None and call.spans is not None else None
            made = None
            try:
                made = self._with_memory(work)
            finally:
                # Even work that failed may have enqueued something.
                if call is not None and call.spans is not None and start is not None:
                    call.spans.append(Span(label, lane.name, start, stream.clock()))
                ready = stream.record()
                lane.hold(ready, (reads, needs, made))
                if call is not None:
                    call.last[lane] = ready
        return made, ready

    def _with_memory(self, work: Callable[[], T]) -> T:
        """Work in flight holds memory, so running out is final only once that has ended."""
        with suppress(MemoryError):
            return work()
        for lane in self._lanes:
            lane.catch_up(leaving=0)
        return work()


def to_host(value: Any) -> Any:
    """A value on the host. This waits, so it never runs on an event loop."""
    if type(value) is not DeviceArray:
        return value
    array, ready = value._driver.download(value)
    ready.wait()
    return array


def wait_until_computed(array: DeviceArray) -> None:
    array._ready.wait()
