"""Ops that look at each position of a sliding window by itself."""

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast, is_constant, product, zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.converters.convolution import Ints, Layout
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import last_two_merged, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, DType


def _patches(x: Tensor, window: Ints, strides: Ints, rates: Ints, padding: str, fill: Tensor) -> Tensor:
    """`[batch, *spatial, position in the window, channels]`. The geometry has an entry for every axis."""
    layout = Layout(len(window), channels_first=False)
    x = with_rank(x, layout.rank)
    window, strides, rates = map(layout.spatial, (window, strides, rates))
    widths = layout.padding(padding, (), x.shape[1:-1], window, strides, rates)
    x = ops.pad(x, fill, 0, 0, *(width for pair in widths for width in pair), 0, 0, mode="constant")
    # From the last axis back, each becomes two: the window, and the position in it.
    for axis, (taps, stride, rate) in reversed(list(enumerate(zip(window, strides, rates), 1))):
        count = (x.shape[axis] - (taps - 1) * rate - 1) // stride + 1
        x = ops.take(
            x,
            ops.expand_dims(ops.iota(count) * stride, axes=(1,))
            + np.arange(bounded(taps, "a window's size")) * rate,
            axis=axis,
        )
    x = ops.transpose(x, axes=(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1))
    return ops.reshape(x, *x.shape[: layout.rank - 1], product(window), x.shape[-1])


@converts("ExtractImagePatches")
def image_patches(x: Tensor, *, ksizes: Ints, strides: Ints, rates: Ints, padding: str) -> Tensor:
    return last_two_merged(_patches(x, ksizes, strides, rates, padding, zero(x.dtype)))


@converts("ExtractVolumePatches")
def volume_patches(x: Tensor, *, ksizes: Ints, strides: Ints, padding: str) -> Tensor:
    return last_two_merged(_patches(x, ksizes, strides, (1,) * 5, padding, zero(x.dtype)))


@converts("Dilation2D")
def dilation(x: Tensor, filters: Tensor, *, strides: Ints, rates: Ints, padding: str) -> Tensor:
    *window, channels = with_rank(filters, 3).shape
    if not is_constant(*window):
        raise Unsupported("the size of its window must be known")
    geometry, lowest = ((1, *window, 1), strides, rates, padding), layers.lowest(x.dtype)
    sums = _patches(x, *geometry, lowest) + ops.reshape(filters, product(window), channels)
    if x.dtype.kind in "iu":
        # The sum with an integer's lowest value may not be the lowest.
        is_pixel = _patches(ops.broadcast_to(True, 1, *x.shape[1:3], 1), *geometry, False)
        sums = ops.where(is_pixel, sums, lowest)
    return ops.reduce_max(sums, axes=(3,), keepdims=False)


@converts("MaxPoolWithArgmax")
def max_pool_with_places(
    x: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    Targmax: DType = INT64,
    include_batch_in_index: bool = False,
) -> dict[str, Tensor]:
    x, geometry = with_rank(x, 4), (ksize, strides, (1,) * 4, padding)
    counted = x.shape if include_batch_in_index else (1, *x.shape[1:])
    places = _patches(ops.reshape(ops.iota(product(counted)), *counted), *geometry, np.int64(-1))
    values = _patches(x, *geometry, layers.lowest(x.dtype))
    largest = ops.reduce_max(values, axes=(3,), keepdims=True)
    candidates = ops.where(
        ((values == largest) | (values != values)) & (places >= 0), places, layers.highest(INT64)
    )
    first = ops.reduce_min(candidates, axes=(3,), keepdims=False)
    return {"output": ops.squeeze(largest, axes=(3,)), "argmax": cast(first, Targmax)}


@converts("LRN")
def local_response_normalisation(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    wide = layers.widened(with_rank(x, 4))
    squares = ops.reshape(wide * wide, product(wide.shape[:3]), wide.shape[3], 1)
    sums = layers.pool(squares, "sum", (2 * depth_radius + 1,), (1,), (1,), [(depth_radius, depth_radius)])
    return cast(wide * (bias + alpha * ops.reshape(sums, *wide.shape)) ** -beta, x.dtype)
