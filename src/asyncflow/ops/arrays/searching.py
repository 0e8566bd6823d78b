"""Ops that search or partly order an array."""

from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, Array, Op, TensorType, Value, dims, tensor
from asyncflow.ops.arrays.indexing import take_along_axis
from asyncflow.ops.arrays.reductions import along_axis_type, argsort
from asyncflow.ops.registry import Trait, define
from asyncflow.ops.rules import (
    axis_of,
    require,
    require_integers,
    rows_beside_axis,
    same_dtype,
    size_of,
    with_axis,
)

# Sorting a whole row is quicker, unless it is this many times as long as the part that is wanted.
_SHORTLIST_SHARE = 4


def _searchsorted_type(ordered: Value, values: Value, *, side: Literal["left", "right"]) -> TensorType:
    same_dtype(ordered, values)
    require(not ordered.ranked or ordered.ndim == 1, f"can search only a vector, not {ordered.type}")
    return TensorType(values.tensor.shape, INT64)


searchsorted = define(
    "searchsorted",
    _searchsorted_type,
    lambda ordered, values, *, side: np.searchsorted(ordered, values, side),
    rows=lambda op, index, axis: axis if index == 1 else None,
)


def _argpartition_type(x: Value, kth: Value, *, axis: int) -> TensorType:
    require_integers(kth)
    return TensorType(along_axis_type(x, axis=axis).shape, INT64)


def _partition_type(x: Value, kth: Value, *, axis: int) -> TensorType:
    return TensorType(_argpartition_type(x, kth, axis=axis).shape, x.dtype)


def _kept_rows(op: Op, index: int, axis: int) -> int | None:
    return None if index else rows_beside_axis(op, index, axis)


def _partition_gradient(g: Any, result: Any, x: Any, kth: Any, *, axis: int) -> Any:
    """The element of each rank in the result is the one of that rank in `x`."""
    by_rank = take_along_axis(g, argsort(result, axis=axis), axis=axis)
    return take_along_axis(by_rank, argsort(argsort(x, axis=axis), axis=axis), axis=axis)


# NumPy's two functions need not arrange the elements alike, so neither is made from the other.
partition = define("partition", _partition_type, np.partition, rows=_kept_rows, gradient=_partition_gradient)
argpartition = define("argpartition", _argpartition_type, np.argpartition, rows=_kept_rows)


# NumPy's default sort, which is quicker than the stable one, and orders ties as NumPy does on this machine.
quick_argsort = define("quick_argsort", argsort.infer, np.argsort, rows=argsort.rows)


def _top_type(x: Value, count: Value, *, axis: int, largest: bool) -> TensorType:
    require(x.dtype.kind in "biuf", f"can rank only real numbers of NumPy's own dtypes, not {x.type}")
    wanted = size_of(count)
    if not x.ranked:
        return TensorType(None, INT64)
    return tensor(with_axis(x.shape, axis, dims.minimum(wanted, x.shape[axis_of(axis, x.ndim)])), INT64)


def _ranking(rows: Array, largest: bool) -> Array:
    if not largest:
        return np.argsort(rows, stable=True)
    return np.asarray(rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], stable=True)[..., ::-1])


def _shortlist(rows: Array, count: int, largest: bool) -> Array:
    """The positions of each row's best elements, from left to right."""
    at = rows.shape[-1] - count if largest else count - 1
    last = np.partition(rows, at)[..., at, None]
    is_nan, last_is_nan = rows != rows, last != last
    better = (rows > last) | (is_nan & ~last_is_nan) if largest else (rows < last) | (last_is_nan & ~is_nan)
    tied = (rows == last) | (is_nan & last_is_nan)
    if np.count_nonzero(better) + np.count_nonzero(tied) > last.size * count:
        tied &= tied.cumsum(-1) <= count - better.sum(-1, keepdims=True)
    return np.reshape(np.flatnonzero(better | tied) % rows.shape[-1], (*rows.shape[:-1], count))


def _top_indices(x: Array, count: Array, *, axis: int, largest: bool) -> Array:
    require(count >= 0, f"a size can't be negative, as {count} is")
    rows, wanted = np.moveaxis(x, axis, -1), int(count)
    if 0 < wanted * _SHORTLIST_SHARE < rows.shape[-1] and rows.size:
        best = _shortlist(rows, wanted, largest)
        order = np.take_along_axis(best, _ranking(np.take_along_axis(rows, best, -1), largest), -1)
    else:
        order = _ranking(rows, largest)[..., :wanted]
    return np.moveaxis(order, -1, axis).astype(np.int64, copy=False)


# Where up to `count` of the largest or smallest elements are, best first. NaN is the largest of all, and of
# equal elements the earlier comes first.
top_indices = define("top_indices", _top_type, _top_indices, rows=rows_beside_axis, traits=Trait.PREDICTABLE)


def _repeated_indices_type(counts: Value) -> TensorType:
    require(counts.dtype == INT64 and counts.ndim == 1, f"counts must be an int64 vector, not {counts.type}")
    return tensor([None if counts.constant is None else sum(counts.constant.tolist())], INT64)


def _repeated_indices(counts: Array) -> Array:
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)


# Each index of `counts`, as many times as it says.
repeated_indices = define("repeated_indices", _repeated_indices_type, _repeated_indices)
