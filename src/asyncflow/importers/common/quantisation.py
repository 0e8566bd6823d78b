"""Linear quantisation, and exact integer products. Scales and zero points must broadcast as they are."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.layers import widened
from asyncflow.importers.common.operands import astype
from asyncflow.ir import DType

# float32 holds every integer up to this, so sums that stay below it are exact in any order.
_EXACT_IN_FLOAT32 = 2**24


def quantise(x: Any, scale: Any, zero_point: Any, dtype: DType) -> Any:
    """`x / scale`, rounded half to even, plus the zero point, saturated to an integer dtype."""
    return saturated(np.rint(widened(x / scale)), zero_point, dtype)


def saturated(whole_numbers: Any, zero_point: Any, dtype: DType) -> Any:
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    if limits.bits > 16:
        whole_numbers = astype(whole_numbers, np.float64)
    shifted = whole_numbers + astype(zero_point, whole_numbers.dtype)
    return astype(np.minimum(np.maximum(shifted, int(limits.min)), int(limits.max)), dtype)


def dequantise(x: Any, scale: Any, zero_point: Any = None) -> Any:
    """The result has the scale's dtype."""
    factor = widened(scale)
    return astype(centred(x, zero_point, factor.dtype) * factor, scale.dtype)


def centred(x: Any, zero_point: Any, dtype: Any = np.float32) -> Any:
    is_zero = zero_point is None or (not isinstance(zero_point, Tracer) and not np.any(zero_point))
    return astype(x, dtype) if is_zero else astype(x, dtype) - astype(zero_point, dtype)


def exact_product(
    product: Callable[[Any, Any], Any],
    x: Any,
    x_zero: Any,
    weights: Any,
    weight_zero: Any,
    summed: tuple[int, ...],
) -> Any:
    """`product(x - x_zero, weights - weight_zero)` of 8- or 16-bit integers, as floats that are exact.

    `summed` are the axes of `weights` that one result adds up. Floats have far faster kernels than integers.
    """
    dtype: Any = np.float64
    if not isinstance(weights, Tracer) and not isinstance(weight_zero, Tracer):
        largest_sum = np.abs(centred(weights, weight_zero)).sum(summed, np.float64).max(initial=0)
        if largest_sum * 2 ** (8 * x.dtype.itemsize) <= _EXACT_IN_FLOAT32:
            dtype = np.float32
    return product(centred(x, x_zero, dtype), centred(weights, weight_zero, dtype))
