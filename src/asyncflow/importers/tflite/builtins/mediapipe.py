"""MediaPipe's custom ops: those of its segmenters, and those that crop features round a face's landmarks."""

import itertools
import struct
from types import SimpleNamespace
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import vector
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.operands import rank_of, sliced, with_rank
from asyncflow.importers.tflite import schema
from asyncflow.importers.tflite.builtins.activations import activate
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin

# In the C structs that some of these have for options.
_SAME = 1


def _struct(node: Invocation, fields: str) -> SimpleNamespace:
    names = fields.split()
    numbers = struct.unpack_from(f"<{len(names)}I", node.operator.custom_options)
    return SimpleNamespace(**dict(zip(names, numbers)))


@builtin("CUSTOM:Convolution2DTransposeBias")
def transpose_conv(node: Invocation, x: Any, filters: Any, bias: Any) -> Any:
    """Filters are `[outputs, height, width, channels]`."""
    options, x = _struct(node, "padding stride_w stride_h"), with_rank(x, 4)
    strides, is_same = (options.stride_h, options.stride_w), options.padding == _SAME
    sizes = (
        size * stride if is_same else (size - 1) * stride + taps
        for size, stride, taps in zip(x.shape[1:3], strides, filters.shape[1:3])
    )
    shape = vector([x.shape[0], *sizes, filters.shape[0]])
    geometry = {"strides": (1, *strides, 1), "padding": "SAME" if is_same else "VALID"}
    taps = ops.transpose(filters, axes=(1, 2, 0, 3))
    return as_tensorflow("Conv2DBackpropInput", shape, taps, x, **geometry) + bias


def _pooling(node: Invocation) -> tuple[tuple[int, int], tuple[int, int], SimpleNamespace]:
    options = _struct(node, "padding stride_w stride_h window_w window_h activation")
    bounded(options.window_h * options.window_w, "the size of the window")
    return (options.window_h, options.window_w), (options.stride_h, options.stride_w), options


@builtin("CUSTOM:MaxPoolingWithArgmax2D")
def max_pool_with_places(node: Invocation, x: Any) -> list[Any]:
    """A place counts within its window, and has 0.1 added so that it survives truncation."""
    (window, strides, options), x = _pooling(node), with_rank(x, 4)
    widths = [(0, 0)] * 2
    if options.padding == _SAME:
        widths = layers.same_padding(x.shape[1:3], window, strides, (1, 1))
    x = ops.pad(x, layers.lowest(x.dtype), 0, 0, *widths[0], *widths[1], 0, 0, mode="constant")

    def tap(*offsets: int) -> Any:
        picked = x
        for axis, (offset, size, stride) in enumerate(zip(offsets, window, strides), 1):
            picked = ops.slice_axis(picked, offset, x.shape[axis] - size + offset + 1, axis=axis, step=stride)
        return picked

    best = tap(0, 0)
    places: Any = np.float32(0.1)
    for at, offsets in enumerate(itertools.product(*map(range, window))):
        values = tap(*offsets)
        best, places = np.maximum(best, values), np.where(values > best, np.float32(at + 0.1), places)
    return [activate(best, schema.ENUMS["activation"][options.activation]), places]


@builtin("CUSTOM:MaxUnpooling2D")
def max_unpool(node: Invocation, x: Any, places: Any) -> Any:
    (window, strides, _), x = _pooling(node), with_rank(x, 4)
    batch, height, width, channels = x.shape
    offsets, spots, sizes = np.divmod(places.astype(np.int64), window[1]), [], []
    for axis, (count, size, stride, offset) in enumerate(zip((height, width), window, strides, offsets), 1):
        spot = positions(count, axis, 4) * stride - np.maximum((count - 1) * (stride - size), 0) // 2 + offset
        # What falls outside goes to one more row or column, which is dropped.
        spots.append(np.where((spot < 0) | (spot >= count * size), count * size, spot))
        sizes.append(count * size)
    zeros = ops.broadcast_to(np.zeros((), x.dtype), batch, sizes[0] + 1, sizes[1] + 1, channels)
    spread = ops.scatter(zeros, x, positions(batch, 0, 4), *spots, positions(channels, 3, 4), combine="set")
    return sliced(sliced(spread, 1, 0, sizes[0]), 2, 0, sizes[1])


def _sampled(image: Any, xs: Any, ys: Any) -> Any:
    """Bilinear, with zeros outside. The coordinates are `[batch, height, width]`."""
    batch, height, width, channels = image.shape
    pixels, firsts = ops.reshape(image, -1, channels), positions(batch, 0, 3) * (height * width)

    def taps(at: Any, size: Any) -> Any:
        for corner in (np.floor(at), np.floor(at) + 1):
            is_inside = (corner >= 0) & (corner < size)
            weight = np.where(is_inside, 1 - np.abs(at - corner), 0)
            yield np.where(is_inside, corner, 0).astype(np.int64), ops.expand_dims(weight, axes=(3,))

    return sum(
        ops.take(pixels, firsts + row * width + column, axis=0) * (down * across)
        for (row, down), (column, across) in itertools.product(taps(ys, height), taps(xs, width))
    )


@builtin("CUSTOM:Resampler")
def resample(node: Invocation, image: Any, warp: Any) -> Any:
    return _sampled(with_rank(image, 4), *(ops.take(with_rank(warp, 4), at, axis=3) for at in range(2)))


def _transformed(matrix: Any, xs: Any, ys: Any, rank: int) -> list[Any]:
    """Points in a plane, through a 4×4 matrix for each item of the batch."""
    entries = ops.reshape(matrix, -1, *[1] * (rank - 1), 16)
    rows = ([ops.take(entries, start + at, axis=-1) for at in (0, 1, 3)] for start in (0, 4))
    return [across * xs + down * ys + shift for across, down, shift in rows]


@builtin("CUSTOM:TransformTensorBilinear")
def transform_image(node: Invocation, image: Any, matrix: Any) -> Any:
    options, image = node.custom_options(), with_rank(image, 4)
    centres = (
        positions(bounded(options[name], name), axis, 3).astype(np.float32) + 0.5
        for name, axis in (("output_width", 2), ("output_height", 1))
    )
    xs, ys = (each - 0.5 for each in _transformed(matrix, next(centres), next(centres), 3))
    is_inside = (xs >= 0) & (xs <= image.shape[2] - 1) & (ys >= 0) & (ys <= image.shape[1] - 1)
    return np.where(ops.expand_dims(is_inside, axes=(3,)), _sampled(image, xs, ys), 0)


@builtin("CUSTOM:TransformLandmarks")
def transform_landmarks(node: Invocation, landmarks: Any, matrix: Any) -> Any:
    if rank_of(landmarks) == 4:
        raise Unsupported("its first version")
    xs, ys = (ops.take(with_rank(landmarks, 3), at, axis=2) for at in range(2))
    return ops.concatenate(np.stack(_transformed(matrix, xs, ys, 2), axis=2), sliced(landmarks, 2, 2), axis=2)


@builtin("CUSTOM:Landmarks2TransformMatrix")
def crop_matrix(node: Invocation, landmarks: Any) -> Any:
    """From a crop's pixels to the image's: the box round some landmarks, turned until two are level."""
    if "output_height" not in node.custom_options():
        raise Unsupported("its first version")
    options = node.custom_options(lists=("subset_idxs",))
    points = ops.reshape(landmarks, with_rank(landmarks, 3).shape[0], -1, 3)
    xs, ys = (ops.take(points, at, axis=2) for at in range(2))
    left, right = options["left_rotation_idx"], options["right_rotation_idx"]
    rise, run = (ops.take(each, right, axis=1) - ops.take(each, left, axis=1) for each in (ys, xs))
    angle = options["target_rotation_radians"] - np.arctan2(rise, run)
    cos, sin = np.cos(angle), np.sin(angle)
    xs, ys = (ops.take(each, np.array(options["subset_idxs"], np.int64), axis=1) for each in (xs, ys))

    def side(turned: Any, scale: float, pixels: int) -> tuple[Any, Any]:
        """Where the crop starts along a turned axis, and the size of a pixel."""
        low, high = turned.min(axis=1), turned.max(axis=1)
        return (low + high) / 2 - scale * (high - low) / 2, scale * (high - low) / pixels

    u, across = side(cos[:, None] * xs - sin[:, None] * ys, options["scale_x"], options["output_width"])
    v, down = side(sin[:, None] * xs + cos[:, None] * ys, options["scale_y"], options["output_height"])
    zero, one = np.zeros_like(u), np.ones_like(u)
    rows = (
        [cos * across, sin * down, zero, cos * u + sin * v],
        [-sin * across, cos * down, zero, cos * v - sin * u],
        [zero, zero, one, zero],
        [zero, zero, zero, one],
    )
    return np.stack([np.stack(row, axis=1) for row in rows], axis=1)
