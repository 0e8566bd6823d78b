"""Ops that change the element type, or round within it."""

from typing import Any

import ml_dtypes
import numpy as np

from asyncflow import ops
from asyncflow.importers.common.layers import widened
from asyncflow.importers.common.operands import cast
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.stablehlo.converters.arithmetic import unsigned
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import Value, elementwise
from asyncflow.ir import DType
from asyncflow.ir.dtypes import is_float, is_integer, portable
from asyncflow.ops.arrays.shapes import view_as

# Unlike NumPy's, these know the narrow types.
_INTEGER_LIMITS: Any = ml_dtypes.iinfo
_FLOAT_LIMITS: Any = ml_dtypes.finfo


@converts("convert", takes="values")
def convert(x: Value, *, dtype: DType) -> Value:
    return x if x.dtype == dtype else elementwise(converted(x.compact, dtype), [x])


def converted(x: Any, dtype: DType) -> Any:
    """As in XLA, a float that doesn't fit an integer saturates, and NaN becomes zero."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = ops.real(x)
    if not (is_float(x.dtype) and is_integer(dtype)):
        return cast(x, dtype)
    x, limits, wide = widened(x), _INTEGER_LIMITS(dtype), portable(dtype)
    # Both are powers of two, which a float holds exactly.
    least, beyond = float(limits.min), float(limits.max + 1)
    whole = cast(np.where(x < beyond, np.maximum(x, least), 0), wide)
    return cast(np.where(x >= beyond, np.array(limits.max, wide), whole), dtype)


def _bits_in(dtype: DType) -> int:
    if is_float(dtype) or is_integer(dtype):
        return int((_FLOAT_LIMITS if is_float(dtype) else _INTEGER_LIMITS)(dtype).bits)
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


@converts("bitcast_convert", takes="values")
def bitcast(value: Value, *, dtype: DType) -> Any:
    """A narrower type adds a last axis, and a wider one uses it up. The low bits come first."""
    had, has = _bits_in(value.dtype), _bits_in(dtype)
    if had == has:
        return (
            value if value.dtype == dtype else elementwise(ops.bitcast(value.compact, dtype=dtype), [value])
        )
    if min(had, has) >= 8:
        x = value.array
        return (
            view_as(ops.expand_dims(x, axes=(-1,)), dtype=dtype)
            if had > has
            else view_as(x, dtype=dtype)[..., 0]
        )
    if not is_integer(value.dtype if had < has else dtype):
        raise Unsupported("of the types narrower than a byte, only integers can be packed and unpacked")
    word = np.dtype(f"u{max(had, has, 8) // 8}")
    shifts = np.arange(0, max(had, has), min(had, has)).astype(word)
    if had > has:
        return cast(ops.expand_dims(unsigned(value.array), axes=(-1,)) >> shifts, dtype)
    fields = (cast(cast(value.array, portable(value.dtype)), word) & (2**had - 1)) << shifts
    return ops.bitcast(ops.reduce_sum(fields, axes=(-1,), keepdims=False), dtype=dtype)


@converts("reduce_precision", takes="elements")
def reduce_precision(x: Any, *, exponent_bits: int, mantissa_bits: int) -> Any:
    """Rounds to nearest even. What the narrower exponent can't hold becomes an infinity or zero."""
    own, y = _FLOAT_LIMITS(x.dtype), widened(x)
    if mantissa_bits < own.nmant:
        bits, dropped = unsigned(y), np.finfo(y.dtype).nmant - mantissa_bits
        rounded = (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped << dropped
        y = ops.bitcast(rounded, dtype=y.dtype)
    if exponent_bits < own.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        y = np.where(
            np.abs(y) >= 2.0 ** (bias + 1), y * np.inf, np.where(np.abs(y) < 2.0 ** (1 - bias), y * 0, y)
        )
    return ops.where(np.isnan(x), x, cast(y, x.dtype))
