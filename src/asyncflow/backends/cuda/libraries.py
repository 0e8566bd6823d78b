"""NVIDIA's compiler and its matrix products, through ctypes.

CuPy's own bindings won't do: it always flushes subnormal floats to zero, which NumPy doesn't, and it refuses
to call cuBLAS while a CUDA graph is being captured.
"""

import ctypes
import hashlib
import os
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

from asyncflow.backends import code_cache
from asyncflow.backends.plans import Gemm, matrix_layout
from asyncflow.errors import Error, needs_extra
from asyncflow.loops.conditions import Measure

# NumPy rounds a product before it adds it. Fused kernels wait for memory, not for arithmetic.
OPTIONS = ("--std=c++17", "--fmad=false")
# What NVIDIA recommends for Hopper. With a workspace of its own, a product allocates nothing inside a graph.
CUBLAS_WORKSPACE_BYTES = 32 * 2**20
_DEFAULT_MATH, _TF32_MATH = 0, 3
_ALLOC_FAILED = 3


@cache
def library(name: str) -> Any:
    """Found as CuPy finds it: among NVIDIA's Python packages, or in a CUDA toolkit."""
    with needs_extra("cuda", "A CUDA device"):
        from cuda import pathfinder
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (pathfinder.DynamicLibNotFoundError, OSError) as error:
        raise Error(
            f'CUDA\'s {name} is missing. In a clone of asyncflow, run: pip install ".[cuda]"'
        ) from error


def cubin(source: str, architecture: str) -> bytes:
    """The code for an architecture such as `sm_90`, from the compile cache if it is there."""
    nvrtc, major, minor = library("nvrtc"), c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    options = [*OPTIONS, f"--gpu-architecture={architecture}"]
    key = hashlib.sha256(repr((source, options, major.value, minor.value)).encode()).hexdigest()
    code = code_cache.read(key)
    if code is None:
        code = _compile(nvrtc, source, options)
        code_cache.write(key, code)
    return code


def _compile(nvrtc: Any, source: str, options: list[str]) -> bytes:
    program = c_void_p()
    _check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"fused.cu", 0, None, None))
    try:
        words = (c_char_p * len(options))(*(option.encode() for option in options))
        if nvrtc.nvrtcCompileProgram(program, len(options), words):
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise Error(f"NVRTC refused a kernel (jit=False avoids it): {log[:-1].decode(errors='replace')}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _fetch(program: c_void_p, get_size: Any, get: Any) -> bytes:
    size = c_size_t()
    _check(get_size(program, byref(size)))
    data = ctypes.create_string_buffer(size.value)
    _check(get(program, data))
    return data.raw


def _check(status: int) -> None:
    if status:
        raise Error(f"NVRTC failed with status {status}")


class GemmCall:
    """The arguments for a product, but for its three addresses."""

    def __init__(self, node: Gemm, measure: Measure) -> None:
        self.count, rows, columns, depth = map(measure, (*node.target.shape, node.arrays[0].shape[-1]))
        self.is_double = node.target.dtype.itemsize == 8
        number = c_double if self.is_double else c_float
        self.one, self.zero = byref(number(1)), byref(number(0))
        # cuBLAS reads by columns, so it sees each matrix transposed: it is asked for Cᵀ = Bᵀ Aᵀ.
        views, self.is_empty = (*node.arrays[::-1], node.target), not measure(node.target.count)
        self.pointers = [(view.memory, measure(view.offset) * view.dtype.itemsize) for view in views]
        layouts: Any = [matrix_layout(view) for view in views]
        self.sizes = int(layouts[0][0]), int(layouts[1][0]), columns, rows, depth
        strides = (c_longlong(measure(view.strides[0])) for view in views)
        self.steps = [(measure(gap), stride) for (_, gap), stride in zip(layouts, strides)]


class Cublas:
    """A handle for one stream of the current device."""

    def __init__(self, stream: int, workspace: Any) -> None:
        self._library, self._handle, self._workspace = library("cublas"), c_void_p(), workspace
        cublas, handle = self._library, self._handle
        _check_blas(cublas.cublasCreate_v2(byref(handle)))
        # This resets the workspace, so it is first.
        _check_blas(cublas.cublasSetStream_v2(handle, c_void_p(stream)))
        _check_blas(
            cublas.cublasSetWorkspace_v2(handle, c_void_p(workspace.data.ptr), c_size_t(workspace.nbytes))
        )
        # The switch that CuPy's own products obey.
        wants_tf32 = int(os.environ.get("CUPY_TF32", "0")) > 0
        _check_blas(cublas.cublasSetMathMode(handle, _TF32_MATH if wants_tf32 else _DEFAULT_MATH))

    def multiply(self, gemm: GemmCall, addresses: list[int]) -> None:
        cublas = self._library
        call = cublas.cublasDgemmStridedBatched if gemm.is_double else cublas.cublasSgemmStridedBatched
        left, right, result = ((c_void_p(address), *steps) for address, steps in zip(addresses, gemm.steps))
        _check_blas(call(self._handle, *gemm.sizes, gemm.one, *left, *right, gemm.zero, *result, gemm.count))


def _check_blas(status: int) -> None:
    if status == _ALLOC_FAILED:
        raise MemoryError("cuBLAS is out of memory")
    if status:
        raise Error(f"cuBLAS failed with status {status}")
