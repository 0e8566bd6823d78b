"""Dead code, and when folding pays."""

import math
from collections.abc import Sequence

from asyncflow.ir import Graph, Op, TensorType, Value
from asyncflow.ops.registry import NO_EFFECTS, effects_of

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


def without_dead_code(graph: Graph, keep_effects: bool = True) -> Graph:
    """Drops ops that no result needs. Once chains carry the effects to the results, that is all it takes."""
    needed = set(graph.results)
    kept: list[Op] = []
    for op in reversed(graph.ops):
        if not needed.isdisjoint(op.results) or (keep_effects and effects_of(op) != NO_EFFECTS):
            needed.update(op.inputs)
            kept.append(op)
    return Graph(graph.name, graph.parameters, tuple(reversed(kept)), graph.results, graph.attributes)
