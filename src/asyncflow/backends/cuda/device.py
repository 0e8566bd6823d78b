"""A CUDA device's streams, events and memory. Every call of CuPy is here, or on an object made here."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from asyncflow.backends.cores import usable_cores
from asyncflow.backends.cpu.machine.assembler import Declined
from asyncflow.backends.cuda import cublas, nvrtc, programs
from asyncflow.backends.cuda.cupy_kernels import fallback
from asyncflow.backends.cuda.lowering import lowered
from asyncflow.backends.cuda.source import KERNEL_NAME
from asyncflow.backends.interface import FusingDevice, Kernel, Stream
from asyncflow.errors import Error, needs_extra
from asyncflow.ir import Array, DType, Graph, TensorType

# Pinned memory is scarce, and CuPy's pool keeps it. A larger copy goes through the driver's own staging.
MAX_PINNED_BYTES = 256 * 2**20
# The gap between two events is a float32 of milliseconds, so a profile's origin is renewed this often.
ORIGIN_SECONDS = 5
_BYTE = np.dtype(np.uint8)


def _cupy() -> Any:
    try:
        with needs_extra("cuda", "CUDA"):
            import cupy
    except ImportError as error:
        raise Error(f"CuPy is installed, but can't be imported: {error}") from error
    return cupy


class CudaEvent:
    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def is_set(self) -> bool:
        return bool(self.raw.done)

    def wait(self) -> None:
        self.raw.synchronize()


class CudaStream(Stream):
    """Its buffers are C-contiguous CuPy arrays, from CuPy's pool."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self._runtime, self._device = cupy, cupy.cuda.runtime, cupy.cuda.Device(index)
        with self._device:
            self.raw = cupy.cuda.Stream(non_blocking=True)
        self._origin: tuple[float, Any] | None = None

    @contextmanager
    def current(self) -> Iterator[None]:
        """CuPy allocates and launches on the thread's current device and stream."""
        with self._device, self.raw:
            yield

    @cached_property
    def workspace(self) -> Any:
        return self.empty((programs.WORKSPACE_BYTES,), _BYTE)

    @cached_property
    def cublas(self) -> cublas.Cublas:
        return cublas.Cublas(self.raw.ptr, self.empty((cublas.WORKSPACE_BYTES,), _BYTE))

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
        with self._device:
            self.copy(array.ctypes.data, buffer.data.ptr, array.nbytes)

    def adopt(self, foreign: Any) -> Any:
        with self._device:
            # A CuPy array takes the current stream for its producer's, and that is about to change.
            self.raw.wait_event(self._cupy.cuda.get_current_stream().record())
        with self.current():
            array = self._cupy.from_dlpack(foreign)
            return array if array.flags.c_contiguous else array.copy()

    def record(self) -> CudaEvent:
        with self._device:
            return CudaEvent(self.raw.record(self._cupy.cuda.Event(disable_timing=True)))

    def wait(self, event: CudaEvent) -> None:
        with self._device:
            self.raw.wait_event(event.raw)

    def clock(self) -> Callable[[], float]:
        with self._device:
            # The GPU times only the gaps between events, so take one whose time the host knows.
            if self._origin is None or time.perf_counter() > self._origin[0] + ORIGIN_SECONDS:
                event = self._cupy.cuda.Stream(non_blocking=True).record()
                event.synchronize()
                self._origin = time.perf_counter(), event
            (now, origin), mark = self._origin, self.raw.record()
        return lambda: now + float(self._cupy.cuda.get_elapsed_time(origin, mark)) / 1000


class CudaDevice(FusingDevice, kind="cuda"):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._cupy = _cupy()
        self._device = self._cupy.cuda.Device(index)
        self._kernels: dict[str, Any] = {}
        self._lock = threading.Lock()

    @classmethod
    def count(cls) -> int:
        runtime = _cupy().cuda.runtime
        try:
            return int(runtime.getDeviceCount())
        except runtime.CUDARuntimeError as error:
            raise Error(f"CUDA finds no GPU, or no driver for one ({error})") from error

    def stream(self) -> CudaStream:
        return CudaStream(self._cupy, self.index)

    def host_array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = int(np.prod(shape, dtype=object)) * dtype.itemsize
        if not 0 < size <= MAX_PINNED_BYTES:
            return np.empty(shape, dtype)
        with self._device:
            return np.ndarray(shape, dtype, self._cupy.cuda.alloc_pinned_memory(size))

    def kernel(self, op: str, attributes: Mapping[str, Any], dtypes: Sequence[DType]) -> Kernel | None:
        compute = fallback(op, attributes, dtypes)
        return compute and partial(_run_fallback, compute)

    def compile(self, graph: Graph, resident: Callable[[Array], Any]) -> Kernel | None:
        try:
            return programs.Program(self, lowered(graph), resident)
        except Declined:
            return None

    def kernels(self, sources: Sequence[str]) -> dict[str, Any]:
        """The loaded kernel for each source."""
        with self._lock, self._device:
            new = [source for source in dict.fromkeys(sources) if source not in self._kernels]
            compile_one = partial(nvrtc.cubin, architecture=f"sm_{self._device.compute_capability}")
            with ThreadPoolExecutor(usable_cores()) as threads:
                for source, code in zip(new, threads.map(compile_one, new)):
                    module = self._cupy.cuda.Module()
                    module.load(code)
                    self._kernels[source] = module.get_function(KERNEL_NAME)
            return {source: self._kernels[source] for source in sources}


def _run_fallback(
    compute: Callable[..., Any], stream: CudaStream, operands: Sequence[Any], types: Sequence[TensorType]
) -> list[Any]:
    with stream.current():
        result = compute(*operands)
        if (made := TensorType(result.shape, result.dtype)) != types[0]:
            raise TypeError(f"CuPy gave {made}, not {types[0]}")
        is_shared = result.base is not None or any(result is operand for operand in operands)
        return [result if result.flags.c_contiguous and not is_shared else result.copy()]
