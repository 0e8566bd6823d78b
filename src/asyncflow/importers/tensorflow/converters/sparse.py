"""Sparse tensors, each of which is three: the indices of its values, the values, and its shape."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast, integer, is_nonnegative, product, scalar, vector
from asyncflow.importers.tensorflow.converters.arithmetic import divide
from asyncflow.importers.tensorflow.converters.indexing import positions_of
from asyncflow.importers.tensorflow.converters.segments import counted, reduced
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    conjugate,
    constant_int,
    constant_ints,
    filled,
    integers,
    is_ranked,
    like,
    nonnegative,
    size_along,
    sliced,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.schedule import BAGS
from asyncflow.ir import INT64
from asyncflow.ops.arrays.ragged import distinct_rows, ragged_indices, row_bags
from asyncflow.ops.rules import axes_of, axis_of


def from_rows(values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sparse matrix whose rows have these lengths."""
    return ragged_indices(lengths), values, vector([size_along(lengths, 0), layers.longest(lengths)])


def sparse_parts(indices: Tensor, shape: Tensor) -> tuple[Tensor, list[Any]]:
    """The indices, with their rank known, and the sizes."""
    indices = with_rank(indices, 2)
    rank = indices.shape[1]
    sizes = integers(shape, rank if isinstance(rank, int) else None)
    return with_shape(indices, [None, len(sizes)]), sizes


def _columns(indices: Tensor) -> list[Tensor]:
    return [ops.take(indices, axis, axis=1) for axis in range(indices.shape[1])]


def of_columns(columns: Sequence[Tensor]) -> Tensor:
    return ops.concatenate(*(ops.expand_dims(column, axes=(1,)) for column in columns), axis=1)


def flat_positions(indices: Tensor, sizes: Sequence[Any]) -> Tensor:
    first, *others = _columns(indices)
    for column, size in zip(others, sizes[1:]):
        first = first * size + column
    return first


def _chosen(rows: Tensor, *arrays: Tensor) -> list[Tensor]:
    return [ops.take(array, rows, axis=0) for array in arrays]


def _sorted(indices: Tensor, values: Tensor, sizes: Sequence[Any]) -> list[Tensor]:
    return _chosen(ops.argsort(flat_positions(indices, sizes), axis=0), indices, values)


def _outputs(*parts: Tensor, prefix: str = "output") -> dict[str, Tensor]:
    return {f"{prefix}_{name}": part for name, part in zip(("indices", "values", "shape"), parts)}


@converts("SparseToDense")
def to_dense(
    indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate_indices: bool = True
) -> Tensor:
    is_matrix = not is_ranked(indices) or indices.ndim == 2
    indices, sizes = sparse_parts(indices if is_matrix else ops.reshape(indices, -1, 1), shape)
    indices = nonnegative(indices)
    if validate_indices:
        positions = flat_positions(cast(indices, INT64), sizes)
        rising = sliced(positions, 0, 1) > sliced(positions, 0, 0, -1)
        indices = checked(indices, rising, "the indices are out of order, or repeated; use tf.sparse.reorder")
    return ops.scatter(filled(scalar(default), sizes), values, *_columns(indices), combine="set")


@converts("SparseReorder")
def reorder(indices: Tensor, values: Tensor, shape: Tensor) -> dict[str, Tensor]:
    indices, sizes = sparse_parts(indices, shape)
    return _outputs(*_sorted(indices, values, sizes))


@converts("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> dict[str, Tensor]:
    (indices, sizes), wanted = sparse_parts(indices, shape), integers(new_shape)
    total = product(sizes)
    if not all(map(is_nonnegative, wanted)):
        rest = total // np.maximum(product(np.abs(size) for size in wanted), 1)
        wanted = [size if is_nonnegative(size) else np.where(size == -1, rest, size) for size in wanted]
    new_shape = checked(
        vector(wanted), product(wanted) == total, "the new shape has another number of elements"
    )
    positions, columns = flat_positions(indices, sizes), []
    for size in wanted[:0:-1]:
        columns.append(positions % size)
        positions = positions // size
    return {"output_indices": of_columns([positions, *columns[::-1]]), "output_shape": new_shape}


def _with_every_row(indices: Tensor, values: Tensor, count: Any, default: Tensor) -> list[Tensor]:
    rows = nonnegative(ops.take(indices, 0, axis=1))
    is_empty = ops.scatter(filled(True, [count]), False, rows, combine="set")
    added = ops.argwhere(is_empty)
    indices = ops.concatenate(
        indices, ops.pad(added, 0, 0, 0, 0, indices.shape[1] - 1, mode="constant"), axis=0
    )
    values = ops.pad(with_rank(values, 1), scalar(default), 0, added.shape[0], mode="constant")
    order = ops.argsort(ops.take(indices, 0, axis=1), axis=0)
    return [
        *_chosen(order, indices, values),
        is_empty,
        sliced(ops.argsort(order, axis=0), 0, 0, rows.shape[0]),
    ]


_FILLED = ("output_values", "empty_row_indicator", "reverse_index_map")


@converts("SparseFillEmptyRows")
def fill_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> dict[str, Tensor]:
    indices, sizes = sparse_parts(indices, shape)
    return dict(zip(("output_indices", *_FILLED), _with_every_row(indices, values, sizes[0], default)))


@converts("RaggedFillEmptyRows")
def fill_empty_ragged_rows(rows: Tensor, values: Tensor, count: Tensor, default: Tensor) -> dict[str, Tensor]:
    indices, *others = _with_every_row(ops.reshape(rows, -1, 1), values, scalar(count), default)
    return dict(zip(("output_value_rowids", *_FILLED), (ops.squeeze(indices, axes=(1,)), *others)))


@converts("SparseConcat")
def concatenate(*operands: Tensor, concat_dim: int) -> dict[str, Tensor]:
    count = len(operands) // 3
    indices, shapes = zip(*map(sparse_parts, operands[:count], operands[2 * count :]))
    axis = axis_of(concat_dim, len(shapes[0]))
    *starts, total = accumulate((sizes[axis] for sizes in shapes), initial=0)
    along = np.arange(len(shapes[0])) == axis
    joined = ops.concatenate(*(part + along * start for part, start in zip(indices, starts)), axis=0)
    for sizes in shapes[1:]:
        joined = checked(
            joined, (vector(sizes) == vector(shapes[0])) | along, "the other sizes must be equal"
        )
    sizes = [total if is_axis else size for is_axis, size in zip(along, shapes[0])]
    return _outputs(
        *_sorted(joined, ops.concatenate(*operands[count : 2 * count], axis=0), sizes), vector(sizes)
    )


@converts("SparseSlice")
def slice_by_size(
    indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor
) -> dict[str, Tensor]:
    indices, sizes = sparse_parts(indices, shape)
    size = np.maximum(np.minimum(size, vector(sizes) - start), 0)
    moved = indices - start
    kept = positions_of(np.all((moved >= 0) & (moved < size), axis=1))
    return _outputs(*_chosen(kept, moved, values), size)


@converts("SparseSplit")
def split(
    axis: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int
) -> dict[str, Tensor]:
    """The first parts are one longer, if the size doesn't divide."""
    indices, sizes = sparse_parts(indices, shape)
    chosen = axis_of(constant_int(axis, "the axis"), len(sizes))
    along, (each, spare) = (
        np.arange(len(sizes)) == chosen,
        (sizes[chosen] // num_split, sizes[chosen] % num_split),
    )
    starts = [part * each + np.minimum(part, spare) for part in range(bounded(num_split, "num_split") + 1)]
    parts = [
        slice_by_size(indices, values, shape, along * start, np.where(along, stop - start, shape))
        for start, stop in pairwise(starts)
    ]
    return {name: [part[name] for part in parts] for name in parts[0]}


@converts("SparseTensorDenseMatMul")
def matmul(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    dense: Tensor,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    (rows, inner), sizes = _columns(nonnegative(with_shape(indices, [None, 2]))), integers(shape, 2)
    if adjoint_a:
        rows, inner, sizes, values = inner, rows, sizes[::-1], conjugate(values)
    dense = conjugate(ops.transpose(dense, axes=(1, 0))) if adjoint_b else dense
    picked = ops.take(with_shape(dense, [sizes[1], None]), inner, axis=0)
    return reduced(picked * ops.reshape(values, -1, 1), rows, sizes[0], "add")


@converts("SparseTensorDenseAdd")
def add_to_dense(indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    indices, sizes = sparse_parts(indices, shape)
    return ops.scatter(with_shape(dense, sizes), values, *_columns(nonnegative(indices)), combine="add")


def _with_dense(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def convert(indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
        indices, sizes = sparse_parts(indices, shape)
        return combine(values, ops.gather(filled(dense, sizes), *_columns(nonnegative(indices))))

    return convert


converts("SparseDenseCwiseAdd")(_with_dense(np.add))
converts("SparseDenseCwiseMul")(_with_dense(np.multiply))
converts("SparseDenseCwiseDiv")(_with_dense(divide))


def _groups(indices: Tensor, sizes: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The distinct indices in order, and which of them each index is."""
    positions = flat_positions(indices, sizes)
    firsts, numbers = distinct_rows(positions)
    order = ops.argsort(ops.take(positions, firsts, axis=0), axis=0)
    distinct = ops.take(indices, ops.take(firsts, order, axis=0), axis=0)
    return distinct, ops.take(ops.argsort(order, axis=0), numbers, axis=0)


def _aligned(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The indices that either of two tensors has, each one's values there, and how many have each."""
    (left, sizes), (right, others) = (
        sparse_parts(operands[0], operands[2]),
        sparse_parts(operands[3], operands[5]),
    )
    both = checked(
        ops.concatenate(left, right, axis=0), vector(sizes) == vector(others), "the shapes must be equal"
    )
    indices, numbers = _groups(both, sizes)
    count, middle = indices.shape[0], left.shape[0]
    first = reduced(with_rank(operands[1], 1), sliced(numbers, 0, 0, middle), count, "add")
    second = reduced(with_rank(operands[4], 1), sliced(numbers, 0, middle), count, "add")
    return indices, first, second, counted(numbers, count)


@converts("SparseAdd")
def add(*operands: Tensor) -> dict[str, Tensor]:
    """A sum of two values is dropped if it is smaller than the threshold."""
    indices, first, second, sources = _aligned(operands)
    kept = positions_of((sources == 1) | (np.abs(first + second) >= operands[6]))
    return _outputs(*_chosen(kept, indices, first + second), operands[2], prefix="sum")


@converts("SparseSparseMaximum", "SparseSparseMinimum")
def extreme(*operands: Tensor, node: Node) -> dict[str, Tensor]:
    indices, first, second, _ = _aligned(operands)
    return _outputs(indices, (np.maximum if node.op.endswith("Maximum") else np.minimum)(first, second))


@converts("SparseReduceSum", "SparseReduceMax", "SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduce(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, node: Node, keep_dims: bool = False
) -> Any:
    """Only the values that are present take part in a maximum."""
    indices, sizes = sparse_parts(indices, shape)
    gone = axes_of(set(constant_ints(axes, "the axes")), len(sizes))
    kept = [axis for axis in range(len(sizes)) if keep_dims or axis not in gone]
    sizes = [1 if axis in gone else size for axis, size in enumerate(sizes)]
    distinct, numbers = _groups(indices * ~np.isin(np.arange(len(sizes)), gone), sizes)
    how: Any = ("add",) if "Sum" in node.op else ("maximum", layers.lowest(values.dtype))
    results, kept_sizes = (
        reduced(with_rank(values, 1), numbers, distinct.shape[0], *how),
        [sizes[at] for at in kept],
    )
    if node.op.endswith("Sparse"):
        return _outputs(ops.take(distinct, np.array(kept, np.int64), axis=1), results, vector(kept_sizes))
    dense = ops.scatter(
        filled(like(0, values), sizes), results, *_columns(nonnegative(distinct)), combine="set"
    )
    return ops.reshape(dense, *kept_sizes)


@converts("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    indices, sizes = sparse_parts(indices, shape)
    indices, values = _sorted(indices, with_rank(values, 1), sizes)
    firsts, rows = distinct_rows(sliced(indices, 1, 0, -1))
    powers = np.exp(values - ops.take(reduced(values, rows, firsts.shape[0], "maximum"), rows, axis=0))
    return powers / ops.take(reduced(powers, rows, firsts.shape[0], "add"), rows, axis=0)


@converts(BAGS)
def embedding_bags(table: Tensor, ids: Tensor, indices: Tensor, shape: Tensor, *, combine: str) -> Tensor:
    count = integer(ops.take(shape, 0, axis=0))
    return row_bags(with_rank(table, 2), with_rank(ids, 1), with_rank(indices, 2), count, combine=combine)
