"""Means, spreads and quantiles, with and without NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_inexact,
    as_strong,
    astype,
    axes_in,
    check,
    dtype_of,
    implements,
    one_of,
    product,
    result_type,
    sample,
    sizes_of,
    squared_magnitude,
)
from asyncflow.frontend.numpy.joining import concatenate
from asyncflow.frontend.numpy.reductions import total, without_nan
from asyncflow.frontend.numpy.shapes import (
    broadcast_like,
    diagonal,
    expand_dims,
    moveaxis,
    on_axis,
    with_rank,
)
from asyncflow.frontend.trace.forwarding import METHODS
from asyncflow.frontend.trace.tracer import Tracer, as_operand, rank_of
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import as_dtype, is_float


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return total(broadcast_like(as_operand(where), a), axis, keepdims=keepdims)
    if rank_of(a) is None:
        return total(np.ones_like(a, bool), axis, keepdims=keepdims)
    return product([a.shape[at] for at in axes_in(a, axis)])


def _divided(total: Any, count: Any) -> Any:
    """Keeps a float's dtype, whatever that of the count."""
    if total.dtype.kind in "biu":
        return astype(total / count, total.dtype)
    return total / astype(count, total.dtype)


def _widened(a: Any, dtype: Any) -> tuple[Any, Any]:
    """`a` in the dtype to sum it in, and the dtype of the result."""
    a = as_inexact(a) if dtype is None else astype(as_strong(a), dtype)
    return astype(a, np.float32) if is_float(a.dtype) and a.dtype.itemsize < 4 else a, a.dtype


@implements(np.mean, method="mean", memory="ordered")
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    a, dtype = _widened(a, dtype)
    summed = total(a, axis, a.dtype, keepdims=keepdims, where=where)
    return astype(_divided(summed, _count(a, axis, keepdims, where)), dtype)


_mean = mean


@implements(np.var, method="var", memory="ordered")
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    if dtype is not None and not (is_float(as_dtype(dtype)) and dtype_of(a).kind != "c"):
        raise TypeError("dtype= can be traced only as a float, for real numbers")
    a = as_inexact(a) if dtype is None else astype(a, dtype)
    gaps = a - (_mean(a, axis, keepdims=True, where=where) if mean is None else mean)
    squares = squared_magnitude(gaps)
    count, ddof = _count(a, axis, keepdims, where), ddof if correction is None else correction
    if isinstance(ddof, Tracer) or ddof:
        count = np.maximum(count - ddof, 0)
    squares, dtype = _widened(squares, None)
    return astype(_divided(total(squares, axis, keepdims=keepdims, where=where), count), dtype)


@implements(np.std, method="std", memory="ordered")
def std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return np.sqrt(var(a, axis, dtype, **options))


def _present(a: Any, where: Any) -> Any:
    if dtype_of(a).kind in "biu":
        return where
    present = ~np.isnan(as_operand(a))
    return present if where is True else present & where


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Any:
    return mean(a, axis, dtype, keepdims=keepdims, where=_present(a, where))


@implements(np.nanvar)
def nanvar(a: Any, axis: Any = None, dtype: Any = None, *, where: Any = True, **options: Any) -> Any:
    present = _present(a, where)
    result = var(without_nan(a, 0), axis, dtype, where=present, **options)
    if dtype_of(a).kind in "biu":
        return result
    count = _count(as_operand(a), axis, options.get("keepdims", False), present)
    return np.where(count > options.get("correction", options.get("ddof", 0)), result, np.nan)


@implements(np.nanstd)
def nanstd(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return np.sqrt(nanvar(a, axis, dtype, **options))


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = as_strong(a)
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        scale = astype(as_strong(_count(a, axis, keepdims, True)), result.dtype)
    else:
        weights = as_strong(weights)
        compared = axes_in(a, None if weights.ndim == a.ndim else axis)
        if weights.ndim != a.ndim:
            if axis is None or weights.ndim != len(axes_in(a, axis)):
                raise TypeError("the weights must have the array's shape, or its sizes along `axis`")
            weights = moveaxis(with_rank(weights, a.ndim), range(-weights.ndim, 0), axes_in(a, axis))
        for at in compared:
            check(weights.shape[at] == a.shape[at], "the weights don't have the array's sizes")
        dtype = result_type(as_inexact(a), weights)
        scale = total(weights, axis, dtype, keepdims=keepdims)
        check(scale != 0, "the weights sum to zero")
        result = total(astype(a, dtype) * astype(weights, dtype), axis, keepdims=keepdims) / scale
    return (result, broadcast_like(scale, result)) if returned else result


class _Ordered:
    """An array's reduced axes as one last axis, sorted. `count` is how many of its elements matter."""

    def __init__(self, a: Any, axis: Any, ignore_nan: bool) -> None:
        self.axes = axes_in(a, axis)
        moved = moveaxis(a, self.axes, range(-len(self.axes), 0))
        kept, reduced = moved.shape[: a.ndim - len(self.axes)], moved.shape[a.ndim - len(self.axes) :]
        ordered = ops.sort(
            moved if len(reduced) == 1 else ops.reshape(moved, *kept, product(reduced)), axis=-1
        )
        self.count, self.spoiled = product(reduced), None
        if a.dtype.kind not in "biu":
            missing = np.isnan(ordered)
            self.spoiled = None if ignore_nan else np.any(missing, -1, keepdims=True)
            self.count = total(~missing, -1, keepdims=True) if ignore_nan else self.count
            # What an empty slice reads.
            ordered = np.pad(ordered, [(0, 0)] * len(kept) + [(0, 1)], constant_values=np.nan)
        self.values = ordered

    def at(self, positions: Any) -> Any:
        positions = with_rank(astype(as_strong(positions), INT64), self.values.ndim)
        picked = ops.take_along_axis(self.values, positions, axis=-1)
        return picked if self.spoiled is None else np.where(self.spoiled, np.nan, picked)


def _median(ignore_nan: bool) -> Callable[..., Any]:
    def median(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Any:
        a, dtype = _widened(a, None)
        ordered = _Ordered(a, axis, ignore_nan)
        low, high = ordered.at((ordered.count - 1) // 2), ordered.at(ordered.count // 2)
        middle = astype(np.where(ordered.count % 2 == 1, low, (low + high) / 2)[..., 0], dtype)
        return expand_dims(middle, ordered.axes) if keepdims else middle

    return median


implements(np.median)(_median(ignore_nan=False))
implements(np.nanmedian)(_median(ignore_nan=True))

# Hyndman and Fan's alpha and beta, for the methods that interpolate.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda count, q: np.floor((count - 1) * q),
    "higher": lambda count, q: np.ceil((count - 1) * q),
    "nearest": lambda count, q: np.rint((count - 1) * q),
    "closest_observation": lambda count, q: np.maximum(np.rint(count * q) - 1, 0),
    "inverted_cdf": lambda count, q: np.maximum(np.ceil(count * q - 1), 0),
}


def _interpolated(ordered: _Ordered, q: Any, method: str, dtype: Any) -> Any:
    if method in _ROUNDINGS:
        return ordered.at(_ROUNDINGS[method](ordered.count, q))
    position = (ordered.count - 1) * q
    if method == "midpoint":
        position = (np.floor(position) + np.ceil(position)) / 2
    elif method == "averaged_inverted_cdf":
        position = (np.ceil(ordered.count * q - 1) + np.floor(ordered.count * q)) / 2
    elif method != "linear":
        alpha, beta = _PLOTTING_POSITIONS[method]
        position = ordered.count * q + (alpha + q * (1 - alpha - beta)) - 1
    below, last = np.floor(position), np.maximum(ordered.count - 1, 0)
    low, high = (ordered.at(np.minimum(np.maximum(at, 0), last)) for at in (below, below + 1))
    share, gap = astype(position - below, dtype), high - low
    return np.where(share >= 0.5, high - gap * (1 - share), low + gap * share)


def _weighted_quantile(a: Any, q: Any, weights: Any) -> Any:
    order = ops.argsort(a, axis=0)
    ordered, totals = (ops.take(x, order, axis=0) for x in (a, ops.ensure_shape(weights, *a.shape)))
    totals = np.cumsum(totals)
    check((weights >= 0) & np.isfinite(weights) & (totals[-1] > 0), "the weights must be positive and finite")
    # Leading elements of no weight are never chosen.
    shares = astype(np.where(totals == 0, -1, totals / totals[-1]), q.dtype)
    values = ops.take(ordered, np.minimum(np.searchsorted(shares, q), a.shape[0] - 1), axis=0)
    return values if a.dtype.kind in "biu" else np.where(np.isnan(ordered[-1]), np.nan, values)


def _quantile(native: Callable[..., Any], whole: int, ignore_nan: bool) -> Callable[..., Any]:
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: Any = None,
    ) -> Any:
        one_of(
            "method", method, "linear", "midpoint", "averaged_inverted_cdf", *_ROUNDINGS, *_PLOTTING_POSITIONS
        )
        a, given = as_strong(a), sample(q)
        dtype = native(sample(a), given, method=method).dtype
        whole_numbers = whole == 1 and method == "linear" and np.asarray(given).dtype.kind in "iu"
        q = as_inexact(q) / whole
        check((q >= 0) & (q <= 1), f"q must be between 0 and {whole}")
        if weights is not None:
            if method != "inverted_cdf" or ignore_nan or len(axes_in(a, axis)) != 1 or a.ndim != 1:
                raise ValueError("weights can be traced only for a vector, with method='inverted_cdf'")
            values = _weighted_quantile(a, q, astype(weights, np.float64))
            return expand_dims(values, -1) if keepdims else values
        ordered = _Ordered(a, axis, ignore_nan)
        values = _interpolated(ordered, ops.reshape(q, -1), "lower" if whole_numbers else method, dtype)
        values = moveaxis(astype(values, dtype), -1, 0)
        values = ops.reshape(values, *q.shape, *values.shape[1:])
        return expand_dims(values, [q.ndim + at for at in ordered.axes]) if keepdims else values

    return quantile


implements(np.quantile)(_quantile(np.quantile, 1, ignore_nan=False))
implements(np.percentile)(_quantile(np.percentile, 100, ignore_nan=False))
implements(np.nanquantile)(_quantile(np.nanquantile, 1, ignore_nan=True))
implements(np.nanpercentile)(_quantile(np.nanpercentile, 100, ignore_nan=True))


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    parts = [as_strong(part) for part in (m, y) if part is not None]
    dtype = result_type(*parts, np.float64(0)) if dtype is None else dtype
    rows = [with_rank(part, 2) if rowvar or part.ndim < 2 else part.T for part in parts]
    x = concatenate([astype(part, dtype) for part in rows])
    ddof = int(not bias) if ddof is None else ddof
    given = [astype(weights, np.float64) for weights in (fweights, aweights) if weights is not None]
    if given:
        weights = product(given)
        x = x - astype(average(x, 1, weights, keepdims=True), dtype)
        weight = total(weights)
        freedom = weight - (ddof if aweights is None else ddof * total(weights * given[-1]) / weight)
        products = x @ np.conjugate(x * weights).T
    else:
        x = x - mean(x, 1, keepdims=True)
        freedom, products = x.shape[1] - ddof, x @ np.conjugate(x).T
    result = products * astype(1 / np.maximum(freedom, 0.0), products.dtype)
    return _squeezed(result)


def _squeezed(matrix: Any) -> Any:
    """One variable gives a scalar."""
    if sizes_of(matrix) == (1, 1):
        return matrix[0, 0]
    if isinstance(rows := matrix.shape[0], Tracer) and METHODS["<decide>"](rows != 1) is None:
        check(rows != 1, "one variable gives a scalar, but this was traced for a matrix")
    return matrix


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if covariance.ndim == 0:
        return covariance / covariance
    spread = np.sqrt(diagonal(covariance).real)
    result = covariance / on_axis(spread, 0, 2) / spread
    return result if result.dtype.kind == "c" else np.clip(result, -1, 1)
