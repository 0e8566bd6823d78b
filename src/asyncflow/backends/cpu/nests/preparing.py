"""A nest's graphs as they are compiled: with each indexed assignment as one op."""

from dataclasses import replace

from asyncflow.ir import Graph, Op
from asyncflow.ir.graph import once_per_graph
from asyncflow.ops.flow.in_place import write
from asyncflow.passes.in_place import as_write
from asyncflow.passes.simplify import without_dead_code


@once_per_graph
def prepared(graph: Graph) -> Graph:
    makers = {result: op for op in graph.ops for result in op.results}

    def fused(op: Op) -> Op:
        found = as_write(op.results[0], makers, through_rows=True) if len(op.results) == 1 else None
        return op if found is None else found.op(write, op.results)

    return without_dead_code(replace(graph, ops=tuple(map(fused, graph.ops)), derived={}))


@once_per_graph
def updates_arrays(graph: Graph) -> bool:
    updates = ("scatter", "update_slice", "concatenate")
    return any(op.name in updates or any(map(updates_arrays, op.graphs)) for op in graph.ops)


def is_doomed(graph: Graph) -> bool:
    """Whether it is sure to fail, as the branch of a `raise` is. Its message is then NumPy's to make."""
    checks = (op for op in graph.ops if op.name in ("check", "check_reporting"))
    return any((known := op.operands[0].constant) is not None and not known.all() for op in checks)
