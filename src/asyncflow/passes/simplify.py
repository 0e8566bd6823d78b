"""Dead code, and when folding pays."""

import math
from collections.abc import Sequence

from asyncflow.ir import Array, Graph, Op, TensorType, Value
from asyncflow.ops.registry import NO_EFFECTS, definition_of, effects_of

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
    return Graph(graph.name, graph.parameters, tuple(reversed(kept)), graph.results, graph.attributes)
