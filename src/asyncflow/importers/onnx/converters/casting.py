"""Conversions between element types."""

from typing import Any

import ml_dtypes
import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.ir import BOOL, STRING, DType
from asyncflow.ir.dtypes import DTYPES, FLOAT64, INT32, UINT8, dtype_name, is_float
from asyncflow.ops.strings.number_text import format_number, parse_number

_POWER_OF_TWO = DTYPES["float8_e8m0fnu"]
# Significant digits of a float as text, as ONNX Runtime writes it.
_DIGITS = 8
_MANTISSA_BITS = 23
# What is added to a float32's bits so that dropping the mantissa rounds as asked.
_POWER_ROUNDINGS = {"up": 2**_MANTISSA_BITS - 1, "down": 0, "nearest": 2 ** (_MANTISSA_BITS - 1)}


def converted(x: Any, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Any:
    if x.dtype == dtype:
        return x
    if STRING in (x.dtype, dtype):
        return _as_text(x) if dtype == STRING else converted(_parsed(x, dtype), dtype, saturate, round_mode)
    if dtype == _POWER_OF_TWO:
        return _as_power_of_two(x, saturate, chosen(_POWER_ROUNDINGS, round_mode, "round_mode"))
    if saturate and dtype_name(dtype).startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = np.minimum(
            np.maximum(layers.widened(x) if is_float(x.dtype) else astype(x, np.float32), -largest), largest
        )
    return ops.cast(x, dtype=dtype)


def _as_power_of_two(x: Any, saturate: bool, rounding: int) -> Any:
    x = np.abs(astype(x, np.float32))
    exponent = (ops.bitcast(x, dtype=INT32) + np.int64(rounding)) >> _MANTISSA_BITS
    # The smallest power is a subnormal float32, and the largest code is NaN.
    exponent = np.where(x <= 2.0**-127, 0, exponent)
    exponent = (
        np.minimum(exponent, 254) if saturate else np.where(x < 2.0**-127, 255, np.minimum(exponent, 255))
    )
    return ops.bitcast(astype(np.where(np.isnan(x), 255, exponent), np.uint8), dtype=_POWER_OF_TWO)


def _as_text(x: Any) -> Any:
    if not is_float(x.dtype):
        whole = x if x.dtype.kind in "iu" else astype(x, np.int64)
        return format_number(whole, style="general", flag="", width=0, precision=0)
    x = layers.widened(x)
    text = format_number(x, style="general", flag="", width=0, precision=_DIGITS)
    for applies, spelling in ((np.isnan(x), b"NaN"), (x == np.inf, b"INF"), (x == -np.inf, b"-INF")):
        text = ops.where(applies, spelling, text)
    return text


def _parsed(x: Any, dtype: DType) -> Any:
    return parse_number(x, dtype=dtype if dtype.kind in "iu" else FLOAT64)


@converts("Cast", since=6)
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return converted(x, dtype_of(to), bool(saturate), round_mode)


@converts("CastLike")
def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return converted(x, like.dtype, bool(saturate), round_mode)


@converts("BitCast")
def bit_cast(x: Any, *, to: int) -> Any:
    dtype = dtype_of(to)
    x = astype(x, np.uint8) if x.dtype == BOOL else x
    return astype(ops.bitcast(x, dtype=UINT8 if dtype == BOOL else dtype), dtype)
