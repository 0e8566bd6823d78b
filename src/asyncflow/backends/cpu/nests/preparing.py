"""A nest's graphs as they are compiled: with each indexed assignment as one op."""

from dataclasses import replace

from asyncflow.ir import Graph, Op
from asyncflow.ir.graph import makers_of, once_per_graph, op_names
from asyncflow.ops.flow.in_place import write
from asyncflow.ops.registry import Trait, has_trait
from asyncflow.passes.in_place import as_write
from asyncflow.passes.simplify import without_dead_code


@once_per_graph
def prepared(graph: Graph) -> Graph:
    def fused(op: Op) -> Op:
        found = as_write(op.results[0], makers_of(graph), through_rows=True) if len(op.results) == 1 else None
        return op if found is None else found.op(write, op.results)

    return without_dead_code(replace(graph, ops=tuple(map(fused, graph.ops))))


def updates_arrays(graph: Graph) -> bool:
    return not op_names(graph).isdisjoint(("scatter", "update_slice", "concatenate"))


def is_doomed(graph: Graph) -> bool:
    """Whether it is sure to fail, as the branch of a `raise` is. Its message is then NumPy's to make."""
    checks = (op for op in graph.ops if has_trait(op, Trait.CHECK))
    return any((known := op.operands[0].constant) is not None and not known.all() for op in checks)
