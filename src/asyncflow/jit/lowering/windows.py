"""Rules for convolution and pooling."""

import math
from collections.abc import Sequence

from asyncflow.ir import Op, Shape
from asyncflow.jit.kernels.arithmetic import identity
from asyncflow.jit.kernels.products import MAX_SEGMENTS
from asyncflow.jit.lowering import winograd
from asyncflow.jit.lowering.context import Lowering, rule, scalar
from asyncflow.jit.lowering.integers import as_pairs, fits_pairs
from asyncflow.jit.lowering.products import product
from asyncflow.jit.native.values import INT16
from asyncflow.jit.views import View, count_of


def _windows(x: View, op: Op, window: Shape) -> View:
    """A padded image as `[batch, *positions, *window, channels]`."""
    steps = x.strides[1:-1]
    strides = [stride * step for stride, step in zip(op.attributes["strides"], steps)]
    gaps = [dilation * step for dilation, step in zip(op.attributes["dilations"], steps)]
    shape = (x.shape[0], *op.result.shape[1:-1], *window, x.shape[-1])
    return x.laid_out(shape, (x.strides[0], *strides, *gaps, x.strides[-1]))


def _padded(lowering: Lowering, x: View, op: Op, fill: float) -> View:
    padded = lowering.padded(x, scalar(fill, x.dtype), [(0, 0), *op.attributes["padding"], (0, 0)])
    return lowering.with_adjacent_columns(padded)


def _window_last(windows: View, rank: int) -> View:
    """`[batch, *positions, channels, *window]`, for an image of that rank."""
    last = len(windows.shape) - 1
    return windows.axes([*range(rank - 1), last, *range(rank - 1, last)])


def _has_fixed_filters(op: Op) -> bool:
    shape: Sequence[object] = op.operands[1].shape
    sizes = [size for size in shape if isinstance(size, int)]
    return len(sizes) == len(shape) and math.prod(sizes[:-2]) <= MAX_SEGMENTS and op.result.dtype.kind != "b"


@rule("conv", accepts=_has_fixed_filters)
def _conv(lowering: Lowering, op: Op) -> View:
    x, filters = lowering.view(op.operands[0]), lowering.in_memory(lowering.view(op.operands[1]))
    groups, rank, window = op.attributes["groups"], len(x.shape), filters.shape[:-2]
    inputs, outputs = filters.shape[-2], filters.shape[-1] // groups
    lowering.assembler.require_equal(x.shape[-1], inputs * groups)
    x = x.laid_out((*x.shape[:-1], inputs * groups), x.strides)
    if winograd.suits(op, filters):
        return winograd.convolved(lowering, op, x, filters)
    weights = lowering.reshape(filters, (count_of(filters.shape[:-1]), groups, outputs)).axes([1, 0, 2])
    is_depthwise = inputs == 1 and groups > 1
    in_pairs = not is_depthwise and fits_pairs(x, weights, inputs)
    if in_pairs:
        image = _padded(lowering, lowering.cast(x, INT16), op, 0)
        windows = _windows(as_pairs(image if image.is_whole else lowering.copied(image)), op, window)
    else:
        windows = _windows(_padded(lowering, x, op, 0), op, window)
    grouped = lowering.reshape(windows, (*windows.shape[:-1], groups, windows.shape[-1] // groups))
    last = len(grouped.shape) - 1
    pixels, taps = range(rank - 1), range(rank - 1, last - 1)

    if is_depthwise or not (in_pairs or x.dtype.kind == "f"):
        left = grouped.axes([*pixels, last - 1, *taps, last]).inserted(rank, outputs)
        split = lowering.reshape(filters, (*window, inputs, groups, outputs))
        right = lowering.broadcast(split.axes([rank - 1, rank, *range(rank - 1)]), left.shape)
        result = lowering.fold("add", rank + 1, left, right)
    else:
        stacked = product(lowering, grouped.axes([last - 1, *pixels, *taps, last]), weights, rank - 1)
        result = lowering.cast(stacked, x.dtype).axes([*range(1, rank), 0, rank])
    return lowering.reshape(result, (*result.shape[: rank - 1], filters.shape[-1]))


@rule("pool")
def _pool(lowering: Lowering, op: Op) -> View:
    x, combine = lowering.view(op.operands[0]), "maximum" if op.attributes["reduce"] == "max" else "add"
    windows = _windows(_padded(lowering, x, op, identity(combine, x.dtype)), op, op.attributes["window"])
    return lowering.fold(combine, len(x.shape), _window_last(windows, len(x.shape)))
