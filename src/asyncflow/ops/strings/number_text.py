"""Numbers as text, and text as numbers."""

import math
import re
from typing import Any, Literal

import numpy as np

from asyncflow.ir import STRING, Array, DType, TensorType, Value
from asyncflow.ir.dtypes import dtype_name, is_float
from asyncflow.ops.registry import define
from asyncflow.ops.rules import broadcast_rows, require
from asyncflow.ops.strings.text import array_like, items_of, text_type

Style = Literal["fixed", "scientific", "general"]
Flag = Literal["", " ", "+", "-", "0", "#"]

# A width or precision comes from a file, and each string takes that much memory.
MAX_FIELD_WIDTH = 1 << 16

_INTEGER = re.compile(rb"[+-]?[0-9]+")
_DECIMAL = re.compile(rb"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity|nan)", re.I)
_HEXADECIMAL = re.compile(rb"[+-]?0x(?:[0-9a-f]+(?:\.[0-9a-f]*)?|\.[0-9a-f]+)(?:p[+-]?[0-9]{1,3})?", re.I)
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}


def _parse_type(x: Value, *, dtype: DType) -> TensorType:
    require(is_float(dtype) or dtype.kind in "iu", f"text can't be parsed as {dtype_name(dtype)}")
    return text_type(x, dtype)


def number_in(text: bytes, dtype: DType) -> float:
    """C's syntax, with white space around it. Raises ValueError."""
    bare = text.strip()
    if dtype.kind in "iu":
        if _INTEGER.fullmatch(bare) and np.iinfo(dtype).min <= int(bare) <= np.iinfo(dtype).max:
            return int(bare)
    elif _DECIMAL.fullmatch(bare):
        return float(bare)
    elif _HEXADECIMAL.fullmatch(bare):
        return float.fromhex(bare.decode())
    raise ValueError(f"{text!r:.80} is not a number of type {dtype_name(dtype)}")


def _parse(x: Array, *, dtype: DType) -> Array:
    return array_like(x, (number_in(text, dtype) for text in items_of(x)), dtype)


parse_number = define("parse_number", _parse_type, _parse, rows=broadcast_rows)


def _format_type(x: Value, *, style: Style, flag: Flag, width: int, precision: int) -> TensorType:
    require(0 <= min(width, precision) <= max(width, precision) <= MAX_FIELD_WIDTH, "the field is too wide")
    return TensorType(x.tensor.shape, STRING)


def _format(x: Array, *, style: Style, flag: Flag, width: int, precision: int) -> Array:
    field = f"%{flag}{width or ''}"
    real = f"{field}.{precision}{ {'fixed': 'f', 'scientific': 'e', 'general': 'g'}[style] }"

    def text(item: Any) -> bytes:
        if isinstance(item, bool):
            return b"true" if item else b"false"
        if isinstance(item, bytes):
            return item.ljust(width) if flag == "-" else item.rjust(width)
        if isinstance(item, complex):
            return b"(%s,%s)" % (text(item.real), text(item.imag))
        if isinstance(item, int):
            return (f"{field}d" % item).encode()
        # C pads infinity and NaN with spaces, never with zeros.
        shown: str = (real if math.isfinite(item) or flag != "0" else f"%{width or ''}f") % item
        return shown.encode()

    return array_like(x, map(text, items_of(x)))


# As C's `printf`. Booleans are "true" and "false", and strings are only padded.
format_number = define("format_number", _format_type, _format, rows=broadcast_rows)


def _summary_type(x: Value, *, edge: int) -> TensorType:
    return TensorType((), STRING)


def _element(item: Any) -> bytes:
    if isinstance(item, bytes):
        characters = item.decode("latin-1")
        return '"{}"'.format("".join(_ESCAPES.get(c) or _printable(c) for c in characters)).encode("latin-1")
    return b"%d" % item if isinstance(item, int) else b"%g" % item if isinstance(item, float) else b"?"


def _printable(character: str) -> str:
    return f"\\{ord(character):03o}" if character < " " or character == "\x7f" else character


def _nested(x: Array, edge: int, depth: int) -> bytes:
    if x.ndim == 0:
        return _element(x.item())
    is_cut = 0 <= 2 * edge < len(x)
    rows = [*range(edge), None, *range(len(x) - edge, len(x))] if is_cut else range(len(x))
    gap = b"\n" * (x.ndim - 1) + b" " * (depth + 1) if x.ndim > 1 else b" "
    return b"[%s]" % gap.join(
        b"..." if row is None else _nested(x[row, ...], edge, depth + 1) for row in rows
    )


def _summary(x: Array, *, edge: int) -> Array:
    array = np.asarray(x, object) if isinstance(x, bytes) else np.asarray(x)
    return array if array.dtype == STRING and not array.ndim else np.array(_nested(array, edge, 0), object)


# A whole array as one string, in brackets, with only `edge` items from each end of an axis (negative: all).
format_array = define("format_array", _summary_type, _summary)
