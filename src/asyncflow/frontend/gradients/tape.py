"""Records a graph's ops in the trace in progress, and then their derivatives in reverse.

Branches and loop bodies are computed again on the way back, so a loop keeps only its states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.errors import TraceError
from asyncflow.frontend import control
from asyncflow.frontend.gradients import cotangents, journal
from asyncflow.frontend.gradients.custom import without_gradient
from asyncflow.frontend.gradients.dependence import (
    GRADIENT,
    NO_GRADIENT,
    is_differentiable,
    is_marker,
    op_sources,
    union,
)
from asyncflow.frontend.trace.recording import Tracing, active_tracing, trace_error
from asyncflow.frontend.trace.tracer import Tracer, is_weak, type_of
from asyncflow.ir import Graph, Op, Resource, TensorType, Value
from asyncflow.ir.types import loosened
from asyncflow.ops.arrays.indexing import added_along
from asyncflow.ops.flow import sequences
from asyncflow.ops.registry import Form, definition_of, effects_of


class Pick(NamedTuple):
    """The cotangent of one slice of an array."""

    axis: int
    index: Any
    cotangent: Any


@dataclass(eq=False)
class Slot:
    """A traced value. An active one depends on what is being differentiated. A cotangent of None is zero."""

    value: Any
    active: bool = False
    cotangent: Any = None
    # For an array that a loop indexes. Adding each trip's slice to a whole cotangent would be quadratic.
    picks: list[Pick] | None = None


@dataclass(frozen=True)
class Step:
    op: Op
    operands: list[Slot]
    results: list[Slot]


class Tape:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        # For each resource that may hold an active value, a scalar that depends on that value.
        self._written: dict[Resource, Slot] = {}

    def trace(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Slot]) -> list[Slot]:
        """Runs a Python function forwards. What it closes over is constant."""
        outer = active_tracing()
        tracing = Tracing(outer.builder.name, outer)
        try:
            with tracing.active():
                given = [
                    tracing.parameter(outer.value_of(slot.value).type, is_weak(slot.value))
                    if slot.active
                    else slot.value
                    for slot in arguments
                ]
                graph = tracing.finish(function(*given))
        finally:
            tracing.finished = True
        captured = [Slot(Tracer(outer, value)) for value in tracing.captures]
        return self.forward(graph, [slot for slot in arguments if slot.active] + captured)

    def forward(self, graph: Graph, arguments: Sequence[Slot]) -> list[Slot]:
        slots = dict(zip(graph.parameters, arguments))
        for op in graph.ops:
            slots.update(zip(op.results, self._forward_op(op, [slots[operand] for operand in op.operands])))
        return [slots[result] for result in graph.results]

    def backward(self, results: Sequence[Slot], seeds: Sequence[Any]) -> None:
        """Leaves a cotangent in each active slot that the seeded results depend on."""
        for slot, seed in zip(results, seeds):
            _accumulate(slot, seed)
        for step in reversed(self._steps):
            if any(slot.cotangent is not None for slot in step.results):
                with journal.placed_as(step.op), np.errstate(all="ignore"):
                    for slot, cotangent in zip(step.operands, _pull_back(step)):
                        _accumulate(slot, cotangent)

    def _forward_op(self, op: Op, operands: list[Slot]) -> list[Slot]:
        form = definition_of(op).form
        if form is Form.CALL and not is_marker(op):
            with journal.placed_as(op):
                return self.forward(op.attributes["function"], operands)
        reads, writes = effects_of(op)
        stored = {resource: slot for resource, slot in self._written.items() if resource in reads + writes}
        source = next((slot for slot in (*operands, *stored.values()) if slot.active), None)
        if source is not None and form in (Form.SWITCH, Form.LOOP) and journal.unrepeatable_ops(op):
            return self._forward_journalled(op, operands)

        results = [Slot(value) for value in journal.apply(op, [slot.value for slot in operands])]
        if source is None:
            return results
        for slot, sources in zip(results, op_sources(op)):
            slot.active = any(operands[at].active for at in sources)
        self._steps.append(Step(op, operands, results))
        with journal.placed_as(op):
            for resource, written in stored.items():
                results = [self._blocked(slot, written, resource) for slot in results]
            for resource in _resources(writes):
                self._written[resource] = self._blocked(Slot(np.zeros(())), source, resource)
        return results

    def _blocked(self, slot: Slot, source: Slot, resource: Resource) -> Slot:
        reason = journal.passed_through(resource)
        return self.trace(lambda value, other: [without_gradient(value, [other], reason)], [slot, source])[0]

    def _forward_journalled(self, op: Op, operands: list[Slot]) -> list[Slot]:
        entries, count = journal.record(op, [slot.value for slot in operands]), len(operands)
        written = {
            resource: Slot(np.zeros(())) for resource in _resources(effects_of(op).writes)
        } | self._written

        def pure_copy(*values: Any) -> Sequence[Any]:
            return journal.replay(op, values[:count], entries, dict(zip(written, values[count:])))

        results = self.trace(pure_copy, [*operands, *written.values()])
        self._written = {resource: x for resource, x in zip(written, results[len(op.results) :]) if x.active}
        return results[: len(op.results)]


def _resources(touched: Sequence[Resource | str]) -> list[Resource]:
    return [resource for resource in touched if isinstance(resource, Resource)]


def _accumulate(slot: Slot, cotangent: Any) -> None:
    if slot.active and cotangent is not None:
        slot.cotangent = cotangents.added(slot.cotangent, cotangents.fitted(cotangent, slot.value))


def _pull_back(step: Step) -> Sequence[Any]:
    """The cotangents of a step's operands."""
    form = definition_of(step.op).form
    if _is_pick(step) and (picks := step.operands[0].picks) is not None:
        picks.append(Pick(step.op.attributes["axis"], step.operands[1].value, step.results[0].cotangent))
        return []
    if form is Form.CALL:
        return _through_marker(step)
    if form not in (Form.SWITCH, Form.LOOP):
        return _by_rule(step)
    sources = op_sources(step.op)
    wanted = union(own for own, slot in zip(sources, step.results) if slot.cotangent is not None)
    carried = range(step.op.attributes["carried"] if form is Form.LOOP else 0)
    # A loop's state may start as a constant, and turn active later.
    flowing = [
        at - 1
        for at in sorted(wanted)
        if step.operands[at].active or (at - 1 in carried and step.results[at - 1].active)
    ]
    found = dict(zip(flowing, (_through_loop if form is Form.LOOP else _through_switch)(step, flowing)))
    return [found.get(at - 1) for at in range(len(step.operands))]


def _for_rule(value: Any) -> Any:
    """Rules use NumPy's functions with traced sizes, which only a traced array would dispatch."""
    if isinstance(value, Tracer):
        return Tracer(value.tracing, value.value)  # Not weak, so that it keeps its dtype.
    return control.constant(value) if is_differentiable(type_of(value)) else value


def _by_rule(step: Step) -> list[Any]:
    op, definition = step.op, definition_of(step.op)
    if definition.gradient is None:
        raise trace_error(journal.no_rule(op))
    results = tuple(_for_rule(slot.value) for slot in step.results)
    seeds = tuple(
        _for_rule(cotangents.or_zeros(slot.cotangent, slot.value)) if slot.active else None
        for slot in step.results
    )
    given = (seeds, results) if definition.multiple else (seeds[0], results[0])
    try:
        returned = definition.gradient(*given, *(_for_rule(x.value) for x in step.operands), **op.attributes)
        found = dict(enumerate(returned if isinstance(returned, tuple) else [returned]))
        chosen = [found.get(at, NotImplemented) if x.active else None for at, x in enumerate(step.operands)]
        chosen = [cotangent() if callable(cotangent) else cotangent for cotangent in chosen]
    except TraceError as error:
        raise TraceError(f"in the gradient of the op '{op.name}': {error}") from error
    if any(cotangent is NotImplemented for cotangent in chosen):
        raise trace_error(journal.no_rule(op))
    return chosen


def _through_marker(step: Step) -> Sequence[Any]:
    attributes, count = step.op.attributes["function"].attributes, len(step.results)
    if NO_GRADIENT in attributes:
        if any(slot.active for slot in step.operands[1:]):
            raise trace_error(attributes[NO_GRADIENT])
        return [step.results[0].cotangent]
    rule: Graph = attributes[GRADIENT]
    inputs, context = step.operands[count:][: len(rule.results)], step.operands[count + len(rule.results) :]
    # Where the rule uses an output it gets the marked one, so that a second derivative uses the rule too.
    marked = {raw: result for raw, result in zip(step.operands, step.results) if raw not in inputs}
    seeds = [_seed(slot) for slot in step.results]
    return [None] * count + journal.run(rule, seeds + [marked.get(slot, slot).value for slot in context])


def _seed(slot: Slot) -> Any:
    """A custom rule takes a cotangent even for an integer, and ignores it."""
    if slot.cotangent is not None:
        return slot.cotangent
    return cotangents.zeros(slot.value) if is_differentiable(type_of(slot.value)) else slot.value


def _differentiate(graph: Graph, arguments: list[Slot], seeds: list[Any]) -> None:
    tape = Tape()
    tape.backward(tape.forward(graph, arguments), seeds)


def _through_switch(step: Step, wanted: list[int]) -> Any:
    index, *arguments = (slot.value for slot in step.operands)

    def backward(branch: Graph) -> list[Any]:
        slots = [Slot(value, at in wanted) for at, value in enumerate(arguments)]
        _differentiate(branch, slots, [slot.cotangent for slot in step.results])
        return [cotangents.or_zeros(slots[at].cotangent, arguments[at]) for at in wanted]

    return control.switch(index, [partial(backward, branch) for branch in step.op.attributes["branches"]])


def _through_loop(step: Step, wanted: list[int]) -> Any:
    body, carried, window = (step.op.attributes[name] for name in ("body", "carried", "window"))
    arguments = [slot.value for slot in step.operands[1:]]
    trips, states_at = _history(step)
    # The argument and the axis of each of the body's picks.
    picked: list[tuple[int, int]] = []

    def backward(left: Any, totals: dict[int, Any]) -> tuple[Any, Any, Any]:
        trip = left - 1
        rows = [
            None if slot.cotangent is None else ops.take(slot.cotangent, trip, axis=0)
            for slot in step.results[carried:]
        ]
        values = states_at(trip) + arguments[carried:]
        slots = [Slot(x, at in wanted, picks=None if at < carried else []) for at, x in enumerate(values)]
        _differentiate(body, slots, [None, *map(totals.get, range(carried)), *rows])
        totals = {
            at: cotangents.or_zeros(slots[at].cotangent, values[at])
            if at < carried
            else cotangents.added(total, slots[at].cotangent)
            for at, total in totals.items()
        }
        picks = [(at, pick) for at in wanted for pick in slots[at].picks or ()]
        picked[:] = [(at, pick.axis) for at, pick in picks]
        return trip > 0, (trip, totals), [(pick.index, pick.cotangent) for _, pick in picks]

    ends = {at: _seed(step.results[at]) if at < carried else cotangents.zeros(arguments[at]) for at in wanted}
    (_, totals), stacked = control.loop(trips > 0, backward, (trips, ends), window)
    for (at, axis), (indices, rows) in zip(picked, stacked):
        spread = added_along(np.moveaxis(rows, 0, axis), indices, arguments[at].shape, axis)
        totals[at] = cotangents.added(totals[at], spread)
    return [totals[at] for at in wanted]


def _is_pick(step: Step) -> bool:
    if definition_of(step.op) is not ops.take:
        return False
    array, index = (Value(type_of(slot.value)) for slot in step.operands)
    return array.ranked and index.tensor.shape == ()


def _history(step: Step) -> tuple[Any, Callable[[Any], list[Any]]]:
    """Runs a loop again. Returns its trip count, and a function from a trip to its first state."""
    body, carried, window = (step.op.attributes[name] for name in ("body", "carried", "window"))
    go, *arguments = (slot.value for slot in step.operands)
    # A state that keeps its shape is stacked. Any other goes in a sequence.
    varying = {}
    for at, (first, last) in enumerate(zip(arguments[:carried], step.results)):
        type = type_of(last.value)
        if not (isinstance(type, TensorType) and type.shape is not None and type == type_of(first)):
            varying[at] = sequences.sequence(item=loosened(type), optional=False)

    def forward(trip: Any, state: list[Any], kept: dict[int, Any]) -> tuple[Any, Any, Any]:
        again, *results = journal.run(body, [*state, *arguments[carried:]])
        kept = {at: sequences.sequence_insert(items, trip, state[at]) for at, items in kept.items()}
        steady = {at: value for at, value in enumerate(state) if at not in kept}
        return again, (trip + 1, results[:carried], kept), steady

    (trips, _, kept), stacked = control.loop(go, forward, (np.int64(0), arguments[:carried], varying), window)

    def states_at(trip: Any) -> list[Any]:
        return [
            sequences.sequence_get(kept[at], trip)
            if at in kept
            else _shaped_like(ops.take(stacked[at], trip, axis=0), arguments[at])
            for at in range(carried)
        ]

    return trips, states_at


def _shaped_like(value: Any, other: Any) -> Any:
    return ops.ensure_shape(value, *np.shape(other)) if np.ndim(other) else value
