"""Reads a checkpoint bundle: an index, which is a LevelDB table, and the data shards that it points into."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from asyncflow.errors import FormatError, UnsupportedError, needs_extra
from asyncflow.importers.common.files import read_file, refuse_pointer
from asyncflow.importers.common.limits import bounded, count_file, spend_bytes, spend_steps
from asyncflow.importers.tensorflow.crc32c import masked_crc32c
from asyncflow.importers.tensorflow.messages import messages
from asyncflow.ir import STRING, Array
from asyncflow.ir.types import MAX_RANK
from asyncflow.protos import Message
from asyncflow.protos.tensorflow import cut_strings, dtype_of, read_varints

_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48
_PLAIN, _SNAPPY = 0, 1
_REMEDY = "copy the whole model again"

# A start and a length along each axis. A length of -1 takes the whole axis.
Extents = Sequence[tuple[int, int]]


class Checkpoint:
    def __init__(self, prefix: Path) -> None:
        self._index = prefix.with_name(f"{prefix.name}.index")
        try:
            records = dict(_table_records(read_file(self._index)))
            header = messages.BundleHeaderProto.FromString(records.pop(b""))
            self._entries = {
                key: messages.BundleEntryProto.FromString(value) for key, value in records.items()
            }
        except (ValueError, KeyError, DecodeError) as error:
            raise FormatError(f"{self._index}: it is damaged or cut short ({error}); {_REMEDY}") from None
        if header.endianness:
            raise UnsupportedError(f"{self._index}: it is big-endian; export it on a little-endian machine")
        ends: dict[int, int] = {}
        for entry in self._entries.values():
            if not entry.slices:
                ends[entry.shard_id] = max(ends.get(entry.shard_id, 0), entry.offset + entry.size)
        self._shards = {
            shard: prefix.with_name(f"{prefix.name}.data-{shard:05}-of-{header.num_shards:05}")
            for shard in ends
        }
        for shard, path in self._shards.items():
            if not path.is_file():
                raise FormatError(f"{path}: it is missing; {_REMEDY}")
            count_file(path)
            if (size := path.stat().st_size) < ends[shard]:
                with path.open("rb") as file:
                    refuse_pointer(path, file.read(64))
                raise FormatError(f"{path}: it is cut short, at {size} of {ends[shard]} bytes; {_REMEDY}")

    def read(self, name: bytes, part: bytes = b"") -> Array:
        """A tensor, or the part of it given as in "4 6 0,2:-": its shape, then an extent for each axis."""
        entry = self._entry(name)
        shape = [dim.size for dim in entry.shape.dim]
        spans = part.split()[-1].split(b":") if part else [b"-"] * len(shape)
        extents = [(0, -1) if span == b"-" else tuple(map(int, span.split(b","))) for span in spans]
        wanted = _bounds([(start, length) for start, length in extents], shape)
        if not entry.slices:
            whole = self._stored(name, entry)
            return whole[tuple(slice(*bound) for bound in wanted)] if part else whole
        return self._assembled(name, entry, shape, wanted)

    def _entry(self, key: bytes) -> Message:
        if key not in self._entries:
            raise FormatError(f"{self._index}: it lacks {key!r}, so it belongs to another model; {_REMEDY}")
        bounded(len(self._entries[key].shape.dim), "its rank", MAX_RANK)
        return self._entries[key]

    def _assembled(
        self, name: bytes, entry: Message, shape: list[int], wanted: list[tuple[int, int]]
    ) -> Array:
        """Copies in the overlap of each stored slice."""
        sizes, dtype = [stop - start for start, stop in wanted], dtype_of(entry.dtype)
        spend_bytes(math.prod(sizes) * dtype.itemsize, f"the saved tensor {name!r}")
        result = np.empty(sizes, dtype)
        copied = 0
        for piece in entry.slices:
            spend_steps()
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in piece.extent]
            held = _bounds(extents, shape)
            shared = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(wanted, held)]
            if all(start < stop for start, stop in shared):
                stored = self._stored(name, self._entry(_slice_key(name, extents)))
                result[_within(shared, wanted)] = stored[_within(shared, held)]
                copied += math.prod(stop - start for start, stop in shared)
        if copied < result.size:
            raise FormatError(f"{self._index}: some slices of {name!r} are missing; {_REMEDY}")
        result.flags.writeable = False
        return result

    def _stored(self, name: bytes, entry: Message) -> Array:
        path, dtype = self._shards[entry.shard_id], dtype_of(entry.dtype)
        shape = [dim.size for dim in entry.shape.dim]
        spend_bytes(entry.size, f"the saved tensor {name!r}")
        try:
            bounded(entry.size, "its size", 2**63)
            with path.open("rb") as file:
                file.seek(entry.offset)
                data = summed = file.read(entry.size)
            if dtype == STRING:
                # The lengths, a checksum of them, and the text. The lengths are summed as 32-bit numbers.
                lengths, at = read_varints(data, 0, math.prod(shape))
                summed = np.array(lengths, "<u4").tobytes() + data[at:]
                array = np.array(cut_strings(data, at + 4, lengths), object)
            else:
                array = np.frombuffer(data, dtype)
            if masked_crc32c(summed) != entry.crc32c:
                raise ValueError("its checksum is wrong")
            return array.reshape(shape)
        except (OSError, ValueError, OverflowError) as error:
            raise FormatError(f"{path}: the tensor {name!r} is damaged ({error}); {_REMEDY}") from None


def _bounds(extents: Extents, shape: Sequence[int]) -> list[tuple[int, int]]:
    spans = zip(extents, shape, strict=True)
    return [(0, size) if length < 0 else (start, start + length) for (start, length), size in spans]


def _within(inner: Extents, outer: Extents) -> tuple[slice, ...]:
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer))


def _slice_key(name: bytes, extents: Extents) -> bytes:
    """A slice's key, in an encoding that keeps keys in order: 0, the name, the rank, the extents."""
    escaped = b"".join({0: b"\x00\xff", 255: b"\xff\x00"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    numbers = b"".join(_ordered_number(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + rank + numbers


def _ordered_number(number: int) -> bytes:
    """Two's complement in n bytes of seven bits each, with the top n bits inverted."""
    size = max(number, ~number).bit_length() // 7 + 1
    marker = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ marker).to_bytes(size, "big")


def _table_records(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    if len(table) < _FOOTER_SIZE or not table.endswith(_TABLE_MAGIC):
        raise ValueError("it doesn't end as an index does")
    (_, _, offset, size), _ = read_varints(table, len(table) - _FOOTER_SIZE, 4)
    for _, handle in _block_records(table, offset, size):
        yield from _block_records(table, *read_varints(handle, 0, 2)[0])


def _unpacked(block: bytes, compression: int) -> bytes:
    if compression not in (_PLAIN, _SNAPPY):
        raise ValueError(f"a block has the unknown compression {compression}")
    if compression == _PLAIN:
        return block
    with needs_extra("tensorflow", "A compressed checkpoint"):
        import cramjam
    try:
        spend_bytes(cramjam.snappy.decompress_raw_len(block), "the checkpoint's index")
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(str(error)) from None


def _block_records(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """A block holds records, then restart points and their count. A codec and a checksum follow it."""
    block, checksum = table[offset : offset + size + 1], table[offset + size + 1 : offset + size + 5]
    # Blocks may overlap, and each key may repeat most of the one before it.
    spend_bytes(len(block), "the checkpoint's index")
    spend_steps()
    if len(checksum) < 4 or masked_crc32c(block) != int.from_bytes(checksum, "little"):
        raise ValueError("a checksum is wrong")
    block = _unpacked(block[:-1], block[-1])
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    at, key = 0, b""
    while at < end:
        (shared, own, length), at = read_varints(block, at, 3)
        key = key[:shared] + block[at : at + own]
        spend_bytes(len(key), "the checkpoint's index")
        spend_steps()
        yield key, block[at + own : at + own + length]
        at += own + length
