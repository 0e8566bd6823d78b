"""Lets Python test a symbolic size, as in `if len(x) < 2`, when a call is being traced.

The test gets the answer for that call's sizes, and the trace is then kept for sizes that give the same one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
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


def _is_test(op: Op) -> bool:
    return op.name == ops.check.name and op.attributes["message"] == _BROKEN


@once_per_graph
def _has_tests(graph: Graph) -> bool:
    return any(_is_test(op) or any(map(_has_tests, op.graphs)) for op in graph.ops)


@once_per_graph
def _stored_tests(graph: Graph) -> list[tuple[Op, Formula]]:
    return list(_tests_in(graph, None, {}))


def _tests_in(
    graph: Graph, outer: Sizes | None, formulas: dict[Value, Formula | None]
) -> Iterator[tuple[Op, Formula]]:
    """`outer` gives this graph's sizes in terms of the outermost one's."""

    def outermost(size: Size) -> Size | None:
        return size if outer is None else dims.substitute(size, outer)

    for op in graph.ops:
        if _is_test(op) and (found := formulas.get(op.operands[0])) is not None:
            yield op, found
        for called in filter(_has_tests, op.graphs):
            operands = op.operands[len(op.operands) - len(called.parameters) :]
            bound = bind_sizes([x.type for x in called.parameters], [x.type for x in operands])
            sizes = {own: size for own, given in bound.items() if (size := outermost(given)) is not None}
            pairs = list(zip(called.parameters, operands))[op.attributes.get("carried", 0) :]
            yield from _tests_in(called, sizes, {own: formulas[x] for own, x in pairs if x in formulas})
        if len(op.results) == 1 and ops.definition_of(op).is_pure:
            formulas[op.result] = _formula(op.result, op, formulas.get, outermost)


_GUARDS: ContextVar[Guards | None] = ContextVar("guards", default=None)


def guarded_by(guards: Guards | None) -> AbstractContextManager[None]:
    return setting(_GUARDS, guards)


@hook("decide")
def decide(x: Tracer) -> bool | None:
    """`bool(x)`, or None unless it follows from the sizes of the call that is being traced."""
    guards = _GUARDS.get()
    if guards is None or len(guards.answers) == MAX_GUARDS or rank_of(x) != 0:
        return None
    formula = _traced_formula(cast(Tracing, x.tracing), x.value)
    answer = None if formula is None else _answer(formula, guards.example)
    if formula is None or answer is None:
        return None
    guards.answers.append((formula, answer))
    # A file has only the graph, so that checks it too.
    ops.check(astype(x, BOOL) if answer else ~astype(x, BOOL), message=_BROKEN)
    return answer


def _formula(
    value: Value, op: Op | None, of_operand: Callable[[Value], Any], outermost: Callable[[Size], Size | None]
) -> Formula | None:
    if value.constant is not None:
        return value.constant
    if value.sizes is not None and value.sizes.ndim == 0 and isinstance(value.sizes.item(), Dim):
        size = outermost(value.sizes.item())
        return np.array(size, np.int64) if isinstance(size, int) else size
    if op is None or len(op.results) > 1:
        return None
    operands = tuple(map(of_operand, op.operands))
    return None if any(x is None for x in operands) else Step(ops.definition_of(op), operands, op.attributes)


def _traced_formula(tracing: Tracing, value: Value) -> Formula | None:
    op = tracing.made_from_sizes.get(value)
    return _formula(value, op, partial(_traced_formula, tracing), partial(_outermost, tracing))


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
