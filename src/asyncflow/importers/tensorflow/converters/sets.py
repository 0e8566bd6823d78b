"""The last axis of a sparse or dense tensor as a set, or as a sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, product, vector
from asyncflow.importers.tensorflow.converters.segments import counted
from asyncflow.importers.tensorflow.converters.sparse import (
    flat_positions,
    from_rows,
    of_columns,
    sparse_parts,
)
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import checked, rank_of, sliced, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir.dtypes import FLOAT32, INT32
from asyncflow.ops.models.labels import combine_sets, edit_distances

# Each label's row, the labels, and the sizes of the axes that the rows stand for.
Rows = tuple[Tensor, Tensor, Sequence[Any]]


def _sparse_rows(indices: Tensor, values: Tensor, shape: Tensor, sizes: Sequence[Any] | None = None) -> Rows:
    indices, own = sparse_parts(indices, shape)
    indices = checked(indices, (indices >= 0) & (indices < vector(own)), "an index is out of range")
    sizes = own[:-1] if sizes is None else sizes
    return flat_positions(sliced(indices, 1, 0, len(own) - 1), sizes), with_rank(values, 1), sizes


def _dense_rows(x: Tensor) -> Rows:
    rank_of(x)
    count = product(x.shape)
    return ops.iota(count) // np.maximum(x.shape[-1], 1), ops.reshape(x, count), x.shape[:-1]


@converts("DenseToDenseSetOperation", "DenseToSparseSetOperation", "SparseToSparseSetOperation")
def combine(*operands: Tensor, set_operation: str, node: Node) -> dict[str, Tensor]:
    middle = 1 if node.op.startswith("Dense") else 3
    sides = [
        _dense_rows(*x) if len(x) == 1 else _sparse_rows(*x) for x in (operands[:middle], operands[middle:])
    ]
    operation = set_operation.lower()
    (*first, sizes), (*second, others) = sides[::-1] if operation == "b-a" else sides
    rows, values = combine_sets(*first, *second, operation="difference" if "-" in operation else operation)
    rows = checked(rows, vector(sizes) == vector(others), "the shapes may differ only in their last size")
    places, _, shape = from_rows(values, counted(rows, product(sizes)))
    columns = [rows // product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
    return {
        "result_indices": of_columns([*columns, places[:, 1]]),
        "result_values": values,
        "result_shape": vector([*sizes, shape[1]]),
    }


@converts("SetSize")
def set_size(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    *labels, sizes = _sparse_rows(indices, values, shape)
    rows, _ = combine_sets(*labels, *labels, operation="union")
    return ops.reshape(counted(rows, product(sizes), INT32), *sizes)


@converts("EditDistance")
def edit_distance(*operands: Tensor, normalize: bool = True) -> Tensor:
    sides = operands[:3], operands[3:]
    shapes = (sparse_parts(indices, shape)[1][:-1] for indices, _, shape in sides)
    sizes = [np.maximum(*pair) for pair in zip(*shapes, strict=True)]
    guess, truth = (_sparse_rows(indices, values, shape, sizes)[:2] for indices, values, shape in sides)
    distances = cast(edit_distances(*guess, *truth, product(sizes)), FLOAT32)
    if normalize:
        distances = np.where(distances == 0, 0, distances / counted(truth[0], product(sizes), FLOAT32))
    return ops.reshape(distances, *sizes)
