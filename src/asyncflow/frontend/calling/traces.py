"""A trace of a Python function, with all that decides whether it is right for a call."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting, looks, rehearsals, remembered_calls
from asyncflow.frontend.calling.compiled_function import Compiled
from asyncflow.frontend.calling.parameters import with_current_defaults
from asyncflow.frontend.calling.runs import Request
from asyncflow.frontend.outside.checker import checker, values_as_read
from asyncflow.frontend.outside.reads import Treatment, array_type
from asyncflow.frontend.trace.outlines import outline_of
from asyncflow.frontend.trace.recording import FIELDS
from asyncflow.ir import Fixed, Trace, Tree
from asyncflow.passes.precision import narrowed
from asyncflow.runtime import Options


class Traced(Compiled):
    def __init__(self, request: Request, treatment: Treatment, options: Options, is_registered: bool) -> None:
        run = rehearsals.traced(request, treatment)
        parameters = with_current_defaults(request.arguments.parameters, request.signature)
        super().__init__(Trace(narrowed(run.graph, options.precision), parameters, run.results), options)
        self.request, self.is_registered = run.request, is_registered
        self.given = len(request.types)
        self.reads = run.session.reads
        self.treatment = replace(self.reads.treatment, inputs=run.passed)
        # Adds the inputs' values to a call's arrays, or gives None if something that it read has changed.
        self.check = checker(self.reads, run.inputs)
        self.has_inputs, self.first_inputs = bool(run.inputs), values_as_read(run.inputs)
        self.guards = run.guards if run.guards and run.guards.answers else None
        self.outside = [read.owner for read in self.reads.all if read.fetch is array_type]
        self.has_rolled_loops = bool(run.converter and run.converter.rolled)
        self.under_except = run.handlers.lines
        self.messages = run.tracing.messages
        self._names = [*range(self.given), *(each.path for each in run.inputs)]
        self._minded = {*looks.ALWAYS_MINDED, *run.tracing.asked}
        self._minded |= {looks.LAYOUT} if run.request.trusts_looks else set()
        self._as_traced = run.graph
        self._effects: dict[str, Effect] = {}
        self._frozen: Traced | None = None

    def remembered(self, route: remembered_calls.Route | None) -> remembered_calls.Route | None:
        if self._minded & looks.UNREMEMBERED:
            raise remembered_calls.Converted
        check = self.check
        return check if route is None else lambda leaves: check(route(leaves))

    def suits(self, given: dict[str, Any], arguments: Sequence[Any]) -> bool:
        """Whether arguments of the right types also look like those that it was made for."""
        if self.guards is not None and not self.guards.hold_for(arguments):
            return False
        found = looks.facts_of(self.request.arguments.varying, given)
        return not any(
            aspect in self._minded or (aspect in _REARRANGEMENTS and self._effect(aspect) is not Effect.NONE)
            for aspect in looks.differences(self.request.arguments.facts, found)
        )

    def statics(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: given.get(name, value) for name, value in self.request.arguments.statics.items()}

    def _effect(self, aspect: str) -> Effect:
        """What it does to the trace if the arguments are rearranged. Python has no hook that would tell."""
        if aspect not in self._effects:
            if self.writes is not None or self.check() is None:
                return Effect.ANSWER
            own, effect = outline_of(self._as_traced, self._names, self.trace.results), Effect.NONE
            has_names = any(fact for (own, _), fact in self.request.arguments.facts.items() if own == FIELDS)
            for rearrangement in _REARRANGEMENTS[aspect]:
                if rearrangement in _UNNAMED and not has_names:
                    continue
                try:
                    other = rehearsals.rehearsed(
                        self.request, self.treatment, None, _everywhere(rearrangement)
                    ).outline
                except Exception as error:
                    if rearrangement in _UNNAMED and isinstance(error, AttributeError):
                        continue  # Python has no answer without the names, so the places may stand for them.
                    other = None
                if other is None or other.computation != own.computation:
                    effect = Effect.ANSWER
                    break
                effect = effect if other == own else Effect.FORM
            self._effects[aspect] = effect
        return self._effects[aspect]

    def frozen(self) -> Traced:
        """With what it reads from outside as it is now, all folded in."""
        if not self.has_inputs and self.check() is not None:
            return self
        if self._frozen is None or self._frozen.check() is None:
            treatment = Treatment(inputs=frozenset())
            self._frozen = Traced(self.request, treatment, self.executable.options, self.is_registered)
        return self._frozen

    @cached_property
    def stored(self) -> Trace:
        """As a file holds it."""
        facts = self.request.arguments.facts
        present = {aspect for aspect, _ in facts} & _REARRANGEMENTS.keys()
        minded = self._minded | {aspect for aspect in present if self._effect(aspect) is Effect.ANSWER}
        graph, expected = self.trace.graph, looks.stored(facts, minded)
        if expected:
            graph = replace(graph, attributes={**graph.attributes, looks.EXPECTS: expected})
        parameters = tuple(
            replace(each, tree=nests.mapped(each.tree, _enum_as_text)) for each in self.trace.parameters
        )
        return Trace(graph, parameters, self.trace.results)

    @property
    def purpose(self) -> tuple[Any, ...]:
        """Equal for traces that are for the same calls."""
        answers = self.guards and tuple(answer for _, answer in self.guards.answers)
        return fitting.describe("", self.trace), answers, self.stored.graph.attributes.get(looks.EXPECTS)


class Effect(enum.Enum):
    NONE = enum.auto()
    # The results are the same, in another order or container.
    FORM = enum.auto()
    ANSWER = enum.auto()


def _enum_as_text(tree: Tree) -> Tree:
    is_enum = isinstance(tree, Fixed) and isinstance(tree.value, enum.Enum)
    return Fixed(nests.enum_text(tree.value)) if is_enum else tree  # type: ignore[union-attr]


def _everywhere(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            for key in value:
                value[key] = changed(value[key])
        elif isinstance(value, list | tuple):
            value = getattr(value, "_make", type(value))(map(changed, value))
        return change(value)

    return changed


def _reordered(order: Callable[[list[Any]], list[Any]]) -> Callable[[Any], Any]:
    def change(value: Any) -> Any:
        for key in order(list(value)) if isinstance(value, dict) else ():
            value[key] = value.pop(key)
        return value

    return change


def _of_another_kind(value: Any) -> Any:
    if hasattr(type(value), "_fields"):
        return nests.record_class(value._fields)(*value)
    return tuple(value) if type(value) is list else list(value) if type(value) is tuple else value


def _unnamed(kind: type) -> Callable[[Any], Any]:
    return lambda value: kind(value) if hasattr(type(value), "_fields") else value


_UNNAMED = [_unnamed(tuple), _unnamed(list)]
_REARRANGEMENTS: dict[str, list[Callable[[Any], Any]]] = {
    looks.ORDER: [_reordered(lambda keys: keys[::-1]), _reordered(lambda keys: keys[1:] + keys[:1])],
    looks.KIND: [_of_another_kind, *_UNNAMED],
}
