"""Random ops. A node with a seed counts its draws in a variable, so every call gives new numbers."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import random
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype, is_constant, scalar
from asyncflow.importers.onnx.registry import NodeUse, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import filled
from asyncflow.ir import BOOL, INT64, Resource, TensorType
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.maths.random_bits import entropy


def _next_seed(node: NodeUse, seed: float | None) -> Any:
    if seed is None:
        return entropy()
    draws = Resource("variable", (TensorType((), INT64),), (frozen(np.array(0)),), f"draws_{node.number}")
    stream = [1, np.float64(seed).view(np.int64)]
    count = ops.variable_assign(1, resource=draws, combine="add")
    return ops.concatenate(np.array(stream, INT64), ops.expand_dims(count, axes=(0,)), axis=0)


@converts("RandomNormal")
def normal(
    node: NodeUse, *, shape: Any, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: Any = None
) -> Any:
    return random.normal(_next_seed(node, seed), shape, mean, scale, dtype_of(dtype))


@converts("RandomNormalLike")
def normal_like(
    node: NodeUse, x: Any, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: Any = None
) -> Any:
    return random.normal(_next_seed(node, seed), x.shape, mean, scale, dtype_of(dtype) if dtype else x.dtype)


@converts("RandomUniform")
def uniform(
    node: NodeUse, *, shape: Any, dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: Any = None
) -> Any:
    return random.uniform(_next_seed(node, seed), shape, low, high, dtype_of(dtype))


@converts("RandomUniformLike")
def uniform_like(
    node: NodeUse, x: Any, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: Any = None
) -> Any:
    return random.uniform(_next_seed(node, seed), x.shape, low, high, dtype_of(dtype) if dtype else x.dtype)


@converts("Bernoulli")
def bernoulli(node: NodeUse, chances: Any, *, dtype: int = 0, seed: Any = None) -> Any:
    drawn = random.uniform(_next_seed(node, seed), chances.shape) < astype(chances, np.float64)
    return astype(drawn, dtype_of(dtype) if dtype else chances.dtype)


@converts("Multinomial")
def multinomial(node: NodeUse, logits: Any, *, dtype: int = 6, sample_size: int = 1, seed: Any = None) -> Any:
    rows, classes = logits.shape
    repeated = ops.broadcast_to(
        ops.expand_dims(layers.widened(logits), axes=(1,)), rows, sample_size, classes
    )
    return astype(random.categorical(_next_seed(node, seed), repeated), dtype_of(dtype))


@converts("Dropout", widens=True)
def dropout(
    node: NodeUse,
    x: Any,
    rate: Any = None,
    training: Any = False,
    *,
    seed: Any = None,
    ratio: float = 0.5,
    is_test: int = 1,
) -> Any:
    # The mask was of the data's own dtype until opset 10.
    mask_dtype = BOOL if node.opset >= 10 else x.dtype
    if is_constant(training) and not np.any(training):
        return (x, filled(1, mask_dtype, x.shape)) if node.wants(1) else x
    rate = np.where(scalar(training), astype(scalar(ratio if rate is None else rate), x.dtype), 0)
    kept = random.uniform(_next_seed(node, seed), x.shape, dtype=x.dtype) >= rate
    return x * astype(kept, x.dtype) / (1 - rate), kept
