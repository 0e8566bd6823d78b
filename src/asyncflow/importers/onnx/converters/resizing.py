"""Resize and Upsample. Coordinates are float32, as in ONNX Runtime, so that ties round the same way."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers, resampling
from asyncflow.importers.common.arrays import along
from asyncflow.importers.common.operands import astype, integer, is_constant, same
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.importers.onnx.values import elements, integers, is_empty
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.rules import axes_of, require

_ROUNDINGS = {
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
    "floor": "floor",
    "ceil": "ceil",
}
_ASPECT_POLICIES = {"stretch": None, "not_larger": np.minimum, "not_smaller": np.maximum}
# A scale with a denominator up to this gives an exact size, which stays symbolic.
_MAX_DENOMINATOR = 64


@dataclass(frozen=True)
class Axis:
    """How one axis changes. All are float32 scalars. `exact` is the new length before it is rounded."""

    old: Any
    new: Any
    exact: Any
    scale: Any
    start: Any
    end: Any


def _real(number: Any) -> Any:
    return astype(number, np.float32)


def _cropped(at: Any, axis: Axis) -> Any:
    last = axis.old - 1
    spread = axis.start * last + at * (axis.end - axis.start) * last / (axis.new - 1)
    return np.where(axis.new > 1, spread, 0.5 * (axis.start + axis.end) * last)


def _half_pixel(at: Any, axis: Axis) -> Any:
    return (at + 0.5) / axis.scale - 0.5


# From a new pixel's position to its coordinate among the old ones.
_COORDINATES = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, axis: (
        axis.old / 2 * (1 - axis.new / axis.exact) + _half_pixel(at, axis)
    ),
    "pytorch_half_pixel": lambda at, axis: np.where(axis.new > 1, _half_pixel(at, axis), 0),
    "align_corners": lambda at, axis: np.where(axis.new > 1, at * (axis.old - 1) / (axis.new - 1), 0),
    "asymmetric": lambda at, axis: at / axis.scale,
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}


def _is_given(vector: Any) -> bool:
    return vector is not None and not is_empty(vector)


def _scaled(size: Any, scale: Any) -> Any:
    if is_constant(scale):
        require(scale > 0, f"a scale must be positive, not {scale}")
        numerator, denominator = float(scale).as_integer_ratio()
        if denominator <= _MAX_DENOMINATOR:
            return size * numerator // denominator
    return integer(_real(size) * scale)


def _targets(old: list[Any], scales: Any, sizes: Any, policy: str) -> tuple[list[Any], list[Any]]:
    """The new size and the scale of each resized axis."""
    if not _is_given(sizes):
        require(_is_given(scales), "it needs scales or sizes")
        factors = elements(ops.ensure_shape(_real(scales), len(old)), "the scales")
        return [_scaled(size, factor) for size, factor in zip(old, factors)], factors
    new = integers(ops.ensure_shape(sizes, len(old)), "the sizes")
    factors = [_real(1) if same(a == b, 1) else _real(b) / _real(a) for a, b in zip(old, new)]
    pick = chosen(_ASPECT_POLICIES, policy, "keep_aspect_ratio_policy")
    if pick is None:
        return new, factors
    common = factors[0]
    for factor in factors[1:]:
        common = pick(common, factor)
    return [integer(_real(size) * common + 0.5) for size in old], [common] * len(old)


@converts("Resize", since=11)
def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    kernels = {"nearest": None, "linear": resampling.LINEAR, "cubic": resampling.cubic(cubic_coeff_a)}
    kernel, rounding = chosen(kernels, mode, "mode"), chosen(_ROUNDINGS, nearest_mode, "nearest_mode")
    locate = chosen(_COORDINATES, coordinate_transformation_mode, "coordinate_transformation_mode")
    axes = axes_of(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in axes]
    new, factors = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    crops = locate is _cropped
    region = [_real(0)] * len(axes) + [_real(1)] * len(axes)
    if crops and _is_given(roi):
        region = elements(ops.ensure_shape(_real(roi), 2 * len(axes)), "the region")

    dtype, inside = x.dtype, np.array(True)
    if kernel is not None:
        x = (
            layers.widened(x)
            if is_float(dtype)
            else astype(x, np.float32 if dtype.itemsize < 4 else np.float64)
        )
    for axis, before, after, scale, start, end in zip(axes, old, new, factors, region, region[len(axes) :]):
        if same(scale, 1) and same(start, 0) and same(end, 1):
            continue
        change = Axis(_real(before), _real(after), _real(before) * scale, scale, start, end)
        coordinates = locate(_real(ops.iota(after)), change)
        if locate is _COORDINATES["tf_half_pixel_for_nn"]:
            coordinates = np.where(scale == 1, _real(ops.iota(after)), coordinates)
        if kernel is None:
            x = resampling.nearest(x, axis, coordinates, rounding)
        else:
            stretch = np.maximum(1 / scale, 1) if antialias else None
            x = resampling.interpolate(x, axis, coordinates, kernel, stretch, bool(exclude_outside))
        if crops:
            inside = inside & along((coordinates >= 0) & (coordinates <= change.old - 1), axis, x.ndim)
    if crops:
        x = ops.where(inside, x, astype(np.array(extrapolation_value), x.dtype))
    if x.dtype != dtype and not is_float(dtype):
        limits = np.iinfo(dtype)
        x = np.minimum(np.maximum(np.rint(x) if antialias or mode == "cubic" else x, limits.min), limits.max)
    return astype(x, dtype)


@converts("Upsample", since=7)
@converts("Resize", since=10)
def upsample(x: Any, given: Any = None, *, scales: Any = None, mode: str = "nearest") -> Any:
    factors = np.array(scales, np.float32) if given is None else given
    if mode.lower() != "nearest":
        return resize(
            x, None, factors, mode=mode.removeprefix("bi"), coordinate_transformation_mode="asymmetric"
        )
    old = list(x.shape)
    for axis, (after, scale) in enumerate(zip(*_targets(old, factors, None, "stretch"))):
        if not same(scale, 1):
            # These versions round up when they shrink.
            coordinates = _real(ops.iota(after)) / scale
            x = resampling.nearest(x, axis, np.where(scale < 1, np.ceil(coordinates), coordinates), "floor")
    return x
