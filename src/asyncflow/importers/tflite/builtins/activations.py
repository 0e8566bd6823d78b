"""Activations, fused and on their own, and normalisations."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tflite.quantisation import (
    centred,
    clamp_of,
    fixed_point,
    rescale,
    saturate,
    shift_right,
)
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin, integer_form

_RELUS = ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
# L2_NORMALIZATION never divides by less.
_SMALLEST_NORM = 1e-6


def activate(x: Any, activation: str) -> Any:
    if activation == "TANH":
        return np.tanh(x)
    low, high = clamp_of(activation)
    x = x if low is None else np.maximum(x, np.array(low, x.dtype))
    return x if high is None else np.minimum(x, np.array(high, x.dtype))


@builtin(*_RELUS)
def relu(node: Invocation, x: Any) -> Any:
    return activate(x, node.operator.name)


@integer_form(*_RELUS)
def quantised_relu(node: Invocation, x: Any) -> Any:
    steps = rescale(centred(x, node.input(0)), float(node.input(0).scale) / float(node.output.scale))
    return saturate(steps, node.output, node.operator.name)


@builtin("LEAKY_RELU")
def leaky_relu(node: Invocation, x: Any) -> Any:
    return np.where(x > 0, x, x * node.options.alpha)


@integer_form("LEAKY_RELU")
def quantised_leaky_relu(node: Invocation, x: Any) -> Any:
    return _quantised_slopes(node, centred(x, node.input(0)), 1, np.float32(node.options.alpha))


@builtin("PRELU")
def prelu(node: Invocation, x: Any, slopes: Any) -> Any:
    return np.where(x >= 0, x, x * slopes)


@integer_form("PRELU")
def quantised_prelu(node: Invocation, x: Any, slopes: Any) -> Any:
    steps, slope_steps = centred(x, node.input(0)), centred(slopes, node.input(1))
    return _quantised_slopes(node, steps, slope_steps, node.input(1).scale)


def _quantised_slopes(node: Invocation, steps: Any, slope_steps: Any, slope_scale: np.float32) -> Any:
    given, wanted = float(node.input(0).scale), float(node.output.scale)
    below = rescale(steps * slope_steps, given * float(slope_scale) / wanted)
    return saturate(np.where(steps >= 0, rescale(steps, given / wanted), below), node.output)


@builtin("HARD_SWISH")
def hard_swish(node: Invocation, x: Any) -> Any:
    return x * np.clip(x + 3, 0, 6) / 6


@integer_form("HARD_SWISH")
def quantised_hard_swish(node: Invocation, x: Any) -> Any:
    """A table of the 256 answers, which LiteRT computes in 16-bit fixed point."""
    source = node.input(0)
    if source.dtype.itemsize != 1:
        raise Unsupported("16-bit operands")
    lowest = np.iinfo(source.dtype).min
    fine, fine_scale = centred(np.arange(256) + lowest, source) << 7, source.scale / np.float32(128)

    def times(values: Any, multiplier: Any) -> Any:
        return (values * np.minimum((multiplier + 2**15) >> 16, 2**15 - 1) + 2**14) >> 15

    def doubled(values: Any, count: Any) -> Any:
        return np.clip(values << count, -(2**15), 2**15 - 1)

    # The gate runs from -2**15 to 2**15 as the operand runs from -3 to 3.
    multiplier, shift = fixed_point(fine_scale / np.float32(3 / 2**15))
    if shift > 0:
        gate = doubled(times(doubled(fine, shift - 1), multiplier), 1)
    else:
        gate = shift_right(times(fine, multiplier), -shift)
    multiplier, shift = fixed_point(fine_scale / node.output.scale)
    gated = ((gate + 2**15) >> 1) * times(fine, multiplier)
    table = saturate(shift_right(np.sign(gated) * (np.abs(gated) >> 15), -shift), node.output)
    return ops.take(table, x.astype(np.int64) - lowest, axis=0)


@builtin("ELU")
def elu(node: Invocation, x: Any) -> Any:
    return np.where(x < 0, np.expm1(x), x)


@builtin("GELU")
def gelu(node: Invocation, x: Any) -> Any:
    return layers.gelu(x, node.options.approximate)


@builtin("LOGISTIC")
def logistic(node: Invocation, x: Any) -> Any:
    return layers.sigmoid(x)


@builtin("SOFTMAX")
def softmax(node: Invocation, x: Any) -> Any:
    return layers.softmax(x if node.options.beta == 1 else x * node.options.beta)


@builtin("LOG_SOFTMAX")
def log_softmax(node: Invocation, x: Any) -> Any:
    return layers.log_softmax(x)


@builtin("L2_NORMALIZATION")
def l2_normalisation(node: Invocation, x: Any) -> Any:
    norm = np.sqrt(ops.reduce_sum(x * x, axes=(-1,), keepdims=True))
    return activate(x / np.maximum(norm, _SMALLEST_NORM), node.options.activation)


@builtin("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalisation(node: Invocation, x: Any) -> Any:
    options = node.options
    return as_tensorflow(
        "LRN", x, depth_radius=options.radius, bias=options.bias, alpha=options.alpha, beta=options.beta
    )
