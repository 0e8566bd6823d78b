"""A CUDA device's streams, events and memory."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

from asyncflow.backends.cuda import libraries
from asyncflow.backends.interface import Stream
from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import UINT8

# The room for CUDA graphs. Larger functions keep the GPU busy for longer than their launches take.
WORKSPACE_BYTES = 64 * 2**20
# The gap between two events is a float32 of milliseconds, so a profile's origin is renewed this often.
ORIGIN_SECONDS = 5


@contextmanager
def on_gpu(cupy: Any, index: int) -> Iterator[None]:
    """Unlike CuPy's `with`, this doesn't go back to a GPU that the thread never used: that would open it."""
    runtime = cupy.cuda.runtime
    previous = runtime.getDevice() if cupy.cuda.driver.ctxGetCurrent() else None
    if previous != index:
        runtime.setDevice(index)
    try:
        yield
    finally:
        if previous not in (None, index):
            runtime.setDevice(previous)


class CudaEvent:
    def __init__(self, raw: Any, gpu: Callable[[], AbstractContextManager[None]]) -> None:
        self.raw, self._gpu = raw, gpu

    def is_set(self) -> bool:
        with self._gpu():
            return bool(self.raw.done)

    def wait(self) -> None:
        with self._gpu():
            self.raw.synchronize()


class CudaStream(Stream):
    """Its buffers are C-contiguous CuPy arrays, from CuPy's pool."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self._runtime, self._gpu = cupy, cupy.cuda.runtime, partial(on_gpu, cupy, index)
        with self._gpu():
            self.raw = cupy.cuda.Stream(non_blocking=True)
        self._origin: tuple[float, Any] | None = None
        # Buffers that another library has finished with, though its streams may have yet to read them.
        self._returned: deque[Any] = deque()

    @contextmanager
    def current(self) -> Iterator[None]:
        """CuPy allocates and launches on the thread's current device and stream."""
        with self._gpu(), self.raw:
            self._take_back()
            yield

    @cached_property
    def workspace(self) -> Any:
        return self.empty((WORKSPACE_BYTES,), UINT8)

    @cached_property
    def cublas(self) -> libraries.Cublas:
        return libraries.Cublas(self.raw.ptr, self.empty((libraries.CUBLAS_WORKSPACE_BYTES,), UINT8))

    def empty(self, shape: Any, dtype: DType) -> Any:
        return self._cupy.empty(shape, dtype)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:  # The addresses tell the driver the direction.
            self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, self.raw.ptr)

    def clear(self, target: int, size: int) -> None:
        self._runtime.memsetAsync(target, 0, size, self.raw.ptr)

    def upload(self, array: Array) -> Any:
        with self.current():
            buffer = self.empty(array.shape, array.dtype)
            self.copy(buffer.data.ptr, array.ctypes.data, array.nbytes)
        return buffer

    def download(self, buffer: Any, array: Array) -> None:
        with self._gpu():
            self.copy(array.ctypes.data, buffer.data.ptr, array.nbytes)

    def adopt(self, foreign: Any) -> Any:
        with self._gpu():
            # A CuPy array takes the current stream for its producer's, and that is about to change.
            self.raw.wait_event(self._cupy.cuda.get_current_stream().record())
        with self.current():
            array = self._cupy.from_dlpack(foreign)
            return array if array.flags.c_contiguous else array.copy()

    def lend(self, buffer: Any, options: dict[str, Any]) -> Any:
        """A DLPack capsule. It holds a view of its own, whose end shows that the borrower has let go."""
        with self._gpu():
            weakref.finalize(loan := buffer.view(), self._returned.append, buffer).atexit = False
            return loan.__dlpack__(**options)

    def _take_back(self) -> None:
        """The pool would hand that memory on at once. The borrower's streams are unknown, so all must end."""
        if returned := [self._returned.pop() for _ in range(len(self._returned))]:
            self._runtime.deviceSynchronize()
            returned.clear()

    def record(self) -> CudaEvent:
        with self._gpu():
            return CudaEvent(self.raw.record(self._cupy.cuda.Event(disable_timing=True)), self._gpu)

    def wait(self, event: CudaEvent) -> None:
        with self._gpu():
            self.raw.wait_event(event.raw)

    def clock(self) -> Callable[[], float]:
        with self._gpu():
            # The GPU times only the gaps between events, so take one whose time the host knows.
            if self._origin is None or time.perf_counter() > self._origin[0] + ORIGIN_SECONDS:
                event = self._cupy.cuda.Stream(non_blocking=True).record()
                event.synchronize()
                self._origin = time.perf_counter(), event
            (now, origin), mark = self._origin, self.raw.record()
        return self._gpu()(lambda: now + float(self._cupy.cuda.get_elapsed_time(origin, mark)) / 1000)
