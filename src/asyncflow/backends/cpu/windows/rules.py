"""Rules for convolution and pooling.

In general, the windows are a view of a padded image, which is multiplied by the filters or folded.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.backends.cpu.processor import current_target
from asyncflow.backends.cpu.products.integers import Narrow, in_lanes, is_finite, narrowed
from asyncflow.backends.cpu.products.kernel import MAX_SEGMENTS
from asyncflow.backends.cpu.products.rules import product
from asyncflow.backends.cpu.products.tiles import panel_width
from asyncflow.backends.cpu.rows.arithmetic import identity
from asyncflow.backends.cpu.windows import depthwise_tasks as depthwise
from asyncflow.backends.cpu.windows import winograd_tasks as winograd
from asyncflow.ir import BOOL, Array, Op, Shape, Size
from asyncflow.loops.lowering import Lowering, constant, rule, scalar
from asyncflow.loops.views import View, count_of, new_view

# A transposed convolution is a convolution for each place within a stride.
MAX_PHASES = 64


def _windows(x: View, counts: Sequence[Size], window: Shape, strides: Any, dilations: Any) -> View:
    """A padded image as `[batch, *positions, *window, channels]`."""
    pitches = x.strides[1:-1]
    steps = [step * pitch for each in (strides, dilations) for step, pitch in zip(each, pitches)]
    return x.laid_out((x.shape[0], *counts, *window, x.shape[-1]), (x.strides[0], *steps, x.strides[-1]))


def windows_of(op: Op, x: View, window: Shape) -> View:
    return _windows(x, op.result.shape[1:-1], window, op.attributes["strides"], op.attributes["dilations"])


def _padded(lowering: Lowering, x: View, padding: Sequence[tuple[int, int]], fill: float = 0) -> View:
    padded = lowering.padded(x, scalar(fill, x.dtype), [(0, 0), *padding, (0, 0)])
    return lowering.with_adjacent_columns(padded)


def _has_fixed_filters(op: Op) -> bool:
    shape: Sequence[object] = op.operands[1].shape
    sizes = [size for size in shape if isinstance(size, int)]
    return len(sizes) == len(shape) and math.prod(sizes[:-2]) <= MAX_SEGMENTS and op.result.dtype.kind != "b"


def _operands(lowering: Lowering, op: Op) -> tuple[View, View]:
    x, filters = map(lowering.view, op.operands)
    channels = filters.shape[-2] * op.attributes["groups"]
    lowering.assembler.require_equal(x.shape[-1], channels)
    return x.laid_out((*x.shape[:-1], channels), x.strides), lowering.in_memory(filters)


def _matrices(lowering: Lowering, filters: View, groups: int) -> View:
    """`[group, depth, outputs]`."""
    shape = count_of(filters.shape[:-1]), groups, filters.shape[-1] // groups
    return lowering.reshape(filters, shape).axes([1, 0, 2])


def _by_group(lowering: Lowering, windows: View, groups: int) -> View:
    return lowering.reshape(windows, (*windows.shape[:-1], groups, windows.shape[-1] // groups))


def _filtered(
    lowering: Lowering, windows: View, filters: View, groups: int, narrow: Narrow | None = None
) -> View:
    rank, (inputs, outputs) = len(filters.shape), filters.shape[-2:]
    if not (narrow or (filters.dtype.kind == "f" and (inputs != 1 or groups == 1))):
        return filtered_by_folding(lowering, windows, filters, groups)
    group = len(windows.shape) - 1
    left = _by_group(lowering, windows, groups).axes([group, *range(group), group + 1])
    matrices = _matrices(lowering, filters, groups)
    stacked = product(lowering, left, matrices, rank - 1)
    if narrow:
        stacked = narrow.corrected(lowering, stacked, matrices)
    result = lowering.cast(stacked, filters.dtype).axes([*range(1, rank), 0, rank])
    return lowering.reshape(result, (*result.shape[: rank - 1], outputs))


def filtered_by_folding(lowering: Lowering, windows: View, filters: View, groups: int) -> View:
    """Folds both as `[batch, *positions, group, output, *window, input]`."""
    rank, (*window, inputs, outputs) = len(filters.shape), filters.shape
    group = len(windows.shape) - 1
    left = _by_group(lowering, windows, groups)
    left = left.axes([*range(rank - 1), group, *range(rank - 1, group), group + 1])
    left = left.inserted(rank, outputs // groups)
    split = lowering.reshape(filters, (*window, inputs, groups, outputs // groups))
    right = lowering.broadcast(split.axes([rank - 1, rank, *range(rank - 1)]), left.shape)
    result = lowering.fold("add", rank + 1, left, right)
    return lowering.reshape(result, (*result.shape[: rank - 1], outputs))


def _merged_groups(filters: Array, groups: int) -> tuple[Array, int]:
    """Neighbouring groups as one, with zeros between them, until they fill the width of a tile."""
    *window, inputs, outputs = filters.shape
    most = panel_width(current_target(), filters.dtype) * groups // outputs
    merged = max((count for count in range(1, most + 1) if groups % count == 0), default=1)
    if merged == 1:
        return filters, groups
    owner = np.arange(outputs) // (outputs // groups) % merged
    blocks = np.where(np.arange(merged)[:, None, None] == owner, filters[..., None, :, :], 0)
    return blocks.reshape(*window, merged * inputs, outputs), groups // merged


@rule("conv", accepts=_has_fixed_filters)
def _conv(lowering: Lowering, op: Op) -> View:
    (x, filters), groups, padding = _operands(lowering, op), op.attributes["groups"], op.attributes["padding"]
    if winograd.suits(op, filters):
        return winograd.convolved(lowering, op, x, filters)
    # That kernel leaves the padding out, which is right unless a zero there would meet an infinity.
    if (
        filters.shape[-2:] == (1, groups)
        and depthwise.suits(op, x)
        and filters.is_whole
        and is_finite(filters)
    ):
        return depthwise.combined(lowering, op, x, "add", filters)
    known = op.operands[1].constant
    if known is not None and groups > 1 and known.shape[-2] > 1 and x.dtype.kind == "f":
        known, groups = _merged_groups(known, groups)
        filters = constant(known)
    is_padded = any(map(any, padding))
    if narrow := narrowed(lowering, x, _matrices(lowering, filters, groups), filters.shape[-2], is_padded):
        image = narrow.elements
        if is_padded:
            image = lowering.padded(image, narrow.padding(lowering), [(0, 0), *padding, (0, 0)])
        image = in_lanes(lowering, image)
    else:
        image = _padded(lowering, x, padding)
    result = _filtered(lowering, windows_of(op, image, filters.shape[:-2]), filters, groups, narrow)
    if groups != op.attributes["groups"]:
        # The zeros would carry one group's NaN or infinity into its neighbours.
        lowering.require(lowering.apply("isfinite", BOOL, result))
    return result


def _has_few_phases(op: Op) -> bool:
    return _has_fixed_filters(op) and math.prod(op.attributes["strides"]) <= MAX_PHASES


@rule("conv_transpose", accepts=_has_few_phases)
def _conv_transpose(lowering: Lowering, op: Op) -> View:
    """The results at each place within a stride come from their own taps, so no zeros are multiplied."""
    (x, filters), known = _operands(lowering, op), op.operands[1].constant
    strides, dilations = op.attributes["strides"], op.attributes["dilations"]
    window: Any = filters.shape[:-2]
    for size in x.shape[1:-1]:
        lowering.assembler.require_at_most(1, size)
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


@rule("pool")
def _pool(lowering: Lowering, op: Op) -> View:
    x, combine = lowering.view(op.operands[0]), "maximum" if op.attributes["reduce"] == "max" else "add"
    if depthwise.suits(op, x):
        return depthwise.combined(lowering, op, x, combine)
    image = _padded(lowering, x, op.attributes["padding"], identity(combine, x.dtype))
    return pooled_by_folding(lowering, op, image, combine)


def pooled_by_folding(lowering: Lowering, op: Op, padded: View, combine: str) -> View:
    windows, rank = windows_of(op, padded, op.attributes["window"]), len(padded.shape)
    last = len(windows.shape) - 1
    return lowering.fold(combine, rank, windows.axes([*range(rank - 1), last, *range(rank - 1, last)]))
