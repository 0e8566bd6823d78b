"""Sums, extremes and running totals, and the methods of ufuncs."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_strong,
    as_tuple,
    astype,
    axes_in,
    axis_in,
    dtype_of,
    implements,
    result_type,
)
from asyncflow.frontend.numpy.indexing import Index, getitem, truth
from asyncflow.frontend.numpy.shapes import broadcast_like, diagonal, expand_dims, flat, with_rank
from asyncflow.frontend.numpy.ufuncs import UFUNC_METHODS, elementwise
from asyncflow.frontend.trace.aliasing import overwrite
from asyncflow.frontend.trace.tracer import as_operand, snapshot
from asyncflow.ir import INT64, STRING
from asyncflow.ir.dtypes import as_dtype
from asyncflow.ops.arrays import ufunc_methods

_REDUCTIONS: dict[np.ufunc, ops.OpDef] = {
    np.add: ops.reduce_sum,
    np.multiply: ops.reduce_prod,
    np.maximum: ops.reduce_max,
    np.minimum: ops.reduce_min,
    np.logical_and: ops.reduce_all,
    np.logical_or: ops.reduce_any,
}
_SCANS: dict[np.ufunc, ops.OpDef] = {np.add: ops.cumsum, np.multiply: ops.cumprod}
_SCATTERS = (np.add, np.multiply, np.minimum, np.maximum)


def _accumulator(ufunc: np.ufunc, x: Any, dtype: Any) -> Any:
    """`x` in the dtype that the ufunc would reduce it in."""
    x = as_operand(x)
    if ufunc in (np.logical_and, np.logical_or):
        return truth(x)
    if dtype_of(x) == STRING:
        raise TypeError("strings can't be reduced; sort them, or use an @af.op")
    dtype = None if dtype is None else as_dtype(dtype)
    return astype(x, ufunc.reduce(np.ones(1, x.dtype), dtype=dtype).dtype)


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = _accumulator(ufunc, array, dtype)
    axes = None if axis is None else tuple(map(operator.index, as_tuple(axis)))
    if axes in ((0,), (-1,)) and getattr(getattr(x, "type", x), "shape", None) == ():
        axes = None
    if where is not True:
        if initial is None and ufunc.identity is None:
            raise ValueError("this reduction has no identity, so `where` needs `initial`")
        neutral = (
            np.array(ufunc.identity).astype(x.dtype)
            if ufunc.identity is not None
            else astype(initial, x.dtype)
        )
        if ufunc.identity is None and ufunc not in (np.maximum, np.minimum, np.fmax, np.fmin):
            raise ValueError("`where` can't be traced for this ufunc; index with the mask first")
        x = ops.where(broadcast_like(as_operand(where), x), x, neutral)
    if initial is not None and ufunc.identity is None:
        # Leading each axis with it also gives an empty axis something to reduce.
        reduced = axes_in(x, axes)
        widths = [width for at in range(x.ndim) for width in (int(at in reduced), 0)]
        x = ops.pad(x, astype(initial, x.dtype), *widths, mode="constant")
    if ufunc in _REDUCTIONS:
        result = _REDUCTIONS[ufunc](x, axes=axes, keepdims=bool(keepdims))
    else:
        result = ufunc_methods.ufunc_reduce(x, ufunc=ufunc.__name__, axes=axes_in(x, axes))
        result = expand_dims(result, axes_in(x, axes)) if keepdims else result
    if initial is not None and (ufunc.identity is not None or not axes_in(x, axes)):
        result = elementwise(ufunc, astype(initial, x.dtype), result)
    return result


def accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    x, axis = _accumulator(ufunc, array, dtype), operator.index(axis)
    if ufunc in _SCANS:
        return _SCANS[ufunc](x, axis=axis)
    return ufunc_methods.ufunc_accumulate(x, ufunc=ufunc.__name__, axis=axis)


def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
    x = _accumulator(ufunc, array, dtype)
    return ufunc_methods.ufunc_reduceat(
        x, astype(indices, INT64), ufunc=ufunc.__name__, axis=axis_in(x, axis)
    )


def outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    a, b = as_strong(a), as_strong(b)
    return elementwise(ufunc, expand_dims(a, range(a.ndim, a.ndim + b.ndim)), b, **options)


def at(ufunc: np.ufunc, a: Any, indices: Any, /, *operands: Any) -> None:
    x, operands = snapshot(a), tuple(map(as_strong, operands))
    if ufunc is np.subtract and x.dtype.kind == "f":
        ufunc, operands = np.add, (-astype(operands[0], result_type(x, *operands)),)
    if ufunc in _SCATTERS and (np.can_cast(operands[0].dtype, x.dtype) or _wraps_alike(ufunc, x, *operands)):
        return overwrite(a, Index(x, indices).write(x, astype(operands[0], x.dtype), ufunc.__name__))
    positions = getitem(ops.reshape(ops.iota(x.size), *x.shape), indices)
    values = [flat(broadcast_like(operand, positions)) for operand in operands]
    result = ufunc_methods.ufunc_at(flat(x), flat(positions), *values, ufunc=ufunc.__name__)
    overwrite(a, ops.reshape(result, *x.shape))


def _wraps_alike(ufunc: np.ufunc, x: Any, operand: Any) -> bool:
    """Whether narrowing the operand first gives what narrowing each result does."""
    integers = {x.dtype.kind, operand.dtype.kind} <= set("iu") and result_type(x, operand).kind in "iu"
    return ufunc in (np.add, np.multiply) and integers


UFUNC_METHODS.update(reduce=reduce, accumulate=accumulate, reduceat=reduceat, outer=outer, at=at)


def _total(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, **options: reduce(ufunc, a, axis, dtype, **options)


def _extreme(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda a, axis=None, **options: reduce(ufunc, a, axis, None, **options)


total = implements(np.sum, method="sum", memory="ordered")(_total(np.add))
prod = implements(np.prod, method="prod", memory="ordered")(_total(np.multiply))
largest = implements(np.max, np.amax, method="max", memory="ordered")(_extreme(np.maximum))
least = implements(np.min, np.amin, method="min", memory="ordered")(_extreme(np.minimum))
implements(np.all, method="all", memory="ordered")(_extreme(np.logical_and))
implements(np.any, method="any", memory="ordered")(_extreme(np.logical_or))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return largest(a, axis, keepdims=keepdims) - least(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(truth(a), axis, keepdims=keepdims)


@implements(np.trace, method="trace")
def trace(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return total(diagonal(a, offset, axis1, axis2), -1, dtype)


implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


def _search(op: ops.OpDef) -> Callable[..., Any]:
    def search(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if axis is not None:
            return op(a, axis=operator.index(axis), keepdims=bool(keepdims))
        found = op(flat(a), axis=0, keepdims=False)
        return with_rank(found, as_operand(a).ndim) if keepdims else found

    return search


argmax = implements(np.argmax, method="argmax")(_search(ops.argmax))
argmin = implements(np.argmin, method="argmin")(_search(ops.argmin))


def _scan(ufunc: np.ufunc) -> Callable[..., Any]:
    def scan(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        return accumulate(ufunc, flat(a), 0, dtype) if axis is None else accumulate(ufunc, a, axis, dtype)

    return scan


cumsum = implements(np.cumsum, method="cumsum", memory="ordered")(_scan(np.add))
cumprod = implements(np.cumprod, method="cumprod", memory="ordered")(_scan(np.multiply))


def _cumulative(ufunc: np.ufunc) -> Callable[..., Any]:
    def scan(x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Any:
        x = with_rank(x, 1)
        if axis is None and x.ndim > 1:
            raise ValueError("an array with several axes needs an axis")
        axis = axis_in(x, axis or 0)
        result = accumulate(ufunc, x, axis, dtype)
        widths = [(int(at == axis), 0) for at in range(x.ndim)]
        return np.pad(result, widths, constant_values=ufunc.identity) if include_initial else result

    return scan


implements(np.cumulative_sum)(_cumulative(np.add))
implements(np.cumulative_prod)(_cumulative(np.multiply))


def without_nan(a: Any, replacement: Any) -> Any:
    a = as_strong(a)
    return a if a.dtype.kind in "biu" else ops.where(np.isnan(a), astype(replacement, a.dtype), a)


def _ignoring_nan(function: Callable[..., Any], replacement: int) -> Callable[..., Any]:
    return lambda a, *args, **options: function(without_nan(a, replacement), *args, **options)


implements(np.nansum)(_ignoring_nan(total, 0))
implements(np.nanprod)(_ignoring_nan(prod, 1))
implements(np.nancumsum)(_ignoring_nan(cumsum, 0))
implements(np.nancumprod)(_ignoring_nan(cumprod, 1))


def _nan_extreme(extreme: Callable[..., Any], replacement: float) -> Callable[..., Any]:
    def function(a: Any, axis: Any = None, **options: Any) -> Any:
        result = extreme(without_nan(a, replacement), axis, **options)
        if result.dtype.kind in "biu" or options.get("initial") is not None:
            return result
        return ops.where(np.all(np.isnan(a), axis, **options), astype(np.nan, result.dtype), result)

    return function


implements(np.nanmax)(_nan_extreme(largest, -np.inf))
implements(np.nanmin)(_nan_extreme(least, np.inf))


def _nan_search(search: Callable[..., Any], replacement: float) -> Callable[..., Any]:
    def function(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if dtype_of(a).kind not in "biu":
            ops.check(np.any(~np.isnan(as_operand(a)), axis), message="a slice is all NaN")
        return search(without_nan(a, replacement), axis, keepdims=keepdims)

    return function


implements(np.nanargmax)(_nan_search(argmax, -np.inf))
implements(np.nanargmin)(_nan_search(argmin, np.inf))
