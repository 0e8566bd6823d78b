"""A column's values as an array of a given dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.values.columns import is_bytes, is_number, is_text, numbers_of, unnested
from asyncflow.batch.values.fitting import fitted_to, from_decimals, takes_fractions
from asyncflow.batch.values.numerals import Numerals
from asyncflow.batch.values.times import is_time, iso_texts, since_1970
from asyncflow.ir import STRING, Array, DType


@dataclass(frozen=True)
class Converter:
    """Makes arrays of one dtype. It raises BadValue if any row is bad, or if the rows differ in shape."""

    dtype: DType
    numerals: Numerals
    time_unit: str | None = None
    # What a null stands for, as text: one value, or a JSON list.
    fill: str | None = None
    # The shape of a row, if it is fixed. One value then fills the whole of a list that is null.
    shape: Sequence[int] | None = None
    # The cells are those of a CSV file: an empty one is a null, and one may hold a JSON list.
    is_untyped: bool = False
    takes_lists: bool = True

    def array(self, column: Any) -> Array:
        if isinstance(column, list):
            column = _from_json(column)
        missing = None if self.fill is None else self._missing(column)
        if missing is None or not missing.any():
            return self._present(column)
        filler = self.filler
        if missing.all():
            shape = self.shape if self.shape is not None and filler.size == 1 else filler.shape
            return np.broadcast_to(filler, (len(column), *shape))
        present = self._present(column.filter(~missing))
        if filler.shape != present.shape[1:] and (filler.size > 1 or self.shape is None):
            raise BadValue("holds lists of different lengths")
        return _merged(present, missing, filler)

    @cached_property
    def filler(self) -> Array:
        plain = replace(
            self, numerals=Numerals(date_order=self.numerals.date_order), fill=None, is_untyped=True
        )
        return plain.array(pa.array([self.fill]))[0, ...]

    def _missing(self, column: Any) -> Array:
        if is_text(column.type) and (self.is_untyped or self.dtype != STRING):
            blanks: Array = text_parser().blanks_of(column)
            return blanks
        return numbers_of(column.is_null()) if column.null_count else np.zeros(len(column), bool)

    def _present(self, column: Any) -> Array:
        if self.is_untyped and self.takes_lists and is_text(column.type):
            column = text_parser().with_lists(column)
            column = _from_json(column) if isinstance(column, list) else column
        values, shape = unnested(column)
        if not values.null_count:
            return self._shaped(values, len(column), shape)
        if self.fill is None or self.filler.ndim or self.dtype.kind == "c":
            raise BadValue("holds a null" if shape else "is empty" if self.is_untyped else "is null")
        present = self._shaped(values.drop_null(), len(values) - values.null_count, [])
        return _merged(present, numbers_of(values.is_null()), self.filler).reshape(len(column), *shape)

    def _shaped(self, values: Any, rows: int, shape: list[int]) -> Array:
        if not len(values):
            return np.empty((rows, *shape), self.dtype)
        if self.dtype.kind == "c" and shape[-1:] == [2]:
            parts = fitted_to(self._numbers(values, np.dtype(np.float64)), np.finfo(self.dtype).dtype)
            return np.ascontiguousarray(parts).view(self.dtype).reshape(rows, *shape[:-1])
        flat = (
            _strings(values)
            if self.dtype == STRING
            else fitted_to(self._numbers(values, self.dtype), self.dtype)
        )
        return flat.reshape(rows, *shape)

    def _numbers(self, values: Any, dtype: DType) -> Array:
        type = values.type
        if pa.types.is_decimal(type):
            return from_decimals(values.to_pylist(), dtype)
        if is_text(type):
            parsed: Array = text_parser().parsed_numbers(
                values.cast(pa.string()), dtype, self.numerals, self.time_unit
            )
            return parsed
        if is_time(type):
            return since_1970(values, self.time_unit, whole=not takes_fractions(dtype))
        if not is_number(type):
            raise BadValue(f"holds {type}, not numbers")
        return numbers_of(values)


def text_parser() -> ModuleType:
    """It needs `pyarrow.compute`, whose import a job on typed numbers needn't wait for."""
    from asyncflow.batch.values import texts

    return texts


def _merged(present: Array, missing: Array, filler: Array) -> Array:
    array = np.empty((len(missing), *present.shape[1:]), present.dtype)
    array[~missing], array[missing] = present, filler
    return array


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


def _strings(values: Any) -> Array:
    values = iso_texts(values) if is_time(values.type) else values
    if not (is_text(values.type) or is_bytes(values.type)):
        raise BadValue(f"holds {values.type}, not text")
    strings: Array = values.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return strings
