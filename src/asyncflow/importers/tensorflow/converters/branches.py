"""If and Case."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import Tracing, current_tracing
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common.operands import cast, integer, is_constant, zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import BadNode, Conversion
from asyncflow.importers.tensorflow.converters.shapes import size
from asyncflow.importers.tensorflow.lists import UNKNOWN_SHAPE, Slots, TensorList, covering
from asyncflow.importers.tensorflow.model import Function, Node, Tensor
from asyncflow.importers.tensorflow.operands import is_array, is_ranked, rank_of
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import dereferenced
from asyncflow.importers.tensorflow.schedule import passed_parameter
from asyncflow.ir import BOOL, INT64


class Undecided:
    """A resource or an optional that differs between branches. It is harmless until something uses it."""

    def __getattr__(self, name: str) -> Any:
        raise Unsupported("which resource or variant it takes is decided only at run time")


@converts("ToBool")
def truth(x: Tensor) -> Tensor:
    """A scalar is true unless it is zero or empty text; any other tensor, unless it is empty."""
    if x.dtype == BOOL and not is_ranked(x):
        return ops.reshape(x)
    if rank_of(x):
        return size(x) != 0
    return x if x.dtype == BOOL else ops.UFUNCS[np.not_equal](x, zero(x.dtype))


@converts("If", "StatelessIf", access="forward")
def if_else(
    condition: Tensor,
    *arguments: Tensor,
    then_branch: Function,
    else_branch: Function,
    node: Node,
    conversion: Conversion,
) -> list[Tensor]:
    if _only_guards_an_assertion(node, then_branch, else_branch):
        return conversion.call(else_branch, arguments)
    index = cast(truth(dereferenced(condition)), INT64)
    return case(index, *arguments, branches=(else_branch, then_branch), conversion=conversion)


def _only_guards_an_assertion(node: Node, yes: Function, no: Function) -> bool:
    """tf.debugging wraps `Assert(c)` in `if not c`, to spare a device a copy. Both branches return `c`."""
    if len(yes.nodes) > 4 or {other.op for other in yes.nodes.values()} - {"NoOp", "Identity"}:
        return False
    others = [other for other in no.nodes.values() if other.op not in ("NoOp", "Identity", "Const")]
    if [other.op for other in others] != ["Assert"] or len(no.results) != 1:
        return False
    conditions = [(no, others[0].inputs[0]), (no, no.results[0]), (yes, yes.results[0])]
    positions = [passed_parameter(function, edge) for function, edge in conditions]
    return all(at is not None and node.inputs[1 + at] == node.inputs[0] for at in positions)


@converts("Case", "StatelessCase", access="forward")
def case(
    index: Tensor, *arguments: Tensor, branches: Sequence[Function], conversion: Conversion
) -> list[Tensor]:
    index = integer(dereferenced(index))
    if is_constant(index):
        return conversion.call(branches[index if 0 <= index < len(branches) else -1], arguments)
    calls = [partial(conversion.call, branch, arguments) for branch in branches]
    try:
        return _switched(index, calls)
    except BadNode:
        return _switched(index, _with_failures_deferred(calls))


def _switched(index: Tensor, calls: Sequence[Callable[[], list[Tensor]]]) -> list[Tensor]:
    outcomes: list[list[Tensor]] = []

    def traced(call: Callable[[], list[Tensor]]) -> list[Tensor]:
        results = [dereferenced(result) for result in call()]
        outcomes.append(
            [result.general() if isinstance(result, TensorList) else result for result in results]
        )
        carried = (result.slots if isinstance(result, Slots) else result for result in outcomes[-1])
        return [result if is_array(result) else False for result in carried]

    chosen = control.switch(index, [partial(traced, call) for call in calls])
    return [_merged(value, column) for value, column in zip(chosen, zip(*outcomes))]


def _merged(value: Tensor, column: Sequence[Tensor]) -> Tensor:
    first = column[0]
    if isinstance(first, TensorList):
        declared = first.declared
        is_shared = all(
            other.declared is declared or _equal_constants(other.declared, declared) for other in column
        )
        outlives_branch = not isinstance(declared, Tracer) or not declared.tracing.finished
        seen = covering(*(shape for other in column for shape in other.seen))
        return replace(
            first.general(),
            slots=value,
            seen=seen,
            declared=declared if is_shared and outlives_branch else UNKNOWN_SHAPE,
        )
    if is_array(first):
        return value
    return first if all(other is first for other in column) else Undecided()


def _equal_constants(a: Tensor, b: Tensor) -> bool:
    return is_constant(a, b) and np.array_equal(a, b)


def _with_failures_deferred(calls: Sequence[Callable[[], list[Tensor]]]) -> list[Callable[[], list[Tensor]]]:
    """We know more sizes than TensorFlow did, so a branch may not fit them. It fails only if it is taken."""
    failures: dict[int, BadNode] = {}
    sample = None
    for position, call in enumerate(calls):
        try:
            with Tracing("trial", current_tracing()).active():
                sample = [dereferenced(result) for result in call()]
        except BadNode as error:
            failures[position] = error
    if sample is None or not failures or not all(map(is_array, sample)):
        return list(calls)
    types = tuple(map(type_of, sample))

    def failing(error: BadNode) -> list[Tensor]:
        return list(ops.fail(message=error.reason, results=types, op="branch"))

    return [partial(failing, failures[at]) if at in failures else call for at, call in enumerate(calls)]
