"""Inlines calls and infers every type again, folding constants and merging repeated ops on the way.

Nothing here changes which results fail: an op is folded only if it succeeds, and merged only with
one that has the same operands.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import UnsupportedError
from asyncflow.ir import Array, Attributes, Graph, Op, Type, Value
from asyncflow.ir.encoded import Encoded
from asyncflow.ir.graph import once_per_graph
from asyncflow.ir.types import loosened
from asyncflow.ops.builder import RULE_ERRORS, Builder
from asyncflow.ops.flow.control import chosen_branch, steady_part
from asyncflow.ops.registry import NO_EFFECTS, Form, definition_of, effects_of
from asyncflow.passes.composites import implementation
from asyncflow.passes.simplify import folded, without_dead_code

# Functions that each call the next twice make a small file inline to an enormous one.
MAX_INLINED_OPS = 5_000_000
# Longer constants are merged only if they are the same object.
MAX_COMPARED_BYTES = 1024


def inlined(
    graph: Graph,
    parameter_types: Sequence[Type] | None = None,
    optimise: bool = True,
    keeps_marks: bool = False,
) -> Graph:
    """`graph` without calls, for arguments of these types. Branches and loop bodies get their own copies.

    A mark is a call that only hands values on, with attributes that say how to differentiate them.
    """
    if _inlined_length(graph) > MAX_INLINED_OPS:
        raise UnsupportedError(f"'{graph.name}' has over {MAX_INLINED_OPS} ops once its calls are inlined")
    types = [value.type for value in graph.parameters] if parameter_types is None else parameter_types
    return _specialised(graph, [Value(type) for type in types], optimise, None, keeps_marks)


@once_per_graph
def _inlined_length(graph: Graph) -> int:
    callees = (op.graphs for op in graph.ops if definition_of(op).form is not Form.KERNEL)
    return len(graph.ops) + sum(_inlined_length(callee) for each in callees for callee in each)


def _specialised(
    graph: Graph, arguments: Sequence[Value], optimise: bool, device: str | None, keeps_marks: bool
) -> Graph:
    inliner = _Inliner(graph.name, optimise, keeps_marks)
    parameters = [inliner.builder.parameter(argument.type) for argument in arguments]
    known = [
        parameter if argument.constant is None else inliner.constant(argument.constant)
        for argument, parameter in zip(arguments, parameters)
    ]
    return without_dead_code(inliner.builder.finish(inliner.splice(graph, known, device)))


class _Inliner:
    def __init__(self, name: str, optimise: bool, keeps_marks: bool) -> None:
        self.builder = Builder(name)
        self.optimise, self.keeps_marks = optimise, keeps_marks
        self.seen: dict[Hashable, Sequence[Value]] = {}

    def splice(self, graph: Graph, arguments: Sequence[Value], device: str | None) -> list[Value]:
        """Appends the ops of `graph`, and returns its results."""
        values = dict(zip(graph.parameters, arguments))
        for op in graph.ops:
            operands = [values[operand] for operand in op.operands]
            values.update(zip(op.results, self._copy(op, operands, op.device or device)))
        return [values[result] for result in graph.results]

    def constant(self, array: Array) -> Value:
        key = _key(array)
        if key not in self.seen:
            value = self.builder.constant(array)
            if value.constant is not array and isinstance(key, int):
                return value  # It was copied, so its id may soon be another array's.
            self.seen[key] = [value]
        return self.seen[key][0]

    def _copy(self, op: Op, operands: list[Value], device: str | None) -> Sequence[Value]:
        definition = definition_of(op)
        if definition is ops.constant and not isinstance(op.attributes["value"], Encoded):
            return [self.constant(op.attributes["value"])]
        if definition.form is Form.CALL:
            function = op.attributes["function"]
            is_mark = function.attributes and not function.ops and any(x.constant is None for x in operands)
            if is_mark and self.keeps_marks:
                return self._add(op, operands, op.attributes, device)
            return self.splice(implementation(function, operands, device), operands, device)
        if definition.form is Form.SWITCH:
            return self._switch(op, operands, device)
        if definition.form is Form.LOOP:
            return self._loop(op, operands, device)
        if not (self.optimise and definition.is_pure):
            return self._add(op, operands, op.attributes, device)
        key = (op.name, device, *operands, *((name, _key(item)) for name, item in op.attributes.items()))
        if key not in self.seen:
            results = self._add(op, operands, op.attributes, device)
            arrays = folded(self.builder.ops[-1])
            self.seen[key] = results if arrays is None else [*map(self.constant, arrays)]
        return self.seen[key]

    def _switch(self, op: Op, operands: list[Value], device: str | None) -> Sequence[Value]:
        (index, *arguments), branches = operands, op.attributes["branches"]
        if self.optimise and index.constant is not None and effects_of(op) == NO_EFFECTS:
            return self.splice(chosen_branch(branches, index.constant), arguments, device)
        branches = tuple(
            _specialised(branch, arguments, self.optimise, device, self.keeps_marks) for branch in branches
        )
        return self._add(op, operands, {"branches": branches}, device)

    def _loop(self, op: Op, operands: list[Value], device: str | None) -> Sequence[Value]:
        body, carried = op.attributes["body"], op.attributes["carried"]
        state = [
            Value(steady_part(first.type, parameter.type, result.type))
            for first, parameter, result in zip(operands[1 : 1 + carried], body.parameters, body.results[1:])
        ]
        body = _specialised(body, state + operands[1 + carried :], self.optimise, device, self.keeps_marks)
        return self._add(op, operands, {**op.attributes, "body": body}, device)

    def _add(
        self, op: Op, operands: list[Value], attributes: Attributes, device: str | None
    ) -> Sequence[Value]:
        try:
            return self.builder.add(definition_of(op), operands, attributes, op.location, device).results
        except RULE_ERRORS as error:
            # With exact sizes the op turns out not to fit. That is a failure only if it runs.
            types = tuple(loosened(result.type) for result in op.results)
            if effects_of(op) == NO_EFFECTS:
                failure = {"message": str(error), "results": types, "op": op.name}
                return self.builder.add(ops.fail, operands, failure, op.location).results
            results = tuple(map(Value, types))
            self.builder.ops.append(Op(op.name, tuple(operands), attributes, results, op.location, device))
            return results


def _key(attribute: Any) -> Any:
    """Equal keys are interchangeable attributes. `==` would confuse 0 with -0.0 and False."""
    if isinstance(attribute, np.ndarray):
        if attribute.nbytes > MAX_COMPARED_BYTES or attribute.dtype.hasobject:
            return id(attribute)
        return attribute.dtype, attribute.shape, attribute.tobytes()
    if isinstance(attribute, tuple):
        return tuple(map(_key, attribute))
    return repr(attribute) if isinstance(attribute, float) else (type(attribute), attribute)
