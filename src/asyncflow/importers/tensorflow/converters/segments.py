"""Ops that group rows by an id: segment reductions, counts, distinct values and searches."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import cast, integer, same, symbolic_shape
from asyncflow.importers.tensorflow.converters.arithmetic import divide
from asyncflow.importers.tensorflow.converters.indexing import count_of, merged_rows, positions_of
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    constant_ints,
    filled,
    integers,
    like,
    nonnegative,
    rank_of,
    size_along,
    sliced,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, DType
from asyncflow.ir.dtypes import FLOAT32, INT32, is_float
from asyncflow.ops.arrays.indexing import Combine
from asyncflow.ops.arrays.ragged import distinct_rows, ragged_indices
from asyncflow.ops.arrays.searching import searchsorted

# With up to this many boundaries, comparing with each beats a binary search, and fuses.
_FEW_BOUNDARIES = 32
_REDUCTIONS: dict[str, Combine] = {"Sum": "add", "Prod": "multiply", "Max": "maximum", "Min": "minimum"}


def neutral(combine: Combine, dtype: DType) -> Tensor:
    """What an empty unsorted segment holds: for the extremes of floats, a finite number."""
    if combine in ("add", "multiply"):
        return np.array(combine == "multiply", dtype)
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)  # type: ignore[no-untyped-call]
    return np.array(limits.min if combine == "maximum" else limits.max, dtype)


def reduced(rows: Tensor, ids: Tensor, count: Any, combine: Combine, start: Tensor = None) -> Tensor:
    """The rows of each segment, combined. The ids must not be negative."""
    start = neutral(combine, rows.dtype) if start is None else start
    rank_of(rows)
    return ops.scatter(filled(start, [count, *rows.shape[1:]]), rows, ids, combine=combine)


def counted(ids: Tensor, count: Any, dtype: DType = INT64) -> Tensor:
    return ops.scatter(filled(np.zeros((), dtype), [count]), np.ones((), dtype), ids, combine="add")


def per_row(values: Tensor, rows: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the first axis of `rows`."""
    return ops.expand_dims(values, axes=tuple(range(1, rank_of(rows))))


def _unsorted(combine: Combine) -> Callable[..., Tensor]:
    def convert(x: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        """Rows with negative ids are dropped, here by way of a spare first segment."""
        rank_of(ids)
        rows, segments = merged_rows(x, ids), integer(nonnegative(count, "the number of segments"))
        flat = cast(ops.reshape(ids, -1), INT64)
        flat = checked(flat, flat < segments, "a segment id is out of range")
        return sliced(reduced(rows, np.maximum(flat + 1, 0), segments + 1, combine), 0, 1)

    return convert


def _sorted_ids(ids: Tensor, rows: Tensor) -> Tensor:
    ids = with_shape(ids, [size_along(rows, 0)])
    before = sliced(ops.pad(ids, like(0, ids), 1, 0, mode="constant"), 0, 0, ids.shape[0])
    return checked(ids, ids >= before, "the segment ids must be sorted, and not negative")


def _sorted(combine: Combine) -> Callable[..., Tensor]:
    def convert(x: Tensor, ids: Tensor) -> Tensor:
        """The extreme of an empty sorted segment is zero."""
        ids = _sorted_ids(ids, x)
        count = count_of(ids)
        if combine in ("add", "multiply"):
            return reduced(x, ids, count, combine)
        start = layers.lowest(x.dtype) if combine == "maximum" else layers.highest(x.dtype)
        return ops.where(
            per_row(counted(ids, count) > 0, x), reduced(x, ids, count, combine, start), like(0, x)
        )

    return convert


for _name, _combine in _REDUCTIONS.items():
    converts(f"UnsortedSegment{_name}")(_unsorted(_combine))
    converts(f"Segment{_name}")(_sorted(_combine))


def _averaged(rows: Tensor, ids: Tensor, count: Any, root: bool = False) -> Tensor:
    sizes = np.maximum(counted(ids, count, rows.dtype), like(1, rows))
    return divide(reduced(rows, ids, count, "add"), per_row(np.sqrt(sizes) if root else sizes, rows))


@converts("SegmentMean")
def segment_mean(x: Tensor, ids: Tensor) -> Tensor:
    ids = _sorted_ids(ids, x)
    return _averaged(x, ids, count_of(ids))


@converts(
    *(f"SparseSegment{how}{end}" for how in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments"))
)
def sparse_segments(x: Tensor, indices: Tensor, ids: Tensor, count: Tensor = None, *, node: Node) -> Tensor:
    rows = layers.widened(ops.take(x, nonnegative(with_rank(indices, 1)), axis=0))
    ids = _sorted_ids(ids, rows)
    segments = count_of(ids) if count is None else integer(count)
    if "Sum" in node.op:
        return cast(reduced(rows, ids, segments, "add"), x.dtype)
    return cast(_averaged(rows, ids, segments, root="SqrtN" in node.op), x.dtype)


def bins(values: Tensor, rows: Tensor, row_count: Any, size: Tensor, weights: Tensor, binary: bool) -> Tensor:
    """The weight of each value in each row. Values from `size` on are dropped, and no weights means ones."""
    width = integer(nonnegative(size, "the size"))
    columns = np.minimum(cast(nonnegative(values, "a value"), INT64), width)
    table = filled(like(0, weights), [row_count, width + 1])
    return sliced(
        ops.scatter(
            table, _weights(weights, values, binary), rows, columns, combine="set" if binary else "add"
        ),
        1,
        0,
        width,
    )


def _weights(weights: Tensor, values: Tensor, binary: bool) -> Tensor:
    if binary or 0 in (symbolic_shape(weights) or ()):
        return like(1, weights)
    flat = ops.reshape(weights, -1)
    missing = np.where(flat.shape[0] == 0, values.size, 0)
    return ops.reshape(ops.pad(flat, like(1, weights), 0, missing, mode="constant"), *values.shape)


@converts("DenseBincount")
def dense_bincount(values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False) -> Tensor:
    if rank_of(values) < 2:
        return ops.squeeze(bins(values, np.array(0), 1, size, weights, binary_output), axes=(0,))
    count = values.shape[0]
    return bins(values, per_row(ops.iota(count), values), count, size, weights, binary_output)


converts("Bincount")(lambda values, size, weights: dense_bincount(ops.reshape(values, -1), size, weights))


@converts("RaggedBincount")
def ragged_bincount(
    splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool = False
) -> Tensor:
    lengths = np.diff(with_rank(splits, 1))
    return bins(
        with_rank(values, 1), ragged_indices(lengths)[:, 0], lengths.shape[0], size, weights, binary_output
    )


@converts("SparseBincount")
def sparse_bincount(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    size: Tensor,
    weights: Tensor,
    *,
    binary_output: bool = False,
) -> Tensor:
    sizes, values = integers(shape), with_rank(values, 1)
    if len(sizes) == 1:
        return dense_bincount(values, size, weights, binary_output=binary_output)
    return bins(values, nonnegative(with_rank(indices, 2)[:, 0]), sizes[0], size, weights, binary_output)


@converts("HistogramFixedWidth")
def histogram(values: Tensor, bounds: Tensor, count: Tensor, *, dtype: DType = INT32) -> Tensor:
    bounds, size = cast(bounds, np.dtype(float)), integer(checked(count, count > 0, "it needs a bin"))
    low, high = (ops.take(bounds, at, axis=0) for at in (0, 1))
    step = checked(high - low, low < high, "the range is empty") / size
    scaled = (np.maximum(cast(ops.reshape(values, -1), bounds.dtype), low) - low) / step
    return counted(cast(np.minimum(scaled, size - 1), INT64), size, dtype)


@converts("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def unique(x: Tensor, axis: Tensor = (), *, node: Node, out_idx: DType = INT32) -> dict[str, Tensor]:
    """In order of first appearance."""
    axes = constant_ints(axis, "the axis")
    x, along = (x, axes[0]) if axes else (with_rank(x, 1), 0)
    firsts, numbers = distinct_rows(np.moveaxis(x, along, 0))
    outputs = {"y": ops.take(x, firsts, axis=along), "idx": cast(numbers, out_idx)}
    return outputs | ({"count": counted(numbers, firsts.shape[0], out_idx)} if "Counts" in node.op else {})


@converts("ListDiff")
def list_difference(x: Tensor, y: Tensor, *, out_idx: DType = INT32) -> dict[str, Tensor]:
    firsts, numbers = distinct_rows(ops.concatenate(with_rank(y, 1), x, axis=0))
    unwanted = size_along(y, 0)
    kept = positions_of(ops.take(firsts, sliced(numbers, 0, unwanted), axis=0) >= unwanted)
    return {"out": ops.take(x, kept, axis=0), "idx": cast(kept, out_idx)}


@converts("Bucketize")
def bucketize(x: Tensor, *, boundaries: Sequence[float]) -> Tensor:
    """Integers are compared as float32, as the boundaries are. NaN goes in the last bucket."""
    x = x if x.dtype == np.float64 else cast(x, FLOAT32)
    edges = np.array(boundaries, x.dtype)
    if len(edges) > _FEW_BOUNDARIES:
        return cast(searchsorted(edges, x, side="right"), INT32)
    passed = ~(ops.expand_dims(x, axes=(-1,)) < edges)
    return ops.reduce_sum(cast(passed, INT32), axes=(-1,), keepdims=False)


@converts("LowerBound", "UpperBound")
def bound(ordered: Tensor, values: Tensor, *, node: Node, out_type: DType = INT32) -> Tensor:
    ordered, values = with_rank(ordered, 2), with_rank(values, 2)
    is_lower = node.op == "LowerBound"
    if same(ordered.shape[0], 1):
        return cast(searchsorted(ordered[0], values, side="left" if is_lower else "right"), out_type)
    # Sort each row's two parts together: a value's place is the number of the others before it.
    both = ops.concatenate(*((values, ordered) if is_lower else (ordered, values)), axis=1)
    order, first = ops.argsort(both, axis=1), (values if is_lower else ordered).shape[1]
    before = ops.cumsum(cast(order >= first if is_lower else order < first, out_type), axis=1)
    places = ops.take_along_axis(before, ops.argsort(order, axis=1), axis=1)
    return sliced(places, 1, 0, first) if is_lower else sliced(places, 1, first)
