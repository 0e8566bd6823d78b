"""3×3 convolution by Winograd's F(2×2, 3×3): 16 multiplications for a patch of four pixels, and not 36.

Patches of the image and the filters are transformed, multiplied as 16 separate matrices, and transformed
back. The transforms only add and halve, so the result is as accurate as a direct sum's.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.machine.memory import Arrangement
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.tiles import MAX_COLUMNS, Tiles, panel_width
from asyncflow.backends.cpu.rows.body import Arguments, Body, kernel_entry
from asyncflow.backends.cpu.windows.depthwise import Image, image_of
from asyncflow.ir import INT64, Array, Op
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.nodes import Producer
from asyncflow.loops.terms import Argument, Term
from asyncflow.loops.views import View, new_view
from asyncflow.ops.rules import ints
from asyncflow.passes.rewrite.quantisation import are_whole

POINTS = 16
# Outputs are made this many at a time, so that all 16 products stay in the cache.
CHUNK = 64
# Keeps the 16 matrices from sharing cache sets.
SKEW = 16
_FILTER_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
# With fewer channels the transforms cost more than they save. With fewer patches, reading the filters does.
MIN_CHANNELS = 16
MIN_PATCHES = 16
# The patches of a task. Filters that overflow the second-level cache need more to repay fetching them.
BLOCK_PATCHES = 24
BLOCK_PATCHES_FOR_LARGE_FILTERS = 60
LARGE_FILTERS_BYTES = 256 * 1024
TASKS_PER_THREAD = 2


def transformed_filters(filters: Array) -> Array:
    """`[3, 3, channels, outputs]` as `[chunk, point, channels, CHUNK]`."""
    channels, outputs = filters.shape[2:]
    transform = np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM)
    chunks = np.zeros((-(-outputs // CHUNK), POINTS, channels, CHUNK), filters.dtype)
    for first, chunk in zip(range(0, outputs, CHUNK), chunks):
        own = filters[..., first : first + CHUNK]
        chunk[..., : own.shape[-1]] = np.tensordot(transform, own.reshape(9, channels, -1), 1)
    return chunks


def _forward(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    return [a - c, b + c, c - b, b - d]


def _backward(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    return [a + b + c, b - c - d]


def _both_ways(transform: Callable[..., list[Val]], square: Sequence[Val]) -> list[Val]:
    columns = [transform(*square[at::4]) for at in range(4)]
    return [value for row in zip(*columns) for value in transform(*row)]


def scratch_elements(patches: int, channels: int) -> int:
    return POINTS * (patches * (channels + CHUNK) + 2 * SKEW)


class WinogradKernel(NamedTuple):
    """A task is a block of patches by a group of chunks.

    It fails if a result isn't finite, since the transforms can turn an infinity into NaN.
    """

    terms: tuple[Term, ...]
    image: Image
    outputs: int
    zeros: Argument  # Stands for a pixel of the padding.
    filters: Argument
    tiles: Argument  # The address of the code for `Tiles`.
    patches: Argument
    blocks: Argument
    groups: Argument

    def emit(self, module: Module) -> None:
        _Task(self, *kernel_entry(module)).emit()


class _Task:
    def __init__(self, kernel: WinogradKernel, f: Function, arguments: Arguments) -> None:
        self.kernel, self.arguments, self.f = kernel, arguments, f
        self.dtype, self.channels = kernel.image.dtype, kernel.image.channels
        self.axes = kernel.image.down, kernel.image.across
        self.lanes = self.f.cpu.vector_bytes // self.dtype.itemsize
        self.body = Body(arguments, kernel.terms, kernel.outputs, cut_every=CHUNK)
        task, patches, blocks = self.f.parameters[1], arguments[kernel.patches], arguments[kernel.blocks]
        block, self.group = task % blocks, task // blocks
        self.first = patches * block // blocks
        self.count = patches * (block + 1) // blocks - self.first

    def factors(self, point: Val | int, patch: Val | int) -> Pointer:
        plane = self.count * self.channels + SKEW
        return self.f.parameters[2].pointer(self.dtype) + plane * point + patch * self.channels

    def products(self, point: Val | int, patch: Val) -> Pointer:
        """`Tiles` leaves room between rows, which further points fill."""
        abreast, plane = MAX_COLUMNS // CHUNK, self.count * MAX_COLUMNS + SKEW
        start = self.factors(POINTS, 0) + plane * (point // abreast) + point % abreast * CHUNK
        return start + patch * MAX_COLUMNS

    def corner(self, patch: Val) -> tuple[Val, Val, Val]:
        """The image, row and column of a patch's first result."""
        high, wide = ((self.arguments[axis.windows] + 1) >> 1 for axis in self.axes)
        number = self.first + patch
        return number // wide // high, number // wide % high * 2, number % wide * 2

    def emit(self) -> None:
        f, kernel = self.f, self.kernel
        with f.loop(0, self.count) as patch:
            self.transform(patch)
        chunks, groups = -(-kernel.outputs // CHUNK), self.arguments[kernel.groups]
        with f.loop(chunks * self.group // groups, chunks * (self.group + 1) // groups) as chunk:
            first = chunk * CHUNK
            last = (first + CHUNK).at_most(kernel.outputs)
            with f.loop(0, POINTS) as point:
                self.multiply(chunk, point, last - first)
            with f.loop(0, self.count) as patch:
                self.finish(patch, first, last)

    def transform(self, patch: Val) -> None:
        f, kernel, arguments = self.f, self.kernel, self.arguments
        image, *corner = self.corner(patch)
        start = arguments[kernel.image.start].pointer(self.dtype) + image * arguments[kernel.image.pitch]
        rows, columns = (
            [
                ((at >= 0) & (at < arguments[axis.size]), at * arguments[axis.pitch])
                for at in (position + (tap - axis.before) for tap in range(4))
            ]
            for position, axis in zip(corner, self.axes)
        )
        pixels = [
            (has_row & has_column).choose((start + row + column).address, arguments[kernel.zeros])
            for has_row, row in rows
            for has_column, column in columns
        ]
        with f.loop(0, self.channels, self.lanes) as at:
            channel = at.at_most(self.channels - self.lanes)  # The last vector overlaps the one before.
            square = [(pixel.pointer(self.dtype) + channel).load(self.lanes) for pixel in pixels]
            for point, value in enumerate(_both_ways(_forward, square)):
                (self.factors(point, patch) + channel).store(value)

    def multiply(self, chunk: Val, point: Val, columns: Val) -> None:
        f, kernel = self.f, self.kernel
        width, size = panel_width(f.cpu, self.dtype, kernel.outputs), self.channels * CHUNK
        matrix = self.arguments[kernel.filters].pointer(self.dtype) + (chunk * POINTS + point) * size
        panels = columns.ceil_divide(width)
        tiles = self.count.ceil_divide(f.cpu.tile_rows)
        # The next point's filters are fetched meanwhile.
        pace = (tiles + (width * self.dtype.itemsize - 1)) // tiles
        rows, offsets = f.array(f.cpu.tile_rows), f.array(1)
        offsets[0] = 0
        with f.loop(0, tiles) as tile:
            top = self.count * tile // tiles
            height = self.count * (tile + 1) // tiles - top
            with f.loop(0, height) as row:
                rows[row] = self.factors(point, top + row).address
            ahead = (matrix + size).address + tile * panels * self.channels * pace
            left = height, rows.address, offsets.address, 1, self.channels
            right = matrix.address, panels, self.products(point, top).address, ahead, pace
            f.call(self.arguments[kernel.tiles], *left, *right, returns=INT64)

    def finish(self, patch: Val, first: Val, last: Val) -> None:
        f = self.f
        results = f.array(4 * CHUNK, self.dtype)
        total = f.variable(f.literal(0, self.dtype, self.lanes))
        with f.loop(0, last - first, self.lanes) as at:
            square = [(self.products(point, patch) + at).load(self.lanes) for point in range(POINTS)]
            a, b, c, d = _both_ways(_backward, square)
            total.value += (a + b) + (c + d)
            for pixel, value in enumerate((a, b, c, d)):
                (results + (at + pixel * CHUNK)).store(value)
        with f.when((~(total.value.intrinsic("fabs") < math.inf)).any()):
            f.give(1)

        image, top, left = self.corner(patch)
        height, width = (self.arguments[axis.windows] for axis in self.axes)
        with f.loop(0, 4) as place:
            row, column = top + (place >> 1), left + (place & 1)
            with f.when((row < height) & (column < width)):
                number = (image * height + row) * width + column
                self.body.row(number, first, last, results + (place * CHUNK - first))


class Winograd(Producer):
    """Its filters are among its attributes, since only their transform is read."""


def suits(op: Op, filters: View) -> bool:
    attributes, depths = op.attributes, op.operands[1].shape[2:]
    is_plain = attributes["groups"] == 1 and attributes["strides"] == attributes["dilations"] == (1, 1)
    if not (is_plain and filters.shape[:2] == (3, 3) and filters.dtype.kind == "f" and filters.is_fixed):
        return False
    height, width = op.result.shape[1:3]
    patches = (height + 1) // 2 * ((width + 1) // 2)
    if 1 in (height, width) or (isinstance(patches, int) and patches < MIN_PATCHES):
        return False
    if min(ints(depths)) < MIN_CHANNELS or CHUNK % panel_width(current_processor(), filters.dtype):
        return False
    # Quantised models rely on sums of whole numbers being exact.
    return not are_whole(filters.elements()) and filters.is_finite


def convolved(lowering: Lowering, op: Op, x: View, filters: View) -> View:
    x = lowering.with_adjacent_columns(x)
    target = new_view(x.dtype, (x.shape[0], *op.result.shape[1:]))
    return lowering.add(
        Winograd("winograd", target, (), (x,), {**op.attributes, "filters": filters.elements()})
    )


@launch_of.register
def _launch(node: Winograd, builder: LaunchBuilder) -> Launch:
    site, dtype, filters = builder.site, node.target.dtype, node.attributes["filters"]
    channels, outputs = filters.shape[2:]
    shape = -(-outputs // CHUNK), POINTS, channels, CHUNK
    arrangement = Arrangement(dtype, shape, transformed_filters)
    width = panel_width(site.cpu, dtype, outputs)
    panels = site.packer.panels(filters, width, arrangement)

    high, wide = (ceil_divide(builder.size(count), 2) for count in node.shape[1:3])
    patches = builder.size(node.shape[0]) * high * wide
    most = BLOCK_PATCHES_FOR_LARGE_FILTERS if panels.nbytes > LARGE_FILTERS_BYTES else BLOCK_PATCHES
    blocks = ceil_divide(patches, most)
    groups: Amount = 1
    if site.threads > 1:
        wanted = site.threads * TASKS_PER_THREAD
        groups = smaller(ceil_divide(wanted, larger(blocks, 1)), len(panels))
        # Tasks are long, so each thread should get the same number.
        even = ceil_divide(larger(blocks * groups, wanted), site.threads) * site.threads
        blocks = larger(blocks, smaller(ceil_divide(even, groups), patches // (2 * site.cpu.tile_rows)))

    image = image_of(builder, node, filters.shape[:2])
    tables = builder.start(constant(np.zeros(channels, dtype))), builder.start(constant(panels))
    tiles = builder.code(Tiles(dtype, width))
    shares = builder.argument(patches), builder.argument(blocks), builder.argument(groups)
    return builder.launching(
        WinogradKernel(builder.terms, image, outputs, *tables, tiles, *shares),
        tasks=blocks * groups,
        work=patches * outputs * (POINTS * channels // 2 + 4 * builder.element_work),
        scratch_bytes=scratch_elements(most, channels) * dtype.itemsize,
    )
