"""Lists whose items may be unset: sequences of optional arrays. Indices can't be negative.

An unset item reads as zeros. Their shape comes from the `hints`, each a vector with -1 for an unknown size
or a scalar for an unknown rank, and from the items that are set.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.ir import INT64, STRING, Array, DType, SequenceType, TensorType, Value, tensor
from asyncflow.ops.registry import boxed, define
from asyncflow.ops.rules import require, require_integers, scalar_of

Slots = tuple[tuple[Array, ...], ...]

# A slot takes 8 bytes whether or not it is set, and a count may come from a request.
MAX_SLOTS = 1 << 26


def slots_type(dtype: DType) -> SequenceType:
    return SequenceType(SequenceType(TensorType(None, dtype), optional=True))


def _checked_type(slots: Value, dtype: DType, *indices: Value) -> SequenceType:
    require(slots.type == slots_type(dtype), f"expected {slots_type(dtype)}, got {slots.type}")
    require_integers(*indices)
    return slots_type(dtype)


def _resize_type(slots: Value, count: Value, *, dtype: DType) -> SequenceType:
    scalar_of(count)
    return _checked_type(slots, dtype)


def _resized(slots: Slots, count: int) -> Slots:
    require(0 <= count <= MAX_SLOTS, f"a list can't have {count} items")
    return slots[:count] + ((),) * (count - len(slots))


slots_resize = define(
    "slots_resize", _resize_type, lambda slots, count, *, dtype: _resized(slots, int(count))
)


def _position(index: int, slots: Sequence[Any]) -> int:
    if not 0 <= index < len(slots):
        raise IndexError(f"index {index} is out of range for a list of {len(slots)}")
    return index


def _set_type(slots: Value, indices: Value, items: Value, *, grow: bool) -> SequenceType:
    return _checked_type(slots, items.dtype, indices)


def _set(slots: Slots, indices: Array, items: Array, *, grow: bool) -> Slots:
    positions, items = np.ravel(indices).tolist(), boxed(items)
    require(
        items.shape[: indices.ndim] == indices.shape, f"items {items.shape} don't fit indices {indices.shape}"
    )
    changed = list(_resized(slots, max(len(slots), max(positions, default=-1) + 1)) if grow else slots)
    for position, at in zip(positions, np.ndindex(indices.shape)):
        changed[_position(position, changed)] = (items[(*at, ...)],)
    return tuple(changed)


# Sets the item at each index, lengthening the list if need be and `grow` allows.
slots_set = define("slots_set", _set_type, _set)


def _unset_item(slots: Slots, hints: Sequence[Array], dtype: DType, skip: int = 0) -> Array:
    """Zeros. Unknown sizes along the first `skip` axes, or in a list with no slots, are zero."""
    shapes = [hint.tolist() for hint in (*hints, *_first_shape(slots)) if hint.ndim]
    require(shapes or not slots, "an item is unset, and its shape is unknown")
    sizes = [next((size for size in column if size >= 0), -1) for column in zip(*shapes, strict=True)]
    require(
        min(sizes[skip:], default=0) >= 0 or not slots, f"an item is unset, and its shape {sizes} is open"
    )
    return np.full([max(size, 0) for size in sizes], b"" if dtype == STRING else 0, dtype)


def _get_type(slots: Value, indices: Value, *hints: Value, dtype: DType) -> TensorType:
    _checked_type(slots, dtype, indices, *hints)
    return TensorType(None, dtype)


def _get(slots: Slots, indices: Array, *hints: Array, dtype: DType) -> Array:
    chosen = [slots[_position(index, slots)] for index in np.ravel(indices).tolist()]
    if not chosen:
        return np.empty(indices.shape + _unset_item((), [*hints, *_first_shape(slots)], dtype).shape, dtype)
    blank = () if all(chosen) else (_unset_item(slots, hints, dtype),)
    items = [(slot or blank)[0] for slot in chosen]
    return np.stack(items).reshape(indices.shape + items[0].shape) if indices.ndim else items[0]


def _first_shape(slots: Slots) -> list[Array]:
    return [np.array(slot[0].shape, np.int64) for slot in slots if slot][:1]


# The items at the indices, which must all have one shape.
slots_get = define("slots_get", _get_type, _get)


def _concatenate_types(slots: Value, *hints: Value, dtype: DType) -> list[TensorType]:
    _checked_type(slots, dtype, *hints)
    return [TensorType(None, dtype), tensor([None], INT64)]


def _concatenate(slots: Slots, *hints: Array, dtype: DType) -> tuple[Array, Array]:
    blank: tuple[Array, ...] = () if slots and all(slots) else (_unset_item(slots, hints, dtype, skip=1),)
    items = [(slot or blank)[0] for slot in slots]
    joined = np.concatenate(items) if items else np.atleast_1d(blank[0])[:0]
    return joined, np.array([len(item) for item in items], np.int64)


# The items joined along their first axis, and their lengths.
slots_concatenate = define("slots_concatenate", _concatenate_types, _concatenate, multiple=True)


def _split_type(x: Value, lengths: Value) -> SequenceType:
    require_integers(lengths)
    return slots_type(x.dtype)


def _split(x: Array, lengths: Array) -> Slots:
    fits = lengths.ndim == 1 and lengths.min(initial=0) >= 0 and lengths.sum() == len(x)
    require(fits, f"the lengths don't add up to {len(x)}")
    return tuple((x[stop - length : stop],) for length, stop in zip(lengths, np.cumsum(lengths)))


# The inverse of `slots_concatenate`.
slots_split = define("slots_split", _split_type, _split)
