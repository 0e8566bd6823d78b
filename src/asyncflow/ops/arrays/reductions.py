"""Ops that combine or order the elements along axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from asyncflow.ir import BOOL, INT64, Array, Op, Shape, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ops.arrays.indexing import BEFORE_START, END, concatenate, slice_axis, take_along_axis
from asyncflow.ops.arrays.shapes import broadcast_to, expand_dims, reshape, transpose
from asyncflow.ops.registry import OpDef, Trait, define
from asyncflow.ops.rules import (
    axes_of,
    axis_of,
    broadcast_rows,
    contents,
    require,
    require_integers,
    require_numbers,
    rows_beside_axis,
    rows_beside_reduced,
    same_dtype,
    same_size,
)


def _reduced_shape(x: Value, axes: tuple[int, ...] | None, keepdims: bool) -> Shape | None:
    if not x.ranked:
        return () if axes is None and not keepdims else None
    gone = range(x.ndim) if axes is None else axes_of(axes, x.ndim)
    return tuple(1 if at in gone else size for at, size in enumerate(x.shape) if keepdims or at not in gone)


def _reduced_rows(op: Op, axis: int, axes: tuple[int, ...] | None) -> int | None:
    rank = op.operands[0].ndim
    return rows_beside_reduced(axis, range(rank) if axes is None else axes, rank, op.attributes["keepdims"])


def _define_reduction(name: str, ufunc: np.ufunc, **rules: Any) -> OpDef:
    """The result keeps the operand's dtype. `axes=None` reduces them all."""

    def infer(x: Value, *, axes: tuple[int, ...] | None, keepdims: bool) -> TensorType:
        require_numbers(x)
        if ufunc in (np.logical_and, np.logical_or):
            require(x.dtype == BOOL, f"{name} takes bool, not {dtype_name(x.dtype)}")
        return TensorType(_reduced_shape(x, axes, keepdims), x.dtype)

    def kernel(x: Array, *, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
        return ufunc.reduce(x, axis=axes, dtype=x.dtype.type, keepdims=keepdims)

    def rows(op: Op, index: int, axis: int) -> int | None:
        return _reduced_rows(op, axis, op.attributes["axes"])

    traits = Trait.REDUCTION | Trait.SIMPLE
    return define(name, infer, kernel, rows=rows, traits=traits, combine=ufunc.__name__, **rules)


def _product_sizes(x: Value, *, axes: tuple[int, ...] | None, keepdims: bool) -> Array | None:
    if x.sizes is None or x.ndim != 1 or axes == () or x.dtype == BOOL or None in x.sizes.tolist():
        return None
    return np.full((1,) * keepdims, dims.product(x.sizes.tolist()), object)


def _with_axes(reduced: Any, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    """A reduction's result, in a shape that broadcasts against its operand."""
    return reduced if keepdims or axes is None else expand_dims(reduced, axes=axes)


def _flipped(x: Any, axis: int) -> Any:
    return slice_axis(x, END, BEFORE_START, axis=axis, step=-1)


def _delayed(x: Any, first: int, axis: int) -> Any:
    """`x` moved one place along `axis`, with `first` in the gap."""
    gap = np.full_like(slice_axis(x, 0, 1, axis=axis, step=1), first)
    return concatenate(gap, slice_axis(x, 0, -1, axis=axis, step=1), axis=axis)


def _sum_gradient(g: Any, result: Any, x: Any, *, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    spread = _with_axes(g, axes, keepdims)
    if x.type.shape is None:
        return np.where(x == x, spread, spread)  # Only broadcasting can give it an unknown rank.
    return broadcast_to(spread, *x.shape)


def _product_gradient(g: Any, result: Any, x: Any, *, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    """Multiplies the factors before each by those after it, since dividing would fail at a zero."""
    gone = tuple(range(x.ndim)) if axes is None else axes_of(axes, x.ndim)
    order = (*gone, *(axis for axis in range(x.ndim) if axis not in gone))
    moved = transpose(x, axes=order)
    flat = reshape(moved, math.prod(moved.shape[: len(gone)]), *moved.shape[len(gone) :])
    before, after = (_delayed(cumprod(factors, axis=0), 1, 0) for factors in (flat, _flipped(flat, 0)))
    others = reshape(before * _flipped(after, 0), *moved.shape)
    return _with_axes(g, axes, keepdims) * transpose(others, axes=tuple(map(order.index, range(x.ndim))))


def _extreme_gradient(g: Any, result: Any, x: Any, *, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    """Ties share it equally."""
    chosen = (x == _with_axes(result, axes, keepdims)).astype(x.dtype)
    return chosen * (_with_axes(g, axes, keepdims) / reduce_sum(chosen, axes=axes, keepdims=True))


reduce_sum = _define_reduction("reduce_sum", np.add, gradient=_sum_gradient)
reduce_prod = _define_reduction("reduce_prod", np.multiply, sizes=_product_sizes, gradient=_product_gradient)
# These two fail on an empty axis, and propagate NaN.
reduce_max = _define_reduction("reduce_max", np.maximum, gradient=_extreme_gradient)
reduce_min = _define_reduction("reduce_min", np.minimum, gradient=_extreme_gradient)
reduce_all = _define_reduction("reduce_all", np.logical_and)
reduce_any = _define_reduction("reduce_any", np.logical_or)


def _sum_to_type(x: Value, sizes: Value) -> TensorType:
    require_numbers(x)
    require_integers(sizes)
    require(not sizes.ranked or sizes.ndim == 1, f"a shape must be a vector, not {sizes.type}")
    known = contents(sizes)
    if known is None:
        return TensorType(None, x.dtype)
    require(not x.ranked or len(known) <= x.ndim, f"{x.type} has fewer than {len(known)} axes")
    return tensor((None if size is None else dims.relu(size) for size in known), x.dtype)


def _sum_to(x: Array, sizes: Array) -> Array:
    wanted = tuple(sizes.tolist())
    padded = (1,) * (x.ndim - len(wanted)) + wanted
    fits = len(padded) == x.ndim and all(want in (1, have) for want, have in zip(padded, x.shape))
    require(fits, f"shape {wanted} doesn't broadcast to {x.shape}")
    axes = tuple(axis for axis in range(x.ndim) if padded[axis] != x.shape[axis])
    return np.reshape(np.add.reduce(x, axes, x.dtype.type) if axes else x, wanted)


def _sum_to_rows(op: Op, index: int, axis: int) -> int | None:
    at = broadcast_rows(op, index, axis)
    return at if index == 0 and at >= 0 and op.result.shape[at] == op.operands[0].shape[axis] else None


# Undoes a broadcast from the shape `sizes` by summing, where only run time tells which sizes were 1.
sum_to = define(
    "sum_to",
    _sum_to_type,
    _sum_to,
    rows=_sum_to_rows,
    first_size=1,
    gradient=lambda g, result, x, sizes: _sum_gradient(g, result, x, axes=None, keepdims=True),
)


def _define_search(name: str) -> OpDef:
    def infer(x: Value, *, axis: int, keepdims: bool) -> TensorType:
        require_numbers(x)
        return TensorType(_reduced_shape(x, (axis,), keepdims), INT64)

    def rows(op: Op, index: int, axis: int) -> int | None:
        return _reduced_rows(op, axis, (op.attributes["axis"],))

    return define(name, infer, getattr(np, name), rows=rows, traits=Trait.SIMPLE)


# The first of equal extremes, or the first NaN.
argmax = _define_search("argmax")
argmin = _define_search("argmin")


def along_axis_type(x: Value, *, axis: int) -> TensorType:
    if x.ranked:
        axis_of(axis, x.ndim)
    return x.tensor


_define_along_axis = partial(define, rows=rows_beside_axis, traits=Trait.PREDICTABLE)


def _define_scan(name: str, ufunc: np.ufunc, **rules: Any) -> OpDef:
    def kernel(x: Array, *, axis: int) -> Array:
        return ufunc.accumulate(x, axis=axis, dtype=x.dtype.type)

    return _define_along_axis(name, along_axis_type, kernel, combine=ufunc.__name__, **rules)


def _cumsum_gradient(g: Any, result: Any, x: Any, *, axis: int) -> Any:
    return _flipped(cumsum(_flipped(g, axis), axis=axis), axis)


def _cumprod_gradient(g: Any, result: Any, x: Any, *, axis: int) -> Any:
    return _carried_back(g, x, axis) * _delayed(result, 1, axis)


cumsum = _define_scan("cumsum", np.add, gradient=_cumsum_gradient)
cumprod = _define_scan("cumprod", np.multiply, gradient=_cumprod_gradient)


def _recurrence_type(factors: Value, terms: Value, *, axis: int) -> TensorType:
    require_numbers(terms)
    dtype = same_dtype(factors, terms)
    if not (factors.ranked and terms.ranked):
        return along_axis_type(terms, axis=axis)
    require(factors.ndim == terms.ndim, f"{factors.type} and {terms.type} must have one shape")
    axis_of(axis, terms.ndim)
    return tensor(map(same_size, terms.shape, factors.shape), dtype)


def _recurrence(factors: Array, terms: Array, *, axis: int) -> Array:
    require(factors.shape == terms.shape, f"shapes {factors.shape} and {terms.shape} must be equal")
    result = np.array(terms)
    steps, scales = np.moveaxis(result, axis, 0), np.moveaxis(factors, axis, 0)
    for at in range(1, len(steps)):
        steps[at] += scales[at] * steps[at - 1]
    return result


def _carried_back(g: Any, factors: Any, axis: int) -> Any:
    """`s[i] = g[i] + factors[i + 1] * s[i + 1]`."""
    backwards = linear_recurrence(_delayed(_flipped(factors, axis), 0, axis), _flipped(g, axis), axis=axis)
    return _flipped(backwards, axis)


def _recurrence_gradient(g: Any, result: Any, factors: Any, terms: Any, *, axis: int) -> tuple[Any, Any]:
    total = _carried_back(g, factors, axis)
    return total * _delayed(result, 0, axis), total


# `s[0] = terms[0]`, then `s[i] = factors[i] * s[i - 1] + terms[i]`.
linear_recurrence = define(
    "linear_recurrence", _recurrence_type, _recurrence, rows=rows_beside_axis, gradient=_recurrence_gradient
)


def _argsort_type(x: Value, *, axis: int) -> TensorType:
    return tensor(along_axis_type(x, axis=axis).shape, INT64)


def _sort_gradient(g: Any, result: Any, x: Any, *, axis: int) -> Any:
    return take_along_axis(g, argsort(argsort(x, axis=axis), axis=axis), axis=axis)


# Both are ascending and stable, with NaN last.
sort = _define_along_axis(
    "sort", along_axis_type, lambda x, *, axis: np.sort(x, axis, stable=True), gradient=_sort_gradient
)
argsort = _define_along_axis("argsort", _argsort_type, lambda x, *, axis: np.argsort(x, axis, stable=True))
