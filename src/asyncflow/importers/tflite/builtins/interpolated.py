"""Curves of 16-bit integers, which LiteRT interpolates between 513 evenly spaced samples.

Where a curve bends sharply that is thousands of steps from the true value. The model was calibrated and
tested with those answers, so they are the ones to give.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.folding import untraced
from asyncflow.importers.tflite.fixed_point import SHORT, bit_length
from asyncflow.importers.tflite.quantisation import rescale, round_away
from asyncflow.importers.tflite.registry import Invocation, integer_form
from asyncflow.ir import Array

_SPAN = 2**16 - 1
# Softmax takes exp(-10) for anything further below the maximum.
_SOFTMAX_REACH = 10.0


def _samples(curve: Callable[[Array], Any], scale: Any, zero_point: int, result_scale: Any) -> Array:
    """Each sample is moved by half the error of the midpoint after it."""
    scale, result_scale = np.float32(scale), np.float32(result_scale)
    low, high = (scale * np.float32(end - zero_point) for end in (-(2**15), 2**15 - 1))
    step = (high - low) / 512
    starts = low + np.arange(513, dtype=np.float32) * step
    gain = np.float32(2**16) / (result_scale * np.float32(2**15 - 1) + result_scale * np.float32(2**15))
    with untraced():
        # Through float64, each value is the nearest float32 on any processor.
        points = (x.astype(np.float64) for x in (starts, starts + step / 2, high[None]))
        ends, middles, last = (np.asarray(curve(x), np.float32) * gain for x in points)
    ends, middles = np.clip(ends, -1e30, 1e30), np.clip(middles, -1e30, 1e30)
    rounded = round_away(ends[:-1])
    errors = round_away((ends[1:] + rounded) / 2) - round_away(middles[:-1])
    samples = np.append(rounded - round_away(errors / 2), round_away(last))
    return np.asarray(SHORT.saturated(samples), np.int64)


def _interpolated(samples: Array, x: Any) -> Any:
    at = (x >> 7) + 256
    slopes = np.diff(samples).astype(np.int16).astype(np.int64)
    return ops.take(samples, at, axis=0) + ((ops.take(slopes, at, axis=0) * (x & 127) + 64) >> 7)


@integer_form("EXP", "GELU", "LOG", "RSQRT", bits=16)
def curve(node: Invocation, x: Any) -> Any:
    source, result_scale = node.input(0), node.output.scale
    curves: dict[str, Callable[[Array], Any]] = {
        "EXP": np.exp,
        "GELU": lambda x: layers.gelu(x, node.options.approximate),
        "LOG": lambda x: np.where(x > 0, np.log(x), result_scale * -(2**15)),
        "RSQRT": lambda x: np.where(x > 0, 1 / np.sqrt(x), result_scale * SHORT.largest),
    }
    samples = _samples(curves[node.operator.name], source.scale, source.zero_point, result_scale)
    return _interpolated(samples, x.astype(np.int64)).astype(np.int16)


@integer_form("SOFTMAX", bits=16)
def softmax(node: Invocation, x: Any) -> Any:
    exp = _samples(np.exp, _SOFTMAX_REACH / _SPAN, SHORT.largest, 2 / _SPAN)
    reciprocal = _samples(lambda x: 1 / (1 + x), 1 / _SPAN, -(2**15), 2 / _SPAN)
    x = x.astype(np.int64)
    factor = float(node.input(0).scale * np.float32(node.options.beta)) / (_SOFTMAX_REACH / _SPAN)
    distances = rescale(x - ops.reduce_max(x, axes=(-1,), keepdims=True), factor)
    powers = _interpolated(exp, SHORT.saturated(distances + SHORT.largest))
    total = ops.reduce_sum(powers, axes=(-1,), keepdims=True)
    # The total is 2**exponent times a number from 1 to 2.
    exponent = bit_length(total) - 1
    excess = SHORT.saturated((((total << 30 - exponent) + 2**13) >> 14) - 2**16 - 2**15)
    shares = (powers * _interpolated(reciprocal, excess) + (1 << exponent - 1)) >> exponent
    return np.clip(shares, 0, SHORT.largest).astype(np.int16)
