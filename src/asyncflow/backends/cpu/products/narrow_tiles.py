"""The inner loops of products with narrow weights, which are widened only in registers.

A tile adds up one block of the depth at a time, in units of that block's scales, and then scales the sums and
adds them to its result. Rows are either floats, or records from `RecordKernel`, whose bytes are multiplied as
integers. Every element of the result is summed in the same order, whatever tile it falls in.
"""

from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.products.tiles import MAX_COLUMNS, QUADS, each_height, has_vnni, multiply_add
from asyncflow.backends.cpu.rows.maths import from_half
from asyncflow.ir import DType
from asyncflow.ir.dtypes import BFLOAT16, DTYPES, FLOAT32, INT16, INT32
from asyncflow.ops.arrays.narrow import STRIP

# After a record's bytes come two words: their scale, and what takes the weights' zero out of the sums.
RECORD_EXTRAS = 2
# One pass of the innermost loop covers this much of the depth.
UNROLLED_DEPTH = 16
LINE_BYTES = 64
# A tile this low waits for memory, and so fetches its own weights, this many bytes before it needs them.
MAX_STREAMING_HEIGHT = 2
STREAMING_DISTANCE = 4096

INT8 = DTYPES["int8"]


class NarrowTiles(NamedTuple):
    """As `Tiles`, with the address of each table as a further argument. A panel is a strip."""

    bits: int
    block: int
    takes_records: bool
    scales: DType | None
    zeros: DType | None
    # Whether the tables have a line for each block, and not one for the whole strip.
    per_block: bool

    def emit(self, module: Module) -> None:
        tables = sum(table is not None for table in (self.scales, self.zeros))
        for f, height in each_height(module, 10 + tables):
            _Tile(self, f, height).emit()


class _Tile:
    def __init__(self, form: NarrowTiles, f: Function, height: int) -> None:
        self.form, self.f, self.height, cpu = form, f, height, f.cpu
        self.codes_per_word = 32 // form.bits
        self.has_vnni = has_vnni(cpu)
        # Without VNNI, only vectors of 32 bytes have all the instructions for bytes.
        self.has_avx2 = cpu.vector_bytes >= 32 and cpu.has("avx2") and not self.has_vnni
        self.lanes = 8 if form.takes_records and self.has_avx2 else cpu.vector_bytes // 4
        self.vectors = 1 if form.takes_records and self.has_avx2 and height > 3 else 2
        # VNNI alone multiplies unsigned bytes without saturating.
        self.is_signed = form.takes_records and form.bits == 8 and not self.has_vnni

    def emit(self) -> None:
        f, form = self.f, self.form
        _, rows, offsets, segments, depth, strips, count, result, ahead, self.pace, *tables = f.parameters
        stride = form.block // 4 + RECORD_EXTRAS if form.takes_records else form.block
        lines, blocks = form.block // self.codes_per_word, segments * depth // stride
        self.upcoming = f.variable(ahead)
        with f.loop(0, count) as strip, f.loop(0, STRIP, self.lanes * self.vectors) as side:
            corner = result.pointer(FLOAT32) + (strip * STRIP + side)
            totals = [
                [corner + (row * MAX_COLUMNS + at * self.lanes) for at in range(self.vectors)]
                for row in range(self.height)
            ]
            for total in (total for own in totals for total in own):
                total.store(f.literal(0, FLOAT32, self.lanes))
            block = f.variable(strip * blocks)
            with f.loop(0, segments) as segment:
                starts = [
                    rows.pointer()[row].pointer(FLOAT32) + offsets.pointer()[segment]
                    for row in range(self.height)
                ]
                with f.loop(0, depth, stride) as at:
                    words = strips.pointer(QUADS) + (block.value * (lines * STRIP) + side)
                    place = (block.value if form.per_block else strip) * STRIP + side
                    self._block([start + at for start in starts], words, tables, place, totals)
                    block.value += 1

    def _block(
        self, rows: list[Pointer], words: Pointer, tables: list[Val], place: Val, totals: list[list[Pointer]]
    ) -> None:
        f, form, extras = self.f, self.form, self.form.block // 4
        zeros = None if form.zeros is None else self._table(tables[1], form.zeros, place)
        if not form.takes_records:
            firsts = [f.literal(0, FLOAT32) for _ in rows]
        elif zeros is None and not self.is_signed:
            firsts = [row.viewed(INT32)[extras + 1] for row in rows]
        else:
            firsts = [f.literal(0, INT32) for _ in rows]
        sums = [[f.variable(first.spread(self.lanes)) for _ in range(self.vectors)] for first in firsts]

        with f.loop(0, form.block, UNROLLED_DEPTH) as k:
            for line in range(UNROLLED_DEPTH // self.codes_per_word):
                own = words + (k * (STRIP // self.codes_per_word) + line * STRIP)
                self._prefetch(own)
                loaded = [(own + at * self.lanes).load(self.lanes) for at in range(self.vectors)]
                for part in range(self.codes_per_word // (4 if form.takes_records else 1)):
                    if form.takes_records:
                        columns = [self._bytes(each, part) for each in loaded]
                        at = (k >> 2) + (line * self.codes_per_word // 4 + part)
                    else:
                        columns = [self._floats(x, part, zeros and zeros[n]) for n, x in enumerate(loaded)]
                        at = k + (line * self.codes_per_word + part)
                    for row, running in zip(rows, sums):
                        factor = row[at].spread(self.lanes)
                        for column, total in zip(columns, running):
                            total.value = self._multiply_add(column, factor, total.value)

        scales = None if form.scales is None else self._table(tables[0], form.scales, place)
        if zeros is not None and self.is_signed:
            zeros = [zero - 128 for zero in zeros]
        for row, running, places in zip(rows, sums, totals):
            for at, (total, kept) in enumerate(zip(running, places)):
                value, units = total.value.to(FLOAT32), scales[at] if scales else None
                if form.takes_records:
                    value = value if zeros is None else zeros[at].times_plus(row[extras + 1], value)
                    units = row[extras] if units is None else units * row[extras]
                before = kept.load(self.lanes)
                kept.store(before + value if units is None else value.times_plus(units, before))

    def _prefetch(self, line: Pointer) -> None:
        if self.height <= MAX_STREAMING_HEIGHT:
            for at in range(0, self.lanes * self.vectors * 4, LINE_BYTES):
                (line + (STREAMING_DISTANCE + at) // 4).prefetch(level=1)
        elif self.lanes * self.vectors == STRIP:
            self.upcoming.value.pointer().prefetch(level=2)
            self.upcoming.value += self.pace

    def _table(self, address: Val, dtype: DType, place: Val) -> list[Val]:
        """One line of scales or zeros, as floats."""
        start = address.pointer(INT16 if dtype.itemsize == 2 else dtype) + place
        if self.height <= MAX_STREAMING_HEIGHT and self.form.per_block:
            for at in range(0, self.lanes * self.vectors * dtype.itemsize, LINE_BYTES):
                (start + (STREAMING_DISTANCE // 4 + at) // dtype.itemsize).prefetch(level=1)
        lines = [(start + at * self.lanes).load(self.lanes) for at in range(self.vectors)]
        if dtype == BFLOAT16:
            return [(line.to(INT32) << 16).viewed(FLOAT32) for line in lines]
        return [from_half(line) if dtype.itemsize == 2 else line.to(FLOAT32) for line in lines]

    def _floats(self, words: Val, part: int, zero: Val | None) -> Val:
        """One code of each word, less its zero."""
        bits = self.form.bits
        if bits == 16:
            return (words & 0xFFFF0000 if part else words << 16).viewed(FLOAT32)
        middle, shifted = 2 ** (bits - 1), words >> part * bits
        if bits == 4 and self.lanes == 16 and self.f.cpu.has("avx512f"):
            # This looks at the low four bits of each lane.
            levels = self.f.lane_numbers(16, INT32).to(FLOAT32) - (middle if zero is None else 0)
            codes = self.f.call("llvm.x86.avx512.permvar.sf.512", levels, shifted, returns=FLOAT32, lanes=16)
            return codes if zero is None else codes - zero
        # With these high bits, a code is the float that is 2²³ more.
        codes = (shifted & (2**bits - 1) | 0x4B000000).viewed(FLOAT32)
        return codes - (2**23 + middle) if zero is None else codes - 2**23 - zero

    def _bytes(self, words: Val, part: int) -> Val:
        """Four codes of each word, a byte each. Nibbles come as the even ones, then the odd ones."""
        if self.form.bits == 4:
            return words >> 4 * part & 0x0F0F0F0F
        return words ^ 0x80808080 if self.is_signed else words

    def _multiply_add(self, weights: Val, factor: Val, total: Val) -> Val:
        f = self.f
        if not self.form.takes_records:
            return factor.times_plus(weights, total)
        factor = factor.viewed(QUADS)
        if self.has_avx2 and self.is_signed:
            # With the weights' signs moved to the other side, two products fit an int16.
            signs = weights.viewed(INT8)
            factor = f.call("llvm.x86.avx2.psign.b", factor.viewed(INT8), signs, returns=INT8, lanes=32)
            weights = (signs < 0).choose(-signs, signs).viewed(QUADS)
        if self.has_vnni or self.has_avx2:
            return multiply_add(weights, factor, total)
        if not f.cpu.is_x86 and f.cpu.has("dotprod"):
            factors = weights.viewed(INT8), factor.viewed(INT8)
            return f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, *factors, returns=INT32, lanes=4)
        a, b = weights.viewed(INT16), factor.viewed(INT16)
        pairs = ((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)).viewed(INT32)
        return total + (pairs << 16 >> 16) + (pairs >> 16)
