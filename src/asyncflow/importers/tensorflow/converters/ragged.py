"""Ragged tensors, each of which is its values and, for each ragged axis, where the rows start."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.layers import longest
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import (
    cast,
    integer,
    is_nonnegative,
    product,
    same,
    symbolic_shape,
    vector,
)
from asyncflow.importers.tensorflow.converters.segments import counted
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    filled,
    integers,
    nonnegative,
    rank_of,
    sliced,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, DType
from asyncflow.ir.types import MAX_RANK
from asyncflow.ops.arrays.ragged import ragged_indices, ragged_pack, ragged_unpack


def splits_of(lengths: Tensor, dtype: DType = INT64) -> Tensor:
    return cast(ops.pad(ops.cumsum(cast(lengths, INT64), axis=0), 0, 1, 0, mode="constant"), dtype)


def lengths_of(splits: Tensor) -> Tensor:
    splits = cast(with_rank(splits, 1), INT64)
    return nonnegative(sliced(splits, 0, 1) - sliced(splits, 0, 0, -1), "a row's length")


def _items(starts: Tensor, lengths: Tensor, steps: Tensor = None) -> Tensor:
    """`start, start + step, ...` for each row, joined."""
    indices = ragged_indices(lengths)
    rows, columns = indices[:, 0], cast(indices[:, 1], starts.dtype)
    return ops.take(starts, rows, axis=0) + (
        columns if steps is None else columns * ops.take(steps, rows, axis=0)
    )


@converts("RaggedRange")
def ragged_range(
    starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: DType = INT64
) -> dict[str, Tensor]:
    deltas = checked(deltas, deltas != 0, "a step is zero")
    counts = (
        -((starts - limits) // deltas) if starts.dtype.kind == "i" else np.ceil((limits - starts) / deltas)
    )
    lengths = ops.reshape(np.maximum(cast(counts, INT64), 0), -1)
    starts, deltas = (filled(part, lengths.shape) for part in (starts, deltas))
    return {
        "rt_nested_splits": splits_of(lengths, Tsplits),
        "rt_dense_values": _items(starts, lengths, deltas),
    }


@converts("RaggedGather")
def gather(*operands: Tensor) -> dict[str, Tensor]:
    *levels, values, indices = operands
    dtype, rank = levels[0].dtype, rank_of(indices)
    splits = [
        cast(ops.iota(product(indices.shape[:axis]) + 1) * indices.shape[axis], dtype)
        for axis in range(1, rank)
    ]
    chosen = nonnegative(ops.reshape(indices, -1))
    for level in levels:
        lengths = ops.take(lengths_of(level), chosen, axis=0)
        chosen = _items(cast(ops.take(with_rank(level, 1), chosen, axis=0), INT64), lengths)
        splits.append(splits_of(lengths, dtype))
    # One row alone loses the outermost axis.
    return {
        "output_nested_splits": splits[rank == 0 :],
        "output_dense_values": ops.take(values, chosen, axis=0),
    }


@converts("RaggedTensorToSparse")
def to_sparse(*operands: Tensor) -> dict[str, Tensor]:
    *levels, values = operands
    rank_of(values)
    lengths = [lengths_of(level) for level in levels]
    sizes = [lengths[0].shape[0], *map(longest, lengths), *values.shape[1:]]
    indices = ragged_indices(lengths[0])
    for level in [*lengths[1:], *values.shape[1:]]:
        inner = ragged_indices(filled(level, indices.shape[:1]))
        indices = ops.concatenate(ops.take(indices, inner[:, 0], axis=0), inner[:, 1:], axis=1)
    return {
        "sparse_indices": indices,
        "sparse_values": ops.reshape(values, -1),
        "sparse_dense_shape": vector(sizes),
    }


def _row_lengths(partitions: Sequence[Tensor], kinds: Sequence[str]) -> list[Tensor]:
    lengths, count = [], None
    for partition, kind in zip(partitions, kinds, strict=True):
        if kind == "FIRST_DIM_SIZE":
            count = integer(partition)
            continue
        if kind == "ROW_SPLITS":
            lengths.append(lengths_of(partition))
        elif kind == "VALUE_ROWIDS" and count is not None:
            lengths.append(counted(nonnegative(with_rank(partition, 1), "a row id"), count))
        else:
            raise ValueError(f"rows can't be partitioned by {kind} here")
        count = ops.reduce_sum(lengths[-1], axes=None, keepdims=False)
    return lengths


def _or_else(size: Any, natural: Any) -> Any:
    return natural if same(size, -1) else size if is_nonnegative(size) else np.where(size < 0, natural, size)


@converts("RaggedTensorToTensor")
def to_dense(
    shape: Tensor, values: Tensor, default: Tensor, *partitions: Tensor, row_partition_types: Sequence[str]
) -> Tensor:
    """Cuts or pads each axis to its size in `shape`, where -1 stands for the longest row."""
    lengths = _row_lengths(partitions, row_partition_types)
    given = None if symbolic_shape(shape) == () else integers(shape)
    values = values if given is None else with_rank(values, len(given) - len(lengths))
    wanted = given or [-1] * (rank_of(values) + len(lengths))

    # At each level, the item that each place holds. Padding holds one more item, which is empty.
    count = lengths[0].shape[0]
    places = np.minimum(ops.iota(_or_else(wanted[0], count)), count)
    for level, size in zip(lengths, wanted[1:]):
        starts, padded = splits_of(level), ops.pad(level, 0, 0, 1, mode="constant")
        columns, places = ops.iota(_or_else(size, longest(level))), ops.expand_dims(places, axes=(-1,))
        inside = columns < ops.take(padded, places, axis=0)
        places = ops.where(inside, ops.take(starts, places, axis=0) + columns, ops.take(starts, -1, axis=0))
    values = checked(
        values, ops.take(starts, -1, axis=0) == values.shape[0], "the rows don't add up to the values"
    )

    inner = [_or_else(size, own) for size, own in zip(wanted[1 + len(lengths) :], values.shape[1:])]
    for axis, size in enumerate(inner, 1):
        if not same(size, values.shape[axis]):
            room = [size if at == axis else own for at, own in enumerate(values.shape)]
            values = sliced(ops.concatenate(values, filled(default, room), axis=axis), axis, 0, size)
    table = ops.concatenate(values, filled(default, [1, *inner]), axis=0)
    return ops.take(with_shape(table, [None, *inner]), places, axis=0)


@converts("RaggedTensorToVariant")
def to_variant(*operands: Tensor, batched_input: bool) -> Tensor:
    *levels, values = operands
    return ragged_pack(values, *levels, by_row=batched_input)


@converts("RaggedTensorFromVariant")
def from_variant(
    packed: Tensor, *, output_ragged_rank: int, Tvalues: DType, Tsplits: DType = INT64
) -> dict[str, Tensor]:
    values, *levels = ragged_unpack(
        packed, dtype=Tvalues, levels=bounded(output_ragged_rank, "its ragged rank", MAX_RANK)
    )
    return {"output_nested_splits": [cast(level, Tsplits) for level in levels], "output_dense_values": values}
