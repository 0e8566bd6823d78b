"""Finds the products of small whole numbers, which quantised models and their files write in floats.

Each becomes `integer_matmul` or `integer_conv`, of `x - zero` and constant weights. Both factors fit an int16
and no sum passes an int32, so a back end may multiply them as narrow integers. Where the left factor was made
from bytes, less one number, `x` is those bytes. These ops are never stored.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.ir import Array, Op, Value
from asyncflow.ops import OpDef, Trait
from asyncflow.ops.registry import define_internal
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter

# A constant's first few elements nearly always show that it has fractions.
_SAMPLE = 64
# Bounds are followed back through this many ops, which keeps the search short.
_MAX_STEPS = 8


def _define_integer_form(product: OpDef) -> OpDef:
    def infer(x: Value, weights: Value, zero: Value, **attributes: Any) -> Any:
        return product.infer(Value(ops.cast.infer(x, dtype=weights.dtype)), weights, **attributes)

    def kernel(x: Array, weights: Array, zero: Array, **attributes: Any) -> Any:
        return product.kernel(x.astype(weights.dtype) - zero, weights, **attributes)

    return define_internal(f"integer_{product.name}", infer, kernel)


_INTEGER_FORMS = {product.name: _define_integer_form(product) for product in (ops.matmul, ops.conv)}


def whole_bound(array: Array) -> int | None:
    """How far from zero the elements are, if all are whole numbers."""
    parts = (array.flat[:_SAMPLE], array) if array.dtype.kind == "f" else ()
    if not all(np.isfinite(part).all() and (np.rint(part) == part).all() for part in parts):
        return None
    return max(int(array.max(initial=0)), -int(array.min(initial=0)))


def _bound(rewriter: Rewriter, value: Value, steps: int = _MAX_STEPS) -> int | None:
    """`whole_bound`, of every array that the value can be."""
    if value.dtype.kind not in "biuf" or value.dtype.isbuiltin != 1:
        return None
    if value.dtype.itemsize == 1:
        return 255
    if value.constant is not None:
        return whole_bound(value.constant)
    op = rewriter.maker(value, Trait.VIEW, "take", "cast", "add", "subtract") if steps else None
    if op is None or value.dtype.kind == "u":
        return None
    total = 0
    parts = op.operands if op.name in ("add", "subtract") else op.operands[:1]
    for part in sorted(parts, key=lambda part: part.constant is not None):  # Constants take time to read.
        if (bound := _bound(rewriter, part, steps - 1)) is None:
            return None
        total += bound
    is_float = value.dtype.kind == "f"
    return (
        total
        if total <= (2 ** np.finfo(value.dtype).nmant if is_float else np.iinfo(value.dtype).max)
        else None
    )


def _as_bytes(rewriter: Rewriter, x: Value) -> tuple[Value, Value | None] | None:
    """The bytes that `x` was made from, in its shape, and the number that was taken from them."""
    op = rewriter.maker(x, Trait.VIEW, "take", "cast", "subtract")
    if op is None:
        return None
    first, *others = op.operands
    if op.name == "cast":
        return (first, None) if first.dtype in (np.int8, np.uint8) else None
    if (found := _as_bytes(rewriter, first)) is None:
        return None
    if op.name != "subtract":
        return ops.definition_of(op)(found[0], *others, **op.attributes), found[1]
    is_one_number = others[0].ndim <= first.ndim and set(others[0].shape) <= {1}
    return (found[0], ops.reshape(others[0])) if is_one_number and found[1] is None else None


def _in_integers(rewriter: Rewriter, op: Op) -> Any:
    x, weights = op.operands
    if weights.constant is None or x.dtype not in (np.int32, np.float32, np.float64) or not x.ranked:
        return None
    if (left := _bound(rewriter, x)) is None or (right := whole_bound(weights.constant)) is None:
        return None
    depth = int(np.prod(weights.constant.shape[-2 if op.name == "matmul" else 0 : -1]))
    # int32 wraps around in any case, but floats don't.
    largest_sum = 0 if x.dtype == np.int32 else left * right * depth
    if max(left, right) > np.iinfo(np.int16).max or largest_sum > np.iinfo(np.int32).max:
        return None
    x, zero = _as_bytes(rewriter, x) or (x, None)
    return _INTEGER_FORMS[op.name](x, weights, zero or np.zeros((), weights.dtype), **op.attributes)


QUANTISATION = [Rewrite((name,), _in_integers) for name in _INTEGER_FORMS]
