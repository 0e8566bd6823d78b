"""Convolution and pooling."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import cast, product
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.converters.resizing import resize_bilinear
from asyncflow.importers.tensorflow.converters.shapes import mirror_pad
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import constant_ints, rank_of, with_rank, with_shape
from asyncflow.importers.tensorflow.registry import converts

Ints = Sequence[int]


class Layout(NamedTuple):
    """Where the channels are, in images of some rank."""

    rank: int
    channels_first: bool

    @classmethod
    def of(cls, data_format: str) -> "Layout":
        if "VECT" in data_format:
            raise Unsupported(f"the data format {data_format} is not supported")
        return cls(len(data_format), data_format[1] == "C")

    def to_channels_last(self, x: Tensor) -> Tensor:
        x = with_rank(x, self.rank)
        return ops.transpose(x, axes=(0, *range(2, self.rank), 1)) if self.channels_first else x

    def from_channels_last(self, x: Tensor) -> Tensor:
        return (
            ops.transpose(x, axes=(0, self.rank - 1, *range(1, self.rank - 1))) if self.channels_first else x
        )

    def spatial(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        if len(per_axis) != self.rank:
            raise ValueError(f"{tuple(per_axis)} should have an entry for each of {self.rank} axes")
        return tuple(per_axis[2:] if self.channels_first else per_axis[1:-1])

    def padding(self, mode: str, explicit: Ints, sizes: Sequence[Any], *geometry: Ints) -> layers.Pairs:
        """The widths before and after each spatial axis. `geometry` is the window, strides and dilations."""
        if mode == "EXPLICIT":
            return self.spatial(list(zip(explicit[::2], explicit[1::2])))
        return layers.same_padding(sizes, *geometry) if mode == "SAME" else [(0, 0)] * len(sizes)  # type: ignore[arg-type]


def _convolved(
    x: Tensor, filters: Tensor, layout: Layout, strides: Ints, dilations: Ints, padding: str, explicit: Ints
) -> Tensor:
    x, filters = layout.to_channels_last(x), with_rank(filters, layout.rank)
    strides, dilations = layout.spatial(strides), layout.spatial(dilations)
    if not all(isinstance(size, int) for size in filters.shape[:-2]):
        raise Unsupported("the size of its window must be known")
    # With fewer channels in the filters than in the image, it is a grouped convolution.
    channels, per_group = x.shape[-1], filters.shape[-2]
    groups = max(channels // per_group, 1) if isinstance(channels, int) and isinstance(per_group, int) else 1
    widths = layout.padding(padding, explicit, x.shape[1:-1], filters.shape[:-2], strides, dilations)
    return layout.from_channels_last(layers.conv(x, filters, strides, dilations, widths, groups))


@converts("Conv2D")
def conv_2d(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (1, 1, 1, 1),
) -> Tensor:
    return _convolved(x, filters, Layout.of(data_format), strides, dilations, padding, explicit_paddings)


@converts("FusedPadConv2D")
def padded_conv_2d(
    x: Tensor, paddings: Tensor, filters: Tensor, *, mode: str, strides: Ints, padding: str
) -> Tensor:
    """TensorFlow 1's `optimize_for_inference` makes these."""
    return conv_2d(mirror_pad(x, paddings, mode=mode), filters, strides=strides, padding=padding)


@converts("FusedResizeAndPadConv2D")
def resized_conv_2d(
    x: Tensor,
    size: Tensor,
    *operands: Tensor,
    mode: str,
    strides: Ints,
    padding: str,
    resize_align_corners: bool = False,
) -> Tensor:
    resized = cast(resize_bilinear(x, size, align_corners=resize_align_corners), x.dtype)
    return padded_conv_2d(resized, *operands, mode=mode, strides=strides, padding=padding)


@converts("Conv3D")
def conv_3d(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NDHWC",
    dilations: Ints = (1, 1, 1, 1, 1),
) -> Tensor:
    return _convolved(x, filters, Layout.of(data_format), strides, dilations, padding, ())


@converts("Conv")
def conv(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "CHANNELS_LAST",
    dilations: Ints = (),
    batch_dims: int = 1,
) -> Tensor:
    layout = Layout(rank_of(filters), data_format == "CHANNELS_FIRST")
    x = with_rank(x, layout.rank - 1 + batch_dims)
    batch = x.shape[:batch_dims]
    images = ops.reshape(x, product(batch), *x.shape[batch_dims:])
    dilations = dilations or (1,) * layout.rank
    result = _convolved(images, filters, layout, strides, dilations, padding, explicit_paddings)
    return ops.reshape(result, *batch, *result.shape[1:])


@converts("DepthwiseConv2dNative")
def depthwise_conv_2d(
    x: Tensor,
    filters: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (1, 1, 1, 1),
) -> Tensor:
    height, width, channels, multiplier = with_rank(filters, 4).shape
    x = with_shape(x, [channels if letter == "C" else None for letter in data_format])
    grouped = ops.reshape(filters, height, width, 1, channels * multiplier)
    return _convolved(x, grouped, Layout.of(data_format), strides, dilations, padding, explicit_paddings)


def _pooled(
    pool: Callable[..., Tensor],
    x: Tensor,
    layout: Layout,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit: Ints,
) -> Tensor:
    x = layout.to_channels_last(x)
    window, steps = layout.spatial(ksize), layout.spatial(strides)
    depth = ksize[1 if layout.channels_first else -1]
    if ksize[0] != 1 or strides[0] != 1 or (depth != 1 and (pool is not _max_pool or max(window) != 1)):
        raise Unsupported("it pools over the batch, or over both channels and pixels")
    if depth != 1:
        groups = ops.reshape(x, *x.shape[:-1], x.shape[-1] // depth, depth)
        return layout.from_channels_last(np.max(groups, axis=-1))
    geometry = window, steps, (1,) * len(window)
    return layout.from_channels_last(
        pool(x, *geometry, layout.padding(padding, explicit, x.shape[1:-1], *geometry))
    )


def _max_pool(x: Tensor, *geometry: Any) -> Tensor:
    return layers.pool(x, "max", *geometry)


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> Tensor:
    return _pooled(_max_pool, x, Layout.of(data_format), ksize, strides, padding, explicit_paddings)


@converts("MaxPoolV2")
def max_pool_v2(
    x: Tensor, ksize: Tensor, strides: Tensor, *, padding: str, data_format: str = "NHWC"
) -> Tensor:
    window, steps = constant_ints(ksize, "the window"), constant_ints(strides, "the strides")
    return _pooled(_max_pool, x, Layout.of(data_format), window, steps, padding, ())


@converts("MaxPool3D")
def max_pool_3d(x: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NDHWC") -> Tensor:
    return _pooled(_max_pool, x, Layout.of(data_format), ksize, strides, padding, ())


@converts("AvgPool")
def average_pool(x: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NHWC") -> Tensor:
    return _pooled(layers.average_pool, x, Layout.of(data_format), ksize, strides, padding, ())


@converts("AvgPool3D")
def average_pool_3d(
    x: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NDHWC"
) -> Tensor:
    return _pooled(layers.average_pool, x, Layout.of(data_format), ksize, strides, padding, ())
