"""Sequences: immutable tuples of arrays whose number and shapes may vary at run time."""

from functools import reduce
from typing import Any

import numpy as np

from asyncflow.ir import INT64, STRING, Array, SequenceType, TensorType, Type, Value, tensor
from asyncflow.ir.types import join, loosened
from asyncflow.ops.arrays.shapes import reshape_to, shape
from asyncflow.ops.registry import OpDef, boxed, define
from asyncflow.ops.rules import axis_of, broadcast_rows, require, scalar_of, zero_gradient

Items = tuple[Any, ...]


def sequence_type(value: Value) -> SequenceType:
    if not isinstance(value.type, SequenceType):
        raise TypeError(f"expected a sequence, got {value.type}")
    return value.type


def _make_type(*items: Value, item: Type, optional: bool) -> SequenceType:
    require(not optional or len(items) <= 1, "an optional holds at most one item")
    return SequenceType(loosened(reduce(join, (value.type for value in items), item)), optional)


def _make_gradient(g: Any, result: Any, *items: Any, **attributes: Any) -> tuple[Any, ...]:
    return tuple(sequence_get(g, at) for at in range(len(items)))


sequence = define(
    "sequence", _make_type, lambda *items, item, optional: tuple(map(boxed, items)), gradient=_make_gradient
)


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


def _get_gradient(g: Any, result: Any, items: Any, index: Any) -> Any:
    if items.type.optional:
        return sequence(g, item=items.type.item, optional=True)
    return sequence_set(zeros_like(items), index, g)


sequence_get = define(
    "sequence_get",
    _get_type,
    lambda items, index: items[_position(index, len(items))],
    gradient=_get_gradient,
)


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


def _from_start(index: Any, items: Any) -> Any:
    return np.where(index < 0, index + sequence_length(items), index)


def _set_gradient(g: Any, result: Any, items: Any, index: Any, item: Any) -> tuple[Any, ...]:
    return sequence_set(g, index, zeros_like(sequence_get(items, index))), None, sequence_get(g, index)


def _insert_gradient(g: Any, result: Any, items: Any, index: Any, item: Any) -> tuple[Any, ...]:
    at = _from_start(index, items)
    return sequence_erase(g, at), None, sequence_get(g, at)


def _erase_gradient(g: Any, result: Any, items: Any, index: Any) -> Any:
    return sequence_insert(g, _from_start(index, items), zeros_like(sequence_get(items, index)))


sequence_set = define("sequence_set", _changed_type, _set, gradient=_set_gradient)
sequence_insert = define("sequence_insert", _changed_type, _insert, gradient=_insert_gradient)
sequence_erase = define("sequence_erase", _erase_type, _erase, gradient=_erase_gradient)


def _zeros_like(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_zeros_like, x))
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _zeros_type(x: Value) -> Type:
    item = x.type
    while isinstance(item, SequenceType):
        item = item.item
    require(isinstance(item, TensorType) and item.dtype != STRING, f"expected numbers, not {x.type}")
    return x.type


# Zeros in the form of a sequence, or of an array whose rank may be unknown.
zeros_like = define("zeros_like", _zeros_type, _zeros_like, rows=broadcast_rows, gradient=zero_gradient)


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, tuple):
        require(len(a) == len(b), f"sequences of {len(a)} and {len(b)} items can't be added")
        return tuple(map(_add, a, b))
    require(a.shape == b.shape, f"items of shapes {a.shape} and {b.shape} can't be added")
    return boxed(a + b)


def _add_type(a: Value, b: Value) -> Type:
    return join(sequence_type(a), _zeros_type(b))


# Item by item.
sequence_add = define("sequence_add", _add_type, _add, gradient=lambda g, result, a, b: (g, g))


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
sequence_stack = define(
    "sequence_stack",
    _stack_type,
    lambda items, *, item: stack_items(items, item),
    gradient=lambda g, result, items, *, item: sequence_unstack(g),
)


def _unstack_type(x: Value) -> SequenceType:
    require(not x.ranked or x.ndim > 0, "a scalar can't be unstacked")
    return SequenceType(loosened(TensorType(x.shape[1:] if x.ranked else None, x.dtype)))


def _unstack_gradient(g: Any, result: Any, x: Any) -> Any:
    # An empty sequence has forgotten the other sizes.
    return reshape_to(sequence_stack(g, item=result.type.item), shape(x))


sequence_unstack: OpDef = define(
    "sequence_unstack",
    _unstack_type,
    lambda x: tuple(x[i, ...] for i in range(len(x))),
    gradient=_unstack_gradient,
)


def _concatenate_type(items: Value, *, axis: int, new_axis: bool) -> TensorType:
    item = Value(loosened(sequence_type(items).item)).tensor
    if item.shape is None:
        return item
    at = axis_of(axis, len(item.shape) + new_axis)
    return tensor([*item.shape[:at], None, *item.shape[at + (not new_axis) :]], item.dtype)


def _concatenate(items: Items, *, axis: int, new_axis: bool) -> Array:
    require(items, "an empty sequence can't be joined")
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def _concatenate_gradient(g: Any, result: Any, items: Any, *, axis: int, new_axis: bool) -> Any:
    # Without a new axis, cutting `g` up would take a loop over the items.
    return sequence_unstack(np.moveaxis(g, axis, 0)) if new_axis else NotImplemented


# `np.stack` with `new_axis`, and `np.concatenate` without.
sequence_concatenate = define(
    "sequence_concatenate", _concatenate_type, _concatenate, gradient=_concatenate_gradient
)
