"""The inner loops of products with narrow weights, which are widened only in registers.

A tile adds up one block of the depth at a time, in units of that block's scales, and then scales the sums and
adds them to its result. Rows are either floats, or records from `RecordKernel`, whose bytes are multiplied as
integers. Every element of the result is summed in the same order, whatever tile it falls in.
"""

from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.processor import LINE_BYTES
from asyncflow.backends.cpu.products.tiles import MAX_COLUMNS, QUADS, each_height, has_vnni, multiply_add
from asyncflow.backends.cpu.rows.maths import from_half
from asyncflow.ir import DType
from asyncflow.ir.dtypes import BFLOAT16, DTYPES, FLOAT32, INT16, INT32, UINT8
from asyncflow.ops.arrays.narrow import STRIP

# After a record's bytes come two words: their scale, and what takes the weights' zero out of the sums.
RECORD_EXTRAS = 2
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
    levels: tuple[float, ...]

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
        f, count = self.f, self.f.parameters[6]
        self.upcoming = f.variable(f.parameters[8])
        self.levels = f.array(16, FLOAT32)
        for code, level in enumerate(self.form.levels):
            self.levels[code] = level
        # One row of floats needs more sums in flight, to hide their latency.
        abreast = 2 if self.height == 1 and not self.form.takes_records else 1
        with f.loop(0, grouped := count - count % abreast, abreast) as strip:
            self._strips(strip, abreast)
        if abreast > 1:
            with f.loop(grouped, count) as strip:
                self._strips(strip, 1)

    def _strips(self, first: Val, abreast: int) -> None:
        f, form = self.f, self.form
        _, rows, offsets, segments, depth, strips, _, result, *_ = f.parameters
        stride = form.block // 4 + RECORD_EXTRAS if form.takes_records else form.block
        lines, blocks = form.block // self.codes_per_word, segments * depth // stride
        with f.loop(0, STRIP, self.lanes * self.vectors) as side:
            # Each vector's strip, and its first column there.
            vectors = [
                (first + at, side + n * self.lanes) for at in range(abreast) for n in range(self.vectors)
            ]
            totals = [
                [
                    result.pointer(FLOAT32) + (strip * STRIP + column + row * MAX_COLUMNS)
                    for strip, column in vectors
                ]
                for row in range(self.height)
            ]
            for total in (total for own in totals for total in own):
                total.store(f.literal(0, FLOAT32, self.lanes))
            done = f.variable(0)
            with f.loop(0, segments) as segment:
                offset = offsets.pointer()[segment]
                starts = [rows.pointer()[row].pointer(FLOAT32) + offset for row in range(self.height)]
                with f.loop(0, depth, stride) as at:
                    words, places = [], []
                    for strip, column in vectors:
                        block = strip * blocks + done.value
                        words.append(strips.pointer(QUADS) + (block * (lines * STRIP) + column))
                        places.append((block if form.per_block else strip) * STRIP + column)
                    self._block([start + at for start in starts], words, places, totals)
                    done.value += 1
            if form.scales is not None and not form.per_block:
                for vector, (strip, column) in enumerate(vectors):
                    scale = self._table(f.parameters[10], form.scales, strip * STRIP + column)
                    for own in totals:
                        own[vector].store(own[vector].load(self.lanes) * scale)

    def _block(
        self, rows: list[Pointer], words: list[Pointer], places: list[Val], totals: list[list[Pointer]]
    ) -> None:
        """`words` and `places` are where each vector's codes start, and its entries in the tables."""
        f, form, extras, tables = self.f, self.form, self.form.block // 4, self.f.parameters[10:]
        zeros = [None if form.zeros is None else self._table(tables[1], form.zeros, at) for at in places]
        # Unsigned codes with no zeros of their own are centred by starting from the record's last word.
        is_centred = form.takes_records and form.zeros is None and not self.is_signed
        nothing = f.literal(0, INT32 if form.takes_records else FLOAT32)
        firsts = [row.viewed(INT32)[extras + 1] if is_centred else nothing for row in rows]
        sums = [[f.variable(first.spread(self.lanes)) for _ in words] for first in firsts]

        # How much of the depth one multiplication covers, and one pass of the loop.
        per_step, unrolled = (4, 16) if form.takes_records else (1, 8)
        with f.loop(0, form.block, unrolled) as k:
            for line in range(unrolled // self.codes_per_word):
                own = [start + (k * (STRIP // self.codes_per_word) + line * STRIP) for start in words]
                self._prefetch(own)
                loaded = [place.load(self.lanes) for place in own]
                for part in range(self.codes_per_word // per_step):
                    columns = [
                        self._bytes(each, part) if form.takes_records else self._floats(each, part, zero)
                        for each, zero in zip(loaded, zeros)
                    ]
                    for row, running in zip(rows, sums):
                        factor = row[k // per_step + (line * self.codes_per_word // per_step + part)]
                        for column, total in zip(columns, running):
                            total.value = self._multiply_add(column, factor.spread(self.lanes), total.value)

        scales = [
            self._table(tables[0], form.scales, at) if form.scales is not None and form.per_block else None
            for at in places
        ]
        for row, running, kept in zip(rows, sums, totals):
            for total, place, units, zero in zip(running, kept, scales, zeros):
                value, before = total.value.to(FLOAT32), place.load(self.lanes)
                if form.takes_records:
                    if zero is not None:
                        value = (zero - 128 if self.is_signed else zero).times_plus(row[extras + 1], value)
                    units = row[extras] if units is None else units * row[extras]
                place.store(before + value if units is None else value.times_plus(units, before))

    def _prefetch(self, lines: list[Pointer]) -> None:
        if self.height <= MAX_STREAMING_HEIGHT:
            for line in lines[:: max(LINE_BYTES // (4 * self.lanes), 1)]:
                (line + STREAMING_DISTANCE // 4).prefetch(level=1)
        elif self.lanes * self.vectors == STRIP:
            self.upcoming.value.pointer().prefetch(level=2)
            self.upcoming.value += self.f.parameters[9]

    def _table(self, address: Val, dtype: DType, place: Val) -> Val:
        """A vector of scales or zeros, as floats."""
        start = address.pointer(INT16 if dtype.itemsize == 2 else dtype) + place
        if self.height <= MAX_STREAMING_HEIGHT and self.form.per_block:
            (start + STREAMING_DISTANCE // 4 // dtype.itemsize).prefetch(level=1)
        line = start.load(self.lanes)
        if dtype == BFLOAT16:
            return (line.to(INT32) << 16).viewed(FLOAT32)
        return from_half(line) if dtype.itemsize == 2 else line.to(FLOAT32)

    def _floats(self, words: Val, part: int, zero: Val | None) -> Val:
        """One code of each word, less its zero."""
        bits = self.form.bits
        if bits == 16:
            return (words & 0xFFFF0000 if part else words << 16).viewed(FLOAT32)
        if self.form.levels:
            return self._level(words >> part * bits)
        # Under the right exponent, a code's bits are a float that is a power of two more than the code. With
        # registers to spare for two such exponents, every other code needs no shift.
        low = part % 2 * bits if self.lanes == 16 else 0
        exponent, more = (127 + 23 - low) << 23, 1 << 23 - low
        codes = (words >> part * bits - low & ((1 << bits) - 1) << low | exponent).viewed(FLOAT32)
        if zero is None:
            return codes - (more + (1 << bits - 1))
        return codes - (zero + more) if self.form.zeros == UINT8 else codes - more - zero

    def _level(self, codes: Val) -> Val:
        """What the low four bits of each lane stand for."""
        f, lanes = self.f, self.lanes
        if lanes == 16 and f.cpu.has("avx512f"):
            return f.call(
                "llvm.x86.avx512.permvar.sf.512", self.levels.load(16), codes, returns=FLOAT32, lanes=16
            )
        if lanes == 8 and f.cpu.has("avx2"):
            halves = ((self.levels + at).load(8) for at in (8, 0))
            high, low = (f.call("llvm.x86.avx2.permps", x, codes, returns=FLOAT32, lanes=8) for x in halves)
            return (codes & 8).differs(0).choose(high, low)
        return self.levels.gather((codes & 15).viewed(INT32))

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
