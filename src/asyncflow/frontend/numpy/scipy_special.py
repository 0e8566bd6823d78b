"""The functions of `scipy.special` that turn up beside NumPy's in everyday code. SciPy isn't imported."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_inexact, astype, result_type
from asyncflow.ops.maths import special


def _ufunc(function: Callable[..., Any]) -> Callable[..., Any]:
    """SciPy's ufuncs have loops for float32 and float64 alone."""

    def traced(*operands: Any) -> Any:
        dtype = result_type(*operands)
        if dtype.kind not in "if" or dtype.itemsize < 4:
            raise TypeError("convert the argument to float32 or float64")
        return function(*(astype(x, dtype if dtype == np.float32 else np.float64) for x in operands))

    return traced


def _times_log(log: np.ufunc) -> Callable[[Any, Any], Any]:
    return lambda x, y: x * log(np.where((x == 0) & ~np.isnan(y), 1, y))


UFUNCS = {
    "entr": _ufunc(lambda x: np.where(x < 0, -np.inf, -_times_log(np.log)(x, x))),
    "erf": _ufunc(ops.erf),
    "erfc": _ufunc(ops.erfc),
    "expit": _ufunc(lambda x: 1 / (1 + np.exp(-x))),
    "gammaln": _ufunc(lambda x: np.where(x == -np.inf, x, special.log_gamma(x))),
    "log_expit": _ufunc(lambda x: -np.logaddexp(0, -x)),
    "logit": _ufunc(lambda x: np.log(x / (1 - x))),
    "ndtr": _ufunc(lambda x: 0.5 * ops.erfc(x * -(0.5**0.5))),
    "ndtri": _ufunc(special.normal_quantile),
    "xlog1py": _ufunc(_times_log(np.log1p)),
    "xlogy": _ufunc(_times_log(np.log)),
}


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = np.max(x, axis, keepdims=True, initial=-np.inf)
    return np.where(np.isfinite(peak), peak, 0)


def _softmax(x: Any, axis: Any = None) -> Any:
    x = as_inexact(x)
    powers = np.exp(x - np.max(x, axis, keepdims=True))
    return powers / np.sum(powers, axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = as_inexact(x) - _finite_peak(as_inexact(x), axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = as_inexact(a)
    peak = _finite_peak(a, axis)
    result = np.log(np.sum(np.exp(a - peak), axis, keepdims=True)) + peak
    return result if keepdims else np.squeeze(result, tuple(range(a.ndim)) if axis is None else axis)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scipy.special.log_softmax": _log_softmax,
    "scipy.special.logsumexp": _logsumexp,
    "scipy.special.softmax": _softmax,
}
