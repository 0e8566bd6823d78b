"""Sequences and optionals. A sequence stays a Python tuple, as `Items`, while its length is static."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common.operands import astype, integer, is_constant, length_is_known
from asyncflow.importers.onnx.registry import converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import Items, integers, part, runnable
from asyncflow.ir import SequenceType, Type, tensor
from asyncflow.ir.types import loosened
from asyncflow.ops.flow import sequences
from asyncflow.ops.flow.sequences import sequence_concatenate

# A longer split becomes a loop, so that the graph stays small.
MAX_STATIC_PARTS = 256


@converts("SequenceEmpty")
def empty(*, dtype: int = 1) -> Any:
    return Items((), dtype_of(dtype))


@converts("SequenceConstruct")
def construct(*items: Any) -> Any:
    return Items(items, items[0].dtype)


@converts("SequenceLength")
def length(items: Any) -> Any:
    return len(items.items) if isinstance(items, Items) else sequences.sequence_length(items)


def _is_at_hand(items: Any, position: Any, spare: int = 0) -> bool:
    return (
        isinstance(items, Items)
        and is_constant(position)
        and -length(items) <= position < length(items) + spare
    )


@converts("SequenceAt")
def item_at(items: Any, position: Any) -> Any:
    at = integer(position)
    return items.items[at] if _is_at_hand(items, at) else sequences.sequence_get(runnable(items), at)


@converts("SequenceInsert")
def insert(items: Any, item: Any, position: Any = None) -> Any:
    at = length(items) if position is None else integer(position)
    if _is_at_hand(items, at, spare=1):
        return Items((*items.items[:at], item, *items.items[at:]), items.dtype)
    return sequences.sequence_insert(runnable(items), at, item)


@converts("SequenceErase")
def erase(items: Any, position: Any = -1) -> Any:
    at = integer(position)
    if _is_at_hand(items, at):
        return Items(items.items[:at] + items.items[at:][1:], items.dtype)
    return sequences.sequence_erase(runnable(items), at)


@converts("ConcatFromSequence")
def concatenate(items: Any, *, axis: int, new_axis: int = 0) -> Any:
    if not (isinstance(items, Items) and items.items):
        return sequence_concatenate(runnable(items), axis=axis, new_axis=bool(new_axis))
    parts = [ops.expand_dims(item, axes=(axis,)) if new_axis else item for item in items.items]
    return ops.concatenate(*parts, axis=axis)


@converts("SplitToSequence")
def split(x: Any, lengths: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    total = integer(ops.dim(x, axis=axis))
    if lengths is not None and lengths.ndim:
        ends = ops.cumsum(astype(lengths, np.int64), axis=0)
        if length_is_known(lengths):
            ends = integers(lengths, "the split")
            for at in range(1, len(ends)):
                ends[at] = ends[at - 1] + ends[at]
            return Items(tuple(part(x, a, b, axis) for a, b in zip([0, *ends], ends)), x.dtype)
        starts = ends - astype(lengths, np.int64)
    else:
        step = 1 if lengths is None else integer(lengths)
        starts = ops.iota((total + step - 1) // step) * step
        ends = starts + step

    def piece(at: Any) -> Any:
        if lengths is None and not keepdims:
            return ops.take(x, at, axis=axis)
        return part(x, ops.take(starts, at, axis=0), ops.take(ends, at, axis=0), axis)

    count = starts.shape[0]
    if is_constant(count) and count <= MAX_STATIC_PARTS:
        return Items(tuple(map(piece, range(count))), x.dtype)

    def add(at: Any, items: Any) -> tuple[Any, Any, Any]:
        return at + 1 < count, (at + 1, sequences.sequence_insert(items, at, piece(at))), ()

    item = tensor([None] * (x.ndim - (lengths is None and not keepdims)), x.dtype)
    return control.loop(count > 0, add, (0, sequences.sequence(item=item, optional=False)), 1)[0][1]


def is_optional(value: Any) -> bool:
    return isinstance(value, Tracer) and isinstance(value.type, SequenceType) and value.type.optional


@converts("Optional")
def optional(value: Any = None, *, type: Type | None = None) -> Any:
    if value is None:
        return sequences.sequence(item=type, optional=True)
    return sequences.sequence(runnable(value), item=loosened(type_of(runnable(value))), optional=True)


@converts("OptionalHasElement")
def has_element(value: Any = None) -> Any:
    return sequences.sequence_length(value) > 0 if is_optional(value) else value is not None


@converts("OptionalGetElement")
def held(value: Any) -> Any:
    return sequences.sequence_get(value, 0) if is_optional(value) else value
