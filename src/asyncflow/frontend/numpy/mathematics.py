"""Elementwise functions that aren't ufuncs."""

import operator
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_inexact,
    as_strong,
    astype,
    dtype_of,
    hook,
    implements,
    result_type,
    sizes_of,
)
from asyncflow.frontend.numpy.shapes import flat
from asyncflow.frontend.numpy.ufuncs import elementwise
from asyncflow.frontend.trace.aliasing import overwrite, view_of
from asyncflow.frontend.trace.tracer import Layout, Tracer, as_operand, is_weak, weakened
from asyncflow.ir import BOOL, STRING
from asyncflow.ops.arrays.elementwise import from_parts


@implements(np.clip, method="clip", memory="ordered")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = as_strong(a)
    low, high = (
        _bound(a, min if a_min is None else a_min, -1),
        _bound(a, max if a_max is None else a_max, 1),
    )
    if low is not None and high is not None and a.dtype.kind in "biu":
        a = astype(a, result_type(a, low, high))
    a = a if low is None else elementwise(np.maximum, a, low)
    return a if high is None else elementwise(np.minimum, a, high)


def _bound(a: Any, bound: Any, side: int) -> Any:
    """A Python int beyond the array's range clips nothing."""
    if bound is None or not is_weak(bound) or a.dtype.kind not in "iu" or a.dtype == np.int64:
        return bound
    limit = np.iinfo(a.dtype).max if side > 0 else np.iinfo(a.dtype).min
    if not isinstance(bound, Tracer):
        return limit if type(bound) is int and side * bound > side * limit else bound
    if bound.dtype.kind != "i" or limit >= 2**63:
        return bound
    return weakened((np.minimum if side > 0 else np.maximum)(bound, limit))


@implements(np.round, np.around, method="round", memory="ordered")
def round_to(a: Any, decimals: Any = 0) -> Any:
    a = as_strong(a)
    if a.dtype.kind == "c":
        return from_parts(round_to(a.real, decimals), round_to(a.imag, decimals))
    if isinstance(decimals, Tracer):
        x = as_inexact(a)
        scale = astype(10.0 ** np.abs(decimals), x.dtype)
        finer = a if a.dtype.kind in "iu" else np.rint(x * scale) / scale
        return np.where(decimals >= 0, finer, astype(np.rint(x / scale) * scale, a.dtype))
    decimals = operator.index(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        return a
    if decimals == 0:
        return np.rint(a)
    scale = astype(10.0 ** abs(decimals), result_type(a, 1.0))
    return astype(np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale, a.dtype)


implements(np.fix)(lambda x: np.trunc(x))


@implements(method="conj", memory="view")
@implements(method="conjugate", memory="view")
def _conjugate_method(x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


@implements(np.real_if_close, memory="view")
def real_if_close(a: Any, tol: Any = 100) -> Any:
    if dtype_of(a).kind == "c":
        raise TypeError("the dtype of the result would depend on the values; use .real")
    return as_strong(a)


def _part(x: Any, op: ops.OpDef) -> Any:
    def write(whole: Any, part: Any) -> Any:
        return from_parts(*((part, ops.imag(whole)) if op is ops.real else (ops.real(whole), part)))

    return view_of(x, op, write, Layout.UNKNOWN)


@implements(np.real, memory="view")
def real(val: Any) -> Any:
    val = as_operand(val)
    return _weak_like(_part(val, ops.real), val) if val.dtype.kind == "c" else val


@implements(np.imag, memory="view")
def imag(val: Any) -> Any:
    val = as_operand(val)
    return _weak_like(_part(val, ops.imag) if val.dtype.kind == "c" else np.zeros_like(val), val)


def _weak_like(result: Any, x: Any) -> Any:
    return weakened(result) if is_weak(x) and isinstance(result, Tracer) else result


hook("real")(np.real)
hook("imag")(np.imag)
implements(np.isreal)(lambda x: imag(as_strong(x)) == 0)
implements(np.iscomplex)(lambda x: imag(as_strong(x)) != 0)
implements(np.isposinf)(lambda x: np.isinf(x) & ~np.signbit(x))
implements(np.isneginf)(lambda x: np.isinf(x) & np.signbit(x))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_strong(z)
    radians = np.arctan2(z.imag, z.real) if z.dtype.kind == "c" else np.arctan2(0, z)
    return radians * (180 / np.pi) if deg else radians


@implements(np.sinc)
def sinc(x: Any) -> Any:
    turn = np.pi * as_strong(x)
    turn = np.where(turn == 0, np.finfo(turn.dtype).eps, turn)
    return np.sin(turn) / turn


@implements(np.nan_to_num, memory="view")
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    def replaced(part: Any) -> Any:
        limit = np.finfo(part.dtype).max
        high, low = limit if posinf is None else posinf, -limit if neginf is None else neginf
        high, low, missing = (astype(as_strong(value), part.dtype) for value in (high, low, nan))
        finite = ops.where(np.isinf(part), ops.where(part > 0, high, low), part)
        return ops.where(np.isnan(part), missing, finite)

    x = as_strong(x)
    if x.dtype.kind not in "fc":
        return x.copy() if copy else x
    result = replaced(x) if x.dtype.kind == "f" else from_parts(replaced(x.real), replaced(x.imag))
    if copy or not x.ndim:
        return result
    overwrite(x, result)
    return x


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    a, b = (x if is_weak(x) else as_operand(x) for x in (a, b))
    b = b * 1.0 if is_weak(b) else as_inexact(b)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    return np.all(isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_strong(a1), as_strong(a2)
    same: Any = np.bool_(a.ndim == b.ndim)
    if sizes_of(a) != sizes_of(b):
        for own, other in zip(a.shape, b.shape):
            same = same & (own == other)
        count = np.minimum(a.size, b.size)
        a, b = (ops.take(flat(x), ops.iota(count), axis=0) for x in (a, b))
    equal = a == b
    if equal_nan and dtype_of(a) != STRING:
        equal = equal | (np.isnan(a) & np.isnan(b))
    return same & np.all(equal)


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> Any:
    """Shapes that don't broadcast are an error here, where NumPy gives False."""
    return np.all(as_strong(a1) == as_strong(a2))


@implements(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: str = "big") -> Any:
    bits = np.moveaxis(flat(a) if axis is None else a, axis or 0, -1) != 0
    count = (bits.shape[-1] + 7) // 8
    padded = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, 8 * count - bits.shape[-1])])
    weighted = padded.reshape(*bits.shape[:-1], count, 8) * _bit_values(bitorder)
    return np.moveaxis(weighted.sum(-1, np.uint8), -1, axis or 0)


@implements(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: str = "big") -> Any:
    if dtype_of(a) != np.uint8:
        raise TypeError("expected an array of uint8")
    x = np.moveaxis(flat(a) if axis is None else a, axis or 0, -1)
    bits = astype(x[..., None] & _bit_values(bitorder), BOOL).reshape(*x.shape[:-1], x.shape[-1] * 8)
    if count is not None:
        bits = np.pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, np.maximum(count - bits.shape[-1], 0))])[
            ..., :count
        ]
    return np.moveaxis(astype(bits, np.uint8), -1, axis or 0)


def _bit_values(bitorder: str) -> Any:
    return np.packbits(np.eye(8, dtype=bool), bitorder=bitorder)  # type: ignore[call-overload]
