"""Joining a sequence's items along any axis."""

import numpy as np

from asyncflow.ir import Array, TensorType, Value, tensor
from asyncflow.ir.types import loosened
from asyncflow.ops.registry import define
from asyncflow.ops.rules import axis_of, require
from asyncflow.ops.sequences import Items, sequence_type


def _concatenate_type(items: Value, *, axis: int, new_axis: bool) -> TensorType:
    item = Value(loosened(sequence_type(items).item)).tensor
    if item.shape is None:
        return item
    at = axis_of(axis, len(item.shape) + new_axis)
    return tensor([*item.shape[:at], None, *item.shape[at + (not new_axis) :]], item.dtype)


def _concatenate(items: Items, *, axis: int, new_axis: bool) -> Array:
    require(items, "an empty sequence can't be joined")
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


# `np.stack` with `new_axis`, and `np.concatenate` without.
sequence_concatenate = define("sequence_concatenate", _concatenate_type, _concatenate)
