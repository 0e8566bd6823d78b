"""What traced code sees of `math`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_python_int, as_strong, astype, check
from asyncflow.frontend.rebinding.session import is_traced
from asyncflow.frontend.trace.tracer import Tracer, weakened
from asyncflow.ops.maths import special


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | (np.isfinite(a - b) & (abs(a - b) <= allowed))


_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh degrees exp exp2 expm1 fabs floor fmod
    isfinite isinf isnan log10 log1p log2 pow radians sin sinh sqrt tan tanh trunc
"""
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): getattr(np, name) for name in _AS_IN_NUMPY.split()},
    math.dist: lambda p, q: np.hypot.reduce(p - q, initial=0),
    math.erf: ops.erf,
    math.erfc: ops.erfc,
    math.hypot: lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    math.isclose: _is_close,
    math.lgamma: special.log_gamma,
    math.log: lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
}
_ROUNDINGS = (math.ceil, math.floor, math.trunc)


def stand_in(native: Callable[..., Any]) -> Callable[..., Any]:
    rank = int(native is math.dist)

    def function(*args: Any, **kwargs: Any) -> Any:
        leaves = tuple(tuple(x) if isinstance(x, list) else x for x in args)
        if not is_traced(leaves) or any(isinstance(x, Tracer) and x.ndim != rank for x in args):
            return native(*args, **kwargs)
        if native in _ROUNDINGS:
            (x,) = args
            whole = x if x.dtype.kind in "biu" else FUNCTIONS[native](astype(x, np.float64))
            return as_python_int(whole, f"math.{native.__name__}")
        numbers = [astype(as_strong(x), np.float64) for x in args]
        result = FUNCTIONS[native](*numbers, **kwargs)
        if result.dtype.kind == "f" and not rank:
            sound = np.isfinite(result) | ~np.isfinite(sum(numbers))
            check(sound, f"ValueError: math.{native.__name__} is undefined or overflows here")
        return weakened(result)

    return function
