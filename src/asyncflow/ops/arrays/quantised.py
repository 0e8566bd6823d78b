"""Linear quantisation: integers that stand for `(stored - zero) * scale`, and exact products of bytes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from asyncflow.ir import Array, DType, Op, Shape, TensorType, Value
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, INT32, dtype_name
from asyncflow.ops.arrays.elementwise import define_elementwise
from asyncflow.ops.arrays.products import matmul
from asyncflow.ops.arrays.windows import Padding, Steps, conv
from asyncflow.ops.registry import OpDef, Trait, define
from asyncflow.ops.rules import broadcast_rows, broadcast_shapes, require, same_dtype

# float32 holds every integer up to this, so sums that stay below it are exact in any order.
EXACT_IN_FLOAT32 = 2**24
# How far a byte can be from its zero point.
BYTE_REACH = 255


def is_integer_within(dtype: DType, size: int) -> bool:
    """Whether it is one of NumPy's own integers, of at most that many bytes."""
    return dtype.kind in "iu" and dtype.isbuiltin == 1 and dtype.itemsize <= size


def _require_integer(dtype: DType, size: int) -> None:
    if not is_integer_within(dtype, size):
        raise TypeError(f"expected integers of up to {8 * size} bits, not {dtype_name(dtype)}")


def _broadcast(dtype: DType, *operands: Value) -> TensorType:
    return TensorType(broadcast_shapes(*(operand.tensor.shape for operand in operands)), dtype)


def _quantise_type(x: Value, scale: Value, zero: Value) -> TensorType:
    require(same_dtype(x, scale) == FLOAT32, f"expected float32, not {x.type}")
    _require_integer(zero.dtype, 2)
    return _broadcast(zero.dtype, x, scale, zero)


def _quantise(x: Array, scale: Array, zero: Array) -> Any:
    limits = np.iinfo(zero.dtype)
    return np.fmin(np.fmax(np.rint(x / scale) + zero, limits.min), limits.max).astype(zero.dtype)


def _dequantise_type(x: Value, scale: Value, zero: Value) -> TensorType:
    _require_integer(same_dtype(x, zero), 4)
    require(scale.dtype in (FLOAT32, FLOAT64), f"a scale must be float32 or float64, not {scale.type}")
    return _broadcast(scale.dtype, x, scale, zero)


def _dequantise(x: Array, scale: Array, zero: Array) -> Any:
    return (x.astype(scale.dtype) - zero.astype(scale.dtype)) * scale


def _rescale_type(x: Value, multiplier: Value, shift: Value, *, halves_up: bool = False) -> TensorType:
    require(same_dtype(x, multiplier, shift) == INT32, f"expected int32, not {x.type}")
    return _broadcast(INT32, x, multiplier, shift)


def _rescale(x: Array, multiplier: Array, shift: Array, *, halves_up: bool = False) -> Any:
    high, count = (x.astype(np.int64) * multiplier + 2**30) >> 31, (shift & 31).astype(np.int64)
    nudge = ((1 << count) >> 1) - ((high < 0) & (count > 0) & (not halves_up))
    return ((high + nudge) >> count).astype(INT32)


# `x / scale`, rounded half to even, plus `zero`, within the range of its dtype. NaN gives the lowest.
quantise = define_elementwise("quantise", _quantise_type, _quantise)
# `(x - zero) * scale`, in the scale's dtype.
dequantise: OpDef = define(
    "dequantise",
    _dequantise_type,
    _dequantise,
    rows=broadcast_rows,
    gradient=lambda g, y, x, scale, zero: (None, lambda: g * dequantise(x, np.ones((), y.dtype), zero), None),
    traits=Trait.ELEMENTWISE | Trait.SIMPLE | Trait.UNPACKS,
)
# `x * multiplier / 2**(31 + shift)`, by the shift's low five bits. As fixed-point processors do, it rounds
# twice: halves up after 31 bits, then halves away from zero; or with `halves_up`, up again.
rescale = define_elementwise("rescale", _rescale_type, _rescale)


def zero_fits(zero: Shape, factor: Shape, varies_along: range) -> bool:
    """Whether a zero point is sure to fit its factor, and to be the same throughout each sum."""
    pairs = enumerate(zip(zero, factor))
    return len(zero) in (0, len(factor)) and all(
        own == 1 or (own == size and axis in varies_along) for axis, (own, size) in pairs
    )


def kept_axes(product: str, rank: int, weights_rank: int) -> tuple[range, range]:
    """The axes of each factor along which its zero point may vary."""
    return range(rank - 1 if product == "integer_matmul" else 1), range(weights_rank - 1, weights_rank)


def _as_sums(product: str, *operands: Value) -> list[Value]:
    """The factors as int32, once their zero points are checked as far as the types allow."""
    require(all(operand.ranked for operand in operands), "an integer product needs operands of known rank")
    factors = operands[:2]
    for x, zero, axes in zip(factors, operands[2:], kept_axes(product, *(x.ndim for x in factors))):
        _require_integer(same_dtype(x, zero), 1)
        sizes = [own if isinstance(own, int) else 1 for own in zero.shape]
        hoped = [size if isinstance(size, int) else own for own, size in zip(sizes, x.shape)]
        fits = zero.ndim in (0, x.ndim) and zero_fits(tuple(sizes), tuple(hoped), axes)
        require(fits, f"the zero point {zero.type} doesn't fit {x.type}")
    return [Value(TensorType(x.shape, INT32)) for x in factors]


def _centred(product: str, depth: int, *operands: Array) -> Iterator[Array]:
    """The factors as floats in which sums of that length are exact, since floats have far faster kernels."""
    dtype, factors = FLOAT32 if depth * BYTE_REACH**2 <= EXACT_IN_FLOAT32 else FLOAT64, operands[:2]
    for x, zero, axes in zip(factors, operands[2:], kept_axes(product, *(x.ndim for x in factors))):
        require(zero_fits(zero.shape, x.shape, axes), f"the zero point {zero.shape} doesn't fit {x.shape}")
        yield x.astype(dtype) - zero.astype(dtype)


def _wrapped(sums: Array) -> Array:
    return (sums if sums.dtype == FLOAT32 else sums.astype(np.int64)).astype(INT32)


def _matmul_type(x: Value, weights: Value, zero: Value, weight_zero: Value) -> Any:
    return matmul.infer(*_as_sums("integer_matmul", x, weights, zero, weight_zero))


def _matmul(x: Array, *others: Array) -> Array:
    return _wrapped(matmul.kernel(*_centred("integer_matmul", x.shape[-1], x, *others)))


def _matmul_rows(op: Op, index: int, axis: int) -> int | None:
    assert matmul.rows is not None
    return matmul.rows(replace(op, operands=op.operands[index // 2 * 2 :]), index % 2, axis)


def _conv_type(
    x: Value,
    filters: Value,
    zero: Value,
    filter_zero: Value,
    *,
    strides: Steps,
    dilations: Steps,
    padding: Padding,
    groups: int,
) -> Any:
    factors = _as_sums("integer_conv", x, filters, zero, filter_zero)
    return conv.infer(*factors, strides=strides, dilations=dilations, padding=padding, groups=groups)


def _conv(x: Array, filters: Array, *zeros: Array, **geometry: Any) -> Array:
    factors = _centred("integer_conv", math.prod(filters.shape[:-1]), x, filters, *zeros)
    return _wrapped(conv.kernel(*factors, **geometry))


# The products of `x - zero` and `weights - weight_zero`, as int32 that wrap around. A zero point is a scalar,
# or has its factor's rank: one for each row or image on the left, and for each column on the right.
integer_matmul = define(
    "integer_matmul", _matmul_type, _matmul, cost=matmul.cost, rows=_matmul_rows, traits=Trait.SIMPLE
)
integer_conv = define(
    "integer_conv",
    _conv_type,
    _conv,
    cost=conv.cost,
    rows=lambda op, index, axis: 0 if index in (0, 2) and axis == 0 else None,
    traits=Trait.INFALLIBLE,
)
