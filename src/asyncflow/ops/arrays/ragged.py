"""Ops for rows of varying length, and for the distinct items of an array."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgpack
import numpy as np

from asyncflow.ir import INT64, STRING, Array, DType, TensorType, Value, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ir.stored import tensor_bytes, tensor_from_bytes
from asyncflow.ir.types import MAX_RANK
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, require_integers, size_of
from asyncflow.ops.strings.text import items_of, require_strings, rows_of

Bagging = Literal["sum", "mean", "root"]


def _indices_type(lengths: Value) -> TensorType:
    require_integers(lengths)
    require(not lengths.ranked or lengths.ndim == 1, f"lengths must be a vector, not {lengths.type}")
    return tensor([None, 2], INT64)


def _indices(lengths: Array) -> Array:
    rows = np.arange(len(lengths)).repeat(lengths)
    indices = np.empty((len(rows), 2), np.int64)
    indices[:, 0] = rows
    indices[:, 1] = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
    return indices


# The row and the column of each item, in order, in rows of these lengths.
ragged_indices = define("ragged_indices", _indices_type, _indices)


def _distinct_types(x: Value) -> list[TensorType]:
    require(x.ndim > 0, "a scalar has no rows")
    return [tensor([None], INT64), TensorType(x.shape[:1], INT64)]


def _distinct(x: Array) -> tuple[Array, Array]:
    items = x.tolist() if x.ndim == 1 else map(tuple, x.reshape(len(x), math.prod(x.shape[1:])).tolist())
    groups: dict[Any, int] = {}
    firsts: list[int] = []
    numbers = []
    for position, item in enumerate(items):
        if item not in groups:
            groups[item] = len(firsts)
            firsts.append(position)
        numbers.append(groups[item])
    return np.array(firsts, np.int64), np.array(numbers, np.int64)


# Where each distinct row first appears, in order; and which of those each row equals. NaN equals nothing.
distinct_rows = define("distinct_rows", _distinct_types, _distinct, multiple=True)


def _bags_type(table: Value, ids: Value, indices: Value, count: Value, *, combine: Bagging) -> TensorType:
    require_integers(ids, indices, count)
    require(is_float(table.dtype), f"an embedding must hold floats, not {table.type}")
    require(
        (table.ndim, ids.ndim, indices.ndim) == (2, 1, 2), "expected a matrix, and a sparse tensor of ids"
    )
    return tensor([size_of(count), table.shape[1]], table.dtype)


def _bags(table: Array, ids: Array, indices: Array, count: Array, *, combine: Bagging) -> Array:
    rows, height, width = indices[:, 0], int(count), table.shape[1]
    require(len(rows) == len(ids), "each id needs an index")
    if len(ids) and ids[ids.argmin()] < 0:
        rows, ids = rows[ids >= 0], ids[ids >= 0]
    require(not len(rows) or rows[rows.argmax()] < height, "a row is out of range")
    # Several times quicker than `np.add.at` on rows.
    places = rows if width == 1 else np.add.outer(rows * width, np.arange(width)).ravel()
    sums: Array = np.bincount(places, table.take(ids, 0).ravel(), height * width).reshape(height, width)
    if combine != "sum":
        sizes = np.maximum(np.bincount(rows, minlength=height), 1)[:, None]
        sums = sums / (sizes if combine == "mean" else np.sqrt(sizes))
    return sums.astype(table.dtype)


# For each of `count` rows of a sparse tensor of ids, the rows of the table that they name, added up; then
# divided by their number, or its root. Negative ids are left out, and a row with none is zeros.
row_bags = define("row_bags", _bags_type, _bags)


def _pack_type(values: Value, *splits: Value, by_row: bool) -> TensorType:
    require_integers(*splits)
    require(splits or not by_row or not values.ranked or values.ndim, "a scalar has no rows")
    return tensor([None] * by_row, STRING)


def _packed(values: Array, splits: Sequence[Array]) -> bytes:
    packed: bytes = msgpack.packb([[part.tolist() for part in splits], values.shape, tensor_bytes(values)])
    return packed


def _row(values: Array, splits: Sequence[Array], start: int, stop: int) -> bytes:
    inner = []
    for level in splits:
        inner.append(level[start : stop + 1] - level[start])
        start, stop = level[start], level[stop]
    return _packed(values[start:stop], inner)


def _pack(values: Array, *splits: Array, by_row: bool) -> Array:
    values = np.asarray(values, object) if isinstance(values, bytes) else np.asarray(values)
    if not by_row:
        return np.array(_packed(values, splits), object)
    if not splits:
        return np.fromiter((_packed(values[row, ...], ()) for row in range(len(values))), object)
    spans = rows_of(range(len(splits[1]) - 1 if splits[1:] else len(values)), splits[0])
    return np.fromiter((_row(values, splits[1:], span.start, span.stop) for span in spans), object)


# A ragged array, given as its values and its row splits from the outermost, as a string, or one a row.
ragged_pack = define("ragged_pack", _pack_type, _pack)


def _unpack_types(packed: Value, *, dtype: DType, levels: int) -> list[TensorType]:
    require_strings(packed)
    require(0 <= levels <= MAX_RANK, f"there can't be {levels} levels of rows")
    return [TensorType(None, dtype), *(tensor([None], INT64) for _ in range(levels))]


def _unpack(packed: Array, *, dtype: DType, levels: int) -> list[Array]:
    shape = np.shape(packed)
    parts = [msgpack.unpackb(item) for item in items_of(packed)]
    arrays = [tensor_from_bytes(dtype, sizes, np.frombuffer(data, np.uint8)) for _, sizes, data in parts]
    if not shape:
        require(len(parts[0][0]) == levels, f"expected {levels} levels of rows")
        return [arrays[0], *(np.array(level, np.int64) for level in parts[0][0])]
    if levels == len(shape) - 1:
        return [np.stack(arrays) if arrays else np.empty(0, dtype), *_splits(_uniform_lengths(shape))]
    require(
        all(len(splits) == levels - len(shape) for splits, *_ in parts), f"expected {levels} levels of rows"
    )
    lengths = _uniform_lengths(shape)
    lengths.append(
        [len(splits[0]) - 1 if splits else len(array) for (splits, *_), array in zip(parts, arrays)]
    )
    for level in range(levels - len(shape)):
        lengths.append([length for splits, *_ in parts for length in np.diff(splits[level]).tolist()])
    return [np.concatenate(arrays) if arrays else np.empty(0, dtype), *_splits(lengths)]


def _uniform_lengths(shape: tuple[int, ...]) -> list[list[int]]:
    return [[shape[axis]] * math.prod(shape[:axis]) for axis in range(1, len(shape))]


def _splits(lengths: list[list[int]]) -> list[Array]:
    return [np.cumsum([0, *level], dtype=np.int64) for level in lengths]


# The inverse of `ragged_pack`. The axes of `packed` become the outer ones of the result.
ragged_unpack = define("ragged_unpack", _unpack_types, _unpack, multiple=True)
