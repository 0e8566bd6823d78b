"""Sequences: immutable tuples of arrays whose number and shapes may vary at run time."""

from functools import reduce
from typing import Any

import numpy as np

from asyncflow.ir import INT64, Array, SequenceType, TensorType, Type, Value, tensor
from asyncflow.ir.types import join, loosened
from asyncflow.ops.registry import boxed, define
from asyncflow.ops.rules import require, scalar_of

Items = tuple[Any, ...]


def sequence_type(value: Value) -> SequenceType:
    if not isinstance(value.type, SequenceType):
        raise TypeError(f"expected a sequence, got {value.type}")
    return value.type


def _make_type(*items: Value, item: Type, optional: bool) -> SequenceType:
    require(not optional or len(items) <= 1, "an optional holds at most one item")
    return SequenceType(loosened(reduce(join, (value.type for value in items), item)), optional)


sequence = define("sequence", _make_type, lambda *items, item, optional: tuple(map(boxed, items)))


def _length_type(items: Value) -> TensorType:
    sequence_type(items)
    return TensorType((), INT64)


sequence_length = define("sequence_length", _length_type, lambda items: np.int64(len(items)))


def _position(index: Array, count: int, spare: int = 0) -> int:
    position = int(index)
    if not -count <= position < count + spare:
        raise IndexError(f"index {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


def _get_type(items: Value, index: Value) -> Type:
    scalar_of(index)
    return loosened(sequence_type(items).item)


sequence_get = define("sequence_get", _get_type, lambda items, index: items[_position(index, len(items))])


def _changed_type(items: Value, index: Value, item: Value) -> SequenceType:
    require(not sequence_type(items).optional, "an optional can't be changed")
    return SequenceType(loosened(join(_get_type(items, index), item.type)))


def _set(items: Items, index: Array, item: Any) -> Items:
    at = _position(index, len(items))
    return (*items[:at], boxed(item), *items[at + 1 :])


def _insert(items: Items, index: Array, item: Any) -> Items:
    at = _position(index, len(items), spare=1)
    return (*items[:at], boxed(item), *items[at:])


def _erase_type(items: Value, index: Value) -> SequenceType:
    scalar_of(index)
    return sequence_type(items)


def _erase(items: Items, index: Array) -> Items:
    at = _position(index, len(items))
    return items[:at] + items[at + 1 :]


sequence_set = define("sequence_set", _changed_type, _set)
sequence_insert = define("sequence_insert", _changed_type, _insert)
sequence_erase = define("sequence_erase", _erase_type, _erase)


def stacked_type(item: Type) -> TensorType:
    item = Value(loosened(item)).tensor
    return item if item.shape is None else tensor([None, *item.shape], item.dtype)


def stack_items(items: Any, item: TensorType) -> Array:
    """Stacks along a new first axis. With no items, the sizes that `item` leaves open are zero."""
    if len(items):
        return np.stack([boxed(value) for value in items])
    return np.empty([0, *(size if isinstance(size, int) else 0 for size in item.shape or ())], item.dtype)


def _stack_type(items: Value, *, item: TensorType) -> TensorType:
    return stacked_type(join(sequence_type(items).item, item))


# `item` gives the dtype and shape of the result when the sequence is empty.
sequence_stack = define("sequence_stack", _stack_type, lambda items, *, item: stack_items(items, item))


def _unstack_type(x: Value) -> SequenceType:
    require(not x.ranked or x.ndim > 0, "a scalar can't be unstacked")
    return SequenceType(loosened(TensorType(x.shape[1:] if x.ranked else None, x.dtype)))


sequence_unstack = define(
    "sequence_unstack", _unstack_type, lambda x: tuple(x[i, ...] for i in range(len(x)))
)
