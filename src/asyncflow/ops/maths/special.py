"""Element-by-element functions that NumPy lacks."""

import math

import numpy as np

from asyncflow.ops.arrays.elementwise import define_real_function

# From here on, the series below has converged to double precision.
_ASYMPTOTIC = 12.0
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760)


def _is_pole(x: float) -> bool:
    return x <= 0 and (math.isinf(x) or x.is_integer())


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _digamma(x: float) -> float:
    if x == 0:
        return math.copysign(math.inf, -x)
    if _is_pole(x) or math.isnan(x):
        return math.nan
    if x < 0:
        return _digamma(1 - x) - math.pi / math.tan(math.pi * (x - round(x)))
    total = 0.0
    while x < _ASYMPTOTIC:
        total, x = total - 1 / x, x + 1
    series = sum(term * (1 / x) ** (2 * n) for n, term in enumerate(_DIGAMMA_SERIES, 1))
    return total + math.log(x) - 0.5 / x - series


def _normal_quantile(p: float) -> float:
    from statistics import NormalDist  # Slow to import.

    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


# The logarithm of the absolute value of the gamma function, and its derivative.
digamma = define_real_function("digamma", _digamma)
log_gamma = define_real_function("log_gamma", _log_gamma, lambda g, y, x: g * digamma(x))
# The inverse of the standard normal distribution function.
normal_quantile = define_real_function(
    "normal_quantile", _normal_quantile, lambda g, y, x: g * math.sqrt(2 * math.pi) * np.exp(y * y / 2)
)
