"""Follows the rows through a graph without calls, inferring its types again on the way.

The arguments' first size is replaced by `BATCH`, so each type then shows how it depends on the batch. Every
op gets the first rule that knows it, from the most particular to its own `rows`, and one that none knows ends
the proof. A branch or a loop must be steered by values that all rows share. A branch's facts are `joined`,
and a loop's body is walked again until its state's facts stop changing: `joined` only ever forgets, so they
do. Two loops are known by their form instead: `af.map` over the rows, and that of `Tokenizer.map`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from asyncflow import ops
from asyncflow.ir import INT64, Dim, Graph, Op, SequenceType, Size, TensorType, Value, dims, tensor
from asyncflow.ir.graph import makers_of, symbols_in
from asyncflow.ir.types import map_dims
from asyncflow.ops.builder import RULE_ERRORS, infer_results
from asyncflow.ops.flow import sequences
from asyncflow.ops.flow.control import chosen_branch
from asyncflow.ops.registry import Form, definition_of, effects_of
from asyncflow.passes.rows.facts import (
    BATCH,
    COUNTS,
    CURSOR,
    MIXES,
    NO_RULE,
    Fact,
    Kind,
    Role,
    Unproved,
    joined,
    size_fact,
)
from asyncflow.passes.rows.groups import GROUP_OPS, group_fact, group_loop
from asyncflow.passes.rows.kernels import kernel_facts, takes_one_row
from asyncflow.passes.rows.lists import list_facts
from asyncflow.passes.rows.spans import number_of, settled_fact, with_span

# These fail with their other operands, or if those are false, and hand on only this many.
_WAITS = {"join": 0, "check": 0, "check_reporting": 0, "after": 1, "ensure": 1}


class Walk:
    def __init__(self) -> None:
        # Symbols for the sizes that differ between the items of a sequence.
        self._ragged: set[Dim] = set()
        self._in_row_loop = False

    def graph(self, graph: Graph, arguments: Sequence[Fact]) -> list[Fact]:
        known = self._facts(graph, arguments)
        return [known[result] for result in graph.results]

    def _facts(self, graph: Graph, arguments: Sequence[Fact]) -> dict[Value, Fact]:
        known = dict(zip(graph.parameters, arguments))
        for op in graph.ops:
            try:
                known.update(zip(op.results, self._op(op, [known[operand] for operand in op.operands])))
            except Unproved as failure:
                failure.op = failure.op or op
                raise
            except RULE_ERRORS as error:
                raise Unproved(f"doesn't fit a batch of any size: {error}", op) from error
        return known

    def _op(self, op: Op, operands: list[Fact]) -> list[Fact]:
        form = definition_of(op).form
        if form is Form.RECOVER:
            if operands[0].exposed:
                raise Unproved("would give the default to every row when one of them fails")
            return [joined(operands[0], operands[1], set(), self._ragged)]
        if form is Form.SWITCH:
            return _exposed(self._switch(op, operands[0], operands[1:]), operands[0].exposed)
        if form is Form.LOOP:
            return self._loop(op, operands[0], operands[1:])
        if effects_of(op).writes:
            raise Unproved("has an effect, which would happen once for each batch")
        once_per_row = self._in_row_loop and all(fact.kind is Kind.SHARED for fact in operands)
        if form is Form.PYTHON and not (op.attributes["per_row"] or once_per_row):
            raise Unproved(f"calls the kernel '{op.attributes['kernel']}', which is not declared per_row")
        if form not in (Form.KERNEL, Form.PYTHON):
            raise Unproved(NO_RULE)
        op = _retyped(op, operands)
        harmless = definition_of(op) in (ops.dim, ops.shape) or takes_one_row(op, operands)
        exposed = any(fact.exposed or (fact.has_rows and not harmless) for fact in operands)
        return _exposed([with_span(op, operands, fact) for fact in self._kernel(op, operands)], exposed)

    def _kernel(self, op: Op, operands: list[Fact]) -> list[Fact]:
        if op.name in _WAITS:
            kept = _WAITS[op.name]
            tested = [] if op.name in ("join", "after") else operands[kept:]
            if not all(map(_tests_each_row, tested)):
                raise Unproved("tests the number of rows")
            return operands[:1] if kept else [Fact(op.result)]
        if op.name in GROUP_OPS and any(fact.kind is not Kind.SHARED for fact in operands):
            return [group_fact(op, operands)]
        if any(fact.kind in (Kind.GROUPS, Kind.GROUPED) for fact in operands):
            raise Unproved(MIXES)
        if (found := self._sequence(op, operands)) is not None:
            return [found]
        if all(fact.kind is Kind.SHARED for fact in operands):
            return [Fact(result) for result in op.results]
        if not all(isinstance(value.type, TensorType) for value in (*op.operands, *op.results)):
            raise Unproved(NO_RULE)
        if (settled := settled_fact(op, operands)) is not None:
            return [settled]
        return list_facts(op, operands) or kernel_facts(op, operands)

    def _sequence(self, op: Op, operands: list[Fact]) -> Fact | None:
        """For an op on sequences whose length and order the rows don't affect."""
        definition = definition_of(op)
        if definition is sequences.sequence:
            return self._holding(op.result, operands)
        if definition is sequences.sequence_unstack and operands[0].value.ranked:
            x = operands[0]
            if x.kind is not Kind.SHARED and not (x.kind is Kind.ROWS and x.axis > 0):
                return None
            item = Value(tensor(x.value.shape[1:], x.value.dtype))
            return self._holding(op.result, [Fact(item, x.kind, max(x.axis - 1, 0), x.outer)])
        if definition is sequences.sequence_length:
            return Fact(op.result)
        if not operands or not (operands[0].empty or operands[0].item):
            return None
        items = [] if operands[0].item is None else [operands[0].item]
        if definition is sequences.sequence_stack and items:
            return _stacked(self._one_of(items[0]), dims.symbol())
        if len(operands) < 2 or operands[1].kind is not Kind.SHARED:
            return None
        if definition in (sequences.sequence_set, sequences.sequence_insert, sequences.sequence_erase):
            return self._holding(op.result, items + operands[2:])
        return self._one_of(items[0]) if definition is sequences.sequence_get and items else None

    def _holding(self, sequence: Value, items: list[Fact]) -> Fact:
        if not items:
            return Fact(sequence, empty=True)
        item = reduce(lambda a, b: joined(a, b, self._ragged, self._ragged), items).plain
        if item.kind not in (Kind.SHARED, Kind.ROWS):
            raise Unproved(COUNTS)
        return Fact(sequence, item.kind, item=item)

    def _one_of(self, item: Fact) -> Fact:
        type = map_dims(item.value.type, lambda size: None if size in self._ragged else size)
        return replace(item, value=Value(type))

    def _switch(self, op: Op, index: Fact, arguments: list[Fact]) -> list[Fact]:
        _require_shared(index, "chooses a branch for the whole batch")
        branches = op.attributes["branches"]
        if index.value.constant is not None:
            branches = [chosen_branch(branches, index.value.constant)]
        outcomes = zip(*(self.graph(branch, arguments) for branch in branches))
        return [reduce(lambda a, b: joined(a, b, set(), self._ragged), column) for column in outcomes]

    def _loop(self, op: Op, go: Fact, arguments: list[Fact]) -> list[Fact]:
        body, carried = op.attributes["body"], op.attributes["carried"]
        if found := self._row_loop(op, go, arguments) or group_loop(op, go, arguments, self._facts):
            return found
        state, free = arguments[:carried], set[Dim]()
        while True:
            again, *results = self.graph(body, state + arguments[carried:])
            for flag in (go, again):
                _require_shared(flag, "decides for the whole batch how often to repeat")
            wider = [joined(old, new, free, self._ragged) for old, new in zip(state, results)]
            if all(old is new for old, new in zip(state, wider)):
                break
            state = wider
        trips = dims.symbol()
        found = [_renamed(fact, free) for fact in state] + [_stacked(x, trips) for x in results[carried:]]
        return _exposed(found, go.exposed or again.exposed)

    def _row_loop(self, op: Op, go: Fact, arguments: list[Fact]) -> list[Fact] | None:
        """For a loop that `af.map` makes over the rows: its only state counts from 0 to their number."""
        body = op.attributes["body"]
        test = makers_of(body).get(body.results[0])
        if op.attributes["carried"] != 1 or test is None or test.name != "less" or self._in_row_loop:
            return None
        first, limit = arguments[0].value, test.operands[1]
        starts = first.type == TensorType((), INT64) and (number_of(go.value), number_of(first)) == (1, 0)
        if not starts or number_of(limit) != BATCH:
            return None
        self._in_row_loop = True
        known = self._facts(body, [size_fact(first, CURSOR), *arguments[1:]])
        self._in_row_loop = False
        if any(number_of(known[value].value) != CURSOR + 1 for value in (test.operands[0], body.results[1])):
            raise Unproved("decides for the whole batch how often to repeat")
        settled = symbols_in(*(fact.value for fact in arguments))
        found = [size_fact(first, BATCH)]
        for row in (known[value] for value in body.results[2:]):
            _require_shared(row, "gives each row something of the others")
            if not row.value.ranked or not symbols_in(row.value) <= settled:
                raise Unproved("stacks results whose sizes may differ between rows")
            stacked = Value(tensor([BATCH, *row.value.shape], row.value.dtype))
            found.append(Fact(stacked, Kind.ROWS, exposed=True))
        return found


def _retyped(op: Op, operands: Sequence[Fact]) -> Op:
    values = tuple(fact.value for fact in operands)
    results = infer_results(definition_of(op), values, op.attributes)
    for result in results:
        if result.sizes is not None and all(isinstance(size, int) for size in result.sizes.flat):
            result.constant = result.sizes.astype(result.dtype)
    return Op(op.name, values, op.attributes, results, op.location)


def _tests_each_row(test: Fact) -> bool:
    if test.role is Role.GRID:
        return test.fill is not None and test.fill.dtype == bool and bool(test.fill.all())
    return test.kind in (Kind.SHARED, Kind.ROWS, Kind.ALL_ROWS) or test.role in (Role.ITEMS, Role.TRUE)


def _exposed(facts: list[Fact], exposed: bool) -> list[Fact]:
    return [replace(fact, exposed=True) for fact in facts] if exposed else facts


def _require_shared(fact: Fact, reason: str) -> None:
    if fact.kind is not Kind.SHARED:
        raise Unproved(reason)


def _renamed(fact: Fact, free: set[Dim]) -> Fact:
    """A loop's last state. The sizes that varied are not those of any one iteration."""
    if isinstance(fact.value.type, SequenceType) or free.isdisjoint(symbols_in(fact.value)):
        return fact
    return replace(fact, value=Value(map_dims(fact.value.type, lambda size: None if size in free else size)))


def _stacked(item: Fact, count: Size) -> Fact:
    if item.kind not in (Kind.SHARED, Kind.ROWS):
        raise Unproved(COUNTS)
    shape = item.value.tensor.shape
    value = Value(tensor(None if shape is None else [count, *shape], item.value.dtype))
    return Fact(value, item.kind, item.axis + item.has_rows, item.outer, exposed=item.exposed)
