"""Convolution and pooling."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import is_constant
from asyncflow.importers.tensorflow.operands import constant, with_rank
from asyncflow.importers.tflite import quantisation
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.builtins.products import Product, factors, integer_sums, real_sums, with_bias
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin, integer_form

_NO_DILATION = (1, 1)


def _steps(node: Invocation, name: str, axes: str = "hw") -> tuple[int, ...]:
    return tuple(getattr(node.options, f"{name}_{axis}") for axis in axes)


def _padding(node: Invocation, x: Any, window: Any, strides: Any, dilations: Any) -> layers.Pairs:
    if node.options.padding == "VALID":
        return [(0, 0)] * len(window)
    return layers.same_padding(x.shape[1:-1], window, strides, dilations)


def _convolved(node: Invocation, x: Any, filters: Any, groups: int, *zeros: Any, axes: str = "hw") -> Any:
    strides, dilations = _steps(node, "stride", axes), _steps(node, "dilation", axes)
    padding = _padding(node, x, filters.shape[:-2], strides, dilations)
    return layers.conv(x, filters, strides, dilations, padding, groups, zeros)


def _layer(
    node: Invocation, product: Product, x: Any, filters: Any, bias: Any, asymmetric: bool, at: int = 0
) -> Any:
    """A convolution with its bias and activation. The image is operand `at`, and the filters operand 1."""
    source, weights, target = node.input(at), node.input(1), node.output
    x, filters = with_rank(x, 4), with_rank(filters, 4)
    if source.quantisation is None:
        sums = real_sums(product, x, filters, weights, (1, 2, 3), asymmetric)
        return activate(with_bias(sums, bias), node.options.activation)
    sums = with_bias(integer_sums(product, x, source, filters, weights), bias)
    # A 16-bit model has 64-bit sums, unless its bias is narrower.
    is_wide = source.dtype.itemsize > 1 and (bias is None or bias.dtype == np.int64)
    factor, activation = factors(source, weights, target), node.options.activation
    steps = (
        quantisation.rescale_wide(sums, factor) if is_wide else quantisation.rescale(sums, factor, activation)
    )
    return quantisation.saturate(steps, target, activation)


@builtin("CONV_2D", stored=True)
def conv_2d(node: Invocation, x: Any, filters: Any, bias: Any = None) -> Any:
    """Filters are `[outputs, height, width, channels / groups]`."""
    x, weights = with_rank(x, 4), node.input(1)
    groups = x.shape[3] // filters.shape[3]
    groups = int(groups) if is_constant(groups) else 1

    def product(image: Any, taps: Any, *zeros: Any) -> Any:
        return _convolved(node, image, ops.transpose(taps, axes=(1, 2, 3, 0)), groups, *zeros)

    # LiteRT quantises the input around zero only for ungrouped filters that share one scale.
    scales_differ = weights.quantisation is not None and len(set(weights.scales.tolist())) > 1
    return _layer(node, product, x, filters, bias, asymmetric=scales_differ or groups > 1)


@builtin("DEPTHWISE_CONV_2D", stored=True)
def depthwise_conv_2d(node: Invocation, x: Any, filters: Any, bias: Any = None) -> Any:
    """Filters are `[1, height, width, outputs]`."""

    def product(image: Any, taps: Any, *zeros: Any) -> Any:
        channels = image.shape[3]
        if not is_constant(channels):
            channels = int(constant(taps.shape[3], "the filters' depth")) // (
                node.options.depth_multiplier or 1
            )
        return _convolved(node, image, ops.transpose(taps, axes=(1, 2, 0, 3)), channels, *zeros)

    return _layer(node, product, x, filters, bias, asymmetric=True)


@builtin("CONV_3D")
def conv_3d(node: Invocation, x: Any, filters: Any, bias: Any = None) -> Any:
    sums = _convolved(node, with_rank(x, 5), filters, 1, axes="dhw")
    return activate(with_bias(sums, bias), node.options.activation)


@builtin("TRANSPOSE_CONV", stored=True)
def transpose_conv(node: Invocation, shape: Any, filters: Any, x: Any, bias: Any = None) -> Any:
    """Filters are `[outputs, height, width, channels]`."""
    geometry = {"strides": (1, *_steps(node, "stride"), 1), "padding": node.options.padding}

    def product(image: Any, taps: Any, *zeros: Any) -> Any:
        taps = ops.transpose(taps, axes=(1, 2, 0, 3))
        if not zeros:
            return as_tensorflow("Conv2DBackpropInput", shape, taps, image, **geometry)
        # It has no integer form. float32 is exact up to 2**24, and beyond is off by far less than a step.
        image, taps = (ops.dequantise(each, np.float32(1), zero) for each, zero in zip((image, taps), zeros))
        return as_tensorflow("Conv2DBackpropInput", shape, taps, image, **geometry).astype(np.int32)

    return _layer(node, product, x, filters, bias, asymmetric=True, at=2)


@builtin("CONV_3D_TRANSPOSE")
def conv_3d_transpose(node: Invocation, shape: Any, filters: Any, x: Any, bias: Any = None) -> Any:
    steps = {f"{name}s": (1, *_steps(node, name, "dhw"), 1) for name in ("stride", "dilation")}
    sums = as_tensorflow("Conv3DBackpropInputV2", shape, filters, x, padding=node.options.padding, **steps)
    return activate(with_bias(sums, bias), node.options.activation)


def _windows(node: Invocation, x: Any) -> tuple[Any, Any, Any, layers.Pairs]:
    window, strides = _steps(node, "window"), _steps(node, "stride")
    return window, strides, _NO_DILATION, _padding(node, x, window, strides, _NO_DILATION)


@builtin("MAX_POOL_2D")
def max_pool(node: Invocation, x: Any) -> Any:
    x = with_rank(x, 4)
    return activate(layers.pool(x, "max", *_windows(node, x)), node.options.activation)


@builtin("AVERAGE_POOL_2D")
def average_pool(node: Invocation, x: Any) -> Any:
    x = with_rank(x, 4)
    return activate(layers.average_pool(x, *_windows(node, x)), node.options.activation)


@builtin("L2_POOL_2D")
def l2_pool(node: Invocation, x: Any) -> Any:
    x = with_rank(x, 4)
    return activate(np.sqrt(layers.average_pool(x * x, *_windows(node, x))), node.options.activation)


@integer_form("MAX_POOL_2D", "AVERAGE_POOL_2D")
def quantised_pool(node: Invocation, x: Any) -> Any:
    """The stored integers are pooled as they are: the result has the operand's scale and zero point."""
    x = with_rank(x, 4)
    if node.operator.name == "MAX_POOL_2D":
        pooled = layers.pool(x, "max", *_windows(node, x)).astype(np.int32)
    else:
        # A quotient of such small integers is near enough in float64 to round as the exact one does.
        pooled = quantisation.round_away(layers.average_pool(x.astype(np.float64), *_windows(node, x)))
    return quantisation.saturate(pooled - node.output.zero_point, node.output, node.options.activation)
