"""Convolution and pooling, over any number of spatial axes, with channels last.

Images are `[batch, *spatial, channels]`. `padding` has a (before, after) pair for each spatial axis.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from asyncflow.ir import Array, Op, Size, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.arrays.indexing import concatenate, pad, slice_axis
from asyncflow.ops.arrays.products import matmul, product_cost
from asyncflow.ops.arrays.reductions import argmax
from asyncflow.ops.arrays.shapes import reshape
from asyncflow.ops.registry import Trait, define
from asyncflow.ops.rules import ints, leading_rows, require, require_numbers, same_dtype, same_size

Steps = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


def _check_geometry(x: Value, window: Sequence[Size], strides: Steps, dilations: Steps) -> None:
    require_numbers(x)
    require(
        0 < x.ndim - 2 == len(window) == len(strides) == len(dilations),
        f"window {tuple(window)}, strides {strides} and dilations {dilations} don't fit {x.type}",
    )
    steps = (*strides, *dilations, *(size for size in window if isinstance(size, int)))
    require(min(steps) > 0, "windows, strides and dilations must be positive")


def window_counts(
    spatial: Sequence[Size], window: Sequence[Size], strides: Steps, dilations: Steps, padding: Padding
) -> list[Size]:
    """How many whole windows fit along each axis."""
    require(len(padding) == len(spatial), f"padding {padding} needs a pair for each spatial axis")
    require(all(min(pair) >= 0 for pair in padding), f"padding {padding} can't be negative")
    return [
        dims.relu((size + before + after - (taps - 1) * dilation - 1) // stride + 1)
        for size, taps, stride, dilation, (before, after) in zip(spatial, window, strides, dilations, padding)
    ]


def tap_slices(
    window: Sequence[int], counts: Sequence[Size], strides: Steps, dilations: Steps
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each position in the window, with the index of the pixels that it meets across all windows."""
    for tap in np.ndindex(*window):
        spans = zip(tap, counts, strides, dilations)
        yield tap, (slice(None), *(slice(t * d, t * d + n * s, s) for t, n, s, d in spans))


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def _grouped_product(pixels: Array, weights: Array, groups: int) -> Array:
    """`[..., groups * i]` by `[i, groups * o]`, group by group."""
    if groups == 1:
        return np.asarray(matmul.kernel(pixels, weights))
    lead, (inner, outer) = pixels.shape[:-1], weights.shape
    if inner == 1:
        return np.asarray((pixels if outer == groups else pixels.repeat(outer // groups, -1)) * weights[0])
    stacked = pixels.reshape(math.prod(lead), groups, inner).swapaxes(0, 1)
    result: Array = stacked @ weights.reshape(inner, groups, outer // groups).swapaxes(0, 1)
    return result.swapaxes(0, 1).reshape(*lead, outer)


def _check_filters(x: Value, filters: Value, strides: Steps, dilations: Steps, groups: int) -> None:
    same_dtype(x, filters)
    require(filters.ndim == x.ndim, f"filters {filters.type} don't fit {x.type}")
    _check_geometry(x, filters.shape[:-2], strides, dilations)
    require(groups > 0, "groups must be positive")
    same_size(x.shape[-1], filters.shape[-2] * groups)
    same_size(filters.shape[-1] % groups, 0)


def _conv_type(
    x: Value, filters: Value, *, strides: Steps, dilations: Steps, padding: Padding, groups: int
) -> TensorType:
    _check_filters(x, filters, strides, dilations, groups)
    counts = window_counts(x.shape[1:-1], filters.shape[:-2], strides, dilations, padding)
    return tensor([x.shape[0], *counts, filters.shape[-1]], x.dtype)


def _require_channels(x: Array, filters: Array, groups: int) -> None:
    fits = x.shape[-1] == filters.shape[-2] * groups and filters.shape[-1] % groups == 0
    require(fits, f"filters {filters.shape} in {groups} groups don't fit the channels of {x.shape}")


def _conv(
    x: Array, filters: Array, *, strides: Steps, dilations: Steps, padding: Padding, groups: int
) -> Array:
    _require_channels(x, filters, groups)
    window = filters.shape[:-2]
    counts = window_counts(x.shape[1:-1], window, strides, dilations, padding)
    padded, weights = np.pad(_widened(x), ((0, 0), *padding, (0, 0))), _widened(filters)
    result = np.zeros((len(x), *ints(counts), filters.shape[-1]), padded.dtype)
    for tap, pixels in tap_slices(window, counts, strides, dilations):
        result += _grouped_product(padded[pixels], weights[tap], groups)
    return np.asarray(result, x.dtype)


def _conv_cost(op: Op) -> Size:
    return product_cost(op, dims.product(op.operands[1].shape[:-1]))


def _padded(x: Any, padding: Padding, fill: float) -> Any:
    widths = (width for pair in ((0, 0), *padding, (0, 0)) for width in pair)
    return pad(x, np.array(fill, x.dtype), *widths, mode="constant")


def _taps(x: Any, window: Sequence[Any], counts: Sequence[Any], strides: Steps, dilations: Steps) -> Any:
    """The traced pixels that each position in the window meets."""
    for _, spans in tap_slices([int(size) for size in window], counts, strides, dilations):
        pixels = x
        for axis, span in enumerate(spans[1:], 1):
            pixels = slice_axis(pixels, span.start, span.stop, axis=axis, step=span.step)
        yield pixels


def _unpadded(spread: Any, spatial: Sequence[Any], padding: Padding) -> Any:
    """The part of a `conv_transpose` that lies over the image, with zeros where no window reached."""
    for axis, (size, (before, _)) in enumerate(zip(spatial, padding), 1):
        widths = [0] * (2 * spread.ndim)
        widths[2 * axis + 1] = np.maximum(before + size - spread.shape[axis], 0)
        spread = pad(spread, np.zeros((), spread.dtype), *widths, mode="constant")
        spread = slice_axis(spread, before, before + size, axis=axis, step=1)
    return spread


def _swapped(filters: Any, groups: int) -> Any:
    """Filters that lead from the outputs back to the channels."""
    *window, inner, outer = filters.shape
    grouped = reshape(filters, *window, inner, groups, outer // groups)
    return reshape(np.swapaxes(grouped, -1, -3), *window, outer // groups, groups * inner)


def _filter_gradient(
    image: Any, outputs: Any, window: Sequence[Any], strides: Steps, dilations: Steps, groups: int
) -> Any:
    """For each filter element, the sum over the windows of its pixel times its output."""
    count, inner, outer = math.prod(outputs.shape[:-1]), image.shape[-1] // groups, outputs.shape[-1]
    right = reshape(outputs, count, groups, outer // groups).transpose(1, 0, 2)
    products = [
        matmul(reshape(pixels, count, groups, inner).transpose(1, 2, 0), right).transpose(1, 0, 2)
        for pixels in _taps(image, window, outputs.shape[1:-1], strides, dilations)
    ]
    return reshape(concatenate(*products, axis=0), *window, inner, outer)


def _conv_gradient(g: Any, result: Any, x: Any, filters: Any, *, padding: Padding, **steps: Any) -> Any:
    return (
        lambda: _unpadded(
            conv_transpose(g, _swapped(filters, steps["groups"]), **steps), x.shape[1:-1], padding
        ),
        lambda: _filter_gradient(_padded(x, padding, 0), g, filters.shape[:-2], **steps),
    )


# Cross-correlation with filters `[*window, channels / groups, outputs]`.
conv = define(
    "conv",
    _conv_type,
    _conv,
    cost=_conv_cost,
    rows=leading_rows,
    gradient=_conv_gradient,
    traits=Trait.INFALLIBLE,
)


def _spread(spatial: Sequence[Size], window: Sequence[Size], strides: Steps, dilations: Steps) -> list[Size]:
    spans = zip(spatial, window, strides, dilations)
    return [dims.relu((size - 1) * stride + (taps - 1) * gap + 1) for size, taps, stride, gap in spans]


def _conv_transpose_type(
    x: Value, filters: Value, *, strides: Steps, dilations: Steps, groups: int
) -> TensorType:
    _check_filters(x, filters, strides, dilations, groups)
    spatial = _spread(x.shape[1:-1], filters.shape[:-2], strides, dilations)
    return tensor([x.shape[0], *spatial, filters.shape[-1]], x.dtype)


def _conv_transpose(x: Array, filters: Array, *, strides: Steps, dilations: Steps, groups: int) -> Array:
    _require_channels(x, filters, groups)
    window, pixels, weights = filters.shape[:-2], _widened(x), _widened(filters)
    spatial = _spread(x.shape[1:-1], window, strides, dilations)
    result = np.zeros((len(x), *ints(spatial), filters.shape[-1]), pixels.dtype)
    for tap, targets in tap_slices(window, x.shape[1:-1], strides, dilations):
        result[targets] += _grouped_product(pixels, weights[tap], groups)
    return np.asarray(result, x.dtype)


def _conv_transpose_gradient(g: Any, result: Any, x: Any, filters: Any, **steps: Any) -> Any:
    groups = steps["groups"]
    return (
        lambda: conv(g, _swapped(filters, groups), padding=((0, 0),) * (x.ndim - 2), **steps),
        lambda: _swapped(_filter_gradient(g, x, filters.shape[:-2], **steps), groups),
    )


# Adds each pixel times the filters (laid out as for `conv`) into its window. Nothing is cropped.
conv_transpose = define(
    "conv_transpose",
    _conv_transpose_type,
    _conv_transpose,
    cost=_conv_cost,
    rows=leading_rows,
    gradient=_conv_transpose_gradient,
)

Pooling = Literal["max", "sum"]


def _pool_type(
    x: Value, *, reduce: Pooling, window: Steps, strides: Steps, dilations: Steps, padding: Padding
) -> TensorType:
    _check_geometry(x, window, strides, dilations)
    require(is_float(x.dtype) or x.dtype.kind in "iu", f"can't pool {x.type}")
    counts = window_counts(x.shape[1:-1], window, strides, dilations, padding)
    return tensor([x.shape[0], *counts, x.shape[-1]], x.dtype)


def _pool(
    x: Array, *, reduce: Pooling, window: Steps, strides: Steps, dilations: Steps, padding: Padding
) -> Array:
    counts = window_counts(x.shape[1:-1], window, strides, dilations, padding)
    lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    combine, neutral = (np.maximum, lowest) if reduce == "max" else (np.add, 0)
    padded = np.pad(_widened(x), ((0, 0), *padding, (0, 0)), constant_values=neutral)
    result = np.full((len(x), *ints(counts), x.shape[-1]), neutral, padded.dtype)
    for _, pixels in tap_slices(window, counts, strides, dilations):
        combine(result, padded[pixels], out=result)
    return np.asarray(result, x.dtype)


def _pool_gradient(
    g: Any, result: Any, x: Any, *, reduce: Pooling, window: Steps, padding: Padding, **steps: Steps
) -> Any:
    """Each window's share goes to its first maximum, or to all of its pixels."""
    counts, taps = g.shape[1:-1], math.prod(window)
    shares, filters = g[..., None], np.ones((*window, 1, 1), g.dtype)
    if reduce == "max":
        pixels = np.stack(list(_taps(_padded(x, padding, -np.inf), window, counts, **steps)), -1)
        shares = np.where(argmax(pixels, axis=-1, keepdims=True) == np.arange(taps), shares, 0)
        filters = np.eye(taps, dtype=g.dtype).reshape(*window, taps, 1)
    # Channels join the batch, so that their number need not be static.
    batch, channels = x.shape[0], x.shape[-1]
    images = reshape(np.moveaxis(shares, -2, 1), batch * channels, *counts, filters.shape[-2])
    spread = _unpadded(conv_transpose(images, filters, groups=1, **steps), x.shape[1:-1], padding)
    return np.moveaxis(reshape(spread, batch, channels, *x.shape[1:-1]), 1, -1)


# Padding never wins a maximum, and adds nothing to a sum.
pool = define("pool", _pool_type, _pool, rows=leading_rows, gradient=_pool_gradient, traits=Trait.INFALLIBLE)
