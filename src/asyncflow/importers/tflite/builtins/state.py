"""Variables and hash tables. Their handles are resolved at import."""

from functools import reduce
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.folding import stored
from asyncflow.importers.common.operands import blank
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.operands import constant
from asyncflow.importers.tflite import schema
from asyncflow.importers.tflite.registry import Invocation, builtin
from asyncflow.importers.tflite.tensors import Tensor
from asyncflow.ir import Resource, TensorType, Value, tensor
from asyncflow.ir.dtypes import DTYPES, frozen
from asyncflow.ir.types import join


@builtin("VAR_HANDLE", stored=True)
def variable_handle(node: Invocation) -> Resource:
    key, resources = ("variable", node.options.container, node.options.name), node.conversion.resources
    if key not in resources:
        type = _variable_type(node)
        resources[key] = Resource("variable", (type,), (blank(type),), node.options.name)
    return resources[key]


def _variable_type(node: Invocation) -> TensorType:
    """A handle has no type of its own: this one covers all that is assigned to it, and read from it."""
    assigned: list[Tensor] = []
    read: list[Tensor] = []
    for subgraph in node.conversion.model.subgraphs:
        makers = (op for op in subgraph.operators if op.name == "VAR_HANDLE" and op.options == node.options)
        handles = {handle for op in makers for handle in op.outputs}
        for op in subgraph.operators:
            if op.name == "ASSIGN_VARIABLE" and op.inputs[0] in handles and op.inputs[1]:
                assigned.append(op.inputs[1])
            elif op.name == "READ_VARIABLE" and op.inputs[0] in handles:
                read += op.outputs
    if not assigned:
        raise Unsupported(f"the variable '{node.options.name}' is never given a value")
    ranked = [each for each in assigned + read if each.shape is not None] or assigned
    return Value(reduce(join, (each.type for each in ranked))).tensor  # type: ignore[arg-type]


@builtin("READ_VARIABLE", stored=True)
def read_variable(node: Invocation, variable: Resource) -> Any:
    return ops.variable_read(resource=variable)


@builtin("ASSIGN_VARIABLE", stored=True)
def assign_variable(node: Invocation, variable: Resource, value: Any) -> list[Any]:
    ops.variable_assign(value, resource=variable, combine="set")
    return []


@builtin("HASHTABLE", stored=True)
def table_handle(node: Invocation) -> Resource:
    options = node.options
    dtypes = [DTYPES[schema.TENSOR_TYPES[code]] for code in (options.key_type, options.value_type)]
    types = tuple(tensor([None], dtype) for dtype in dtypes)
    empty = Resource("table", types, tuple(frozen(np.empty(0, dtype)) for dtype in dtypes))
    return node.conversion.resources.setdefault(("table", options.table_id), empty)


@builtin("HASHTABLE_IMPORT", stored=True)
def fill_table(node: Invocation, table: Resource, keys: Any, values: Any) -> list[Any]:
    """A table is filled once, and the first of equal keys counts."""
    keys, values = constant(keys, "a table's keys").ravel(), constant(values, "a table's values").ravel()
    if keys.shape != values.shape or [keys.dtype, values.dtype] != [type.dtype for type in table.types]:
        raise ValueError("the keys and the values don't fit the table")
    if not table.state[0].size:
        first = np.sort(np.unique(keys, return_index=True)[1])
        table.state = stored(keys[first]), stored(values[first])
    return []


@builtin("HASHTABLE_FIND", stored=True)
def look_up(node: Invocation, table: Resource, keys: Any, default: Any) -> Any:
    return ops.table_lookup(keys, ops.take(ops.reshape(default, -1), 0, axis=0), resource=table)


@builtin("HASHTABLE_SIZE", stored=True)
def table_size(node: Invocation, table: Resource) -> Any:
    return np.array([table.state[0].size], np.int64)
