"""Activation functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.converters.shapes import flatten
from asyncflow.importers.onnx.registry import NodeUse, chosen, converts
from asyncflow.importers.onnx.values import indices_along

converts("Sigmoid")(layers.sigmoid)
converts("Softplus")(layers.softplus)


@converts("Relu")
def relu(x: Any) -> Any:
    return np.maximum(x, np.zeros((), x.dtype))


@converts("LeakyRelu", widens=True)
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return np.where(x < 0, x * alpha, x)


@converts("PRelu", widens=True)
def parametric_relu(x: Any, slope: Any) -> Any:
    return np.where(x < 0, x * slope, x)


@converts("ThresholdedRelu", widens=True)
def thresholded_relu(x: Any, *, alpha: float = 1.0) -> Any:
    return np.where(x > alpha, x, 0)


@converts("Elu", widens=True)
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    return np.where(x < 0, alpha * np.expm1(x), x)


@converts("Selu", widens=True)
def selu(x: Any, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return gamma * elu(x, alpha=alpha)


@converts("Celu", widens=True)
def celu(x: Any, *, alpha: float = 1.0) -> Any:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@converts("HardSigmoid", widens=True)
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.minimum(np.maximum(x * alpha + beta, 0), 1)


@converts("HardSwish", widens=True)
def hard_swish(x: Any) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converts("Softsign", widens=True)
def softsign(x: Any) -> Any:
    return x / (1 + np.abs(x))


@converts("Gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    return layers.gelu(x, chosen({"none": False, "tanh": True}, approximate, "approximate"))


def _softmax(x: Any, axis: int) -> Any:
    if x.dtype != np.float16:
        return layers.softmax(x, axis)
    # Each step rounds, as in the standard's definition.
    powers = np.exp(x - ops.reduce_max(x, axes=(axis,), keepdims=True))
    total = ops.reduce_sum(layers.widened(powers), axes=(axis,), keepdims=True)
    return powers / astype(total, x.dtype)


def _hardmax(x: Any, axis: int) -> Any:
    return astype(indices_along(x, axis) == ops.argmax(x, axis=axis, keepdims=True), x.dtype)


def _along_an_axis(function: Callable[[Any, int], Any]) -> Callable[..., Any]:
    def convert(node: NodeUse, x: Any, *, axis: int | None = None) -> Any:
        if node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Until then, `axis` split the array into the rows and the columns of a matrix.
        axis = 1 if axis is None else axis
        if axis == -1 or axis == x.ndim - 1:
            return function(x, -1)
        return ops.reshape(function(flatten(x, axis=axis), -1), *x.shape)

    return convert


softmax = converts("Softmax")(_along_an_axis(_softmax))
converts("LogSoftmax")(_along_an_axis(layers.log_softmax))
converts("Hardmax")(_along_an_axis(_hardmax))
