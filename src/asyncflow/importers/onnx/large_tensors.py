"""Leaves a model's large initialisers in its file until a node needs them.

Parsing the whole file would hold each weight three times: as bytes, in the message, and as an array.
"""

import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from asyncflow.importers.common.limits import counted_already
from asyncflow.ir import Array
from asyncflow.ir.dtypes import sealed

MIN_BYTES = 2**16
# The numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALISER, _RAW_DATA = 7, 5, 9
# A message of more fields than this is left to the parser, which is far faster at each.
_MAX_FIELDS = 500_000
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

# By an initialiser's place in the graph's list: what reads its raw data.
Readers = dict[int, Callable[[], Array]]


class Lazy:
    """An initialiser that stays in memory only while something holds it, unless it has to be read twice."""

    def __init__(self, read: Callable[[], Array]) -> None:
        self._read = read
        self._held: Callable[[], Array | None] | None = None

    def array(self) -> Array:
        if self._held is None:
            self._held = weakref.ref(first := self._read())
            return first
        if (array := self._held()) is not None:
            return array
        with counted_already():
            again = self._read()
        self._held = lambda: again
        return again


class _Field(NamedTuple):
    # The field's number if it has a length, and otherwise 0.
    number: int
    start: int
    content: int
    end: int


def read_bytes(file: Any, start: int, length: int) -> Array:
    """Into memory that can be freed part by part."""
    file.seek(start)
    if file.readinto(data := np.empty(length, np.uint8)) != length:
        raise ValueError("the file got shorter while it was being read")
    return sealed(data)


def without_large_tensors(file: BinaryIO) -> tuple[bytes, Readers]:
    """The model without their raw data. Raises ValueError if it isn't plain protobuf."""
    readers: Readers = {}
    count = 0

    def read(start: int, end: int) -> bytes:
        file.seek(start)
        return file.read(end - start)

    def rewritten(start: int, end: int, number: int, change: Callable[[_Field], bytes]) -> bytes:
        parts = []
        for field in [each for each in _fields(file, start, end) if each.number == number]:
            content = change(field)
            parts += [
                read(start, field.start),
                _varint(number << 3 | _DELIMITED),
                _varint(len(content)),
                content,
            ]
            start = field.end
        return b"".join([*parts, read(start, end)])

    def tensor(whole: _Field) -> bytes:
        nonlocal count
        count += 1
        is_large = whole.end - whole.content >= MIN_BYTES
        match (
            [x for x in _fields(file, whole.content, whole.end) if x.number == _RAW_DATA] if is_large else []
        ):
            case [data]:
                readers[count - 1] = lambda: read_bytes(file, data.content, data.end - data.content)
                return read(whole.content, data.start) + read(data.end, whole.end)
        return read(whole.content, whole.end)

    def graph(whole: _Field) -> bytes:
        return rewritten(whole.content, whole.end, _INITIALISER, tensor)

    return rewritten(0, file.seek(0, os.SEEK_END), _GRAPH, graph), readers


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    for _ in range(_MAX_FIELDS):
        if start == end:
            return
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        length = _read_varint(file) if kind in (_VARINT, _DELIMITED) else _FIXED_BYTES.get(kind, end)
        content = file.tell()
        following = content + (0 if kind == _VARINT else length)
        if following > end:
            break
        yield _Field(number if kind == _DELIMITED else 0, start, content, following)
        start = following
    raise ValueError("a message doesn't end where it should")


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
