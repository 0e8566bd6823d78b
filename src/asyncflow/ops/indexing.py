"""Ops that pick, place and join elements. Negative indices count from the end; others out of range fail."""

from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, Array, Op, Shape, Size, TensorType, Value, dims, tensor
from asyncflow.ops.registry import define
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


def _slice(x: Array, start: Array, stop: Array, *, axis: int, step: int) -> Array:
    return x[_along(axis, x.ndim, slice(int(start), int(stop), step))]


# Python's `start:stop:step` along one axis, so bounds are clamped.
slice_axis = define("slice", _slice_type, _slice, sizes=moved_sizes(_slice), rows=rows_beside_axis)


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


concatenate = define(
    "concatenate",
    _concatenate_type,
    _concatenate,
    sizes=moved_sizes(_concatenate, data=None),
    rows=rows_beside_axis,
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
    result[(*(slice(a, a + size) for size, (a, _) in zip(x.shape, pairs)), ...)] = x
    return result


def _pad_rows(op: Op, index: int, axis: int) -> int | None:
    return axis if all(scalar_of(width) == 0 for width in op.operands[2 + 2 * axis :][:2]) else None


# `np.pad`, with the widths flat: before and after axis 0, before and after axis 1, and so on.
pad = define("pad", _pad_type, _pad, rows=_pad_rows)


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
    return np.take(x, _signed(indices), axis)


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


take = define("take", _take_type, _take, sizes=_take_sizes, rows=_take_rows, cost=_result_elements)


def _take_along_axis_type(x: Value, indices: Value, *, axis: int) -> TensorType:
    require_integers(indices)
    if not (x.ranked and indices.ranked):
        return TensorType(None, x.dtype)
    require(x.ndim == indices.ndim, f"indices {indices.type} must have the rank of {x.type}")
    return tensor(broadcast_shapes(with_axis(x.shape, axis, 1), indices.shape), x.dtype)


take_along_axis = define(
    "take_along_axis",
    _take_along_axis_type,
    lambda x, indices, *, axis: np.take_along_axis(x, _signed(indices), axis),
    rows=lambda op, index, axis: axis if index == 1 else rows_beside_axis(op, index, axis),
    cost=_result_elements,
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
gather = define(
    "gather",
    lambda x, *indices: tensor(_picked_shape(x, indices), x.dtype),
    lambda x, *indices: x[(*map(_signed, indices), ...)],
    rows=_gather_rows,
    cost=_result_elements,
)


def _scatter_type(x: Value, updates: Value, *indices: Value, combine: Combine) -> TensorType:
    same_dtype(x, updates)
    broadcast_shapes(_picked_shape(x, indices), updates.tensor.shape)
    return x.tensor


def _scatter(x: Array, updates: Array, *indices: Array, combine: Combine) -> Array:
    result = np.array(x)
    index = tuple(map(_signed, indices))
    if combine == "set":
        result[(*index, ...)] = updates
    else:
        getattr(np, combine).at(result, index, updates)
    return result


# A copy of `x` with `updates` combined into what `gather` would pick, in order: the last "set" wins.
scatter = define("scatter", _scatter_type, _scatter)


def _update_slice_type(
    x: Value, updates: Value, start: Value, stop: Value, *, axis: int, step: int
) -> TensorType:
    same_dtype(x, updates)
    broadcast_shapes(_slice_type(x, start, stop, axis=axis, step=step).shape, updates.tensor.shape)
    return x.tensor


def _update_slice(x: Array, updates: Array, start: Array, stop: Array, *, axis: int, step: int) -> Array:
    result = np.array(x)
    result[_along(axis, x.ndim, slice(int(start), int(stop), step))] = updates
    return result


def _update_slice_rows(op: Op, index: int, axis: int) -> int | None:
    axis += op.result.ndim - op.operands[index].ndim
    return None if axis == op.attributes["axis"] % op.result.ndim else axis


# A copy of `x` with `updates` broadcast into what `slice` would pick.
update_slice = define("update_slice", _update_slice_type, _update_slice, rows=_update_slice_rows)

# The indices of the true elements, one row each: `np.argwhere`.
argwhere = define(
    "argwhere",
    lambda x: tensor([None, x.ndim if x.ranked else None], INT64),
    lambda x: np.argwhere(x).astype(np.int64, copy=False),
)
