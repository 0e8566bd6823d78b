"""Changes to part of a variable or a table. Each op is atomic."""

from typing import Literal

import numpy as np

from asyncflow.ir import CHAIN, Array, ChainType, Resource, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.arrays.indexing import scatter
from asyncflow.ops.flow.state import reads, require_table, store, table_index, variable_read, writes
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require

ScatterUpdate = Literal["set", "add", "subtract", "multiply", "divide", "minimum", "maximum"]


def _scatter_type(updates: Value, *indices: Value, resource: Resource, combine: ScatterUpdate) -> TensorType:
    variable = Value(variable_read.infer(resource=resource))
    require(combine != "divide" or updates.dtype.kind not in "iu", "integers can't be divided in place")
    type: TensorType = scatter.infer(variable, updates, *indices, combine="set")
    return type


def _scatter(updates: Array, *indices: Array, resource: Resource, combine: ScatterUpdate) -> Array:
    with resource.lock:
        return store(resource, scatter.kernel(resource.state[0], updates, *indices, combine=combine))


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
