"""Ops on strings, which are bytes. Those that give a list for each string return its items and its length."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, STRING, Array, DType, TensorType, Value, tensor
from asyncflow.ops.registry import OpDef, define
from asyncflow.ops.rules import (
    broadcast_rows,
    broadcast_shapes,
    require,
    require_integers,
    rows_of_first,
    size_of,
)

Unit = Literal["byte", "character"]

# Where each character of UTF-8 starts.
_CHARACTER_START = re.compile(rb"[^\x80-\xbf]")


def require_strings(*operands: Value) -> None:
    for operand in operands:
        require(operand.dtype == STRING, f"expected strings, not {operand.type}")


def items_of(x: Any) -> list[Any]:
    """The elements of an operand, which may be a scalar."""
    return [x] if isinstance(x, bytes) else x.ravel().tolist()


def array_like(x: Any, items: Iterable[Any], dtype: DType = STRING) -> Array:
    """An item for each element of `x`."""
    return np.fromiter(items, dtype).reshape(() if isinstance(x, bytes) else x.shape)


def flattened(x: Any, lists: Sequence[Sequence[Any]], dtype: DType = STRING) -> tuple[Array, Array]:
    return np.fromiter(chain.from_iterable(lists), dtype), array_like(x, map(len, lists), INT64)


def text_type(x: Value, dtype: DType = STRING) -> TensorType:
    require_strings(x)
    return TensorType(x.tensor.shape, dtype)


def lists_types(x: Value) -> list[TensorType]:
    return [tensor([None], STRING), text_type(x, INT64)]


def define_on_each(name: str, infer: Callable[..., TensorType], convert: Callable[..., bytes]) -> OpDef:
    """An op that makes a string of each string."""

    def kernel(x: Array, **attributes: Any) -> Array:
        return array_like(x, (convert(text, **attributes) for text in items_of(x)))

    return define(name, infer, kernel, rows=broadcast_rows)


def _case_type(x: Value, *, upper: bool, unit: Unit) -> TensorType:
    return text_type(x)


def _case(text: bytes, *, upper: bool, unit: Unit) -> bytes:
    if unit == "byte":
        return text.upper() if upper else text.lower()
    decoded = text.decode("utf-8", "replace")
    return (decoded.upper() if upper else decoded.lower()).encode()


# By bytes, only ASCII letters change.
text_case = define_on_each("text_case", _case_type, _case)
# Drops ASCII white space from both ends.
text_trim = define_on_each("text_trim", lambda x: text_type(x), bytes.strip)


def _length_type(x: Value, *, unit: Unit) -> TensorType:
    return text_type(x, INT64)


def _length(x: Array, *, unit: Unit) -> Array:
    texts = items_of(x)
    return array_like(x, map(len, texts if unit == "byte" else map(_CHARACTER_START.findall, texts)), INT64)


text_length = define("text_length", _length_type, _length, rows=broadcast_rows)


def _part_type(x: Value, start: Value, length: Value, *, unit: Unit) -> TensorType:
    require_strings(x)
    require_integers(start, length)
    return TensorType(broadcast_shapes(x.tensor.shape, start.tensor.shape, length.tensor.shape), STRING)


def _part(text: bytes, start: int, length: int, unit: Unit) -> bytes:
    bounds: Sequence[int] = range(len(text) + 1)
    if unit == "character":
        bounds = [*(found.start() for found in _CHARACTER_START.finditer(text)), len(text)]
    count = len(bounds) - 1
    if not -count <= start <= count:
        raise IndexError(f"position {start} is out of range for {text!r:.80}")
    first = start + count if start < 0 else start
    return text[bounds[first] : bounds[count if length < 0 else min(first + length, count)]]


def _parts(x: Array, start: Array, length: Array, *, unit: Unit) -> Array:
    columns = np.broadcast_arrays(np.asarray(x, object), start, length)
    return array_like(columns[0], (_part(*row, unit) for row in zip(*map(items_of, columns))))  # type: ignore[call-arg]


# At most `length` units from `start`, which may count from the end. A negative length takes the rest.
text_part = define("text_part", _part_type, _parts, rows=broadcast_rows)


def _split_types(x: Value, separator: Value, *, limit: int) -> list[TensorType]:
    require_strings(separator)
    return lists_types(x)


def _words(text: bytes, limit: int) -> list[bytes]:
    words = text.split(None, limit)
    return [*words, b""] if len(words) == limit else words


def _split(x: Array, separator: Array, *, limit: int) -> tuple[Array, Array]:
    (by,) = items_of(separator)
    if limit == 0:
        return flattened(x, [[text] for text in items_of(x)])
    return flattened(x, [text.split(by, limit) if by else _words(text, limit) for text in items_of(x)])


# Splits at the separator, or at runs of white space if it is empty. After `limit` splits, it stops.
text_split = define("text_split", _split_types, _split, multiple=True)


def _split_any_types(x: Value, separators: Value, *, keep_empty: bool) -> list[TensorType]:
    require_strings(separators)
    return lists_types(x)


def _split_any(x: Array, separators: Array, *, keep_empty: bool) -> tuple[Array, Array]:
    (by,) = items_of(separators)
    split = re.compile(b"[%s]" % re.escape(by)).split if by else re.compile(b".", re.DOTALL).findall
    lists = [split(text) if text else [] for text in items_of(x)]
    return flattened(x, lists if keep_empty else [list(filter(None, items)) for items in lists])


# Splits at each of the bytes of `separators`, or into single bytes if there are none.
text_split_any = define("text_split_any", _split_any_types, _split_any, multiple=True)


def _join_type(x: Value, *, separator: bytes) -> TensorType:
    require_strings(x)
    require(not x.ranked or x.ndim > 0, "a scalar has no axis to join along")
    return TensorType(x.shape[:-1] if x.ranked else None, STRING)


def _join(x: Array, *, separator: bytes) -> Array:
    result = np.empty(x.shape[:-1], object)
    result.ravel()[:] = [separator.join(row) for row in x.reshape(result.size, x.shape[-1]).tolist()]
    return result


# Along the last axis.
text_join = define("text_join", _join_type, _join, rows=rows_of_first)


def _join_groups_type(x: Value, groups: Value, count: Value, *, separator: bytes) -> TensorType:
    require_strings(x)
    require_integers(groups)
    return tensor([size_of(count), *x.shape[1:]], STRING)


def _join_groups(x: Array, groups: Array, count: Array, *, separator: bytes) -> Array:
    require(groups.shape == x.shape[:1], f"groups {groups.shape} don't fit strings {x.shape}")
    require(np.all((groups >= 0) & (groups < count)), f"a group is out of the range [0, {count})")
    result = np.full((int(count), *x.shape[1:]), b"", object)
    for group, row in zip(groups.tolist(), x):
        before = result[group, ...]
        separated = np.where(before == b"", before, before + np.array(separator, object))
        before[...] = separated + np.asarray(row, object)
    return result


# Joins the rows of each group, in order. Empty strings at the start of a group get no separator.
text_join_groups = define("text_join_groups", _join_groups_type, _join_groups)


def _ngrams_types(
    x: Value,
    splits: Value,
    *,
    widths: tuple[int, ...],
    separator: bytes,
    pads: tuple[bytes, ...],
    padding: int,
    keep_short: bool,
) -> list[TensorType]:
    require_strings(x)
    require_integers(splits)
    require(min(widths, default=1) > 0 and len(pads) == 2, "widths must be positive, with two pads")
    return [tensor([None], STRING), tensor([None], INT64)]


def _ngrams(
    x: Array,
    splits: Array,
    *,
    widths: tuple[int, ...],
    separator: bytes,
    pads: tuple[bytes, ...],
    padding: int,
    keep_short: bool,
) -> tuple[Array, Array]:
    def of_width(words: list[bytes], width: int) -> list[bytes]:
        count = width - 1 if padding < 0 else min(padding, width - 1)
        padded = [pads[0]] * count + words + [pads[1]] * count
        return [separator.join(padded[at : at + width]) for at in range(len(padded) - width + 1)]

    def of_row(words: list[bytes]) -> list[bytes]:
        found = [ngram for width in widths for ngram in of_width(words, width)]
        return (
            of_width(words, len(words) + 2 * max(padding, 0)) if keep_short and words and not found else found
        )

    rows = [of_row(row) if x.size else [] for row in rows_of(x.tolist(), splits)]
    return flattened(splits[1:], rows)


def rows_of(items: Sequence[Any], splits: Array) -> list[Any]:
    """The rows of a ragged array, given where each starts and the last ends."""
    bounds = splits.tolist()
    fits = bounds and bounds[0] == 0 and bounds[-1] == len(items) and bounds == sorted(bounds)
    require(fits, f"row splits must rise from 0 to the number of values, {len(items)}")
    return [items[start:stop] for start, stop in pairwise(bounds)]


# Each row's runs of each width, after `padding` pads at either end (negative: as many as a run can hold).
# With `keep_short`, a row that is too short for any gives itself. No words at all give no runs.
text_ngrams = define("text_ngrams", _ngrams_types, _ngrams, multiple=True)
