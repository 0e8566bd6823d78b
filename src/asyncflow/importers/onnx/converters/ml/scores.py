"""What the classifiers and regressors share: rows in, and transformed scores and labels out."""

import math
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.registry import chosen
from asyncflow.ir import STRING, Array
from asyncflow.ir.dtypes import as_array
from asyncflow.ops.rules import require

# Scores this near zero count as zero for SOFTMAX_ZERO.
_NEARLY_ZERO = 1e-7
# The constant of Winitzki's approximation of the inverse error function, which ONNX Runtime uses.
_WINITZKI = 0.147


def as_rows(x: Any) -> Any:
    """A matrix of float32, or of float64 if `x` is that. A vector is one row."""
    x = x if x.dtype == np.float64 else astype(x, np.float32)
    return ops.expand_dims(x, axes=(0,)) if x.ndim == 1 else ops.ensure_shape(x, -1, -1)


def strings_or_ints(strings: Any, ints: Any, what: str) -> Array:
    require(len(strings) or len(ints), f"it has no {what}")
    return as_array(np.array(strings, STRING)) if len(strings) else np.array(ints, np.int64)


def _softmax_zero(scores: Any) -> Any:
    peak = ops.reduce_max(scores, axes=(1,), keepdims=True)
    powers = np.where(np.abs(scores) > _NEARLY_ZERO, np.exp(scores - peak), scores * np.exp(-peak))
    return powers / ops.reduce_sum(powers, axes=(1,), keepdims=True)


def _probit(scores: Any) -> Any:
    x = 2 * scores - 1
    logarithm = np.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    return math.sqrt(2) * np.copysign(np.sqrt(np.sqrt(middle * middle - logarithm / _WINITZKI) - middle), x)


# In the order of TreeEnsemble's numbers for them.
TRANSFORMS = {
    "NONE": lambda scores: scores,
    "SOFTMAX": layers.softmax,
    "LOGISTIC": layers.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def transformed(scores: Any, post_transform: str) -> Any:
    """A lone score is left alone by the transforms that would always make it 1."""
    if scores.shape[1] == 1 and post_transform.startswith("SOFTMAX"):
        return scores
    return chosen(TRANSFORMS, post_transform, "post_transform")(scores)


def best_label(labels: Array, scores: Any) -> Any:
    return ops.take(labels, ops.argmax(scores, axis=1, keepdims=False), axis=0)


def label_if(labels: Array, is_second: Any) -> Any:
    """One of two labels for each row, from a column of booleans."""
    first, second = (ops.take(labels, at, axis=0) for at in (0, 1))
    return ops.where(ops.squeeze(is_second, axes=(1,)), second, first)


def both_classes(score: Any, is_probability: bool) -> Any:
    """Two columns from the second class's alone."""
    signed = score * np.array([-1, 1], score.dtype)
    return signed + np.array([1, 0], score.dtype) if is_probability else signed
