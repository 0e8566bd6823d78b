"""When folding pays; and copies of a graph without its dead code, its unused captures or its recoveries."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from asyncflow.ir import Array, Graph, Op, TensorType, Value
from asyncflow.ir.graph import inputs_of, once_per_graph, op_names
from asyncflow.ops.registry import NO_EFFECTS, Form, definition_of, effects_of

# A fold may grow its operands to this many elements. Beyond it, a broadcast is cheaper left as an op.
MAX_FOLDED_ELEMENTS = 1 << 16


def is_worth_folding(operands: Sequence[Value], results: Sequence[Value]) -> bool:
    if any(operand.constant is None for operand in operands):
        return False
    if not all(isinstance(result.type, TensorType) and result.ranked for result in results):
        return False
    read = sum(operand.constant.size for operand in operands if operand.constant is not None)
    written = sum(math.prod(size for size in result.shape if isinstance(size, int)) for result in results)
    return written <= max(read, MAX_FOLDED_ELEMENTS)


def folded(op: Op) -> Sequence[Array] | None:
    """A pure op's results, if its operands are constants, folding pays, and it doesn't fail."""
    if op.name == "constant" or not is_worth_folding(op.operands, op.results):
        return None
    definition = definition_of(op)
    try:
        arrays = definition.compute([operand.constant for operand in op.operands], op.attributes)
    except Exception:
        return None
    return tuple(arrays) if definition.multiple else (arrays,)


def without_dead_code(graph: Graph, keep_effects: bool = True) -> Graph:
    """Drops ops that no result needs. Once chains carry the effects to the results, that is all it takes."""
    needed = set(graph.results)
    kept: list[Op] = []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.results) or (keep_effects and effects_of(op) != NO_EFFECTS):
            needed.update(op.inputs)
            kept.append(op)
    return replace(graph, ops=tuple(reversed(kept)))


def without_unused_captures(graph: Graph) -> Graph:
    """Also drops the constants that a loop or a switch is given, and no longer reads."""
    return without_dead_code(replace(graph, ops=tuple(map(_with_fewer_captures, graph.ops))))


def _with_fewer_captures(op: Op) -> Op:
    if definition_of(op).form not in (Form.LOOP, Form.SWITCH):
        return op
    bodies = [without_unused_captures(body) for body in op.graphs]
    used = {x for body in bodies for x in (*body.results, *inputs_of(body.ops))}
    wanted = [
        at < op.attributes.get("carried", 0)
        or operand.constant is None
        or any(body.parameters[at] in used for body in bodies)
        for at, operand in enumerate(op.operands[1:])
    ]
    trimmed = (replace(body, parameters=tuple(compress(body.parameters, wanted))) for body in bodies)
    return op.with_graphs(trimmed, operands=tuple(compress(op.operands, [True, *wanted])))


def without_recoveries(graph: Graph) -> Graph:
    """Each `recover` gives its value, even an error; so a call that succeeds gives what it did before.

    A graph that has none is returned as it is.
    """
    return _unrecovered(graph) if "recover" in op_names(graph) else graph


@once_per_graph
def _unrecovered(graph: Graph) -> Graph:
    values: dict[Value, Value] = {}
    kept = []
    for op in graph.ops:
        operands = tuple(values.get(operand, operand) for operand in op.operands)
        if definition_of(op).form is Form.RECOVER:
            values[op.result] = operands[0]
        else:
            kept.append(op.with_graphs(map(without_recoveries, op.graphs), operands=operands))
    return replace(graph, ops=tuple(kept), results=tuple(values.get(x, x) for x in graph.results))
