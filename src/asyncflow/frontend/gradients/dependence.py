"""Which inputs each result has a derivative with respect to."""

from collections.abc import Iterable

from asyncflow.ir import Graph, Op, SequenceType, TensorType, Type
from asyncflow.ir.dtypes import is_float
from asyncflow.ir.graph import once_per_graph
from asyncflow.ops.registry import Form, definition_of

# A marker is a call of a function that returns its first arguments, so it costs nothing once inlined.
# This attribute of the function holds a graph from the results' cotangents and the marker's last
# arguments to the cotangents of those in between.
GRADIENT = "gradient"
# This one says why there is no derivative with respect to the arguments after the first.
NO_GRADIENT = "no_gradient"

Positions = frozenset[int]


def is_differentiable(type: Type) -> bool:
    if isinstance(type, SequenceType):
        return is_differentiable(type.item)
    return isinstance(type, TensorType) and (is_float(type.dtype) or type.dtype.kind == "c")


def is_marker(op: Op) -> bool:
    if definition_of(op).form is not Form.CALL:
        return False
    return not {GRADIENT, NO_GRADIENT}.isdisjoint(op.attributes["function"].attributes)


def union(sets: Iterable[Iterable[int]]) -> Positions:
    return frozenset[int]().union(*sets)


def op_sources(op: Op) -> list[Positions]:
    """For each result, the operands that it has a derivative with respect to."""
    differentiable = {at for at, operand in enumerate(op.operands) if is_differentiable(operand.type)}
    return [
        sources & differentiable if is_differentiable(result.type) else frozenset()
        for result, sources in zip(op.results, _sources(op))
    ]


def _sources(op: Op) -> list[Positions]:
    form, count = definition_of(op).form, len(op.results)
    if form is Form.CALL and GRADIENT in op.attributes["function"].attributes:
        rule = op.attributes["function"].attributes[GRADIENT]
        return [frozenset(range(count, count + len(rule.results)))] * count
    if form is Form.CALL and not is_marker(op):
        return _graph_sources(op.attributes["function"])
    if form is Form.SWITCH:
        inner = [union(column) for column in zip(*map(_graph_sources, op.attributes["branches"]))]
    elif form is Form.LOOP:
        inner = _loop_sources(op.attributes["body"], op.attributes["carried"])
    else:
        return [frozenset(range(len(op.operands)))] * count
    return [frozenset(at + 1 for at in sources) for sources in inner]


def _loop_sources(body: Graph, carried: int) -> list[Positions]:
    once = _graph_sources(body)[1:]
    closed = [frozenset([at]) for at in range(carried)] + once[carried:]
    while True:
        wider = [sources | union(once[at] for at in sources if at < carried) for sources in closed]
        if wider == closed:
            return closed
        closed = wider


@once_per_graph
def _graph_sources(graph: Graph) -> list[Positions]:
    known = {parameter: frozenset([at]) for at, parameter in enumerate(graph.parameters)}
    for op in graph.ops:
        for result, sources in zip(op.results, op_sources(op)):
            known[result] = union(known[op.operands[at]] for at in sources)
    return [known[result] for result in graph.results]
