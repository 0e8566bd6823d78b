"""The sequential evaluator: what a program means, with no passes, no JIT and no scheduler."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncflow.errors import OpError
from asyncflow.ir import Graph, Op, Resource
from asyncflow.ops.registry import CHECKS, Form, definition_of, effects_of
from asyncflow.runtime.failures import first_failure, op_failure
from asyncflow.runtime.recoveries import is_mistake
from asyncflow.runtime.stacking import stacked


class Evaluator:
    """Runs one call. A failed value is the `OpError` itself.

    `call_kernel(op, operands)` runs a user's kernel to its end, and returns its results.
    """

    def __init__(self, call_kernel: Callable[[Op, Sequence[Any]], Sequence[Any]]) -> None:
        self.call_kernel = call_kernel
        # Per resource, the error on its last write; and that on the write or on a read since.
        self.written: dict[Resource | str, OpError | None] = {}
        self.accessed: dict[Resource | str, OpError | None] = {}

    def failed_effects(self) -> list[OpError]:
        return [error for error in (*self.written.values(), self.accessed.get(CHECKS)) if error]

    def run(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(graph.parameters, arguments))
        for op in graph.ops:
            values.update(zip(op.results, self._apply(op, [values[operand] for operand in op.operands])))
        return [values[result] for result in graph.results]

    def _apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        form = definition_of(op).form
        if form is Form.CALL:
            return self.run(op.attributes["function"], operands)
        if form is Form.RECOVER:
            return [operands[isinstance(operands[0], OpError) and not is_mistake(operands[0])]]
        if form is Form.LOOP:
            return self._loop(op, *operands)
        if form is not Form.SWITCH:
            return self._kernel(op, operands)
        index, branches = operands[0], op.attributes["branches"]
        if isinstance(index, OpError):
            return self._abandon(op, index)
        return self.run(branches[int(index) if 0 <= index < len(branches) else -1], operands[1:])

    def _loop(self, op: Op, go: Any, *arguments: Any) -> Sequence[Any]:
        body, carried = op.attributes["body"], op.attributes["carried"]
        state, rows = list(arguments[:carried]), []
        while not isinstance(go, OpError) and go:
            go, *results = self.run(body, [*state, *arguments[carried:]])
            state = results[:carried]
            rows.append(results[carried:])
        if isinstance(go, OpError):
            return self._abandon(op, go)
        outputs = range(len(op.results) - carried)
        return state + [stacked(op, at, [row[at] for row in rows]) for at in outputs]

    def _kernel(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        definition, (reads, writes) = definition_of(op), effects_of(op)
        chains = [*map(self.written.get, reads), *map(self.accessed.get, writes)]
        error = first_failure([*operands, *chains])
        try:
            if error is not None:
                results = [error] * len(op.results)
            elif definition.form is Form.PYTHON:
                results = list(self.call_kernel(op, operands))
            else:
                computed = definition.compute(operands, op.attributes)
                results = computed if definition.multiple else [computed]
        except Exception as cause:
            error = op_failure(op, cause)
            results = [error] * len(op.results)
        for resource in reads:
            self.accessed[resource] = self.accessed.get(resource) or error
        for resource in writes:
            self.written[resource] = self.accessed[resource] = error
        return results

    def _abandon(self, op: Op, error: OpError) -> Sequence[Any]:
        """A branch or loop that can't choose fails every result, and every chain that runs through it."""
        reads, writes = effects_of(op)
        self.accessed.update(dict.fromkeys(reads + writes, error))
        self.written.update(dict.fromkeys(writes, error))
        return [error] * len(op.results)
