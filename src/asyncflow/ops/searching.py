"""Ops that search or partly order an array."""

from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, tensor
from asyncflow.ops.indexing import take_along_axis
from asyncflow.ops.reductions import argsort
from asyncflow.ops.registry import define
from asyncflow.ops.rules import axis_of, require, require_integers, same_dtype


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
    if x.ranked:
        axis_of(axis, x.ndim)
    return TensorType(x.tensor.shape, INT64)


def _partition_type(x: Value, kth: Value, *, axis: int) -> TensorType:
    return TensorType(_argpartition_type(x, kth, axis=axis).shape, x.dtype)


def _partition_gradient(g: Any, result: Any, x: Any, kth: Any, *, axis: int) -> Any:
    """The element of each rank in the result is the one of that rank in `x`."""
    by_rank = take_along_axis(g, argsort(result, axis=axis), axis=axis)
    return take_along_axis(by_rank, argsort(argsort(x, axis=axis), axis=axis), axis=axis)


# NumPy's two functions need not arrange the elements alike, so neither is made from the other.
partition, argpartition = (
    define(
        function.__name__,
        infer,
        function,
        gradient=_partition_gradient if function is np.partition else None,
        rows=lambda op, index, axis: (
            None if index or axis == op.attributes["axis"] % op.result.ndim else axis
        ),
    )
    for function, infer in [(np.partition, _partition_type), (np.argpartition, _argpartition_type)]
)


# NumPy's default sort, which is quicker than the stable one, and orders ties as NumPy does on this machine.
quick_argsort = define("quick_argsort", argsort.infer, np.argsort, rows=argsort.rows)


def _repeated_indices_type(counts: Value) -> TensorType:
    require(counts.dtype == INT64 and counts.ndim == 1, f"counts must be an int64 vector, not {counts.type}")
    return tensor([None if counts.constant is None else sum(counts.constant.tolist())], INT64)


def _repeated_indices(counts: Array) -> Array:
    return np.repeat(np.arange(len(counts), dtype=np.int64), counts)


# Each index of `counts`, as many times as it says.
repeated_indices = define("repeated_indices", _repeated_indices_type, _repeated_indices)
