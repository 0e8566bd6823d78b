"""Functions that pick elements, or put them in place."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.creation import eye, tri
from asyncflow.frontend.numpy.dispatch import (
    as_integers,
    as_number,
    as_strong,
    as_tuple,
    astype,
    axis_in,
    check,
    dtype_of,
    implements,
    one_of,
    product,
    promoted,
    smaller,
)
from asyncflow.frontend.numpy.indexing import getitem, nonzero, setitem, truth, updated
from asyncflow.frontend.numpy.joining import stack
from asyncflow.frontend.numpy.shapes import broadcast_arrays, diagonal, flat, on_axis, reshape, resize
from asyncflow.frontend.trace.aliasing import overwrite
from asyncflow.frontend.trace.tracer import as_operand
from asyncflow.ir import BOOL, INT64, STRING


def as_indices(indices: Any) -> Any:
    array = as_strong(indices)
    empty = isinstance(indices, list | tuple) and not indices
    return astype(array, INT64) if array.dtype == BOOL or empty else array


def _in_range(indices: Any, size: Any, mode: str) -> Any:
    one_of("mode", mode, "raise", "wrap", "clip")
    if mode == "raise":
        return indices
    indices = astype(indices, INT64)
    return indices % size if mode == "wrap" else np.minimum(np.maximum(indices, 0), size - 1)


@implements(np.take, method="take", memory="ordered")
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = (flat(a), 0) if axis is None else (as_operand(a), int(axis))
    indices = as_indices(indices)
    return ops.take(a, indices if mode == "raise" else _in_range(indices, a.shape[axis], mode), axis=axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    return ops.take_along_axis(flat(arr) if axis is None else arr, indices, axis=int(axis or 0))


@implements(np.put, method="put", memory="writes")
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    indices = _in_range(flat(as_indices(ind)), a.size, mode)
    values = astype(v, dtype_of(a))
    values = resize(values, indices.shape) if values.ndim else values
    overwrite(a, reshape(updated(flat(a), indices, values), a.shape))


@implements(np.put_along_axis, memory="writes")
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        return overwrite(arr, reshape(updated(flat(arr), indices, values), arr.shape))
    if indices.ndim != arr.ndim:
        raise ValueError("the indices must have as many axes as the array")
    key = [on_axis(ops.iota(size), at, arr.ndim) for at, size in enumerate(arr.shape)]
    key[axis_in(arr, axis)] = indices
    setitem(arr, tuple(key), values)


@implements(np.putmask, memory="writes")
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    overwrite(a, ops.where(reshape(truth(mask), a.shape), resize(astype(values, dtype_of(a)), a.shape), a))


@implements(np.place, memory="writes")
def place(arr: Any, mask: Any, vals: Any) -> None:
    put(arr, flatnonzero(reshape(mask, arr.shape)), vals)


@implements(np.fill_diagonal, memory="writes")
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim < 2:
        raise ValueError("the array must have at least 2 axes")
    steps = ops.iota(smaller(*a.shape)) if a.ndim == 2 else diag_indices_from(a)[0]
    values = astype(val, dtype_of(a))
    setitem(a, (steps,) * a.ndim, resize(values, steps.shape) if values.ndim else values)


implements(method="fill", memory="writes")(lambda a, value: setitem(a, ..., value))
implements(np.argwhere)(lambda a: ops.argwhere(truth(a)))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    return nonzero(flat(a))[0]


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    (indices,) = nonzero(condition)
    return take(a, indices, axis)


implements(method="compress")(lambda a, condition, axis=None: compress(condition, a, axis))
implements(np.extract)(lambda condition, arr: take(arr, flatnonzero(condition)))


@implements(np.where, memory="ordered")
def where(condition: Any, /, *choices: Any) -> Any:
    if len(choices) not in (0, 2):
        raise ValueError("give both choices, or neither")
    return ops.where(truth(condition), *promoted(*choices)) if choices else nonzero(condition)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("there must be one choice for each condition, and at least one")
    result, *choices = promoted(default, *choicelist)
    for condition, choice in zip(list(condlist)[::-1], choices[::-1]):
        result = ops.where(as_operand(condition), choice, result)
    return result


@implements(np.choose, method="choose")
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    index, *options = broadcast_arrays(as_indices(a), *promoted(*choices))
    if mode == "raise":
        check(index >= 0, "an index of np.choose is negative")
    return ops.take_along_axis(stack(options), _in_range(index, len(options), mode)[None], axis=0)[0]


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    x = as_strong(x)
    masks = [truth(mask) for mask in (condlist if isinstance(condlist, list | tuple) else [condlist])]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(stack(masks), axis=0))
    if len(funclist) != len(masks):
        raise ValueError("there must be one function for each condition, and at most one more")
    result = np.zeros_like(x)
    for mask, piece in zip(masks, funclist):
        result = updated(result, mask, piece(getitem(x, mask), *args, **kwargs) if callable(piece) else piece)
    return result


def _zero(a: Any) -> Any:
    return b"" if dtype_of(a) == STRING else np.zeros((), a.dtype)


def _lower_part(m: Any, k: Any) -> Any:
    return tri(m.shape[-2:][0], m.shape[-1], k, bool)


@implements(np.tril, memory="ordered")
def tril(m: Any, k: Any = 0) -> Any:
    m = as_operand(m)
    return ops.where(_lower_part(m, k), m, _zero(m))


@implements(np.triu, memory="ordered")
def triu(m: Any, k: Any = 0) -> Any:
    m = as_operand(m)
    return ops.where(_lower_part(m, as_number(k) - 1), _zero(m), m)


@implements(np.diag, memory="view")
def diag(v: Any, k: Any = 0) -> Any:
    v, k = as_operand(v), as_number(k)
    if v.ndim not in (1, 2):
        raise ValueError("the input must have 1 or 2 axes")
    if v.ndim == 2:
        return diagonal(v, k)
    columns = ops.pad(v, _zero(v), np.maximum(k, 0), np.maximum(-k, 0), mode="constant")
    return ops.where(eye(columns.shape[0], k=k, dtype=bool), columns, _zero(v))


implements(np.diagflat)(lambda v, k=0: diag(flat(v), k))
implements(np.tril_indices)(lambda n, k=0, m=None: nonzero(tri(n, m, k, bool)))
implements(np.triu_indices)(lambda n, k=0, m=None: nonzero(~tri(n, m, k - 1, bool)))
implements(np.tril_indices_from)(lambda arr, k=0: nonzero(_lower_part(arr, k)))
implements(np.triu_indices_from)(lambda arr, k=0: nonzero(~_lower_part(arr, k - 1)))
implements(np.diag_indices)(lambda n, ndim=2: (ops.iota(n),) * ndim)


@implements(np.diag_indices_from)
def diag_indices_from(arr: Any) -> tuple[Any, ...]:
    for size in arr.shape[1:]:
        check(size == arr.shape[0], "all the axes must have one size")
    return (ops.iota(arr.shape[0]),) * int(arr.ndim)


@implements(np.ix_, memory="views")
def open_mesh(*vectors: Any) -> tuple[Any, ...]:
    indices = [nonzero(v)[0] if dtype_of(v) == BOOL else as_indices(v) for v in vectors]
    return tuple(on_axis(index, axis, len(indices)) for axis, index in enumerate(indices))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Any, ...]:
    one_of("order", order, "C", "F")
    rest, sizes = as_integers(indices), as_tuple(shape)
    check((rest >= 0) & (rest < product(sizes)), "an index is out of bounds for the shape")
    coordinates = []
    for size in sizes[::-1] if order == "C" else sizes:
        coordinates.append(rest % size)
        rest = rest // size
    return tuple(coordinates[::-1] if order == "C" else coordinates)


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Any:
    one_of("order", order, "C", "F")
    pairs = list(zip(multi_index, as_tuple(dims), strict=True))
    total: Any = np.int64(0)
    for index, size in pairs if order == "C" else pairs[::-1]:
        index = _in_range(as_integers(index), size, mode)
        check((index >= 0) & (index < size), "a coordinate is out of bounds for the shape")
        total = total * size + index
    return total


@implements(np.trim_zeros, memory="view")
def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    filt = as_operand(filt)
    if filt.ndim != 1:
        raise ValueError("only a vector can be trimmed in a traced function")
    one_of("trim", trim.lower(), "fb", "bf", "f", "b")
    kept = truth(filt)
    leading, trailing = (np.argmax(np.append(side, True)) for side in (kept, kept[::-1]))
    start, stop = leading * ("f" in trim.lower()), filt.shape[0] - trailing * ("b" in trim.lower())
    return filt[start:stop]
