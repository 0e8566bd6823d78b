"""3×3 convolution by Winograd's F(2×2, 3×3): 16 multiplications for a patch of four pixels, and not 36.

Patches of the image and the filters are transformed, multiplied as 16 separate matrices, and transformed
back. The transforms only add and halve, so the result is as accurate as a direct sum's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.products.tiles import MAX_COLUMNS, Tiles, panel_width
from asyncflow.backends.cpu.rows.body import Arguments, Body, kernel_entry
from asyncflow.backends.cpu.windows.depthwise import Image, image_of
from asyncflow.backends.cpu.windows.winograd_filters import CHUNK, Transform, Transformed
from asyncflow.ir import INT64, Array, Op
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.nodes import Producer
from asyncflow.loops.terms import Argument, Term
from asyncflow.loops.views import View, new_view
from asyncflow.ops.rules import ints

# Keeps the 16 matrices from sharing cache sets.
SKEW = 16
# From three taps along one axis to four points, and back.
_TO_POINTS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TO_TAPS = np.array([[1, 0, 0, 0], [0, 1, -1, 0], [0, 0, 0, 1]])
_SQUARE = Transform(9, np.kron(_TO_POINTS, _TO_POINTS), np.kron(_TO_TAPS, _TO_TAPS))
# With fewer channels the transforms cost more than they save. With fewer patches, reading the filters does.
MIN_CHANNELS = 16
MIN_PATCHES = 16
# The patches of a task. Filters that overflow the second-level cache need more to repay fetching them.
BLOCK_PATCHES = 24
BLOCK_PATCHES_FOR_LARGE_FILTERS = 60
LARGE_FILTERS_BYTES = 256 * 1024
TASKS_PER_THREAD = 2


def _forward(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    return [a - c, b + c, c - b, b - d]


def _backward(a: Val, b: Val, c: Val, d: Val) -> list[Val]:
    return [a + b + c, b - c - d]


def _both_ways(transform: Callable[..., list[Val]], square: Sequence[Val]) -> list[Val]:
    columns = [transform(*square[at::4]) for at in range(4)]
    return [value for row in zip(*columns) for value in transform(*row)]


class Method(NamedTuple):
    """One of Winograd's methods. Each has four results in a patch."""

    name: str
    task: type["Task"]
    transform: Transform
    # Whether its lines run down an image that is one pixel wide, as sound is in some models.
    is_turned: bool = False


class WinogradKernel(NamedTuple):
    """A task is a block of patches by a group of chunks.

    It fails if a result isn't finite, since the transforms can turn an infinity into NaN.
    """

    task: Callable[..., "Task"]
    points: int
    depth: int  # Of each point's product.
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
        self.task(self, *kernel_entry(module)).emit()


class Task:
    """For F(2×2, 3×3). Another method overrides `patches`, `corner`, `places`, `transform` and `backward`."""

    def __init__(self, kernel: WinogradKernel, f: Function, arguments: Arguments) -> None:
        self.kernel, self.arguments, self.f = kernel, arguments, f
        self.dtype, self.channels = kernel.image.dtype, kernel.image.channels
        self.points, self.depth = kernel.points, kernel.depth
        self.axes = kernel.image.down, kernel.image.across
        self.lanes = self.f.cpu.vector_bytes // self.dtype.itemsize
        self.body = Body(arguments, kernel.terms, kernel.outputs, cut_every=CHUNK)
        task, patches, blocks = self.f.parameters[1], arguments[kernel.patches], arguments[kernel.blocks]
        block, self.group = task % blocks, task // blocks
        self.first = patches * block // blocks
        self.count = patches * (block + 1) // blocks - self.first

    def factors(self, point: Val | int, patch: Val | int) -> Pointer:
        plane = self.count * self.depth + SKEW
        return self.f.parameters[2].pointer(self.dtype) + plane * point + patch * self.depth

    def products(self, point: Val | int, patch: Val) -> Pointer:
        """`Tiles` leaves room between rows, which further points fill."""
        abreast, plane = MAX_COLUMNS // CHUNK, self.count * MAX_COLUMNS + SKEW
        start = self.factors(self.points, 0) + plane * (point // abreast) + point % abreast * CHUNK
        return start + patch * MAX_COLUMNS

    @staticmethod
    def patches(image: Image, sizes: Sequence[Amount]) -> Amount:
        """How many there are in one image, whose result has these sizes."""
        return math.prod(ceil_divide(size, 2) for size in sizes)

    def corner(self, patch: Val) -> tuple[Val, Val, Val]:
        """The image, row and column of a patch's first result."""
        high, wide = ((self.arguments[axis.windows] + 1) >> 1 for axis in self.axes)
        number = self.first + patch
        return number // wide // high, number // wide % high * 2, number % wide * 2

    def places(self, place: Val) -> tuple[Val | int, Val]:
        """How far down and across from the first each result of a patch is."""
        return place >> 1, place & 1

    def emit(self) -> None:
        f, kernel = self.f, self.kernel
        with f.loop(0, self.count) as patch:
            self.transform(patch)
        chunks, groups = -(-kernel.outputs // CHUNK), self.arguments[kernel.groups]
        with f.loop(chunks * self.group // groups, chunks * (self.group + 1) // groups) as chunk:
            first = chunk * CHUNK
            last = (first + CHUNK).at_most(kernel.outputs)
            with f.loop(0, self.points) as point:
                with f.loop(point, self.count, self.points) as patch:
                    for _, row in self.rows(patch):
                        self.body.prefetch(row, first, last)
                self.multiply(chunk, point, last - first)
            with f.loop(0, self.count) as patch:
                self.finish(patch, first, last)

    def pixels(self, image: Val, rows: Sequence[Val], columns: Sequence[Val]) -> list[Pointer]:
        """Row by row. Those in the padding are zeros."""
        kernel, arguments = self.kernel, self.arguments
        start = arguments[kernel.image.start].pointer(self.dtype) + image * arguments[kernel.image.pitch]
        down, across = (
            [((at >= 0) & (at < arguments[axis.size]), at * arguments[axis.pitch]) for at in places]
            for places, axis in zip((rows, columns), self.axes)
        )
        return [
            (has_row & has_column)
            .choose((start + row + column).address, arguments[kernel.zeros])
            .pointer(self.dtype)
            for has_row, row in down
            for has_column, column in across
        ]

    def channel_vectors(self) -> Iterator[Val]:
        """Yields once, inside a loop. The last vector overlaps the one before."""
        with self.f.loop(0, self.channels, self.lanes) as at:
            yield at.at_most(self.channels - self.lanes)

    def transform(self, patch: Val) -> None:
        image, *corner = self.corner(patch)
        places = ([at + (tap - axis.before) for tap in range(4)] for at, axis in zip(corner, self.axes))
        pixels = self.pixels(image, *places)
        for channel in self.channel_vectors():
            square = [(pixel + channel).load(self.lanes) for pixel in pixels]
            for point, value in enumerate(_both_ways(_forward, square)):
                (self.factors(point, patch) + channel).store(value)

    def backward(self, products: Sequence[Val]) -> list[Val]:
        return _both_ways(_backward, products)

    def multiply(self, chunk: Val, point: Val, columns: Val) -> None:
        f, kernel = self.f, self.kernel
        width, size = panel_width(f.cpu, self.dtype, kernel.outputs), self.depth * CHUNK
        matrix = self.arguments[kernel.filters].pointer(self.dtype) + (chunk * self.points + point) * size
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
            ahead = (matrix + size).address + tile * panels * self.depth * pace
            left = height, rows.address, offsets.address, 1, self.depth
            right = matrix.address, panels, self.products(point, top).address, ahead, pace
            f.call(self.arguments[kernel.tiles], *left, *right, returns=INT64)

    def finish(self, patch: Val, first: Val, last: Val) -> None:
        f = self.f
        results = f.array(4 * CHUNK, self.dtype)
        total = f.variable(f.literal(0, self.dtype, self.lanes))
        with f.loop(0, last - first, self.lanes) as at:
            square = [(self.products(point, patch) + at).load(self.lanes) for point in range(self.points)]
            a, b, c, d = self.backward(square)
            total.value += (a + b) + (c + d)
            for pixel, value in enumerate((a, b, c, d)):
                (results + (at + pixel * CHUNK)).store(value)
        f.fail_if((~(total.value.intrinsic("fabs") < math.inf)).any())

        for place, row in self.rows(patch):
            self.body.row(row, first, last, results + (place * CHUNK - first))

    def rows(self, patch: Val) -> Iterator[tuple[Val, Val]]:
        """Yields once, inside a loop over a patch's results: its place there, and its row among all."""
        image, top, left = self.corner(patch)
        height, width = (self.arguments[axis.windows] for axis in self.axes)
        with self.f.loop(0, 4) as place:
            down, across = self.places(place)
            row, column = top + down, left + across
            with self.f.when((row < height) & (column < width)):
                yield place, (image * height + row) * width + column


class Winograd(Producer):
    """Its filters are among its attributes, since only their transform is read."""


def method_for(op: Op) -> Method | None:
    attributes, filters = op.attributes, ints(op.operands[1].shape)
    is_plain = attributes["groups"] == 1 and attributes["strides"] == attributes["dilations"] == (1, 1)
    if not is_plain or (filters[0], filters[1]) != (3, 3) or min(filters[2:]) < MIN_CHANNELS:
        return None
    height, width = op.result.shape[1:3]
    patches = (height + 1) // 2 * ((width + 1) // 2)
    if 1 in (height, width) or (isinstance(patches, int) and patches < MIN_PATCHES):
        return None
    return Method("winograd", Task, _SQUARE)


def convolved(lowering: Lowering, op: Op, x: View, method: Method, filters: Array | Transformed) -> View:
    x = lowering.with_adjacent_columns(x)
    target = new_view(x.dtype, (x.shape[0], *op.result.shape[1:]))
    attributes = {**op.attributes, "method": method, "filters": filters}
    return lowering.add(Winograd(method.name, target, (), (x,), attributes))


@launch_of.register
def _launch(node: Winograd, builder: LaunchBuilder) -> Launch:
    site, method, filters = builder.site, node.attributes["method"], node.attributes["filters"]
    image, (batch, *sizes) = image_of(builder, node, filters.shape[:-2]), map(builder.size, node.shape[:-1])
    if method.is_turned:
        image, sizes = image._replace(down=image.across, across=image.down), sizes[::-1]
    dtype, outputs, patches = image.dtype, filters.shape[-1], batch * method.task.patches(image, sizes)
    width = panel_width(site.cpu, dtype, outputs)
    if isinstance(filters, Transformed):
        panels = filters.words
    else:
        panels = site.packer.panels(filters, width, method.transform.arrangement(filters))
    _, points, _, depth, _ = panels.shape
    most = BLOCK_PATCHES_FOR_LARGE_FILTERS if panels.nbytes > LARGE_FILTERS_BYTES else BLOCK_PATCHES
    blocks = ceil_divide(patches, most)
    groups: Amount = 1
    if site.threads > 1:
        wanted = site.threads * TASKS_PER_THREAD
        groups = smaller(ceil_divide(wanted, larger(blocks, 1)), len(panels))
        # Tasks are long, so each thread should get the same number.
        even = ceil_divide(larger(blocks * groups, wanted), site.threads) * site.threads
        blocks = larger(blocks, smaller(ceil_divide(even, groups), patches // (2 * site.cpu.tile_rows)))

    tables = builder.start(constant(np.zeros(image.channels, dtype))), builder.start(constant(panels))
    tiles, planes = builder.code(Tiles(dtype, width)), -(-points * CHUNK // MAX_COLUMNS)
    shares = builder.argument(patches), builder.argument(blocks), builder.argument(groups)
    return builder.launching(
        WinogradKernel(method.task, points, depth, builder.terms, image, outputs, *tables, tiles, *shares),
        tasks=blocks * groups,
        work=patches * outputs * (points * depth // 2 + 4 * builder.element_work),
        scratch_bytes=(points * (most * depth + SKEW) + planes * (most * MAX_COLUMNS + SKEW))
        * dtype.itemsize,
    )
