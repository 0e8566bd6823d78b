"""Dead code, and when folding pays."""

import math
from collections.abc import Sequence
from dataclasses import replace

from asyncflow.ir import Array, Graph, Op, TensorType, Value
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
    return Graph(graph.name, graph.parameters, tuple(reversed(kept)), graph.results, graph.attributes)


def without_unused_captures(graph: Graph) -> Graph:
    """Also drops the constants that a loop or a switch is given, and no longer reads."""
    kept = []
    for op in graph.ops:
        form = definition_of(op).form
        if form in (Form.LOOP, Form.SWITCH):
            bodies = [without_unused_captures(body) for body in op.graphs]
            used = {
                x for body in bodies for x in (*body.results, *(x for own in body.ops for x in own.operands))
            }
            wanted = [
                at < op.attributes.get("carried", 0)
                or operand.constant is None
                or any(body.parameters[at] in used for body in bodies)
                for at, operand in enumerate(op.operands[1:])
            ]
            bodies = [
                replace(body, parameters=_those(body.parameters, wanted), derived={}) for body in bodies
            ]
            changed = {"body": bodies[0]} if form is Form.LOOP else {"branches": tuple(bodies)}
            op = replace(
                op, operands=_those(op.operands, [True, *wanted]), attributes={**op.attributes, **changed}
            )
        kept.append(op)
    return without_dead_code(
        Graph(graph.name, graph.parameters, tuple(kept), graph.results, graph.attributes)
    )


def _those(values: tuple[Value, ...], wanted: list[bool]) -> tuple[Value, ...]:
    return tuple(value for value, is_wanted in zip(values, wanted, strict=True) if is_wanted)
