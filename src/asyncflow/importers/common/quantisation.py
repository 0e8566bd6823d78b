"""Linear quantisation, by the quantised ops where they take the dtype. Scales and zero points broadcast."""

from typing import Any

import ml_dtypes
import numpy as np

from asyncflow import ops
from asyncflow.importers.common.layers import widened
from asyncflow.importers.common.operands import astype, is_constant
from asyncflow.ir import DType
from asyncflow.ops.arrays.quantised import is_integer_within


def quantise(x: Any, scale: Any, zero_point: Any, dtype: DType) -> Any:
    """`x / scale`, rounded half to even, plus the zero point, saturated to an integer dtype."""
    if x.dtype == scale.dtype == np.float32 and is_integer_within(dtype, 2):
        return ops.quantise(x, scale, astype(zero_point, dtype))
    return saturated(np.rint(widened(x / scale)), zero_point, dtype)


def saturated(whole_numbers: Any, zero_point: Any, dtype: DType) -> Any:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    if limits.bits > 16:
        whole_numbers = astype(whole_numbers, np.float64)
    shifted = whole_numbers + astype(zero_point, whole_numbers.dtype)
    return astype(np.minimum(np.maximum(shifted, int(limits.min)), int(limits.max)), dtype)


def dequantise(x: Any, scale: Any, zero_point: Any = None) -> Any:
    """The result has the scale's dtype."""
    factor, zero_point = widened(scale), zero_point_of(x, zero_point)
    # Weights stay as they are stored, but a converter may need a lone number to be a constant.
    is_number = is_constant(x) and not x.ndim
    if (
        is_integer_within(x.dtype, 4)
        and zero_point.dtype == x.dtype
        and factor.dtype.kind == "f"
        and not is_number
    ):
        return astype(ops.dequantise(x, factor, zero_point), scale.dtype)
    return astype(centred(x, zero_point, factor.dtype) * factor, scale.dtype)


def zero_point_of(x: Any, given: Any) -> Any:
    """A scalar 0, if it is left out or all zeros."""
    return np.zeros((), x.dtype) if _is_zero(given) else given


def _is_zero(zero_point: Any) -> bool:
    return zero_point is None or (is_constant(zero_point) and not np.any(zero_point))


def centred(x: Any, zero_point: Any, dtype: Any = np.float32) -> Any:
    return astype(x, dtype) if _is_zero(zero_point) else astype(x, dtype) - astype(zero_point, dtype)


def are_bytes(*factors: Any) -> bool:
    """Whether the integer products take these."""
    return all(is_integer_within(factor.dtype, 1) for factor in factors)
