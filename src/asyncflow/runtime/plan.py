"""The fixed plan of a function: its steps, and where each value goes. Calls share it and never change it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from asyncflow.ir import Graph, Op, Value
from asyncflow.ir.graph import inputs_of
from asyncflow.ops.registry import Form, definition_of
from asyncflow.passes.in_place import with_state_in_place
from asyncflow.runtime.failures import display_name
from asyncflow.runtime.options import Options
from asyncflow.runtime.recoveries import Recoveries
from asyncflow.runtime.segments.instructions import indented
from asyncflow.runtime.segments.kinship import kin_of
from asyncflow.runtime.segments.partition import partition
from asyncflow.runtime.segments.segment import Segment
from asyncflow.runtime.waiting.kernels import KernelUse

# Each step that takes a value, and which of its inputs that is.
Takers = Sequence[tuple["Step", int]]


@dataclass(eq=False, slots=True)
class Step:
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    # Its number in the plan, and where its inputs lie in a frame's list of them all.
    index: int = field(init=False)
    span: slice = field(init=False)
    blanks: Sequence[None] = field(init=False)
    # Per output.
    takers: Sequence[Takers] = field(init=False)


@dataclass(eq=False, slots=True)
class SegmentStep(Step):
    segment: Segment


@dataclass(eq=False, slots=True)
class PythonStep(Step):
    op: Op
    # Found at the first run, so that a plan can be shown without its kernels.
    use: KernelUse | None = None


@dataclass(eq=False, slots=True)
class ControlStep(Step):
    """A switch, a loop or a recovery. It acts on each input as it arrives, not once they all have."""

    op: Op
    form: Form
    bodies: Sequence[Plan]
    recoveries: Recoveries = field(default_factory=Recoveries)


@dataclass(eq=False, slots=True)
class ResultStep(Step):
    position: int


class Plan:
    def __init__(
        self, graph: Graph, pending: Set[int], separate_results: bool, options: Options, carried: int = 0
    ) -> None:
        """`carried` is for a loop's body."""
        self.share = options.share
        parts = partition(graph, pending, separate_results, kin_of(graph, carried))
        inputs = [part.inputs if isinstance(part, Op) else inputs_of(part) for part in parts]
        shared = {*graph.results, *(value for values in inputs for value in values)}
        self.work = [_step(part, values, shared, options) for part, values in zip(parts, inputs)]
        self.steps = [*self.work, *(ResultStep([value], [], at) for at, value in enumerate(graph.results))]

        takers: dict[Value, list[tuple[Step, int]]] = defaultdict(list)
        self.input_count = 0
        for index, step in enumerate(self.steps):
            step.index, step.blanks = index, (None,) * len(step.inputs)
            step.span = slice(self.input_count, self.input_count + len(step.inputs))
            self.input_count = step.span.stop
            for position, value in enumerate(step.inputs):
                takers[value].append((step, position))
        for step in self.steps:
            step.takers = [takers.get(value, ()) for value in step.outputs]
        self.parameters: Sequence[Takers] = [takers.get(value, ()) for value in graph.parameters]
        self.constants: Sequence[tuple[Takers, Any]] = [
            (users, value.constant) for value, users in takers.items() if value.constant is not None
        ]
        self.counts = [len(step.inputs) for step in self.steps]
        self.roots = [step for step in self.steps if not step.inputs]

    def describe(self) -> list[str]:
        """The steps, what each waits for, and what runs in it."""
        producers = {value: step for step in self.work for value in step.outputs}
        lines = []
        for step in self.work:
            before = sorted({producers[value].index for value in step.inputs if value in producers})
            heading = f"step {step.index}" + (f", after {', '.join(map(str, before))}" if before else "")
            if isinstance(step, SegmentStep):
                lines.append(f"{heading}: segment of {len(step.segment.ops)} ops")
                lines += indented(step.segment.describe())
            elif isinstance(step, PythonStep | ControlStep):
                kind = "python " if isinstance(step, PythonStep) else ""
                lines.append(f"{heading}: {kind}{display_name(step.op)}  {step.op.location or ''}".rstrip())
            for at, body in enumerate(step.bodies if isinstance(step, ControlStep) else ()):
                lines += [f"  body {at}", *indented(indented(body.describe()))]
        return lines


def _step(part: Op | list[Op], inputs: Sequence[Value], shared: Set[Value], options: Options) -> Step:
    if isinstance(part, list):
        outputs = [value for op in part for value in op.results if value in shared]
        return SegmentStep(inputs, outputs, Segment(part, inputs, outputs, options))
    form = definition_of(part).form
    if form is Form.PYTHON:
        return PythonStep(inputs, part.results, part)
    carried = part.attributes.get("carried", 0)
    graphs = [with_state_in_place(part)] if form is Form.LOOP and not options.placed else part.graphs
    bodies = [Plan(body, set(range(len(body.parameters))), True, options, carried) for body in graphs]
    return ControlStep(inputs, part.results, part, form, bodies)
