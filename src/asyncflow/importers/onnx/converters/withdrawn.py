"""Experimental ops that the standard has withdrawn. Models of the time still hold them."""

from typing import Any

import numpy as np

from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import along
from asyncflow.importers.onnx.converters.slicing import slice_axes
from asyncflow.importers.onnx.registry import NodeUse, converts
from asyncflow.importers.onnx.values import part

converts("DynamicSlice")(slice_axes)


@converts("Affine", widens=True)
def affine(x: Any, *, alpha: float = 1.0, beta: float = 0.0) -> Any:
    return alpha * x + beta


@converts("ScaledTanh", widens=True)
def scaled_tanh(x: Any, *, alpha: float = 1.0, beta: float = 1.0) -> Any:
    return alpha * np.tanh(beta * x)


@converts("ParametricSoftplus", widens=True)
def parametric_softplus(x: Any, *, alpha: float = 1.0, beta: float = 1.0) -> Any:
    return alpha * layers.softplus(beta * x)


@converts("Scale", "ImageScaler", widens=True)
def scale_image(x: Any, *, scale: float = 1.0, bias: tuple[float, ...] = ()) -> Any:
    return x * scale + along(np.array(bias, x.dtype), 1, x.ndim) if bias else x * scale


@converts("Crop")
def crop(x: Any, *, border: tuple[int, ...], scale: tuple[int, ...] = ()) -> Any:
    """`scale` is the result's height and width, and takes the place of the last two borders."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return part(part(x, top, top + height, 2), left, left + width, 3)


@converts("MeanVarianceNormalization", widens=True)
def standardise(
    node: NodeUse,
    x: Any,
    *,
    axes: tuple[int, ...] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Any:
    """It came back in opset 9, with `axes` in place of the two flags."""
    if node.opset < 9:
        axes = (0, *range(1 if across_channels else 2, x.ndim))
    mean, variance = layers.moments(x, axes or range(x.ndim))
    return (x - mean) / (np.sqrt(variance) + epsilon) if normalize_variance else x - mean
