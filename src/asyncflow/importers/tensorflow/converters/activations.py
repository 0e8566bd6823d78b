"""Activations, biases and normalisation."""

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import cast, product
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import like, rank_of, with_rank, with_shape
from asyncflow.importers.tensorflow.registry import converts

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

converts("Relu")(lambda x: np.maximum(x, like(0, x)))
converts("Relu6")(lambda x: np.minimum(np.maximum(x, like(0, x)), like(6, x)))
converts("Elu")(lambda x: ops.where(x < like(0, x), np.expm1(x), x))
converts("Softsign")(lambda x: x / (np.abs(x) + like(1, x)))
converts("Sigmoid")(layers.sigmoid)
converts("Softplus")(layers.softplus)
converts("Softmax")(lambda x: layers.softmax(x))
converts("LogSoftmax")(lambda x: layers.log_softmax(x))


@converts("Selu")
def selu(x: Tensor) -> Tensor:
    wide = layers.widened(x)
    return cast(SELU_SCALE * np.where(wide < 0, SELU_ALPHA * np.expm1(wide), wide), x.dtype)


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return ops.where(x > like(0, x), x, x * like(alpha, x))


def per_channel(values: Tensor, x: Tensor, data_format: str) -> Tensor:
    """A vector, shaped to broadcast along the channels of `x`."""
    values = with_rank(values, 1)
    return ops.expand_dims(values, axes=tuple(range(1, rank_of(x) - 1))) if data_format[1] == "C" else values


@converts("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return x + per_channel(bias, x, data_format)


converts("BiasAddV1")(lambda x, bias: bias_add(x, bias))


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    node: Node,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> dict[str, Tensor]:
    """Layer and instance normalisation use the training form, so inference graphs have it too."""
    scale = with_rank(scale, 1)
    channels = scale.shape[0]
    x = with_shape(x, [channels if letter == "C" else None for letter in data_format])
    running_mean, running_variance = mean, variance
    if is_training:
        axes = tuple(axis for axis, letter in enumerate(data_format) if letter != "C")
        mean, variance = (ops.squeeze(part, axes=axes) for part in layers.moments(cast(x, scale.dtype), axes))
        count = cast(product(x.shape[axis] for axis in axes), scale.dtype)
        unbiased = variance * (count / np.maximum(count - 1, 1))
        running_mean = _moving_average(running_mean, mean, exponential_avg_factor)
        running_variance = _moving_average(running_variance, unbiased, exponential_avg_factor)
    centre, spread, gain, shift = (per_channel(v, x, data_format) for v in (mean, variance, scale, offset))
    if is_training:
        # Subtract first: a batch's mean may dwarf its spread.
        y = cast((cast(x, scale.dtype) - centre) * (gain / np.sqrt(spread + epsilon)) + shift, x.dtype)
    else:
        y = layers.batch_norm(x, centre, spread, gain, shift, epsilon)
    outputs = {"y": y, "batch_mean": running_mean, "batch_variance": running_variance}
    outputs |= {"reserve_space_1": mean, "reserve_space_2": variance}
    return outputs | ({"reserve_space_3": like(0, scale)} if node.op.endswith("V3") else {})


@converts("BatchNormWithGlobalNormalization")
def early_batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    offset: Tensor,
    scale: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    gain = scale if scale_after_normalization else like(1, x)
    return layers.batch_norm(x, mean, variance, gain, offset, variance_epsilon)


def _moving_average(old: Tensor, new: Tensor, factor: float) -> Tensor:
    return new if factor == 1 else (1 - factor) * old + factor * new
