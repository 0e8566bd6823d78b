"""Makes each effect wait for the checks before it, as a statement after a failed `assert` never runs.

In the format a check holds nothing back, and stored files rely on that. So a trace spells the order out with
`after`: the *gate* is a chain that has passed every check so far. An op that writes waits for it through its
first operand, and a call, branch or loop that has checks gives its own gate back as one more result.

In converted code a loop waits for the gate too, before each iteration, as it might never end on the values
that a `raise` was there to keep out. Only a counted loop of Python kernels runs ahead, so that its lookups
overlap.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from asyncflow import ops
from asyncflow.ir import BOOL, CHAIN, INT64, Graph, Op, TensorType, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.graph import once_per_graph, reachable
from asyncflow.ops.registry import CHECKS, Form, definition_of, effects_of, graph_effects


def with_effects_held(graph: Graph, holds_loops: bool = False) -> Graph:
    reads, writes = graph_effects(graph)
    if CHECKS not in reads or not (writes or (holds_loops and _has_loop_to_hold(graph))):
        return graph
    gated = _Gated(graph, None, holds_loops, is_outermost=True)
    return Graph(graph.name, graph.parameters, tuple(gated.ops), graph.results, graph.attributes)


@once_per_graph
def _has_loop_to_hold(graph: Graph) -> bool:
    return any(_is_loop_to_hold(op) or any(map(_has_loop_to_hold, op.graphs)) for op in graph.ops)


def _is_loop_to_hold(op: Op) -> bool:
    if definition_of(op).form is not Form.LOOP:
        return False
    body, carried = op.attributes["body"], op.attributes["carried"]
    made = {result: each for each in body.ops for result in each.results}
    test = made.get(body.results[0])
    step = made.get(test.operands[0]) if test is not None and test.name == "less" else None
    counts = step is not None and step.name == "add" and step.operands[0] in body.parameters[:carried]
    return not (counts and any(each.name == ops.python.name for x in reachable([body]) for each in x.ops))


class _Gated:
    def __init__(
        self, graph: Graph, gate: Value | None, holds_loops: bool, is_outermost: bool = False
    ) -> None:
        self.holds_loops = holds_loops
        self.ops: list[Op] = []
        self.gate = gate
        # Later checks hold nothing back, unless the caller goes on.
        writers = [at for at, op in enumerate(graph.ops) if self._waits(op)]
        end = writers[-1] + 1 if is_outermost else len(graph.ops)
        for op in graph.ops[:end]:
            self._add(op)
        self.ops += graph.ops[end:]

    def _waits(self, op: Op) -> bool:
        is_held = self.holds_loops and (_is_loop_to_hold(op) or any(map(_has_loop_to_hold, op.graphs)))
        return is_held or bool(effects_of(op).writes)

    def after_gate(self, value: Value, near: Op | None = None) -> Value:
        if value.type != TensorType((), BOOL) or not self.holds_loops:
            return self._emit(ops.after, (value, self.chain()), Value(value.type), near)
        # An op has the failure of its first operand that has one, and a check's says more than what follows.
        true = self._emit(ops.constant, (), Value(value.type, frozen(np.ones((), BOOL))), near)
        passed = self._emit(ops.after, (true, self.chain()), Value(value.type), near)
        return self._emit(ops.UFUNCS[np.logical_and], (passed, value), Value(value.type), near)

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
        passed, waits = None, self._waits(op)
        if CHECKS in effects.reads:
            op = op if form is Form.KERNEL else self._returning_gate(op, form)
            passed = op.results[0]
        if waits and self.gate is not None:
            if form is Form.CALL or not op.operands:
                op = self._as_branch(op)
            op = replace(op, operands=(self.after_gate(op.operands[0], op), *op.operands[1:]))
        self.ops.append(op)
        if passed is not None:
            self.gate = (
                passed if self.gate is None else self._emit(ops.join, (self.gate, passed), Value(CHAIN), op)
            )

    def _returning_gate(self, op: Op, form: Form) -> Op:
        """The op with a chain as its first result. A loop carries it, to hold later iterations back."""
        results = (Value(CHAIN), *op.results)
        with_gate = partial(_with_gate, holds_loops=self.holds_loops)
        if form is Form.LOOP:
            stops = self.holds_loops and _is_loop_to_hold(op)
            body, carried = (
                with_gate(op.attributes["body"], Value(CHAIN), stops),
                op.attributes["carried"] + 1,
            )
            start = self._emit(ops.join, (), Value(CHAIN), op)
            attributes = {**op.attributes, "body": body, "carried": carried}
            return replace(
                op, operands=(op.operands[0], start, *op.operands[1:]), attributes=attributes, results=results
            )
        if form is Form.CALL:
            return replace(op, attributes={"function": with_gate(op.attributes["function"])}, results=results)
        return replace(
            op, attributes={"branches": tuple(map(with_gate, op.attributes["branches"]))}, results=results
        )

    def _as_branch(self, op: Op) -> Op:
        """A branch starts only once its selector is ready, whatever its ops need."""
        results = tuple(Value(result.type) for result in op.results)
        branch = op.attributes.get("function") or Graph(op.name, (), (replace(op, results=results),), results)
        zero = Value(TensorType((), INT64), frozen(np.zeros((), INT64)))
        operands = (self._emit(ops.constant, (), zero, op), *op.operands)
        return replace(op, name=ops.switch.name, operands=operands, attributes={"branches": (branch,)})


def _with_gate(
    graph: Graph, carried: Value | None = None, stops: bool = False, *, holds_loops: bool
) -> Graph:
    """It loses its attributes, as with one more result it is no longer the composite that they name."""
    gated = _Gated(graph, carried, holds_loops)
    at, gate = int(carried is not None), gated.chain()
    first = [gated.after_gate(graph.results[0])] if stops else graph.results[:at]
    parameters = graph.parameters if carried is None else (carried, *graph.parameters)
    return Graph(graph.name, parameters, tuple(gated.ops), (*first, gate, *graph.results[at:]))
