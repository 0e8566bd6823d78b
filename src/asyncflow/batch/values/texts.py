"""A column of text as numbers.

pyarrow takes the usual spellings, and only the other cells take a Python step.
"""

import json
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.values.columns import numbers_of, offsets_of
from asyncflow.batch.values.fitting import fitted_to, from_decimals, takes_fractions
from asyncflow.batch.values.numerals import Numerals
from asyncflow.batch.values.times import NEEDS_UNIT, parsed_time, since_1970, spells_time
from asyncflow.ir import Array, DType


def parsed_numbers(texts: Any, dtype: DType, numerals: Numerals, time_unit: str | None) -> Array:
    """It has no nulls."""
    whole, mark = not takes_fractions(dtype), numerals.mark
    if (numbers := _by_arrow(texts, mark, whole)) is not None:
        return numbers
    if time_unit is not None and (numbers := _iso_times(texts, time_unit, whole)) is not None:
        return numbers
    fraction = "" if whole or mark is None else f"([{mark}][0-9]{{1,40}})?"
    is_usual = pc.match_substring_regex(texts, f"^-?[0-9]{{1,18}}{fraction}$")
    others = [
        _number(cell, numerals, time_unit, whole) for cell in texts.filter(pc.invert(is_usual)).to_pylist()
    ]
    numbers, chosen = np.empty(len(texts), dtype), numbers_of(is_usual)
    numbers[~chosen] = fitted_to(from_decimals(others, dtype), dtype)
    numbers[chosen] = fitted_to(_cast(texts.filter(is_usual), mark, whole), dtype)
    return numbers


def blanks_of(texts: Any) -> Array:
    return numbers_of(pc.equal(pc.utf8_trim_whitespace(texts), "").fill_null(True))


def with_lists(texts: Any) -> Any:
    """As JSON values, if any cell begins with "[", as a list does in the CSV files that we write."""
    if b"[" not in _characters(texts) or not pc.any(pc.starts_with(texts, "[")).as_py():
        return texts
    return [json_list(text) for text in texts.to_pylist()]


def json_list(text: str | None) -> Any:
    try:
        return json.loads(text) if text and text.startswith("[") else text
    except (ValueError, RecursionError):
        raise BadValue(f"has {text!r:.60}, which is not a JSON list such as [1, 2]") from None


def list_lengths_in(texts: Any) -> Array:
    """How many values each cell has, taking it for a JSON list."""
    commas = pc.if_else(pc.starts_with(texts, "["), pc.count_substring(texts, ","), 0)
    return numbers_of(commas.fill_null(0)) + 1


def _number(cell: str, numerals: Numerals, time_unit: str | None, whole: bool) -> Decimal:
    try:
        return numerals.parse(cell)
    except BadValue:
        order = numerals.date_order
        if time_unit is not None and (time := parsed_time(cell, time_unit, whole, order)) is not None:
            return time
        if not spells_time(cell):
            raise
        if time_unit is None:
            raise BadValue(f"has {cell!r}, which is not a number. {NEEDS_UNIT}") from None
        raise BadValue(f"has {cell!r}, but the dates are in the order {order}") from None


def _characters(texts: Any) -> bytes:
    data = texts.buffers()[2]
    start, stop = offsets_of(texts)[[0, -1]].tolist() if len(texts) else (0, 0)
    return b"" if data is None else bytes(data[start:stop].to_pybytes())


def _by_arrow(texts: Any, mark: str | None, whole: bool) -> Array | None:
    """None if any cell needs a closer look. pyarrow would take 0x10, 1e999 and nan(1)."""
    characters = _characters(texts)
    if any(each in characters for each in (b"x", b"X", b"(")) or (mark != "." and b"." in characters):
        return None
    try:
        numbers = _cast(texts, mark, whole)
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(numbers).any() else numbers


def _cast(texts: Any, mark: str | None, whole: bool) -> Array:
    texts = pc.replace_substring(texts, ",", ".") if mark == "," else texts
    return numbers_of(texts.cast(pa.int64() if whole else pa.float64()))


def _iso_times(texts: Any, unit: str, whole: bool) -> Array | None:
    for zone in (None, "UTC"):
        try:
            return since_1970(texts.cast(pa.timestamp("us", zone)), unit, whole)
        except pa.ArrowInvalid:
            continue
    return None
