"""One run of a Python function on tracers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any

from asyncflow import ops
from asyncflow.errors import Location
from asyncflow.frontend import nests
from asyncflow.frontend.calling import looks
from asyncflow.frontend.calling.lengths import LengthWatch
from asyncflow.frontend.calling.parameters import OMITTED, Arguments
from asyncflow.frontend.calling.writes import WriteWatch
from asyncflow.frontend.labelled import Labelled
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import Input, Path, Treatment
from asyncflow.frontend.outside.states import note_state
from asyncflow.frontend.rebinding import SESSION, Session, original, rebound, seen
from asyncflow.frontend.trace import handlers, surprises, texts
from asyncflow.frontend.trace.holding import with_effects_held
from asyncflow.frontend.trace.locations import NeedsLooks, located, trace_error, uncatchable_errors
from asyncflow.frontend.trace.outlines import Outline, outline_of
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.size_guards import Guards, guarded_by
from asyncflow.frontend.trace.tracer import Layout, Tracer, is_weak, rank_of, weakened
from asyncflow.ir import STRING, Fixed, Graph, Tree, Type
from asyncflow.ops.flow.checks import CHECKS_FIRST
from asyncflow.ops.registry import CHECKS, graph_effects
from asyncflow.passes.precision import narrowed


@dataclass(frozen=True)
class Request:
    """What to trace. It holds none of the caller's arrays, so it can be kept and traced again."""

    name: str
    python: Callable[..., Any]
    signature: inspect.Signature
    arguments: Arguments
    types: list[Type]
    # Whether a test of a symbolic size gets the answer for the samples' sizes.
    tests_sizes: bool = False
    # Whether an array in C order, or one that is passed twice, is taken to be so on every call.
    trusts_looks: bool = False
    # Whether the functions' source is converted, and which loops then stay unrolled (None for all that can).
    converts: bool = False
    unrolled: frozenset[Location | None] | None = frozenset()
    # After about this many ops, a run that is unrolling a loop gives up.
    max_ops: int | None = None

    @property
    def definition(self) -> Location | None:
        code = getattr(inspect.unwrap(self.python), "__code__", None)
        return None if code is None else Location(code.co_filename, code.co_firstlineno)


class Run:
    """Constructing it runs nothing, so that the caller can undo the assignments of one that fails."""

    graph: Graph
    results: Tree
    written: list[str]
    handlers: handlers.Handlers
    # Those that the graph uses. They follow the arguments among its parameters.
    inputs: list[Input]

    def __init__(self, request: Request, treatment: Treatment, is_rehearsal: bool = False) -> None:
        self.request = request
        self.tracing = Tracing(request.name)
        self.converter = None
        if request.converts:
            from asyncflow.frontend.flow import expressions, regions  # Most programs never load these.

            self.converter = regions.Converter(expressions, request.unrolled)
            self.tracing.on_op.append(self.converter.count_op)
        self.session = Session(request.python, self.tracing, treatment, is_rehearsal, self.converter)
        if not is_rehearsal and request.max_ops is not None:
            self.tracing.on_op.append(LengthWatch(request.max_ops))
        self.guards = Guards(request.types, request.arguments.samples) if request.tests_sizes else None

    def go(self, rearranged: Callable[[Any], Any] = lambda value: value) -> Run:
        request, session = self.request, self.session
        self.tracing.text_classes = {
            each.text for each in request.arguments.samples if each.text and not issubclass(each.text, Number)
        }
        with (
            texts.only_for_logs(),
            handlers.following_exceptions() as self.handlers,
            session.active(),
            guarded_by(self.guards),
            nullcontext() if self.converter is None else self.converter.active(),
        ):
            note_state(session.reads, request.arguments.mutable_defaults)
            graph, results, _, self.written = _called(request, self.tracing, rearranged)
            self.results = _with_classes(results, original)
        with located(request.definition):
            surprises.refuse_placeholders(graph, self.results)
            for path in self.written:
                if path.partition("[")[0] in request.arguments.omitted:
                    raise trace_error(f"'{request.name}' changes the default of '{path}'")
        used = {*graph.results, *(value for op in graph.ops for value in op.operands)}
        self.inputs = [each for each in session.reads.inputs if each.parameter in used]
        parameters = (*graph.parameters[: len(request.types)], *(each.parameter for each in self.inputs))
        has_raise = (
            self.converter is not None and self.converter.is_used and CHECKS in graph_effects(graph).reads
        )
        attributes = {CHECKS_FIRST: True} if has_raise else {}
        self.graph = with_effects_held(
            Graph(graph.name, parameters, graph.ops, graph.results, attributes), has_raise
        )
        return self

    @property
    def passed(self) -> frozenset[Path]:
        """The places that it made inputs of, used or not."""
        return frozenset(each.path for each in self.session.reads.inputs)

    @cached_property
    def outline(self) -> Outline:
        names = [*range(len(self.request.types)), *(each.path for each in self.inputs)]
        return outline_of(self.graph, names, self.results)


def recorded_call(
    request: Request, outer: Tracing, values: list[Tracer], precision: str | None = None
) -> Any:
    """A call from another traced function, which makes this one a function in its library.

    Returns NotImplemented if the function writes to an argument.
    """
    tracing = Tracing(request.name, outer)
    if (session := SESSION.get()) is None:
        with Session(request.python, tracing, Treatment(inputs=frozenset())).active():
            graph, tree, weak, written = _called(request, tracing)
    else:
        with session.reads.folding_arrays() if precision else nullcontext():
            graph, tree, weak, written = _called(request, tracing)
    if written:
        return NotImplemented
    graph = narrowed(graph, precision)
    results = ops.call(*values, *(Tracer(outer, value) for value in tracing.captures), function=graph)
    return nests.unflatten(tree, (weakened(x) if number else x for x, number in zip(results, weak)))


def _called(
    request: Request, tracing: Tracing, rearranged: Callable[[Any], Any] = lambda value: value
) -> tuple[Graph, Tree, list[bool], list[str]]:
    """The graph, its results' form, which of them are Python numbers, and the arguments that it wrote to."""
    arguments, session = request.arguments, SESSION.get()
    assert session is not None
    try:
        with tracing.active(), uncatchable_errors():
            reached = len(session.codes)
            tracers = iter(_parameters(request, tracing))
            bound = request.signature.bind_partial()
            for parameter in arguments.parameters:
                name, tree = parameter.name, parameter.tree
                if tree == OMITTED:
                    bound.arguments[name] = rebound(request.signature.parameters[name].default)
                elif name in arguments.statics and tracing.parent is None:
                    value = arguments.statics[name]
                    bound.arguments[name] = seen(
                        reads.static_argument, arguments.statics, name, value, (name,)
                    )
                elif type(tree) is Fixed:
                    bound.arguments[name] = rebound(tree.value)
                else:
                    bound.arguments[name] = rearranged(nests.unflatten(_with_classes(tree, rebound), tracers))
            writes = WriteWatch(looks.nodes_of(arguments.varying, bound.arguments))
            if session.converter is not None:
                session.converter.arguments += writes.nodes.values()
            leaves, tree = nests.split(rebound(request.python)(*bound.args, **bound.kwargs))
            surprises.refuse_identity_tests(session.codes[reached:], arguments.has_flags)
            arrays = [each.first for each in arguments.samples if each.shape]
            if len(arrays) > 1 and surprises.compares_variables(session.codes[reached:]):
                tracing.asked.add(looks.SAME)
                if len(set(arrays)) < len(arrays) and not request.trusts_looks:
                    raise NeedsLooks
            try:
                with located(request.definition):
                    tree, written = writes.finish(tree, leaves)
                    graph = tracing.finish(leaves)
            except TypeError as error:
                wanted = "arrays and numbers, in tuples, lists and dicts"
                raise trace_error(f"'{request.name}' must return {wanted}: {error}") from None
            return graph, tree, list(map(is_weak, leaves)), written
    finally:
        tracing.finished = True


def _parameters(request: Request, tracing: Tracing) -> list[Tracer]:
    samples = request.arguments.samples
    tracers = [_parameter(request, tracing, *each) for each in zip(request.types, samples)]
    if not request.trusts_looks or tracing.parent is not None:
        return tracers
    if any(each.first != at for at, each in enumerate(samples)):
        tracing.asked.add(looks.SAME)
    return [tracers[each.first] for each in samples]


def _parameter(request: Request, tracing: Tracing, type: Type, sample: looks.Sample) -> Tracer:
    tracer = tracing.parameter(type, sample.weak)
    tracer.is_array = sample.is_array
    if sample.labels is None and getattr(type, "dtype", STRING) != STRING:
        tracer.refusal, tracer.which_argument = None, len(tracing.builder.parameters) << 8 | tracing.depth
    rank = rank_of(tracer)
    if (rank or 0) > 1 and (sample.is_permuted or not request.trusts_looks):
        tracer.layout = Layout.UNKNOWN
    if rank == 0 and not sample.is_array:
        tracer.stands_for = sample.text
    return tracer if sample.labels is None else Labelled(tracer, sample.labels)


def _with_classes(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """Swaps the classes of named tuples for their stand-ins, or back."""
    return nests.mapped(
        tree, lambda x: replace(x, factory=change(x.factory)) if getattr(x, "kind", "") == "namedtuple" else x
    )
