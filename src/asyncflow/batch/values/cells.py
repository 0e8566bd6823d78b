"""Arrow columns as text: JSON values, and the cells of a CSV file."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.values.columns import is_bytes, is_list, is_number, is_text

_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
# A spreadsheet reads these as the numbers that they are, and every kept cell of a CSV file is text.
_SIGNED_NUMBER = r"^ *[+-]([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)? *$"
_JSON_SPELLINGS = {"nan": "NaN", "inf": "Infinity"}


def json_records(columns: Mapping[str, Any]) -> Any:
    """An object for each row."""
    parts: list[Any] = []
    for name, column in columns.items():
        parts += [f"{', ' if parts else '{'}{json.dumps(name, ensure_ascii=False)}: ", _json_values(column)]
    return _concatenated(*parts, "}")


def csv_cells(column: Any, delimiter: str) -> tuple[Any, int]:
    """Quoted where needed; and how many got an apostrophe, since a spreadsheet would run them as formulas."""
    column = _plain(column)
    type = column.type
    if is_number(type):
        return _number_texts(column).fill_null(""), 0
    if pa.types.is_nested(type) or isinstance(type, pa.JsonType):
        texts = pc.if_else(column.is_null(), "", _json_values(column))
    else:
        texts = _texts(column).fill_null("")
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _SIGNED_NUMBER)
    )
    if escaped := is_formula.true_count:
        texts = pc.if_else(is_formula, _concatenated("'", texts), texts)
    # A spreadsheet may split at any of these, whatever the delimiter is, and so find a formula.
    needs_quotes = pc.match_substring_regex(texts, f'[",;\t\r\n{delimiter}]')
    if pc.any(needs_quotes).as_py():
        texts = pc.if_else(
            needs_quotes, _concatenated('"', pc.replace_substring(texts, '"', '""'), '"'), texts
        )
    return texts, escaped


def _json_values(column: Any) -> Any:
    column = _plain(column)
    type = column.type
    if isinstance(type, pa.JsonType):
        texts = pc.replace_substring_regex(column.storage.cast(pa.string()), r"[\r\n]", " ")
    elif is_number(type):
        texts = _number_texts(column)
        if pa.types.is_floating(type) and not pc.all(pc.is_finite(column)).as_py():
            for own, spelling in _JSON_SPELLINGS.items():
                texts = pc.replace_substring(texts, own, spelling)
    elif pa.types.is_map(type):
        return _json_values(column.cast(pa.list_(pa.struct([type.key_field, type.item_field]))))
    elif is_list(type):
        offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())])
        items = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), _json_values(column.flatten()))
        texts = pc.if_else(column.is_null(), "null", _concatenated("[", pc.binary_join(items, ", "), "]"))
    elif pa.types.is_struct(type):
        fields = {field.name: values for field, values in zip(type, column.flatten())}
        texts = pc.if_else(column.is_null(), "null", json_records(fields) if fields else "{}")
    else:
        texts = _json_strings(_texts(column))
    return texts.fill_null("null")


def _json_strings(texts: Any) -> Any:
    if not pc.any(pc.match_substring_regex(texts, r'["\\\x00-\x1f]')).as_py():
        return _concatenated('"', texts, '"')
    return pa.array([json.dumps(text, ensure_ascii=False) for text in texts.to_pylist()], pa.string())


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.BaseExtensionType) and not isinstance(
        column.type, pa.JsonType | pa.UuidType
    ):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def _number_texts(column: Any) -> Any:
    """The shortest that read back the same. A whole float keeps its point, so that readers see one type."""
    texts = column.cast(pa.string())
    if not pa.types.is_floating(column.type):
        return texts
    is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    return pc.if_else(is_whole, _concatenated(texts, ".0"), texts) if pc.any(is_whole).as_py() else texts


def _texts(column: Any) -> Any:
    type = column.type
    if (
        is_text(type)
        or pa.types.is_null(type)
        or (pa.types.is_temporal(type) and not pa.types.is_interval(type))
    ):
        return column.cast(pa.string())
    spelt = (lambda value: base64.b64encode(value).decode()) if is_bytes(type) else str
    return pa.array([None if value is None else spelt(value) for value in column.to_pylist()], pa.string())


def _concatenated(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, "")
