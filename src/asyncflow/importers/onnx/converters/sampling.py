"""Ops that read images at coordinates that come from data."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers, resampling
from asyncflow.importers.common.arrays import along, positions
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import astype, product, scalar
from asyncflow.importers.onnx.converters.windows import geometry, window_of
from asyncflow.importers.onnx.registry import MICROSOFT, NodeUse, chosen, converts
from asyncflow.importers.onnx.values import elements, filled, integers, moved, part
from asyncflow.ir import INT64
from asyncflow.ops.flow.checks import ensure
from asyncflow.ops.models import selection

# The whole-numbered coordinates around a point on one axis, each with its weight.
Taps = list[tuple[Any, Any]]
# Beyond any image, and still exact as a float32.
_FAR = 2.0**24


def _taps(coordinate: Any, kernel: resampling.Filter | None) -> Taps:
    coordinate = np.minimum(np.maximum(coordinate, -_FAR), _FAR)
    if kernel is None:
        return [(astype(np.rint(coordinate), INT64), 1)]
    places = [np.floor(coordinate) + offset for offset in range(1 - kernel.radius, 1 + kernel.radius)]
    return [(astype(place, INT64), kernel.weight(np.abs(place - coordinate))) for place in places]


def _clamped(index: Any, size: Any) -> Any:
    return np.minimum(np.maximum(index, 0), size - 1)


def _sampled(
    image: Any, leading: Sequence[Any], taps: Sequence[Taps], edge: Callable[..., Any] | None
) -> list[Any]:
    """The weighted pixels around each point of `[*leading, *spatial, channels]`.

    `edge(index, size)` brings an index inside the image; without it, pixels outside are zero.
    """
    bounded(math.prod(map(len, taps)), "the number of pixels around a point")
    sizes, terms = image.shape[len(leading) : -1], []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner)
        pixels = ops.gather(image, *leading, *map(edge or _clamped, indices, sizes))
        for index, size in zip(indices, sizes) if edge is None else ():
            inside = ops.expand_dims((index >= 0) & (index < size), axes=(-1,))
            pixels = ops.where(inside, pixels, np.zeros((), image.dtype))
        weight = math.prod(weights)
        terms.append(pixels if isinstance(weight, int) else pixels * ops.expand_dims(weight, axes=(-1,)))
    return terms


def _total(terms: list[Any]) -> Any:
    return sum(terms[1:], terms[0])


@converts("GridSample", widens=True)
@converts("GridSample", domain=MICROSOFT, widens=True)
def grid_sample(
    x: Any, grid: Any, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Any:
    def reflected(index: Any, size: Any) -> Any:
        period = np.maximum(2 * size - 2, 1) if align_corners else 2 * size
        index = index % period
        return np.where(index < size, index, period - index - (0 if align_corners else 1))

    kernels = {"nearest": None, "linear": resampling.LINEAR, "cubic": resampling.cubic(-0.75)}
    kernel = chosen(kernels, mode.removeprefix("bi"), "mode")
    edge = chosen({"zeros": None, "border": _clamped, "reflection": reflected}, padding_mode, "padding_mode")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        # The grid lists the last axis first.
        unit, length = (
            ops.take(layers.widened(grid), -1 - axis, axis=-1) + 1,
            astype(size, layers.widened(grid).dtype),
        )
        taps.append(_taps(unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2, kernel))
    batch = positions(x.shape[0], 0, x.ndim - 1)
    return moved(astype(_total(_sampled(moved(x, 1, -1), [batch], taps, edge)), x.dtype), -1, 1)


@converts("AffineGrid", widens=True)
def affine_grid(transforms: Any, sizes: Any, *, align_corners: int = 0) -> Any:
    """The standard's function body drops the batch axis when its size is 1."""
    spatial = integers(sizes, "the size")[2:]
    rank = len(spatial)
    transforms = ops.ensure_shape(transforms, -1, rank, rank + 1)
    transforms = ops.expand_dims(transforms, axes=tuple(range(1, 1 + rank)))
    grid = ops.take(transforms, rank, axis=-1)
    for axis, size in enumerate(spatial):
        steps, length = astype(ops.iota(size), grid.dtype), astype(size, grid.dtype)
        places = 2 * steps / np.maximum(length - 1, 1) if align_corners else (2 * steps + 1) / length
        grid = grid + along(places - 1, 1 + axis, 2 + rank) * ops.take(transforms, rank - 1 - axis, axis=-1)
    return grid


@converts("DeformConv", widens=True)
def deformable_conv(
    x: Any,
    weights: Any,
    offsets: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: tuple[int, ...] = (),
    **steps: Any,
) -> Any:
    window = kernel_shape or window_of(weights)
    shape = geometry(x.shape[2:], kernel_shape=window, **steps)
    (batch, channels, *spatial), counts, rank = x.shape, offsets.shape[2:], len(window)
    offsets = ops.reshape(
        offsets, batch, offset_group, bounded(math.prod(window), "the size of the window"), rank, *counts
    )
    taps = []
    for axis, in_window in enumerate(np.indices(window).reshape(rank, -1)):
        starts = ops.iota(counts[axis]) * shape.strides[axis] - shape.padding[axis][0]
        plain = along(starts, 3 + axis, 3 + rank) + along(in_window * shape.dilations[axis], 2, 3 + rank)
        taps.append(_taps(astype(plain, x.dtype) + ops.take(offsets, axis, axis=3), resampling.LINEAR))
    image = moved(ops.reshape(x, batch, offset_group, channels // offset_group, *spatial), 2, -1)
    leading = positions(batch, 0, 3 + rank), positions(offset_group, 1, 3 + rank)
    # [batch, offset group, tap, *counts, channel]
    patches = _total(_sampled(image, leading, taps, None))
    if mask is not None:
        patches = patches * ops.reshape(mask, *patches.shape[:-1], 1)
    depth, outputs = channels // group * math.prod(window), weights.shape[0]
    columns = ops.reshape(moved(patches, -1, 2), batch, group, depth, product(counts))
    result = ops.matmul(ops.reshape(weights, group, outputs // group, depth), columns)
    result = ops.reshape(result, batch, outputs, *counts)
    return result if bias is None else result + along(bias, 1, x.ndim)


@converts("RoiAlign", widens=True)
def roi_align(
    node: NodeUse,
    x: Any,
    regions: Any,
    images: Any,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0, "": 0.5 if node.opset >= 16 else 0.0}
    shift = chosen(shifts, coordinate_transformation_mode, "coordinate_transformation_mode")
    averages = chosen({"avg": True, "max": False}, mode, "mode")

    pixels, regions = moved(x, 1, -1), ops.ensure_shape(regions, -1, 4)
    count, bins = regions.shape[0], (output_height, output_width)
    corners = layers.flipped(ops.reshape(regions, count, 2, 2), 2) * spatial_scale - shift
    starts, ends = (ops.take(corners, at, axis=1) for at in (0, 1))
    widths = (ends - starts if shift else np.maximum(ends - starts, 1)) / np.array(bins, x.dtype)
    grids = (
        filled(sampling_ratio, x.dtype, [count, 2]) if sampling_ratio > 0 else np.maximum(np.ceil(widths), 0)
    )
    samples = ops.reduce_prod(grids, axes=(1,), keepdims=False)
    samples = astype(
        ensure(samples, samples <= _FAR, message="a region is not finite, or is far too large"), INT64
    )
    grids = np.maximum(grids, 1)

    def step(region: Any, sample: Any, pooled: Any) -> tuple[Any, Any, Any]:
        """One sample in every bin of a region. Each step is the same size, so the whole loop is compiled."""
        start, width, grid, total, image = (
            ops.take(each, region, axis=0) for each in (starts, widths, grids, samples, images)
        )
        taps, across = [], astype(ops.take(grid, 1, axis=0), INT64)
        for axis, place in enumerate((sample // across, sample % across)):
            first, size, points = (ops.take(each, axis, axis=0) for each in (start, width, grid))
            at = (
                first
                + astype(ops.iota(bins[axis]), x.dtype) * size
                + (astype(place, x.dtype) + 0.5) * size / points
            )
            at, length = along(at, axis, 2), astype(pixels.shape[1 + axis], x.dtype)
            near = astype((at >= -1) & (at <= length), x.dtype)
            taps.append(
                [(index, weight * near) for index, weight in _taps(_clamped(at, length), resampling.LINEAR)]
            )
        terms = _sampled(pixels, [astype(image, INT64)], taps, _clamped)
        # The maximum is of the weighted pixels, as the standard's reference has it.
        value = _total(terms) / astype(total, x.dtype) if averages else reduce(np.maximum, terms)
        value = moved(np.where(total > 0, value, 0), -1, 0)
        pooled = ops.scatter(pooled, value, region, combine="add" if averages else "maximum")
        is_last = sample + 1 >= total
        region = region + astype(is_last, INT64)
        return region < count, (region, np.where(is_last, 0, sample + 1), pooled), ()

    blank, zero = filled(0 if averages else -np.inf, x.dtype, [count, x.shape[1], *bins]), np.zeros((), INT64)
    return control.loop(count > 0, step, (zero, zero, blank), 1)[0][2]


@converts("MaxRoiPool", widens=True)
def max_roi_pool(x: Any, regions: Any, *, pooled_shape: tuple[int, int], spatial_scale: float = 1.0) -> Any:
    def maxima(image: Any, start: Any, end: Any, axis: int) -> Any:
        bins = pooled_shape[axis]
        start, end = (np.trunc(at * spatial_scale + np.copysign(0.5, at)) for at in (start, end))
        steps, width = along(astype(ops.iota(bins), x.dtype), 0, 2), np.maximum(end - start + 1, 1) / bins
        at = astype(ops.iota(image.shape[axis]), x.dtype) - start
        covered = (at >= np.floor(steps * width)) & (at < np.ceil((steps + 1) * width))
        covered = ops.expand_dims(covered, axes=tuple(range(2, 4 - axis)))
        masked = ops.where(covered, ops.expand_dims(image, axes=(axis,)), layers.lowest(x.dtype))
        return ops.reduce_max(masked, axes=(axis + 1,), keepdims=False)

    def step(at: Any) -> tuple[Any, Any, Any]:
        image, left, top, right, bottom = elements(ops.take(regions, at, axis=0), "a region")
        pooled = maxima(
            maxima(ops.take(pixels, astype(image, INT64), axis=0), top, bottom, 0), left, right, 1
        )
        return at + 1 < count, (at + 1,), np.where(pooled == -np.inf, 0, pooled)

    pixels, regions = moved(x, 1, -1), ops.ensure_shape(regions, -1, 5)
    count = regions.shape[0]
    pooled = control.loop(count > 0, step, (0,), 1)[1]
    return moved(ops.reshape(pooled, count, *pooled_shape, x.shape[1]), -1, 1)


@converts("NonMaxSuppression", widens=True)
def non_max_suppression(
    boxes: Any,
    scores: Any,
    limit: Any = None,
    overlap: Any = None,
    floor: Any = None,
    *,
    center_point_box: int = 0,
) -> Any:
    if center_point_box:
        centres, halves = part(boxes, 0, 2), part(boxes, 2, 4) / 2
        boxes = ops.concatenate(centres - halves, centres + halves, axis=-1)
    settings = (
        np.array(default, dtype) if value is None else scalar(value)
        for value, default, dtype in (
            (limit, 0, INT64),
            (overlap, 0, boxes.dtype),
            (floor, -np.inf, boxes.dtype),
        )
    )
    return selection.non_max_suppression(boxes, scores, *settings)
