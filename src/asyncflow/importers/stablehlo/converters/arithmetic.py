"""Elementwise arithmetic. What the specification leaves open, such as a division by zero, is as in XLA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import truncated_quotient
from asyncflow.importers.common.layers import batch_norm, moments, sigmoid, widened
from asyncflow.importers.common.operands import cast, is_constant, is_nonnegative
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import Value, elementwise
from asyncflow.ir import DType
from asyncflow.ir.dtypes import portable
from asyncflow.ops.arrays.elementwise import from_parts


def in_wide_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """A converter that computes in one of NumPy's own dtypes, with at least 32 bits for a float."""

    def converter(*operands: Any, dtype: DType) -> Any:
        return cast(function(*(widened(cast(x, portable(x.dtype))) for x in operands)), dtype)

    return converter


def unsigned(x: Any) -> Any:
    """The same bits."""
    return x if x.dtype.kind == "u" else ops.bitcast(x, dtype=np.dtype(f"u{x.dtype.itemsize}"))


def signed(x: Any) -> Any:
    return x if x.dtype.kind == "i" else ops.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))


def _is_positive(x: Any) -> bool:
    """Of a size, it is enough that it isn't negative: JAX divides by none that may be zero."""
    return (
        bool(np.all(np.asarray(x) > 0)) if is_constant(x) else x.value.sizes is not None and is_nonnegative(x)
    )


def _divide(a: Any, b: Any) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    quotient = truncated_quotient(a, b)
    return quotient if _is_positive(b) else np.where(b == 0, ~np.zeros((), a.dtype), quotient)


def _remainder(a: Any, b: Any) -> Any:
    if a.dtype.kind not in "iu":
        return np.fmod(a, b)
    rest = a - a // b * b if is_nonnegative(a) and is_nonnegative(b) else np.fmod(a, b)
    return rest if _is_positive(b) else np.where(b == 0, a, rest)


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind != "i" or is_nonnegative(exponent):
        return np.power(base, exponent)
    # Of the reciprocals, only those of 1 and -1 are integers.
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


def _sign(x: Any) -> Any:
    return np.where(x == 0, x, np.sign(x)) if x.dtype.kind == "f" else np.sign(x)


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _leading_zeros(x: Any) -> Any:
    bits = unsigned(x)
    for step in range((8 * x.dtype.itemsize).bit_length() - 1):
        bits = bits | (bits >> (1 << step))
    return np.bitwise_count(~bits)


def _bitwise(on_integers: np.ufunc, on_booleans: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: (on_booleans if operands[0].dtype.kind == "b" else on_integers)(*operands)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": _bitwise(np.bitwise_and, np.logical_and),
    "atan2": np.arctan2,
    "cbrt": np.cbrt,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": from_parts,
    "cosine": np.cos,
    "count_leading_zeros": _leading_zeros,
    "divide": _divide,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "floor": np.floor,
    "imag": lambda x: ops.imag(x) if x.dtype.kind == "c" else np.zeros_like(x),
    "is_finite": np.isfinite,
    "log": np.log,
    "log_plus_one": np.log1p,
    "logistic": sigmoid,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": _bitwise(np.invert, np.logical_not),
    "or": _bitwise(np.bitwise_or, np.logical_or),
    "popcnt": lambda x: np.bitwise_count(unsigned(x)),
    "power": _power,
    "real": lambda x: ops.real(x) if x.dtype.kind == "c" else x,
    "remainder": _remainder,
    "round_nearest_afz": _round_away,
    "round_nearest_even": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": lambda x, count: signed(x) >> signed(count),
    "shift_right_logical": lambda x, count: unsigned(x) >> unsigned(count),
    "sign": _sign,
    "sine": np.sin,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "tan": np.tan,
    "tanh": np.tanh,
    "xor": _bitwise(np.bitwise_xor, np.logical_xor),
    # CHLO's, which JAX keeps whole. Its other ops arrive as their expansions.
    "chlo.acos": np.arccos,
    "chlo.acosh": np.arccosh,
    "chlo.asin": np.arcsin,
    "chlo.asinh": np.arcsinh,
    "chlo.atan": np.arctan,
    "chlo.atanh": np.arctanh,
    "chlo.cosh": np.cosh,
    "chlo.erf": ops.erf,
    "chlo.sinh": np.sinh,
    "chlo.square": np.square,
    "chlo.tan": np.tan,
}
# Before there were composites, those were custom calls.
_CUSTOM_CALLS = ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "sinh", "tan")
FUNCTIONS |= {f"@mhlo.{name}": FUNCTIONS[f"chlo.{name}"] for name in _CUSTOM_CALLS}


def _skipping(function: Callable[..., Any], neutral: float, kinds: str) -> Callable[..., Value]:
    """JAX writes an `arange` as `0 + 1 * iota`, and a softmax's peak as `max(-inf, peak)`."""

    def converter(a: Value, b: Value, *, dtype: DType) -> Value:
        for kept, other in ((a, b), (b, a)):
            if dtype.kind in kinds and kept.ndim >= other.ndim and other.uniform == neutral:
                return kept
        return elementwise(in_wide_dtype(function)(a.compact, b.compact, dtype=dtype), (a, b))

    return converter


_NEUTRALS = {"add": (0, "iu"), "multiply": (1, "iu"), "maximum": (-np.inf, "f")}
for _name, _function in FUNCTIONS.items():
    if _name in _NEUTRALS:
        converts(_name, takes="values")(_skipping(_function, *_NEUTRALS[_name]))
    else:
        converts(_name, takes="elements")(in_wide_dtype(_function))


def _along_features(x: Any, axis: int, *vectors: Any) -> list[Any]:
    return [ops.reshape(vector, -1, *[1] * (x.ndim - axis - 1)) for vector in vectors]


@converts("batch_norm_inference")
def normalise(
    x: Any, scale: Any, offset: Any, mean: Any, variance: Any, *, epsilon: float, feature_index: int
) -> Any:
    mean, variance, scale, offset = _along_features(x, feature_index, mean, variance, scale, offset)
    return batch_norm(x, mean, variance, scale, offset, epsilon)


@converts("batch_norm_training")
def normalise_by_batch(x: Any, scale: Any, offset: Any, *, epsilon: float, feature_index: int) -> list[Any]:
    """Exporters from PyTorch write layer and group normalisation with it."""
    mean, variance = moments(x, [axis for axis in range(x.ndim) if axis != feature_index])
    scale, offset = _along_features(x, feature_index, scale, offset)
    y = batch_norm(x, mean, variance, scale, offset, epsilon)
    return [y, ops.reshape(mean, -1), ops.reshape(variance, -1)]
