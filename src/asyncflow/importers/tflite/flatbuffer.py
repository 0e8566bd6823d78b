"""Reads FlatBuffers tables in place. Every offset is checked, as the file may be damaged.

Any number of offsets may lead to one table or vector, so each reading is paid for.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from asyncflow.importers.common.limits import spend_bytes, spend_steps
from asyncflow.ir import Array

_SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in {
        "bool": "?", "int8": "b", "uint8": "B", "uint16": "H", "int32": "i", "uint32": "I", "int64": "q",
        "uint64": "Q", "float32": "f",
    }.items()
}  # fmt: skip


class Damage(ValueError):
    """The bytes contradict the format."""


def _scalar(data: bytes, position: int, kind: str) -> Any:
    layout = _SCALARS[kind]
    if not 0 <= position <= len(data) - layout.size:
        raise Damage(f"it refers to byte {position}, but has only {len(data)}")
    return layout.unpack_from(data, position)[0]


def _follow(data: bytes, position: int) -> int:
    return position + int(_scalar(data, position, "uint32"))


def root(data: bytes) -> Table:
    return Table(data, _follow(data, 0))


class Table:
    """Fields are named by their slot. An absent vector or string is empty."""

    __slots__ = ("data", "position", "slot_count", "slots")

    def __init__(self, data: bytes, position: int) -> None:
        self.data = data
        self.position = position
        self.slots = position - _scalar(data, position, "int32") + 4
        self.slot_count = _scalar(data, self.slots - 4, "uint16") // 2 - 2

    def scalar(self, slot: int, kind: str, default: Any = 0) -> Any:
        position = self._field(slot)
        return default if position is None else _scalar(self.data, position, kind)

    def vector(self, slot: int, kind: str) -> Array:
        """A read-only view of the file."""
        dtype = np.dtype(kind).newbyteorder("<")
        start, count = self._span(slot, dtype.itemsize)
        spend_bytes(count * dtype.itemsize, "a vector")
        return np.frombuffer(self.data, dtype, count, start)

    def ints(self, slot: int) -> tuple[int, ...]:
        return self.numbers(slot, "int32")

    def numbers(self, slot: int, kind: str) -> tuple[Any, ...]:
        vector = self.vector(slot, kind)
        spend_steps(0, len(vector))
        return tuple(vector.tolist())

    def text(self, slot: int) -> str:
        return self.vector(slot, "uint8").tobytes().decode("utf-8", "replace")

    def table(self, slot: int) -> Table | None:
        position = self._field(slot)
        return None if position is None else Table(self.data, _follow(self.data, position))

    def tables(self, slot: int) -> list[Table]:
        start, count = self._span(slot, 4)
        spend_steps(count)
        return [Table(self.data, _follow(self.data, start + 4 * at)) for at in range(count)]

    def _field(self, slot: int) -> int | None:
        offset = _scalar(self.data, self.slots + 2 * slot, "uint16") if slot < self.slot_count else 0
        return self.position + offset if offset else None

    def _span(self, slot: int, item_size: int) -> tuple[int, int]:
        position = self._field(slot)
        if position is None:
            return 0, 0
        start = _follow(self.data, position) + 4
        count = _scalar(self.data, start - 4, "uint32")
        if start + count * item_size > len(self.data):
            raise Damage(
                f"a vector ends at byte {start + count * item_size}, but it has only {len(self.data)}"
            )
        return start, count
