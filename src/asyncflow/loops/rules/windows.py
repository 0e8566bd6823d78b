"""Rules for convolution and pooling.

In general, the windows are a view of a padded image, which is multiplied by the filters or folded.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.ir import Op, Shape, Size
from asyncflow.ir.types import fixed_shape
from asyncflow.loops.lowering import Lowering, constant, rule, scalar
from asyncflow.loops.nodes import identity
from asyncflow.loops.views import View, count_of, new_view

# A kernel may keep a table of a window's taps.
MAX_TAPS = 4096
# A transposed convolution is a convolution for each place within a stride.
MAX_PHASES = 64
POOLS = {"max": "maximum", "sum": "add"}


def _windows(x: View, counts: Sequence[Size], window: Shape, strides: Any, dilations: Any) -> View:
    """A padded image as `[batch, *positions, *window, channels]`."""
    pitches = x.strides[1:-1]
    steps = [step * pitch for each in (strides, dilations) for step, pitch in zip(each, pitches)]
    return x.laid_out((x.shape[0], *counts, *window, x.shape[-1]), (x.strides[0], *steps, x.strides[-1]))


def windows_of(op: Op, x: View, window: Shape) -> View:
    return _windows(x, op.result.shape[1:-1], window, op.attributes["strides"], op.attributes["dilations"])


def _padded(lowering: Lowering, x: View, padding: Sequence[tuple[int, int]], fill: float = 0) -> View:
    return lowering.left_factor(lowering.padded(x, scalar(fill, x.dtype), [(0, 0), *padding, (0, 0)]))


def has_fixed_filters(op: Op) -> bool:
    shape = fixed_shape(op.operands[1].type)
    return shape is not None and math.prod(shape[:-2]) <= MAX_TAPS and op.result.dtype.kind != "b"


def image_of(lowering: Lowering, op: Op) -> View:
    """With as many channels as the filters take."""
    x, channels = lowering.view(op.operands[0]), op.operands[1].shape[-2] * op.attributes["groups"]
    lowering.conditions.require_equal(x.shape[-1], channels)
    return x.laid_out((*x.shape[:-1], channels), x.strides)


def image_and_filters(lowering: Lowering, op: Op) -> tuple[View, View]:
    return image_of(lowering, op), lowering.in_memory(lowering.view(op.operands[1]))


def matrices_of(lowering: Lowering, filters: View, groups: int) -> View:
    """`[group, depth, outputs]`."""
    shape = count_of(filters.shape[:-1]), groups, filters.shape[-1] // groups
    return lowering.reshape(filters, shape).axes([1, 0, 2])


def _split_channels(lowering: Lowering, windows: View, groups: Size) -> View:
    return lowering.reshape(windows, (*windows.shape[:-1], groups, windows.shape[-1] // groups))


def by_group(lowering: Lowering, windows: View, matrices: View, rank: int) -> View:
    """The products of windows and `matrices_of` their filters, as `[group, batch, *positions, output]`."""
    group, left = len(windows.shape) - 1, _split_channels(lowering, windows, matrices.shape[0])
    return lowering.product(left.axes([group, *range(group), group + 1]), matrices, rank - 1)


def with_groups_joined(lowering: Lowering, stacked: View) -> View:
    groups, *pixels, outputs = stacked.shape
    rank = len(pixels) + 1
    return lowering.reshape(stacked.axes([*range(1, rank), 0, rank]), (*pixels, groups * outputs))


def _filtered(lowering: Lowering, windows: View, filters: View, groups: int) -> View:
    if filters.dtype.kind != "f" or (filters.shape[-2] == 1 and groups > 1):
        return _filtered_by_folding(lowering, windows, filters, groups)
    matrices = matrices_of(lowering, filters, groups)
    return with_groups_joined(lowering, by_group(lowering, windows, matrices, len(filters.shape)))


def _filtered_by_folding(lowering: Lowering, windows: View, filters: View, groups: int) -> View:
    """Folds both as `[batch, *positions, group, output, *window, input]`."""
    rank, (*window, inputs, outputs) = len(filters.shape), filters.shape
    group = len(windows.shape) - 1
    left = _split_channels(lowering, windows, groups)
    left = left.axes([*range(rank - 1), group, *range(rank - 1, group), group + 1])
    left = left.inserted(rank, outputs // groups)
    split = lowering.reshape(filters, (*window, inputs, groups, outputs // groups))
    right = lowering.broadcast(split.axes([rank - 1, rank, *range(rank - 1)]), left.shape)
    result = lowering.fold("add", rank + 1, left, right)
    return lowering.reshape(result, (*result.shape[: rank - 1], outputs))


def convolved(lowering: Lowering, op: Op, x: View, filters: View, groups: int) -> View:
    image = _padded(lowering, x, op.attributes["padding"])
    return _filtered(lowering, windows_of(op, image, filters.shape[:-2]), filters, groups)


@rule("conv", accepts=has_fixed_filters)
def _conv(lowering: Lowering, op: Op) -> View:
    return convolved(lowering, op, *image_and_filters(lowering, op), op.attributes["groups"])


def _has_few_phases(op: Op) -> bool:
    return has_fixed_filters(op) and math.prod(op.attributes["strides"]) <= MAX_PHASES


@rule("conv_transpose", accepts=_has_few_phases)
def _conv_transpose(lowering: Lowering, op: Op) -> View:
    """The results at each place within a stride come from their own taps, so no zeros are multiplied."""
    (x, filters), known = image_and_filters(lowering, op), op.operands[1].constant
    strides, dilations = op.attributes["strides"], op.attributes["dilations"]
    window: Any = filters.shape[:-2]
    for size in x.shape[1:-1]:
        lowering.conditions.require_at_most(1, size)
    spans = [(taps - 1) * dilation for taps, dilation in zip(window, dilations)]
    margins = [span // stride for span, stride in zip(spans, strides)]
    padded = _padded(lowering, x, [(margin, margin) for margin in margins])
    whole = new_view(x.dtype, (x.shape[0], *op.result.shape[1:]))

    for phases in itertools.product(*map(range, strides)):
        target, image, own, picks, gaps = whole, padded, filters, [], []
        for axis, (phase, stride, dilation) in enumerate(zip(phases, strides, dilations)):
            count = x.shape[axis + 1] + (spans[axis] - phase) // stride
            target = target.sliced(axis + 1, phase, count, stride)
            # The last tap meets the earliest pixel.
            taps = [tap for tap in reversed(range(window[axis])) if tap * dilation % stride == phase]
            common, first = math.gcd(stride, dilation), taps[0] if taps else 0
            image = image.sliced(axis + 1, margins[axis] - first * dilation // stride, count)
            own = own.sliced(axis, first, len(taps), -stride // common)
            picks.append(taps)
            gaps.append(dilation // common)
        if 0 in target.shape:
            continue
        if not all(picks):
            lowering.copy(scalar(0, x.dtype), target)
            continue
        if known is not None:
            own = constant(known[np.ix_(*picks)])
        windows = _windows(image, target.shape[1:-1], own.shape[:-2], [1] * len(gaps), gaps)
        lowering.copy(_filtered(lowering, windows, own, op.attributes["groups"]), target)
    return whole


def pooled(lowering: Lowering, op: Op, x: View) -> View:
    combine = POOLS[op.attributes["reduce"]]
    image = _padded(lowering, x, op.attributes["padding"], identity(combine, x.dtype))
    windows, rank = windows_of(op, image, op.attributes["window"]), len(image.shape)
    last = len(windows.shape) - 1
    return lowering.fold(combine, rank, windows.axes([*range(rank - 1), last, *range(rank - 1, last)]))


@rule("pool")
def _pool(lowering: Lowering, op: Op) -> View:
    return pooled(lowering, op, lowering.view(op.operands[0]))
