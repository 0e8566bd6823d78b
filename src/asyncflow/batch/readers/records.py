"""The records of a text file, as places in a block of UTF-8. Nothing here takes a Python step for each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from asyncflow.ir import Array

MAX_RECORD_BYTES = 64 << 20
# A record's flaws, as bits: spaces around a quoted cell, a quoted cell that doesn't end as it must, and one
# that holds a line end.
SPACED, UNCLOSED, SPANS_LINES = 1, 2, 4
# Nearly every line shows within this many bytes that it isn't blank.
_GLANCED_BYTES = 6


@dataclass(frozen=True)
class Records:
    """Each runs from its start to its stop, with its line end. Its line is the one that it starts on."""

    data: bytes
    starts: Array
    stops: Array
    lines: Array
    flaws: Array

    @staticmethod
    def of_lines(data: bytes, first_line: int) -> Records:
        """Lines may end in LF, CRLF or CR."""
        codes = np.frombuffer(data, np.uint8)
        ends = _places(codes == ord("\n"))
        if b"\r" in data:
            returns = _places(codes == ord("\r"))
            alone = returns[codes.take(returns + 1, mode="clip") != ord("\n")]
            ends = np.sort(np.concatenate([ends, alone])) if len(alone) else ends
        is_open = bool(data) and not data.endswith((b"\n", b"\r"))
        bounds = np.concatenate([[0], ends + 1, np.full(int(is_open), len(data))])
        count = len(bounds) - 1
        return Records(
            data, bounds[:-1], bounds[1:], first_line + np.arange(count), np.zeros(count, np.uint8)
        )

    @staticmethod
    def joined(parts: Sequence[Records]) -> Records:
        spans = [part._span() for part in parts]
        offsets = itertools.accumulate(map(len, spans), initial=0)
        shifts = [offset - part.starts[0] for part, offset in zip(parts, offsets)]
        return Records(
            b"".join(spans),
            np.concatenate([part.starts + shift for part, shift in zip(parts, shifts)]),
            np.concatenate([part.stops + shift for part, shift in zip(parts, shifts)]),
            np.concatenate([part.lines for part in parts]),
            np.concatenate([part.flaws for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: slice | Array) -> Records:
        return Records(self.data, self.starts[index], self.stops[index], self.lines[index], self.flaws[index])

    def without_blanks(self, filler: str, is_blank: Callable[[str], bool]) -> Records:
        """`is_blank` decides for those that begin with nothing but `filler`."""
        codes, is_filler = np.frombuffer(self.data, np.uint8), np.zeros(256, bool)
        is_filler[list(filler.encode())] = True
        doubtful = np.flatnonzero(is_filler[codes[self.starts]])
        for step in range(1, _GLANCED_BYTES if len(doubtful) else 0):
            places = np.minimum(self.starts[doubtful] + step, self.stops[doubtful] - 1)
            doubtful = doubtful[is_filler[codes[places]]]
        blank = [at for at, text in zip(doubtful.tolist(), self[doubtful].texts()) if is_blank(text)]
        return self[np.delete(np.arange(len(self)), blank)] if blank else self

    def each(self) -> list[bytes]:
        return [self.data[start:stop] for start, stop in zip(self.starts.tolist(), self.stops.tolist())]

    def texts(self) -> list[str]:
        """Bytes that aren't text become surrogates."""
        return [record.decode("utf-8", "surrogateescape") for record in self.each()]

    def text(self, at: int) -> str:
        return self.data[self.starts[at] : self.stops[at]].decode("utf-8", "surrogateescape")

    def whole(self) -> bytes:
        """All of them, with no blank line between."""
        if (self.starts[1:] != self.stops[:-1]).any():
            return b"".join(self.each())
        return self.data if len(self._span()) == len(self.data) else bytes(self._span())

    def not_text(self) -> list[int]:
        if is_utf8(self.data):
            return []
        return [at for at, record in enumerate(self.each()) if not is_utf8(record)]

    def _span(self) -> memoryview:
        return memoryview(self.data)[self.starts[0] : self.stops[-1]] if len(self) else memoryview(b"")


def _places(mask: Array) -> Array:
    """`flatnonzero`, for a mask that is nearly all false. It is quicker to look at eight at a time."""
    bits = np.packbits(mask)
    groups = np.flatnonzero(bits != 0)
    inside = np.flatnonzero(np.unpackbits(bits[groups]).view(bool))
    places: Array = 8 * groups[inside >> 3] + (inside & 7)
    return places


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
