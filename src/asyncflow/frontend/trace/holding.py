"""Makes each effect wait for the checks before it, as a statement after a failed `assert` never runs.

In the format a check holds nothing back, and stored files rely on that. So a trace spells the order out with
`after`: the *gate* is a chain that has passed every check so far. An op that writes waits for it through its
first operand, and a call, branch or loop that has checks gives its own gate back as one more result.
"""

from dataclasses import replace

import numpy as np

from asyncflow import ops
from asyncflow.ir import CHAIN, INT64, Graph, Op, TensorType, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.registry import CHECKS, Form, definition_of, effects_of, graph_effects


def with_effects_held(graph: Graph) -> Graph:
    reads, writes = graph_effects(graph)
    if CHECKS not in reads or not writes:
        return graph
    gated = _Gated(graph, None, is_outermost=True)
    return Graph(graph.name, graph.parameters, tuple(gated.ops), graph.results, graph.attributes)


class _Gated:
    def __init__(self, graph: Graph, gate: Value | None, is_outermost: bool = False) -> None:
        self.ops: list[Op] = []
        self.gate = gate
        # Later checks hold nothing back, unless the caller goes on.
        writers = [at for at, op in enumerate(graph.ops) if effects_of(op).writes]
        end = writers[-1] + 1 if is_outermost else len(graph.ops)
        for op in graph.ops[:end]:
            self._add(op)
        self.ops += graph.ops[end:]

    def _emit(
        self, definition: ops.OpDef, operands: tuple[Value, ...], result: Value, near: Op | None
    ) -> Value:
        attributes = {"value": result.constant} if definition is ops.constant else {}
        self.ops.append(Op(definition.name, operands, attributes, (result,), near.location if near else None))
        return result

    def chain(self) -> Value:
        return self.gate or self._emit(ops.join, (), Value(CHAIN), None)

    def _add(self, op: Op) -> None:
        effects, form = effects_of(op), definition_of(op).form
        passed = None
        if CHECKS in effects.reads:
            op = op if form is Form.KERNEL else self._returning_gate(op, form)
            passed = op.results[0]
        if effects.writes and self.gate is not None:
            if form is Form.CALL or not op.operands:
                op = self._as_branch(op)
            first = op.operands[0]
            held = self._emit(ops.after, (first, self.gate), Value(first.type), op)
            op = replace(op, operands=(held, *op.operands[1:]))
        self.ops.append(op)
        if passed is not None:
            self.gate = (
                passed if self.gate is None else self._emit(ops.join, (self.gate, passed), Value(CHAIN), op)
            )

    def _returning_gate(self, op: Op, form: Form) -> Op:
        """The op with a chain as its first result. A loop carries it, to hold later iterations back."""
        results = (Value(CHAIN), *op.results)
        if form is Form.LOOP:
            body, carried = _with_gate(op.attributes["body"], Value(CHAIN)), op.attributes["carried"] + 1
            start = self._emit(ops.join, (), Value(CHAIN), op)
            attributes = {**op.attributes, "body": body, "carried": carried}
            return replace(
                op, operands=(op.operands[0], start, *op.operands[1:]), attributes=attributes, results=results
            )
        if form is Form.CALL:
            return replace(
                op, attributes={"function": _with_gate(op.attributes["function"])}, results=results
            )
        return replace(
            op, attributes={"branches": tuple(map(_with_gate, op.attributes["branches"]))}, results=results
        )

    def _as_branch(self, op: Op) -> Op:
        """A branch starts only once its selector is ready, whatever its ops need."""
        results = tuple(Value(result.type) for result in op.results)
        branch = op.attributes.get("function") or Graph(op.name, (), (replace(op, results=results),), results)
        zero = Value(TensorType((), INT64), frozen(np.zeros((), INT64)))
        operands = (self._emit(ops.constant, (), zero, op), *op.operands)
        return replace(op, name=ops.switch.name, operands=operands, attributes={"branches": (branch,)})


def _with_gate(graph: Graph, carried: Value | None = None) -> Graph:
    """It loses its attributes, as with one more result it is no longer the composite that they name."""
    gated = _Gated(graph, carried)
    at, gate = int(carried is not None), gated.chain()
    parameters = graph.parameters if carried is None else (carried, *graph.parameters)
    return Graph(graph.name, parameters, tuple(gated.ops), (*graph.results[:at], gate, *graph.results[at:]))
