"""Normalisation layers."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import astype, product
from asyncflow.importers.onnx.registry import NodeUse, chosen, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import moved, part
from asyncflow.ops.rules import axis_of


def _per_channel(values: Any, rank: int) -> Any:
    return ops.expand_dims(values, axes=tuple(range(values.ndim, rank - 1)))


def _axes_from(axis: int, x: Any) -> tuple[int, ...]:
    return (-1,) if axis == -1 else tuple(range(axis_of(axis, x.ndim), x.ndim))


@converts("BatchNormalization")
def batch_norm(
    node: NodeUse,
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Any:
    running = []
    # Before there was an attribute for it, asking for the statistics meant training.
    if training_mode or (node.opset < 14 and any(node.outputs[1:])):
        axes = (0, *range(2, x.ndim)) if spatial else (0,)
        old, new = (
            (mean, variance),
            [ops.squeeze(m, axes=axes) for m in layers.moments(layers.widened(x), axes)],
        )
        running = [
            astype(layers.widened(a) * momentum + b * (1 - momentum), a.dtype) for a, b in zip(old, new)
        ]
        mean, variance = new
        running += [astype(mean, x.dtype), astype(1 / np.sqrt(variance + epsilon), x.dtype)]
    statistics = (_per_channel(values, x.ndim) for values in (mean, variance, scale, bias))
    return layers.batch_norm(x, *statistics, epsilon=epsilon), *running  # type: ignore[misc]


@converts("InstanceNormalization")
def instance_norm(x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return layers.layer_norm(
        x, range(2, x.ndim), epsilon, _per_channel(scale, x.ndim), _per_channel(bias, x.ndim)
    )


@converts("GroupNormalization", widens=True)
def group_norm(
    node: NodeUse,
    x: Any,
    scale: Any,
    bias: Any,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if node.opset < 21:
        # Until then there was one scale and one bias per group, not per channel.
        groups = ops.iota(x.shape[1]) // (x.shape[1] // num_groups)
        scale, bias = ops.take(scale, groups, axis=0), ops.take(bias, groups, axis=0)
    return moved(channels_last_group_norm(moved(x, 1, -1), scale, bias, num_groups, epsilon), -1, 1)


def channels_last_group_norm(x: Any, scale: Any, bias: Any, groups: int, epsilon: float) -> Any:
    grouped = ops.reshape(x, x.shape[0], product(x.shape[1:-1]), groups, x.shape[-1] // groups)
    return ops.reshape(layers.layer_norm(grouped, (1, 3), epsilon), *x.shape) * scale + bias


@converts("LayerNormalization")
def layer_norm(
    node: NodeUse,
    x: Any,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    axes = _axes_from(axis, x)
    result = layers.layer_norm(x, axes, epsilon, scale, bias)
    if not any(node.outputs[1:]):
        return result
    mean, variance = layers.moments(layers.widened(x), axes)
    return result, *(astype(value, dtype_of(stash_type)) for value in (mean, 1 / np.sqrt(variance + epsilon)))


# ONNX Runtime's optimiser writes the second name, in the default domain.
@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    node: NodeUse, x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    axes = _axes_from(axis, x)
    result = layers.rms_norm(x, axes, epsilon, scale, dtype=scale.dtype)
    if not node.wants(1):
        return result
    return result, astype(
        1 / np.sqrt(layers.mean(np.square(layers.widened(x)), axes) + epsilon), dtype_of(stash_type)
    )


@converts("LpNormalization", widens=True)
def lp_norm(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    total = ops.reduce_sum(chosen({1: np.abs, 2: np.square}, p, "p")(x), axes=(axis,), keepdims=True)
    return np.where(total == 0, 0, x / (total if p == 1 else np.sqrt(total)))


@converts("LRN", widens=True)
def local_response_norm(
    x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    widths = [0, 0, (size - 1) // 2, size // 2] + [0, 0] * (x.ndim - 2)
    squares = ops.pad(x * x, np.zeros((), x.dtype), *widths, mode="constant")
    first, *others = (
        part(squares, offset, offset + x.shape[1], 1) for offset in range(bounded(size, "size"))
    )
    return x / (bias + alpha / size * sum(others, first)) ** beta
