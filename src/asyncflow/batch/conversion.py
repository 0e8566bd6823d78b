"""A column's values as an array of a given dtype. Only rounding may change a value to make it fit."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.columns import is_bytes, is_number, is_text, unnested
from asyncflow.batch.numerals import Numerals
from asyncflow.batch.outcomes import BadValue
from asyncflow.ir import STRING, Array, DType
from asyncflow.ir.dtypes import dtype_name, is_float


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
