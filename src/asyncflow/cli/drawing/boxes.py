"""Chooses what a drawing shows of a function."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from asyncflow.cli.shared.units import type_name
from asyncflow.ir import CHAIN, Graph, Op, Resource, TensorType, Value
from asyncflow.ops.registry import Form, Trait, definition_of, has_trait

# In a function with more ops than this, arithmetic on sizes would bury the dataflow, so it is left out.
MAX_OPS_WITH_SIZES = 40
# Beyond this many boxes, each one stands for a run of ops.
MAX_BOXES = 1000

# From the plainest to the most notable.
KINDS = ("compute", "input", "result", "control", "state", "kernel")


class Source(NamedTuple):
    box: "Box"
    is_chain: bool


@dataclass(eq=False)
class Box:
    kind: str
    title: str
    lines: list[str]
    tooltip: str = ""
    sources: list[Source] = field(default_factory=list)


class Step(NamedTuple):
    box: Box
    reads: Sequence[Value]
    gives: Sequence[Value]


class Panel(NamedTuple):
    """A function to draw, with names for its first parameters and results."""

    title: str
    graph: Graph
    inputs: Sequence[str] = ()
    results: Sequence[str] = ()


def boxes_of(panel: Panel, titles: Mapping[Graph, str]) -> tuple[list[Box], str]:
    """The boxes, each after its sources, and a note of what they leave out."""
    graph = panel.graph
    hidden, notes = _hidden_ops(graph), []
    if hidden:
        notes.append(f"constants and arithmetic on sizes have no box ({len(hidden):,} in all)")
    constants = {op.result: op.attributes["value"] for op in hidden if op.name == "constant"}
    steps = [
        *(Step(box, (), [value]) for box, value in _ends("input", graph.parameters, panel.inputs)),
        *(
            Step(_op_box(op, constants, titles), op.inputs, op.results)
            for op in graph.ops
            if op not in hidden
        ),
        *(Step(box, [value], ()) for box, value in _ends("result", graph.results, panel.results)),
    ]
    run = math.ceil(len(steps) / MAX_BOXES)
    if run > 1:
        notes.append(f"each box is {run} consecutive ops")
        steps = [_merged(steps[at : at + run]) for at in range(0, len(steps), run)]
    givers: dict[Value, Box] = {}
    for box, reads, gives in steps:
        sources = (Source(givers[value], value.type == CHAIN) for value in reads if value in givers)
        box.sources = list(dict.fromkeys(sources))
        givers.update(dict.fromkeys(gives, box))
    return [step.box for step in steps], "; ".join(notes)


def _hidden_ops(graph: Graph) -> set[Op]:
    results = set(graph.results)
    hide_sizes = len(graph.ops) > MAX_OPS_WITH_SIZES
    hidden: set[Op] = set()
    unseen: set[Value] = set()
    for op in graph.ops:
        if definition_of(op).is_pure and results.isdisjoint(op.results):
            from_sizes = has_trait(op, Trait.READS_SHAPE) or unseen.issuperset(op.inputs)
            if op.name == "constant" or (hide_sizes and from_sizes and all(map(_is_small, op.results))):
                hidden.add(op)
                unseen.update(op.results)
    return hidden


def _is_small(value: Value) -> bool:
    return value.sizes is not None or (isinstance(value.type, TensorType) and value.type.shape == ())


def _ends(kind: str, values: Sequence[Value], names: Sequence[str]) -> Iterator[tuple[Box, Value]]:
    for at, value in enumerate(values):
        unnamed = "effects" if value.type == CHAIN else f"{kind} {at}"
        yield Box(kind, names[at] if at < len(names) else unnamed, [type_name(value.type)]), value


def _op_box(op: Op, constants: Mapping[Value, Any], titles: Mapping[Graph, str]) -> Box:
    definition = definition_of(op)
    kind, title = "compute", op.name
    if definition.form is Form.PYTHON:
        kind, title = "kernel", op.attributes["kernel"]
    elif definition.effects is not None:
        kind = "state"
    elif definition.form is not Form.KERNEL or has_trait(op, Trait.ONLY_WAITS):
        kind = "control"
    lines = [type_name(value.type) for value in op.results if value.type != CHAIN][:3]
    lines += [
        f"of {item.name}" for item in op.attributes.values() if isinstance(item, Resource) and item.name
    ]
    known = [_constant(constants[value]) for value in op.operands if value in constants]
    for word, items in (("with", known), ("runs", [titles[graph] for graph in op.graphs if graph in titles])):
        if items:
            lines.append(f"{word} {', '.join(items)}")
    if op.device:
        lines.append(f"on {op.device}")
    settings = [f"{name} = {value!r:.80}" for name, value in op.attributes.items() if _is_plain(value)]
    return Box(kind, title, lines, "\n".join([*settings, *([str(op.location)] if op.location else [])]))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | bytes | np.dtype)


def _constant(array: Any) -> str:
    if array.ndim:
        return str(TensorType(array.shape, array.dtype))
    return f"{array.item():.4g}" if isinstance(array.item(), float) else str(array.item())


def _merged(steps: Sequence[Step]) -> Step:
    counts = [
        f"{count} × {title}" for title, count in Counter(step.box.title for step in steps).most_common()
    ]
    kind = max((step.box.kind for step in steps), key=KINDS.index)
    return Step(
        Box(kind, f"{len(steps)} ops", counts[:3], "\n".join(counts)),
        [value for step in steps for value in step.reads],
        [value for step in steps for value in step.gives],
    )
