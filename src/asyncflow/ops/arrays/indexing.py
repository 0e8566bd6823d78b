"""Ops that pick, place and join elements. Negative indices count from the end; others out of range fail."""

import math
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, Array, Op, Shape, Size, TensorType, Value, dims, tensor
from asyncflow.ops.arrays.shapes import broadcast_to, define_view, dim, expand_dims, iota, reshape
from asyncflow.ops.registry import OpDef, Trait, define
from asyncflow.ops.rules import (
    axis_of,
    broadcast_shapes,
    ints,
    moved_sizes,
    require,
    require_integers,
    rows_beside_axis,
    same_dtype,
    same_size,
    scalar_of,
    size_of,
    with_axis,
)

# Slice bounds that lie beyond any array, for "to the end" and "back through the start".
END = 2**63 - 1
BEFORE_START = -(2**63)
# No array is this long. Exporters write "to the end" as various huge numbers.
_BEYOND_ANY_SIZE = 2**62

Combine = Literal["set", "add", "multiply", "minimum", "maximum"]


def slice_bound(bound: Size | None, size: Size, step: int) -> Size | None:
    """Where a bound lands, as in `slice.indices`; None if that depends on more than sizes."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    if isinstance(bound, int) and abs(bound) >= _BEYOND_ANY_SIZE:
        return high if bound > 0 else low
    if bound is not None and dims.is_nonnegative(bound):
        return dims.minimum(bound, high)
    if bound is not None and dims.is_nonnegative(-bound - 1):
        return dims.maximum(bound + size, low)
    return None


def _slice_type(x: Value, start: Value, stop: Value, *, axis: int, step: int) -> TensorType:
    require(step != 0, "a slice's step can't be zero")
    bounds = scalar_of(start), scalar_of(stop)
    if not x.ranked:
        return x.tensor
    first, last = (slice_bound(bound, x.shape[axis_of(axis, x.ndim)], step) for bound in bounds)
    if first is None or last is None:
        return tensor(with_axis(x.shape, axis, dims.symbol()), x.dtype)
    span = dims.relu(last - first if step > 0 else first - last)
    return tensor(with_axis(x.shape, axis, (span + (abs(step) - 1)) // abs(step)), x.dtype)


def _along(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis_of(axis, rank) + (index,)


def _slice(x: Array, start: Array, stop: Array, *, axis: int, step: int) -> Any:
    return x[_along(axis, x.ndim, slice(int(start), int(stop), step))]


def _slice_rows(op: Op, index: int, axis: int) -> int | None:
    whole = op.attributes["step"] == 1 and op.result.shape == op.operands[0].shape
    return axis if whole else rows_beside_axis(op, index, axis)


def _slice_gradient(g: Any, result: Any, x: Any, start: Any, stop: Any, *, axis: int, step: int) -> Any:
    return update_slice(np.zeros_like(x), g, start, stop, axis=axis, step=step)


# Python's `start:stop:step` along one axis, so bounds are clamped.
slice_axis = define_view(
    "slice", _slice_type, _slice, rows=_slice_rows, gradient=_slice_gradient, first_size=1
)


def _concatenate_type(first: Value, *others: Value, axis: int) -> TensorType:
    dtype = same_dtype(first, *others)
    shapes = [part.shape for part in (first, *others) if part.ranked]
    if not shapes:
        return TensorType(None, dtype)
    require(len({len(shape) for shape in shapes}) == 1, f"can't join shapes of different ranks: {shapes}")
    axis = axis_of(axis, len(shapes[0]))
    shape = list(shapes[0])
    for other in shapes[1:]:
        shape = [a + b if at == axis else same_size(a, b) for at, (a, b) in enumerate(zip(shape, other))]
    if len(shapes) <= len(others):
        shape[axis] = dims.symbol()
    return tensor(shape, dtype)


def _concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _concatenate_gradient(g: Any, result: Any, *parts: Any, axis: int) -> tuple[Any, ...]:
    ends = list(accumulate(dim(part, axis=axis) for part in parts))
    return tuple(slice_axis(g, start, end, axis=axis, step=1) for start, end in zip([0, *ends], ends))


concatenate = define(
    "concatenate",
    _concatenate_type,
    _concatenate,
    sizes=moved_sizes(_concatenate, data=None),
    gradient=_concatenate_gradient,
    rows=rows_beside_axis,
    traits=Trait.SIMPLE,
)

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _pad_type(x: Value, fill: Value, *widths: Value, mode: PadMode) -> TensorType:
    require(fill.tensor.shape == (), "the fill value must be a scalar")
    require(len(widths) % 2 == 0, "each axis needs a width before and a width after")
    shape = x.shape if x.ranked else tuple(dims.symbol() for _ in widths[::2])
    require(len(widths) == 2 * len(shape), f"{len(widths)} widths don't fit {x.type}")
    padded = (size + size_of(a) + size_of(b) for size, a, b in zip(shape, widths[::2], widths[1::2]))
    return tensor(padded, same_dtype(x, fill))


def _pad(x: Array, fill: Array, *widths: Array, mode: PadMode) -> Array:
    pairs = list(zip(ints(widths[::2]), ints(widths[1::2])))
    require(len(pairs) == x.ndim, f"{len(widths)} widths don't fit shape {x.shape}")
    require(all(min(pair) >= 0 for pair in pairs), f"widths {pairs} can't be negative")
    if mode != "constant":
        return np.pad(x, pairs, mode) if pairs else x
    result = np.full([size + a + b for size, (a, b) in zip(x.shape, pairs)], fill, x.dtype)
    inside: Any = (*(slice(a, a + size) for size, (a, _) in zip(x.shape, pairs)), ...)
    result[inside] = x
    return result


def _pad_rows(op: Op, index: int, axis: int) -> int | None:
    return axis if all(scalar_of(width) == 0 for width in op.operands[2 + 2 * axis :][:2]) else None


def _pad_gradient(g: Any, result: Any, x: Any, fill: Any, *widths: Any, mode: PadMode) -> tuple[Any, Any]:
    inner = g
    for axis, (size, before, after) in enumerate(zip(x.shape, widths[::2], widths[1::2])):
        if mode == "constant":
            inner = slice_axis(inner, before, before + size, axis=axis, step=1)
        else:
            sources = pad(iota(size), 0, before, after, mode=mode)
            inner = added_along(inner, sources, with_axis(inner.shape, axis, size), axis)
    if mode != "constant":
        return inner, None
    return inner, lambda: np.where(pad(np.zeros_like(x, bool), True, *widths, mode=mode), g, 0)


# `np.pad`, with the widths flat: before and after axis 0, before and after axis 1, and so on.
pad = define(
    "pad", _pad_type, _pad, rows=_pad_rows, gradient=_pad_gradient, traits=Trait.SIMPLE, first_size=2
)


def _signed(indices: Array) -> Array:
    """NumPy would wrap a huge unsigned index around to a negative one, which is in range."""
    if indices.dtype == np.uint64 and np.any(indices > END):
        raise IndexError(f"index {indices.max()} is out of bounds")
    return indices.astype(np.int64, copy=False)


def _take_type(x: Value, indices: Value, *, axis: int) -> TensorType:
    require_integers(indices)
    if not (x.ranked and indices.ranked):
        return TensorType(None, x.dtype)
    return tensor(with_axis(x.shape, axis, *indices.shape), x.dtype)


def _take(x: Array, indices: Array, *, axis: int) -> Any:
    return np.take(x, _signed(indices), axis_of(axis, x.ndim))


def _take_sizes(x: Value, indices: Value, *, axis: int) -> Array | None:
    try:
        return moved_sizes(_take)(x, indices, axis=axis)
    except IndexError:
        return None  # It fails when it runs.


def _take_rows(op: Op, index: int, axis: int) -> int | None:
    x, indices = op.operands
    taken: int = op.attributes["axis"] % x.ndim
    if index == 1:
        return taken + axis
    return None if axis == taken else axis if axis < taken else axis + indices.ndim - 1


def _result_elements(op: Op) -> Size:
    return dims.product(op.result.tensor.shape or ())


_define_pick = partial(define, cost=_result_elements, traits=Trait.PREDICTABLE)


def added_along(taken: Any, indices: Any, shape: tuple[Any, ...], axis: int) -> Any:
    """Zeros of `shape`, with each element of `taken` added where `take` would have found it."""
    axis, rank = axis_of(axis, len(shape)), indices.ndim
    zeros = broadcast_to(np.zeros((), taken.dtype), shape[axis], *with_axis(shape, axis))
    if axis == 0:
        return scatter(zeros, taken, indices, combine="add")
    updates = np.moveaxis(taken, tuple(range(axis, axis + rank)), tuple(range(rank)))
    return np.moveaxis(scatter(zeros, updates, indices, combine="add"), 0, axis)


take = _define_pick(
    "take",
    _take_type,
    _take,
    sizes=_take_sizes,
    rows=_take_rows,
    gradient=lambda g, result, x, indices, *, axis: added_along(g, indices, x.shape, axis),
)


def _take_along_axis_type(x: Value, indices: Value, *, axis: int) -> TensorType:
    require_integers(indices)
    if not (x.ranked and indices.ranked):
        return TensorType(None, x.dtype)
    require(x.ndim == indices.ndim, f"indices {indices.type} must have the rank of {x.type}")
    return tensor(broadcast_shapes(with_axis(x.shape, axis, 1), indices.shape), x.dtype)


def _take_along_axis_gradient(g: Any, result: Any, x: Any, indices: Any, *, axis: int) -> Any:
    # The zeros are as large as `x` once it is broadcast against the indices.
    shape: Any = with_axis(g.shape, axis, x.shape[axis])
    grid = [expand_dims(iota(size), axes=tuple(range(1, x.ndim - at))) for at, size in enumerate(shape)]
    grid[axis] = indices
    return scatter(broadcast_to(np.zeros((), g.dtype), *shape), g, *grid, combine="add")


take_along_axis = _define_pick(
    "take_along_axis",
    _take_along_axis_type,
    lambda x, indices, *, axis: np.take_along_axis(x, _signed(indices), axis),
    rows=lambda op, index, axis: axis if index == 1 else rows_beside_axis(op, index, axis),
    gradient=_take_along_axis_gradient,
)


def _picked_shape(x: Value, indices: tuple[Value, ...]) -> Shape | None:
    require(indices, "at least one array of indices is needed")
    require_integers(*indices)
    require(not x.ranked or len(indices) <= x.ndim, f"{len(indices)} indices are too many for {x.type}")
    shape = broadcast_shapes(*(index.tensor.shape for index in indices))
    return shape + x.shape[len(indices) :] if shape is not None and x.ranked else None


def _gather_rows(op: Op, index: int, axis: int) -> int | None:
    indices = op.operands[1:]
    picked = max(index.ndim for index in indices)
    if index > 0:
        return axis + picked - op.operands[index].ndim
    return axis - len(indices) + picked if axis >= len(indices) else None


# `x[i, j, ...]`, for integer arrays that broadcast together and index the leading axes.
gather: OpDef = _define_pick(
    "gather",
    lambda x, *indices: tensor(_picked_shape(x, indices), x.dtype),
    lambda x, *indices: x[(*map(_signed, indices), ...)],
    rows=_gather_rows,
    gradient=lambda g, result, x, *indices: scatter(np.zeros_like(x), g, *indices, combine="add"),
)


def _scatter_type(x: Value, updates: Value, *indices: Value, combine: Combine) -> TensorType:
    same_dtype(x, updates)
    broadcast_shapes(_picked_shape(x, indices), updates.tensor.shape)
    return x.tensor


def _scatter(x: Array, updates: Array, *indices: Array, combine: Combine) -> Array:
    scatter_into(result := np.array(x), updates, *indices, combine=combine)
    return result


def scatter_into(target: Array, updates: Array, *indices: Array, combine: Combine) -> None:
    index: Any = tuple(map(_signed, indices))
    if combine == "set":
        target[(*index, ...)] = updates
    else:
        getattr(np, combine).at(target, index, updates)


def _scatter_rows(op: Op, index: int, axis: int) -> int | None:
    """Only the axes that no index picks from."""
    if index > 1:
        return None
    axis += op.result.ndim - op.operands[index].ndim
    return axis if axis >= len(op.operands) - 2 else None


def _scatter_gradient(g: Any, result: Any, x: Any, updates: Any, *indices: Any, combine: Combine) -> Any:
    picked = gather(g, *indices)
    if combine == "add":
        return g, picked
    if combine == "set":
        order = reshape(iota(math.prod(picked.shape)), *picked.shape)
        last = scatter(np.full_like(x, -1, INT64), order, *indices, combine="set")
        return np.where(last < 0, g, 0), np.where(gather(last, *indices) == order, picked, 0)
    if combine == "multiply":
        # The product of the other factors, without dividing by a zero.
        is_zero = (updates == 0).astype(INT64)
        factors = np.where(updates == 0, 1, updates)
        zeros = gather(scatter(np.zeros_like(x, INT64), is_zero, *indices, combine="add"), *indices)
        others = gather(scatter(x, factors, *indices, combine=combine), *indices) / factors
        return scatter(g, updates, *indices, combine=combine), np.where(zeros > is_zero, 0, picked * others)
    kept, won = (x == result).astype(g.dtype), (updates == gather(result, *indices)).astype(g.dtype)
    share = g / scatter(kept, won, *indices, combine="add")
    return share * kept, gather(share, *indices) * won


# A copy of `x` with `updates` combined into what `gather` would pick, in order: the last "set" wins.
scatter: OpDef = define(
    "scatter",
    _scatter_type,
    _scatter,
    rows=_scatter_rows,
    gradient=_scatter_gradient,
    traits=Trait.PREDICTABLE,
)


def _update_slice_type(
    x: Value, updates: Value, start: Value, stop: Value, *, axis: int, step: int
) -> TensorType:
    same_dtype(x, updates)
    broadcast_shapes(_slice_type(x, start, stop, axis=axis, step=step).shape, updates.tensor.shape)
    return x.tensor


def _update_slice(x: Array, updates: Array, start: Array, stop: Array, *, axis: int, step: int) -> Array:
    update_slice_into(result := np.array(x), updates, start, stop, axis=axis, step=step)
    return result


def update_slice_into(
    target: Array, updates: Array, start: Array, stop: Array, *, axis: int, step: int
) -> None:
    target[_along(axis, target.ndim, slice(int(start), int(stop), step))] = updates


def _update_slice_rows(op: Op, index: int, axis: int) -> int | None:
    axis += op.result.ndim - op.operands[index].ndim
    return None if axis == op.attributes["axis"] % op.result.ndim else axis


def _update_slice_gradient(g: Any, result: Any, x: Any, updates: Any, *bounds: Any, **along: int) -> Any:
    return update_slice(g, np.zeros((), g.dtype), *bounds, **along), slice_axis(g, *bounds, **along)


# A copy of `x` with `updates` broadcast into what `slice` would pick.
update_slice = define(
    "update_slice",
    _update_slice_type,
    _update_slice,
    rows=_update_slice_rows,
    gradient=_update_slice_gradient,
    traits=Trait.SIMPLE,
    first_size=2,
)

# The indices of the true elements, one row each: `np.argwhere`.
argwhere = define(
    "argwhere",
    lambda x: tensor([None, x.ndim if x.ranked else None], INT64),
    lambda x: np.argwhere(x).astype(np.int64, copy=False),
    traits=Trait.PREDICTABLE,
)
