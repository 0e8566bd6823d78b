"""Builtins that combine or order the elements along axes."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, is_constant, product
from asyncflow.importers.tensorflow.operands import (
    checked,
    constant_int,
    constant_ints,
    is_ranked,
    size_along,
    with_shape,
)
from asyncflow.importers.tflite.quantisation import centred, fixed_point, multiply, saturate
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin, integer_form
from asyncflow.ops.rules import axis_of

_TENSORFLOW_NAMES = {
    "SUM": "Sum", "MEAN": "Mean", "REDUCE_PROD": "Prod", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min",
    "REDUCE_ALL": "All", "REDUCE_ANY": "Any",
}  # fmt: skip


def _distinct(axes: Any, x: Any) -> tuple[int, ...]:
    given = constant_ints(axes, "the axes")
    return tuple({axis_of(axis, x.ndim) if is_ranked(x) else axis: None for axis in given})


@builtin(*_TENSORFLOW_NAMES)
def reduce(node: Invocation, x: Any, axes: Any) -> Any:
    if is_constant(axes):
        axes = np.array(_distinct(axes, x), np.int32)
    elif not (is_ranked(x) or node.options.keep_dims):
        # This is how a converter reduces the whole of an input of any rank.
        every = ops.iota(ops.dim(ops.shape(x), axis=0))
        x = checked(x, with_shape(axes, every.shape) == every, "an input of any rank must be reduced whole")
        x, axes = ops.reshape(x, -1), np.zeros(1, np.int32)
    return as_tensorflow(_TENSORFLOW_NAMES[node.operator.name], x, axes, keep_dims=node.options.keep_dims)


@integer_form("SUM", "MEAN")
def quantised_sum(node: Invocation, x: Any, axes: Any) -> Any:
    source, axes = node.input(0), _distinct(axes, x)
    total = ops.reduce_sum(centred(x, source), axes=axes, keepdims=node.options.keep_dims)
    multiplier, shift = fixed_point(float(source.scale) / float(node.output.scale))
    if node.operator.name == "MEAN":
        # The division moves into the multiplier, which gains as many bits as it is about to lose.
        count = np.maximum(product([size_along(x, axis) for axis in axes]), np.int64(1))
        bits = np.minimum(np.sum(count >= 2 ** np.arange(1, 33)), 31 + shift)
        multiplier, shift = (multiplier << bits) // count, shift - bits
    return saturate(multiply(total, multiplier, shift), node.output)


@builtin("ARG_MAX", "ARG_MIN", stored=True)
def search(node: Invocation, x: Any, axis: Any) -> Any:
    find = ops.argmax if node.operator.name == "ARG_MAX" else ops.argmin
    return cast(find(x, axis=constant_int(axis, "the axis"), keepdims=False), node.output.dtype)


@builtin("CUMSUM")
def cumulative_sum(node: Invocation, x: Any, axis: Any) -> Any:
    return as_tensorflow("Cumsum", x, axis, exclusive=node.options.exclusive, reverse=node.options.reverse)


@builtin("TOPK_V2", stored=True)
def top_k(node: Invocation, x: Any, k: Any) -> Any:
    return as_tensorflow("TopKV2", x, k, index_type=node.operator.outputs[1].dtype)


@builtin("UNIQUE", stored=True)
def unique(node: Invocation, x: Any) -> Any:
    return as_tensorflow("Unique", x, out_idx=node.operator.outputs[1].dtype)
