"""Lowers products of bytes by constant weights to the integer tiles, and rescales their sums.

Processors multiply four pairs of bytes in one step, or two pairs of int16. Bytes are multiplied as they are,
and the zero points' shares of each sum are taken off afterwards:

    sum((x - zero) * (w - offset)) = sum(x * w) - zero * sum(w - offset) - offset * sum(x)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.machine.memory import Pool, fill_panels
from asyncflow.backends.cpu.processor import Processor, current_processor
from asyncflow.backends.cpu.products.tasks import packed_view
from asyncflow.backends.cpu.products.tiles import IN_LANES, PAIRS, QUADS, panel_width, quad_weights
from asyncflow.ir import Array, DType, Op
from asyncflow.ir.dtypes import INT16, INT32
from asyncflow.loops.lowering import Lowering, constant, scalar
from asyncflow.loops.rules import quantised
from asyncflow.loops.rules.products import stacked
from asyncflow.loops.views import View, strides_of
from asyncflow.ops.rules import ints
from asyncflow.passes.encoding import Panels


class Weights(NamedTuple):
    """Weights less their zero point, as `steps - offset`, with columns last."""

    lane: DType
    steps: View  # With rows that stand for zeros after the last channel, to fill a lane.
    offset: Array | None
    totals: Array  # Of each column of `steps - offset`.


def in_lanes(op: Op, known: Array, may_offset: bool = True) -> Weights | None:
    """The form in which to multiply by `known_weights`, or None if floats are faster."""
    cpu, (_, stored, _, zero) = current_processor(), op.operands
    allowed, lane, steps, offset = quad_weights(cpu), QUADS, known, None
    if int(known.min()) not in allowed or int(known.max()) not in allowed:
        if may_offset and len(allowed) == 256:
            assert zero.constant is not None
            offset = np.asarray(zero.constant.astype(INT32) - (np.iinfo(stored.dtype).min + 128))
            steps = (known + offset.astype(INT16)).astype(np.int8)
        elif cpu.has("avx2"):
            lane = PAIRS
        else:
            return None
    if spare := -known.shape[-2] % IN_LANES[lane][0]:
        steps = np.insert(steps, [known.shape[-2]] * spare, 0, -2)
        steps[..., -spare:, :] = 0 if offset is None else offset
    summed = (-2,) if op.name == "integer_matmul" else tuple(range(known.ndim - 1))
    return Weights(lane, constant(steps), offset, known.sum(summed, INT32, keepdims=True))


@dataclass(frozen=True, eq=False, repr=False)
class IntegerPanels:
    """A loaded program's weights, as `in_lanes` gives them on that processor."""

    words: Array
    shape: tuple[int, ...]
    dtype: DType
    zero: Array
    weights: Weights
    cpu: Processor

    @classmethod
    def of(cls, op: Op, stored: Array, pool: Pool) -> "IntegerPanels | None":
        zero, cpu = op.operands[3].constant, current_processor()
        if zero is None or (weights := in_lanes(op, quantised.less_zero(stored, zero))) is None:
            return None
        lanes = IN_LANES[weights.lane][1](weights.steps.elements().reshape(-1, stored.shape[-1]))
        fill_panels(words := pool.panels(lanes.shape, panel_width(cpu, INT32), weights.lane), lanes)
        packed = weights._replace(steps=packed_view(words, weights.steps.shape))
        return cls(words, stored.shape, stored.dtype, zero, packed, cpu)

    def widened(self) -> Array:
        (lane, steps, offset, _), lines = self.weights, self.words.shape[1]
        lanes = Panels(self.words, (lines, self.shape[-1])).widened()[..., None]
        rows = lanes.view(np.int8 if lane == QUADS else INT16).swapaxes(1, 2).reshape(ints(steps.shape))
        # Bytes wrap round to the right value.
        shift = self.zero if offset is None else self.zero - offset
        return np.asarray(rows[..., : self.shape[-2], :].astype(self.dtype) + shift.astype(self.dtype))


class Factors(NamedTuple):
    """A product of `elements - zero` by weights. The elements are unsigned bytes, or int16."""

    elements: View
    zero: View  # Of the elements' dtype.
    weights: Weights

    @classmethod
    def of(cls, lowering: Lowering, op: Op, x: View, weights: Weights) -> "Factors":
        """With the zero point in a convolution's padding, and after the last channel to fill a lane."""
        zero, channels = op.operands[2], x.shape[-1]
        if weights.lane == QUADS:
            own = cls(
                quantised.unsigned(lowering, x), quantised.unsigned(lowering, lowering.view(zero)), weights
            )
        else:
            own = cls(quantised.centred(lowering, x, zero, INT16), scalar(0, INT16), weights)
        assert isinstance(channels, int)
        margins = [(0, 0), *op.attributes.get("padding", [(0, 0)] * (len(x.shape) - 2))]
        if channels < own.per_lane and own.elements.strides[-1] != 1:
            return own._replace(elements=own._planes_joined(lowering, margins, channels))
        margins.append((0, -channels % own.per_lane))
        return own._replace(elements=lowering.padded(own.elements, own.zero, margins))

    @property
    def per_lane(self) -> int:
        return INT32.itemsize // self.elements.dtype.itemsize

    def _planes_joined(self, lowering: Lowering, margins: list[tuple[int, int]], colours: int) -> View:
        """A picture's colours, which lie in planes, are moved into lanes by whole vectors."""
        dtype, rank = self.elements.dtype, len(margins)
        bits, unsigned = 8 * dtype.itemsize, np.dtype(f"u{dtype.itemsize}")
        zero = self.zero.axes(range(rank)) if self.zero.shape else self.zero

        def joined(planes: list[View]) -> View:
            parts = (lowering.cast(lowering.cast(plane, unsigned), QUADS) for plane in planes)
            moved = (
                lowering.apply("left_shift", QUADS, x, quantised.literal(bits * at, QUADS))
                for at, x in enumerate(parts)
            )
            return reduce(partial(lowering.apply, "bitwise_or", QUADS), moved)

        planes = [self.elements.sliced(rank, at, 1).axes(range(rank)) for at in range(colours)]
        filled = joined([*planes, *[zero] * (self.per_lane - len(planes))])
        lanes = lowering.padded(filled, joined([zero] * self.per_lane), margins)
        lanes, shape = lanes if lanes.is_whole else lowering.copied(lanes), (*lanes.shape, self.per_lane)
        return View(lanes.buffer, dtype, shape, strides_of(shape))

    def lanes(self, lowering: Lowering) -> View:
        """The elements, with the neighbours along the last axis that fill 32 bits as one."""
        is_whole = self.elements.is_whole or self.elements.memory.dtype == QUADS
        whole = self.elements if is_whole else lowering.copied(self.elements)
        shape = (*whole.shape[:-1], whole.shape[-1] // self.per_lane)
        return View(whole.buffer, self.weights.lane, shape, strides_of(shape))

    def row_sums(self, lowering: Lowering) -> View:
        return lowering.reduce("add", lowering.cast(self.elements, INT32))

    def corrected(self, lowering: Lowering, sums: View, row_sums: View | None) -> View:
        """The product, given that of the elements by the steps, and with an offset, each row's sum."""
        sums, (_, _, offset, totals) = lowering.cast(sums, INT32), self.weights
        if offset is not None:
            assert row_sums is not None
            excess = lowering.apply(
                "multiply", INT32, row_sums.inserted(len(row_sums.shape), 1), constant(offset)
            )
            sums = lowering.apply("subtract", INT32, sums, excess)
        if self.zero.is_fixed:
            return _plus_constant(lowering, sums, -totals * self.zero.elements().astype(INT32))
        excess = lowering.apply("multiply", INT32, constant(totals), lowering.cast(self.zero, INT32))
        return lowering.apply("subtract", INT32, sums, excess)


def _plus_constant(lowering: Lowering, x: View, addend: Array) -> View:
    """Integers add up in any order, so a layer's bias joins the correction of its sums."""
    if (earlier := lowering.forms.get(("addend", x))) is not None:
        x, addend = lowering.forms["augend", x], addend + earlier.elements()
    if not addend.any() and lowering.common_shape(x.shape, addend.shape) == x.shape:
        return x
    total = lowering.apply("add", INT32, x, known := constant(addend))
    lowering.forms.update({("augend", total): x, ("addend", total): known})
    return total


def _shifted(lowering: Lowering, upper: View, count: Array, zero: int = 0) -> View:
    """Divides by `2**count` with halves rounded up, and adds the zero point."""
    nudge = np.asarray((2 * zero + 1) << count - 1, INT32)
    nudged = lowering.apply("add", INT32, upper, constant(nudge))
    return lowering.apply("short_right_shift", INT32, nudged, constant(count))


_ADD = RULES["add"]


@RULES.rule("add", accepts=_ADD.accepts)
def _add(lowering: Lowering, op: Op) -> View | Sequence[View]:
    x, known = lowering.view(op.operands[0]), op.operands[1].constant
    if known is not None and known.ndim <= 1 and ("addend", x) in lowering.forms:
        return _plus_constant(lowering, x, known)
    if known is not None and known.ndim == 0 and ("upper", x) in lowering.forms:
        # A zero point joins the rounding, unless that could overflow.
        count = lowering.forms["count", x].elements()
        if abs(int(known)) + 1 << int(count.max()) < 2**30:
            return _shifted(lowering, lowering.forms["upper", x], count, int(known))
    return _ADD.lower(lowering, op)


def multiplied(lowering: Lowering, op: Op, weights: Weights) -> View:
    x, depth = lowering.view(op.operands[0]), op.operands[1].shape[-2]
    lowering.conditions.require_equal(x.shape[-1], depth)
    factors = Factors.of(lowering, op, x.laid_out((*x.shape[:-1], depth), x.strides), weights)
    row_sums = None if weights.offset is None else factors.row_sums(lowering)
    _, steps = stacked(lowering, factors.elements, weights.steps)
    lanes = factors.lanes(lowering)
    lanes = lowering.broadcast(lanes, (*steps.shape[:-2], *lanes.shape[-2:]))
    return factors.corrected(lowering, lowering.product(lanes, steps, 1), row_sums)


@RULES.rule("integer_matmul", accepts=quantised.has_plain_zeros)
def _integer_matmul(lowering: Lowering, op: Op) -> View:
    known = quantised.known_weights(op)
    weights = None if known is None or known.shape[-1] == 1 else in_lanes(op, known)
    return multiplied(lowering, op, weights) if weights else quantised.multiplied_in_floats(lowering, op)


@RULES.rule("rescale")
def _rescale(lowering: Lowering, op: Op) -> View:
    """In lanes of 32 bits, for the multipliers and shifts that models have. No step can overflow.

    The op rounds the product at bit 31, and that at bit `count`. Adding the second half could overflow, so
    the shift is by one bit less, and the half is then a 1. Taking 1 from a negative number first rounds its
    halves away from zero.
    """
    x, multiplier, shift = op.operands
    if multiplier.constant is None or shift.constant is None or multiplier.constant.min() < 0:
        return quantised.rescaled(lowering, op)
    count, one = np.asarray(shift.constant & 31), quantised.literal(1, INT32)
    if not count.all() and count.ndim:
        return quantised.rescaled(lowering, op)
    if op.attributes.get("halves_up") and count.min() > 1:
        # Both roundings are then sums, and the low half of the product is needed for the first alone.
        upper = lowering.apply("upper_product", INT32, lowering.view(x), lowering.view(multiplier))
        result = _shifted(lowering, upper, count := np.asarray(count - 1))
        lowering.forms.update({("upper", result): upper, ("count", result): constant(count)})
        return result
    high = lowering.apply("high_product", INT32, lowering.view(x), lowering.view(multiplier))
    if not count.any():
        return high
    if not op.attributes.get("halves_up"):
        signs = lowering.apply("right_shift", INT32, high, quantised.literal(31, INT32))
        high = lowering.apply("add", INT32, high, signs)
    halves = lowering.apply("short_right_shift", INT32, high, constant(np.asarray(count - 1)))
    return lowering.apply("right_shift", INT32, lowering.apply("add", INT32, halves, one), one)
