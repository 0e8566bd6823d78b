"""What converters ask of their inputs, which are tracers, plain arrays or `Items`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import UnsupportedError
from asyncflow.frontend import control
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.folding import stored, untraced
from asyncflow.importers.common.limits import MAX_ELEMENTS, bounded, spend_steps
from asyncflow.importers.common.operands import astype, integer, is_unranked, same
from asyncflow.ir import STRING, Array, DType, Resource, TensorType, Type
from asyncflow.ir.dtypes import INT64, is_float
from asyncflow.ir.types import join, loosened
from asyncflow.ops.flow import sequences
from asyncflow.ops.rules import require

_LARGE_BYTES = 2**23


@dataclass(frozen=True)
class Items:
    """A sequence whose length is static. Its items keep their exact types, and cost nothing to pick."""

    items: tuple[Any, ...]
    dtype: DType


@dataclass(frozen=True)
class Entries:
    """A map, as a vector of keys and a vector of values."""

    keys: Any
    values: Any


def runnable(value: Any) -> Any:
    """`value` in a form that ops take."""
    if not isinstance(value, Items):
        return value
    types: list[Type] = [type_of(item) for item in value.items] or [TensorType(None, value.dtype)]
    return sequences.sequence(*value.items, item=loosened(reduce(join, types)), optional=False)


def static(value: Any, what: str) -> Any:
    """A value that has to be known when the model is loaded."""
    if isinstance(value, Tracer):
        raise UnsupportedError(f"{what} must be a constant; export the model with it fixed")
    return value


def is_empty(vector: Any) -> bool:
    """Exporters often give an empty vector for an input that they leave out."""
    return not is_unranked(vector) and any(same(size, 0) for size in np.shape(vector))


def integers(vector: Any, what: str) -> list[Any]:
    """The elements of a short vector or an attribute, each an int or a traced int64 scalar."""
    if not isinstance(vector, Tracer):
        spend_steps(0, bounded(np.size(vector), f"the length of {what}"))
        return [int(item) for item in np.ravel(vector).tolist()]
    return [integer(item) for item in elements(astype(vector, np.int64), what)]


def elements(vector: Any, what: str) -> list[Any]:
    vector = vector if vector.ndim == 1 else ops.reshape(vector, -1)
    length = static(vector.shape[0], f"the length of {what}")
    if length > MAX_ELEMENTS:
        raise UnsupportedError(f"{what} has {length} elements; the limit is {MAX_ELEMENTS}")
    return [ops.take(vector, index, axis=0) for index in range(length)]


def indices_along(x: Any, axis: int) -> Any:
    """Each element's index along an axis, shaped to broadcast against `x`."""
    return positions(x.shape[axis], axis, x.ndim)


def filled(value: Any, dtype: DType, sizes: Sequence[Any]) -> Any:
    return ops.broadcast_to(astype(value, dtype), *sizes)


def part(x: Any, start: Any, stop: Any, axis: int = -1) -> Any:
    return ops.slice_axis(x, start, stop, axis=axis, step=1)


def transposed(x: Any, axes: tuple[int, ...]) -> Any:
    """A large matrix isn't copied: loading packs it from either order, and it may be a table too."""
    is_large = isinstance(x, np.ndarray) and x.dtype == np.float32 and x.ndim == 2 and x.nbytes > _LARGE_BYTES
    return ops.transpose(control.constant(stored(x)) if is_large else x, axes=axes)


def moved(x: Any, source: int, destination: int) -> Any:
    """`np.moveaxis`, which adds no op when nothing moves."""
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return x if order == sorted(order) else transposed(x, tuple(order))


def looked_up(x: Any, keys: Array, values: Array, default: Any) -> Any:
    """The value for each element of `x`. Of keys that repeat, the last counts; and NaN finds NaN."""
    require(len(keys) == len(values), f"it has {len(keys)} keys but {len(values)} values")
    require(
        (x.dtype == STRING) == (keys.dtype == STRING),
        "its keys and its input must both be strings or numbers",
    )
    if is_float(keys.dtype) or is_float(x.dtype):
        with untraced():
            keys = _float_key(keys)
        x = _float_key(x)
    rows = list({key: row for row, key in enumerate(keys.tolist())}.values())
    state = stored(keys[rows]), stored(values[rows])
    table = Resource("table", tuple(TensorType(array.shape, array.dtype) for array in state), state)
    return ops.table_lookup(x, astype(default, values.dtype), resource=table)


def _float_key(x: Any) -> Any:
    """The same integer for equal floats, and for every NaN."""
    wide = astype(x, np.float64)
    return np.where(np.isnan(wide), -1, np.where(wide == 0, 0, ops.bitcast(wide, dtype=INT64)))
