"""Matrix products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.registry import MICROSOFT, converts
from asyncflow.importers.onnx.values import moved
from asyncflow.ir.dtypes import is_float


@converts("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return with_vectors(ops.matmul, a, b)


def with_vectors(product: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A product of matrices, of which either may be a vector."""
    vectors = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a = ops.expand_dims(a, axes=(0,)) if a.ndim == 1 else a
    b = ops.expand_dims(b, axes=(1,)) if b.ndim == 1 else b
    return ops.squeeze(product(a, b), axes=vectors) if vectors else product(a, b)


@converts("Gemm", widens=True)
def gemm(
    a: Any, b: Any, c: Any = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Any:
    a = moved(a, -1, -2) if transA and a.ndim > 1 else a
    result = matmul(a, moved(b, 1, 0) if transB else b)
    result = _scaled(result, alpha)
    return astype(result if c is None or beta == 0 else result + _scaled(c, beta), a.dtype)


def _scaled(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return x * (int(factor) if factor.is_integer() and not is_float(x.dtype) else factor)


@converts("Einsum", widens=True)
def einsum(*inputs: Any, equation: str) -> Any:
    return astype(np.einsum(equation, *inputs), inputs[0].dtype)


@converts("Det", widens=True)
def determinant(x: Any) -> Any:
    return np.linalg.det(x)


@converts("Inverse", domain=MICROSOFT, widens=True)
def inverse(x: Any) -> Any:
    return np.linalg.inv(x)
