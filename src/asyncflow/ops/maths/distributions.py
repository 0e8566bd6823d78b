"""The regularised incomplete gamma and beta functions, which are the tails of the common distributions."""

import math
from collections.abc import Callable, Iterable
from itertools import count, islice
from typing import Any

import numpy as np

from asyncflow.ir import Array, TensorType, Value
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.arrays.elementwise import define_elementwise
from asyncflow.ops.registry import OpDef
from asyncflow.ops.rules import broadcast_shapes, require, same_dtype

# The terms that are needed grow as the root of the parameters, so this serves those up to about 1e9.
_MAX_TERMS = 200_000
_TINY, _PRECISION = 1e-300, 1e-15


def _fraction(first: float, terms: Iterable[tuple[float, float]]) -> float:
    """`first + a1 / (b1 + a2 / (b2 + ...))`, by Lentz's method."""
    value, upper, lower = first, first, 0.0
    for a, b in islice(terms, _MAX_TERMS):
        upper, lower = (b + a / upper) or _TINY, 1 / ((b + a * lower) or _TINY)
        value *= upper * lower
        if abs(upper * lower - 1) < _PRECISION:
            return value
    raise ArithmeticError("the parameters are too large")


def _gamma_tails(a: float, x: float) -> tuple[float, float]:
    """The smaller tail is computed, so that it keeps its digits."""
    if not (a > 0 and x >= 0):
        return math.nan, math.nan
    if x == 0 or math.isinf(a) or math.isinf(x):
        return float(x > a), float(x <= a)
    scale = math.exp(a * math.log(x) - x - math.lgamma(a))
    if x > a + 1:
        upper = scale / _fraction(x + 1 - a, ((n * (a - n), x + 2 * n + 1 - a) for n in count(1)))
        return 1 - upper, upper
    terms = ((-(a + n // 2) * x if n % 2 else n // 2 * x, a + n) for n in count(1))
    lower = scale / _fraction(a, terms)
    return lower, 1 - lower


def _beta(a: float, b: float, x: float) -> float:
    if not (0 < a < math.inf and 0 < b < math.inf and 0 <= x <= 1):
        return math.nan
    if x in (0, 1):
        return x
    if x > (a + 1) / (a + b + 2):
        return 1 - _lower_beta(b, a, 1 - x)
    return _lower_beta(a, b, x)


def _lower_beta(a: float, b: float, x: float) -> float:
    def term(n: int) -> tuple[float, float]:
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n)), 1

    logarithm = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log1p(-x)
    return math.exp(logarithm) / (a * _fraction(1, map(term, count(1))))


def _define(name: str, function: Callable[..., float], arity: int) -> OpDef:
    def infer(*operands: Value) -> TensorType:
        dtype = same_dtype(*operands)
        require(len(operands) == arity and is_float(dtype), f"{name} takes {arity} floats")
        return TensorType(broadcast_shapes(*(x.tensor.shape for x in operands)), dtype)

    def kernel(*operands: Array) -> Any:
        wide = (np.asarray(x, np.float64) for x in operands)
        return np.asarray(np.frompyfunc(function, arity, 1)(*wide), np.float64).astype(operands[0].dtype)

    return define_elementwise(name, infer, kernel, may_fail=True)


lower_gamma = _define("lower_gamma", lambda a, x: _gamma_tails(a, x)[0] if x else 0.0, 2)
upper_gamma = _define("upper_gamma", lambda a, x: _gamma_tails(a, x)[1], 2)
incomplete_beta = _define("incomplete_beta", _beta, 3)
