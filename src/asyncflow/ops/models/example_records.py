"""Parses serialised `tf.train.Example` and `SequenceExample` records.

The wire format is read by hand, so that a saved program needs no protobuf library. In both messages, field 1
holds a map from names to features; a sequence's field 2 holds a map from names to lists of features. A
feature is a list of bytes (field 1), floats (2) or integers (3).
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice

import numpy as np

from asyncflow.ir import INT64, STRING, Array, DType, Op, TensorType, Value, tensor
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.strings.text import require_strings

# A dense feature's shape, whose first size may be -1; or None for a feature that is returned as lists.
FeatureShape = tuple[int, ...] | None
# A key, and the tag of its kind of list.
Feature = tuple[bytes, int]
# Serialised lists, with None for each that is missing.
Column = list[bytes | None]

# A tag is a field's number, and then three bits that say how it is encoded.
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND, _THIRD = (number << 3 | _DELIMITED for number in (1, 2, 3))
_DTYPES: dict[int, DType] = {_FIRST: STRING, _SECOND: np.dtype(np.float32), _THIRD: INT64}
_TAGS = {dtype: tag for tag, dtype in _DTYPES.items()}
_CONTINUING = bytes(range(0x80, 0x100))  # The bytes that don't end a varint.
_MOST_HEADS = 4096  # Records choose their own keys, so those that nobody asked for are kept only up to here.
_FEW_BYTES = 100  # Up to here, a loop decodes varints sooner than NumPy.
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
            elif tag & 7 == _VARINT:
                size = _varint(data, at)[1] - at
            else:
                size = {_FIXED32: 4, _FIXED64: 8}.get(tag & 7, end)
        if at + size > end or tag < 8:
            raise IndexError
        yield tag, data[at : at + size]
        at += size


def _pairs(entries: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A map's keys, with their values still serialised."""
    for _, entry in _fields(entries):
        parts = dict(_fields(entry))
        yield parts.get(_FIRST, b""), parts.get(_SECOND, b"")


def _entries(record: bytes, field: int) -> dict[bytes, bytes]:
    """A map of the record. Of equal keys, the last wins."""
    return dict(pair for tag, entries in _fields(record) if tag == field for pair in _pairs(entries))


def _listed(feature: bytes | None, key: bytes, wanted: int) -> bytes | None:
    """A feature's list, still serialised, or None if it has none."""
    if not feature:
        return None
    if feature[0] == wanted and feature[1] == len(feature) - 2 < 0x80:
        return feature[2:]
    *_, (kind, listed) = _fields(feature)
    if kind != wanted:
        given = dtype_name(_DTYPES[kind]) if kind in _DTYPES else "unknown"
        raise ValueError(
            f"the feature {key!r} is {given}, and the model expects {dtype_name(_DTYPES[wanted])}"
        )
    return listed


class _Heads(dict[bytes, int | None]):
    """Which feature an entry holds, by its bytes up to its list: -1 for none, or None if they are unusual.

    Nearly every entry is short, and is its key and then its value. Those bytes then depend only on the key
    and the entry's size, so one look-up checks all their tags and sizes.
    """

    def __init__(self, features: Iterable[Feature]) -> None:
        self.features = list(dict.fromkeys(features))
        self.places: dict[bytes, list[int]] = {}
        for place, (key, _) in enumerate(self.features):
            self.places.setdefault(key, []).append(place)

    def __missing__(self, head: bytes) -> int | None:
        if len(head) < 8 or head[1] > 0x7F or head[3] != len(head) - 8:
            return None
        rest = head[1] - head[3] - 4
        if not head[0] == head[2] == _FIRST or (head[-4], head[-3], head[-1]) != (_SECOND, rest, rest - 2):
            return None
        places = self.places.get(head[4:-4])
        if places is None:
            if len(self) < _MOST_HEADS:
                self[head] = -1
            return -1
        if len(places) > 1 or self.features[places[0]][1] != head[-2]:
            return None
        self[head] = places[0]
        return places[0]


_heads = lru_cache(maxsize=64)(_Heads)


def _columns(records: list[bytes], heads: _Heads) -> dict[Feature, Column]:
    """Each feature's list in each record. Of equal keys, the last wins."""
    # The last column takes the features that nobody asked for.
    columns: list[Column] = [[None] * len(records) for _ in range(len(heads.features) + 1)]
    for row, record in enumerate(records):
        unusual: dict[bytes, bytes] = {}
        at, end = 0, len(record)
        if end > 1 and record[0] == _FIRST:
            size, start = (record[1], 2) if record[1] < 0x80 else _varint(record, 1)
            at = start if start + size == end else 0
        if not at:
            unusual, at = _entries(record, _FIRST), end
        while at + 3 < end:
            start, stop = at + 8 + record[at + 3], at + 2 + record[at + 1]
            place = heads[record[at:start]]
            if place is None or stop > end:
                break
            columns[place][row] = record[start:stop]
            at = stop
        if at < end:
            unusual = dict(_pairs(record[at:]))
        if unusual:
            for column, (key, kind) in zip(columns, heads.features):
                if key in unusual:
                    column[row] = _listed(unusual[key], key, kind)
    return dict(zip(heads.features, columns))


def _strings(column: Column) -> tuple[list[bytes], list[int]]:
    strings: list[bytes] = []
    lengths = []
    for listed in column:
        before = len(strings)
        if listed:
            at, end = 0, len(listed)
            while at < end and listed[at] == _FIRST and (size := listed[at + 1]) < 0x80:
                at += size + 2
                strings.append(listed[at - size : at])
            if at > end:
                raise IndexError
            if at < end:
                strings += _pieces(listed[at:])
        lengths.append(len(strings) - before)
    return strings, lengths


def _pieces(listed: bytes) -> list[bytes]:
    return [piece for tag, piece in _fields(listed) if tag >> 3 == 1]


def _values(column: Column, kind: int) -> tuple[Array, list[int]]:
    """All the values of some lists, and how many each has."""
    if kind == _FIRST:
        strings, lengths = _strings(column)
        return np.fromiter(strings, object, len(strings)), lengths
    # Numbers may come packed or one by one: joined, the two are the same.
    rows = [
        listed[2:]
        if listed and listed[0] == _FIRST and listed[1] == len(listed) - 2 < 0x80
        else b"".join(_pieces(listed or b""))
        for listed in column
    ]
    packed = b"".join(rows)
    if kind == _SECOND:
        lengths = [len(row) >> 2 for row in rows]
        if 4 * sum(lengths) != len(packed):
            raise IndexError
        return np.frombuffer(packed, "<f4").astype(np.float32), lengths
    if packed.isascii():
        return np.frombuffer(packed, np.uint8).astype(np.int64), list(map(len, rows))
    if not b"".join([row[-1:] for row in rows]).isascii():
        raise IndexError
    return _integers(packed), [len(row.translate(None, _CONTINUING)) for row in rows]


def _integers(packed: bytes) -> Array:
    """Packed varints, the last of which is complete."""
    if len(packed) > _FEW_BYTES:
        data = np.frombuffer(packed, np.uint8)
        starts = (np.frombuffer(b"\0" + packed, np.uint8) < 0x80).nonzero()[0]
        sizes, starts = starts[1:] - starts[:-1], starts[:-1]
        if sizes[sizes.argmax()] > 10:
            raise IndexError
        shifts = 7 * (np.arange(len(data)) - starts.repeat(sizes))
        return np.bitwise_or.reduceat((data & 0x7F).astype(np.int64) << shifts, starts)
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
    return np.array(numbers, np.int64)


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


def _dense(column: Column, key: bytes, kind: int, shape: tuple[int, ...], default: Array) -> Array:
    values, lengths = _values(column, kind)
    size = math.prod(shape)
    if size > 0 and lengths.count(size) == len(lengths):
        return values.reshape(len(lengths), *shape)
    rest = iter(values.tolist())
    rows = [None if listed is None else list(islice(rest, length)) for listed, length in zip(column, lengths)]
    default = np.asarray(default, object) if isinstance(default, bytes) else default
    if shape and shape[0] < 0:
        step, lists = math.prod(shape[1:]), [row or () for row in rows]
        require(not any(len(row) % step for row in lists), f"the feature {key!r} doesn't fill rows of {step}")
        size = max(map(len, lists), default=0)
        rows = [[*row, *[default.item()] * (size - len(row))] for row in lists]
        shape = (size // step, *shape[1:])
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


def _lists(column: Column, kind: int) -> list[Array]:
    values, lengths = _values(column, kind)
    return [values, np.array(lengths, np.int64)]


def _parse(
    records: Array,
    *defaults: Array,
    keys: tuple[bytes, ...],
    dtypes: tuple[DType, ...],
    shapes: tuple[FeatureShape, ...],
) -> list[Array]:
    results, spare = [], iter(defaults)
    try:
        features = tuple(zip(keys, map(_TAGS.__getitem__, dtypes)))
        columns = _columns(records.tolist(), _heads(features))
        for (key, kind), shape in zip(features, shapes):
            column = columns[key, kind]
            results += (
                _lists(column, kind) if shape is None else [_dense(column, key, kind, shape, next(spare))]
            )
    except IndexError:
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
            kind = _TAGS[dtype]
            results += _lists([_listed(feature, key, kind) for row in steps for feature in row], kind)
            results.append(
                np.array([len(row) if key in found else -1 for row, found in zip(steps, lists)], np.int64)
            )
    except IndexError:
        raise ValueError(_NOT_AN_EXAMPLE) from None
    return results


# For each key: all its values, how many each step has, and each record's steps (-1 if it lacks the key).
parse_example_sequences = define("parse_example_sequences", _sequences_types, _sequences, multiple=True)
