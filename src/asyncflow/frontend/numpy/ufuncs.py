"""Ufuncs and operators, with NumPy 2's promotion."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import astype, implements, promoted
from asyncflow.frontend.tracer import as_operand, is_weak, weakened
from asyncflow.frontend.tracing import trace_error
from asyncflow.ir import STRING

_PYTHON_TYPES = {"b": np.dtype(bool), "i": int, "u": int, "f": float, "c": complex}


@implements(method="<ufunc>")
def apply_ufunc(ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    if method != "__call__" or options or not (ufunc in ops.UFUNCS or ufunc is np.matmul):
        raise trace_error(f"np.{ufunc.__name__} can't be traced in this form")
    if ufunc is np.matmul:
        return matmul(*operands)
    dtypes = [as_operand(x).dtype for x in operands]
    if STRING not in dtypes:
        given = tuple(
            _PYTHON_TYPES[dtype.kind] if is_weak(x) else dtype for x, dtype in zip(operands, dtypes)
        )
        given = tuple(dtypes) if all(map(is_weak, operands)) else given
        dtypes = list(ufunc.resolve_dtypes(given + (None,) * ufunc.nout))
    return ops.UFUNCS[ufunc](*map(astype, operands, dtypes))


@implements(method="<operator>")
def apply_operator(ufunc: np.ufunc, *operands: Any) -> Any:
    result = apply_ufunc(ufunc, "__call__", *operands)
    return weakened(result) if all(map(is_weak, operands)) else result


def matmul(a: Any, b: Any) -> Any:
    a, b = promoted(a, b)
    vectors = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a = ops.expand_dims(a, axes=(0,)) if a.ndim == 1 else a
    b = ops.expand_dims(b, axes=(1,)) if b.ndim == 1 else b
    product = ops.matmul(a, b)
    return ops.squeeze(product, axes=vectors) if vectors else product


@implements(np.where)
def where(condition: Any, yes: Any, no: Any) -> Any:
    return ops.where(astype(condition, bool), *promoted(yes, no))


@implements(np.clip, method="clip")
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)
