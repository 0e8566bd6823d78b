"""Ufuncs, with NumPy 2's promotion."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy import scipy_special
from asyncflow.frontend.numpy.calls import call
from asyncflow.frontend.numpy.dispatch import astype, dtype_of, hook, one_of
from asyncflow.frontend.trace.tracer import Tracer, as_operand, is_weak
from asyncflow.ir import BOOL, INT64, STRING, DType
from asyncflow.ops.arrays.elementwise import COMPARISONS

# Ufuncs that are made of other ops, and the methods of ufuncs. Their modules fill these.
COMPOSED: dict[np.ufunc, Callable[..., Any]] = {}
UFUNC_METHODS: dict[str, Callable[..., Any]] = {}

_PYTHON_TYPES = {"b": BOOL, "i": int, "u": int, "f": float, "c": complex}
# Powers that have a cheaper form with the same bits.
_SIMPLE_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x,
    2: lambda x: ops.UFUNCS[np.multiply](x, x),
    0.5: ops.UFUNCS[np.sqrt],
    -1: ops.UFUNCS[np.reciprocal],
}


@hook("ufunc")
def apply_ufunc(ufunc: np.ufunc, method: str, /, *operands: Any, **options: Any) -> Any:
    native, name = getattr(ufunc, method), f"np.{ufunc.__name__}"
    traced: Callable[..., Any] | None
    if method != "__call__":
        traced = partial(UFUNC_METHODS[method], ufunc) if ufunc in ops.UFUNCS else None
        return call(
            f"{name}.{method}", native, traced, "writes" if method == "at" else "new", operands, options
        )
    if len(operands) > ufunc.nin:
        operands, options = operands[: ufunc.nin], {**options, "out": operands[ufunc.nin :]}
    if ufunc in ops.UFUNCS:
        return call(name, native, partial(elementwise, ufunc), "ordered", operands, options)
    traced = COMPOSED.get(ufunc) or scipy_special.UFUNCS.get(ufunc.__name__)
    return call(name.replace("np.", "the ufunc "), native, traced, "ordered", operands, options)


def elementwise(
    ufunc: np.ufunc,
    *operands: Any,
    dtype: Any = None,
    casting: Any = "same_kind",
    where: Any = True,
    order: str = "K",
    subok: bool = True,
) -> Any:
    """Without `out`, NumPy leaves arbitrary the results that `where` excludes, so all are computed."""
    one_of("order", order, "K", "C")
    operands = tuple(x if is_weak(x) else as_operand(x) for x in operands)
    kinds = tuple(map(_kind, operands))
    if any(kind is STRING for kind in kinds):
        return ops.UFUNCS[ufunc](*operands)
    if ufunc in COMPARISONS and any(kind is int for kind in kinds):
        operands = _comparable(*operands)
        kinds = tuple(map(_kind, operands))
    if all(map(is_weak, operands)) and dtype is None:
        kinds = tuple(np.dtype(kind) for kind in kinds)
    loop = _loop(ufunc, None if dtype is None else np.dtype(dtype), casting, *kinds)
    converted = [astype(x, wanted) for x, wanted in zip(operands, loop)]
    if ufunc is np.power and not isinstance(converted[1], Tracer) and converted[1].ndim == 0:
        exponent, kind = converted[1].item(), loop[0].kind
        if (kind == "f" and exponent in _SIMPLE_POWERS) or (kind != "c" and exponent in (1, 2)):
            return _SIMPLE_POWERS[exponent](converted[0])
    return ops.UFUNCS[ufunc](*converted)


def _kind(x: Any) -> Any:
    if isinstance(x, Tracer):
        return _PYTHON_TYPES[x.dtype.kind] if x.weak else dtype_of(x)
    return BOOL if type(x) is bool else type(x) if is_weak(x) else x.dtype


def _loop(ufunc: np.ufunc, dtype: DType | None, casting: Any, *kinds: Any) -> tuple[DType, ...]:
    # `float == np.dtype(float)`, so the cache needs to be told which are Python's types.
    return _resolved(ufunc, dtype, casting, kinds, tuple(isinstance(kind, type) for kind in kinds))


@cache
def _resolved(
    ufunc: np.ufunc, dtype: DType | None, casting: Any, kinds: tuple[Any, ...], weak: tuple[bool, ...]
) -> tuple[DType, ...]:
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    return ufunc.resolve_dtypes(kinds + (None,) * ufunc.nout, signature=signature, casting=casting)


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy compares integers with a Python int exactly, even if that is out of their range."""

    def widened(number: Any, other: Any) -> Any:
        if _kind(number) is not int or is_weak(other) or other.dtype.kind not in "iu":
            return number
        if isinstance(number, Tracer):
            return astype(number, INT64)
        limits = np.iinfo(other.dtype)
        if limits.min <= number <= limits.max:
            return number
        return np.float64(np.inf if number > 0 else -np.inf)

    return widened(a, b), widened(b, a)
