"""Sums of weighted inputs in every precision, and the dense layers that are made of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, is_unranked
from asyncflow.importers.common.quantisation import are_bytes
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.operands import rank_of, with_rank
from asyncflow.importers.tflite import quantisation
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.quantisation import (
    centred,
    centred_weights,
    dequantise,
    round_away,
    saturate,
    zero_point_of,
)
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin
from asyncflow.importers.tflite.tensors import Tensor

# (inputs, weights) -> the sums, with the output channels last. For bytes, both zero points follow.
Product = Callable[..., Any]


def real_sums(
    product: Product, x: Any, weights: Any, tensor: Tensor, axes: tuple[int, ...], asymmetric: bool
) -> Any:
    """For float inputs. With quantised weights, each sample, which spans `axes`, is quantised as it comes."""
    if tensor.quantisation is None:
        return product(x, cast(weights, x.dtype))
    in_blocks = bool(tensor.quantisation.block)
    stored, zero, scale = quantisation.quantise_samples(x, axes, asymmetric or in_blocks)
    if _are_plain_bytes(stored, weights) and not in_blocks and (offset := zero_point_of(tensor)) is not None:
        return product(stored, weights, zero, offset).astype(np.float32) * (scale * tensor.scales)
    steps = ops.dequantise(stored, np.float32(1), zero)
    if in_blocks:
        return product(steps, dequantise(weights, tensor)) * scale
    return product(steps, centred_weights(weights, tensor, np.float32)) * (scale * tensor.scales)


def _are_plain_bytes(*factors: Any) -> bool:
    return are_bytes(*factors) and not any(map(is_unranked, factors))


def integer_sums(product: Product, x: Any, source: Tensor, weights: Any, tensor: Tensor) -> Any:
    """The exact sums: int32 for bytes, and otherwise int64."""
    zeros = [*map(zero_point_of, (source, tensor))] if _are_plain_bytes(x, weights) else []
    if zeros and all(zero is not None for zero in zeros):
        return product(x, weights, *zeros)
    sums = product(centred(x, source, np.float64), centred_weights(weights, tensor, np.float64))
    return np.rint(sums).astype(np.int64)


def factors(source: Tensor, weights: Tensor, target: Tensor) -> Any:
    """From the step of the sums to that of the result: one number, or one for each channel."""
    return float(source.scale) * weights.scales.astype(np.float64) / float(target.scale)


def with_bias(sums: Any, bias: Any) -> Any:
    return sums if bias is None else sums + cast(bias, sums.dtype)


def _matmul(x: Any, weights: Any, *zeros: Any) -> Any:
    return ops.integer_matmul(x, weights, *zeros) if zeros else ops.matmul(x, weights)


def by_rows(x: Any, weights: Any, *zeros: Any) -> Any:
    """The product with weights that have a row for each output."""
    return _matmul(x, ops.transpose(weights, axes=(1, 0)), *zeros)


@builtin("FULLY_CONNECTED", stored=True)
def fully_connected(node: Invocation, x: Any, weights: Any, bias: Any = None) -> Any:
    options, source, tensor = node.options, node.input(0), node.input(1)
    if options.weights_format:
        raise Unsupported("shuffled weights")
    weights = with_rank(weights, 2)
    # With its leading axes kept, the product needs no reshape.
    in_place = options.keep_dims and rank_of(x) > 1
    rows = x if in_place else ops.reshape(x, -1, weights.shape[1])
    if source.quantisation is None:
        bias = dequantise(bias, node.input(2)) if bias is not None and node.input(2).quantisation else bias
        sums = real_sums(by_rows, rows, weights, tensor, (-1,), options.asymmetric)
        result = activate(with_bias(sums, bias), options.activation)
    else:
        sums = with_bias(integer_sums(by_rows, rows, source, weights, tensor), bias)
        steps = round_away(sums.astype(np.float64) * factors(source, tensor, node.output))
        result = saturate(steps, node.output, options.activation)
    return ops.reshape(result, -1) if options.keep_dims and not in_place else result


@builtin("BATCH_MATMUL", stored=True)
def batch_matmul(node: Invocation, x: Any, y: Any) -> Any:
    options, first, second, target = node.options, node.input(0), node.input(1), node.output

    def product(a: Any, b: Any, *zeros: Any) -> Any:
        return _matmul(a, np.swapaxes(b, -1, -2) if options.adjoint_y else b, *zeros)

    x = np.swapaxes(x, -1, -2) if options.adjoint_x else x
    if first.quantisation is None and x.dtype.kind != "i":
        return real_sums(product, x, y, second, (-1,), options.asymmetric)
    sums = integer_sums(product, x, first, y, second)
    if target.dtype == np.int32:
        return sums.astype(np.int32)
    rescale = quantisation.rescale if target.dtype.itemsize == 1 else quantisation.rescale_wide
    return saturate(rescale(sums, float(first.scale * second.scale) / float(target.scale)), target)


@builtin("RFFT2D")
def real_fourier_transform(node: Invocation, x: Any, lengths: Any) -> Any:
    return as_tensorflow("RFFT2D", x, lengths)
