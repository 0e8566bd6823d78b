"""Lowers the products of small whole numbers that `passes.rewrite.quantisation` has found.

Processors multiply two pairs of int16 in one step, or four pairs of bytes. Bytes are multiplied as they are,
and their zero's share of each sum is taken off afterwards.
"""

from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.tiles import PAIRS, QUADS, quad_weights
from asyncflow.ir import BOOL, Op, Size
from asyncflow.ir.dtypes import INT16, INT32, UINT8
from asyncflow.loops.lowering import Lowering, constant, scalar
from asyncflow.loops.rules.products import multiplied, stacked
from asyncflow.loops.views import View, strides_of


class Narrow(NamedTuple):
    """An array as `elements - zero`: int16 with a zero of 0, or unsigned bytes."""

    elements: View
    zero: View  # An int32.

    def padding(self, lowering: Lowering) -> View:
        """The element that stands for 0."""
        fill = lowering.cast(self.zero, self.elements.dtype)
        if fill.dtype == UINT8:
            lowering.require(lowering.apply("equal", BOOL, lowering.cast(fill, INT32), self.zero))
        return fill

    def corrected(self, lowering: Lowering, sums: View, weights: View) -> View:
        """The product with `weights`, in their dtype, given that of the elements."""
        sums, stack = lowering.cast(sums, INT32), len(weights.shape) - 2
        if self.elements.dtype == UINT8:
            totals = constant(weights.once(stack).elements().sum(-2, np.float64).astype(INT32))
            excess = lowering.apply("multiply", INT32, totals, self.zero)
            excess = excess.inserted(stack, *[1] * (len(sums.shape) - stack - 1))
            sums = lowering.apply("subtract", INT32, sums, excess)
        return lowering.cast(sums, weights.dtype)


def centred(lowering: Lowering, op: Op, x: View) -> View:
    """The left factor, in the weights' dtype."""
    x, zero = lowering.cast(x, op.result.dtype), op.operands[2]
    return x if zero.constant == 0 else lowering.apply("subtract", x.dtype, x, lowering.view(zero))


def narrowed(
    lowering: Lowering, op: Op, x: View, weights: View, run: Size, is_padded: bool = False
) -> Narrow | None:
    """The form in which to multiply `x`, which has runs of that many elements. `weights` has columns last."""
    if run % 2 != 0 or not (weights.dtype == INT32 or current_processor().has("avx2")):
        return None
    allowed, known = quad_weights(current_processor()), weights.once(len(weights.shape) - 2).elements()
    if x.dtype.itemsize == 1 and run % 4 == 0 and int(known.min()) in allowed and int(known.max()) in allowed:
        lowest, zero = int(np.iinfo(x.dtype).min), lowering.view(op.operands[2])
        if not (is_padded and zero.is_fixed) or lowest <= zero.elements() <= lowest + 255:
            if lowest:
                x = lowering.apply("add", UINT8, lowering.cast(x, UINT8), scalar(-lowest, UINT8))
            if zero.is_fixed:
                return Narrow(x, scalar(int(zero.elements()) - lowest, INT32))
            zero = lowering.cast(zero, INT32)
            return Narrow(
                x, lowering.apply("subtract", INT32, zero, scalar(lowest, INT32)) if lowest else zero
            )
    return Narrow(lowering.cast(centred(lowering, op, x), INT16), scalar(0, INT32))


def in_lanes(lowering: Lowering, elements: View) -> View:
    """With the neighbours along the last axis that fill 32 bits as one element."""
    whole = elements if elements.is_whole else lowering.copied(elements)
    lane = QUADS if elements.dtype == UINT8 else PAIRS
    shape = (*whole.shape[:-1], whole.shape[-1] // (lane.itemsize // whole.dtype.itemsize))
    return View(whole.buffer, lane, shape, strides_of(shape))


@RULES.rule("integer_matmul")
def _integer_matmul(lowering: Lowering, op: Op) -> View:
    x, weights = stacked(lowering, *map(lowering.view, op.operands[:2]))
    if weights.shape[-1] == 1 or not (narrow := narrowed(lowering, op, x, weights, x.shape[-1])):
        return multiplied(lowering, centred(lowering, op, x), weights)
    lanes = in_lanes(lowering, narrow.elements)
    lanes = lowering.broadcast(lanes, (*weights.shape[:-2], *lanes.shape[-2:]))
    return narrow.corrected(lowering, lowering.product(lanes, weights, 1), weights)
