"""Numbers as a given dtype. Only rounding may change a value to make it fit."""

from collections.abc import Sequence
from decimal import Decimal

import ml_dtypes
import numpy as np

from asyncflow.batch.outcomes import BadValue
from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import dtype_name, is_float


def takes_fractions(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def from_decimals(numbers: Sequence[Decimal], dtype: DType) -> Array:
    if takes_fractions(dtype):
        floats = np.array([float(number) for number in numbers], np.float64)
        for at in np.flatnonzero(np.isinf(floats)).tolist():
            if numbers[at].is_finite():
                raise _misfit(numbers[at], dtype)
        return floats
    low, high = _range(dtype)
    for number in numbers:
        if not (number.is_finite() and low <= number <= high and number == number.to_integral_value()):
            raise _misfit(number, dtype)
    return np.array([int(number) for number in numbers], np.int64 if low else np.uint64)


def _range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def fitted_to(numbers: Array, dtype: DType) -> Array:
    if numbers.dtype == dtype:
        return numbers
    with np.errstate(all="ignore"):
        fitted = numbers.astype(dtype)
        if takes_fractions(dtype):
            wrong = np.isfinite(numbers) & ~np.isfinite(fitted)
        else:
            low, high = _range(dtype)
            exact = numbers.astype({"f": np.float64, "b": np.int64}.get(numbers.dtype.kind, numbers.dtype))
            wrong = (exact < low) | (exact >= high + 1) | (fitted.astype(exact.dtype) != exact)
    if wrong.any():
        raise _misfit(numbers[wrong][0], dtype)
    return fitted


def _misfit(number: object, dtype: DType) -> BadValue:
    return BadValue(f"has {number!s:.60}, which doesn't fit {dtype_name(dtype)}")
