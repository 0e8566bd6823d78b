"""Builtins that pick and place elements."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, is_constant, scalar, vector
from asyncflow.importers.tensorflow.operands import integers, nonnegative
from asyncflow.importers.tflite.quantisation import dequantise_blocks
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin, same_as_tensorflow
from asyncflow.ir.dtypes import FLOAT32

same_as_tensorflow(
    {
        "GATHER_ND": "GatherNd", "SCATTER_ND": "ScatterNd", "SEGMENT_SUM": "SegmentSum", "SLICE": "Slice",
        "WHERE": "Where",
    },
    stored=True,
)  # fmt: skip

_UNSORTED = {
    f"UNSORTED_SEGMENT_{name.upper()}": f"UnsortedSegment{name}" for name in ("Sum", "Prod", "Max", "Min")
}


def _merges_sizes(x: Any, ids: Any, count: Any) -> bool:
    is_shape = not is_constant(x) and x.value.sizes is not None and x.ndim == 1
    return (
        is_shape and is_constant(ids, count) and ids.shape == x.shape and ids.max() < count.item() <= len(ids)
    )


@builtin(*_UNSORTED)
def unsorted_segments(node: Invocation, x: Any, ids: Any, count: Any) -> Any:
    if node.operator.name.endswith("PROD") and _merges_sizes(x, ids, count):
        # A converted einsum merges the sizes of a shape this way. As plain products, they stay symbolic.
        members = (ops.take(x, np.flatnonzero(ids == at), axis=0) for at in range(count.item()))
        return vector((ops.reduce_prod(each, axes=(0,), keepdims=False) for each in members), x.dtype)
    return as_tensorflow(_UNSORTED[node.operator.name], x, ids, scalar(count))


@builtin("STRIDED_SLICE", stored=True)
def strided_slice(node: Invocation, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    masks = dict(vars(node.options))
    end = begin + end if masks.pop("offset") else end
    return as_tensorflow("StridedSlice", x, begin, end, strides, **masks)


@builtin("GATHER", stored=True)
def gather(node: Invocation, x: Any, indices: Any) -> Any:
    axis, batch_dims = np.array(node.options.axis, np.int32), node.options.batch_dims
    return as_tensorflow("GatherV2", x, indices, axis, batch_dims=batch_dims)


@builtin("EMBEDDING_LOOKUP", stored=True)
def embedding_lookup(node: Invocation, indices: Any, table: Any) -> Any:
    """A quantised table stays small: only the rows that are picked become floats."""
    indices, tensor = nonnegative(indices), node.input(1)
    rows = ops.take(table, indices, axis=0)
    if tensor.dtype == node.output.dtype:
        return rows
    if (given := tensor.quantisation) and given.block:
        blocks = indices // given.block[0]
        zero_points = ops.take(given.zero_points, blocks, axis=0) if given.zero_points.any() else None
        return dequantise_blocks(
            rows, ops.take(given.scales, blocks, axis=0), zero_points, (1, *given.block[1:])
        )
    scales = tensor.scales.reshape(-1, *[1] * (table.ndim - 1))
    scales = scales[0] if scales.size == 1 else ops.take(scales, indices, axis=0)
    return cast(rows, FLOAT32) * scales


@builtin("REVERSE_SEQUENCE", stored=True)
def reverse_sequence(node: Invocation, x: Any, lengths: Any) -> Any:
    options = node.options
    return as_tensorflow(
        "ReverseSequence", x, lengths, seq_dim=options.sequence_axis, batch_dim=options.batch_axis
    )


@builtin("SPARSE_TO_DENSE", stored=True)
def sparse_to_dense(node: Invocation, indices: Any, shape: Any, values: Any, default: Any) -> Any:
    return as_tensorflow("SparseToDense", indices, shape, values, scalar(default), validate_indices=False)


@builtin("DYNAMIC_UPDATE_SLICE", stored=True)
def update_slice(node: Invocation, x: Any, update: Any, starts: Any) -> Any:
    """A start is moved back until the update fits."""

    def placed(target: Any, axis: int) -> Any:
        if axis == x.ndim:
            return update
        if (update.shape[axis] == x.shape[axis]) is True:
            return placed(target, axis + 1)
        start = np.maximum(np.minimum(offsets[axis], x.shape[axis] - update.shape[axis]), 0)
        bounds = start, start + update.shape[axis]
        part = placed(ops.slice_axis(target, *bounds, axis=axis, step=1), axis + 1)
        return ops.update_slice(target, part, *bounds, axis=axis, step=1)

    offsets = integers(starts, x.ndim)
    return placed(x, 0)
