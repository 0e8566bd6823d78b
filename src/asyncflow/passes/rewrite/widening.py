"""Widens narrow weights once, for NumPy and for devices, which have no kernels that read them as they are."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.ir import Op, Value
from asyncflow.ops.arrays.narrow import (
    LEAST_PEAK,
    Weights,
    geometry_of,
    narrow_conv,
    narrow_matmul,
    round_to_bfloat16,
)
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter

_absolute, _maximum, _divide, _multiply, _rint = (
    ops.UFUNCS[ufunc] for ufunc in (np.absolute, np.maximum, np.divide, np.multiply, np.rint)
)


def _rounded_in_blocks(x: Value, depth: int, block: int) -> Any:
    """As the narrow ops' NumPy kernels do it."""
    rows, extra = [ops.dim(x, axis=axis) for axis in range(x.ndim - 1)], -depth % block
    padded = ops.pad(x, np.float32(0), *[0] * (2 * x.ndim - 1), extra, mode="constant") if extra else x
    blocks = ops.reshape(padded, *rows, (depth + extra) // block, block)
    peak, most = ops.reduce_max(_absolute(blocks), axes=(-1,), keepdims=True), np.float32(127)
    steps = _rint(_multiply(blocks, _divide(most, _maximum(peak, np.float32(LEAST_PEAK)))))
    whole = ops.reshape(_multiply(steps, _divide(peak, most)), *rows, depth + extra)
    return ops.slice_axis(whole, 0, depth, axis=x.ndim - 1, step=1) if extra else whole


def _widen(rewriter: Rewriter, op: Op) -> Any:
    x, known = op.operands[0], [each.constant for each in op.operands[1:] if each.constant is not None]
    if len(known) < len(op.operands) - 1 or not x.ranked or x.shape[-1] != op.attributes["shape"][-2]:
        return None
    weights = Weights.of(known, op.attributes)
    if weights.bits == 16:
        x = round_to_bfloat16(x)
    elif op.attributes.get("rounds"):
        x = _rounded_in_blocks(x, weights.shape[-2], weights.block)
    with np.errstate(all="ignore"):
        wide = weights.widened()
    if op.name == narrow_matmul.name:
        return ops.matmul(x, wide)
    return ops.conv(x, wide, **geometry_of(op.attributes))


WIDENING = [Rewrite((product.name,), _widen) for product in (narrow_matmul, narrow_conv)]
