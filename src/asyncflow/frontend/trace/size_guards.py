"""Lets Python test a symbolic size, as in `if len(x) < 2`, when a call is being traced.

The test gets the answer for that call's sizes, and the trace is then kept for sizes that give the same one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import astype, hook
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Tracer, rank_of
from asyncflow.ir import BOOL, Array, Attributes, Dim, Graph, Op, Size, TensorType, Type, Value, dims
from asyncflow.ir.graph import once_per_graph
from asyncflow.ir.types import bind_sizes
from asyncflow.scopes import setting

Sizes: TypeAlias = Mapping[Dim, Size]


class Step(NamedTuple):
    definition: ops.OpDef
    operands: tuple["Formula", ...]
    attributes: Attributes


# A number that follows from the sizes of a function's arguments.
Formula: TypeAlias = Step | Dim | Array

# A loop such as `while len(x) > 1` would otherwise pile them up.
MAX_GUARDS = 64
_BROKEN = (
    "this tests the size of an array, and was traced for sizes that give the other answer. "
    "Use af.cond, or trace it for these sizes too"
)


class Guards:
    """The tests that one trace made of its sizes, with their answers."""

    def __init__(self, types: Sequence[Type], example: Sequence[Any]) -> None:
        self._types = types
        self.example = _sizes(types, example)
        self.answers: list[tuple[Formula, bool]] = []

    def hold_for(self, arguments: Sequence[Any]) -> bool:
        sizes = _sizes(self._types, arguments)
        return all(_answer(formula, sizes) is answer for formula, answer in self.answers)


def _sizes(types: Sequence[Type], arguments: Sequence[Any]) -> Sizes:
    return {
        size: actual
        for type, argument in zip(types, arguments)
        if isinstance(type, TensorType)
        for size, actual in zip(type.shape or (), getattr(argument, "shape", None) or ())
        if isinstance(size, Dim) and isinstance(actual, int)
    }


def failed_test(graph: Graph, arguments: Sequence[Any]) -> Op | None:
    """The check of a stored trace that these arguments' sizes would fail, found without running it."""
    if not _has_tests(graph):
        return None
    sizes = _sizes([value.type for value in graph.parameters], arguments)
    return next((op for op, formula in _stored_tests(graph) if _answer(formula, sizes) is False), None)


@once_per_graph
def _has_tests(graph: Graph) -> bool:
    return any(op.attributes.get("message") == _BROKEN or any(map(_has_tests, op.graphs)) for op in graph.ops)


@once_per_graph
def _stored_tests(graph: Graph) -> list[tuple[Op, Formula]]:
    return list(_tests_in(graph, None, {}))


def _tests_in(
    graph: Graph, outer: Sizes | None, formulas: dict[Value, Formula]
) -> Iterator[tuple[Op, Formula]]:
    """`outer` gives this graph's sizes in terms of the outermost one's."""

    def outermost(size: Size) -> Size | None:
        return size if outer is None else dims.substitute(size, outer)

    for op in graph.ops:
        found, definition = [formulas.get(operand) for operand in op.operands], ops.definition_of(op)
        if op.name == ops.check.name and op.attributes["message"] == _BROKEN and found[0] is not None:
            yield op, found[0]
        for called in filter(_has_tests, op.graphs):
            operands = op.operands[len(op.operands) - len(called.parameters) :]
            bound = bind_sizes([x.type for x in called.parameters], [x.type for x in operands])
            sizes = {own: size for own, given in bound.items() if (size := outermost(given)) is not None}
            pairs = list(zip(called.parameters, operands))[op.attributes.get("carried", 0) :]
            yield from _tests_in(called, sizes, {own: formulas[x] for own, x in pairs if x in formulas})
        if len(op.results) == 1 and definition.is_pure:
            value = op.result
            if value.constant is not None:
                formulas[value] = value.constant
            elif value.sizes is not None and value.sizes.ndim == 0 and isinstance(value.sizes.item(), Dim):
                if (size := outermost(value.sizes.item())) is not None:
                    formulas[value] = size if isinstance(size, Dim) else np.array(size, np.int64)
            elif all(each is not None for each in found):
                formulas[value] = Step(definition, tuple(x for x in found if x is not None), op.attributes)


_GUARDS: ContextVar[Guards | None] = ContextVar("guards", default=None)


def guarded_by(guards: Guards | None) -> AbstractContextManager[None]:
    return setting(_GUARDS, guards)


@hook("decide")
def decide(x: Tracer) -> bool | None:
    """`bool(x)`, or None unless it follows from the sizes of the call that is being traced."""
    guards = _GUARDS.get()
    if guards is None or len(guards.answers) == MAX_GUARDS or rank_of(x) != 0:
        return None
    formula = _formula(cast(Tracing, x.tracing), x.value)
    answer = None if formula is None else _answer(formula, guards.example)
    if formula is None or answer is None:
        return None
    guards.answers.append((formula, answer))
    # A file has only the graph, so that checks it too.
    ops.check(astype(x, BOOL) if answer else ~astype(x, BOOL), message=_BROKEN)
    return answer


def _formula(tracing: Tracing, value: Value) -> Formula | None:
    if value.constant is not None:
        return value.constant
    op = tracing.made_from_sizes.get(value)
    if value.sizes is not None and value.sizes.ndim == 0 and isinstance(value.sizes.item(), Dim):
        size = _outermost(tracing, value.sizes.item())
        return size if isinstance(size, Dim) else None
    if op is None or len(op.results) > 1:
        return None
    operands = [_formula(tracing, operand) for operand in op.operands]
    found = tuple(operand for operand in operands if operand is not None)
    return Step(ops.definition_of(op), found, op.attributes) if len(found) == len(operands) else None


def _outermost(tracing: Tracing, size: Size | None) -> Size | None:
    """A size in a branch or a callee, in terms of those of the function that was called."""
    while size is not None and tracing.parent is not None:
        size = dims.substitute(size, {local: outer for outer, local in tracing.local_sizes.items()})
        tracing = tracing.parent
    return size


def _answer(formula: Formula, sizes: Sizes) -> bool | None:
    try:
        return bool(_evaluated(formula, sizes))
    except (LookupError, ValueError, ArithmeticError, RecursionError):
        return None


def _evaluated(formula: Formula, sizes: Sizes) -> Any:
    if isinstance(formula, Step):
        operands = [_evaluated(operand, sizes) for operand in formula.operands]
        return formula.definition.compute(operands, formula.attributes)
    if not isinstance(formula, Dim):
        return formula
    size = dims.substitute(formula, sizes)
    if not isinstance(size, int):
        raise LookupError("the size depends on values")
    return np.array(size, np.int64)
