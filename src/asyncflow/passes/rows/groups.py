"""The loop that `Tokenizer.map` makes, over groups of rows.

Which rows share a group depends on the batch, but a row's padded tokens don't. So the body is proved as if
its group were the batch, and may see nothing else that has rows. The loop must visit each group once and in
order, and keep each group's results at its number.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from asyncflow.ir import INT64, Graph, Op, TensorType, Value, dims, tensor
from asyncflow.ir.graph import makers_of, symbols_in
from asyncflow.ops.rules import scalar_of
from asyncflow.passes.rows.facts import BATCH, MIXES, Fact, Kind, Unproved

GROUP_OPS = ("group_tokens", "ungroup")


def group_fact(op: Op, operands: Sequence[Fact]) -> Fact:
    first = operands[0]
    if op.name == "group_tokens" and first.kind is Kind.ROWS:
        return Fact(op.result, Kind.GROUPS, outer=first.outer, source=first.value)
    if first.kind is Kind.GROUPED and first.item is not None and first.source is operands[1].value:
        shape = (operands[1].value.shape[0], *first.item.value.shape[1:])
        return Fact(Value(tensor(shape, op.result.dtype)), Kind.ROWS, outer=operands[1].outer, exposed=True)
    raise Unproved(MIXES)


def group_loop(
    op: Op, go: Fact, arguments: list[Fact], facts_of: Callable[[Graph, list[Fact]], dict[Value, Fact]]
) -> list[Fact] | None:
    """None if it is not such a loop."""
    body, carried = op.attributes["body"], op.attributes["carried"]
    taking = (makers := makers_of(body)).get(body.results[0])
    if taking is None or taking.name != "tokens_of_group":
        return None
    given = dict(zip(body.parameters, arguments))
    rows, groups = (given.get(value) for value in taking.operands[:2])
    if rows is None or groups is None or groups.kind is not Kind.GROUPS:
        return None
    steps = [makers.get(result) for result in body.results[1:]]
    if groups.source is not rows.value or not _visits_each_group(op, go, arguments, taking, steps):
        raise Unproved(MIXES)

    kept = [step.operands[2] for step in steps[1:] if step is not None]
    outside = [each for each in body.parameters[carried:] if given[each].kind is Kind.SHARED]
    inner_ops = [inner for inner in body.ops if inner is not taking and inner not in steps]
    tokens, seen = taking.results[:3], {*outside, *taking.results[:3]}
    for inner in inner_ops:
        if not seen.issuperset(inner.operands):
            raise Unproved("uses the rows of the whole batch inside Tokenizer.map's function", inner)
        seen.update(inner.results)
    if not seen.issuperset(kept):
        raise Unproved(MIXES)

    type, settled = tensor([BATCH, dims.symbol()], INT64), symbols_in(*(fact.value for fact in arguments))
    known = facts_of(
        Graph(body.name, (*tokens, *outside), tuple(inner_ops), ()),
        [*(Fact(Value(type), Kind.ROWS) for _ in tokens), *(given[each] for each in outside)],
    )
    found = [Fact(op.results[0], Kind.MIXED)]
    for result, value in zip(op.results[1:], kept):
        item = known[value]
        if (item.kind, item.axis) != (Kind.ROWS, 0) or item.row_size != BATCH:
            raise Unproved("gives a result that doesn't have one row for each text", makers.get(value))
        if not symbols_in(item.value) <= settled:
            raise Unproved("gives a result whose sizes may differ between groups", makers.get(value))
        found.append(Fact(result, Kind.GROUPED, item=item, source=groups.value))
    return [replace(fact, exposed=True) for fact in found]


def _visits_each_group(op: Op, go: Fact, arguments: list[Fact], taking: Op, steps: list[Op | None]) -> bool:
    number, *pieces = op.attributes["body"].parameters[: op.attributes["carried"]] or (None,)
    if number is None or len(steps) != 1 + len(pieces) or taking.operands[2] is not number:
        return False
    counting, first = steps[0], arguments[0].value
    starts = go.value.constant is not None and go.value.constant and first.type == TensorType((), INT64)
    if not starts or scalar_of(first) != 0 or counting is None or counting.name != "add":
        return False
    return (
        counting.operands[0] is number
        and scalar_of(counting.operands[1]) == 1
        and all(fact.empty for fact in arguments[1 : 1 + len(pieces)])
        and all(
            step is not None and step.name == "sequence_insert" and step.operands[:2] == (piece, number)
            for step, piece in zip(steps[1:], pieces)
        )
    )
