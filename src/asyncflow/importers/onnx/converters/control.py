"""If, Loop and Scan."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import FormatError
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import Tracing, current_tracing
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype, integer, is_constant, scalar
from asyncflow.importers.onnx.cases import MISFITS, choose
from asyncflow.importers.onnx.converters.sequences import held, is_optional, optional
from asyncflow.importers.onnx.graphs import Subgraph
from asyncflow.importers.onnx.registry import converts
from asyncflow.importers.onnx.values import Items, moved, part, runnable
from asyncflow.ir import SequenceType
from asyncflow.ops.flow import sequences
from asyncflow.ops.rules import require

Ints = tuple[int, ...]


@converts("If")
def branch(condition: Any, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    if is_constant(condition):
        return then_branch() if scalar(condition) else else_branch()
    return list(choose(astype(scalar(condition), np.int64), [else_branch, then_branch]))


@converts("Loop")
def loop(limit: Any = None, condition: Any = None, *initial: Any, body: Subgraph) -> Any:
    limit = ops.END if limit is None else integer(limit)
    # A body may declare its counter and its condition as vectors of one.
    ranks = [len(value.type.tensor_type.shape.dim) for value in body.graph.input[:2]]
    require(len(ranks) == 2, "its body must take the iteration number and the condition")

    def run(at: Any, state: Sequence[Any]) -> list[Any]:
        counters = astype(at, np.int64), np.array(True)
        return body(*(ops.reshape(x, 1) if rank else x for x, rank in zip(counters, ranks)), *state)

    unwrapped: set[int] = set()

    def step(at: Any, *state: Any) -> tuple[Any, Any, Any]:
        again, *results = map(runnable, run(at, state))
        for index, (before, after) in enumerate(zip(state, results)):
            if is_optional(before) and not is_optional(after):
                results[index] = optional(after)
                unwrapped.add(index)
        return scalar(again) & (at + 1 < limit), (at + 1, *results[: len(state)]), results[len(state) :]

    go = limit > 0 if condition is None else scalar(condition) & (limit > 0)
    (_, *state), outputs = control.loop(go, step, (0, *_typed(initial, run)), 1)
    return [*(held(value) if at in unwrapped else value for at, value in enumerate(state)), *outputs]


def _typed(initial: Sequence[Any], run: Callable[[Any, Sequence[Any]], list[Any]]) -> list[Any]:
    """The first state. An empty sequence takes the type of the items that a trial of the body adds."""
    state = [runnable(value) for value in initial]
    empty = [at for at, value in enumerate(initial) if isinstance(value, Items) and not value.items]
    if empty:
        with suppress(*MISFITS, FormatError):
            trial = Tracing("trial", current_tracing())
            with trial.active():
                results = run(trial.parameter(type_of(0)), initial)[1:]
                types = [type_of(runnable(result)) for result in results]
            for at in empty:
                if isinstance(type := types[at], SequenceType):
                    state[at] = sequences.sequence(item=type.item, optional=False)
    return state


@converts("Scan", since=9)
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Any:
    require(0 < num_scan_inputs <= len(inputs), f"it can't scan {num_scan_inputs} of {len(inputs)} inputs")
    state, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for at, axis in enumerate(scan_input_axes):
        scanned[at] = moved(scanned[at], axis, 0)
    for at in np.flatnonzero(scan_input_directions).tolist():
        scanned[at] = layers.flipped(scanned[at], 0)
    count = scanned[0].shape[0]
    scanned[1:] = [ops.ensure_shape(x, count, *[-1] * (x.ndim - 1)) for x in scanned[1:]]

    def step(at: Any, *old: Any) -> tuple[Any, Any, Any]:
        results = body(*old, *(ops.take(x, at, axis=0) for x in scanned))
        return at + 1 < count, (at + 1, *results[: len(old)]), results[len(old) :]

    (_, *last), outputs = control.loop(count > 0, step, (0, *state), 1, trips=count)
    for at in np.flatnonzero(scan_output_directions).tolist():
        outputs[at] = layers.flipped(outputs[at], 0)
    for at, axis in enumerate(scan_output_axes):
        outputs[at] = moved(outputs[at], 0, axis) if axis else outputs[at]
    return [*last, *outputs]


@converts("Scan", since=8)
def batched_scan(
    lengths: Any, *inputs: Any, body: Subgraph, num_scan_inputs: int, directions: Ints = ()
) -> Any:
    """The first version scans each row of a batch, up to a length of its own."""
    carried, longest = len(inputs) - num_scan_inputs, inputs[-1].shape[1]

    def scan_row(row: list[Any]) -> list[Any]:
        length = longest if lengths is None else row.pop()
        cut = [*row[:carried], *(part(x, 0, length, 0) for x in row[carried:])]
        results = scan(*cut, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        filled = (
            ops.pad(x, np.zeros((), x.dtype), 0, longest - length, *[0, 0] * (x.ndim - 1), mode="constant")
            for x in results[carried:]
        )
        return [*results[:carried], *filled]

    return control.map_rows(scan_row, [*inputs] if lengths is None else [*inputs, lengths], 1)
