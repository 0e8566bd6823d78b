"""The transposes of the convolutions, which TensorFlow names as their gradients."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import is_constant, zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.converters.convolution import Ints, Layout
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import integers, sliced, with_rank, with_shape
from asyncflow.importers.tensorflow.registry import converts


def _transposed(
    shape: Tensor,
    filters: Tensor,
    x: Tensor,
    layout: Layout,
    strides: Ints,
    dilations: Ints,
    padding: str,
    explicit: Ints = (),
    groups: int | None = None,
) -> Tensor:
    """`shape` and `filters` are those of the convolution that would give `x`."""
    x, filters = layout.to_channels_last(x), with_rank(filters, layout.rank)
    if not is_constant(*filters.shape):
        raise Unsupported("the shape of its filters must be known")
    *window, per_group, depth = filters.shape
    sizes: Any = integers(shape, layout.rank)
    channels = per_group
    if len(sizes) == layout.rank:
        channels, sizes = sizes[1 if layout.channels_first else -1], layout.spatial(sizes)
    groups = groups or (channels // per_group if is_constant(channels) else 1)
    split = ops.reshape(filters, *window, per_group, groups, depth // groups)
    swapped = ops.reshape(np.swapaxes(split, -1, -3), *window, depth // groups, groups * per_group)

    strides, dilations = layout.spatial(strides), layout.spatial(dilations)
    result = ops.conv_transpose(x, swapped, strides=strides, dilations=dilations, groups=groups)
    widths = layout.padding(padding, explicit, sizes, window, strides, dilations)
    for axis, (size, (before, _)) in enumerate(zip(sizes, widths), 1):
        # No window may have reached the last few pixels.
        missing = np.maximum(before + size - result.shape[axis], 0)
        if not is_constant(missing) or missing:
            extra = [missing if at == 2 * axis + 1 else 0 for at in range(2 * layout.rank)]
            result = ops.pad(result, zero(x.dtype), *extra, mode="constant")
        result = sliced(result, axis, before, before + size)
    return layout.from_channels_last(with_shape(result, (None, *sizes, channels)))


@converts("Conv2DBackpropInput")
def conv_2d_transpose(
    shape: Tensor,
    filters: Tensor,
    x: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (1, 1, 1, 1),
) -> Tensor:
    return _transposed(
        shape, filters, x, Layout.of(data_format), strides, dilations, padding, explicit_paddings
    )


@converts("Conv3DBackpropInputV2")
def conv_3d_transpose(
    shape: Tensor,
    filters: Tensor,
    x: Tensor,
    *,
    strides: Ints,
    padding: str,
    data_format: str = "NDHWC",
    dilations: Ints = (1, 1, 1, 1, 1),
) -> Tensor:
    return _transposed(shape, filters, x, Layout.of(data_format), strides, dilations, padding)


@converts("DepthwiseConv2dNativeBackpropInput")
def depthwise_conv_2d_transpose(
    shape: Tensor,
    filters: Tensor,
    x: Tensor,
    *,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
    dilations: Ints = (1, 1, 1, 1),
) -> Tensor:
    height, width, channels, multiplier = with_rank(filters, 4).shape
    grouped = ops.reshape(filters, height, width, 1, channels * multiplier)
    layout = Layout.of(data_format)
    return _transposed(shape, grouped, x, layout, strides, dilations, padding, explicit_paddings, channels)
