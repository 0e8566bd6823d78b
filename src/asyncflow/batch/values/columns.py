"""Arrow columns: their kinds, their shapes, and how an array becomes one. A list is an axis."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from asyncflow.batch.outcomes import BadValue
from asyncflow.ir import Array
from asyncflow.ir.dtypes import portable


def is_list(type: pa.DataType) -> bool:
    kinds = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
    return isinstance(type, kinds) and not pa.types.is_map(type)


def is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type))


def is_bytes(type: pa.DataType) -> bool:
    kinds = (
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_fixed_size_binary,
        pa.types.is_binary_view,
    )
    return any(is_kind(type) for is_kind in kinds)


def is_number(type: pa.DataType) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(is_kind(type) for is_kind in kinds)


def numbers_of(column: Any) -> Array:
    """A column of numbers without nulls. pyarrow's own conversions import pandas, which takes a while."""
    return (
        column.to_numpy(zero_copy_only=False) if pa.types.is_boolean(column.type) else np.from_dlpack(column)
    )


def offsets_of(column: Any) -> Array:
    """Where each value of a column of strings, bytes or lists begins, and where the last one ends."""
    is_large = column.type.id in (pa.large_string().id, pa.large_binary().id, pa.large_list(pa.null()).id)
    offsets = np.frombuffer(column.buffers()[1], np.uint8)
    width = 8 if is_large else 4
    return offsets[column.offset * width : (column.offset + len(column) + 1) * width].view(f"i{width}")


def row_bytes(column: Any) -> Array:
    """About how much each row holds, whatever the rows around it are."""
    type = column.type
    if not len(column):
        return np.zeros(0, int)
    if isinstance(type, pa.BaseExtensionType):
        return row_bytes(column.storage)
    if pa.types.is_struct(type):
        return sum((row_bytes(field) for field in column.flatten()), np.zeros(len(column), int))
    if is_list(type):
        lengths = list_lengths(column)
        if pa.types.is_primitive(type.value_type):
            return lengths * int((type.value_type.bit_width + 7) // 8)
        totals = np.concatenate([[0], np.cumsum(row_bytes(column.flatten()))])
        return np.diff(totals.take(np.concatenate([[0], np.cumsum(lengths)])))
    if type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return np.diff(offsets_of(column)).astype(int)
    return np.full(len(column), 8)


def list_lengths(column: Any) -> Array:
    """0 for a null."""
    if not column.null_count and pa.types.is_fixed_size_list(column.type):
        return np.full(len(column), column.type.list_size)
    if not column.null_count and len(column) and isinstance(column.type, pa.ListType | pa.LargeListType):
        return np.diff(offsets_of(column)).astype(int)
    return numbers_of(column.value_lengths().fill_null(0)).astype(int)


def unnested_values(column: Any) -> Iterator[Any]:
    """The innermost values of each field."""
    if pa.types.is_struct(column.type):
        for field in column.flatten():
            yield from unnested_values(field)
    elif pa.types.is_nested(column.type):
        yield from unnested_values(column.values)
    else:
        yield column


def unnested(column: Any) -> tuple[Any, list[int]]:
    """The innermost values, and the shape of one row. Raises BadValue unless all rows have that shape."""
    shape: list[int] = []
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        if column.type.permutation:
            return unnested(column_of(column.to_numpy_ndarray()))
        return column.storage.flatten(), list(column.type.shape)
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    while is_list(column.type):
        if column.null_count:
            raise BadValue("holds a null" if shape else "is null")
        if pa.types.is_fixed_size_list(column.type):
            shape.append(column.type.list_size)
            column = column.values.slice(column.offset * shape[-1], len(column) * shape[-1])
            continue
        lengths = list_lengths(column)
        if len(lengths) and lengths.min() != lengths.max():
            raise BadValue("holds lists of different lengths")
        shape.append(int(lengths[0]) if len(lengths) else 0)
        if len(column) and isinstance(column.type, pa.ListType | pa.LargeListType):
            column = column.values.slice(offsets_of(column)[0], len(column) * shape[-1])
        else:
            column = column.flatten()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column, shape


def column_of(array: Array, fixed: Sequence[bool] | None = None, strings: pa.DataType | None = None) -> Any:
    """A row for each item of the first axis. `fixed` says which other axes always have this size.

    A complex number is a list of two. `strings` is the type for an array of bytes objects.
    """
    fixed = [True] * (array.ndim - 1) if fixed is None else list(fixed)
    array = np.ascontiguousarray(array, portable(array.dtype).newbyteorder("="))
    if array.dtype.kind == "c":
        array, fixed = array[..., None].view(array.real.dtype), [*fixed, True]
    flat = array.reshape(-1)
    if array.dtype.kind in "OSU":
        column = pa.array(flat.tolist(), pa.string() if array.dtype.kind == "U" else pa.binary())
        column = column if strings is None else column.cast(strings)
    elif array.dtype.kind in "iuf":
        column = _viewing(flat)
    else:
        column = pa.array(flat)
    for axis in reversed(range(1, array.ndim)):
        size = array.shape[axis]
        if fixed[axis - 1] and size:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            offsets = np.arange(math.prod(array.shape[:axis]) + 1) * size
            column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), column)
    return column


def _viewing(numbers: Array) -> Any:
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)]
    )
