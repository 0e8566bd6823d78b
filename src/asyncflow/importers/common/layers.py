"""Neural-network layers that several formats have, as compositions of primitives.

Operands are tracers or plain arrays, and sizes are ints or traced numbers. Images have their channels last.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.operands import astype, product
from asyncflow.ir import DType
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.arrays.searching import top_indices
from asyncflow.passes.rewrite.normalisation import log_sum_exp_from_peak

Pairs = Sequence[tuple[Any, Any]]
# How a depth axis holds a block of pixels: (row, column, channel) or (channel, row, column).
BlockOrder = Literal["channels_inner", "channels_outer"]


def is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def widened(x: Any) -> Any:
    """Narrow floats as float32, so that a formula of several steps rounds once."""
    return astype(x, np.float32) if is_narrow_float(x.dtype) else x


def lowest(dtype: DType) -> Any:
    """The scalar that never wins a maximum."""
    return np.array(-np.inf if is_float(dtype) else dtype.kind != "b" and np.iinfo(dtype).min, dtype)


def highest(dtype: DType) -> Any:
    """The scalar that never wins a minimum."""
    return np.array(np.inf if is_float(dtype) else dtype.kind == "b" or np.iinfo(dtype).max, dtype)


def longest(lengths: Any) -> Any:
    """The largest of a vector of lengths, or zero if it is empty."""
    padded = ops.pad(lengths, np.zeros((), lengths.dtype), 1, 0, mode="constant")
    return ops.reduce_max(padded, axes=None, keepdims=False)


def sigmoid(x: Any) -> Any:
    return astype(1 / (1 + np.exp(-widened(x))), x.dtype)


def softplus(x: Any) -> Any:
    wide = widened(x)
    return astype(np.maximum(wide, 0) + np.log1p(np.exp(-np.abs(wide))), x.dtype)


def gelu(x: Any, approximate: bool = False) -> Any:
    wide = widened(x)
    if approximate:
        curve = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        curve = ops.erf(wide * math.sqrt(0.5))
    return astype(0.5 * wide * (1 + curve), x.dtype)


def _less_its_maximum(x: Any, axis: int) -> Any:
    return x - ops.reduce_max(x, axes=(axis,), keepdims=True)


def softmax(x: Any, axis: int = -1) -> Any:
    powers = np.exp(_less_its_maximum(widened(x), axis))
    return astype(powers / ops.reduce_sum(powers, axes=(axis,), keepdims=True), x.dtype)


def log_softmax(x: Any, axis: int = -1) -> Any:
    shifted = _less_its_maximum(widened(x), axis)
    return astype(shifted - log_sum_exp_from_peak(shifted, (axis,)), x.dtype)


def mean(x: Any, axes: Sequence[int], keepdims: bool = True) -> Any:
    """The mean of floats, in their own dtype."""
    total = ops.reduce_sum(widened(x), axes=tuple(axes), keepdims=keepdims)
    count = product([astype(ops.dim(x, axis=axis), np.int64) for axis in axes])
    return astype(total / astype(count, total.dtype), x.dtype)


def moments(x: Any, axes: Sequence[int]) -> tuple[Any, Any]:
    """The mean and the variance, with the reduced axes kept."""
    centre = mean(x, axes)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes)


def layer_norm(x: Any, axes: Sequence[int], epsilon: float, scale: Any = None, bias: Any = None) -> Any:
    wide = widened(x)
    deviation = wide - mean(wide, axes)
    return rms_norm(deviation, axes, epsilon, scale, bias, x.dtype)


def rms_norm(
    x: Any, axes: Sequence[int], epsilon: float, scale: Any = None, bias: Any = None, dtype: Any = None
) -> Any:
    wide = widened(x)
    result = wide / np.sqrt(mean(wide * wide, axes) + epsilon)
    result = result if scale is None else result * astype(scale, wide.dtype)
    result = result if bias is None else result + astype(bias, wide.dtype)
    return astype(result, x.dtype if dtype is None else dtype)


def batch_norm(x: Any, mean: Any, variance: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    """One multiply and one add, once the statistics are constants. They must broadcast against `x`."""
    wide = widened(x)
    mean, variance, scale, bias = (astype(part, wide.dtype) for part in (mean, variance, scale, bias))
    factor = scale / np.sqrt(variance + epsilon)
    return astype(wide * factor + (bias - mean * factor), x.dtype)


def flipped(x: Any, axis: int) -> Any:
    return ops.slice_axis(x, ops.END, ops.BEFORE_START, axis=axis, step=-1)


def top_k(x: Any, k: Any, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
    """The values in order, and their int64 indices. Of equal values, the earlier comes first."""
    indices = top_indices(widened(x), k, axis=axis, largest=largest)
    return ops.take_along_axis(x, indices, axis=axis), indices


def one_hot(indices: Any, depth: Any, on: Any, off: Any, axis: int = -1) -> Any:
    """An index outside `[0, depth)` gives all `off`. `on` and `off` share a dtype."""
    classes = positions(depth, axis, indices.ndim + 1)
    return ops.where(ops.expand_dims(astype(indices, np.int64), axes=(axis,)) == classes, on, off)


def same_padding(
    spatial: Sequence[Any],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    extra_first: bool = False,
) -> list[tuple[Any, Any]]:
    """The (before, after) widths that give `ceil(size / stride)` windows. Traced only where they must be."""
    pairs = []
    for size, taps, stride, dilation in zip(spatial, window, strides, dilations):
        reach = (taps - 1) * dilation
        total = reach if stride == 1 or reach == 0 else np.maximum(reach - (size - 1) % stride, 0)
        total = total if isinstance(total, Tracer) else int(total)
        small = total // 2
        pairs.append((total - small, small) if extra_first else (small, total - small))
    return pairs


def with_static_padding(x: Any, padding: Pairs, fill: Any = 0) -> tuple[Any, tuple[tuple[int, int], ...]]:
    """`x`, and the `padding` attribute for a conv or pool of it. Traced widths are applied to `x` here."""
    widths = [width for pair in padding for width in pair]
    if not any(isinstance(width, Tracer) for width in widths):
        return x, tuple((int(before), int(after)) for before, after in padding)
    return ops.pad(x, astype(fill, x.dtype), 0, 0, *widths, 0, 0, mode="constant"), ((0, 0),) * len(padding)


def conv(
    x: Any,
    filters: Any,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Pairs,
    groups: int = 1,
    zeros: Sequence[Any] = (),
) -> Any:
    """`ops.conv`, with padding that may be traced. Given both zero points, it is `ops.integer_conv`."""
    if zeros and zeros[0].ndim and any(isinstance(width, Tracer) for pair in padding for width in pair):
        # Each image has its own zero point. Bytes wrap around, so the round trip loses nothing.
        x, padding = with_static_padding(x - zeros[0], padding)
        x = x + zeros[0]
    x, static = with_static_padding(x, padding, *zeros[:1])
    steps = {"strides": tuple(strides), "dilations": tuple(dilations), "padding": static, "groups": groups}
    return (ops.integer_conv if zeros else ops.conv)(x, filters, *zeros, **steps)


def pool(
    x: Any,
    reduce: Literal["max", "sum"],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Pairs,
) -> Any:
    """`ops.pool`, with padding that may be traced."""
    x, static = with_static_padding(x, padding, lowest(x.dtype) if reduce == "max" else 0)
    steps = {"window": tuple(window), "strides": tuple(strides), "dilations": tuple(dilations)}
    return ops.pool(x, reduce=reduce, padding=static, **steps)


def average_pool(
    x: Any,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Pairs,
    counted: Pairs | None = None,
) -> Any:
    """Each window's mean over the pixels that it covers, and over the `counted` part of the padding."""
    total = pool(widened(x), "sum", window, strides, dilations, padding)
    counted = counted or [(0, 0)] * len(padding)
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(padding, counted)]
    if all(isinstance(width, int) and width == 0 for pair in rest for width in pair):
        return astype(total / math.prod(window), x.dtype)
    spatial = [size + before + after for size, (before, after) in zip(x.shape[1:-1], counted)]
    ones = ops.broadcast_to(np.ones((), total.dtype), 1, *spatial, 1)
    return astype(total / pool(ones, "sum", window, strides, dilations, rest), x.dtype)


def depth_to_space(x: Any, block: int, order: BlockOrder = "channels_inner") -> Any:
    batch, height, width, depth = x.shape
    channels = depth // (block * block)
    if order == "channels_inner":
        parts, axes = (block, block, channels), (0, 1, 3, 2, 4, 5)
    else:
        parts, axes = (channels, block, block), (0, 1, 4, 2, 5, 3)
    moved = ops.transpose(ops.reshape(x, batch, height, width, *parts), axes=axes)
    return ops.reshape(moved, batch, height * block, width * block, channels)


def space_to_depth(x: Any, block: int, order: BlockOrder = "channels_inner") -> Any:
    batch, height, width, channels = x.shape
    rows, columns = height // block, width // block
    axes = (0, 1, 3, 2, 4, 5) if order == "channels_inner" else (0, 1, 3, 5, 2, 4)
    moved = ops.transpose(ops.reshape(x, batch, rows, block, columns, block, channels), axes=axes)
    return ops.reshape(moved, batch, rows, columns, channels * block * block)
