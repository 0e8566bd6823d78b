"""Arrow columns to arrays and back. A list is an axis. Only rounding may change a value to make it fit."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.numerals import Numerals
from asyncflow.batch.outcomes import BadValue
from asyncflow.ir import STRING, Array, DType
from asyncflow.ir.dtypes import dtype_name, is_float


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


@dataclass(frozen=True)
class Converter:
    """Makes arrays of one dtype."""

    dtype: DType
    numerals: Numerals
    nulls_as_nan: bool = False
    # Whether text that begins with "[" is a JSON list, as it is in the CSV files that we write.
    text_lists: bool = False

    def array(self, column: Any) -> Array:
        """Raises BadValue if any row is bad, or if the rows differ in shape."""
        if isinstance(column, list):
            column = _from_json(column)
        elif self.text_lists and is_text(column.type) and pc.any(_starts_list(column)).as_py():
            column = _from_json([_json_list(text) for text in column.to_pylist()])
        values, shape = unnested(column)
        if values.null_count and not (self.nulls_as_nan and is_float(self.dtype)):
            raise BadValue("holds a null" if shape else "is null")
        if self.dtype.kind == "c" and shape[-1:] == [2]:
            parts = _fitted(self._numbers(values, np.dtype(np.float64)), np.finfo(self.dtype).dtype)
            return np.ascontiguousarray(parts).view(self.dtype).reshape(len(column), *shape[:-1])
        flat = (
            _strings(values)
            if self.dtype == STRING
            else _fitted(self._numbers(values, self.dtype), self.dtype)
        )
        return flat.reshape(len(column), *shape)

    def _numbers(self, values: Any, dtype: DType) -> Array:
        type = values.type
        if pa.types.is_null(type) or (values.null_count and not is_text(type) and is_number(type)):
            values = values.cast(pa.float64(), safe=False)
        elif pa.types.is_decimal(type):
            return _from_decimals(values.to_pylist(), dtype)
        elif is_text(type):
            return self._parsed(values.cast(pa.string()), dtype)
        elif not is_number(type):
            raise BadValue(f"holds {type}, not numbers")
        numbers: Array = values.to_numpy(zero_copy_only=False)
        return numbers

    def _parsed(self, texts: Any, dtype: DType) -> Array:
        quick = _parsed_by_arrow(texts, self.numerals.mark, whole=not _takes_fractions(dtype))
        if quick is not None:
            return quick
        missing = Decimal("nan") if self.nulls_as_nan and is_float(dtype) else None
        cells = texts.to_pylist()
        numbers = [
            self.numerals.parse(cell) if missing is None or (cell and cell.strip()) else missing
            for cell in cells
        ]
        return _from_decimals(numbers, dtype)


def is_number(type: pa.DataType) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(is_kind(type) for is_kind in kinds)


def _takes_fractions(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def _starts_list(texts: Any) -> Any:
    return pc.starts_with(texts, "[")


def _json_list(text: str | None) -> Any:
    try:
        return json.loads(text) if text and text.startswith("[") else text
    except (ValueError, RecursionError):
        raise BadValue(f"has {text!r:.60}, which is not a JSON list such as [1, 2]") from None


def _from_json(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError):
        if len(values) > 1:
            raise BadValue("holds values of several kinds") from None
    try:
        # Text holds any number exactly, however large.
        return pa.array([_as_text(values[0])])
    except (pa.ArrowException, UnicodeError, TypeError, RecursionError):
        raise BadValue(f"has {values[0]!r:.60}, which is not a tensor") from None


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return str(value) if isinstance(value, int | float) else value


def _parsed_by_arrow(texts: Any, mark: str | None, whole: bool) -> Array | None:
    """The usual spellings, quickly. None if any cell needs a closer look."""
    _, offsets, data = texts.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]].tolist()
    characters = b"" if data is None else data[start:stop].to_pybytes()
    # pyarrow would take 0x10, 1e999 and nan(1).
    if texts.null_count or any(each in characters for each in (b"x", b"X", b"(")):
        return None
    if mark != "." and b"." in characters:
        return None
    try:
        texts = pc.replace_substring(texts, ",", ".") if mark == "," else texts
        numbers: Array = texts.cast(pa.int64() if whole else pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers


def _from_decimals(numbers: Sequence[Decimal], dtype: DType) -> Array:
    if _takes_fractions(dtype):
        floats = np.array([float(number) for number in numbers], np.float64)
        for at in np.flatnonzero(np.isinf(floats)).tolist():
            if numbers[at].is_finite():
                raise _misfit(numbers[at], dtype)
        return floats
    low, high = _range(dtype)
    for number in numbers:
        if not (number.is_finite() and low <= number <= high and number == number.to_integral_value()):
            raise _misfit(number, dtype)
    return np.array([int(number) for number in numbers], np.int64 if low else np.uint64)


def _range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def _fitted(numbers: Array, dtype: DType) -> Array:
    if numbers.dtype == dtype:
        return numbers
    with np.errstate(all="ignore"):
        fitted = numbers.astype(dtype)
        if _takes_fractions(dtype):
            wrong = np.isfinite(numbers) & ~np.isfinite(fitted)
        else:
            low, high = _range(dtype)
            exact = numbers.astype({"f": np.float64, "b": np.int64}.get(numbers.dtype.kind, numbers.dtype))
            wrong = (exact < low) | (exact >= high + 1) | (fitted.astype(exact.dtype) != exact)
    if wrong.any():
        raise _misfit(numbers[wrong][0], dtype)
    return fitted


def _misfit(number: object, dtype: DType) -> BadValue:
    return BadValue(f"has {number!s:.60}, which doesn't fit {dtype_name(dtype)}")


def _strings(values: Any) -> Array:
    if not (is_text(values.type) or is_bytes(values.type) or not len(values)):
        raise BadValue(f"holds {values.type}, not text")
    strings: Array = values.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return strings


def stored_dtype(dtype: DType) -> DType:
    """Arrow has no bfloat16 or int4, so a wider type stands in."""
    if dtype.isbuiltin != 2:
        return dtype.newbyteorder("=")
    return np.dtype(np.float32 if is_float(dtype) else np.int8)


def column_of(array: Array, fixed: Sequence[bool] | None = None, strings: pa.DataType | None = None) -> Any:
    """A row for each item of the first axis. `fixed` says which other axes always have this size.

    A complex number is a list of two. `strings` is the type for an array of bytes objects.
    """
    fixed = [True] * (array.ndim - 1) if fixed is None else list(fixed)
    array = np.ascontiguousarray(array, stored_dtype(array.dtype))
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
