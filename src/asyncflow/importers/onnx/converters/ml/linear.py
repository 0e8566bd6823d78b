"""Linear models and support vector machines."""

import math
from itertools import combinations
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import spend_bytes, spend_steps
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.converters.ml import scores
from asyncflow.importers.onnx.registry import ML, chosen, converts
from asyncflow.importers.onnx.values import filled
from asyncflow.ir import Array
from asyncflow.ops.rules import require

Floats = tuple[float, ...]

# LIBSVM's bounds on a pairwise probability, and on the search for the classes' probabilities.
_SMALLEST_PROBABILITY = 1e-7
_MAX_COUPLING_STEPS = 100
_COUPLING_TOLERANCE = 0.005


def _affine(x: Any, coefficients: Floats, intercepts: Floats, count: int) -> Any:
    x = scores.as_rows(x)
    totals = ops.matmul(x, np.array(coefficients, x.dtype).reshape(count, -1).T)
    return totals + np.array(intercepts, x.dtype) if intercepts else totals


@converts("LinearRegressor", domain=ML)
def linear_regressor(
    x: Any, *, coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Any:
    return astype(
        scores.transformed(_affine(x, coefficients, intercepts, targets), post_transform), np.float32
    )


@converts("LinearClassifier", domain=ML)
def linear_classifier(
    x: Any,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Any = (),
    classlabels_strings: Any = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    labels = scores.strings_or_ints(classlabels_strings, classlabels_ints, "class labels")
    totals = _affine(x, coefficients, intercepts, len(intercepts) or len(labels))
    if totals.shape[1] == 1 and len(labels) == 2:
        label, totals = (
            scores.label_if(labels, totals > 0),
            scores.both_classes(totals, post_transform == "NONE"),
        )
    else:
        label = scores.best_label(labels, totals)
    return label, astype(scores.transformed(totals, post_transform), np.float32)


def _kernel(x: Any, vectors: Floats, count: int, kernel_type: str, kernel_params: Floats) -> Any:
    """Each row's similarity to each support vector."""
    x = scores.as_rows(x)
    gamma, offset, degree = kernel_params or (0.0, 0.0, 0.0)
    support = np.array(vectors, x.dtype).reshape(count, -1)
    if kernel_type == "RBF":
        return np.exp(-gamma * squared_distances(x, support))
    shapes = {
        "LINEAR": lambda products: products,
        "POLY": lambda products: (gamma * products + offset) ** degree,
        "SIGMOID": lambda products: np.tanh(gamma * products + offset),
    }
    return chosen(shapes, kernel_type, "kernel_type")(ops.matmul(x, support.T))


def squared_distances(a: Any, b: Any) -> Any:
    """Between each row of `a` and each of `b`. The expanded square cancels, so it is summed in float64."""
    wide_a, wide_b = astype(a, np.float64), astype(b, np.float64)
    lengths_a, lengths_b = (
        ops.reduce_sum(rows * rows, axes=(1,), keepdims=True) for rows in (wide_a, wide_b)
    )
    return astype(np.maximum(lengths_a + lengths_b.T - 2 * ops.matmul(wide_a, wide_b.T), 0), a.dtype)


@converts("SVMRegressor", domain=ML)
def svm_regressor(
    x: Any,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Any:
    x = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params) if n_supports else x
    totals = _affine(x, coefficients, rho[:1], 1)
    return astype(
        np.where(totals > 0, 1, -1) if one_class else scores.transformed(totals, post_transform), np.float32
    )


@converts("SVMClassifier", domain=ML)
def svm_classifier(
    x: Any,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Any = (),
    classlabels_strings: Any = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: tuple[int, ...] = (),
) -> Any:
    labels = scores.strings_or_ints(classlabels_strings, classlabels_ints, "class labels")
    if not sum(vectors_per_class):
        totals = _affine(x, coefficients, rho[:1], len(labels))
        return scores.best_label(labels, totals), astype(
            scores.transformed(totals, post_transform), np.float32
        )

    require(len(vectors_per_class) == len(labels) > 1, "vectors_per_class needs an entry for each class")
    contests = math.comb(len(labels), 2)
    spend_steps(0, contests)
    spend_bytes(
        8 * contests * (len(labels) + sum(map(abs, vectors_per_class))), "a table of its pairs of classes"
    )
    similarities = _kernel(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    dtype, pairs = similarities.dtype, list(combinations(range(len(labels)), 2))
    owners = np.repeat(np.arange(len(labels)), vectors_per_class)
    weights = np.array(coefficients, dtype).reshape(len(labels) - 1, len(owners))
    by_pair = [weights[j - 1] * (owners == i) + weights[i] * (owners == j) for i, j in pairs]
    margins = ops.matmul(similarities, np.stack(by_pair, axis=1)) + np.array(rho, dtype)
    firsts, seconds = (np.eye(len(labels), dtype=dtype)[list(side)] for side in zip(*pairs))
    votes = ops.matmul(astype(margins > 0, dtype), firsts - seconds) + seconds.sum(axis=0)
    if prob_a:
        wins = layers.sigmoid(-(margins * np.array(prob_a, dtype) + np.array(prob_b, dtype)))
        totals = _coupled(np.clip(wins, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY), firsts, seconds)
    else:
        totals = scores.both_classes(margins, post_transform != "NONE") if len(labels) == 2 else margins
    return scores.best_label(labels, votes), astype(scores.transformed(totals, post_transform), np.float32)


def _coupled(wins: Any, firsts: Array, seconds: Array) -> Any:
    """The classes' probabilities from those of each pair's first class winning (Wu, Lin and Weng, 2004)."""
    count, rows = firsts.shape[1], wins.shape[0]
    # The probabilities minimise the sum over pairs of (losses * p[first] - wins * p[second]) ** 2.
    wins = ops.expand_dims(wins, axes=(2,))
    terms = (1 - wins) * firsts - wins * seconds
    form = ops.matmul(np.swapaxes(terms, 1, 2), terms)
    classes = np.arange(count)

    def slopes(p: Any) -> tuple[Any, Any]:
        slope = ops.reduce_sum(form * ops.expand_dims(p, axes=(1,)), axes=(2,), keepdims=False)
        return slope, ops.reduce_sum(slope * p, axes=(1,), keepdims=True)

    def improve(at: Any, p: Any) -> tuple[Any, Any, Any]:
        slope, value = slopes(p)
        curvature = ops.take(ops.take(form, at, axis=1), at, axis=1)
        change = (value - ops.expand_dims(ops.take(slope, at, axis=1), axes=(1,))) / curvature[:, None]
        return at + 1 < count, (at + 1, (p + np.where(at == classes, change, 0)) / (1 + change)), ()

    def sweep(done: Any, p: Any) -> tuple[Any, Any, Any]:
        slope, value = slopes(p)
        unsettled = ops.reduce_any(
            np.abs(slope - value) >= _COUPLING_TOLERANCE / count, axes=(1,), keepdims=True
        )
        better = np.where(unsettled, control.loop(True, improve, (0, p), 1)[0][1], p)
        again = ops.reduce_any(unsettled, axes=None, keepdims=False) & (done + 1 < _MAX_COUPLING_STEPS)
        return again, (done + 1, better), ()

    start = filled(1 / count, wins.dtype, [rows, count])
    return ops.ensure_shape(control.loop(True, sweep, (0, start), 1)[0][1], rows, count)
