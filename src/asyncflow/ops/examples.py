"""Parses serialised `tf.train.Example` and `SequenceExample` records.

The wire format is read by hand, so that a saved program needs no protobuf library. In both messages, field 1
holds a map from names to features; a sequence's field 2 holds a map from names to lists of features. A
feature is a list of bytes (field 1), floats (2) or integers (3).
"""

import math
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from asyncflow.ir import INT64, STRING, Array, DType, Op, TensorType, Value, tensor
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.text import require_strings

# A dense feature's shape, whose first size may be -1; or None for a feature that is returned as lists.
FeatureShape = tuple[int, ...] | None

# A tag is a field's number, and then three bits that say how it is encoded.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND, _THIRD = (number << 3 | _DELIMITED for number in (1, 2, 3))
_DTYPES: dict[int, DType] = {_FIRST: STRING, _SECOND: np.dtype(np.float32), _THIRD: INT64}
_TAGS = {dtype: tag for tag, dtype in _DTYPES.items()}
_MALFORMED = (IndexError, struct.error)
_NOT_AN_EXAMPLE = "a record is not a serialised tf.train.Example"


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise IndexError


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's tag and bytes. Raises IndexError if they are malformed."""
    at, end = 0, len(data)
    while at < end:
        tag, size = data[at], data[at + 1]
        if tag & 0x87 == _DELIMITED and size < 0x80:
            at += 2  # Nearly every field is this short.
        else:
            tag, at = _varint(data, at)
            if tag & 7 == _DELIMITED:
                size, at = _varint(data, at)
            else:
                size = (
                    _varint(data, at)[1] - at
                    if tag & 7 == _VARINT
                    else {_FIXED32: 4, _FIXED64: 8}.get(tag & 7, end)
                )
        if at + size > end or tag < 8:
            raise IndexError
        yield tag, data[at : at + size]
        at += size


def _entries(record: bytes, field: int) -> dict[bytes, bytes]:
    """A map of the record, with its values still serialised. Of equal keys, the last wins."""
    found = {}
    for tag, entries in _fields(record):
        if tag != field:
            continue
        at, end = 0, len(entries)
        # Nearly every entry is short, and is its key and then its value.
        while at + 4 < end and entries[at] == entries[at + 2] == _FIRST:
            size, value = entries[at + 1], at + 6 + entries[at + 3]
            stop = at + 2 + size
            if (
                size > 0x7F
                or not value <= stop <= end
                or entries[value - 2] != _SECOND
                or entries[value - 1] != stop - value
            ):
                break
            found[entries[at + 4 : value - 2]] = entries[value:stop]
            at = stop
        if at < end:
            for _, entry in _fields(entries[at:]):
                parts = dict(_fields(entry))
                found[parts.get(_FIRST, b"")] = parts.get(_SECOND, b"")
    return found


def _values(feature: bytes | None, key: bytes, wanted: int) -> Sequence[Any] | None:
    """A feature's list, or None if it has none."""
    if not feature:
        return None
    size = len(feature)
    if 4 <= size < 0x80 and feature[0] == wanted and feature[1] == size - 2:
        if feature[2] == _FIRST and feature[3] == size - 4:  # One string, or packed numbers.
            return (feature[4:],) if wanted == _FIRST else _numbers(feature[4:], wanted)
        kind, listed = wanted, feature[2:]
    else:
        *_, (kind, listed) = _fields(feature)
    if kind != wanted:
        given = dtype_name(_DTYPES[kind]) if kind in _DTYPES else "unknown"
        raise ValueError(
            f"the feature {key!r} is {given}, and the model expects {dtype_name(_DTYPES[wanted])}"
        )
    pieces = [piece for tag, piece in _fields(listed) if tag >> 3 == 1]
    if kind == _FIRST:
        return pieces
    # Numbers may come packed or one by one: joined, the two are the same.
    return _numbers(b"".join(pieces), kind)


def _numbers(packed: bytes, kind: int) -> Sequence[Any]:
    if kind == _SECOND:
        return struct.unpack(f"<{len(packed) // 4}f", packed)
    if packed.isascii():
        return packed
    numbers, number, shift = [], 0, 0
    for byte in packed:
        if byte < 0x80:
            number |= byte << shift
            numbers.append(number if shift < 63 else (number + 2**63) % 2**64 - 2**63)
            number = shift = 0
        elif shift < 63:
            number |= (byte - 0x80) << shift
            shift += 7
        else:
            raise IndexError
    if shift:
        raise IndexError
    return numbers


def _check_features(records: Value, keys: tuple[bytes, ...], dtypes: tuple[DType, ...]) -> None:
    require_strings(records)
    require(
        records.ndim == 1 and len(keys) == len(dtypes),
        "expected a vector of records, and a dtype for each key",
    )
    require(set(dtypes) <= set(_TAGS), "a feature is a string, a float32 or an int64")


def _parse_types(
    records: Value,
    *defaults: Value,
    keys: tuple[bytes, ...],
    dtypes: tuple[DType, ...],
    shapes: tuple[FeatureShape, ...],
) -> list[TensorType]:
    _check_features(records, keys, dtypes)
    dense = [dtype for dtype, shape in zip(dtypes, shapes, strict=True) if shape is not None]
    require(
        [default.dtype for default in defaults] == dense, "each dense feature needs a default of its dtype"
    )
    types = []
    for dtype, shape in zip(dtypes, shapes):
        if shape is None:
            types += [tensor([None], dtype), TensorType(records.shape, INT64)]
        else:
            require(min(shape[1:], default=0) >= 0, "only a feature's first size may be unknown")
            types.append(tensor([*records.shape, *(None if size < 0 else size for size in shape)], dtype))
    return types


def _dense(rows: list[Sequence[Any] | None], key: bytes, shape: tuple[int, ...], default: Array) -> Array:
    default = np.asarray(default, object) if isinstance(default, bytes) else default
    size = math.prod(shape)
    if shape and shape[0] < 0:
        step, lists = math.prod(shape[1:]), [row or () for row in rows]
        require(not any(len(row) % step for row in lists), f"the feature {key!r} doesn't fill rows of {step}")
        size = max(map(len, lists), default=0)
        rows, shape = (
            [[*row, *[default.item()] * (size - len(row))] for row in lists],
            (size // step, *shape[1:]),
        )
    filled = []
    for row in rows:
        if row is None:
            if not default.size:
                raise ValueError(f"the feature {key!r} is required, and a record lacks it")
            row = default.ravel().tolist()
        if len(row) != size:
            raise ValueError(f"the feature {key!r} has {len(row)} values, and the model expects {size}")
        filled.append(row)
    return np.fromiter(chain.from_iterable(filled), default.dtype).reshape(len(rows), *shape)


def _lists(rows: Sequence[Sequence[Any] | None], dtype: DType) -> list[Array]:
    lists = [row or () for row in rows]
    return [np.fromiter(chain.from_iterable(lists), dtype), np.fromiter(map(len, lists), np.int64)]


def _parse(
    records: Array,
    *defaults: Array,
    keys: tuple[bytes, ...],
    dtypes: tuple[DType, ...],
    shapes: tuple[FeatureShape, ...],
) -> list[Array]:
    results, spare = [], iter(defaults)
    try:
        features = [_entries(record, _FIRST) for record in records.tolist()]
        for key, dtype, shape in zip(keys, dtypes, shapes):
            tag = _TAGS[dtype]
            rows = [_values(found.get(key), key, tag) for found in features]
            results += _lists(rows, dtype) if shape is None else [_dense(rows, key, shape, next(spare))]
    except _MALFORMED:
        raise ValueError(_NOT_AN_EXAMPLE) from None
    return results


def _parse_rows(op: Op, index: int, axis: int) -> int | None:
    is_fixed = all(shape is not None and -1 not in shape for shape in op.attributes["shapes"])
    return 0 if index == 0 and is_fixed else None


# For each key: a dense array, or all its values and how many each record has. A record that lacks a dense
# feature gets its default, unless that is empty. With a first size of -1, the default is a scalar that pads.
parse_examples = define("parse_examples", _parse_types, _parse, multiple=True, rows=_parse_rows)


def _sequences_types(
    records: Value, *, keys: tuple[bytes, ...], dtypes: tuple[DType, ...]
) -> list[TensorType]:
    _check_features(records, keys, dtypes)
    steps = TensorType(records.shape, INT64)
    return [type for dtype in dtypes for type in (tensor([None], dtype), tensor([None], INT64), steps)]


def _sequences(records: Array, *, keys: tuple[bytes, ...], dtypes: tuple[DType, ...]) -> list[Array]:
    results = []
    try:
        lists = [_entries(record, _SECOND) for record in records.tolist()]
        for key, dtype in zip(keys, dtypes):
            steps = [[feature for _, feature in _fields(found.get(key, b""))] for found in lists]
            results += _lists(
                [_values(feature, key, _TAGS[dtype]) for row in steps for feature in row], dtype
            )
            results.append(
                np.array([len(row) if key in found else -1 for row, found in zip(steps, lists)], np.int64)
            )
    except _MALFORMED:
        raise ValueError(_NOT_AN_EXAMPLE) from None
    return results


# For each key: all its values, how many each step has, and each record's steps (-1 if it lacks the key).
parse_example_sequences = define("parse_example_sequences", _sequences_types, _sequences, multiple=True)
