"""The inner loops of every matrix product and convolution, compiled once for each dtype.

The right-hand matrix comes in panels: strips one tile wide, each stored row after row. Every element of the
result is summed in the same order, whatever tile it falls in.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm import bfloat16
from asyncflow.backends.cpu.llvm.emit import ENTRY, Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.processor import Processor
from asyncflow.ir import INT64, Array, DType
from asyncflow.ir.dtypes import INT16, INT32

# The most columns in one call, and the distance between rows of its result.
MAX_COLUMNS = 256
# A longer sum is added up in blocks, which bounds its rounding error.
DEPTH_BLOCK = 1024
UNROLL = 4
# Sums in flight that hide a multiply-add's latency: four cycles on each of two units.
MIN_SUMS = 8
# A lane of this type is two int16.
PAIRS = INT32
# And one of this is four bytes: unsigned ones on the left of a product, signed ones on the right.
QUADS: DType = np.dtype(np.uint32)


def panel_width(cpu: Processor, dtype: DType, columns: object = None) -> int:
    """A tile's width, or one vector if that is known to hold all the columns."""
    lanes = cpu.vector_bytes // dtype.itemsize
    return lanes if isinstance(columns, int) and columns <= lanes else cpu.tile_vectors * lanes


class Tiles(NamedTuple):
    """`entry(height, rows, offsets, segments, depth, panels, count, result, ahead, pace)`.

    Multiplies `height` rows by `count` panels. `rows` holds each row's address; a row is `segments` runs of
    `depth` elements, which start at `offsets`. Meanwhile it prefetches from `ahead`, `pace` bytes a step.
    An integer element is several narrow ones: see `PAIRS` and `QUADS`.
    """

    dtype: DType
    width: int
    # Whether each float32 of the factors is really two bfloat16.
    in_bfloat16: bool = False
    # Whether `depth` is 1, so that `offsets` has every element of a row. It then prefetches nothing.
    is_listed: bool = False

    def emit(self, module: Module) -> None:
        for f, height in each_height(module, 10):
            (_listed_tiles if self.is_listed else _tiles)(f, self, height)


def each_height(module: Module, parameters: int) -> Iterator[tuple[Function, int]]:
    """LLVM needs less time and memory for a function of each height than for one of them all."""
    entry = module.function(ENTRY, parameters)
    for height in entry.cases(entry.parameters[0], range(1, entry.cpu.tile_rows + 1)):
        yield module.function(f"height{height}", parameters), height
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
    dtype, width, in_bfloat16, _ = tiles
    add = bfloat16.multiply_add if in_bfloat16 else multiply_add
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
                    total.value = add(factor, column, total.value)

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


def _listed_tiles(f: Function, tiles: Tiles, height: int) -> None:
    """For short runs, where setting up the loops over blocks and segments would take as long as the sums."""
    _, rows, offsets, steps, _, panels, count, result, _, _ = f.parameters
    dtype, width, lanes = tiles.dtype, tiles.width, f.cpu.vector_bytes // tiles.dtype.itemsize
    left, sides = [rows.pointer()[row].pointer(dtype) for row in range(height)], range(0, width, lanes)
    with f.loop(0, count) as panel:
        sums = [[f.variable(f.literal(0, dtype, lanes)) for _ in sides] for _ in left]
        with f.loop(0, steps) as step:
            right, offset = panels.pointer(dtype) + (panel * steps + step) * width, offsets.pointer()[step]
            columns = [(right + at).load(lanes) for at in sides]
            for row, own in zip(left, sums):
                factor = row[offset].spread(lanes)
                for column, total in zip(columns, own):
                    total.value = multiply_add(factor, column, total.value)
        corner = result.pointer(dtype) + panel * width
        for number, own in enumerate(sums):
            for at, total in zip(sides, own):
                (corner + (number * MAX_COLUMNS + at)).store(total.value)


def has_vnni(cpu: Processor) -> bool:
    """Whether one instruction multiplies a vector of narrow integers and adds to the sums."""
    if cpu.vector_bytes == 64:
        return cpu.has("avx512vnni")
    return cpu.vector_bytes == 32 and cpu.has("avxvnni")


def is_plain_avx2(cpu: Processor) -> bool:
    """Whether a multiply-add of integers takes several instructions, and registers are few."""
    return cpu.vector_bytes == 32 and cpu.has("avx2") and not has_vnni(cpu)


def quad_weights(cpu: Processor) -> range:
    """The weights that `QUADS` multiply exactly."""
    if has_vnni(cpu):
        return range(-128, 128)
    # Two products are added as an int16 there, which a larger weight could saturate.
    return range(-64, 65) if is_plain_avx2(cpu) else range(0)


def _in_lanes(narrow: type, lane: DType, matrices: Array) -> Array:
    count = lane.itemsize // np.dtype(narrow).itemsize
    rows: list[Array] = [matrices[..., row::count, :].astype(narrow) for row in range(count)]
    return np.ascontiguousarray(np.stack(rows, axis=-1)).view(lane)[..., 0]


# How many rows of weights make one row of lanes, and the function that makes them.
IN_LANES: dict[DType, tuple[int, Callable[[Array], Array]]] = {
    PAIRS: (2, partial(_in_lanes, np.int16, PAIRS)),
    QUADS: (4, partial(_in_lanes, np.int8, QUADS)),
}


def multiply_add(a: Val, b: Val, total: Val) -> Val:
    f = a.function
    if a.dtype.kind == "f":
        return a.times_plus(b, total)
    if has_vnni(f.cpu):
        # In assembly, since LLVM may split its intrinsic into two instructions.
        name = "vpdpbusd" if a.dtype == QUADS else "vpdpwssd"
        encoding, register = ("{vex} ", "x") if a.lanes == 8 else ("", "v")
        code = f'"{encoding}{name} $3, $2, $0", "={register},0,{register},{register}"'
        return f.value(total.dtype, total.lanes, f"call {total.type} asm {code}({total}, {a}, {b})")
    if a.dtype == QUADS:
        steps = "vpmaddubsw $4, $3, $1; vpmaddwd $5, $1, $1"
        return _added(total, steps, "x,x,m", a, b, f.literal(1, INT16, 16))
    if is_plain_avx2(f.cpu):
        return _added(total, "vpmaddwd $4, $3, $1", "x,x", a, b)
    if a.lanes == 16 and f.cpu.has("avx512bw"):
        halves = a.viewed(INT16), b.viewed(INT16)
        return total + f.call("llvm.x86.avx512.pmaddw.d.512", *halves, returns=INT32, lanes=a.lanes)
    return total + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def _added(total: Val, steps: str, constraints: str, *operands: Val) -> Val:
    """Adds what `steps` leave in `$1`. In assembly, since LLVM reorders such sums until registers run out."""
    f, results = total.function, f"{{{total.type}, {total.type}}}"
    code = f'"{steps}; vpaddd $1, $0, $0", "=x,=x,0,{constraints}"'
    both = f.assign(f"call {results} asm sideeffect {code}({', '.join(map(str, (total, *operands)))})")
    return f.value(total.dtype, total.lanes, f"extractvalue {results} {both}, 0")
