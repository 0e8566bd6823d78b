"""Counting values into bins."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.creation import linspace
from asyncflow.frontend.numpy.dispatch import (
    as_inexact,
    as_number,
    as_strong,
    astype,
    check,
    dtype_of,
    implements,
    larger,
    product,
    result_type,
)
from asyncflow.frontend.numpy.shapes import flat, on_axis
from asyncflow.frontend.numpy.sorting import searchsorted
from asyncflow.frontend.trace.tracer import Tracer, as_operand
from asyncflow.ir import BOOL, INT64


def _tally(bins: Any, weights: Any, count: Any) -> Any:
    weights = as_strong(weights)
    return ops.scatter(ops.broadcast_to(np.zeros((), weights.dtype), count), weights, bins, combine="add")


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = as_operand(x)
    if x.dtype.kind not in "biu" or x.ndim != 1:
        raise TypeError("expected a vector of integers")
    x = astype(x, INT64)
    check(x >= 0, "np.bincount takes no negative values")
    count = larger(np.max(x, initial=-1) + 1, minlength)
    return _tally(x, 1 if weights is None else _weights(astype(weights, np.float64), x), count)


def _weights(weights: Any, x: Any) -> Any:
    return ops.ensure_shape(as_operand(weights), *x.shape)


def _automatic_width(x: Any) -> Any:
    robust, sturges = _RULES["fd"](x), _RULES["sturges"](x)
    if np.lib.NumpyVersion(np.__version__) < "2.3.0":
        return np.where(robust > 0, np.minimum(robust, sturges), sturges)
    return np.minimum(np.maximum(robust, _RULES["sqrt"](x) / 2), sturges)


# The width of a bin.
_RULES: dict[str, Callable[[Any], Any]] = {
    "sqrt": lambda x: np.ptp(x) / np.sqrt(x.size),
    "sturges": lambda x: np.ptp(x) / (np.log2(x.size) + 1.0),
    "rice": lambda x: np.ptp(x) / (2.0 * np.power(x.size, 1.0 / 3)),
    "scott": lambda x: np.power(24.0 * np.pi**0.5 / x.size, 1.0 / 3.0) * np.std(x),
    "fd": lambda x: 2.0 * np.subtract(*np.percentile(x, [75, 25])) * np.power(x.size, -1.0 / 3.0),
    "auto": _automatic_width,
}


def _count_by_rule(x: Any, rule: str, limits: Any) -> Any:
    if rule not in _RULES or limits is not None:
        raise ValueError(
            f"bins='{rule}' can't be traced; give a number of bins, their edges, "
            f"or (with no range) one of {', '.join(_RULES)}"
        )
    check(x.shape[0] > 0, f"bins='{rule}' needs at least one value")
    numbers = as_inexact(x)
    width = _RULES[rule](numbers)
    width = np.where((width > 0) & (x.dtype.kind in "iu"), np.maximum(width, 1), width)
    return as_number(astype(np.where(width > 0, np.ceil(np.ptp(numbers) / width), 1), INT64))


def _edges(x: Any, bins: Any, limits: Any, dtype: Any = None) -> Any:
    if isinstance(bins, str):
        bins = _count_by_rule(x, bins, limits)
    if as_operand(bins).ndim:
        edges = as_operand(bins)
        check(~(edges[:-1] > edges[1:]), "the edges of the bins must increase")
        return edges
    check(as_number(bins) > 0, "the number of bins must be positive")
    if limits is None:
        # An empty array has the range 0 to 1.
        padded = np.concatenate([x, astype(ops.iota(2 * (x.shape[0] == 0)), x.dtype)])
        limits = padded.min(), padded.max()
    low, high = limits
    check(np.isfinite(low) & np.isfinite(high) & (low <= high), "the range must be finite, and increase")
    single = low == high
    if isinstance(single, Tracer) or single:
        low, high = (np.where(single, end + step, end) for end, step in [(low, -0.5), (high, 0.5)])
    return astype(linspace(low, high, bins + 1), dtype or result_type(x, *limits, 1.0))


def _bin_of(x: Any, edges: Any) -> Any:
    """From 1 up, with one bin more at each end for what lies outside."""
    return searchsorted(edges, x, "right") - (x == edges[-1])


def _numbers(a: Any) -> Any:
    return flat(astype(a, np.uint8) if dtype_of(a) == BOOL else a)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _edges(_numbers(a), bins, range)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x = _numbers(a)
    edges = _edges(x, bins, range)
    weights = 1 if weights is None else flat(_weights(weights, as_operand(a)))
    counts = _tally(_bin_of(x, edges), weights, edges.shape[0] + 1)[1:-1]
    return counts / astype(np.diff(edges), np.float64) / counts.sum() if density else counts, edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(sample, list | tuple):
        sample = as_operand(sample).T
    columns = list(sample.T) if sample.ndim == 2 else [sample]
    each = list(bins) if isinstance(bins, list | tuple) or as_operand(bins).ndim else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    edges = [
        _edges(x, count, ends, result_type(*ends, 1.0) if ends is not None else None)
        for x, count, ends in zip(columns, each, limits, strict=True)
    ]
    shape = [edge.shape[0] + 1 for edge in edges]
    cells = np.ravel_multi_index(tuple(map(_bin_of, columns, edges)), shape)
    weights = 1.0 if weights is None else _weights(astype(weights, np.float64), cells)
    counts = ops.reshape(_tally(cells, weights, product(shape)), *shape)[(slice(1, -1),) * len(shape)]
    if density:
        volumes = product([on_axis(np.diff(edge), axis, len(edges)) for axis, edge in enumerate(edges)])
        counts = counts / volumes / counts.sum()
    return counts, edges


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if (isinstance(bins, list | tuple) or as_operand(bins).ndim) and len(bins) != 2:
        bins = [as_operand(bins)] * 2
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, *edges
