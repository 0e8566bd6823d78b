"""Rules for quantised ops that any target can run. Integer products are done in floats that are exact."""

from itertools import takewhile

import numpy as np

from asyncflow.ir import BOOL, INT64, Array, DType, Op, Value
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32, UINT8
from asyncflow.loops.lowering import Lowering, constant, rule, scalar
from asyncflow.loops.nodes import Literal, Producer
from asyncflow.loops.rules import windows
from asyncflow.loops.rules.products import multiplied
from asyncflow.loops.views import View, count_of
from asyncflow.ops.arrays.quantised import BYTE_REACH, EXACT_IN_FLOAT32, kept_axes, zero_fits

# A float32 of this size has no fraction, so adding it rounds a small number, and leaves it in the low bits.
ROUNDER = 1.5 * 2**23


def literal(number: int, dtype: DType) -> Literal:
    return Literal(dtype, np.array(number, dtype).tobytes())


def _is_just(value: Value, number: int) -> bool:
    return value.constant is not None and value.ndim == 0 and bool(value.constant == number)


def widened(lowering: Lowering, value: Value, dtype: DType) -> View:
    """A scale or a zero point in another dtype."""
    known = value.constant
    return lowering.cast(lowering.view(value), dtype) if known is None else constant(known.astype(dtype))


def unsigned(lowering: Lowering, x: View) -> View:
    """Bytes in the same order, from 0 to 255."""
    if x.dtype == UINT8:
        return x
    if x.is_fixed:
        return constant(np.asarray(x.elements().view(UINT8) ^ 128))
    if ("unsigned", x) not in lowering.forms:
        flipped = lowering.apply("bitwise_xor", UINT8, lowering.cast(x, UINT8), literal(128, UINT8))
        lowering.forms["unsigned", x] = flipped
    return lowering.forms["unsigned", x]


def _follows_last_product(lowering: Lowering, x: View) -> bool:
    """Whether what is made from `x` now is likely to be in the same kernel."""
    recent = takewhile(lambda node: not isinstance(node, Producer), reversed(lowering.nodes))
    return any(node.written is x.buffer for node in recent)


def centred(lowering: Lowering, x: View, zero: Value, dtype: DType) -> View:
    rounded = lowering.forms.get(("rounded", x, lowering.view(zero)))
    if rounded is not None and dtype == FLOAT32 and _follows_last_product(lowering, x):
        return lowering.apply("subtract", dtype, rounded, scalar(ROUNDER, dtype))
    if ("unsigned", x) in lowering.forms and zero.constant is not None:
        # Then only one of the two is stored.
        x, shifted = unsigned(lowering, x), constant(np.asarray(zero.constant.astype(dtype) + 128))
        return lowering.apply("subtract", dtype, lowering.cast(x, dtype), shifted)
    x = lowering.cast(x, dtype)
    return x if _is_just(zero, 0) else lowering.apply("subtract", dtype, x, widened(lowering, zero, dtype))


@rule("quantise")
def _quantise(lowering: Lowering, op: Op) -> View:
    """Clamps before it rounds, so that `_ROUNDER` can. The comparisons send a NaN to the lowest code."""
    (x, scale, zero), dtype = op.operands, op.result.dtype
    steps, limits = lowering.view(x), np.iinfo(dtype)
    if not _is_just(scale, 1):
        steps = lowering.apply("divide", FLOAT32, steps, lowering.view(scale))
    for is_within, limit in (("greater", limits.min), ("less", limits.max)):
        if zero.constant is None:
            bound = lowering.apply(
                "subtract", FLOAT32, scalar(limit, FLOAT32), widened(lowering, zero, FLOAT32)
            )
        else:
            bound = constant(np.asarray(limit - zero.constant.astype(FLOAT32)))
        steps = lowering.apply("where", FLOAT32, lowering.apply(is_within, BOOL, steps, bound), steps, bound)
    rounded = lowering.apply("add", FLOAT32, steps, scalar(ROUNDER, FLOAT32))
    stored = lowering.cast(lowering.apply("bitcast", INT32, rounded), dtype)
    stored = stored if _is_just(zero, 0) else lowering.apply("add", dtype, stored, lowering.view(zero))
    lowering.forms["rounded", stored, lowering.view(zero)] = rounded
    return stored


@rule("dequantise")
def _dequantise(lowering: Lowering, op: Op) -> View:
    (x, scale, zero), dtype = op.operands, op.result.dtype
    steps = centred(lowering, lowering.view(x), zero, dtype)
    return steps if _is_just(scale, 1) else lowering.apply("multiply", dtype, steps, lowering.view(scale))


def rescaled(lowering: Lowering, op: Op) -> View:
    def wide(name: str, *operands: View | int) -> View:
        return lowering.apply(
            name, INT64, *(x if isinstance(x, View) else literal(x, INT64) for x in operands)
        )

    x, multiplier, shift = (widened(lowering, operand, INT64) for operand in op.operands)
    high, count = (
        wide("right_shift", wide("add", wide("multiply", x, multiplier), 2**30), 31),
        wide("bitwise_and", shift, 31),
    )
    nudge = wide("right_shift", wide("left_shift", 1, count), 1)
    if not op.attributes.get("halves_up"):
        nudge = wide(
            "subtract", nudge, wide("bitwise_and", wide("right_shift", high, 63), wide("minimum", count, 1))
        )
    return lowering.cast(wide("right_shift", wide("add", high, nudge), count), INT32)


rule("rescale")(rescaled)


def known_weights(op: Op) -> Array | None:
    """An integer product's weights less their zero point, if both are constants."""
    weights, zero = op.operands[1].constant, op.operands[3].constant
    return None if weights is None or zero is None else less_zero(weights, zero)


def less_zero(weights: Array, zero: Array) -> Array:
    """As bytes, if those will do."""
    if weights.dtype == np.int8 and not zero.any():
        return weights
    steps: Array = weights.astype(INT16) - zero
    return steps.astype(np.int8) if steps.min() >= -128 and steps.max() < 128 else steps


def _in_floats(lowering: Lowering, op: Op, x: View, summed: tuple[int, ...]) -> tuple[View, View]:
    known, weights = known_weights(op), lowering.view(op.operands[1])
    if known is None:
        reach = count_of(tuple(weights.shape[axis] for axis in summed)) * BYTE_REACH
    else:
        reach = int(np.abs(known, dtype=INT16).sum(summed, np.int64).max())
    dtype = FLOAT32 if isinstance(reach, int) and reach * BYTE_REACH <= EXACT_IN_FLOAT32 else FLOAT64
    right = (
        centred(lowering, weights, op.operands[3], dtype) if known is None else constant(known.astype(dtype))
    )
    return centred(lowering, x, op.operands[2], dtype), right


def as_sums(lowering: Lowering, floats: View) -> View:
    return lowering.cast(floats if floats.dtype == FLOAT32 else lowering.cast(floats, INT64), INT32)


def has_plain_zeros(op: Op) -> bool:
    factors, zeros = op.operands[:2], op.operands[2:]
    kept = kept_axes(op.name, *(x.ndim for x in factors))
    return all(zero_fits(zero.shape, x.shape, axes) for x, zero, axes in zip(factors, zeros, kept))


def multiplied_in_floats(lowering: Lowering, op: Op) -> View:
    factors = _in_floats(lowering, op, lowering.view(op.operands[0]), (-2,))
    return as_sums(lowering, multiplied(lowering, *factors))


rule("integer_matmul", accepts=has_plain_zeros)(multiplied_in_floats)


def image_and_filters_in_floats(lowering: Lowering, op: Op) -> tuple[View, View]:
    x, filters = windows.image_and_filters(lowering, op)
    return _in_floats(lowering, op, x, tuple(range(len(filters.shape) - 1)))


def is_plain_conv(op: Op) -> bool:
    return windows.has_fixed_filters(op) and has_plain_zeros(op)


@rule("integer_conv", accepts=is_plain_conv)
def _integer_conv(lowering: Lowering, op: Op) -> View:
    factors = image_and_filters_in_floats(lowering, op)
    return as_sums(lowering, windows.convolved(lowering, op, *factors, op.attributes["groups"]))
