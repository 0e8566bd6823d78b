"""Winograd's method along one axis, F(4, r): r + 3 multiplications for four results of r taps, and not 4r.

It suits sound, and the windows of images that the 3×3 method doesn't. A patch is four results a dilation
apart, so it reads r + 3 pixels a dilation apart. A window that is wider than `MAX_TAPS`, or has several rows,
is cut into pieces, which lie one after another along the depth of each product.

The transforms evaluate polynomials at some points, and interpolate their product (Toom and Cook). The points
are small powers of two, for which the rounding error is about twice that of a direct sum.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine.assembler import Amount, smaller
from asyncflow.backends.cpu.windows import winograd
from asyncflow.backends.cpu.windows.depthwise import MAX_STEP, Image
from asyncflow.backends.cpu.windows.winograd_filters import Transform
from asyncflow.ir import Array, Op
from asyncflow.loops.views import count_of
from asyncflow.ops.rules import ints

RESULTS = 4
MIN_TAPS, MAX_TAPS = 3, 5
# By the taps of a piece. Infinity is one more. Opposite points share their sums.
_POINTS = {3: (0, 1, -1, 2, -2), 4: (1, -1, 2, -2, 0.5, -0.5), 5: (0, 1, -1, 2, -2, 0.5, -0.5)}
# With fewer, the transforms cost more than they save.
MIN_CHANNELS = 32
# Larger filters come from main memory, and transformed they are up to twice as large.
MAX_FILTER_ELEMENTS = 2**19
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


@cache
def _filter_transform(across: int) -> Transform:
    matrix = transforms(_pieces(across)[1]).filters
    # Every point has the same relative error, so the inverse weighs them by their sizes.
    sizes = np.abs(matrix).sum(1)
    return Transform(across, matrix, np.linalg.pinv(matrix / sizes[:, None]) / sizes)


def _applied(matrix: Array, values: Sequence[Val]) -> list[Val]:
    """Each row is summed in two halves, even and odd, which rows that differ in one half's sign share."""

    @cache
    def half(terms: tuple[tuple[int, float], ...]) -> Val:
        (first, factor), *rest = sorted(terms, key=lambda term: term[1] != 1)
        total = values[first] if factor == 1 else values[first] * factor
        for at, factor in rest:
            total = total + values[at] if factor == 1 else values[at].times_plus(factor, total)
        return total

    def signed_half(terms: list[tuple[int, float]]) -> Val:
        if terms[-1][1] > 0:
            return half(tuple(terms))
        return -half(tuple((at, -factor) for at, factor in terms))

    def total(row: list[float]) -> Val:
        halves = ([(at, x) for at, x in enumerate(row) if x and at % 2 == odd] for odd in (0, 1))
        return reduce(Val.__add__, map(signed_half, filter(None, halves)))

    return [*map(total, matrix.tolist())]


def _patches_in(width: Any, dilation: int, least: Any) -> Any:
    """Each stretch of four dilations has a patch for each place within the first."""
    stretches = width // (RESULTS * dilation)
    return stretches * dilation + least(width + stretches * (-RESULTS * dilation), dilation)


class _Task(winograd.Task):
    @staticmethod
    def patches(image: Image, sizes: Sequence[Amount]) -> Amount:
        in_line: Amount = _patches_in(sizes[-1], image.across.dilation, smaller)
        return math.prod(sizes[:-1], start=in_line)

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


def method_for(op: Op) -> winograd.Method | None:
    (x, filters), attributes, sizes = op.operands[:2], op.attributes, op.result.shape[1:-1]
    *window, channels, outputs = shape = ints(filters.shape)
    is_large = math.prod(shape) > MAX_FILTER_ELEMENTS
    if len(window) > 2 or attributes["groups"] > 1 or min(channels, outputs) < MIN_CHANNELS or is_large:
        return None
    is_turned = len(window) == 2 and x.shape[2] == sizes[1] == window[1] == 1
    axis = -2 if is_turned else -1
    taps, width, dilation = window[axis], sizes[axis], attributes["dilations"][axis]
    steps = (*attributes["strides"], *attributes["dilations"], *map(max, attributes["padding"]))
    if attributes["strides"][axis] > 1 or taps < MIN_TAPS or max(steps) > MAX_STEP:
        return None
    if isinstance(width, int):
        patches, (count, own) = _patches_in(width, dilation, min), _pieces(taps)
        total = patches * (count_of(sizes) // width)
        saves_a_third = 3 * patches * count * (own + 3) <= 2 * width * taps
        if not saves_a_third or (isinstance(total, int) and total < winograd.MIN_PATCHES):
            return None
    elif dilation > MAX_DILATION_OF_ANY_WIDTH and count_of(sizes) != width:
        return None
    return winograd.Method("winograd_lines", _Task, _filter_transform(taps), is_turned)
