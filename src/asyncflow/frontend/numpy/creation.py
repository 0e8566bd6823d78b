"""New arrays, from sizes and values that may be traced, and conversions between dtypes."""

import enum
import operator
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_number,
    as_strong,
    as_tuple,
    astype,
    check,
    dtype_of,
    hook,
    implements,
    is_static,
    larger,
    one_of,
    result_type,
    sample,
)
from asyncflow.frontend.numpy.shapes import broadcast_to, expand_dims, flat, moveaxis, on_axis, with_rank
from asyncflow.frontend.trace.aliasing import (
    copy_of,
    is_contiguous,
    is_scalar,
    layout_of,
    view_of,
    view_or_copy,
)
from asyncflow.frontend.trace.forwarding import FUNCTIONS
from asyncflow.frontend.trace.tracer import Layout, Tracer, as_operand, is_weak, rank_of
from asyncflow.ir import BOOL, INT64, STRING
from asyncflow.ir.dtypes import as_dtype
from asyncflow.ops.arrays.shapes import view_as
from asyncflow.ops.strings import characters


@hook("nested")
def from_nested(items: Any, dtype: Any = None) -> Any:
    """The array that nested lists of tracers and numbers stand for."""
    if not isinstance(items, list | tuple) or not items:
        return as_strong(items) if dtype is None else astype(items, dtype)
    rows = [from_nested(item, dtype) for item in items]
    dtype = result_type(*rows)
    return ops.concatenate(*(ops.expand_dims(astype(row, dtype), axes=(0,)) for row in rows), axis=0)


def _new(x: Any, layout: Layout = Layout.CONTIGUOUS) -> Any:
    """An array that can be written to, even if it has no axes."""
    if not isinstance(x, Tracer):
        return np.array(x)
    result = copy_of(x)
    result.is_array, result.layout = True, layout
    return result


def _kept_layout(x: Any, order: str | None) -> Layout:
    kept = order == "C" or (order != "F" and layout_of(x) is not Layout.UNKNOWN)
    return Layout.CONTIGUOUS if kept else Layout.UNKNOWN


def _converted(x: Any, dtype: Any) -> Any:
    """`astype`, and between numbers and text too."""
    wanted = as_dtype(dtype)
    spelled = np.dtype(str if wanted != STRING or (isinstance(dtype, str) and dtype == "string") else dtype)
    if spelled.kind in "SU" and spelled.itemsize:
        raise TypeError("traced strings have no fixed width; use dtype=str")
    if (wanted == STRING) == (dtype_of(x) == STRING):
        return astype(x, wanted)
    if wanted == STRING and spelled.kind == "O":
        raise TypeError("an array of Python objects can't be traced; use dtype=str for text")
    return characters.from_number(x) if wanted == STRING else characters.to_number(x, dtype=wanted)


@implements(np.array, memory="view")
def array(object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0) -> Any:
    if isinstance(copy, enum.Enum):
        copy = copy.name == "ALWAYS"
    if isinstance(object, list | tuple):
        return _new(with_rank(from_nested(object, dtype), ndmin))
    x = as_operand(object)
    if (
        copy
        or not isinstance(x, Tracer)
        or is_scalar(x)
        or (dtype is not None and as_dtype(dtype) != x.dtype)
    ):
        x = _new(_converted(x, dtype_of(x) if dtype is None else dtype), _kept_layout(x, order))
    elif order == "F" or (order == "C" and not is_contiguous(x)):
        x = view_or_copy(x, x)
    return with_rank(x, ndmin) if ndmin else x


@implements(np.asarray, np.asanyarray, memory="view")
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray, memory="view")
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray, memory="view")
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite, memory="view")
def asarray_chkfinite(a: Any, dtype: Any = None) -> Any:
    a = asarray(a, dtype)
    check(np.isfinite(a), "the array must not hold infinities or NaN")
    return a


@implements(np.require, memory="view")
def require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    wanted = {requirement[0].upper() for requirement in requirements or ()}
    if "W" in wanted or "O" in wanted:
        raise ValueError("whether a traced array is writeable or owns its data isn't known; use .copy()")
    return asarray(a, dtype, "C" if "C" in wanted else "F" if "F" in wanted else None)


def from_iterable(iter: Any, dtype: Any, count: int = -1) -> Any:
    """The items have to be taken out before it is known whether any is traced."""
    items = (
        iter if isinstance(iter, Tracer) and count < 0 else list(islice(iter, None if count < 0 else count))
    )
    if count >= 0 and len(items) < count:
        raise ValueError(f"the iterator has {len(items)} items, not {count}")
    return FUNCTIONS[np.array](items, dtype)


FUNCTIONS[np.fromiter] = from_iterable
implements(np.copy, memory="view")(lambda a, order="K": array(a, order=order))


@implements(method="copy", memory="view")
def _copy_method(a: Any, order: str = "C") -> Any:
    return as_strong(a) if is_scalar(a) else array(a, order=order)


@implements(np.astype, method="astype", memory="view")
def _astype_method(
    x: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Any:
    if not np.can_cast(x.dtype, as_dtype(dtype), casting):
        raise TypeError(f"can't convert {x.dtype} to {as_dtype(dtype)} by the casting rule '{casting}'")
    if is_scalar(x):
        return _converted(as_strong(x), dtype)
    return array(x, dtype, copy=copy or None, order=order)


@implements(method="view", memory="view")
def view(x: Any, dtype: Any = None) -> Any:
    own, other = x.dtype, x.dtype if dtype is None else as_dtype(dtype)
    if own == other:
        return x[...]
    if BOOL in (own, other) and own.itemsize == other.itemsize:
        return view_of(x, lambda parent: astype(parent, other), "this view is read-only", layout_of(x))
    if own.itemsize != other.itemsize:
        return view_of(
            x,
            lambda parent: view_as(parent, dtype=other),
            lambda parent, contents: ops.reshape(view_as(contents, dtype=own), *parent.shape),
            layout_of(x),
        )
    return view_of(
        x,
        lambda parent: ops.bitcast(parent, dtype=other),
        lambda _, contents: ops.bitcast(contents, dtype=own),
        layout_of(x),
    )


@implements(np.full, memory="view")
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    value = as_strong(fill_value) if dtype is None else astype(fill_value, dtype)
    return _new(ops.broadcast_to(value, *as_tuple(shape)), _kept_layout(None, order))


def _filler(number: int, dtype: Any) -> Any:
    return np.full((), number, as_dtype(dtype)) if as_dtype(dtype) != STRING else b"1" * number


def _cleared(empty: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever the heap held would be saved as a constant, and would differ from one run to the next."""

    def cleared(*args: Any, **kwargs: Any) -> Any:
        array = empty(*args, **kwargs)
        if isinstance(array, np.ndarray) and not array.dtype.hasobject:
            array[...] = np.zeros((), array.dtype)
        return array

    return cleared


@implements(np.full_like, memory="view")
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
    a = as_operand(a)
    value = astype(fill_value, dtype_of(a) if dtype is None else dtype)
    if shape is None and rank_of(a) is None:
        return ops.where(ops.UFUNCS[np.equal](a, a), value, value)
    return _new(full(a.shape if shape is None else shape, value), _kept_layout(a, order))


def _filled(number: int) -> Callable[..., Any]:
    return lambda shape, dtype=None, order="C": full(shape, _filler(number, dtype), as_dtype(dtype), order)


def _filled_like(number: int) -> Callable[..., Any]:
    def filled(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
        return full_like(
            a, _filler(number, dtype_of(a) if dtype is None else dtype), dtype, order, shape=shape
        )

    return filled


implements(np.zeros, memory="view")(_filled(0))
implements(np.ones, memory="view")(_filled(1))
implements(np.empty, memory="view", native=_cleared(np.empty))(_filled(0))
implements(np.zeros_like, memory="view")(_filled_like(0))
implements(np.ones_like, memory="view")(_filled_like(1))
implements(np.empty_like, memory="view", native=_cleared(np.empty_like))(_filled_like(0))


@implements(np.arange)
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    step = 1 if step is None else step
    given = np.result_type(INT64, *(dtype_of(x) for x in (start, stop, step)))
    check(step != 0, "the step of np.arange can't be zero")
    if given == INT64:
        start, stop, step = map(as_number, (start, stop, step))
        span = stop if is_static(start, 0) else stop - start
        steps = ops.iota(span if is_static(step, 1) else -(-span // step))
        steps = steps if is_static(step, 1) else steps * step
        return astype(steps if is_static(start, 0) else steps + start, given if dtype is None else dtype)
    count = astype(np.ceil(astype((stop - start) / step, np.float64)), INT64)
    # NumPy takes the step from the first two values, after rounding them to the dtype.
    first, second = (astype(x, given if dtype is None else dtype) for x in (start, start + step))
    return first + astype(ops.iota(count), first.dtype) * (second - first)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    num, wide = as_number(num), result_type(start, stop, 1.0)
    check(num >= 0, "the number of samples can't be negative")
    start, stop = astype(start, wide), astype(stop, wide)
    span, gaps = stop - start, num - 1 if endpoint else num
    index = on_axis(ops.iota(num), 0, span.ndim + 1)
    step = span / larger(gaps, 1)
    values = astype(index, wide) * step + start
    if endpoint:
        values = np.where((index == gaps) & (gaps > 0), stop, values)
    if dtype is not None:
        values = astype(np.floor(values) if as_dtype(dtype).kind in "iu" else values, dtype)
    values = moveaxis(values, 0, axis)
    return (values, np.where(gaps > 0, step, np.nan)) if retstep else values


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    if as_operand(base).ndim:
        raise ValueError("only a scalar base can be traced")
    values = np.power(base, linspace(start, stop, num, endpoint))
    return values if dtype is None else astype(values, dtype)


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None) -> Any:
    wide = np.result_type(dtype_of(start), dtype_of(stop), np.float64)
    start, stop = astype(start, wide), astype(stop, wide)
    check((start != 0) & (stop != 0), "a geometric sequence can't include zero")
    sign = np.sign(start)
    values = sign * logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    index = on_axis(ops.iota(num), 0, values.ndim)
    values = np.where(index == 0, start, np.where((index == num - 1) & endpoint, stop, values))
    return values if dtype is None else astype(values, dtype)


def _offsets(rows: Any, columns: Any) -> Any:
    """How far each element of a matrix is above the diagonal."""
    return ops.iota(rows if columns is None else columns) - expand_dims(ops.iota(rows), 1)


@implements(np.eye, memory="ordered")
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return astype(_offsets(N, M) == k, dtype)


@implements(np.tri, memory="ordered")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return astype(_offsets(N, M) <= k, dtype)


implements(np.identity, memory="ordered")(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.meshgrid, memory="views")
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    one_of("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    vectors = [flat(x) for x in xi]
    grids = [on_axis(vector, axis, len(xi)) for vector, axis in zip(vectors, axes)]
    shape = [vectors[axis].shape[0] for axis in axes]
    if not copy:
        return tuple(grids if sparse else (broadcast_to(grid, shape) for grid in grids))
    return tuple(_new(grid if sparse else ops.broadcast_to(grid, *shape)) for grid in grids)


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    grids = meshgrid(*(arange(size, dtype=dtype) for size in dimensions), sparse=sparse, indexing="ij")
    return grids if sparse else from_nested(grids)


@implements(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*indices(shape, dtype), **kwargs)


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = astype(x, np.promote_types(dtype_of(x), INT64))
    columns = ops.iota(x.shape[0] if N is None else N)
    powers = ops.cumprod(ops.where(columns == 0, np.ones((), x.dtype), expand_dims(x, 1)), axis=1)
    return powers if increasing else powers[:, ::-1]


def _dtype_like(x: Any) -> Any:
    if not isinstance(x, Tracer):
        return x
    return x.dtype.type(0).item() if is_weak(x) else x.dtype


implements(np.result_type)(lambda *items: np.result_type(*map(_dtype_like, items)))
implements(np.common_type)(lambda *arrays: np.common_type(*map(sample, arrays)))
implements(np.can_cast)(lambda from_, to, casting="safe": np.can_cast(dtype_of(from_), to, casting))
implements(np.iscomplexobj)(lambda x: dtype_of(x).kind == "c")
implements(np.isrealobj)(lambda x: dtype_of(x).kind != "c")
implements(np.isscalar)(lambda element: isinstance(element, Tracer) and is_scalar(element))
implements(np.iterable)(lambda y: operator.truth(as_operand(y).ndim))
