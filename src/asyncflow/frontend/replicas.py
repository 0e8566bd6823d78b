"""`af.replicate` and its collectives.

Each replica is traced by itself. Their ops are then recorded side by side, and a collective becomes ordinary
ops over all the replicas' operands. So no replica can be left waiting: a failed one fails the collective.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, get_args

import numpy as np

from asyncflow import ops
from asyncflow.backends.names import full_name
from asyncflow.errors import Error, TraceError
from asyncflow.frontend import control, nests
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.calling.python_function import function
from asyncflow.frontend.placing import placed_on
from asyncflow.frontend.trace.recording import Tracing, active_tracing, current_tracing, located, trace_error
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Graph, Op
from asyncflow.ir.graph import op_names
from asyncflow.ops.flow import devices as marks
from asyncflow.ops.flow.checks import ensure
from asyncflow.ops.registry import Form, definition_of
from asyncflow.scopes import setting

_REPLICATING: ContextVar[bool] = ContextVar("replicating", default=False)
_COLLECTIVES = {marks.all_reduce.name, marks.all_gather.name}
_COMBINE = {"sum": np.add, "mean": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}

# For each replica, its values.
Each = list[list[Any]]
# Records a replica's ops. It stops at each that involves the others, and is sent that op's results.
Recording = Generator[tuple[Op, list[Any]], list[Any], list[Any]]


def replicate(f: Callable[..., Any], devices: Sequence[str]) -> Function:
    """A function that runs `f` on each device, over a split of every argument's leading axis.

    The results are concatenated. A scalar argument goes to every replica, and scalar results are stacked.
    """
    if isinstance(devices, str) or not (names := [full_name(name) for name in devices]):
        raise Error(f"af.replicate takes a list of devices, such as ['cuda:0', 'cuda:1'], not {devices!r}")
    replica = f if isinstance(f, Function) else function(f)

    def replicated(*args: Any, **kwargs: Any) -> Any:
        return _replicated(replica, names, (args, kwargs))

    python = getattr(f, "__wrapped__", None) if isinstance(f, Function) else f
    if python is None:
        return function(replicated)
    # Arguments keep their names and defaults, and those that are static stay so.
    return function(functools.wraps(python, updated=())(replicated), static=getattr(f, "_static", ()))


def all_reduce(x: Any, op: str = "sum") -> Any:
    """The sum, prod, min, max or mean of every replica's `x`. Each replica gets the very same bits."""
    if op not in get_args(marks.Reduction):
        raise trace_error(f"af.all_reduce takes one of {get_args(marks.Reduction)}, not {op!r}")

    def reduced(leaf: Any) -> Any:
        if op == "mean" and leaf.dtype.kind in "biu":
            leaf = leaf.astype(np.float64)
        return marks.all_reduce(
            leaf.astype(np.int64) if leaf.dtype == bool and op == "sum" else leaf, reduction=op
        )

    return _collective("all_reduce", reduced, x)


def all_gather(x: Any) -> Any:
    """Every replica's `x`, joined along the leading axis in the order of the devices. Scalars are stacked."""
    return _collective("all_gather", lambda leaf: marks.all_gather(leaf if leaf.ndim else leaf[None])[0], x)


def _collective(name: str, record: Callable[[Any], Any], x: Any) -> Any:
    if not _REPLICATING.get() or current_tracing() is None:
        raise trace_error(f"af.{name} works only in a function that is given to af.replicate")
    leaves, tree = nests.split(x)
    return nests.unflatten(tree, (record(control.constant(leaf)) for leaf in leaves))


def _replicated(replica: Function, names: Sequence[str], arguments: Any) -> Any:
    outer = active_tracing()
    leaves, tree = nests.split(arguments)
    graphs, captured = [], []
    for index in range(len(names)):
        args, kwargs = nests.unflatten(tree, (_share(leaf, index, len(names)) for leaf in leaves))
        tracing = Tracing(f"{outer.builder.name}_replica", outer)
        with setting(_REPLICATING, True), tracing.active(), placed_on(None):
            results, result_tree = nests.split(replica(*args, **kwargs))
            graphs.append(tracing.finish(results))
        captured.append([Tracer(outer, value) for value in tracing.captures])
    columns = zip(*_side_by_side(graphs, captured, names))
    joined = ((np.concatenate if np.ndim(column[0]) else np.stack)(column) for column in columns)
    return nests.unflatten(result_tree, joined)


def _share(leaf: Any, index: int, count: int) -> Any:
    """A replica's rows, as `np.array_split` deals them."""
    if not isinstance(leaf, Tracer | np.ndarray) or not leaf.ndim:
        return leaf
    rows = leaf.shape[0]
    start, stop = (at * (rows // count) + np.minimum(at, rows % count) for at in (index, index + 1))
    return ops.slice_axis(control.constant(leaf), start, stop, axis=0, step=1)


def _side_by_side(graphs: Sequence[Graph], arguments: Each, names: Sequence[str]) -> Each:
    """Records each replica's function up to its next collective, then that for them all, and so on."""
    recordings = [_recording(*each) for each in zip(graphs, arguments, names)]
    answers: Sequence[Any] = [None] * len(names)
    while True:
        stops, ends = [], []
        for recording, answer in zip(recordings, answers):
            try:
                stops.append(recording.send(answer))
            except StopIteration as end:
                ends.append(end.value)
        if not stops:
            return ends
        if ends or len({(op.name, op.attributes.get("reduction")) for op, _ in stops}) > 1:
            raise TraceError("every replica must call the same collectives in the same order")
        with located(stops[0][0].location):
            answers = _together([op for op, _ in stops], [operands for _, operands in stops], names)


def _recording(graph: Graph, arguments: Sequence[Any], name: str) -> Recording:
    values = dict(zip(graph.parameters, arguments))
    for op in graph.ops:
        definition, operands = definition_of(op), [values[operand] for operand in op.operands]
        if _COLLECTIVES.isdisjoint({op.name}.union(*map(op_names, op.graphs))):
            with located(op.location), placed_on(op.device or name):
                results = definition(*operands, **op.attributes)
            results = results if definition.multiple else [results]
        elif definition.form is Form.CALL:
            results = yield from _recording(op.attributes["function"], operands, op.device or name)
        else:
            results = yield op, operands
        values.update(zip(op.results, results))
    return [values[result] for result in graph.results]


def _together(stops: Sequence[Op], operands: Each, names: Sequence[str]) -> Each:
    """The results, for each replica, of a collective, or of a branch or loop that has one inside."""
    op, firsts = stops[0], [control.constant(each[0]) for each in operands]
    if op.name == marks.all_reduce.name:
        with placed_on(names[0]):
            return [[_reduced(firsts, op.attributes["reduction"])]] * len(names)
    if op.name == marks.all_gather.name:
        with placed_on(names[0]):
            whole = np.concatenate(firsts)
        starts = accumulate((part.shape[0] for part in firsts[:-1]), initial=0)
        return [[whole, np.int64(0) + start] for start in starts]
    rest = [each[1:] for each in operands]
    if definition_of(op).form is Form.SWITCH:
        branches = zip(*(each.attributes["branches"] for each in stops))
        bodies = [functools.partial(_side_by_side, graphs, rest, names) for graphs in branches]
        return list(control.switch(_agreed(firsts), bodies))
    return _loop([each.attributes["body"] for each in stops], op, firsts, rest, names)


def _reduced(parts: Sequence[Any], reduction: str) -> Any:
    """In the order of the devices, whichever is ready first."""
    alike = [parts[0], *(ops.ensure_shape(part, *parts[0].shape) for part in parts[1:])]
    total = functools.reduce(_COMBINE[reduction], alike)
    return total / len(parts) if reduction == "mean" else total


def _loop(bodies: Sequence[Graph], op: Op, go: Sequence[Any], arguments: Each, names: Sequence[str]) -> Each:
    """One loop for all the replicas."""
    carried = op.attributes["carried"]

    def step(*states: list[Any]) -> tuple[Any, Any, Any]:
        results = _side_by_side(bodies, [[*s, *a[carried:]] for s, a in zip(states, arguments)], names)
        states = tuple(each[1 : 1 + carried] for each in results)
        return _agreed([each[0] for each in results]), states, [each[1 + carried :] for each in results]

    initial = tuple(each[:carried] for each in arguments)
    states, stacks = control.loop(_agreed(go), step, initial, op.attributes["window"])
    return [[*state, *stack] for state, stack in zip(states, stacks)]


def _agreed(choices: Sequence[Any]) -> Any:
    message = "the replicas disagree on a condition, and there is a collective that only some would reach"
    same = functools.reduce(np.logical_and, (choice == choices[0] for choice in choices))
    return ensure(control.constant(choices[0]), same, message=message)
