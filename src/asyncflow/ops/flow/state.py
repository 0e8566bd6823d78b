"""Variables and lookup tables. Each op is atomic."""

from typing import Any, Literal

import numpy as np

from asyncflow.ir import CHAIN, STRING, Array, ChainType, Op, Resource, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import dtype_name, frozen
from asyncflow.ir.types import conflicts, loosened
from asyncflow.ops.arrays.indexing import scatter
from asyncflow.ops.flow.in_place import PathOp, write_variable
from asyncflow.ops.registry import Effects, define
from asyncflow.ops.rules import broadcast_rows, broadcast_shapes, require

ScatterUpdate = Literal["set", "add", "subtract", "multiply", "divide", "minimum", "maximum"]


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
    if array.shape != resource.types[0].shape:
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


table_lookup = define("table_lookup", _lookup_type, _lookup, effects=reads, rows=_lookup_rows)


def _scatter_type(updates: Value, *indices: Value, resource: Resource, combine: ScatterUpdate) -> TensorType:
    variable = Value(variable_read.infer(resource=resource))
    require(combine != "divide" or updates.dtype.kind not in "iu", "integers can't be divided in place")
    type: TensorType = scatter.infer(variable, updates, *indices, combine="set")
    return type


def _scatter(updates: Array, *indices: Array, resource: Resource, combine: ScatterUpdate) -> Array:
    path = (PathOp(scatter, {"combine": combine}, 1 + len(indices)),)
    return write_variable(updates, *indices, resource=resource, path=path)


# `scatter` into a variable. Returns the new value.
variable_scatter = define("variable_scatter", _scatter_type, _scatter, effects=writes)


def _require_keys(keys: Value, resource: Resource) -> None:
    require_table(resource)
    require(
        keys.dtype == resource.types[0].dtype, f"the table's keys are {resource.types[0]}, not {keys.type}"
    )


def _insert_type(keys: Value, values: Value, *, resource: Resource, clear: bool) -> ChainType:
    _require_keys(keys, resource)
    wanted = resource.types[1]
    require(values.dtype == wanted.dtype, f"the table's values are {wanted}, not {values.type}")
    return CHAIN


def _insert(keys: Array, values: Array, *, resource: Resource, clear: bool) -> None:
    with resource.lock:
        known, held = (array[:0] for array in resource.state) if clear else resource.state
        require(
            values.shape == keys.shape + held.shape[1:], f"values {values.shape} don't fit keys {keys.shape}"
        )
        rows = {} if clear else dict(table_index(resource, known))
        # The values of the old rows and then of the new keys, and which of them each row ends up with.
        pool = np.concatenate([held, np.reshape(values, (keys.size, *held.shape[1:]))])
        rows.update(zip(np.ravel(keys).tolist(), range(len(held), len(pool))))
        chosen = np.fromiter(rows.values(), np.int64, len(rows))
        resource.state = frozen(np.concatenate([known, np.ravel(keys)])[chosen]), frozen(pool[chosen])


# Adds or replaces entries, after emptying the table if `clear`. Of equal keys, the last wins.
table_insert = define("table_insert", _insert_type, _insert, effects=writes)


def _remove_type(keys: Value, *, resource: Resource) -> ChainType:
    _require_keys(keys, resource)
    return CHAIN


def _remove(keys: Array, *, resource: Resource) -> None:
    with resource.lock:
        known, held = resource.state
        rows, kept = table_index(resource, known), np.ones(len(known), bool)
        kept[[rows[key] for key in np.ravel(keys).tolist() if key in rows]] = False
        resource.state = frozen(known[kept]), frozen(held[kept])


# Keys that the table lacks are ignored.
table_remove = define("table_remove", _remove_type, _remove, effects=writes)


def _entries_types(*, resource: Resource) -> list[TensorType]:
    require_table(resource)
    count = dims.symbol()
    return [tensor([count, *array.shape[1:]], array.dtype) for array in resource.state]


# The keys and their values, in order of insertion.
table_entries = define(
    "table_entries", _entries_types, lambda *, resource: resource.state, multiple=True, effects=reads
)
