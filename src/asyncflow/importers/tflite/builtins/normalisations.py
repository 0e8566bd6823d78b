"""Softmax, the L2 norm and the reciprocal root of 8-bit integers.

They lie in the middle of a transformer, where a result that is one step off grows through the later layers.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.tflite.fixed_point import LONG, bit_length, inverse_root
from asyncflow.importers.tflite.quantisation import (
    centred,
    fixed_point,
    multiply,
    saturate,
    shift_right,
    stored_range,
)
from asyncflow.importers.tflite.registry import Invocation, integer_form

# The whole bits of an element's distance below its row's maximum, and of the sum of a row's powers.
_DISTANCE_BITS, _SUM_BITS = 5, 12
_ROOT_BITS = 20


@integer_form("SOFTMAX", bits=8)
def softmax(node: Invocation, x: Any) -> Any:
    fraction = 31 - _DISTANCE_BITS
    factor = min(node.options.beta * float(node.input(0).scale) * 2**fraction, LONG.largest)
    multiplier, shift = fixed_point(factor)
    distances = np.arange(256)
    is_near = distances <= (2**_DISTANCE_BITS - 1) * 2.0 ** (fraction - shift)
    table = LONG.exp(multiply(-distances * is_near, multiplier, shift), _DISTANCE_BITS) * is_near

    x = x.astype(np.int64)
    powers = ops.take(table, ops.reduce_max(x, axes=(-1,), keepdims=True) - x, axis=0)
    total = ops.reduce_sum(shift_right(powers, _SUM_BITS), axes=(-1,), keepdims=True)
    length = bit_length(total)
    shares = LONG.times(LONG.one_over_one_plus((total << 32 - length) - 2**31), powers)
    low, high = stored_range(node.output)
    steps = shift_right(shares, length + _SUM_BITS - 1 - 8 * node.output.dtype.itemsize)
    return np.minimum(steps + low, high).astype(node.output.dtype)


@integer_form("L2_NORMALIZATION", bits=8)
def l2_normalisation(node: Invocation, x: Any) -> Any:
    """Its result spans [-1, 1)."""
    steps = centred(x, node.input(0))
    multiplier, shift = inverse_root(ops.reduce_sum(steps * steps, axes=(-1,), keepdims=True))
    steps, shift = (steps << 7, shift) if x.dtype == np.uint8 else (steps, shift + 7)
    return saturate(multiply(steps, multiplier, shift), node.output)


@integer_form("RSQRT", bits=8)
def reciprocal_root(node: Invocation, x: Any) -> Any:
    """A table of the 256 answers. Zero, or less, gives the largest."""
    source, (low, high) = node.input(0), stored_range(node.input(0))
    steps = centred(np.arange(low, high + 1), source)
    multiplier, shift = inverse_root(steps)
    roots = multiply(1, multiplier, shift + _ROOT_BITS)
    multiplier, shift = fixed_point(1 / float(np.sqrt(source.scale) * node.output.scale))
    table = saturate(np.where(steps > 0, multiply(roots, multiplier, shift - _ROOT_BITS), 2**16), node.output)
    return ops.take(table, x.astype(np.int64) - low, axis=0)
