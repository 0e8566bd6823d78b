"""Strings as raw bytes, code points, Base64 and CSV."""

import base64
import codecs
import re
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, STRING, Array, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import INT32, UINT8
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, require_integers, rows_of_first, scalar_of
from asyncflow.ops.strings.text import (
    array_like,
    define_on_each,
    flattened,
    items_of,
    require_strings,
    rows_of,
    text_type,
)

Encoding = Literal["utf-8", "utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le", "latin-1", "ascii"]
Errors = Literal["strict", "replace", "ignore"]

_SURROGATES = range(0xD800, 0xE000)
_MARK_ERRORS = "asyncflow.mark"
_BASE64 = re.compile(rb"(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?")


def _to_bytes_type(x: Value, length: Value) -> TensorType:
    require_strings(x)
    size = scalar_of(length)
    known = size if size is not None and dims.is_nonnegative(size) else None
    return tensor([*x.shape, known] if x.ranked else None, UINT8)


def _to_bytes(x: Array, length: Array) -> Array:
    texts, size = items_of(x), int(length)
    if size < 0:
        size = len(texts[0]) if texts else 0
        require(all(len(text) == size for text in texts), "the strings must all have the same length")
    joined = bytearray().join(text[:size].ljust(size, b"\0") for text in texts)
    return np.frombuffer(joined, np.uint8).reshape(*np.shape(x), size)


# Along a new last axis, cut or padded with zeros to `length`. If that is negative, all must be equally long.
text_to_bytes = define("text_to_bytes", _to_bytes_type, _to_bytes)


def _from_bytes_type(x: Value) -> TensorType:
    require(x.dtype == UINT8 and x.ndim > 0, f"expected rows of uint8, not {x.type}")
    return TensorType(x.shape[:-1], STRING)


def _from_bytes(x: Array) -> Array:
    return np.fromiter((x[at].tobytes() for at in np.ndindex(x.shape[:-1])), object).reshape(x.shape[:-1])


text_from_bytes = define("text_from_bytes", _from_bytes_type, _from_bytes, rows=rows_of_first)


def _encode_base64_type(x: Value, *, pad: bool) -> TensorType:
    return text_type(x)


def _encode_base64(text: bytes, *, pad: bool) -> bytes:
    return base64.urlsafe_b64encode(text).rstrip(b"" if pad else b"=")


def _decode_base64(text: bytes) -> bytes:
    require(_BASE64.fullmatch(text), f"{text!r:.40} is not Base64 in the alphabet for URLs, with '-' and '_'")
    return base64.urlsafe_b64decode(text + b"==")


# Both use the alphabet that is safe in URLs.
encode_base64 = define_on_each("encode_base64", _encode_base64_type, _encode_base64)
decode_base64 = define_on_each("decode_base64", lambda x: text_type(x), _decode_base64)


def _marked(error: Any) -> tuple[str, int]:
    """Stands for invalid bytes by a surrogate, which no valid text holds, that says how many they were."""
    return chr(_SURROGATES[error.end - error.start]), error.end


codecs.register_error(_MARK_ERRORS, _marked)


def _decode_types(
    x: Value, *, encoding: Encoding, errors: Errors, replacement: int, controls_are_errors: bool
) -> list[TensorType]:
    count = dims.symbol()
    return [tensor([count], INT32), tensor([count], INT64), text_type(x, INT64)]


def _decode(
    x: Array, *, encoding: Encoding, errors: Errors, replacement: int, controls_are_errors: bool
) -> tuple[Array, Array, Array]:
    def decoded(text: bytes) -> list[tuple[int, int]]:
        codes = list(map(ord, text.decode(encoding, "strict" if errors == "strict" else _MARK_ERRORS)))
        sizes = (
            code - _SURROGATES[0] if code in _SURROGATES else len(chr(code).encode(encoding))
            for code in codes
        )
        kept = []
        for code, offset in zip(codes, accumulate(sizes, initial=0)):
            if code not in _SURROGATES and not (controls_are_errors and code < 0x20):
                kept.append((code, offset))
            elif errors != "ignore":
                kept.append((replacement, offset))
        return kept

    pairs, lengths = flattened(x, [decoded(text) for text in items_of(x)], np.dtype((np.int64, 2)))
    return pairs[:, 0].astype(np.int32), pairs[:, 1], lengths


# All the code points, the offset in its string at which each starts, and how many each string has.
decode_text = define("decode_text", _decode_types, _decode, multiple=True)


def _encode_type(
    codes: Value, splits: Value, *, encoding: Encoding, errors: Errors, replacement: int
) -> TensorType:
    require_integers(codes, splits)
    return tensor([dims.relu(splits.shape[0] - 1) if splits.ranked else None], STRING)


def _encode(codes: Array, splits: Array, *, encoding: Encoding, errors: Errors, replacement: int) -> Array:
    def character(code: int) -> str:
        if 0 <= code <= 0x10FFFF and code not in _SURROGATES:
            return chr(code)
        require(errors != "strict", f"{code} is not a code point")
        return chr(replacement) if errors == "replace" else ""

    rows = rows_of(codes.tolist(), splits)
    return array_like(splits[1:], ("".join(map(character, row)).encode(encoding) for row in rows))


# A string for each row of a ragged array of code points.
encode_text = define("encode_text", _encode_type, _encode)


def _csv_type(
    x: Value, *, delimiter: bytes, quotes: bool, columns: tuple[int, ...], exact: bool
) -> TensorType:
    require_strings(x)
    require(len(delimiter) == 1 and min(columns, default=-1) >= 0, "expected one delimiter, and some columns")
    return tensor([*x.shape, len(columns)] if x.ranked else None, STRING)


def _csv(x: Array, *, delimiter: bytes, quotes: bool, columns: tuple[int, ...], exact: bool) -> Array:
    gap = re.escape(delimiter)
    content = rb'"((?:[^"]|"")*+)"|([^"\r\n%s]*)' if quotes else rb"(?!)()|([^\r\n%s]*)"
    field = re.compile(rb"[\r\n]*+(?:%s)(%s|\Z)" % (content % gap, gap))

    def chosen(record: bytes) -> list[bytes]:
        fields: list[bytes] = []
        at, more = 0, bool(record)
        while more and (exact or len(fields) <= max(columns)):
            found = field.match(record, at)
            if found is None:
                raise ValueError(f"field {len(fields)} of {record!r:.80} has a stray quote or line break")
            fields.append(found[2] if found[1] is None else found[1].replace(b'""', b'"'))
            at, more = found.end(), bool(found[3])
        fits = len(fields) == max(columns) + 1
        require(fits, f"{record!r:.80} has {len(fields)} fields, and the model expects {max(columns) + 1}")
        return [fields[column] for column in columns]

    return flattened(x, [chosen(record) for record in items_of(x)])[0].reshape(*np.shape(x), len(columns))


# Those fields of each record, along a new last axis. If `exact`, the last of them must be the record's last.
split_csv = define("split_csv", _csv_type, _csv, rows=rows_of_first)
