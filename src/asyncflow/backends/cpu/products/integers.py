"""Lowers products of bytes by constant weights to the integer tiles, and rescales their sums.

Processors multiply four pairs of bytes in one step, or two pairs of int16. Bytes are multiplied as they are,
and the zero points' shares of each sum are taken off afterwards:

    sum((x - zero) * (w - offset)) = sum(x * w) - zero * sum(w - offset) - offset * sum(x)
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.tiles import PAIRS, QUADS, quad_weights
from asyncflow.ir import Array, Op, Size
from asyncflow.ir.dtypes import INT16, INT32, UINT8
from asyncflow.loops.lowering import Lowering, constant, scalar
from asyncflow.loops.rules import quantised
from asyncflow.loops.rules.products import stacked
from asyncflow.loops.views import View, strides_of


class Factors(NamedTuple):
    """A product of `elements - zero` by `weights - offset`. The elements are unsigned bytes, or int16."""

    elements: View
    zero: View  # Of the elements' dtype.
    weights: Array  # With columns last.
    offset: Array | None = None

    @property
    def per_lane(self) -> int:
        return INT32.itemsize // self.elements.dtype.itemsize

    def in_whole_lanes(self, lowering: Lowering, margins: list[tuple[int, int]]) -> "Factors":
        """With the zero point in the margins of all axes but the last, which is filled up with zeros."""
        spare = -self.weights.shape[-2] % self.per_lane
        elements = self.elements
        if spare and self.weights.shape[-2] < self.per_lane and elements.strides[-1] != 1:
            elements = self._planes_joined(lowering, margins)
        else:
            elements = lowering.padded(elements, self.zero, [*margins, (0, spare)])
        if not spare:
            return self._replace(elements=elements)
        weights = np.insert(self.weights, [self.weights.shape[-2]] * spare, 0, -2)
        if self.offset is not None:
            weights[..., -spare:, :] = self.offset
        return self._replace(elements=elements, weights=weights)

    def _planes_joined(self, lowering: Lowering, margins: list[tuple[int, int]]) -> View:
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

        planes = [self.elements.sliced(rank, at, 1).axes(range(rank)) for at in range(self.weights.shape[-2])]
        filled = joined([*planes, *[zero] * (self.per_lane - len(planes))])
        lanes = lowering.padded(filled, joined([zero] * self.per_lane), margins)
        lanes, shape = lanes if lanes.is_whole else lowering.copied(lanes), (*lanes.shape, self.per_lane)
        return View(lanes.buffer, dtype, shape, strides_of(shape))

    def lanes(self, lowering: Lowering) -> View:
        """The elements, with the neighbours along the last axis that fill 32 bits as one."""
        is_whole = self.elements.is_whole or self.elements.memory.dtype == QUADS
        whole = self.elements if is_whole else lowering.copied(self.elements)
        shape = (*whole.shape[:-1], whole.shape[-1] // self.per_lane)
        return View(whole.buffer, QUADS if whole.dtype == UINT8 else PAIRS, shape, strides_of(shape))

    def row_sums(self, lowering: Lowering) -> View:
        return lowering.reduce("add", lowering.cast(self.elements, INT32))

    def corrected(
        self, lowering: Lowering, sums: View, summed: tuple[int, ...], row_sums: View | None
    ) -> View:
        """The product, given that of the elements by the weights, and with an offset, each row's sum."""
        sums = lowering.cast(sums, INT32)
        totals = self.weights.sum(summed, INT32, keepdims=True)
        if self.offset is not None:
            assert row_sums is not None
            totals -= self.offset * np.int32(self.weights.size // totals.size)
            excess = lowering.apply(
                "multiply", INT32, row_sums.inserted(len(row_sums.shape), 1), constant(self.offset)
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


def factors_of(
    lowering: Lowering, op: Op, x: View, weights: Array, may_offset: bool = True
) -> Factors | None:
    """The form in which to multiply `x` by `known_weights`, or None if floats are faster."""
    cpu, (_, stored, zero, offset) = current_processor(), op.operands
    allowed = quad_weights(cpu)
    fits = int(weights.min()) in allowed and int(weights.max()) in allowed
    if fits or (may_offset and len(allowed) == 256):
        as_bytes = Factors(
            quantised.unsigned(lowering, x), quantised.unsigned(lowering, lowering.view(zero)), weights
        )
        if fits:
            return as_bytes
        assert offset.constant is not None
        middle = np.asarray(np.iinfo(stored.dtype).min + 128 - offset.constant.astype(INT32))
        return as_bytes._replace(weights=(weights - middle).astype(np.int8), offset=np.asarray(-middle))
    if cpu.has("avx2"):
        return Factors(quantised.centred(lowering, x, zero, INT16), scalar(0, INT16), weights)
    return None


@RULES.rule("integer_matmul", accepts=quantised.has_plain_zeros)
def _integer_matmul(lowering: Lowering, op: Op) -> View:
    x, known = lowering.view(op.operands[0]), quantised.known_weights(op)
    if known is None or known.shape[-1] == 1:
        return quantised.multiplied_in_floats(lowering, op)
    depth: Size = known.shape[-2]
    lowering.conditions.require_equal(x.shape[-1], depth)
    if (factors := factors_of(lowering, op, x.laid_out((*x.shape[:-1], depth), x.strides), known)) is None:
        return quantised.multiplied_in_floats(lowering, op)
    factors = factors.in_whole_lanes(lowering, [(0, 0)] * (len(x.shape) - 1))
    row_sums = None if factors.offset is None else factors.row_sums(lowering)
    _, weights = stacked(lowering, factors.elements, constant(factors.weights))
    lanes = factors.lanes(lowering)
    lanes = lowering.broadcast(lanes, (*weights.shape[:-2], *lanes.shape[-2:]))
    return factors.corrected(lowering, lowering.product(lanes, weights, 1), (-2,), row_sums)


@RULES.rule("rescale")
def _rescale(lowering: Lowering, op: Op) -> View:
    """In lanes of 32 bits, for the multipliers and shifts that models have. No step can overflow."""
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
