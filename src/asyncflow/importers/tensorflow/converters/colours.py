"""Colour spaces, and adjustments of colour."""

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import cast, scalar
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import checked, size_along
from asyncflow.importers.tensorflow.registry import converts


def _channels(images: Tensor) -> list[Tensor]:
    images = checked(images, size_along(images, -1) == 3, "the images must have 3 channels")
    return [ops.take(layers.widened(images), np.array([at]), axis=-1) for at in range(3)]


def _joined(like: Tensor, *channels: Tensor) -> Tensor:
    return cast(ops.concatenate(*channels, axis=-1), like.dtype)


def _hue_and_range(red: Tensor, green: Tensor, blue: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The hue as a fraction of a turn, the brightest channel, and how far the darkest lies below it."""
    value = np.maximum(np.maximum(red, green), blue)
    spread = value - np.minimum(np.minimum(red, green), blue)
    sixths = np.where(
        red == value,
        (green - blue) / spread,
        np.where(green == value, (blue - red) / spread + 2, (red - green) / spread + 4),
    )
    hue = np.where(spread > 0, sixths / 6, 0)
    return np.where(hue < 0, hue + 1, hue), value, spread


def _red_green_blue(hue: Tensor, value: Tensor, spread: Tensor) -> list[Tensor]:
    sixths = hue * 6
    levels = np.abs(sixths - 3) - 1, 2 - np.abs(sixths - 2), 2 - np.abs(sixths - 4)
    return [value - spread * (1 - np.clip(level, 0, 1)) for level in levels]


def _saturation(value: Tensor, spread: Tensor) -> Tensor:
    return np.where(value > 0, spread / value, 0)


@converts("RGBToHSV")
def rgb_to_hsv(images: Tensor) -> Tensor:
    hue, value, spread = _hue_and_range(*_channels(images))
    return _joined(images, hue, _saturation(value, spread), value)


@converts("HSVToRGB")
def hsv_to_rgb(images: Tensor) -> Tensor:
    hue, saturation, value = _channels(images)
    return _joined(images, *_red_green_blue(hue, value, saturation * value))


@converts("AdjustHue")
def adjust_hue(images: Tensor, delta: Tensor) -> Tensor:
    hue, value, spread = _hue_and_range(*_channels(images))
    return _joined(images, *_red_green_blue((hue + scalar(delta)) % 1, value, spread))


@converts("AdjustSaturation")
def adjust_saturation(images: Tensor, scale: Tensor) -> Tensor:
    hue, value, spread = _hue_and_range(*_channels(images))
    saturation = np.clip(_saturation(value, spread) * scalar(scale), 0, 1)
    return _joined(images, *_red_green_blue(hue, value, saturation * value))


@converts("AdjustContrastv2")
def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    wide = layers.widened(images)
    centre = layers.mean(wide, (-3, -2))
    return cast((wide - centre) * scalar(factor) + centre, images.dtype)
