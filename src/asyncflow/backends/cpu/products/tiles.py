"""The inner loops of every matrix product and convolution, compiled once for each dtype.

The right-hand matrix comes in panels: strips one tile wide, each stored row after row. Every element of the
result is summed in the same order, whatever tile it falls in.
"""

from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import ENTRY, Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.processor import Processor
from asyncflow.backends.cpu.products import lanes as integers
from asyncflow.ir import INT64, DType

# The most columns in one call, and the distance between rows of its result.
MAX_COLUMNS = 256
# A longer sum is added up in blocks, which bounds its rounding error.
DEPTH_BLOCK = 1024
UNROLL = 4
# Sums in flight that hide a multiply-add's latency: four cycles on each of two units.
MIN_SUMS = 8


def panel_width(cpu: Processor, dtype: DType, columns: object = None) -> int:
    """A tile's width, or one vector if that is known to hold all the columns."""
    lanes = cpu.vector_bytes // dtype.itemsize
    return lanes if isinstance(columns, int) and columns <= lanes else cpu.tile_vectors * lanes


class Tiles(NamedTuple):
    """`entry(height, rows, offsets, segments, depth, panels, count, result, ahead, pace)`.

    Multiplies `height` rows by `count` panels. `rows` holds each row's address; a row is `segments` runs of
    `depth` elements, which start at `offsets`. Meanwhile it prefetches from `ahead`, `pace` bytes a step.
    An integer element is several narrow ones: see `kernels.integers`.
    """

    dtype: DType
    width: int

    def emit(self, module: Module) -> None:
        # LLVM needs less time and memory for a function of each height than for one of them all.
        entry = module.function(ENTRY, 10)
        for height in entry.cases(entry.parameters[0], range(1, entry.cpu.tile_rows + 1)):
            _tiles(module.function(f"height{height}", 10), self, height)
            entry.give(entry.call(f"height{height}", *entry.parameters, returns=INT64))


def _tiles(f: Function, tiles: Tiles, height: int) -> None:
    count = f.parameters[6]
    # A low tile spans several panels.
    may_have_several = tiles.width == panel_width(f.cpu, tiles.dtype)
    abreast = -(-MIN_SUMS // (height * f.cpu.tile_vectors)) if height < 3 and may_have_several else 1
    grouped = count - count % abreast
    with f.loop(0, grouped, abreast) as panel:
        _tile(f, tiles, height, panel, abreast)
    if abreast > 1:
        with f.loop(grouped, count) as panel:
            _tile(f, tiles, height, panel, 1)


def _tile(f: Function, tiles: Tiles, height: int, panel: Val, abreast: int) -> None:
    _, rows, offsets, segments, depth, panels, _, result, ahead, pace = f.parameters
    dtype, width = tiles
    lanes = f.cpu.vector_bytes // dtype.itemsize
    steps = segments * depth
    vectors = [(side, at) for side in range(abreast) for at in range(0, width, lanes)]
    upcoming = f.variable(ahead + panel * steps * pace)
    unroll = UNROLL if abreast == 1 and height > 2 else 1

    with f.loop(0, depth, DEPTH_BLOCK) as first:
        length = (depth - first).at_most(DEPTH_BLOCK)
        sums = [[f.variable(f.literal(0, dtype, lanes)) for _ in vectors] for _ in range(height)]

        def step(left: list[Pointer], right: Pointer, k: Val, extra: int) -> None:
            columns = [
                (right + (steps * (side * width)) + (extra * width + at)).load(lanes) for side, at in vectors
            ]
            for row, own in zip(left, sums):
                factor = (row + k)[extra].spread(lanes)
                for column, total in zip(columns, own):
                    total.value = _multiply_add(factor, column, total.value)

        with f.loop(0, segments) as segment:
            left = [
                rows.pointer()[row].pointer(dtype) + (offsets.pointer()[segment] + first)
                for row in range(height)
            ]
            right = panels.pointer(dtype) + (panel * steps + segment * depth + first) * width
            whole = length & -unroll
            with f.loop(0, whole, unroll) as k:
                for extra in range(unroll):
                    if unroll > 1 and extra % 2 == 0:
                        upcoming.value.pointer().prefetch(level=2)
                        upcoming.value += pace * 2
                    step(left, right + k * width, k, extra)
            if unroll > 1:
                with f.loop(whole, length) as k:
                    step(left, right + k * width, k, 0)

        corner = result.pointer(dtype) + panel * width
        places = [
            (corner + (row * MAX_COLUMNS + side * width + at), total)
            for row, own in enumerate(sums)
            for (side, at), total in zip(vectors, own)
        ]
        with f.when(first > 0):
            for place, total in places:
                total.value += place.load(lanes)
        for place, total in places:
            place.store(total.value)


def _multiply_add(a: Val, b: Val, total: Val) -> Val:
    return a.times_plus(b, total) if a.dtype.kind == "f" else integers.multiply_add(a, b, total)
