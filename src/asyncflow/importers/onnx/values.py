"""What converters ask of their inputs, which are tracers, plain arrays or `Items`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import UnsupportedError
from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.frontend.tracer import Tracer, type_of
from asyncflow.ir import DType, Size, TensorType, Type, dims
from asyncflow.ir.types import join, loosened
from asyncflow.ops import sequences
from asyncflow.ops.rules import contents


@dataclass(frozen=True)
class Items:
    """A sequence whose length is static. Its items keep their exact types, and cost nothing to pick."""

    items: tuple[Any, ...]
    dtype: DType


def runnable(value: Any) -> Any:
    """`value` in a form that ops take."""
    if not isinstance(value, Items):
        return value
    types: list[Type] = [type_of(item) for item in value.items] or [TensorType(None, value.dtype)]
    return sequences.sequence(*value.items, item=loosened(reduce(join, types)), optional=False)


def is_static(*values: Any) -> bool:
    return not any(isinstance(value, Tracer) for value in values)


def is_unranked(value: Any) -> bool:
    return isinstance(value, Tracer) and isinstance(value.type, TensorType) and not value.value.ranked


def static(value: Any, what: str) -> Any:
    """A value that has to be known when the model is loaded."""
    if isinstance(value, Tracer):
        raise UnsupportedError(f"{what} must be a constant; export the model with it fixed")
    return value


def scalar(value: Any) -> Any:
    """Exporters often write a scalar as a vector of one."""
    return value if getattr(type_of(value), "shape", None) == () else ops.reshape(value)


def integer(value: Any) -> Any:
    """An int, or a traced int64 scalar."""
    value = scalar(astype(value, np.int64))
    return value if isinstance(value, Tracer) else int(value)


def has_static_length(vector: Any) -> bool:
    return not is_unranked(vector) and is_static(*np.shape(vector))


def integers(vector: Any, what: str) -> list[Any]:
    """The elements of a short vector or an attribute, each an int or a traced int64 scalar."""
    if not isinstance(vector, Tracer):
        return [int(item) for item in np.ravel(vector)]
    return [integer(item) for item in elements(astype(vector, np.int64), what)]


def elements(vector: Any, what: str) -> list[Any]:
    vector = vector if vector.ndim == 1 else ops.reshape(vector, -1)
    length = static(vector.shape[0], f"the length of {what}")
    return [ops.take(vector, index, axis=0) for index in range(length)]


def vector_of(numbers: Sequence[Any]) -> Any:
    """The inverse of `integers`."""
    if is_static(*numbers):
        return np.array(numbers, np.int64)
    return ops.concatenate(*(ops.expand_dims(astype(n, np.int64), axes=(0,)) for n in numbers), axis=0)


def known_sizes(value: Any) -> list[Size | None]:
    """What shape arithmetic knows of each element of an integer value."""
    if not isinstance(value, Tracer):
        return [int(item) for item in np.ravel(value)]
    known = contents(value.value)
    return [None] if known is None else list(known.flat)


def is_nonnegative(value: Any) -> bool:
    """Whether no element can be negative."""
    if value.dtype.kind == "u" or not isinstance(value, Tracer):
        return bool(value.dtype.kind == "u" or np.all(value >= 0))
    return all(size is not None and dims.is_nonnegative(size) for size in known_sizes(value))


def is_size(number: Any, size: int) -> bool:
    """Whether a number that may be traced is known to be `size`."""
    return not isinstance(number, Tracer) and bool(number == size)


def along(vector: Any, axis: int, rank: int) -> Any:
    """A vector, shaped to broadcast along one axis of an array."""
    return ops.expand_dims(vector, axes=tuple(at for at in range(rank) if at != axis % rank))


def positions(x: Any, axis: int) -> Any:
    """Each element's index along an axis, shaped to broadcast against `x`."""
    return along(ops.iota(x.shape[axis]), axis, x.ndim)


def filled(value: Any, dtype: DType, sizes: Sequence[Any]) -> Any:
    return ops.broadcast_to(astype(value, dtype), *sizes)


def part(x: Any, start: Any, stop: Any, axis: int = -1) -> Any:
    return ops.slice_axis(x, start, stop, axis=axis, step=1)


def moved(x: Any, source: int, destination: int) -> Any:
    """`np.moveaxis`, which adds no op when nothing moves."""
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return x if order == sorted(order) else ops.transpose(x, axes=tuple(order))
