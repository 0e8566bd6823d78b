"""A CUDA device, and its kernels."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from asyncflow.backends.cores import usable_cores
from asyncflow.backends.cuda import libraries
from asyncflow.backends.cuda.cupy_kernels import cupy_kernel
from asyncflow.backends.cuda.expressions import RULES
from asyncflow.backends.cuda.launches import Launches, RenderedPlan
from asyncflow.backends.cuda.source import KERNEL_NAME
from asyncflow.backends.cuda.streams import CudaStream, on_gpu
from asyncflow.backends.interface import DeviceKernel
from asyncflow.backends.plans import DevicePlan, FusingDevice, KernelFor
from asyncflow.errors import Error, needs_extra
from asyncflow.ir import Array, DType, TensorType

# Pinned memory is scarce, and CuPy's pool keeps it. A larger copy goes through the driver's own staging.
MAX_PINNED_BYTES = 256 * 2**20
# CUDA's statuses.
_OUT_OF_MEMORY, _INSUFFICIENT_DRIVER = 2, 35


def _cupy() -> Any:
    try:
        with needs_extra("cuda", "CUDA"):
            import cupy
    except ImportError as error:
        raise Error(f"CuPy is installed, but can't be imported: {error}") from error
    return cupy


class CudaDevice(FusingDevice, kind="cuda"):
    rules = RULES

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
            if error.status == _INSUFFICIENT_DRIVER and (version := runtime.driverGetVersion()):
                raise Error(
                    f"the NVIDIA driver is for CUDA {version // 1000}, which is too old for this CuPy. "
                    'Update it; or, for CUDA 12, uninstall cupy-cuda13x and run: pip install ".[cuda12]"'
                ) from error
            raise Error(f"CUDA finds no GPU, or no driver for one ({error})") from error

    def stream(self) -> CudaStream:
        return CudaStream(self._cupy, self.index)

    def host_array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = int(np.prod(shape, dtype=object)) * dtype.itemsize
        if not 0 < size <= MAX_PINNED_BYTES:
            return np.empty(shape, dtype)
        try:
            with on_gpu(self._cupy, self.index):
                return np.ndarray(shape, dtype, self._cupy.cuda.alloc_pinned_memory(size))
        except self._cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(f"can't allocate {size} bytes of pinned memory") from error
            raise

    def kernel(self, op: str, attributes: Mapping[str, Any], dtypes: Sequence[DType]) -> DeviceKernel | None:
        compute = cupy_kernel(op, attributes, dtypes)
        return compute and partial(_run_on_cupy, compute)

    def compile(self, plan: DevicePlan, resident: Callable[[Array], Any]) -> KernelFor:
        return partial(Launches, RenderedPlan(plan, resident, self.kernels))

    def kernels(self, sources: Sequence[str]) -> dict[str, Any]:
        """The loaded kernel for each source."""
        with self._lock, on_gpu(self._cupy, self.index):
            new = [source for source in dict.fromkeys(sources) if source not in self._kernels]
            compile_one = partial(libraries.cubin, architecture=f"sm_{self._device.compute_capability}")
            with ThreadPoolExecutor(usable_cores()) as threads:
                for source, code in zip(new, threads.map(compile_one, new)):
                    module = self._cupy.cuda.Module()
                    module.load(code)
                    self._kernels[source] = module.get_function(KERNEL_NAME)
            return {source: self._kernels[source] for source in sources}


def _run_on_cupy(
    compute: Callable[..., Any], stream: CudaStream, operands: Sequence[Any], types: Sequence[TensorType]
) -> list[Any]:
    with stream.current():
        result = compute(*operands)
        if (made := TensorType(result.shape, result.dtype)) != types[0]:
            raise TypeError(f"CuPy gave {made}, not {types[0]}")
        is_shared = result.base is not None or any(result is operand for operand in operands)
        return [result if result.flags.c_contiguous and not is_shared else result.copy()]
