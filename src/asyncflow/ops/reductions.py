"""Ops that combine or order the elements along axes."""

from typing import Any

import numpy as np

from asyncflow.ir import BOOL, INT64, STRING, Array, Op, Shape, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ops.registry import OpDef, define
from asyncflow.ops.rules import axes_of, axis_of, require, rows_beside_axis


def _reduced_shape(x: Value, axes: tuple[int, ...] | None, keepdims: bool) -> Shape | None:
    if not x.ranked:
        return () if axes is None and not keepdims else None
    gone = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    return tuple(1 if at in gone else size for at, size in enumerate(x.shape) if keepdims or at not in gone)


def _reduced_rows(op: Op, axis: int, axes: tuple[int, ...] | None) -> int | None:
    rank = op.operands[0].ndim
    gone = range(rank) if axes is None else axes_of(axes, rank)
    if axis in gone:
        return None
    return axis if op.attributes["keepdims"] else axis - sum(at < axis for at in gone)


def _require_numbers(x: Value) -> None:
    require(x.dtype != STRING, "expected numbers, not strings")


def _define_reduction(name: str, ufunc: np.ufunc, **rules: Any) -> OpDef:
    """The result keeps the operand's dtype. `axes=None` reduces them all."""

    def infer(x: Value, *, axes: tuple[int, ...] | None, keepdims: bool) -> TensorType:
        _require_numbers(x)
        if ufunc in (np.logical_and, np.logical_or):
            require(x.dtype == BOOL, f"{name} takes bool, not {dtype_name(x.dtype)}")
        return TensorType(_reduced_shape(x, axes, keepdims), x.dtype)

    def kernel(x: Array, *, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
        return ufunc.reduce(x, axis=axes, dtype=x.dtype.type, keepdims=keepdims)

    def rows(op: Op, index: int, axis: int) -> int | None:
        return _reduced_rows(op, axis, op.attributes["axes"])

    return define(name, infer, kernel, rows=rows, **rules)


def _product_sizes(x: Value, *, axes: tuple[int, ...] | None, keepdims: bool) -> Array | None:
    if x.sizes is None or x.ndim != 1 or axes == () or x.dtype == BOOL or None in x.sizes.tolist():
        return None
    return np.full((1,) * keepdims, dims.product(x.sizes.tolist()), object)


reduce_sum = _define_reduction("reduce_sum", np.add)
reduce_prod = _define_reduction("reduce_prod", np.multiply, sizes=_product_sizes)
# These two fail on an empty axis, and propagate NaN.
reduce_max = _define_reduction("reduce_max", np.maximum)
reduce_min = _define_reduction("reduce_min", np.minimum)
reduce_all = _define_reduction("reduce_all", np.logical_and)
reduce_any = _define_reduction("reduce_any", np.logical_or)


def _define_search(name: str) -> OpDef:
    def infer(x: Value, *, axis: int, keepdims: bool) -> TensorType:
        _require_numbers(x)
        return TensorType(_reduced_shape(x, (axis,), keepdims), INT64)

    def rows(op: Op, index: int, axis: int) -> int | None:
        return _reduced_rows(op, axis, (op.attributes["axis"],))

    return define(name, infer, getattr(np, name), rows=rows)


# The first of equal extremes, or the first NaN.
argmax = _define_search("argmax")
argmin = _define_search("argmin")


def _along_axis_type(x: Value, *, axis: int) -> TensorType:
    if x.ranked:
        axis_of(axis, x.ndim)
    return x.tensor


def _define_scan(name: str, ufunc: np.ufunc) -> OpDef:
    def kernel(x: Array, *, axis: int) -> Array:
        return ufunc.accumulate(x, axis=axis, dtype=x.dtype.type)

    return define(name, _along_axis_type, kernel, rows=rows_beside_axis)


cumsum = _define_scan("cumsum", np.add)
cumprod = _define_scan("cumprod", np.multiply)


def _argsort_type(x: Value, *, axis: int) -> TensorType:
    return tensor(_along_axis_type(x, axis=axis).shape, INT64)


# Both are ascending and stable, with NaN last.
sort = define(
    "sort", _along_axis_type, lambda x, *, axis: np.sort(x, axis, stable=True), rows=rows_beside_axis
)
argsort = define(
    "argsort", _argsort_type, lambda x, *, axis: np.argsort(x, axis, stable=True), rows=rows_beside_axis
)
