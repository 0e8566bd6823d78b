"""Arrow columns: their kinds, their shapes, and how an array becomes one. A list is an axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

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
        else:
            lengths = pc.list_value_length(column).to_numpy()
            if len(lengths) and lengths.min() != lengths.max():
                raise BadValue("holds lists of different lengths")
            shape.append(int(lengths[0]) if len(lengths) else 0)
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
