"""Joining, splitting, repeating and padding."""

import operator
from typing import Any

import numpy as np

from asyncflow import ops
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
    is_static,
    one_of,
    result_type,
    smaller,
)
from asyncflow.frontend.numpy.indexing import getitem, updated
from asyncflow.frontend.numpy.shapes import along, expand_dims, flat, moveaxis, on_axis, transpose, with_rank
from asyncflow.frontend.trace.tracer import Tracer, as_operand, rank_of
from asyncflow.ir import BOOL, STRING
from asyncflow.ir.dtypes import as_dtype
from asyncflow.ops.arrays import searching


@implements(np.concatenate, memory="ordered")
def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [flat(part) if axis is None else as_strong(part) for part in arrays]
    dtype = result_type(*parts) if dtype is None else as_dtype(dtype)
    for part in parts:
        if not np.can_cast(part.dtype, dtype, casting):
            raise TypeError(f"can't convert {part.dtype} to {dtype} by the casting rule '{casting}'")
    axis = 0 if axis is None else operator.index(axis)
    return ops.concatenate(*(astype(part, dtype) for part in parts), axis=axis)


@implements(np.stack, memory="ordered")
def stack(arrays: Any, axis: int = 0, **options: Any) -> Any:
    return concatenate([expand_dims(as_strong(part), axis) for part in arrays], axis, **options)


@implements(np.vstack, memory="ordered")
def vstack(tup: Any, **options: Any) -> Any:
    return concatenate([with_rank(part, 2) for part in tup], 0, **options)


@implements(np.hstack, memory="ordered")
def hstack(tup: Any, **options: Any) -> Any:
    parts = [with_rank(part, 1) for part in tup]
    return concatenate(parts, int(parts[0].ndim > 1), **options)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate([np.atleast_3d(as_strong(part)) for part in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    parts = map(as_strong, tup)
    return concatenate([transpose(with_rank(part, 2)) if part.ndim < 2 else part for part in parts], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if isinstance(item, list) else int(as_operand(item).ndim)

    def joined(item: Any) -> Any:
        if not isinstance(item, list):
            return with_rank(item, max(depth(arrays), rank(arrays)))
        if len(set(map(depth, item))) != 1:
            raise ValueError("the lists must all be nested equally deep")
        return concatenate(list(map(joined, item)), -depth(item))

    return joined(arrays)


@implements(np.array_split, memory="view")
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ary = as_operand(ary)
    if as_operand(indices_or_sections).ndim:
        cuts = list(indices_or_sections)
    else:
        count, size = operator.index(indices_or_sections), ary.shape[axis]
        check(count > 0, "the number of sections must be positive")
        cuts = [at * (size // count) + smaller(at, size % count) for at in range(1, count)]
    return _cut(ary, cuts, axis)


def _cut(x: Any, cuts: list[Any], axis: int) -> list[Any]:
    before = (slice(None),) * axis_in(x, axis)
    return [getitem(x, (*before, slice(start, stop))) for start, stop in zip([None, *cuts], [*cuts, None])]


@implements(np.split, memory="view")
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if as_operand(indices_or_sections).ndim:
        return array_split(ary, indices_or_sections, axis)
    ary, count = as_operand(ary), operator.index(indices_or_sections)
    check(count > 0 and ary.shape[axis] % count == 0, "the array doesn't split into equal parts")
    # As an axis of their own, the parts are known to have one size.
    axis, shape = axis_in(ary, axis), ary.shape
    if isinstance(shape[axis], Tracer):
        return list(
            unstack(ary.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]), axis=axis)
        )
    return _cut(ary, [at * (shape[axis] // count) for at in range(1, count)], axis)


@implements(np.hsplit, memory="view")
def hsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@implements(np.vsplit, memory="view")
def vsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    check(ary.ndim > 1, "the array must have at least 2 axes")
    return split(ary, indices_or_sections, 0)


implements(np.dsplit, memory="view")(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))


@implements(np.unstack, memory="view")
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(along(x, axis, at) for at in range(x.shape[axis]))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts = [as_number(count) for count in as_tuple(reps)]
    a = with_rank(A, len(counts))
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape))
    repeated = [axis for axis, (count, _) in enumerate(pairs) if not is_static(count, 1)]
    if not repeated:
        return a
    spread = [size for axis, pair in enumerate(pairs) for size in pair[axis not in repeated :]]
    copies = ops.broadcast_to(expand_dims(a, [axis + at for at, axis in enumerate(repeated)]), *spread)
    return ops.reshape(copies, *(count * size for count, size in pairs))


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a = flat(a) if axis is None else with_rank(a, 1)
    axis, counts = axis_in(a, 0 if axis is None else axis), as_operand(repeats)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if counts.ndim:
        counts = ops.broadcast_to(as_integers(repeats), size)
        return ops.take(a, searching.repeated_indices(counts), axis=axis)
    count = as_number(repeats)
    copies = ops.broadcast_to(expand_dims(a, axis + 1), *before, size, count, *after)
    return ops.reshape(copies, *before, size * count, *after)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = (flat(arr), 0) if axis is None else (as_operand(arr), axis_in(as_operand(arr), axis))
    size = arr.shape[axis]
    if not isinstance(obj, slice) and as_operand(obj).ndim == 0:
        position, kept = _position(as_number(obj), size, size - 1), ops.iota(size - 1)
        return ops.take(arr, kept + (kept >= position), axis=axis)
    keep = updated(ops.broadcast_to(True, size), obj, False)
    return getitem(arr, (slice(None),) * axis + (keep,))


def _position(index: Any, size: Any, last: Any) -> Any:
    check((index >= -size) & (index <= last), "an index is out of bounds")
    return np.where(index < 0, index + size, index)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = (flat(arr), 0) if axis is None else (as_operand(arr), axis_in(as_operand(arr), axis))
    if isinstance(obj, slice) or dtype_of(obj) == BOOL:
        raise TypeError("only integer positions can be traced")
    size, values = arr.shape[axis], with_rank(astype(values, dtype_of(arr)), arr.ndim)
    positions = _position(as_integers(obj), size, size)
    if positions.ndim == 0:
        values = moveaxis(values, 0, axis)
    count = values.shape[axis] if is_static(positions.size, 1) else positions.shape[0]
    values = ops.broadcast_to(values, *arr.shape[:axis], count, *arr.shape[axis + 1 :])
    # The sort is stable, so each new element lands before the old one at its position.
    order = ops.argsort(concatenate([ops.broadcast_to(positions, count), ops.iota(size)]), axis=0)
    return ops.take(concatenate([values, arr], axis), order, axis=axis)


def _pairs(given: Any, rank: int) -> list[tuple[Any, Any]]:
    """A (before, after) pair for each axis, from any of the forms that `np.pad` takes."""
    if isinstance(given, dict):
        by_axis = {axis % rank: item for axis, item in given.items()}
        return [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(rank)]
    items = as_tuple(given)
    rows = [as_tuple(row) for row in items] if as_operand(items[0]).ndim else [items]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(f"expected a (before, after) pair for each of {rank} axes")
    return [(row[0], row[-1]) for row in (rows * rank)[:rank]]


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    x = as_operand(array)
    rank = len(pad_width) if rank_of(x) is None else x.ndim
    widths = _pairs(pad_width, rank)
    one_of("mode", mode, "constant", "empty", "edge", "reflect", "symmetric", "wrap", *_BORDERS)
    option = {"constant": "constant_values", **_BORDERS}.get(mode)
    if options.get("reflect_type") == "even":
        del options["reflect_type"]
    for name in options.keys() - {option}:
        raise ValueError(f"{name}={options[name]!r} can't be traced with mode='{mode}'")
    given = options.get(option or "", None if option == "stat_length" else 0)
    if mode not in _BORDERS and as_operand(given).ndim == 0:
        fill = b"" if x.dtype == STRING and not options else astype(as_strong(given), x.dtype)
        return ops.pad(x, fill, *(w for pair in widths for w in pair), mode=mode.replace("empty", "constant"))
    settings = [(None, None)] * rank if given is None else _pairs(given, rank)
    for axis, (pair, setting) in enumerate(zip(widths, settings)):
        before = _border(x, axis, pair[0], mode, setting[0])
        after = np.flip(_border(np.flip(x, axis), axis, pair[1], mode, setting[1]), axis)
        x = concatenate([before, x, after], axis)
    return x


# The modes whose borders are computed, and the option that each takes.
_BORDERS = {
    "linear_ramp": "end_values",
    **dict.fromkeys(["maximum", "minimum", "mean", "median"], "stat_length"),
}


def _border(x: Any, axis: int, width: Any, mode: str, setting: Any) -> Any:
    """What goes before `x` along one axis."""
    if mode == "constant":
        values = as_strong(setting)
    elif mode == "linear_ramp":
        edge, steps = along(x, axis, slice(1)), on_axis(ops.iota(width), axis, x.ndim)
        values = (
            astype(steps, result_type(edge, 1.0)) * ((edge - 1.0 * setting) / np.maximum(width, 1)) + setting
        )
        values = np.floor(values) if x.dtype.kind in "iu" else values
    else:
        statistic = getattr(np, {"maximum": "max", "minimum": "min"}.get(mode, mode))
        values = statistic(along(x, axis, slice(setting)), axis=axis, keepdims=True)
        values = np.rint(values) if x.dtype.kind in "iu" and mode in ("mean", "median") else values
    return ops.broadcast_to(astype(values, x.dtype), *x.shape[:axis], width, *x.shape[axis + 1 :])
