"""Winograd's method along one axis, F(4, r): r + 3 multiplications for four results of r taps, and not 4r.

It suits sound, and the windows of images that the 3×3 method doesn't. A patch is four results a dilation
apart, so it reads r + 3 pixels a dilation apart. A window that is wider than `MAX_TAPS`, or has several rows,
is cut into pieces, which lie one after another along the depth of each product.

The transforms evaluate polynomials at some points, and interpolate their product (Toom and Cook). The points
are small powers of two, for which the rounding error is about twice that of a direct sum.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine.assembler import Amount, smaller
from asyncflow.backends.cpu.windows import winograd
from asyncflow.backends.cpu.windows.depthwise import MAX_STEP, image_of
from asyncflow.ir import Array, Op
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.nodes import Producer
from asyncflow.loops.views import View, count_of, new_view

RESULTS = 4
MIN_TAPS, MAX_TAPS = 3, 5
# By the taps of a piece. Infinity is one more. Opposite points share their sums.
_POINTS = {3: (0, 1, -1, 2, -2), 4: (1, -1, 2, -2, 0.5, -0.5), 5: (0, 1, -1, 2, -2, 0.5, -0.5)}
# With fewer, the transforms cost more than they save.
MIN_CHANNELS = 32
# Larger filters come from main memory, and transformed they are up to twice as large.
MAX_FILTER_BYTES = 2 * 2**20
# A row shorter than four dilations wastes most of each patch, as an image's of unknown width might.
MAX_DILATION_OF_ANY_WIDTH = 4


class Transforms(NamedTuple):
    pixels: Array  # [point, pixel]
    filters: Array  # [point, tap]
    results: Array  # [result, point]


@cache
def transforms(taps: int) -> Transforms:
    points = np.array(_POINTS[taps], float)
    others = [np.delete(points, at) for at in range(len(points))]

    def powers(count: int) -> Array:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1]])

    pixels = np.array([*(np.append(np.poly(own)[::-1], 0) for own in others), np.poly(points)[::-1]])
    scales = [*(np.prod(point - own) for point, own in zip(points, others)), 1]
    return Transforms(pixels, powers(taps) / np.array(scales)[:, None], powers(RESULTS).T)


def _pieces(taps: int) -> tuple[int, int]:
    """How many a row of the window is cut into, and the taps of each."""
    count = -(-taps // MAX_TAPS)
    return count, -(-taps // count)


def transformed_filters(filters: Array) -> Array:
    """`[down, across, channels, outputs]` as `[chunk, point, depth, CHUNK]`."""
    (count, taps), (_, across, channels, outputs) = _pieces(filters.shape[1]), filters.shape
    whole = np.pad(filters, [(0, 0), (0, count * taps - across), (0, 0), (0, -outputs % winograd.CHUNK)])
    pieces = whole.reshape(-1, taps, channels, whole.shape[-1] // winograd.CHUNK, winograd.CHUNK)
    points = np.tensordot(transforms(taps).filters, pieces, (1, 1)).astype(filters.dtype)
    return np.moveaxis(points, 3, 0).reshape(-1, len(points), len(pieces) * channels, winograd.CHUNK)


def _applied(matrix: Array, values: Sequence[Val]) -> list[Val]:
    """Each row is summed in two halves, even and odd, which rows that differ in one half's sign share."""

    @cache
    def half(terms: tuple[tuple[int, float], ...]) -> Val:
        (first, factor), *rest = sorted(terms, key=lambda term: term[1] != 1)
        total = values[first] if factor == 1 else values[first] * factor
        for at, factor in rest:
            total = total + values[at] if factor == 1 else values[at].times_plus(factor, total)
        return total

    results = []
    for row in matrix.tolist():
        total = None
        for terms in filter(
            None, ([(at, x) for at, x in enumerate(row) if x and at % 2 == odd] for odd in (0, 1))
        ):
            sign = math.copysign(1, terms[-1][1])
            own = half(tuple((at, factor * sign) for at, factor in terms))
            own = own if sign > 0 else -own
            total = own if total is None else total + own
        assert total is not None
        results.append(total)
    return results


def _patches_in(width: Any, dilation: int, least: Any) -> Any:
    """Each stretch of four dilations has a patch for each place within the first."""
    stretches = width // (RESULTS * dilation)
    return stretches * dilation + least(width + stretches * (-RESULTS * dilation), dilation)


class _Task(winograd.Task):
    def corner(self, patch: Val) -> tuple[Val, Val, Val]:
        (down, across), number = self.axes, self.first + patch
        wide = _patches_in(self.arguments[across.windows], across.dilation, Val.at_most)
        line, at, high = number // wide, number % wide, self.arguments[down.windows]
        return line // high, line % high, at + at // across.dilation * ((RESULTS - 1) * across.dilation)

    def places(self, place: Val) -> tuple[Val | int, Val]:
        return 0, place * self.axes[1].dilation

    def transform(self, patch: Val) -> None:
        f, (down, across), (image, top, left) = self.f, self.axes, self.corner(patch)
        count, taps = _pieces(across.taps)
        with f.loop(0, down.taps * count) as piece:
            row = top * down.stride + piece // count * down.dilation - down.before
            column = left + piece % count * (taps * across.dilation) - across.before
            pixels = self.pixels(image, [row], [column + at * across.dilation for at in range(self.points)])
            for channel in self.channel_vectors():
                line = [(pixel + channel).load(self.lanes) for pixel in pixels]
                for point, value in enumerate(_applied(transforms(taps).pixels, line)):
                    (self.factors(point, patch) + (piece * self.channels + channel)).store(value)

    def backward(self, products: Sequence[Val]) -> list[Val]:
        return _applied(transforms(_pieces(self.axes[1].taps)[1]).results, products)


class WinogradLines(Producer):
    """Its filters are among its attributes, since only their transform is read."""


def _along_first_axis(x: View, filters: View) -> bool:
    """Whether this is sound in the form of an image one pixel wide."""
    return len(x.shape) == 4 and x.shape[2] == filters.shape[1] == 1


def suits(op: Op, x: View, filters: View) -> bool:
    attributes, axis = op.attributes, -2 if _along_first_axis(x, filters) else -1
    if len(x.shape) > 4 or attributes["groups"] > 1 or filters.dtype.kind != "f" or not filters.is_fixed:
        return False
    known, sizes = filters.elements(), op.result.shape[1:-1]
    taps, width, dilation = known.shape[axis - 2], sizes[axis], attributes["dilations"][axis]
    steps = (*attributes["strides"], *attributes["dilations"], *map(max, attributes["padding"]))
    if attributes["strides"][axis] > 1 or taps < MIN_TAPS or max(steps) > MAX_STEP:
        return False
    if (
        min(known.shape[-2:]) < MIN_CHANNELS
        or known.nbytes > MAX_FILTER_BYTES
        or (axis == -2 and sizes[1] != 1)
    ):
        return False
    if isinstance(width, int):
        patches, (count, own) = _patches_in(width, dilation, min), _pieces(taps)
        total = patches * (count_of(sizes) // width)
        if 3 * patches * count * (own + 3) > 2 * width * taps or (
            isinstance(total, int) and total < winograd.MIN_PATCHES
        ):
            return False
    elif dilation > MAX_DILATION_OF_ANY_WIDTH and count_of(sizes) != width:
        return False
    return winograd.may_transform(filters)


def convolved(lowering: Lowering, op: Op, x: View, filters: View) -> View:
    x = lowering.with_adjacent_columns(x)
    target = new_view(x.dtype, (x.shape[0], *op.result.shape[1:]))
    how = {**op.attributes, "filters": filters.elements(), "turned": _along_first_axis(x, filters)}
    return lowering.add(WinogradLines("winograd_lines", target, (), (x,), how))


@launch_of.register
def _launch(node: WinogradLines, builder: LaunchBuilder) -> Launch:
    filters, sizes = node.attributes["filters"], [*map(builder.size, node.shape[:-1])]
    image = image_of(builder, node, filters.shape[:-2])
    if node.attributes["turned"]:
        image, sizes = image._replace(down=image.across, across=image.down), sizes[:-1]
    filters = filters.reshape(image.down.taps, image.across.taps, *filters.shape[-2:])
    (count, taps), patches = (
        _pieces(image.across.taps),
        _patches_in(sizes.pop(), image.across.dilation, smaller),
    )
    total: Amount = math.prod(sizes, start=patches)
    method = winograd.Method(_Task, taps + 3, len(filters) * count * image.channels, transformed_filters)
    return winograd.launch(builder, method, image, filters, total)
