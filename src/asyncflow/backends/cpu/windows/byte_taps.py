"""The inner loop of a depthwise convolution of bytes.

A multiply-add of narrow integers adds up neighbours within a lane, and a channel's neighbours are its pixels
in the rows below. So those rows are interleaved as they are loaded, and one step takes a whole column.
A row of the padding is read from inside the image, and its weights are masked to zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm.emit import Variable
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.processor import Processor
from asyncflow.backends.cpu.products.tiles import PAIRS, QUADS, has_vnni, multiply_add
from asyncflow.ir import Array
from asyncflow.ir.dtypes import INT32


def rows_per_lane(cpu: Processor, filters: Array) -> int:
    """For filters `[down, across, channels]`."""
    if not cpu.has("avx2") or filters.shape[-1] * INT32.itemsize < cpu.vector_bytes:
        return 1
    return 4 if has_vnni(cpu) and filters.dtype == np.int8 else 2


def interleaved_filters(filters: Array, per_lane: int) -> Array:
    """`[band, across, channels]` of int32, where a band is that many rows."""
    whole = np.pad(filters, [(0, -len(filters) % per_lane), (0, 0), (0, 0)])
    bands = np.moveaxis(whole.reshape(-1, per_lane, *filters.shape[1:]), 1, -1)
    return np.ascontiguousarray(bands, f"i{INT32.itemsize // per_lane}").view(INT32)[..., 0]


class Band(NamedTuple):
    """Rows of a window that share lanes."""

    rows: Sequence[Pointer]
    mask: Val  # The bits of a lane whose rows are inside the image.
    per_lane: int

    @classmethod
    def of(cls, rows: Sequence[tuple[Pointer, Val]], per_lane: int) -> "Band":
        """Each row comes with whether it is inside."""
        bits, none = 32 // per_lane, rows[0][1].function.literal(0, INT32)
        mask = none
        for at, (_, is_inside) in enumerate(rows):
            mask |= is_inside.choose(none.like(2**bits - 1 << bits * at), none)
        return cls([row for row, _ in rows], mask, per_lane)

    def pixels(self, offset: Val, lanes: int) -> Val:
        """That many channels of the column at an offset, as lanes of 32 bits."""
        narrow = np.dtype(f"u{INT32.itemsize // self.per_lane}")
        rows = [(row + offset).load(lanes).to(narrow) for row in self.rows]
        rows += rows[-1:] * (self.per_lane - len(rows))  # Their weights are zeros.
        if self.per_lane == 4:
            rows = [rows[at].shuffle(range(2 * lanes), rows[at + 1]) for at in (0, 2)]
        if self.per_lane > 1:
            order = [row * lanes + lane for lane in range(lanes) for row in range(self.per_lane)]
            rows = [rows[0].shuffle(order, rows[1])]
        return rows[0].viewed(INT32)

    def filled(self, byte: Val) -> Val:
        """A lane with that pixel in every row."""
        return byte.to(INT32) * sum(1 << 32 // self.per_lane * at for at in range(self.per_lane))

    def add(self, total: Variable, pixels: Val, weights: Val) -> None:
        if self.per_lane == 1:
            total.value += pixels * weights
        else:
            lane = QUADS if self.per_lane == 4 else PAIRS
            total.value = total.value.by_register(
                lambda sums, a, b: multiply_add(a, b, sums), pixels.to(lane), weights
            )
