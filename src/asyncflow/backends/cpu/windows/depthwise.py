"""The kernel for windows that keep channels apart: depthwise convolution and pooling, over two axes.

Taps that fall on the padding are left out, so the image needs no padded copy.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.machine.assembler import ceil_divide, smaller
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cpu.rows.body import ROW_SLACK, Arguments, Body, kernel_entry
from asyncflow.backends.cpu.windows.byte_taps import Band, interleaved_filters, rows_per_lane
from asyncflow.ir import Array, DType, Op
from asyncflow.ir.dtypes import INT32
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.nodes import Producer, identity
from asyncflow.loops.rules.quantised import unsigned
from asyncflow.loops.rules.windows import POOLS
from asyncflow.loops.terms import Argument, Number, Term
from asyncflow.loops.views import View, new_view

# Neighbouring results that share each load of a filter. With two vectors each, they hide the latency.
ABREAST = 4
MAX_UNROLLED_TAPS = 3
# Neighbouring results then share the interleaving of each column too.
MAX_UNROLLED_BYTE_TAPS = 5
# The most results in a strip. Longer rows are cut, so that threads can share them.
STRIP = 128
# With fewer, it is better that vectors run along a row of the image.
MIN_CHANNELS = 8
# The kernel finds the edges of the image by arithmetic that must not overflow.
MAX_STEP = 2**24
TASKS_PER_THREAD = 8


class Axis(NamedTuple):
    """How a window moves along one axis of an image."""

    size: Number
    pitch: Number  # Elements from one pixel to the next.
    windows: Number
    taps: int
    stride: int
    dilation: int
    before: int  # The padding.


class Image(NamedTuple):
    start: Argument
    dtype: DType
    pitch: Number  # Elements from one image of the batch to the next.
    down: Axis
    across: Axis
    channels: int


class _Reach(NamedTuple):
    """Where a window starts along an axis, and which of its taps are inside the image."""

    origin: Val
    first: Val
    stop: Val


class _Windows(NamedTuple):
    """Those of neighbouring results. Several are taken together only if no side of theirs is padding."""

    image: Pointer
    top: _Reach
    left: _Reach  # Of the first.
    pixels: int


class DepthwiseKernel(NamedTuple):
    """A task is a run of strips. Its scratch space holds `ABREAST` results."""

    terms: tuple[Term, ...]
    image: Image
    combine: str
    filters: Argument | None  # `[down, across, channels]`, by which the pixels are multiplied first.
    # For unsigned bytes, which add up as int32: the address of their zero point, and `rows_per_lane`.
    zero: Argument | None
    per_lane: int
    strips: Argument
    tasks: Argument

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        image, task = self.image, f.parameters[1]
        body = Body(arguments, self.terms, image.channels)
        results = f.parameters[2].pointer(image.dtype if self.zero is None else INT32)
        height, width = arguments[image.down.windows], arguments[image.across.windows]
        strips, tasks = arguments[self.strips], arguments[self.tasks]
        per_row = width.ceil_divide(STRIP)

        with f.loop(strips * task // tasks, strips * (task + 1) // tasks) as strip:
            line, column = strip // per_row, f.variable(strip % per_row * STRIP)
            end = (column.value + STRIP).at_most(width)
            top = _reach(arguments, image.down, line % height)
            start = arguments[image.start].pointer(image.dtype) + line // height * arguments[image.pitch]
            with f.repeat() as leave_if:
                left = _reach(arguments, image.across, column.value)
                last = _reach(arguments, image.across, column.value + (ABREAST - 1))
                is_inside = left.first.equals(0) & last.stop.equals(image.across.taps)
                count = (is_inside & (column.value + ABREAST <= end)).choose(ABREAST, 1)
                for pixels in f.cases(count, (1, ABREAST)):
                    combine = self._combine if self.zero is None else self._add_bytes
                    combine(arguments, _Windows(start, top, left, pixels), results)
                with f.loop(0, count) as at:
                    body.row(line * width + column.value + at, products=results + at * image.channels)
                column.value += count
                leave_if(column.value >= end)

    def _combine(self, arguments: Arguments, windows: _Windows, results: Pointer) -> None:
        start, top, left, pixels = windows
        f, (_, dtype, _, down, across, channels) = arguments.f, self.image
        combine = OPERATIONS[self.combine].emit
        for channel, lanes in self._vectors(f, dtype, pixels):
            totals = [
                f.variable(f.literal(identity(self.combine, dtype), dtype, lanes)) for _ in range(pixels)
            ]
            with f.loop(top.first, top.stop) as row:
                line = start + ((top.origin + row * down.dilation) * arguments[down.pitch] + channel)
                line += left.origin * arguments[across.pitch]
                for tap in self._taps_across(f, left, pixels):
                    weights = None
                    if self.filters is not None:
                        filters = arguments[self.filters].pointer(dtype) + channel
                        weights = (filters + (row * across.taps + tap) * channels).load(lanes)
                    for pixel, total in enumerate(totals):
                        distance = tap * across.dilation + pixel * across.stride
                        x = (line + arguments[across.pitch] * distance).load(lanes)
                        total.value = (
                            combine(total.value, x) if weights is None else x.times_plus(weights, total.value)
                        )
            for pixel, total in enumerate(totals):
                (results + (channel + pixel * channels)).store(total.value)

    def _add_bytes(self, arguments: Arguments, windows: _Windows, results: Pointer) -> None:
        """Sums pixels by weights, less the zero point by the same weights: those inside the image."""
        start, top, left, pixels = windows
        assert self.filters is not None and self.zero is not None
        f, (_, dtype, _, down, across, channels), per_lane = arguments.f, self.image, self.per_lane
        zero, pitch = arguments[self.zero].pointer(dtype).load(), arguments[across.pitch]

        def row_at(tap: Val) -> tuple[Pointer, Val]:
            nearest = top.origin + tap.at_least(top.first).at_most(top.stop - 1) * down.dilation
            row = start + (nearest * arguments[down.pitch] + left.origin * pitch)
            return row, (tap >= top.first) & (tap < top.stop)

        def band_at(number: Val) -> Band:
            return Band.of(
                [row_at(number * per_lane + at) for at in range(min(per_lane, down.taps))], per_lane
            )

        only = band_at(f.literal(0)) if down.taps <= per_lane else None
        bands = top.first // per_lane, (top.first < top.stop).choose(top.stop.ceil_divide(per_lane), 0)
        for channel, lanes in self._vectors(f, INT32, pixels):
            # The zero point's share is the same for all these pixels.
            excess, *totals = (f.variable(f.literal(0, INT32, lanes)) for _ in range(1 + pixels))
            with f.loop(*bands) as number:
                band, columns = only or band_at(number), dict[object, Val]()
                filters = arguments[self.filters].pointer(INT32) + (number * across.taps * channels + channel)
                for tap in self._taps_across(f, left, pixels):
                    weights = (filters + tap * channels).load(lanes) & band.mask
                    band.add(excess, band.filled(zero), weights)
                    for pixel, total in enumerate(totals):
                        distance = tap * across.dilation + pixel * across.stride
                        if distance not in columns:
                            columns[distance] = band.pixels(pitch * distance + channel, lanes)
                        band.add(total, columns[distance], weights)
            for pixel, total in enumerate(totals):
                (results + (channel + pixel * channels)).store(total.value - excess.value)

    def _vectors(self, f: Function, dtype: DType, pixels: int) -> Iterator[tuple[Val, int]]:
        """Yields once, inside a loop over the channels: the first of them, and how many."""
        channels, most = self.image.channels, f.cpu.vector_bytes // dtype.itemsize
        vectors = 2 if pixels > 1 or channels % (4 * most) or self.zero is not None else 4
        lanes = min(vectors * most, 1 << channels.bit_length() - 1)
        with f.loop(0, channels, lanes) as at:
            # The last vector overlaps the one before.
            yield at.at_most(channels - lanes) if channels % lanes else at, lanes

    def _taps_across(self, f: Function, left: _Reach, pixels: int) -> Iterator[Val | int]:
        taps = self.image.across.taps
        if pixels > 1 and taps <= (MAX_UNROLLED_TAPS if self.zero is None else MAX_UNROLLED_BYTE_TAPS):
            yield from range(taps)
        else:
            with f.loop(left.first, left.stop) as tap:
                yield tap


def _reach(arguments: Arguments, axis: Axis, position: Val) -> _Reach:
    origin = position * axis.stride - axis.before
    first, stop = (
        distance.at_least(0).ceil_divide(axis.dilation)
        for distance in (-origin, arguments[axis.size] - origin)
    )
    return _Reach(origin, first, stop.at_most(axis.taps))


class Depthwise(Producer):
    """Its arrays are an image and, unless it pools, the filters; and for bytes, their zero point."""


def suits(op: Op, x: View) -> bool:
    steps = [step for name in ("window", "strides", "dilations") for step in op.attributes.get(name, ())]
    is_modest = max(*steps, *map(max, op.attributes["padding"])) <= MAX_STEP
    return is_modest and len(x.shape) <= 4 and isinstance(x.shape[-1], int) and x.shape[-1] >= MIN_CHANNELS


def combined(lowering: Lowering, op: Op, x: View, *filters: View) -> View:
    """Pools an image or, given contiguous filters, convolves each channel alone."""
    x = lowering.with_adjacent_columns(x)
    target = new_view(x.dtype, (x.shape[0], *op.result.shape[1:-1], x.shape[-1]))
    return lowering.add(Depthwise("depthwise", target, (), (x, *filters), op.attributes))


def of_bytes(lowering: Lowering, op: Op, x: View, filters: Array, zero: View) -> View:
    """Convolves each channel of `x - zero` alone."""
    planes = filters.reshape(-1, *filters.shape[-3::2])
    per_lane = rows_per_lane(current_processor(), planes)
    x = lowering.with_adjacent_columns(unsigned(lowering, x))
    arrays = x, constant(interleaved_filters(planes, per_lane)), lowering.in_memory(unsigned(lowering, zero))
    attributes = {**op.attributes, "window": filters.shape[:-2], "per_lane": per_lane}
    target = new_view(INT32, (x.shape[0], *op.result.shape[1:-1], x.shape[-1]))
    return lowering.add(Depthwise("depthwise", target, (), arrays, attributes))


def image_of(builder: LaunchBuilder, node: Producer, window: Sequence[Any]) -> Image:
    """The operand of a convolution or a pool, with a height of one if it has a single axis."""
    x, steps = node.arrays[0], (window, node.attributes["strides"], node.attributes["dilations"])
    axes = [Axis(1, 0, 1, 1, 1, 1, 0)]
    for at, (before, _) in enumerate(node.attributes["padding"]):
        sizes = x.shape[at + 1], x.strides[at + 1], node.shape[at + 1]
        axes.append(Axis._make([*map(builder.number, sizes), *(int(step[at]) for step in steps), before]))
    channels = x.shape[-1]
    assert isinstance(channels, int)
    return Image(builder.start(x), x.dtype, builder.number(x.strides[0]), axes[-2], axes[-1], channels)


@launch_of.register
def _launch(node: Depthwise, builder: LaunchBuilder) -> Launch:
    filters, combine = node.arrays[1:], POOLS[node.attributes.get("reduce", "sum")]
    image = image_of(builder, node, node.attributes.get("window") or filters[0].shape[:-2])
    *outer, width = map(builder.size, node.shape[:-1])
    lines = math.prod(outer)
    strips = lines * ceil_divide(width, STRIP)
    tasks = smaller(strips, builder.site.threads * TASKS_PER_THREAD)
    weights, zero, *_ = *map(builder.start, filters), None, None
    shares = builder.argument(strips), builder.argument(tasks)
    pixel_work = (builder.element_work + image.down.taps * image.across.taps) * image.channels
    return builder.launching(
        DepthwiseKernel(
            builder.terms, image, combine, weights, zero, node.attributes.get("per_lane", 1), *shares
        ),
        tasks=tasks,
        work=lines * width * pixel_work,
        scratch_bytes=(ABREAST * image.channels + ROW_SLACK) * node.target.dtype.itemsize,
    )
