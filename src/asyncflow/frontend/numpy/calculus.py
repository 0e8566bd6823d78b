"""Differences, integrals, interpolation, convolution, windows and polynomials."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.creation import vander
from asyncflow.frontend.numpy.dispatch import (
    as_inexact,
    as_number,
    as_strong,
    astype,
    axes_in,
    axis_in,
    check,
    conjugated,
    dtype_of,
    implements,
    larger,
    one_of,
    promoted,
    result_type,
    smaller,
)
from asyncflow.frontend.numpy.joining import concatenate
from asyncflow.frontend.numpy.shapes import along, flat, on_axis, with_rank
from asyncflow.frontend.numpy.sorting import searchsorted
from asyncflow.frontend.trace.tracer import as_operand
from asyncflow.ir import BOOL
from asyncflow.ops.maths import signals

_LATER, _EARLIER = slice(1, None), slice(None, -1)


@implements(np.diff, memory="view")
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = as_operand(a)
    axis = axis_in(a, axis)
    check(operator.index(n) >= 0, "the order can't be negative")
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_strong(part) for part in (prepend, a, append) if part is not None]
        a = concatenate([part if part.ndim else ops.broadcast_to(part, *edge) for part in parts], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == BOOL else np.subtract)(
            along(a, axis, _LATER), along(a, axis, _EARLIER)
        )
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = flat(ary)
    parts = [to_begin, x[1:] - x[:-1], to_end]
    return concatenate([part for part in parts if part is not None], None, dtype=x.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    one_of("edge_order", edge_order, 1, 2)
    f = as_inexact(f)
    axes, spacings = axes_in(f, axis), list(varargs or [1.0])
    if len(spacings) == 1 and as_operand(spacings[0]).ndim == 0:
        spacings *= len(axes)
    slopes = tuple(_slope(f, at, spacing, edge_order) for at, spacing in zip(axes, spacings, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Any, axis: int, spacing: Any, order: int) -> Any:
    def part(x: Any, start: int | None, stop: int | None) -> Any:
        return along(x, axis, slice(start, stop)) if as_operand(x).ndim else x

    check(f.shape[axis] > order, f"a gradient needs more than {order} elements along each axis")
    if as_operand(spacing).ndim:
        steps = on_axis(diff(as_inexact(ops.ensure_shape(spacing, f.shape[axis]))), axis, f.ndim)
        slopes, before, after = diff(f, axis=axis) / steps, part(steps, None, -1), part(steps, 1, None)
        inside = (after * part(slopes, None, -1) + before * part(slopes, 1, None)) / (before + after)
    else:
        slopes = diff(f, axis=axis) / spacing
        inside = (part(f, 2, None) - part(f, None, -2)) / (2.0 * spacing)
    first, last = part(slopes, None, 1), part(slopes, -1, None)
    if order == 2:
        # A parabola's slope halfway between two points is that of its chord.
        first, last = 2 * first - part(inside, None, 1), 2 * last - part(inside, -1, None)
    return ops.ensure_shape(astype(concatenate([first, inside, last], axis), f.dtype), *f.shape)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_operand(y)
    if x is not None:
        dx = on_axis(diff(x), axis, y.ndim) if as_operand(x).ndim == 1 else diff(x, axis=axis)
    return np.sum(dx * (along(y, axis, _LATER) + along(y, axis, _EARLIER)) / 2.0, axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    p = as_operand(p)
    steps, dtype = diff(p, axis=axis), result_type(p, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    turns = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    parts = [along(p, axis, slice(1)), along(p, axis, _LATER) + np.cumsum(turns, axis)]
    return ops.ensure_shape(concatenate([astype(part, dtype) for part in parts], axis), *p.shape)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    x, xp = astype(x, np.float64), astype(xp, np.float64)
    fp = ops.ensure_shape(astype(fp, np.complex128 if dtype_of(fp).kind == "c" else np.float64), *xp.shape)
    if period is not None:
        period, left, right = abs(period), None, None
        order = ops.argsort(xp % period, axis=0)
        x, xp, fp = x % period, ops.take(xp % period, order, axis=0), ops.take(fp, order, axis=0)
        xp, fp = concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])
    below = np.maximum(searchsorted(xp, x, "right") - 1, 0)
    above = np.minimum(below + 1, xp.shape[0] - 1)
    x0, x1, y0, y1 = (ops.take(values, at, axis=0) for values in (xp, fp) for at in (below, above))
    slope = (y1 - y0) / np.where(x1 == x0, 1, x1 - x0)
    # With an infinite value at one end, NumPy tries from the other.
    line = slope * (x - x0) + y0
    line = np.where(np.isnan(line), slope * (x - x1) + y1, line)
    line = np.where((x == x0) | (np.isnan(line) & (y0 == y1)), y0, line)
    line = np.where(x < xp[0], fp[0] if left is None else left, line)
    line = np.where(x > xp[-1], fp[-1] if right is None else right, line)
    return np.where(np.isnan(x) & (xp.shape[0] > 1), x, np.where(np.isnan(x), y0, line))


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    one_of("mode", mode, "full", "same", "valid")
    return signals.convolve(*promoted(with_rank(a, 1), with_rank(v, 1)), mode=mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = as_operand(a), as_operand(v)
    mirrored = conjugated(v)[::-1]
    if mode != "same":
        return convolve(a, mirrored, mode)
    # NumPy centres the result the other way when it has swapped its operands.
    start = (smaller(a.shape[0], v.shape[0]) - (a.shape[0] >= v.shape[0])) // 2
    return ops.take(convolve(a, mirrored), start + ops.iota(larger(a.shape[0], v.shape[0])), axis=0)


def _window(shape: Callable[[Any], Any]) -> Callable[..., Any]:
    """`shape` takes positions from -1 to 1."""

    def window(M: Any) -> Any:
        last = as_number(M) - 1
        return np.where(last == 0, 1.0, shape((2 * ops.iota(M) - last) / np.maximum(last, 1)))

    return window


implements(np.hanning)(_window(lambda t: 0.5 + 0.5 * np.cos(np.pi * t)))
implements(np.hamming)(_window(lambda t: 0.54 + 0.46 * np.cos(np.pi * t)))
implements(np.blackman)(_window(lambda t: 0.42 + 0.5 * np.cos(np.pi * t) + 0.08 * np.cos(2 * np.pi * t)))
implements(np.bartlett)(_window(lambda t: 1 - np.abs(t)))


@implements(np.i0)
def bessel_i0(x: Any) -> Any:
    if dtype_of(x).kind == "c":
        raise TypeError("complex values are not supported")
    return signals.bessel_i0(as_inexact(x))


@implements(np.kaiser)
def kaiser(M: Any, beta: Any) -> Any:
    beta = astype(beta, np.float64)
    return _window(lambda t: bessel_i0(beta * np.sqrt(1 - t * t)) / bessel_i0(beta))(M)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = as_strong(x)
    result = np.zeros_like(x)
    for coefficient in as_operand(p):
        result = result * x + coefficient
    return result


@implements(np.polyder, memory="view")
def polyder(p: Any, m: int = 1) -> Any:
    p = as_operand(p)
    check(operator.index(m) >= 0, "the order can't be negative")
    for _ in range(m):
        p = p[:-1] * (p.shape[0] - 1 - ops.iota(p.shape[0] - 1))
    return p


@implements(np.polyint, memory="view")
def polyint(p: Any, m: int = 1) -> Any:
    p = as_operand(p)
    check(operator.index(m) >= 0, "the order can't be negative")
    for _ in range(m):
        p = concatenate([p / (p.shape[0] - ops.iota(p.shape[0])), [0.0]])
    return p


def _aligned(a1: Any, a2: Any) -> list[Any]:
    """Coefficients, with zeros before the shorter."""
    both = [with_rank(a, 1) for a in (a1, a2)]
    length = larger(*(a.shape[0] for a in both))
    return [ops.ensure_shape(np.pad(a, (length - a.shape[0], 0)), length) for a in both]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    def trimmed(p: Any) -> Any:
        p = with_rank(p, 1)
        p = np.pad(p, (larger(1 - p.shape[0], 0), 0))
        return p[np.argmax(np.append(p[:-1] != 0, True)) :]

    return convolve(trimmed(a1), trimmed(a2))


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: Any, rcond: Any = None, *, w: Any = None) -> Any:
    x, y = as_inexact(x), as_inexact(y)
    powers = vander(x, as_number(deg) + 1)
    if w is not None:
        w = as_inexact(w)
        powers, y = powers * on_axis(w, 0, 2), astype(y * on_axis(w, 0, y.ndim), y.dtype)
    scale = np.sqrt(np.sum(powers * powers, 0))
    cutoff = x.shape[0] * np.finfo(x.dtype).eps if rcond is None else rcond
    return np.linalg.lstsq(powers / scale, y, cutoff)[0] / on_axis(scale, 0, y.ndim)
