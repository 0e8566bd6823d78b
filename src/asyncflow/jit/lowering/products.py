"""Rules for matrix products, convolution and pooling."""

import math
from collections.abc import Sequence

import numpy as np

from asyncflow.ir import Op, Shape
from asyncflow.jit.kernels.arithmetic import identity
from asyncflow.jit.kernels.products import MAX_SEGMENTS
from asyncflow.jit.lowering.context import Lowering, rule, scalar
from asyncflow.jit.lowering.elementwise import bound_of
from asyncflow.jit.lowering.reductions import reduced
from asyncflow.jit.native.values import INT16, INT32
from asyncflow.jit.nodes import Node
from asyncflow.jit.views import View, count_of, new_view, strides_of


def product(lowering: Lowering, left: View, right: View, rows: int) -> View:
    """`[*stack, *rows, *depth]` by `[*stack, depth, columns]`, where there are that many axes of rows."""
    stack = len(right.shape) - 2
    lowering.assembler.require_at_most(1, right.shape[-2])
    target = new_view(left.dtype, (*left.shape[: stack + rows], right.shape[-1]))
    if all(stride == 0 for _, stride in right.axes(range(stack)).runs):
        right = right.axes([stack, stack + 1])
    lowering.nodes.append(Node("product", target.shape, target, arrays=(left, right)))
    return target


def _fits_pairs(x: View, weights: View, depth: object) -> bool:
    """Whether an int32 product's operands fit int16, of which processors multiply two pairs at once."""
    is_constant = weights.buffer is not None and weights.buffer.constant is not None
    is_static = all(isinstance(size, int) for size in (*weights.shape, *weights.strides, weights.offset))
    if x.dtype != INT32 or not (is_constant and is_static and isinstance(depth, int) and depth % 2 == 0):
        return False
    return all(bound is not None and bound <= np.iinfo(INT16).max for bound in map(bound_of, (x, weights)))


def _as_pairs(x: View) -> View:
    """A whole int16 array, with each two neighbours along its last axis as one int32."""
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    return View(x.buffer, INT32, shape, strides_of(shape))


@rule("matmul", accepts=lambda op: op.result.dtype.kind != "b")
def _matmul(lowering: Lowering, op: Op) -> View:
    a, b = map(lowering.view, op.operands)
    lowering.assembler.require_equal(a.shape[-1], b.shape[-2])
    stack = lowering.common_shape(a.shape[:-2], b.shape[:-2])
    depth = b.shape[-2]
    a = a.laid_out((*a.shape[:-1], depth), a.strides)
    rank = len(stack) + 2
    b = lowering.broadcast(lowering.in_memory(b), (*stack, *b.shape[-2:]))
    columns = b.axes([*range(rank - 2), rank - 1, rank - 2])
    if b.shape[-1] == 1:
        return reduced(lowering, lowering.apply("multiply", a.dtype, a, columns), "add", [rank - 1])
    if _fits_pairs(a, b, depth):
        a = _as_pairs(lowering.copied(lowering.cast(a, INT16)))
    elif a.dtype.kind != "f":
        shape = (*stack, a.shape[-2], b.shape[-1], depth)
        factors = lowering.in_memory(a).inserted(len(a.shape) - 1, 1), columns.inserted(rank - 2, 1)
        return lowering.fold("add", rank, *(lowering.broadcast(factor, shape) for factor in factors))
    return product(
        lowering, lowering.broadcast(lowering.with_adjacent_columns(a), (*stack, *a.shape[-2:])), b, 1
    )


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
    weights = lowering.reshape(filters, (count_of(filters.shape[:-1]), groups, outputs)).axes([1, 0, 2])
    is_depthwise = inputs == 1 and groups > 1
    in_pairs = not is_depthwise and _fits_pairs(x, weights, inputs)
    if in_pairs:
        image = _padded(lowering, lowering.cast(x, INT16), op, 0)
        windows = _windows(_as_pairs(image if image.is_whole else lowering.copied(image)), op, window)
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
        result = stacked.axes([*range(1, rank), 0, rank])
    return lowering.reshape(result, (*result.shape[: rank - 1], filters.shape[-1]))


@rule("pool")
def _pool(lowering: Lowering, op: Op) -> View:
    x, combine = lowering.view(op.operands[0]), "maximum" if op.attributes["reduce"] == "max" else "add"
    windows = _windows(_padded(lowering, x, op, identity(combine, x.dtype)), op, op.attributes["window"])
    return lowering.fold(combine, len(x.shape), _window_last(windows, len(x.shape)))
