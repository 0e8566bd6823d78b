"""A function without its recoveries. A call of it that succeeds gives just what the function would."""

from dataclasses import replace
from typing import Any

from asyncflow.ir import Graph, Value
from asyncflow.ir.graph import reachable
from asyncflow.ops.registry import Form, definition_of


def without_recoveries(root: Graph) -> Graph:
    """`root`, in which each `recover` gives its value, even an error; or `root` itself, if it has none."""
    changed: dict[Graph, Graph] = {}

    def renewed(attribute: Any) -> Any:
        if isinstance(attribute, tuple):
            return tuple(map(renewed, attribute))
        return changed.get(attribute, attribute) if isinstance(attribute, Graph) else attribute

    for graph in reachable([root]):
        values: dict[Value, Value] = {}
        ops, calls_changed = [], False
        for op in graph.ops:
            op = replace(op, operands=tuple(values.get(operand, operand) for operand in op.operands))
            if definition_of(op).form is Form.RECOVER:
                values[op.result] = op.operands[0]
                continue
            if not changed.keys().isdisjoint(op.graphs):
                op.attributes = {name: renewed(attribute) for name, attribute in op.attributes.items()}
                calls_changed = True
            ops.append(op)
        if values or calls_changed:
            results = tuple(values.get(result, result) for result in graph.results)
            changed[graph] = Graph(graph.name, graph.parameters, tuple(ops), results, graph.attributes)
    return changed.get(root, root)
