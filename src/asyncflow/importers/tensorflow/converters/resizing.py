"""Resizing, cropping and warping images."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import resampling
from asyncflow.importers.common.operands import cast
from asyncflow.importers.common.resampling import Filter
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import checked, integers, nonnegative, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import FLOAT32

# TensorFlow looks bicubic weights up in a table with this many entries for each pixel.
_CUBIC_TABLE_SIZE = 1024


def _positions(count: Any) -> Tensor:
    return cast(ops.iota(count), FLOAT32)


def _sizes(size: Tensor) -> list[Any]:
    return integers(checked(size, size > 0, "the new size must be positive"), 2)


def resized(images: Tensor, size: Tensor, along: Callable[[Tensor, int, Any], Tensor]) -> Tensor:
    """`along(images, axis, new size)`, for the width and then the height."""
    height, width = _sizes(size)
    return along(along(with_rank(images, 4), 2, width), 1, height)


def _step(old: Any, new: Any, align_corners: bool) -> Tensor:
    """The distance between new pixels, in old ones."""
    ends = cast(np.greater(new, 1), INT64) if align_corners else 0
    return cast(old - ends, FLOAT32) / cast(new - ends, FLOAT32)


def _coordinates(old: Any, new: Any, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    step = _step(old, new, align_corners)
    return (_positions(new) + 0.5) * step - 0.5 if half_pixel_centers else _positions(new) * step


@converts("ResizeNearestNeighbor")
def resize_nearest(
    images: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    def along(x: Tensor, axis: int, new: Any) -> Tensor:
        coordinates = (_positions(new) + 0.5 * half_pixel_centers) * _step(x.shape[axis], new, align_corners)
        return resampling.nearest(x, axis, coordinates, "half_up" if align_corners else "floor")

    return resized(images, size, along)


@converts("ResizeBilinear")
def resize_bilinear(
    images: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    def along(x: Tensor, axis: int, new: Any) -> Tensor:
        coordinates = _coordinates(x.shape[axis], new, align_corners, half_pixel_centers)
        return resampling.interpolate(x, axis, coordinates, resampling.LINEAR)

    return resized(cast(images, FLOAT32), size, along)


@converts("ResizeBicubic")
def resize_bicubic(
    images: Tensor, size: Tensor, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    kernel = resampling.cubic(-0.5 if half_pixel_centers else -0.75)

    def along(x: Tensor, axis: int, new: Any) -> Tensor:
        exact = _coordinates(x.shape[axis], new, align_corners, half_pixel_centers)
        coordinates = np.rint(exact * _CUBIC_TABLE_SIZE) / _CUBIC_TABLE_SIZE
        return resampling.interpolate(x, axis, coordinates, kernel, exclude_outside=half_pixel_centers)

    return resized(cast(images, FLOAT32), size, along)


@converts("ResizeArea")
def resize_area(images: Tensor, size: Tensor, *, align_corners: bool = False) -> Tensor:
    def along(x: Tensor, axis: int, new: Any) -> Tensor:
        step = _step(x.shape[axis], new, align_corners)
        rows = ops.expand_dims(_positions(new), axes=(1,))
        start, end = rows * step, (rows + 1) * step
        taps = np.floor(start) + _positions(cast(np.ceil(step), INT64) + 1)
        covered = np.maximum(np.minimum(taps + 1, end) - np.maximum(taps, start), 0)
        return resampling.weighted_sum(
            x, axis, np.minimum(cast(taps, INT64), x.shape[axis] - 1), covered / step
        )

    return resized(cast(images, FLOAT32), size, along)


def _lanczos(radius: int) -> Filter:
    def weight(distance: Tensor) -> Tensor:
        angle = np.pi * distance
        curve = radius * np.sin(angle) * np.sin(angle / radius) / (angle * angle)
        return np.where(distance > radius, 0, np.where(distance <= 1e-3, 1, curve))

    return Filter(radius, weight)


def _mitchell(d: Tensor) -> Tensor:
    near, far = (7 / 6 * d - 2) * d * d + 8 / 9, ((-7 / 18 * d + 2) * d - 10 / 3) * d + 16 / 9
    return np.where(d < 1, near, np.where(d < 2, far, 0))


_KERNELS = {
    "box": Filter(1, lambda d: 0.5 - 0.5 * np.sign(d - 0.5)),
    "gaussian": Filter(2, lambda d: np.where(d < 1.5, np.exp(-2 * d * d), 0)),
    "keyscubic": resampling.cubic(-0.5),
    "mitchellcubic": Filter(2, _mitchell),
    "triangle": resampling.LINEAR,
    **{f"lanczos{radius}": _lanczos(radius) for radius in (1, 3, 5)},
}


@converts("ScaleAndTranslate")
def scale_and_translate(
    images: Tensor,
    size: Tensor,
    scale: Tensor,
    translation: Tensor,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Tensor:
    kernel = _KERNELS[kernel_type.lower()]
    scale, translation = with_rank(scale, 1), with_rank(translation, 1)
    scale = checked(scale, scale > 0, "the scale must be positive")

    def along(x: Tensor, axis: int, new: Any) -> Tensor:
        step = 1 / ops.take(scale, axis - 1, axis=0)
        centres = (_positions(new) + 0.5) * step - step * ops.take(translation, axis - 1, axis=0)
        stretch = np.maximum(step, 1) if antialias else None
        sampled = resampling.interpolate(x, axis, centres - 0.5, kernel, stretch, exclude_outside=True)
        inside = (centres >= 0) & (centres <= x.shape[axis])
        return np.where(ops.reshape(inside, new, *[1] * (3 - axis)), sampled, 0)

    return resized(cast(images, FLOAT32), size, along)


def _sampled(
    read: Callable[[Tensor, Tensor], Tensor], rows: Tensor, columns: Tensor, nearest: bool
) -> Tensor:
    """Interpolates between the pixels that `read` gives for whole coordinates."""
    if nearest:
        return read(*(np.copysign(np.floor(np.abs(at) + 0.5), at) for at in (rows, columns)))
    top, left = np.floor(rows), np.floor(columns)
    down, across = (ops.expand_dims(part, axes=(-1,)) for part in (rows - top, columns - left))
    upper, lower = ((1 - across) * read(row, left) + across * read(row, left + 1) for row in (top, top + 1))
    return (1 - down) * upper + down * lower


def _pixels(images: Tensor, which: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The pixels at whole coordinates, or the nearest ones within the image."""
    places = (np.clip(cast(at, INT64), 0, size - 1) for at, size in zip((rows, columns), images.shape[1:]))
    return ops.gather(images, ops.expand_dims(which, axes=(1, 2)), *places)


def _is_inside(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    inside = (rows >= 0) & (rows <= images.shape[1] - 1) & (columns >= 0) & (columns <= images.shape[2] - 1)
    return ops.expand_dims(inside, axes=(-1,))


@converts("CropAndResize")
def crop_and_resize(
    images: Tensor,
    boxes: Tensor,
    box_indices: Tensor,
    size: Tensor,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Tensor:
    images, boxes = with_rank(images, 4), with_rank(boxes, 2)
    which = nonnegative(with_rank(box_indices, 1), "a box's image")

    def coordinates(axis: int, new: Any) -> Tensor:
        start, end = (ops.take(boxes, np.array([at]), axis=1) for at in (axis, axis + 2))
        span = cast(images.shape[1 + axis] - 1, FLOAT32)
        spread = start * span + _positions(new) * (
            (end - start) * span / cast(np.maximum(new - 1, 1), FLOAT32)
        )
        return ops.expand_dims(np.where(new > 1, spread, 0.5 * (start + end) * span), axes=(2 - axis,))

    def read(rows: Tensor, columns: Tensor) -> Tensor:
        return cast(_pixels(images, which, rows, columns), FLOAT32)

    rows, columns = (coordinates(axis, new) for axis, new in enumerate(_sizes(size)))
    crops = _sampled(read, rows, columns, nearest=method == "nearest")
    return np.where(_is_inside(images, rows, columns), crops, extrapolation_value)


def _folded_in(at: Tensor, size: Any, mode: str) -> Tensor:
    """Where a coordinate beyond the edge reads from."""
    size = cast(size, FLOAT32)
    if mode == "REFLECT":
        at = at % (2 * size)
        at = np.where(at >= size, 2 * size - at - 1, at)
    elif mode == "WRAP":
        turns = np.trunc(at / np.maximum(size - 1, 1))
        at = at - size * np.where(at < 0, turns - 1, np.where(at > size - 1, turns, 0))
    return at if mode == "CONSTANT" else np.clip(at, 0, size - 1)


@converts("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    images: Tensor,
    transforms: Tensor,
    size: Tensor,
    fill_value: Tensor = 0.0,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Tensor:
    images, (height, width) = with_rank(images, 4), _sizes(size)
    nearest = interpolation == "NEAREST"
    fill = cast(cast(fill_value, FLOAT32), images.dtype)
    x, y = _positions(width), ops.expand_dims(_positions(height), axes=(1,))
    a0, a1, a2, b0, b1, b2, c0, c1 = (
        ops.expand_dims(ops.take(with_rank(transforms, 2), at, axis=1), axes=(1, 2)) for at in range(8)
    )
    depth = c0 * x + c1 * y + 1

    def read(rows: Tensor, columns: Tensor) -> Tensor:
        pixels = _pixels(images, ops.iota(images.shape[0]), rows, columns)
        pixels = ops.where(_is_inside(images, rows, columns), pixels, fill)
        return pixels if nearest else cast(pixels, FLOAT32)

    rows = _folded_in((b0 * x + b1 * y + b2) / depth, images.shape[1], fill_mode)
    columns = _folded_in((a0 * x + a1 * y + a2) / depth, images.shape[2], fill_mode)
    warped = cast(_sampled(read, rows, columns, nearest), images.dtype)
    return ops.where(ops.expand_dims(depth == 0, axes=(-1,)), fill, warped)
