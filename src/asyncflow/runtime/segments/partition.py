"""Cuts a function into segments, so that no op waits for anything that it doesn't need.

Two synchronous ops share a segment when they wait for the same things and the same things wait for
them. Along every edge the first set can only grow and the second only shrink, so segments form no cycle.
"""

from collections.abc import Iterable, Mapping, Set

from asyncflow.ir import Graph, Op, Value
from asyncflow.ir.graph import op_names
from asyncflow.ops.flow.control import python
from asyncflow.ops.flow.emission import EMITTED, emits
from asyncflow.ops.registry import CHECKS, NO_EFFECTS, Form, definition_of, effects_of
from asyncflow.runtime.segments.merging import merged
from asyncflow.runtime.segments.segment import is_constant

# A larger set is replaced by the op that has it, which keeps planning linear.
MAX_SET_SIZE = 32

Marks = frozenset[object]
_NOTHING: Marks = frozenset()
_ONLY_ARITHMETIC = (NO_EFFECTS, ((), (EMITTED,)), ((CHECKS,), (EMITTED,)))


def partition(
    graph: Graph, pending: Set[int], separate_results: bool, kin: Mapping[Value, int] = {}
) -> list[Op | list[Op]]:
    """The ops that are scheduled alone, and the segments.

    `pending` are the parameters that may arrive late. With `separate_results`, no result waits for another.
    Parameters or results that have the same `kin` count as one.
    """
    ops = [op for op in graph.ops if not is_constant(op)]
    sources: dict[Value, Marks] = {
        x: frozenset([kin.get(x, x)]) for x in map(graph.parameters.__getitem__, pending)
    }
    upstream: dict[Op, Marks] = {}
    for op in ops:
        marks = _union(op, (sources.get(value, _NOTHING) for value in op.inputs))
        if not _is_scheduled_alone(op, sources):
            upstream[op] = marks
        sources.update(dict.fromkeys(op.results, marks if op in upstream else frozenset([op])))

    sinks: dict[Value, Marks] = {
        x: frozenset([kin.get(x, x) if separate_results else None]) for x in graph.results
    }
    keys: dict[Op, object] = {}
    for op in reversed(ops):
        marks = _union(op, (sinks.get(value, _NOTHING) for value in op.results))
        keys[op] = (upstream[op], marks) if op in upstream else op
        passed = marks if op in upstream else frozenset([op])
        for value in op.inputs:
            if value.constant is None:
                sinks[value] = _union(value, (sinks.get(value, _NOTHING), passed))

    groups: dict[object, list[Op]] = {}
    emitted = 0
    for op in ops:
        # What is emitted mustn't wait for the work that follows it in the program.
        groups.setdefault((keys[op], emitted) if op in upstream else op, []).append(op)
        emitted += emits(op)
    return merged([key if isinstance(key, Op) else group for key, group in groups.items()], graph, pending)


def _is_scheduled_alone(op: Op, sources: dict[Value, Marks]) -> bool:
    form = definition_of(op).form
    if form is Form.KERNEL:
        return False
    if form is Form.PYTHON or any(python.name in op_names(graph) for graph in op.graphs):
        return True
    if form is Form.LOOP and effects_of(op) in _ONLY_ARITHMETIC:
        return False  # Pure arithmetic is far faster in one piece than scheduled iteration by iteration.
    # These need only their first operand to begin, and inside a segment would wait for them all.
    first = sources.get(op.operands[0], _NOTHING)
    return not all(sources.get(value, _NOTHING) <= first for value in op.operands[1:])


def _union(owner: object, parts: Iterable[Marks]) -> Marks:
    marks = _NOTHING
    for part in parts:
        if not part <= marks:
            marks = marks | part if marks else part
            if len(marks) > MAX_SET_SIZE:
                return frozenset([(owner,)])
    return marks
