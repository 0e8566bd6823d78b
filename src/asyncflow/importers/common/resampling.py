"""Resizing, one axis at a time: each new position is a weighted sum of the old ones near a coordinate.

Coordinates are float vectors, in which the old pixels lie at 0, 1, 2 and so on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.operands import astype

Rounding = Literal["floor", "ceil", "half_down", "half_up"]

# Up to this many taps are separate gathers, which fuse; more are one gather and a sum.
MAX_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class Filter:
    """The weight of a pixel at a distance, which is zero from `radius` on."""

    radius: int
    weight: Callable[[Any], Any]


LINEAR = Filter(1, lambda distance: np.maximum(1 - distance, 0))


def cubic(a: float) -> Filter:
    """Keys's cubic convolution. `a` is the slope at distance 1."""

    def weight(d: Any) -> Any:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
        return np.where(d <= 1, near, np.where(d < 2, far, 0))

    return Filter(2, weight)


def nearest(x: Any, axis: int, coordinates: Any, rounding: Rounding) -> Any:
    if rounding in ("floor", "half_up"):
        rounded = np.floor(coordinates + (0.5 if rounding == "half_up" else 0))
    else:
        rounded = np.ceil(coordinates - (0.5 if rounding == "half_down" else 0))
    return ops.take(x, _clamped(rounded, x.shape[axis]), axis=axis)


def interpolate(
    x: Any, axis: int, coordinates: Any, kernel: Filter, stretch: Any = None, exclude_outside: bool = False
) -> Any:
    """Resamples floats. Taps beyond an edge take the edge's value, or with `exclude_outside` no weight.

    `stretch`, which is at least 1, widens the kernel so that shrinking doesn't alias.
    """
    size, dtype = x.shape[axis], coordinates.dtype
    reach = kernel.radius if stretch is None else astype(np.ceil(kernel.radius * stretch), np.int64)
    centres = ops.expand_dims(coordinates, axes=(1,))
    taps = np.floor(centres) + astype(ops.iota(2 * reach) - (reach - 1), dtype)
    distances = np.abs(taps - centres)
    weights = kernel.weight(distances if stretch is None else distances / stretch)
    if exclude_outside:
        weights = np.where((taps >= 0) & (taps < size), weights, 0)
    if exclude_outside or stretch is not None:
        total = ops.reduce_sum(weights, axes=(1,), keepdims=True)
        weights = weights / np.where(total == 0, 1, total)
    return weighted_sum(x, axis, _clamped(taps, size), astype(weights, x.dtype))


def weighted_sum(x: Any, axis: int, indices: Any, weights: Any) -> Any:
    """`indices` and `weights` are `[new size, taps]`."""
    axis %= x.ndim
    weights = ops.expand_dims(weights, axes=tuple(range(2, x.ndim - axis + 1)))
    taps = indices.shape[1]
    if isinstance(taps, Tracer) or taps > MAX_UNROLLED_TAPS:
        return ops.reduce_sum(ops.take(x, indices, axis=axis) * weights, axes=(axis + 1,), keepdims=False)
    first, *others = (
        ops.take(x, ops.take(indices, tap, axis=1), axis=axis) * ops.take(weights, tap, axis=1)
        for tap in range(taps)
    )
    return sum(others, first)


def _clamped(whole_numbers: Any, size: Any) -> Any:
    return np.minimum(np.maximum(astype(whole_numbers, np.int64), 0), size - 1)
