"""The matrix product."""

import math
from typing import Any

import numpy as np

from asyncflow.ir import STRING, Array, Op, Size, TensorType, Value, dims
from asyncflow.ops.registry import Trait, define
from asyncflow.ops.rules import broadcast_rows, broadcast_shapes, require, same_dtype, same_size

# Vector units do about this many multiply-adds in the time of one elementwise step.
MULTIPLY_ADDS_PER_STEP = 8


def _matmul_type(a: Value, b: Value) -> TensorType:
    dtype = same_dtype(a, b)
    require(dtype != STRING, "matmul takes numbers, not strings")
    if not (a.ranked and b.ranked):
        return TensorType(None, dtype)
    require(min(a.ndim, b.ndim) >= 2, f"matmul takes matrices or stacks of them, not {a.type} and {b.type}")
    try:
        same_size(a.shape[-1], b.shape[-2])
    except ValueError:
        raise ValueError(f"can't multiply {a.shape} by {b.shape}: the inner sizes differ") from None
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    return TensorType((*stack, a.shape[-2], b.shape[-1]), dtype)


def _matmul(a: Array, b: Array) -> Array:
    require(min(a.ndim, b.ndim) >= 2, "matmul takes matrices or stacks of them")
    dtype = a.dtype
    if dtype.kind not in "biuc" and dtype.itemsize < 4:
        a, b = a.astype(np.float32), b.astype(np.float32)  # BLAS has no narrow floats.
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # One large product is faster than a stack of small ones.
        result = (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    else:
        result = a @ b
    return np.asarray(result, dtype)


def product_cost(op: Op, depth: Size) -> Size:
    """For an op that adds up that many products for each element of its result."""
    return dims.product(op.result.tensor.shape or (dims.symbol(),)) * (depth // MULTIPLY_ADDS_PER_STEP + 1)


def _matmul_rows(op: Op, index: int, axis: int) -> int | None:
    contracted = op.operands[index].ndim - 1 - index
    return None if axis == contracted else broadcast_rows(op, index, axis)


def _matmul_gradient(g: Any, result: Any, a: Any, b: Any) -> tuple[Any, Any]:
    def of_b() -> Any:
        if b.ndim > 2 or a.ndim == 2:
            return matmul(np.swapaxes(a, -1, -2), g)
        # One product over all the rows, where a stack of them would have to be summed.
        rows = math.prod(a.shape[:-1])
        return matmul(np.reshape(a, (rows, a.shape[-1])).T, np.reshape(g, (rows, g.shape[-1])))

    return lambda: matmul(g, np.swapaxes(b, -1, -2)), of_b


matmul = define(
    "matmul",
    _matmul_type,
    _matmul,
    cost=lambda op: product_cost(op, (op.operands[0].tensor.shape or (1,))[-1]),
    rows=_matmul_rows,
    gradient=_matmul_gradient,
    traits=Trait.SIMPLE,
)


def is_movable_scale(factor: Array | None) -> bool:
    """Whether a matrix's factor may be applied to its product instead. One far from 1 keeps sums in range."""
    return factor is not None and factor.ndim == 0 and bool(2**-8 <= abs(factor) <= 2**8)
