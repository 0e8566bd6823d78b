"""The same elements in another shape or order. Most of these are views."""

import operator
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from asyncflow import ops
from asyncflow.errors import TraceError
from asyncflow.frontend.numpy.dispatch import (
    as_number,
    as_strong,
    as_tuple,
    axes_in,
    axis_in,
    check,
    implements,
    is_static,
    larger,
    one_of,
    product,
    sizes_of,
    smaller,
)
from asyncflow.frontend.trace.aliasing import is_contiguous, layout_of, view_of, view_or_copy
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Layout, Tracer, as_operand, rank_of, snapshot

implements(np.ndim)(lambda a: as_operand(a).ndim)
implements(np.shape)(lambda a: as_operand(a).shape)


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    a = as_operand(a)
    return product([a.shape[at] for at in axes_in(a, axis)])


def _reshaped_back(parent: Any, view: Any) -> Any:
    return ops.reshape(view, *parent.shape)


def _static_ints(items: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, as_tuple(items)))


@implements(np.reshape, memory="view")
def reshape(a: Any, /, shape: Any, order: str = "C") -> Any:
    one_of("order", order, "C", "F")
    a, sizes = as_operand(a), [snapshot(size) for size in as_tuple(shape)]
    if order == "F":
        return transpose(reshape(transpose(a), sizes[::-1]))

    def read(parent: Any) -> Any:
        return ops.reshape(parent, *sizes)

    if rank_of(a) == 1 or is_contiguous(a):
        return view_of(a, read, _reshaped_back, layout_of(a))
    return view_or_copy(a, read(a))


@implements(method="reshape", memory="view")
def _reshape_method(a: Any, *shape: Any, order: str = "C") -> Any:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@implements(np.ravel, method="ravel", memory="view")
def ravel(a: Any, order: str = "C") -> Any:
    one_of("order", order, "C", "F")
    a = transpose(a) if order == "F" else as_operand(a)
    return reshape(a, -1) if is_contiguous(a) else view_or_copy(a, ops.reshape(a, -1))


implements(method="flatten")(ravel)


def flat(a: Any) -> Any:
    """`a` as a vector, with no op if it is one."""
    a = as_strong(a)
    return a if rank_of(a) == 1 else ops.reshape(a, -1)


@implements(np.transpose, memory="view")
def transpose(a: Any, axes: Any = None) -> Any:
    a = as_operand(a)
    given = range(a.ndim)[::-1] if axes is None else _static_ints(axes)
    order = tuple(int(normalize_axis_index(axis, len(given))) for axis in given)
    if order == tuple(range(len(order))) and (rank_of(a) or 0) == len(order):
        return view_of(a, lambda parent: parent, lambda _, view: view, layout_of(a))
    return view_of(
        a,
        lambda parent: ops.transpose(parent, axes=order),
        lambda _, view: ops.transpose(view, axes=tuple(np.argsort(order).tolist())),
        Layout.UNKNOWN,
    )


@implements(method="transpose", memory="view")
def _transpose_method(a: Any, *axes: Any) -> Any:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


def _numbered_axes(a: Any) -> Any:
    """An empty array whose sizes are the numbers of its axes, for NumPy to permute."""
    return np.empty(range(as_operand(a).ndim))


@implements(np.moveaxis, memory="view")
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return transpose(a, np.moveaxis(_numbered_axes(a), _static_ints(source), _static_ints(destination)).shape)


@implements(np.swapaxes, method="swapaxes", memory="view")
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return transpose(a, _numbered_axes(a).swapaxes(axis1, axis2).shape)


@implements(np.rollaxis, memory="view")
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    return transpose(a, np.rollaxis(_numbered_axes(a), operator.index(axis), operator.index(start)).shape)


implements(np.matrix_transpose, np.linalg.matrix_transpose, memory="view")(lambda x: swapaxes(x, -1, -2))


@implements(np.expand_dims, memory="view")
def expand_dims(a: Any, axis: Any) -> Any:
    a, axes = as_operand(a), _static_ints(axis)
    if not axes:
        return a
    return view_of(a, lambda parent: ops.expand_dims(parent, axes=axes), _reshaped_back, layout_of(a))


@implements(np.squeeze, method="squeeze", memory="view")
def squeeze(a: Any, axis: Any = None) -> Any:
    a = as_operand(a)
    try:
        axes = _static_ints([at for at, size in enumerate(a.shape) if size == 1] if axis is None else axis)
    except TraceError:
        if axis is not None:
            raise
        raise trace_error(f"which axes of {a!r} have size 1 isn't known yet; pass squeeze an axis") from None
    if not axes:
        return a
    return view_of(a, lambda parent: ops.squeeze(parent, axes=axes), _reshaped_back, layout_of(a))


def with_rank(a: Any, rank: int) -> Any:
    """`a` with new leading axes, if it has fewer than `rank`."""
    a = as_strong(a)
    return expand_dims(a, range(rank - a.ndim))


def _at_least(rank: int, *arrays: Any) -> Any:
    results = [with_rank(a, min(rank, 2)) for a in arrays]
    results = [expand_dims(a, 2) if a.ndim < rank else a for a in results]
    return results[0] if len(results) == 1 else tuple(results)


implements(np.atleast_1d, memory="views")(lambda *arrays: _at_least(1, *arrays))
implements(np.atleast_2d, memory="views")(lambda *arrays: _at_least(2, *arrays))
implements(np.atleast_3d, memory="views")(lambda *arrays: _at_least(3, *arrays))


@implements(np.broadcast_to, memory="view")
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    array, sizes = as_operand(array), [snapshot(size) for size in as_tuple(shape)]
    return view_of(
        array,
        lambda parent: ops.broadcast_to(parent, *sizes),
        "a broadcast array is read-only",
        Layout.UNKNOWN,
    )


def broadcast_like(x: Any, like: Any) -> Any:
    """`x` with the shape of `like`, with no op if it has that already."""
    return x if sizes_of(x) == sizes_of(like) else ops.broadcast_to(x, *like.shape)


@implements(np.broadcast_shapes)
def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    columns = zip_longest(*(as_tuple(shape)[::-1] for shape in shapes), fillvalue=1)
    return tuple(_broadcast_size(column) for column in columns)[::-1]


def _broadcast_size(sizes: tuple[Any, ...]) -> Any:
    fixed = np.broadcast_shapes(1, *(size for size in sizes if not isinstance(size, Tracer)))[0]
    if fixed != 1:
        return fixed
    first, *others = {size.value: size for size in sizes if isinstance(size, Tracer)}.values() or [1]
    for other in others:
        # Adding empty arrays gives the size the same symbol that any elementwise op would.
        first = (ops.broadcast_to(False, 0, first) | ops.broadcast_to(False, 0, other)).shape[1]
    return first


@implements(np.broadcast_arrays, memory="views")
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = tuple(map(as_strong, arrays))
    if len(set(map(sizes_of, arrays))) == 1:
        return arrays
    shape = broadcast_shapes(*(a.shape for a in arrays))
    return tuple(broadcast_to(a, shape) for a in arrays)


@implements(np.diagonal, method="diagonal", memory="view")
def diagonal(a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a, offset = as_operand(a), as_number(offset)
    moved = moveaxis(a, (axis1, axis2), (-2, -1))
    *stack, rows, columns = moved.shape
    row, column = larger(-offset, 0), larger(offset, 0)
    steps = ops.iota(smaller(rows - row, columns - column))
    positions = steps * (columns + 1) + (row * columns + column)

    def read(parent: Any) -> Any:
        return ops.take(ops.reshape(parent, *stack, rows * columns), positions, axis=len(stack))

    return view_of(moved, read, "a diagonal is read-only (see np.fill_diagonal)", Layout.UNKNOWN)


implements(np.linalg.diagonal, memory="view")(lambda x, *, offset=0: diagonal(x, offset, -2, -1))


@implements(sliding_window_view, memory="view")
def sliding_windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    x, widths = as_operand(x), [as_number(width) for width in as_tuple(window_shape)]
    axes = range(x.ndim) if axis is None else [axis_in(x, at) for at in as_tuple(axis)]
    if len(axes) != len(widths):
        raise ValueError(f"{len(widths)} window sizes don't fit {len(axes)} axes")

    def read(windows: Any) -> Any:
        for at, width in zip(axes, widths):
            check(windows.shape[at] >= width, "the window is larger than the array")
            starts = ops.iota(windows.shape[at] - width + 1)
            windows = moveaxis(ops.take(windows, starts[:, None] + ops.iota(width), axis=at), at + 1, -1)
        return windows

    return view_of(x, read, "sliding windows are read-only", Layout.UNKNOWN)


def along(x: Any, axis: int, index: Any) -> Any:
    """`x[:, :, index]`, with `index` at `axis`."""
    return x[(slice(None),) * axis_in(x, axis) + (index,)]


def on_axis(vector: Any, axis: int, rank: int) -> Any:
    """A vector that lies along `axis` of an array of `rank` axes."""
    return expand_dims(vector, [at for at in range(rank) if at != axis % rank])


@implements(np.flip, memory="view")
def flip(m: Any, axis: Any = None) -> Any:
    m = as_operand(m)
    axes = axes_in(m, axis)
    return m[tuple(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim))]


implements(np.flipud, memory="view")(lambda m: flip(m, 0))
implements(np.fliplr, memory="view")(lambda m: flip(m, 1))


@implements(np.rot90, memory="view")
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_in(as_operand(m), axes)
    turns = operator.index(k) % 4
    flipped = flip(m, [(), second, (first, second), first][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_operand(a)
    if axis is None:
        return reshape(roll(flat(a), sum(as_tuple(shift)), 0), a.shape)
    shifts, axes = as_tuple(shift), as_tuple(axis)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise ValueError(f"{len(shifts)} shifts don't fit {len(axes)} axes")
    for step, at in zip(shifts, axes):
        at, step = axis_in(a, at), as_number(step)
        size = a.shape[at]
        if isinstance(size, Tracer) or isinstance(step, Tracer):
            a = ops.take(a, (ops.iota(size) - step) % size, axis=at)
        elif size and not is_static(step % size, 0):
            cut = size - step % size
            a = ops.concatenate(along(a, at, slice(cut, None)), along(a, at, slice(cut)), axis=at)
    return a


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    a, shape = flat(a), as_tuple(new_shape)
    # NumPy fills with zeros if there is nothing to repeat.
    padded = ops.concatenate(a, np.zeros(1, a.dtype), axis=0)
    return reshape(ops.take(padded, ops.iota(product(shape)) % larger(a.size, 1), axis=0), shape)
