"""The ops that a gradient with respect to an input leaves in a graph, as in saliency maps."""

import math
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import cast, vector, zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.converters.activations import SELU_ALPHA, SELU_SCALE, per_channel
from asyncflow.importers.tensorflow.converters.convolution import Ints, Layout
from asyncflow.importers.tensorflow.converters.indexing import positions_of, strided_update
from asyncflow.importers.tensorflow.converters.reductions import total
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import conjugate, filled, integers, like, rank_of, with_rank
from asyncflow.importers.tensorflow.registry import converts


def _only(condition: Tensor, g: Tensor) -> Tensor:
    return ops.where(condition, g, like(0, g))


converts("ReluGrad")(lambda g, x: _only(x > like(0, x), g))
converts("Relu6Grad")(lambda g, x: _only((x > like(0, x)) & (x < like(6, x)), g))
converts("EluGrad")(lambda g, y: ops.where(y < like(0, y), (y + like(1, y)) * g, g))
converts("SoftplusGrad")(lambda g, x: g * layers.sigmoid(x))
converts("SoftsignGrad")(lambda g, x: g / np.square(np.abs(x) + like(1, x)))
converts("SigmoidGrad")(lambda y, g: g * y * (like(1, y) - y))
converts("TanhGrad")(lambda y, g: g * (like(1, y) - y * y))
converts("SqrtGrad")(lambda y, g: like(0.5, y) * g / conjugate(y))
converts("RsqrtGrad")(lambda y, g: like(-0.5, y) * g * conjugate(y * y * y))
converts("ReciprocalGrad", "InvGrad")(lambda y, g: -g * conjugate(y * y))


@converts("SeluGrad")
def selu(g: Tensor, y: Tensor) -> Tensor:
    return g * ops.where(y < like(0, y), y + like(SELU_SCALE * SELU_ALPHA, y), like(SELU_SCALE, y))


@converts("LeakyReluGrad")
def leaky_relu(g: Tensor, x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return ops.where(x > like(0, x), g, g * like(alpha, g))


def _beside_channels(x: Tensor, data_format: str) -> tuple[int, ...]:
    channels = 1 if data_format[1] == "C" else rank_of(x) - 1
    return tuple(axis for axis in range(rank_of(x)) if axis != channels)


@converts("BiasAddGrad")
def bias_add(g: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return total(g, _beside_channels(g, data_format), False)


@converts("BroadcastGradientArgs")
def broadcast_axes(first: Tensor, second: Tensor) -> dict[str, Tensor]:
    """The axes of their broadcast along which each shape has size 1; or none, if they are equal."""
    shapes = integers(first), integers(second)
    rank = max(map(len, shapes))
    padded = [vector([*[1] * (rank - len(sizes)), *sizes]) for sizes in shapes]
    differ = len(shapes[0]) != len(shapes[1]) or np.any(padded[0] != padded[1])
    return {
        f"r{at}": cast(positions_of((sizes == 1) & differ), first.dtype) for at, sizes in enumerate(padded)
    }


@converts("StridedSliceGrad")
def strided_slice(
    shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, g: Tensor, *, node: Node
) -> Tensor:
    return strided_update(filled(zero(g.dtype), integers(shape)), begin, end, strides, g, node=node)


@converts("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm(
    g: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    *spare: Tensor,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> dict[str, Tensor]:
    wide, x = (cast(with_rank(part, len(data_format)), scale.dtype) for part in (g, x))
    axes = _beside_channels(x, data_format)
    gain, centre, spread = (per_channel(part, x, data_format) for part in (scale, mean, variance))
    inverse = 1 / np.sqrt(spread + epsilon)
    normal, passed = (x - centre) * inverse, wide
    if is_training:
        passed = wide - layers.mean(wide, axes) - normal * layers.mean(wide * normal, axes)
    return {
        "x_backprop": cast(passed * gain * inverse, g.dtype),
        "scale_backprop": total(wide * normal, axes, False),
        "offset_backprop": total(wide, axes, False),
    }


def _unpooled(
    reduce: str,
    x: Tensor,
    g: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit: Ints,
    data_format: str,
) -> Tensor:
    layout = Layout.of(data_format)
    x, g = layout.to_channels_last(x), layout.to_channels_last(g)
    window, steps = layout.spatial(ksize), layout.spatial(strides)
    bounded(math.prod(map(abs, window)), "the size of the window")
    if np.prod(ksize) != np.prod(window):
        raise Unsupported("it pools over the batch or the channels")
    geometry: Any = window, steps, (1,) * len(window)
    widths = layout.padding(padding, explicit, x.shape[1:-1], *geometry)
    if reduce == "sum":
        g = g / layers.pool(
            filled(like(1, g), [1, *x.shape[1:-1], 1]), "sum", window, steps, geometry[2], widths
        )
    assert ops.pool.gradient is not None
    settings = dict(zip(("window", "strides", "dilations"), geometry))
    return layout.from_channels_last(ops.pool.gradient(g, None, x, reduce=reduce, padding=widths, **settings))


@converts("MaxPoolGrad")
def max_pool(
    x: Tensor,
    y: Tensor,
    g: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> Tensor:
    return _unpooled("max", x, g, ksize, strides, padding, explicit_paddings, data_format)


@converts("AvgPoolGrad")
def average_pool(
    shape: Tensor, g: Tensor, *, ksize: Ints, strides: Ints, padding: str, data_format: str = "NHWC"
) -> Tensor:
    return _unpooled(
        "sum", filled(like(0, g), integers(shape, 4)), g, ksize, strides, padding, (), data_format
    )
