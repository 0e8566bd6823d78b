"""The outside of an `.afb` file: a header, named msgpack sections, and aligned tensor data."""

import struct
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import msgpack
import numpy as np

from asyncflow.errors import FormatError
from asyncflow.ir import Array
from asyncflow.ir.dtypes import sealed
from asyncflow.ir.stored import MAJOR, MINOR, require_readable

# As in PNG, these bytes also show up a transfer that changed line endings or dropped the top bit.
MAGIC = b"\x89AFB\r\n\x1a\n"
ALIGNMENT = 64
# Of everything but the tensor data.
MAX_PROGRAM_BYTES = 1 << 28

# Magic, major, minor, the lengths of the sections and of the data, and their checksums.
_FIELDS = struct.Struct("<8sHHQQII")
_CHECKSUM = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size
# Small enough to be still in the cache when its checksum is taken.
_READ_BYTES = 1 << 20


def padding(length: int) -> bytes:
    return bytes(-length % ALIGNMENT)


def pack(value: Any, **options: Any) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors="surrogatepass", **options)
    return packed


def unpack(packed: bytes, **options: Any) -> Any:
    """One msgpack value, with arrays as tuples. Raises ValueError."""
    try:
        # An array is allocated at its claimed length, so first see that all the items are there.
        scanner = msgpack.Unpacker(max_buffer_size=MAX_PROGRAM_BYTES)
        scanner.feed(packed)
        scanner.skip()
    except msgpack.UnpackException:
        raise ValueError("it is not well-formed msgpack") from None
    return msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass", **options)


def pieces(
    sections: Sequence[tuple[str, bool, bytes]], data: Sequence[bytes | memoryview]
) -> Iterator[bytes | memoryview]:
    """A whole file, piece by piece. Each section is its name, whether it is required, and its content."""
    packed = pack(sections)
    _require_within_limit(len(packed))
    padded = packed + padding(HEADER_BYTES + len(packed))
    checksum = 0
    for piece in data:
        checksum = zlib.crc32(piece, checksum)
    fields = _FIELDS.pack(MAGIC, MAJOR, MINOR, len(packed), sum(map(len, data)), zlib.crc32(padded), checksum)
    yield fields + _CHECKSUM.pack(zlib.crc32(fields))
    yield padded
    yield from data


def open_container(
    file: BinaryIO, length: int, known: Collection[str]
) -> "tuple[Mapping[str, bytes], TensorData]":
    """The known sections and the data of a file of `length` bytes. Each is checked as it is read."""
    packed_length, data_length, packed_checksum, data_checksum = _header(file.read(HEADER_BYTES))
    _require_within_limit(packed_length)
    padded_length = packed_length + len(padding(HEADER_BYTES + packed_length))
    expected = HEADER_BYTES + padded_length + data_length
    if length != expected:
        fault = "is cut short" if length < expected else "has bytes after its end"
        raise FormatError(f"it {fault}: {length:,} bytes where {expected:,} belong. Copy it again")
    padded = file.read(padded_length)
    _require_checksum("program", zlib.crc32(padded), packed_checksum)
    return _sections(padded[:packed_length], known), TensorData(file, data_length, data_checksum)


def _require_within_limit(packed_length: int) -> None:
    if packed_length > MAX_PROGRAM_BYTES:
        raise FormatError(f"without its tensors, it is over the limit of {MAX_PROGRAM_BYTES >> 20} MiB")


def _header(header: bytes) -> list[int]:
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise FormatError("it is not asyncflow bytecode: the first bytes are wrong")
    if len(header) < HEADER_BYTES:
        raise FormatError(f"it is cut short, at {len(header)} bytes. Copy it again")
    _, major, minor, *lengths_and_checksums = _FIELDS.unpack_from(header)
    require_readable(major, minor)
    _require_checksum("header", zlib.crc32(header[: _FIELDS.size]), *_CHECKSUM.unpack(header[_FIELDS.size :]))
    return lengths_and_checksums


def _require_checksum(part: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise FormatError(f"it is damaged: the checksum of its {part} is wrong. Copy it again")


class TensorData:
    """The rest of a file, read once. Each part has memory of its own, so that it can be freed alone."""

    def __init__(self, file: Any, length: int, checksum: int) -> None:
        self._file, self.length, self._expected = file, length, checksum

    def parts(self, spans: Sequence[tuple[int, int]]) -> list[Array]:
        """Read-only bytes for each start and end. They are in order, inside the data, and don't overlap."""
        found, position, self._checksum = [], 0, 0
        try:
            for start, end in [*spans, (self.length, self.length)]:
                self._read(start - position)
                found.append(self._read(end - start))
                position = end
        except MemoryError:
            raise FormatError(f"its {self.length:,} bytes of tensors don't fit in memory") from None
        _require_checksum("tensor data", self._checksum, self._expected)
        return found[:-1]

    def _read(self, length: int) -> Array:
        memory = np.empty(length + ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT
        data = memory[start : start + length]
        for offset in range(0, length, _READ_BYTES):
            block = data[offset : offset + _READ_BYTES].data
            if self._file.readinto(block) != len(block):
                raise FormatError("it got shorter while it was being read. Try again")
            self._checksum = zlib.crc32(block, self._checksum)
        return sealed(data)


def _sections(packed: bytes, known: Collection[str]) -> dict[str, bytes]:
    sections: dict[str, bytes] = {}
    try:
        for name, required, content in unpack(packed):
            if (type(name), type(required), type(content)) != (str, bool, bytes) or name in sections:
                raise ValueError("an entry is malformed or repeated")
            if name in known:
                sections[name] = content
            elif required:
                raise FormatError(f"it needs the section {name!r:.60}, which is new. Upgrade asyncflow")
    except (TypeError, ValueError) as error:
        raise FormatError(f"its list of sections is invalid: {error}") from None
    return sections
