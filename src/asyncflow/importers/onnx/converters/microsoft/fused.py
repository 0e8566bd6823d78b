"""Fused activations, products, convolutions and normalisations."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.converters import (
    activations,
    indexing,
    normalisation,
    products,
    shapes,
    slicing,
    windows,
)
from asyncflow.importers.onnx.converters.ml.linear import squared_distances
from asyncflow.importers.onnx.registry import MICROSOFT, NodeUse, chosen, converts
from asyncflow.importers.onnx.values import moved, part

# By name: the function, and the keywords that its parameters go to.
_ACTIVATIONS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (np.clip, ("min", "max")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (activations.relu, ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (layers.sigmoid, ()),
    "Softplus": (layers.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (np.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}

converts("GatherND", domain=MICROSOFT)(indexing.gather_nd)
converts("Range", domain=MICROSOFT)(
    lambda start, limit, step=1: shapes.arange(start, limit, astype(step, start.dtype))
)
converts("Pad", domain=MICROSOFT)(slicing.pad)
converts("Trilu", domain=MICROSOFT)(shapes.triangle)
converts("ExpandDims", domain=MICROSOFT)(lambda x, axis: shapes.unsqueeze(x, axis))


@converts("Unique", domain=MICROSOFT)
def unique(x: Any) -> Any:
    values, _, places, counts = indexing.unique(x, sorted=0)
    return values, places, counts


def _plus(x: Any, *others: Any) -> Any:
    return sum((other for other in others if other is not None), x)


@converts("Gelu", "BiasGelu", domain=MICROSOFT, widens=True)
def gelu(x: Any, bias: Any = None) -> Any:
    return layers.gelu(_plus(x, bias))


@converts("FastGelu", domain=MICROSOFT, widens=True)
def fast_gelu(x: Any, bias: Any = None) -> Any:
    return layers.gelu(_plus(x, bias), approximate=True)


@converts("GemmFastGelu", domain=MICROSOFT, widens=True)
def product_fast_gelu(x: Any, weights: Any, bias: Any = None) -> Any:
    return fast_gelu(products.matmul(x, weights), bias)


@converts("QuickGelu", domain=MICROSOFT, widens=True)
def quick_gelu(x: Any, *, alpha: float = 1.702) -> Any:
    return x * layers.sigmoid(x if alpha == 1 else alpha * x)


@converts("BiasSplitGelu", domain=MICROSOFT, widens=True)
def split_gelu(x: Any, bias: Any) -> Any:
    x, half = x + bias, x.shape[-1] // 2
    return part(x, 0, half) * layers.gelu(part(x, half, 2 * half))


@converts("BiasAdd", domain=MICROSOFT, widens=True)
def add_bias(x: Any, bias: Any, skip: Any) -> Any:
    return x + bias + skip


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT, widens=True)
def fused_matmul(
    a: Any,
    b: Any,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    a, b = moved(a, 0, -2) if transBatchA else a, moved(b, 0, -2) if transBatchB else b
    a, b = (moved(x, -1, -2) if swapped and x.ndim > 1 else x for x, swapped in ((a, transA), (b, transB)))
    return products.matmul(a, b) if alpha == 1 else products.matmul(a, b) * alpha


@converts("FusedGemm", domain=MICROSOFT, widens=True)
def fused_gemm(*inputs: Any, activation: str = "", **attributes: Any) -> Any:
    function, keywords = chosen(_ACTIVATIONS, activation, "activation")
    given = {key: attributes.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma")}
    settings = {key: given[key] for key in keywords if given.get(key) is not None}
    return function(products.gemm(*inputs, **attributes), **settings)


@converts("FusedConv", domain=MICROSOFT, widens=True)
def fused_conv(
    x: Any,
    weights: Any,
    bias: Any = None,
    residual: Any = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Any:
    function, keywords = chosen(_ACTIVATIONS, activation, "activation")
    result = _plus(windows.conv(x, weights, bias, **attributes), residual)
    return function(result, **dict(zip(keywords, activation_params)))


@converts("NhwcConv", domain=MICROSOFT, widens=True)
def channels_last_conv(x: Any, weights: Any, bias: Any = None, **attributes: Any) -> Any:
    return _plus(windows.channels_last_conv(x, moved(weights, -1, 1), **attributes), bias)


@converts("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(node: NodeUse, x: Any, **attributes: Any) -> Any:
    return moved(windows.max_pool(node, moved(x, -1, 1), **attributes), 1, -1)


@converts("SkipLayerNormalization", domain=MICROSOFT, widens=True)
def skip_layer_norm(
    x: Any, skip: Any, scale: Any, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> Any:
    total = _plus(x, bias, skip)
    mean, variance = layers.moments(total, (-1,))
    return (
        layers.layer_norm(total, (-1,), epsilon, scale, shift),
        mean,
        1 / np.sqrt(variance + epsilon),
        total,
    )


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT, widens=True)
def skip_rms_norm(x: Any, skip: Any, scale: Any, bias: Any = None, *, epsilon: float = 1e-12) -> Any:
    total = _plus(x, bias, skip)
    inverse = 1 / np.sqrt(layers.mean(total * total, (-1,)) + epsilon)
    return layers.rms_norm(total, (-1,), epsilon, scale), np.zeros_like(inverse), inverse, total


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Any,
    segment_ids: Any,
    words: Any,
    positions: Any,
    segments: Any,
    scale: Any,
    shift: Any,
    mask: Any = None,
    position_ids: Any = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    position_ids = ops.iota(ids.shape[1]) if position_ids is None else position_ids
    lookups = (words, ids), (positions, position_ids), (segments, segment_ids)
    total = _plus(*(layers.widened(ops.take(table, at, axis=0)) for table, at in lookups if at is not None))
    kept = astype(np.zeros_like(ids) if mask is None else mask == 1, np.int32)
    result = layers.layer_norm(total, (-1,), epsilon, scale, shift)
    return (
        astype(result, words.dtype),
        ops.reduce_sum(kept, axes=(1,), keepdims=False),
        astype(total, words.dtype),
    )


@converts("GroupNorm", "SkipGroupNorm", domain=MICROSOFT, widens=True)
def group_norm(
    x: Any,
    scale: Any,
    shift: Any,
    skip: Any = None,
    bias: Any = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Any:
    if skip is not None:
        skip = (
            ops.expand_dims(skip, axes=(1, 2))
            if skip.ndim == 2
            else skip
            if channels_last
            else moved(skip, 1, -1)
        )
    total = _plus(x if channels_last else moved(x, 1, -1), skip, bias)
    result = normalisation.channels_last_group_norm(total, scale, shift, groups, epsilon)
    results = result * layers.sigmoid(result) if activation else result, total
    return results if channels_last else [moved(value, -1, 1) for value in results]


@converts("CDist", domain=MICROSOFT)
def distances(a: Any, b: Any, *, metric: str = "sqeuclidean") -> Any:
    squares = squared_distances(a, b)
    return (
        np.sqrt(squares) if chosen({"sqeuclidean": False, "euclidean": True}, metric, "metric") else squares
    )
