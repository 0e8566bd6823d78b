"""Keeps quantised graphs in integers, where they are written with float ops between the integers.

`IN_INTEGERS` is for the QDQ form, in which each op has its operands dequantised and its result quantised.
A `dequantise` moves past whatever can work on the integers themselves, until it meets the next `quantise`.

`BYTE_PRODUCTS` is for NumPy code and files that say only `(x.astype(float32) - zero) @ whole_numbers`.
"""

import math
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.ir import Array, Op, Value
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, INT32
from asyncflow.ops import Trait
from asyncflow.ops.arrays.quantised import BYTE_REACH, is_integer_within
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter

_INTEGER_FORMS = {"matmul": ops.integer_matmul, "conv": ops.integer_conv}
# Far from both ends of float32's range, so that no product or quotient of a few scales meets either.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-60, 2.0**30
# A constant's first few elements nearly always show that it has fractions.
_SAMPLE = 64


def _is_ordinary(scale: Value) -> bool:
    known = scale.constant
    return known is not None and bool(((known >= _LEAST_SCALE) & (known <= _GREATEST_SCALE)).all())


def _is_uniform(op: Op) -> bool:
    """Whether a `quantise` or `dequantise` has one scale and one zero point."""
    return all(operand.tensor.shape == () for operand in op.operands[1:])


def _are_equal(a: Value, b: Value) -> bool:
    if a.constant is None or b.constant is None:
        return a is b
    return a.type == b.type and np.array_equal(a.constant, b.constant)


def _is_zero(value: Value) -> bool:
    return value.constant is not None and value.ndim <= 1 and not value.constant.any()


def _is_one(value: Value) -> bool:
    return value.constant is not None and bool((value.constant == 1).all())


def _depth(product: str, weights: Array) -> int:
    return math.prod(weights.shape[-2 if product == "matmul" else 0 : -1])


def _sums_fit(product: str, weights: Array) -> bool:
    return _depth(product, weights) * BYTE_REACH**2 <= np.iinfo(INT32).max


def _move_view(rewriter: Rewriter, op: Op, source: Op) -> Any:
    x, *parameters = source.operands
    if len(op.results) > 1 or x.tensor.shape != source.result.tensor.shape:
        return None
    if not _is_uniform(source):
        if op.name != "transpose" or not all(each.ranked for each in source.operands):
            return None
        ranked = (ops.expand_dims(each, axes=tuple(range(x.ndim - each.ndim))) for each in parameters)
        parameters = [ops.transpose(each, **op.attributes) for each in ranked]
    return ops.dequantise(ops.definition_of(op)(x, *op.operands[1:], **op.attributes), *parameters)


def _move_padding(rewriter: Rewriter, op: Op, source: Op) -> Any:
    x, scale, zero = source.operands
    if not (_is_uniform(source) and _is_ordinary(scale) and _is_zero(op.operands[1])):
        return None
    return ops.dequantise(ops.pad(x, zero, *op.operands[2:], **op.attributes), scale, zero)


def _move_maximum(rewriter: Rewriter, op: Op, source: Op) -> Any:
    (x, scale, zero), attributes = source.operands, op.attributes
    if attributes["reduce"] != "max" or not (_is_uniform(source) and _is_ordinary(scale)):
        return None
    # A window of nothing but padding is -inf, which no integer stands for.
    axes = zip(attributes["window"], attributes["dilations"], attributes["padding"])
    if any(max(margins) >= (taps if gap == 1 else 1) for taps, gap, margins in axes):
        return None
    return ops.dequantise(ops.pool(x, **attributes), scale, zero)


def _by_column(parameter: Value) -> Array | None:
    """A constant that varies along its last axis at most: as a vector, or as a scalar if it is all one."""
    known = parameter.constant
    if known is None or math.prod(known.shape[:-1]) != 1:
        return None
    return known.ravel() if (known != known.flat[0]).any() else np.asarray(known.flat[0])


def _multiply_integers(rewriter: Rewriter, op: Op, left: Op) -> Any:
    right = rewriter.maker(op.operands[1], "dequantise")
    if right is None or (weights := right.operands[0].constant) is None or not weights.size:
        return None
    (x, scale, zero), (stored, steps, offset) = left.operands, right.operands
    are_bytes = all(is_integer_within(each.dtype, 1) for each in (x, stored))
    if not (are_bytes and x.ranked and _is_uniform(left) and stored.shape == right.result.shape):
        return None
    if not (_sums_fit(op.name, weights) and _is_ordinary(scale) and _is_ordinary(steps)):
        return None
    if (units := _by_column(steps)) is None or (offsets := _by_column(offset)) is None:
        return None
    offsets = offsets.reshape(*[1] * (weights.ndim - 1), -1) if offsets.ndim else offsets
    sums = _INTEGER_FORMS[op.name](x, stored, zero, offsets, **op.attributes)
    return ops.dequantise(sums, ops.UFUNCS[np.multiply](scale, units), np.int32(0))


def _add_bias(rewriter: Rewriter, op: Op, source: Op) -> Any:
    """A bias in the units of a product's sums is added to those."""
    bias, (sums, scale, zero) = rewriter.maker(op.operands[1], "dequantise"), source.operands
    product = rewriter.maker(sums, "integer_matmul", "integer_conv")
    if bias is None or product is None or not (_is_zero(zero) and _is_zero(bias.operands[2])):
        return None
    steps, units, weights = bias.operands[0].constant, bias.operands[1].constant, product.operands[1].constant
    if steps is None or units is None or weights is None or scale.constant is None or steps.dtype != INT32:
        return None
    largest = _depth(product.name.removeprefix("integer_"), weights) * BYTE_REACH**2
    if largest + np.abs(steps, dtype=np.int64).max(initial=0) > np.iinfo(INT32).max:
        return None
    is_by_column = steps.shape == weights.shape[-1:] and units.shape in ((), steps.shape)
    if not is_by_column or (units != scale.constant).any():
        return None
    return ops.dequantise(ops.UFUNCS[np.add](sums, bias.operands[0]), scale, zero)


def _requantise(rewriter: Rewriter, op: Op, source: Op) -> Any:
    (x, scale, zero), (_, new_scale, new_zero) = source.operands, op.operands
    if not (_is_ordinary(scale) and _is_ordinary(new_scale)):
        return None
    if _are_equal(scale, new_scale) and _are_equal(zero, new_zero):
        return x
    if x.dtype != INT32:
        return None
    steps = ops.dequantise(x, ops.UFUNCS[np.divide](scale, new_scale), zero)
    return ops.quantise(steps, np.float32(1), new_zero)


def _requantise_sum(rewriter: Rewriter, op: Op, total: Op) -> Any:
    """A residual connection needs no division. Its layer's result is exact only but for rounding anyway."""
    terms, (_, scale, zero) = [rewriter.maker(each, "dequantise") for each in total.operands], op.operands
    if not (_is_ordinary(scale) and all(term and _is_ordinary(term.operands[1]) for term in terms)):
        return None
    parts = [term.operands for term in terms if term]
    if not any((layer := rewriter.maker(x, "quantise")) and _is_one(layer.operands[1]) for x, *_ in parts):
        return None
    steps = (ops.dequantise(x, ops.UFUNCS[np.divide](own, scale), offset) for x, own, offset in parts)
    return ops.quantise(ops.UFUNCS[np.add](*steps), np.float32(1), zero)


IN_INTEGERS = [
    *(Rewrite((kind, "dequantise"), _move_view) for kind in (Trait.VIEW, "take")),
    Rewrite(("pad", "dequantise"), _move_padding),
    Rewrite(("pool", "dequantise"), _move_maximum),
    *(Rewrite((name, "dequantise"), _multiply_integers) for name in _INTEGER_FORMS),
    Rewrite(("add", "dequantise"), _add_bias),
    Rewrite(("quantise", "dequantise"), _requantise),
    Rewrite(("quantise", "add"), _requantise_sum),
]


def are_whole(array: Array) -> bool:
    parts = (array.flat[:_SAMPLE], array) if array.dtype.kind == "f" else ()
    return all(np.isfinite(part).all() and (np.rint(part) == part).all() for part in parts)


def _as_bytes(rewriter: Rewriter, x: Value) -> tuple[Value, Value | None] | None:
    """The bytes that `x` was made from, in its shape, and the number that was taken from them."""
    op = rewriter.maker(x, Trait.VIEW, "take", "cast", "subtract")
    if op is None:
        return None
    first, *others = op.operands
    if op.name == "cast":
        return (first, None) if is_integer_within(first.dtype, 1) else None
    if (found := _as_bytes(rewriter, first)) is None:
        return None
    if op.name != "subtract":
        return ops.definition_of(op)(found[0], *others, **op.attributes), found[1]
    number = others[0]
    is_lone = first.ranked and number.ranked and number.ndim <= first.ndim and set(number.shape) <= {1}
    if found[1] is not None or not is_lone:
        return None
    if number.constant is not None:
        limits, zero = np.iinfo(found[0].dtype), number.constant.item()
        fits = zero in range(limits.min, limits.max + 1)
        return (found[0], ops.cast(ops.reshape(number), dtype=found[0].dtype)) if fits else None
    given = _as_bytes(rewriter, number)
    if given is None or given[1] is not None or given[0].dtype != found[0].dtype:
        return None
    return found[0], ops.reshape(given[0])


def _find_bytes(rewriter: Rewriter, op: Op) -> Any:
    x, weights = op.operands[0], op.operands[1].constant
    if weights is None or not weights.size or x.dtype not in (INT32, FLOAT32, FLOAT64) or not x.ranked:
        return None
    # int32 wraps around in any case, but floats don't.
    if (found := _as_bytes(rewriter, x)) is None or not (x.dtype == INT32 or _sums_fit(op.name, weights)):
        return None
    others = tuple(range(weights.ndim - 1))
    low, high = (extreme(others, keepdims=True, initial=0) for extreme in (weights.min, weights.max))
    if not are_whole(weights) or (high.astype(FLOAT64) - low > BYTE_REACH).any():
        return None
    offsets = (np.maximum(-128 - low, 0) + np.minimum(127 - high, 0)).astype(np.int8)
    stored, zero = (weights + offsets).astype(np.int8), found[1] or np.zeros((), found[0].dtype)
    sums = _INTEGER_FORMS[op.name](found[0], stored, zero, offsets, **op.attributes)
    return ops.cast(sums, dtype=x.dtype)


BYTE_PRODUCTS = [Rewrite((name,), _find_bytes) for name in _INTEGER_FORMS]
