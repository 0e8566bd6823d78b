"""Tensor lists. Each takes the simplest form that can stand for it, so that most never become sequences."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import length_is_known, same, symbolic_shape, zero
from asyncflow.importers.tensorflow.model import StaticShape, Tensor
from asyncflow.importers.tensorflow.operands import is_ranked, nonnegative, size_along, with_shape
from asyncflow.ir import DType
from asyncflow.ir.types import MAX_RANK
from asyncflow.ops.flow import slots
from asyncflow.ops.flow.sequences import sequence, sequence_length

UNKNOWN_SHAPE = np.array(-1, np.int32)


@dataclass(frozen=True, eq=False)
class TensorList:
    dtype: DType
    # The items' declared shape: a vector with -1 for an unknown size, or a scalar for an unknown rank.
    declared: Tensor

    def length(self) -> Any:
        return sequence_length(self.general().slots)

    def general(self) -> Slots:
        raise NotImplementedError

    def get(self, indices: Tensor, hint: Tensor = UNKNOWN_SHAPE) -> Tensor:
        """The item at an index, or a stack of those at several."""
        return self.general().get(indices, hint)

    def stacked(self, hint: Tensor = UNKNOWN_SHAPE) -> Tensor:
        return self.get(ops.iota(self.length()), hint)

    def set(self, indices: Tensor, items: Tensor, grow: bool = False) -> TensorList:
        return self.general().set(indices, items, grow)


@dataclass(frozen=True, eq=False)
class Slots(TensorList):
    """Any list."""

    slots: Tensor
    # What is known of the shapes of the items that have been set: nothing, or one shape that covers all.
    seen: tuple[StaticShape, ...]

    def general(self) -> Slots:
        return self

    def get(self, indices: Tensor, hint: Tensor = UNKNOWN_SHAPE) -> Tensor:
        item = self.item_shape(hint)
        known = [] if item is None else [np.array([-1 if size is None else size for size in item], np.int64)]
        items = slots.slots_get(self.slots, indices, self.declared, hint, *known, dtype=self.dtype)
        return items if item is None or not is_ranked(indices) else with_shape(items, [*indices.shape, *item])

    def set(self, indices: Tensor, items: Tensor, grow: bool = False) -> TensorList:
        shape = static_shape(items)
        item = shape[indices.ndim :] if shape is not None and is_ranked(indices) else None
        changed = slots.slots_set(self.slots, indices, items, grow=grow)
        return replace(self, slots=changed, seen=covering(*self.seen, item))

    def resized(self, count: Any) -> Slots:
        return replace(self, slots=slots.slots_resize(self.slots, count, dtype=self.dtype))

    def item_shape(self, hint: Tensor = UNKNOWN_SHAPE) -> StaticShape:
        shapes = [shape for shape in (*map(_static, (self.declared, hint)), *self.seen) if shape is not None]
        if not shapes:
            return None
        return tuple(next((s for s in sizes if s is not None), None) for sizes in zip(*shapes, strict=True))


@dataclass(frozen=True, eq=False)
class Reserved(TensorList):
    """A list with no item set."""

    count: Any

    def length(self) -> Any:
        return self.count

    def general(self) -> Slots:
        empty = sequence(item=slots.slots_type(self.dtype).item, optional=False)
        if not isinstance(empty, Tracer):
            raise ValueError("lists can't be used to initialise a model")
        return Slots(self.dtype, self.declared, empty, ()).resized(self.count)


@dataclass(frozen=True, eq=False)
class Stacked(TensorList):
    """A list of the rows of an array."""

    rows: Tensor

    def length(self) -> Any:
        return size_along(self.rows, 0)

    def general(self) -> Slots:
        count = self.length()
        return Reserved(self.dtype, self.declared, count).set(ops.iota(count), self.rows).general()

    def get(self, indices: Tensor, hint: Tensor = UNKNOWN_SHAPE) -> Tensor:
        return ops.take(self.rows, nonnegative(indices), axis=0)

    def stacked(self, hint: Tensor = UNKNOWN_SHAPE) -> Tensor:
        return self.rows


class NotJournalled(Exception):
    """A loop does more with a list than to set one item in each iteration."""

    def __init__(self, owner: object, position: int) -> None:
        self.owner, self.position = owner, position


@dataclass(frozen=True, eq=False)
class Journal(TensorList):
    """A reserved list inside a loop's body. It only notes the write, whose items the loop then stacks."""

    count: Any
    # The loop, and the list's place among its variables.
    owner: object
    position: int
    write: tuple[Tensor, Tensor] | None = None

    def length(self) -> Any:
        return self.count

    def general(self) -> Slots:
        raise NotJournalled(self.owner, self.position)

    def set(self, indices: Tensor, items: Tensor, grow: bool = False) -> TensorList:
        if grow or self.write is not None or symbolic_shape(indices) != ():
            raise NotJournalled(self.owner, self.position)
        return replace(self, write=(indices, items))


def from_rows(reserved: Reserved, rows: Tensor, only_last: bool) -> Stacked:
    """The list after each row has been set at its own index; or after each has been set at index zero."""
    others = [0] * (2 * rows.ndim - 2)
    if only_last:
        padded = ops.pad(rows, zero(rows.dtype), 1, 0, *others, mode="constant")
        rows = ops.expand_dims(ops.take(padded, -1, axis=0), axes=(0,))
    elif not same(rows.shape[0], reserved.count):
        spare = nonnegative(reserved.count - rows.shape[0], "the room left in a list")
        padded = ops.pad(rows, zero(rows.dtype), 0, spare, *others, mode="constant")
        rows = with_shape(padded, [reserved.count, *[None] * (rows.ndim - 1)])
    return Stacked(reserved.dtype, reserved.declared, rows)


def static_shape(x: Tensor) -> StaticShape:
    shape = symbolic_shape(x)
    return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)


def covering(*shapes: StaticShape) -> tuple[StaticShape, ...]:
    """The one shape that covers all of these, if there are any."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len({len(shape) for shape in ranked}) > 1:
        return (None,)
    return (tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*ranked)),) if shapes else ()


def _static(hint: Tensor) -> StaticShape:
    if not length_is_known(hint) or hint.ndim == 0:
        return None
    bounded(hint.shape[0], "the rank of an item", MAX_RANK)
    sizes = hint.tolist() if not isinstance(hint, Tracer) else hint.value.sizes
    sizes = [None] * hint.shape[0] if sizes is None else sizes
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
