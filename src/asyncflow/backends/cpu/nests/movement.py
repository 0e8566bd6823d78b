"""The ops of a nest that read sizes, or pick and arrange elements."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncflow.backends.cpu.llvm.spans import Span
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.nests.arrays import (
    Amount,
    Computed,
    Item,
    Place,
    Stored,
    computed_from,
    count_of,
    each_place,
    filled,
    is_,
    scalar_of,
    times,
)
from asyncflow.backends.cpu.nests.scopes import Scope
from asyncflow.backends.cpu.rows.body import checked_index
from asyncflow.ir import INT64, Op
from asyncflow.ops.rules import axes_of

# An array with no memory of its own could be of any size, and a pass over it can't be cancelled.
MAX_UNSTORED = 2**32


def number(item: Item) -> Val:
    return scalar_of(item).to(INT64)


def dim(scope: Scope, op: Op, x: Item) -> Item:
    return filled(scope.f.integer(x.shape[op.attributes["axis"]]))


def _unstored_shape(scope: Scope, op: Op, sizes: Sequence[Val]) -> tuple[Amount, ...]:
    shape = scope.nest.typed(sizes, op.result)
    for size in shape:
        scope.nest.require(size >= 0)
    scope.nest.require(scope.nest.bytes_of(INT64, shape) < MAX_UNSTORED)
    return shape


def iota(scope: Scope, op: Op, count: Item) -> Item:
    def element(at: Place, span: Span | None) -> Val:
        return scope.f.lane_numbers(1 if span is None else span.lanes) + at[0]

    return Computed(
        INT64, _unstored_shape(scope, op, [number(count).at_least(0)]), element, width=8, is_free=True
    )


def broadcast_to(scope: Scope, op: Op, x: Item, *sizes: Item) -> Item:
    return scope.broadcast(x, _unstored_shape(scope, op, list(map(number, sizes))))


def ensure_shape(scope: Scope, op: Op, x: Item, *sizes: Item) -> Item:
    for have, want in zip(x.shape, map(number, sizes), strict=True):
        scope.nest.require((want < 0) | want.equals(have))
    return replace(x, shape=scope.nest.typed(x.shape, op.result))


def reshape(scope: Scope, op: Op, x: Item, *sizes: Item) -> Item:
    nest, count = scope.nest, scope.f.integer(count_of(x.shape))
    is_open = [each.constant is not None and each.constant == -1 for each in op.operands[1:]]
    given = [scope.f.literal(1) if opened else number(size) for size, opened in zip(sizes, is_open)]
    for size in given:
        nest.require(size >= 0)
    taken = scope.f.integer(nest.bytes_of(INT64, given)) // INT64.itemsize
    if any(is_open):
        nest.require(taken > 0)
        given[is_open.index(True)] = count // taken
    nest.require((count % taken).equals(0) if any(is_open) else count.equals(taken))
    shape = nest.typed(given, op.result)
    return filled(scalar_of(x), shape) if not x.shape or not shape else scope.contiguous(x).reshaped(shape)


def with_new_axes(scope: Scope, x: Item, axes: Sequence[int]) -> Item:
    if not x.shape:
        return filled(scalar_of(x), [1] * len(axes))
    array = scope.stored(x)
    shape, strides = list(array.shape), list(array.strides)
    for axis in sorted(axes):
        shape.insert(axis, 1)
        strides.insert(axis, 1 if axis == len(strides) else 0)
    return replace(array, shape=tuple(shape), strides=tuple(strides))


def expand_dims(scope: Scope, op: Op, x: Item) -> Item:
    return with_new_axes(scope, x, axes_of(op.attributes["axes"], op.result.ndim))


def squeeze(scope: Scope, op: Op, x: Item) -> Item:
    gone = axes_of(op.attributes["axes"], len(x.shape))
    for axis in gone:
        scope.nest.same(x.shape[axis], 1)
    if len(gone) == len(x.shape):
        return filled(scalar_of(x))
    array = scope.stored(x)
    view = array.axes([axis for axis in range(len(x.shape)) if axis not in gone])
    return replace(view, is_contiguous=array.is_contiguous or view.is_contiguous, is_view=array.is_view)


def transposed(scope: Scope, x: Item, *, axes: Sequence[int]) -> Stored:
    return scope.stored(x).axes(axes)


def sliced(scope: Scope, x: Item, start: Item, stop: Item, *, axis: int, step: int) -> Stored:
    """Python's own rules for the bounds."""
    axis %= len(x.shape)
    size, low = scope.f.integer(x.shape[axis]), -(step < 0)
    first, last = (
        (end < 0).choose((end + size).at_least(low), end.at_most(size + low))
        for end in map(number, (start, stop))
    )
    span = (last - first if step > 0 else first - last).at_least(0)
    return scope.stored(x).sliced(
        axis, first, span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step), step
    )


def checked(scope: Scope, given: Val, size: Amount, span: Span | None = None) -> Val:
    index, is_outside = checked_index(given, scope.f.integer(size))
    scope.f.fail_if(is_outside if span is None else span.any(is_outside))
    return index


def taken(scope: Scope, x: Item, index: Item, *, axis: int) -> Item:
    return _picked(scope, scope.stored(x), axis % len(x.shape), [index])


def gathered(scope: Scope, x: Item, *indices: Item) -> Item:
    return _picked(scope, scope.stored(x), 0, indices)


def _picked(scope: Scope, table: Stored, axis: int, given: Sequence[Item]) -> Item:
    """The indices pick from that axis and those after it."""
    picks, end = scope.common_shape(given), axis + len(given)
    if not picks:
        for index in given:
            table = table.picked(axis, checked(scope, scalar_of(index), table.shape[axis]))
        return table
    indices = [scope.broadcast(x, picks) for x in given]
    shape = (*table.shape[:axis], *picks, *table.shape[end:])
    # NumPy checks the indices even when it picks nothing.
    scope.nest.require((scope.f.integer(count_of(shape)) > 0) | scope.f.integer(count_of(picks)).equals(0))

    def element(at: Place, span: Span | None) -> Val:
        own, lanes = at[axis : axis + len(picks)], span if end == len(table.shape) else None
        found = [
            checked(scope, x.element(own, lanes), size, lanes) for x, size in zip(indices, table.shape[axis:])
        ]
        place = [*at[:axis], *found, *at[axis + len(picks) :]]
        if lanes is None or all(index.lanes == 1 for index in found):
            return table.element(place, span if lanes is None else None)
        offset: Any = sum((times(*pair) for pair in zip(place, table.strides)), scope.f.literal(0))
        return table.data.gather(offset.spread(lanes.lanes), lanes.active)

    return computed_from([table, *indices], table.dtype, shape, element)


def argwhere(scope: Scope, op: Op, given: Item) -> Item:
    """Each position is stored, and kept only if its element is true."""
    f, x = scope.f, scope.stored(given)
    target, count = scope.new(INT64, (count_of(x.shape) + 1, len(x.shape))), f.variable(0)
    for at, _ in each_place(f, x.shape):
        for axis, index in enumerate(at):
            target.store([count.value, axis], None, f.integer(index))
        count.value += x.element(at).differs(0).to(INT64)
    return replace(target, shape=(count.value, len(x.shape)))


def with_static_sizes(scope: Scope, op: Op, item: Item) -> Item:
    shape = scope.nest.typed(item.shape, op.result)
    is_same = all(a is b or (isinstance(b, int) and is_(a, b)) for a, b in zip(item.shape, shape))
    return item if is_same else replace(item, shape=shape)
