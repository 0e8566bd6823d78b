"""Reading and assigning by index: basic, fancy and boolean."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.calls import ArrayLike
from asyncflow.frontend.numpy.dispatch import (
    as_number,
    astype,
    check,
    dtype_of,
    hook,
    implements,
    result_type,
    sizes_of,
)
from asyncflow.frontend.numpy.shapes import broadcast_like, expand_dims, flat, moveaxis, squeeze, with_rank
from asyncflow.frontend.trace.aliasing import layout_of, overwrite, view_of
from asyncflow.frontend.trace.tracer import Layout, Tracer, as_operand, is_weak, rank_of, snapshot
from asyncflow.ir import BOOL, INT64, STRING
from asyncflow.ops.arrays.indexing import BEFORE_START, END, Combine


class Index:
    """An index in three steps: slice, add the new axes, then pick with the integers and arrays."""

    def __init__(self, x: Any, key: Any) -> None:
        self.slices: list[tuple[int, slice]] = []
        self.new_axes: list[int] = []
        # By their axis after the first two steps.
        self.picks: dict[int, Any] = {}
        items = _items(key)
        picking = [at for at, item in enumerate(items) if _is_array(item)]
        self.fancy = any(_is_fancy(items[at]) for at in picking)
        # NumPy puts the picked axes first if anything stands between the arrays.
        self.together = not picking or picking[-1] - picking[0] < len(picking)
        used = sum(map(_axes_used, items))
        if rank_of(x) is not None and used > x.ndim:
            raise IndexError(f"too many indices: the array has {x.ndim} axes, but {used} were indexed")
        axis = 0
        for item in items:
            self._add(x, item, axis)
            axis += x.ndim - used if item is ... else _axes_used(item)

    def _add(self, x: Any, item: Any, axis: int) -> None:
        position = axis + len(self.new_axes)
        if item is None:
            self.new_axes.append(position)
        elif isinstance(item, slice):
            if not (item.start is None and item.stop is None and _is_unit(item.step)):
                self.slices.append((axis, item))
        elif item is ...:
            pass
        elif item.dtype != BOOL:
            self.picks[position] = item
        elif item.ndim == 0:
            self.new_axes.append(position)
            self.picks[position] = nonzero(flat(item))[0]
        else:
            self.picks.update(enumerate(nonzero(_fitted_mask(item, x, axis)), position))

    @property
    def place(self) -> object:
        """Equal for two indices only if they pick the same elements."""
        bounds = [(axis, *map(_identity, (item.start, item.stop, item.step))) for axis, item in self.slices]
        return bounds, self.new_axes, [(axis, _identity(index)) for axis, index in self.picks.items()]

    def read(self, x: Any) -> Any:
        for axis, item in self.slices:
            x = _sliced(x, axis, item)
        x = expand_dims(x, self.new_axes)
        if len(self.picks) == 1 or not self.fancy:
            for axis, index in reversed(self.picks.items()):
                x = ops.take(x, index, axis=axis)
            return x
        picked = ops.gather(moveaxis(x, list(self.picks), range(len(self.picks))), *self.picks.values())
        return moveaxis(picked, range(self._picked_rank), self._picked_axes)

    @property
    def _picked_rank(self) -> int:
        return int(max(index.ndim for index in self.picks.values()))

    @property
    def _picked_axes(self) -> range:
        first = min(self.picks) if self.together else 0
        return range(first, first + self._picked_rank)

    def write(self, x: Any, value: Any, combine: Combine = "set") -> Any:
        """A copy of `x`, with `value` (of its dtype) combined into what `read` would give."""
        regions = [x]
        for axis, item in self.slices:
            regions.append(_sliced(regions[-1], axis, item))
        region = regions.pop()
        if self.picks:
            value = self._scattered(expand_dims(region, self.new_axes), value, combine)
        else:
            value = _of_rank(value, x.ndim + len(self.new_axes))
        value = squeeze(value, self.new_axes)
        if combine != "set" and not self.picks:
            value = getattr(np, combine)(region, value)
        if not self.slices:
            return broadcast_like(value, x)
        for outer, (axis, item) in zip(regions[::-1], self.slices[::-1]):
            start, stop, step = _bounds(item)
            if isinstance(step, Tracer):
                value = Index(outer, (slice(None),) * axis + (_steps(outer, axis, item),)).write(outer, value)
            else:
                value = ops.update_slice(outer, value, start, stop, axis=axis, step=step)
        return value

    def _scattered(self, region: Any, value: Any, combine: Combine) -> Any:
        axes, front = list(self.picks), range(len(self.picks))
        if value.ndim:
            value = _of_rank(value, region.ndim - len(axes) + self._picked_rank)
            value = moveaxis(value, self._picked_axes, range(self._picked_rank))
        result = ops.scatter(moveaxis(region, axes, front), value, *self.picks.values(), combine=combine)
        return moveaxis(result, front, axes)


def _items(key: Any) -> list[Any]:
    items = [_item(item) for item in (key if isinstance(key, tuple) else [key])]
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis")
    return items


def _item(item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        return slice(*(x if x is None else as_number(x) for x in (item.start, item.stop, item.step)))
    index = as_operand(item)
    if not isinstance(index, Tracer):
        empty = isinstance(item, list | tuple | range) and index.size == 0
        index = index.astype(INT64) if empty else index.copy()
    if index.dtype.kind not in "biu":
        raise IndexError(f"an index must hold integers or booleans, not {index.dtype}")
    return snapshot(index)


def _identity(number: Any) -> Any:
    if isinstance(number, Tracer):
        return number.value
    return number.tolist() if isinstance(number, np.ndarray) else number


def _is_array(item: Any) -> bool:
    return isinstance(item, Tracer | np.ndarray)


def _is_fancy(index: Any) -> bool:
    return bool(index.dtype == BOOL or rank_of(index) != 0)


def _is_unit(step: Any) -> bool:
    return step is None or (type(step) is int and step == 1)


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if _is_array(item) and item.dtype == BOOL else 1


def _fitted_mask(mask: Any, x: Any, axis: int) -> Any:
    covered = slice(axis, axis + mask.ndim)
    if sizes_of(mask) == sizes_of(x)[covered]:
        return mask
    for own, wanted in zip(mask.shape, x.shape[covered]):
        check(own == wanted, "the boolean index doesn't have the shape of the axes that it indexes")
    return mask


def _bounds(item: slice) -> tuple[Any, Any, Any]:
    step = 1 if item.step is None else item.step
    if isinstance(step, Tracer):
        ends = np.where(step > 0, 0, END), np.where(step > 0, END, BEFORE_START)
    else:
        ends = (0, END) if step > 0 else (END, BEFORE_START)  # type: ignore[assignment]
    start, stop = (end if given is None else given for given, end in zip((item.start, item.stop), ends))
    return start, stop, step


def _steps(x: Any, axis: int, item: slice) -> Any:
    """The positions that a slice picks, when even its step is traced."""
    start, stop, step = _bounds(item)
    check(step != 0, "a slice's step can't be zero")
    size, low = x.shape[axis], np.where(step > 0, 0, -1)
    start, stop = (np.clip(np.where(end < 0, size, 0) + end, low, size + low) for end in (start, stop))
    return start + ops.iota(-((start - stop) // step)) * step


def _sliced(x: Any, axis: int, item: slice) -> Any:
    start, stop, step = _bounds(item)
    if isinstance(step, Tracer):
        return ops.take(x, _steps(x, axis, item), axis=axis)
    return ops.slice_axis(x, start, stop, axis=axis, step=step)


def _of_rank(value: Any, rank: int) -> Any:
    """An assigned value may have more axes than its place, if they lead and have size 1."""
    return with_rank(squeeze(value, range(value.ndim - rank)), rank)


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Any, ...]:
    a = as_operand(a)
    if a.ndim == 0:
        raise ValueError("a scalar has no indices; use np.atleast_1d first")
    found = ops.argwhere(truth(a))
    return tuple(ops.take(found, axis, axis=1) for axis in range(a.ndim))


def truth(a: Any) -> Any:
    a = as_operand(a)
    return a != b"" if dtype_of(a) == STRING else astype(a, BOOL)


@implements(method="__getitem__", memory="view")
def getitem(x: Any, key: Any) -> Any:
    x = as_operand(x)
    index = Index(x, key)
    if index.fancy:
        result = snapshot(index.read(x))
        if isinstance(result, Tracer) and (list(index.picks) != [0] or layout_of(x) is Layout.UNKNOWN):
            result.layout = Layout.UNKNOWN
        return result
    items = key if isinstance(key, tuple) else (key,)
    if len(index.picks) == len(items) == (rank_of(x) or 0):
        return snapshot(index.read(x))  # One element is a scalar, not a view.
    return view_of(x, index.read, index.write, _sliced_layout(x, index))


def _sliced_layout(x: Any, index: Index) -> Layout:
    leading = list(index.picks) == list(range(len(index.picks))) and not (index.picks and index.new_axes)
    whole = all(axis == len(index.picks) and _is_unit(item.step) for axis, item in index.slices)
    return max(layout_of(x), Layout.CONTIGUOUS if leading and whole else Layout.STRIDED)


def updated(x: Any, key: Any, value: Any) -> Any:
    """A copy of `x` after `x[key] = value`."""
    x, value = as_operand(x), astype(value, dtype_of(x))
    if _is_array(key) and key.dtype == BOOL and key.ndim and value.ndim == 0:
        # This form has no size that depends on the values, so it fuses.
        mask = expand_dims(_fitted_mask(key, x, 0), range(key.ndim, x.ndim))
        return broadcast_like(ops.where(mask, value, x), x)
    return Index(x, key).write(x, value)


@implements(method="__setitem__", memory="writes")
def setitem(x: Any, key: Any, value: Any) -> None:
    contents = Tracer(x.tracing, x.value) if isinstance(x, Tracer) else x
    overwrite(x, contents if _is_view_at(value, x, key) else updated(contents, key, value))


def _is_view_at(value: Any, x: Any, key: Any) -> bool:
    """Whether `value` is `x[key]` itself. `x[key] += y` ends by assigning that, which changes nothing."""
    if not isinstance(value, Tracer) or value.alias is None or value.alias.parent is not x:
        return False
    index = getattr(value.alias.read, "__self__", None)
    return isinstance(index, Index) and index.place == Index(x, key).place


@implements(np.copyto, memory="writes")
@hook("copy to")
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    given = result_type(dst, src) if is_weak(src) else dtype_of(src)
    if not np.can_cast(given, dtype_of(dst), casting):
        raise TypeError(f"can't store {given} in an array of {dst.dtype} by the casting rule '{casting}'")
    value = astype(src, dtype_of(dst))
    if where is not True:
        value = ops.where(astype(where, BOOL), value, dst)
    overwrite(dst, broadcast_like(_of_rank(value, dst.ndim), dst))


@hook("flat")
class Flat(ArrayLike):
    """`x.flat`."""

    def __init__(self, x: Tracer) -> None:
        self._x = x

    def as_array(self) -> Any:
        return self._x.flatten()

    def __getitem__(self, key: Any) -> Any:
        return self.as_array()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._x.put(np.reshape(ops.iota(self._x.size), -1)[key] if isinstance(key, slice) else key, value)

    def __len__(self) -> int:
        return operator.index(self._x.size)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))
