"""Products of small whole numbers, as quantised models have.

Processors multiply two pairs of int16 in one step, or four pairs of bytes. Either is chosen only where bounds
on the operands show that no sum can saturate.
"""

from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm.values import INT16, INT32, UINT8
from asyncflow.backends.cpu.processor import current_target
from asyncflow.backends.cpu.products.lanes import PAIRS, QUADS, quad_weights
from asyncflow.ir import BOOL, Size
from asyncflow.loops.lowering import Lowering, constant, scalar
from asyncflow.loops.nodes import Node
from asyncflow.loops.views import View, strides_of

# A constant's first few elements nearly always show that it has fractions.
_SAMPLE = 64


def is_finite(view: View) -> bool:
    """Whether it is known to hold no NaN or infinity."""
    known = None if view.buffer is None else view.buffer.constant
    return view.dtype.kind != "f" or (known is not None and bool(np.isfinite(known).all()))


def whole_bound(view: View) -> int | None:
    """How far from zero the elements can be, if they are known to be whole numbers within a bound."""
    if view.dtype.itemsize == 1:
        return 255
    if view.buffer is None:
        return None
    known = view.buffer.constant
    if known is not None and view.buffer.bound is None and known.size:
        parts = (known.flat[:_SAMPLE], known) if known.dtype.kind == "f" else ()
        if all(np.isfinite(part).all() and (np.rint(part) == part).all() for part in parts):
            view.buffer.bound = max(int(known.max()), -int(known.min()))
    return view.buffer.bound


def bounded(result: View, *parts: View) -> View:
    """Notes the bound of a result that is a sum, a difference or a cast of these parts."""
    if result.dtype.kind not in "if" or result.buffer is None:
        return result
    total = 0
    # Constants are looked through only if the others have bounds.
    for part in sorted(parts, key=lambda part: part.is_fixed):
        if (bound := whole_bound(part)) is None:
            return result
        total += bound
    is_float = result.dtype.kind == "f"
    if total <= (2 ** np.finfo(result.dtype).nmant if is_float else np.iinfo(result.dtype).max):
        result.buffer.bound = total
    return result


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
        """The product with `weights`, given that of the elements."""
        sums, stack = lowering.cast(sums, INT32), len(weights.shape) - 2
        if self.elements.dtype == INT16:
            return sums
        totals = constant(weights.once(stack).elements().sum(-2, np.float64).astype(INT32))
        excess = lowering.apply("multiply", INT32, totals, self.zero)
        return lowering.apply(
            "subtract", INT32, sums, excess.inserted(stack, *[1] * (len(sums.shape) - stack - 1))
        )


def narrowed(lowering: Lowering, x: View, weights: View, run: Size, is_padded: bool = False) -> Narrow | None:
    """The form in which to multiply `x`, which has runs of that many elements. `weights` has columns last."""
    if run % 2 != 0 or not _fits_pairs(x, weights):
        return None
    allowed, known = quad_weights(current_target()), weights.once(len(weights.shape) - 2).elements()
    if run % 4 == 0 and int(known.min()) in allowed and int(known.max()) in allowed:
        found = _as_bytes(lowering, x, is_padded)
        if found is not None:
            return found
    return Narrow(lowering.cast(x, INT16), scalar(0, INT32))


def in_lanes(lowering: Lowering, elements: View) -> View:
    """With the neighbours along the last axis that fill 32 bits as one element."""
    whole = elements if elements.is_whole else lowering.copied(elements)
    lane = QUADS if elements.dtype == UINT8 else PAIRS
    shape = (*whole.shape[:-1], whole.shape[-1] // (lane.itemsize // whole.dtype.itemsize))
    return View(whole.buffer, lane, shape, strides_of(shape))


def _fits_pairs(x: View, weights: View) -> bool:
    depth, columns = weights.shape[-2:]
    if not (weights.is_fixed and isinstance(depth, int) and isinstance(columns, int)):
        return False
    if x.dtype != INT32 and not (x.dtype.kind == "f" and current_target().has("avx2")):
        return False
    if (left := whole_bound(x)) is None or (right := whole_bound(weights)) is None:
        return False
    # int32 wraps around in any case, but floats don't.
    largest_sum = 0 if x.dtype == INT32 else left * right * depth
    return max(left, right) <= np.iinfo(INT16).max and largest_sum <= np.iinfo(INT32).max


def _as_bytes(lowering: Lowering, x: View, is_padded: bool) -> Narrow | None:
    """If `x` was made from bytes, less one number."""
    node, zero = _maker(lowering, x), scalar(0, INT32)
    if node is not None and node.op == "subtract":
        uncentred, zero = node.views
        node = _maker(lowering, uncentred) if uncentred.is_whole else None
    if node is None or node.op != "cast" or any(stride != 0 for _, stride in zero.runs):
        return None
    (given,), zero = node.views, zero.axes([])
    if given.dtype.kind not in "iu" or given.dtype.itemsize != 1 or not given.is_whole:
        return None
    lowest = int(np.iinfo(given.dtype).min)
    if is_padded and zero.is_fixed and not lowest <= zero.elements() <= lowest + 255:
        return None
    zero = lowering.cast(zero, INT32)
    if lowest:
        given = lowering.apply("add", UINT8, lowering.cast(given, UINT8), scalar(-lowest, UINT8))
        zero = lowering.apply("subtract", INT32, zero, scalar(lowest, INT32))
    return Narrow(x._replace(buffer=given.buffer, dtype=UINT8), zero)


def _maker(lowering: Lowering, view: View) -> Node | None:
    """The node that makes all of a view's buffer, in order."""
    node = next((node for node in reversed(lowering.nodes) if node.written is view.buffer), None)
    return node if node is not None and node.target.is_whole else None
