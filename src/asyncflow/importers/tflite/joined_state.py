"""Keeps the small variables of a streaming model in one, which a call reads once and sets once.

Such a model has a variable for each layer, and each costs a call more than its layer's arithmetic does.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from asyncflow import ops
from asyncflow.ir import DType, Graph, Op, Resource, TensorType, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.builder import Builder
from asyncflow.ops.registry import effects_of

# Each variable is then copied at every call, whether or not it changes.
MAX_VARIABLE_BYTES = 16384
MIN_VARIABLES = 3


def _is_plain(op: Op, variable: Resource) -> bool:
    """Whether the op reads or sets the whole of a small array that keeps its shape."""
    if op.name == ops.variable_assign.name:
        return op.attributes["combine"] == "set" and op.operands[0].type == op.result.type
    if op.name != ops.variable_read.name:
        return False
    (first,), (type,) = variable.state, variable.types
    return type.shape == first.shape and first.dtype.kind in "iuf" and 0 < first.nbytes <= MAX_VARIABLE_BYTES


def with_joined_state(graph: Graph) -> Graph:
    """For a graph whose variables nothing else uses."""
    users: dict[Resource, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for resource in (
            each for touched in effects_of(op) for each in touched if isinstance(each, Resource)
        ):
            users[resource].append(op)
    kinds: dict[DType, list[Resource]] = defaultdict(list)
    for variable, own in users.items():
        if all(_is_plain(op, variable) for op in own) and len({op.name for op in own}) == 2:
            kinds[variable.types[0].dtype].append(variable)
    for variables in kinds.values():
        graph = _joined(graph, variables) if len(variables) >= MIN_VARIABLES else graph
    return graph


def _joined(graph: Graph, variables: list[Resource]) -> Graph:
    first = frozen(np.concatenate([variable.state[0].ravel() for variable in variables]))
    whole, builder = (
        Resource("variable", (TensorType(first.shape, first.dtype),), (first,), "state"),
        Builder(graph.name),
    )

    def add(definition: ops.OpDef, x: Value, *sizes: int, **attributes: object) -> Value:
        return builder.add(
            definition, [x, *(builder.constant(np.array(size)) for size in sizes)], attributes
        ).result

    before, start, current = builder.add(ops.variable_read, (), {"resource": whole}).result, 0, {}
    for variable in variables:
        shape = variable.state[0].shape
        part = add(ops.slice_axis, before, start, start := start + math.prod(shape), axis=0, step=1)
        current[variable] = add(ops.reshape, part, *shape)
    replaced: dict[Value, Value] = {}
    for op in graph.ops:
        operands, own = tuple(replaced.get(x, x) for x in op.operands), op.attributes.get("resource")
        if own in current:
            replaced[op.result] = current[own] = operands[0] if operands else current[own]
        else:
            builder.ops.append(replace(op, operands=operands))
    after = builder.add(
        ops.concatenate, [add(ops.reshape, x, -1) for x in current.values()], {"axis": 0}
    ).result
    add(ops.variable_assign, after, resource=whole, combine="set")
    results = tuple(replaced.get(x, x) for x in graph.results)
    return Graph(graph.name, graph.parameters, tuple(builder.ops), results, graph.attributes)
