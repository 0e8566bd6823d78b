"""Finds the updates that could be made where their array lies: those of a loop's state, and of variables.

It only chooses ops that try to. Whether one may is decided as it runs (`ops/flow/ownership.py`), so a choice
that is wrong here costs a copy, and never changes a result.

A loop's state is followed back from each result of its body, through branches and inner loops. If that ends
at the state again, the updates on the way become `write`s and the concatenations `append`s.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from asyncflow import ops
from asyncflow.ir import Dim, Graph, Op, Resource, TensorType, Value, dims
from asyncflow.ir.graph import makers_of
from asyncflow.ops.flow.in_place import PathOp, append, variable_write, write
from asyncflow.ops.registry import Form, Trait, definition_of, effects_of, graph_effects, has_trait
from asyncflow.passes.simplify import without_dead_code

# Native code copies fewer elements than this sooner than Python can start an op.
MIN_WRITTEN_APART = 4096


class _Write(NamedTuple):
    """`x[i, a:b] = v` is traced as views of `x`, an update of the last, and a way back up through each."""

    x: Value
    views: tuple[Op, ...]
    update: Op

    def op(self, definition: ops.OpDef, results: tuple[Value, ...], **attributes: object) -> Op:
        steps = (*self.views, self.update)
        path = tuple(PathOp(definition_of(op), op.attributes, len(op.operands) - 1) for op in steps)
        operands = (self.x, *(operand for op in steps for operand in op.operands[1:]))
        attributes |= {"path": path, "op": self.update.name}
        return Op(definition.name, operands, attributes, results, self.update.location, self.update.device)


def as_write(
    value: Value, makers: Mapping[Value, Op], depth: int = 0, through_rows: bool = False
) -> _Write | None:
    """`through_rows` is for code in which `x[i]` is a view too, as in `x[i][j] = v`."""
    op = makers.get(value)
    if op is None or op.name not in ("scatter", "update_slice", "transpose") or not op.result.ranked:
        return None
    if (op.name != "scatter" or through_rows) and depth <= op.result.ndim * (1 + through_rows):
        inner = as_write(op.operands[op.name != "transpose"], makers, depth + 1, through_rows)
        if inner is not None and (view := makers.get(inner.x)) is not None and _undoes(op, view):
            return _Write(view.operands[0], (view, *inner.views), inner.update)
    return None if op.name == "transpose" else _Write(op.operands[0], (), op)


def _undoes(op: Op, view: Op) -> bool:
    if op.name == view.name == "transpose":
        return all(view.attributes["axes"][axis] == at for at, axis in enumerate(op.attributes["axes"]))
    if view.operands != (op.operands[0], *op.operands[2:]):
        return False
    if (op.name, view.name) == ("scatter", "take"):
        return view.attributes["axis"] == view.operands[1].ndim == 0 and op.attributes["combine"] == "set"
    return (op.name, view.name) == ("update_slice", "slice") and view.attributes == op.attributes


def with_state_in_place(loop: Op, smallest: int = MIN_WRITTEN_APART, appends: bool = True) -> Graph:
    """A lowered loop's body, with `write` and `append` on the way from its state to the next."""
    body, carried = loop.attributes["body"], loop.attributes["carried"]
    state, changes = set(body.parameters[:carried]), dict[Op, Op]()
    for result in body.results[1 : 1 + carried]:
        if isinstance(result.type, TensorType) and result.ranked:
            way = _Way(smallest, appends)
            if not state.isdisjoint(way.back(body, result)):
                changes |= way.changes
                for axis in {op.attributes["axis"] for op in way.changes.values() if op.name == append.name}:
                    way.mark_growing(axis)
    return _changed(body, changes) if changes else body


class _Way:
    """The versions of one array within an iteration."""

    def __init__(self, smallest: int, appends: bool) -> None:
        self._smallest, self._appends = smallest, appends
        self._versions: set[Value] = set()
        self.changes: dict[Op, Op] = {}

    def back(self, graph: Graph, last: Value) -> list[Value]:
        """Follows a result of the graph back, and returns the parameters that it reaches."""
        makers, waiting, seen = makers_of(graph), [last], set[Value]()
        while waiting:
            if (value := waiting.pop()) not in seen and isinstance(value.type, TensorType) and value.ranked:
                seen.add(value)
                waiting += self._earlier(value, makers) if value in makers else []
        self._versions |= seen
        return [value for value in graph.parameters if value in seen]

    def _earlier(self, value: Value, makers: Mapping[Value, Op]) -> Sequence[Value]:
        op = makers[value]
        form, at = definition_of(op).form, op.results.index(value)
        if form is Form.SWITCH:
            reached = [(branch, self.back(branch, branch.results[at])) for branch in op.graphs]
            return [op.operands[1 + each.parameters.index(x)] for each, found in reached for x in found]
        if form is Form.LOOP:
            return op.operands[1 + at : 2 + at] if at < op.attributes["carried"] else []
        if (found := as_write(value, makers)) is not None:
            if isinstance(count := dims.product(value.shape), Dim) or count >= self._smallest:
                self.changes[op] = found.op(write, op.results)
            return [found.x]
        if op.name == "concatenate" and self._appends and all(x.ranked for x in op.operands):
            axis = op.attributes["axis"] % value.ndim
            if isinstance(op.operands[0].shape[axis], Dim):
                self.changes[op] = replace(op, name=append.name, attributes={"axis": axis, "op": op.name})
                return op.operands[:1]
        return op.operands[:1] if has_trait(op, Trait.ALIAS) else []

    def mark_growing(self, axis: int) -> None:
        for value in self._versions:
            if axis < value.ndim and isinstance(value.shape[axis], Dim):
                value.grows = axis


def _changed(graph: Graph, changes: Mapping[Op, Op]) -> Graph:
    def new(op: Op) -> Op:
        if definition_of(op).form is Form.SWITCH:
            return op.with_graphs(_changed(each, changes) for each in op.graphs)
        return changes.get(op, op)

    return without_dead_code(replace(graph, ops=tuple(map(new, graph.ops))))


def with_variables_in_place(graph: Graph) -> Graph:
    """An inlined graph, in which a variable's read, one update of that and its assignment are one op."""
    if not any(isinstance(each, Resource) for each in graph_effects(graph).writes):
        return graph
    makers, uses = makers_of(graph), Counter([*graph.results, *(x for op in graph.ops for x in op.operands)])
    made: dict[Op, list[Op]] = {}
    place = {op: at for at, op in enumerate(graph.ops)}
    # Where each resource was last written, and last touched.
    written, touched = dict[object, int](), dict[object, int]()
    for at, op in enumerate(graph.ops):
        if definition_of(op).form in (Form.SWITCH, Form.LOOP):
            made[op] = [op.with_graphs(map(with_variables_in_place, op.graphs))]
        elif op.name == ops.variable_assign.name and op.attributes["combine"] == "set":
            resource = op.attributes["resource"]
            made |= _assigned_in_place(
                op, makers, uses, place, written.get(resource, -1), touched.get(resource, -1)
            )
        reads, writes = effects_of(op)
        written |= dict.fromkeys(writes, at)
        touched |= dict.fromkeys(reads + writes, at)
    body = tuple(new for op in graph.ops for new in made.get(op, [op]))
    return replace(graph, ops=body) if made else graph


def _assigned_in_place(
    assign: Op,
    makers: Mapping[Value, Op],
    uses: Counter[Value],
    place: Mapping[Op, int],
    written: int,
    touched: int,
) -> dict[Op, list[Op]]:
    """The ops to put in the place of others."""
    (value,), resource = assign.operands, assign.attributes["resource"]
    # After a check, the assignment waits for that.
    gate = makers[value] if value in makers and makers[value].name == ops.after.name else None
    value = value if gate is None else gate.operands[0]
    found = as_write(value, makers)
    read = found and makers.get(found.x)
    if not found or not read or read.name != ops.variable_read.name or place[read] < written:
        return {}
    if read.attributes["resource"] is not resource:
        return {}
    fused = found.op(variable_write, (value,), resource=resource)
    fused.operands = fused.operands[1:]
    if gate is None and touched < place[makers[value]]:
        return {makers[value]: [fused], assign: [replace(assign, name=ops.after.name, attributes={})]}
    if uses[value] > 1:
        return {}
    if gate is None:
        return {assign: [replace(fused, results=assign.results)]}
    first, *others = fused.operands
    held = replace(gate, operands=(first, *gate.operands[1:]), results=(Value(first.type),))
    return {assign: [held, replace(fused, operands=(held.result, *others), results=assign.results)]}
