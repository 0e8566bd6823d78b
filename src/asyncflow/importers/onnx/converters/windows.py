"""Convolution and pooling. ONNX has channels first, and the primitives have them last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import along
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import astype, product
from asyncflow.importers.onnx.converters.slicing import padded
from asyncflow.importers.onnx.registry import NodeUse, chosen, converts
from asyncflow.importers.onnx.values import filled, indices_along, integers, moved, static
from asyncflow.ops.rules import require

Ints = tuple[int, ...]
# Whether the odd pixel of padding goes first; None where the pads are as given.
_AUTO_PADS = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": False, "SAME_LOWER": True}


@dataclass(frozen=True)
class Geometry:
    window: Ints
    strides: Ints
    dilations: Ints
    padding: layers.Pairs
    # `padding`, and what `ceil_mode` adds to it.
    reach: layers.Pairs


def geometry(
    spatial: Sequence[Any],
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Geometry:
    rank = len(spatial)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad != "VALID" else (0,) * 2 * rank
    fits = len(kernel_shape) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    require(fits, f"the kernel shape, strides, dilations and pads don't fit {rank} spatial axes")
    extra_first = chosen(_AUTO_PADS, auto_pad, "auto_pad")
    if extra_first is not None:
        pairs = layers.same_padding(spatial, kernel_shape, strides, dilations, extra_first)
        return Geometry(kernel_shape, strides, dilations, pairs, pairs)
    padding = reach = list(zip(pads[:rank], pads[rank:]))
    if ceil_mode:
        # Rounding up may add a window, but never one that starts in the padding.
        reach = [
            (before, min(after + stride - 1, max((taps - 1) * gap, after)))
            for (before, after), taps, stride, gap in zip(padding, kernel_shape, strides, dilations)
        ]
    return Geometry(kernel_shape, strides, dilations, padding, reach)


def window_of(weights: Any) -> Ints:
    return tuple(static(size, "the size of the filters") for size in weights.shape[2:])


def channels_last_conv(
    x: Any, weights: Any, *zeros: Any, group: int = 1, kernel_shape: Ints = (), **steps: Any
) -> Any:
    """`weights` are as ONNX has them: `[outputs, channels / group, *window]`."""
    shape = geometry(x.shape[1:-1], kernel_shape=kernel_shape or window_of(weights), **steps)
    filters = ops.transpose(weights, axes=(*range(2, weights.ndim), 1, 0))
    return layers.conv(x, filters, shape.strides, shape.dilations, shape.padding, group, zeros)


@converts("Conv", widens=True)
def conv(x: Any, weights: Any, bias: Any = None, **attributes: Any) -> Any:
    result = channels_last_conv(moved(x, 1, -1), weights, **attributes)
    return moved(result if bias is None else result + bias, -1, 1)


@converts("ConvTranspose", widens=True)
def conv_transpose(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "NOTSET",
    **steps: Any,
) -> Any:
    rank, window = x.ndim - 2, kernel_shape or window_of(weights)
    shape = geometry(x.shape[2:], kernel_shape=window, **steps)
    channels, outputs = weights.shape[:2]
    grouped = ops.reshape(weights, group, channels // group, outputs, *window)
    ordered = ops.transpose(grouped, axes=(*range(3, 3 + rank), 1, 0, 2))
    filters = ops.reshape(ordered, *window, channels // group, group * outputs)
    full = ops.conv_transpose(
        moved(x, 1, -1), filters, strides=shape.strides, dilations=shape.dilations, groups=group
    )

    extra, crops = output_padding or (0,) * rank, list(shape.padding)
    is_same = chosen(_AUTO_PADS, auto_pad, "auto_pad") is not None
    for axis in range(rank) if output_shape or is_same else ():
        if output_shape:
            total = full.shape[1 + axis] + extra[axis] - output_shape[axis - rank]
        else:
            total = max((window[axis] - 1) * shape.dilations[axis] + 1 + extra[axis] - shape.strides[axis], 0)
        cut = np.maximum(total, 0)
        before = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
        crops[axis] = before, total - before
    befores = [0, *(-before for before, _ in crops), 0]
    afters = [0, *(more - after for (_, after), more in zip(crops, extra)), 0]
    result = padded(full, befores, afters, np.zeros((), x.dtype))
    return moved(result if bias is None else result + bias, -1, 1)


def _pooled(x: Any, reduce: Any, shape: Geometry) -> Any:
    pooled = layers.pool(moved(x, 1, -1), reduce, shape.window, shape.strides, shape.dilations, shape.reach)
    return moved(pooled, -1, 1)


@converts("MaxPool")
def max_pool(node: NodeUse, x: Any, *, storage_order: int = 0, **attributes: Any) -> Any:
    shape = geometry(x.shape[2:], **attributes)
    maxima = _pooled(x, "max", shape)
    return (maxima, _places_of(maxima, x, shape, storage_order)) if node.wants(1) else maxima


def _places_of(maxima: Any, x: Any, shape: Geometry, column_major: int) -> Any:
    """The index in flat `x` of each window's first maximum."""
    bounded(math.prod(shape.window), "the size of the window")
    spatial = range(2, x.ndim)
    places: Any = 0
    for axis in (0, 1, *(reversed(spatial) if column_major else spatial)):
        places = places * x.shape[axis] + indices_along(x, axis)
    befores, afters = ([0, 0, *side] for side in zip(*shape.reach))
    places, x = padded(places, befores, afters, -1), padded(x, befores, afters, layers.lowest(x.dtype))
    found = filled(-1, places.dtype, maxima.shape)
    for tap in np.ndindex(*shape.window):
        value, place = x, places
        for axis, offset, stride, gap in zip(spatial, tap, shape.strides, shape.dilations):
            picks = ops.iota(maxima.shape[axis]) * stride + offset * gap
            value, place = ops.take(value, picks, axis=axis), ops.take(place, picks, axis=axis)
        found = np.where((found < 0) & ((value == maxima) | (value != value)), place, found)
    return found


@converts("AveragePool")
def average_pool(x: Any, *, count_include_pad: int = 0, **attributes: Any) -> Any:
    shape = geometry(x.shape[2:], **attributes)
    # What `ceil_mode` adds isn't counted, as in PyTorch. Only the standard has dilations, and it counts it.
    counted = (shape.reach if max(shape.dilations) > 1 else shape.padding) if count_include_pad else None
    steps = shape.window, shape.strides, shape.dilations
    return moved(layers.average_pool(moved(x, 1, -1), *steps, shape.reach, counted), -1, 1)


@converts("LpPool", widens=True)
def lp_pool(x: Any, *, p: float = 2, **attributes: Any) -> Any:
    return _pooled(np.abs(x) ** p, "sum", geometry(x.shape[2:], **attributes)) ** (1 / p)


@converts("GlobalAveragePool")
def global_average_pool(x: Any) -> Any:
    return layers.mean(x, range(2, x.ndim))


@converts("GlobalMaxPool")
def global_max_pool(x: Any) -> Any:
    return ops.reduce_max(x, axes=tuple(range(2, x.ndim)), keepdims=True)


@converts("GlobalLpPool", widens=True)
def global_lp_pool(x: Any, *, p: float = 2) -> Any:
    axes = tuple(range(2, x.ndim))
    # Scaled to at most 1, so that a high power doesn't overflow.
    peak = ops.reduce_max(np.abs(x), axes=axes, keepdims=True)
    scale = np.where((peak > 0) & np.isfinite(peak), peak, 1)
    return scale * ops.reduce_sum((np.abs(x) / scale) ** p, axes=axes, keepdims=True) ** (1 / p)


@converts("MaxUnpool")
def max_unpool(x: Any, places: Any, output_shape: Any = None, **attributes: Any) -> Any:
    shape = geometry(x.shape[2:], **attributes)
    spans = zip(x.shape[2:], shape.window, shape.strides, shape.padding)
    sizes = [*x.shape[:2], *((size - 1) * stride + taps - sum(pads) for size, taps, stride, pads in spans)]
    if output_shape is not None:
        sizes = integers(ops.ensure_shape(output_shape, x.ndim), "the output shape")
    zeros = filled(0, x.dtype, [product(sizes)])
    return ops.reshape(ops.scatter(zeros, x, places, combine="set"), *sizes)


@converts("Col2Im")
def columns_to_image(
    columns: Any,
    image_shape: Any,
    block_shape: Any,
    *,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Any:
    image, block = integers(image_shape, "the image shape"), integers(block_shape, "the block shape")
    rank = len(image)
    shape = geometry(image, kernel_shape=(1,) * rank, strides=strides, dilations=dilations, pads=pads)
    whole = [size + before + after for size, (before, after) in zip(image, shape.padding)]
    counts, picks = [], []
    for axis, (size, taps, stride, gap) in enumerate(zip(whole, block, shape.strides, shape.dilations)):
        counts.append((size - (taps - 1) * gap - 1) // stride + 1)
        starts = along(ops.iota(counts[-1]) * stride, rank + axis, 2 * rank)
        picks.append(along(ops.iota(taps) * gap, axis, 2 * rank) + starts)
    batch, channels = columns.shape[0], columns.shape[1] // product(block)
    patches = ops.reshape(columns, batch, channels, *block, *counts)
    patches = ops.transpose(patches, axes=(*range(2, 2 + 2 * rank), 0, 1))
    total = ops.scatter(filled(0, columns.dtype, [*whole, batch, channels]), patches, *picks, combine="add")
    befores, afters = ([0, 0, *(-width for width in side)] for side in zip(*shape.padding))
    return padded(
        ops.transpose(total, axes=(rank, rank + 1, *range(rank))), befores, afters, astype(0, total.dtype)
    )
