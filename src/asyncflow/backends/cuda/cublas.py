"""Matrix products by cuBLAS. CuPy's own binding refuses to run while a CUDA graph is being captured."""

import os
from ctypes import byref, c_double, c_float, c_longlong, c_size_t, c_void_p
from typing import Any

from asyncflow.backends.cuda.libraries import library
from asyncflow.backends.cuda.lowering import matrix_layout
from asyncflow.errors import Error
from asyncflow.loops.nodes import Node

# What NVIDIA recommends for Hopper. With a workspace of its own, a product allocates nothing inside a graph.
WORKSPACE_BYTES = 32 * 2**20
_DEFAULT_MATH, _TF32_MATH = 0, 3
_ALLOC_FAILED = 3


class Gemm:
    """The arguments for a node's product, but for its three addresses."""

    def __init__(self, node: Node) -> None:
        sizes: Any = (*node.target.shape, node.arrays[0].shape[-1])
        self.count, rows, columns, depth = sizes
        self.is_double = node.target.dtype.itemsize == 8
        number = c_double if self.is_double else c_float
        self.one, self.zero = byref(number(1)), byref(number(0))
        # cuBLAS reads by columns, so it sees each matrix transposed: it is asked for Cᵀ = Bᵀ Aᵀ.
        self.views = node.arrays[1], node.arrays[0], node.target
        layouts: Any = [matrix_layout(view) for view in self.views]
        strides: Any = [view.strides[0] for view in self.views]
        self.sizes = int(layouts[0][0]), int(layouts[1][0]), columns, rows, depth
        self.steps = [(leading, c_longlong(stride)) for (_, leading), stride in zip(layouts, strides)]


class Cublas:
    """A handle for one stream of the current device."""

    def __init__(self, stream: int, workspace: Any) -> None:
        self._library, self._handle, self._workspace = library("cublas"), c_void_p(), workspace
        cublas, handle = self._library, self._handle
        _check(cublas.cublasCreate_v2(byref(handle)))
        # This resets the workspace, so it is first.
        _check(cublas.cublasSetStream_v2(handle, c_void_p(stream)))
        _check(cublas.cublasSetWorkspace_v2(handle, c_void_p(workspace.data.ptr), c_size_t(workspace.nbytes)))
        # The switch that CuPy's own products obey.
        wants_tf32 = int(os.environ.get("CUPY_TF32", "0")) > 0
        _check(cublas.cublasSetMathMode(handle, _TF32_MATH if wants_tf32 else _DEFAULT_MATH))

    def multiply(self, gemm: Gemm, addresses: list[int]) -> None:
        cublas = self._library
        call = cublas.cublasDgemmStridedBatched if gemm.is_double else cublas.cublasSgemmStridedBatched
        left, right, result = ((c_void_p(address), *steps) for address, steps in zip(addresses, gemm.steps))
        _check(call(self._handle, *gemm.sizes, gemm.one, *left, *right, gemm.zero, *result, gemm.count))


def _check(status: int) -> None:
    if status == _ALLOC_FAILED:
        raise MemoryError("cuBLAS is out of memory")
    if status:
        raise Error(f"cuBLAS failed with status {status}")
