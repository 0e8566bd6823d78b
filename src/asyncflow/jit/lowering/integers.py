"""Products of small whole numbers, as quantised models have.

Processors multiply two pairs of int16 in one step, or four pairs of bytes. Either is chosen only where bounds
on the operands show that no sum can saturate.
"""

from typing import NamedTuple

import numpy as np

from asyncflow.ir import Array, Size
from asyncflow.jit.kernels.integers import MAX_QUAD_WEIGHT, QUADS, is_plain_avx2
from asyncflow.jit.lowering.context import Lowering, constant
from asyncflow.jit.native.values import INT16, INT32, UINT8
from asyncflow.jit.nodes import Node
from asyncflow.jit.target import current_target
from asyncflow.jit.views import View, strides_of

# A constant's first few elements nearly always show that it has fractions.
_SAMPLE = 64


def is_fixed(view: View) -> bool:
    """Whether all its elements are known now."""
    is_constant = view.buffer is not None and view.buffer.constant is not None
    sizes = [size for size, stride in zip(view.shape, view.strides) if stride != 0]
    return is_constant and all(isinstance(size, int) for size in (*sizes, *view.strides, view.offset))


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
    for part in sorted(parts, key=is_fixed):  # Constants are looked through only if the others have bounds.
        if (bound := whole_bound(part)) is None:
            return result
        total += bound
    is_float = result.dtype.kind == "f"
    if total <= (2 ** np.finfo(result.dtype).nmant if is_float else np.iinfo(result.dtype).max):
        result.buffer.bound = total
    return result


def fits_pairs(x: View, weights: View, run: Size) -> bool:
    """Whether to multiply in pairs. `weights` has columns last, and `x` has runs of that many elements."""
    depth, columns = weights.shape[-2:]
    if not (is_fixed(weights) and isinstance(depth, int) and isinstance(columns, int) and run % 2 == 0):
        return False
    if x.dtype != INT32 and not (x.dtype.kind == "f" and current_target().has("avx2")):
        return False
    if (left := whole_bound(x)) is None or (right := whole_bound(weights)) is None:
        return False
    # int32 wraps around in any case, but floats don't.
    largest_sum = 0 if x.dtype == INT32 else left * right * depth
    return max(left, right) <= np.iinfo(INT16).max and largest_sum <= np.iinfo(INT32).max


def as_pairs(x: View) -> View:
    """A whole int16 array, with each two neighbours along its last axis as one int32."""
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    return View(x.buffer, INT32, shape, strides_of(shape))


class Quads(NamedTuple):
    """A product as `left @ right - excess`, in bytes."""

    left: View
    right: View
    excess: View


def as_quads(lowering: Lowering, x: View, weights: Array | None) -> Quads | None:
    """A faster form than pairs, where those fit, `x` is bytes less one number, and the weights are small."""
    if weights is None or weights.ndim != 2 or len(weights) % 4 or not is_plain_avx2(current_target()):
        return None
    node, zero = _maker(lowering, x), constant(np.zeros((), INT32))
    if node is not None and node.op == "subtract":
        uncentred, zero = node.views
        node = _maker(lowering, uncentred)
    if node is None or node.op != "cast" or any(stride != 0 for _, stride in zero.runs):
        return None
    (given,) = node.views
    if given.dtype != UINT8 or not given.is_whole or np.abs(weights).max() > MAX_QUAD_WEIGHT:
        return None
    shape, fours = (
        (*x.shape[:-1], len(weights) // 4),
        weights.astype(np.int8).reshape(-1, 4, weights.shape[1]),
    )
    right = np.ascontiguousarray(fours.swapaxes(1, 2)).view(QUADS)[..., 0]
    sums = constant(fours.sum((0, 1), INT32))
    excess = lowering.apply("multiply", INT32, sums, lowering.cast(zero.axes([]), INT32))
    return Quads(View(given.buffer, QUADS, shape, strides_of(shape)), constant(right), excess)


def _maker(lowering: Lowering, view: View) -> Node | None:
    """The node that makes all of a view, in order."""
    node = next((node for node in reversed(lowering.nodes) if node.written is view.buffer), None)
    return node if node is not None and view.is_whole and node.target.is_whole else None
