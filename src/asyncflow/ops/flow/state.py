"""Variables and lookup tables. Each op is atomic."""

from typing import Any, Literal

import numpy as np

from asyncflow.ir import STRING, Array, Op, Resource, TensorType, Value
from asyncflow.ir.dtypes import dtype_name, frozen
from asyncflow.ir.types import conflicts, loosened
from asyncflow.ops.registry import Effects, define
from asyncflow.ops.rules import broadcast_rows, broadcast_shapes, require


def reads(*, resource: Resource, **others: Any) -> Effects:
    return Effects(reads=(resource,))


def writes(*, resource: Resource, **others: Any) -> Effects:
    return Effects(writes=(resource,))


def _variable_type(*, resource: Resource) -> TensorType:
    require(resource.kind == "variable", f"expected a variable, got a {resource.kind}")
    return Value(loosened(resource.types[0])).tensor


variable_read = define("variable_read", _variable_type, lambda *, resource: resource.state[0], effects=reads)

Update = Literal["set", "add", "subtract"]


def _assign_type(value: Value, *, resource: Resource, combine: Update) -> TensorType:
    type = _variable_type(resource=resource)
    shape = value.tensor.shape if combine == "set" else broadcast_shapes(type.shape, value.tensor.shape)
    require(not conflicts(type, TensorType(shape, value.dtype)), f"the variable is {type}, not {value.type}")
    return type


def store(resource: Resource, value: Any) -> Array:
    """Replaces a variable's array. The caller holds its lock."""
    array = frozen(np.asarray(value, resource.types[0].dtype))
    given = TensorType(array.shape, array.dtype)
    require(not conflicts(resource.types[0], given), f"the variable is {resource.types[0]}, not {given}")
    resource.state = (array,)
    return array


def _assign(value: Array, *, resource: Resource, combine: Update) -> Array:
    with resource.lock:
        return store(resource, value if combine == "set" else getattr(np, combine)(resource.state[0], value))


# Returns the new value.
variable_assign = define(
    "variable_assign",
    _assign_type,
    _assign,
    effects=writes,
    gradient=lambda g, result, value, *, resource, combine: -g if combine == "subtract" else g,
)


def require_table(resource: Resource) -> None:
    require(resource.kind == "table", f"expected a table, got a {resource.kind}")


def _lookup_type(keys: Value, default: Value, *, resource: Resource) -> TensorType:
    require_table(resource)
    key_type, value_type = resource.types
    matching = keys.dtype == STRING if key_type.dtype == STRING else keys.dtype.kind in "iu"
    require(matching, f"the table's keys are {dtype_name(key_type.dtype)}, not {dtype_name(keys.dtype)}")
    require(default.dtype == value_type.dtype, f"the table's values are {value_type}, not {default.type}")
    row = Value(loosened(value_type)).shape[1:]
    return TensorType(keys.shape + row if keys.ranked else None, value_type.dtype)


def table_index(resource: Resource, keys: Array) -> dict[Any, int]:
    """The row of each of `keys`, which are the table's. Built once for each state of the table."""
    index = resource.index
    if index is None or index[0] is not keys:
        index = resource.index = keys, {key: row for row, key in enumerate(keys.tolist())}
    return index[1]


def _lookup(keys: Array, default: Array, *, resource: Resource) -> Array:
    known, values = resource.state
    find = table_index(resource, known).get
    listed = [find(key, -1) for key in keys.ravel().tolist()]
    rows = np.array(listed, np.int64)
    if -1 not in listed and not getattr(default, "ndim", 0):
        return values.take(rows, 0).reshape(keys.shape + values.shape[1:])
    result = np.empty(keys.shape + values.shape[1:], values.dtype)
    result[...] = default
    found = rows >= 0
    result.reshape(rows.shape + values.shape[1:])[found] = values[rows[found]]
    return result


def _lookup_rows(op: Op, index: int, axis: int) -> int:
    return axis if index == 0 else broadcast_rows(op, index, axis)


table_lookup = define(
    "table_lookup",
    _lookup_type,
    _lookup,
    effects=reads,
    rows=_lookup_rows,
)
