"""Makes a branch or loop with effects safe to run again, as the backward pass does.

It runs once for real, writing each result of an op with effects in a journal. A pure copy, which reads
the journal in place of those ops, is the one that is differentiated.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.gradients.custom import without_gradient
from asyncflow.frontend.placing import placed_on
from asyncflow.frontend.trace.recording import DEVICE, located
from asyncflow.ir import Graph, Op, Resource, SequenceType, Value
from asyncflow.ir.graph import reachable
from asyncflow.ir.types import loosened
from asyncflow.ops.flow import sequences
from asyncflow.ops.registry import CHECKS, Form, definition_of, effects_of

CONTROL_FORMS = (Form.CALL, Form.SWITCH, Form.LOOP)

# What goes along through branches and loops, for each result of an op with effects, or each resource.
State = dict[Value | Resource, Any]
Perform = Callable[[Op, list[Any], State], Sequence[Any]]


@contextmanager
def placed_as(op: Op) -> Iterator[None]:
    """Gives the ops recorded inside the location and the device of `op`."""
    with placed_on(op.device or DEVICE.get()), located(op.location):
        yield


def apply(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    """Records `op` again, on other operands."""
    definition = definition_of(op)
    if definition is ops.constant:
        return [np.asarray(op.attributes["value"])]
    with placed_as(op):
        results = definition(*operands, **op.attributes)
    return results if definition.multiple else [results]


def no_rule(op: Op) -> str:
    if definition_of(op).form is Form.PYTHON:
        name = f"the Python kernel '{op.attributes['kernel']}'"
    else:
        name = f"the op '{op.name}'"
    return f"{name} has no gradient. Give it one with @af.custom_gradient, or use af.stop_gradient"


def passed_through(resource: Resource) -> str:
    return (
        f"a gradient can't pass through a write to a {resource.kind} and a later read. "
        "Use the value that was written, or write af.stop_gradient of it"
    )


def unrepeatable_ops(op: Op) -> list[Op]:
    """Those within a branch or loop that must not run twice."""
    return [inner for graph in reachable(op.graphs) for inner in graph.ops if _is_unrepeatable(inner)]


def _is_unrepeatable(op: Op) -> bool:
    definition = definition_of(op)
    if definition.form in (*CONTROL_FORMS, Form.RECOVER) or definition.is_pure:
        return False
    return effects_of(op) != ((CHECKS,), ())


def record(op: Op, operands: Sequence[Any]) -> State:
    """Runs `op` for its effects. For each result of one, returns its values, and a chain of its errors."""

    def perform(inner: Op, given: list[Any], state: State) -> Sequence[Any]:
        results = apply(inner, given)
        for site, result in zip(inner.results, results):
            entries, errors = state[site]
            # A sequence can't hold an error, so a failure leaves an empty entry.
            form = {"item": loosened(site.type), "optional": True}
            entry = ops.recover(sequences.sequence(result, **form), sequences.sequence(**form))
            entries = sequences.sequence_insert(entries, sequences.sequence_length(entries), entry)
            state[site] = entries, ops.join(errors, result)
        return results

    journal: State = {
        site: (sequences.sequence(item=SequenceType(loosened(site.type), True), optional=False), ops.join())
        for inner in unrepeatable_ops(op)
        for site in inner.results
    }
    _run_op(op, list(operands), journal, perform)
    return journal


def replay(op: Op, operands: Sequence[Any], journal: State, written: Mapping[Resource, Any]) -> list[Any]:
    """The results of `op`, from pure ops; and then `written`'s values as they are after it.

    `written` has, for each resource, a float scalar that depends on whatever went into that resource.
    """

    def perform(inner: Op, given: list[Any], state: State) -> Sequence[Any]:
        reads, writes = effects_of(inner)
        results = [without_gradient(read(site, state), given, no_rule(inner)) for site in inner.results]
        for resource in written:
            reason = passed_through(resource)
            if resource in reads + writes:
                results = [without_gradient(result, [state[resource]], reason) for result in results]
            if resource in writes:
                state[resource] = without_gradient(state[resource], given, reason)
        return results

    def read(site: Value, state: State) -> Any:
        entries, errors = journal[site]
        entry = sequences.sequence_get(entries, state[site])
        state[site] = state[site] + 1
        failure = sequences.sequence_get(ops.after(entry, errors), 0)
        return ops.recover(sequences.sequence_get(entry, 0), failure)

    state: State = dict.fromkeys(journal, np.int64(0))
    state.update(written.items())
    return [*_run_op(op, list(operands), state, perform), *map(state.get, written)]


def run(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """Records the ops of a graph again."""
    return _run_graph(graph, arguments, {}, lambda op, operands, state: apply(op, operands))


def _run_graph(graph: Graph, arguments: Sequence[Any], state: State, perform: Perform) -> list[Any]:
    values = dict(zip(graph.parameters, arguments))
    for op in graph.ops:
        values.update(zip(op.results, _run_op(op, [values[x] for x in op.operands], state, perform)))
    return [values[result] for result in graph.results]


def _run_op(op: Op, operands: list[Any], state: State, perform: Perform) -> Sequence[Any]:
    form = definition_of(op).form
    if form not in CONTROL_FORMS or not unrepeatable_ops(op):
        with placed_as(op):
            return perform(op, operands, state) if _is_unrepeatable(op) else apply(op, operands)
    if form is Form.CALL:
        return _run_graph(op.attributes["function"], operands, state, perform)

    def threaded(graph: Graph, arguments: Sequence[Any], entries: Sequence[Any]) -> tuple[list[Any], Any]:
        own = dict(zip(state, entries))
        return _run_graph(graph, arguments, own, perform), tuple(own.values())

    def branch(graph: Graph) -> Callable[[], Any]:
        return lambda: threaded(graph, operands[1:], tuple(state.values()))

    def body(carried: Sequence[Any], entries: Sequence[Any]) -> tuple[Any, Any, Any]:
        (go, *results), entries = threaded(op.attributes["body"], [*carried, *operands[1 + count :]], entries)
        return go, (results[:count], entries), results[count:]

    with placed_as(op):
        if form is Form.SWITCH:
            results, entries = control.switch(operands[0], list(map(branch, op.attributes["branches"])))
        else:
            count = op.attributes["carried"]
            init = (operands[1 : 1 + count], tuple(state.values()))
            (last, entries), stacked = control.loop(operands[0], body, init, op.attributes["window"])
            results = [*last, *stacked]
    state.update(zip(list(state), entries))
    return list(results)
