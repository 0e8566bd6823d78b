"""Rows of varying length, held as one list of items.

An op such as `text_split` gives every row's items one after another, and each row's count. Importers then
work with sums of those counts, and with each item's row and place. Such arrays know of the whole batch, so
each has a `Role` that says exactly what it holds, and may be used only by a rule here. The rules lead back to
one result for each row: a sum over the row's items, or its first few items.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from asyncflow import ops
from asyncflow.ir import INT64, Array, Op, Shape, Size, Value, tensor
from asyncflow.ir.graph import symbols_in
from asyncflow.ops.rules import with_axis
from asyncflow.passes.rows.facts import (
    BATCH,
    Fact,
    Kind,
    Role,
    Unproved,
    is_count_of_items,
    is_longest_row,
    longest_row,
    new_items,
    size_fact,
    varies,
)
from asyncflow.passes.rows.spans import at_most, keeps_integers, number_of

Rule = Callable[..., Fact | None]
# An op's results that hold items are followed by one that holds each row's count of them.
LIST_MAKERS = ("text_split", "text_split_any", "text_tokens", "decode_text", "parse_examples", "text_ngrams")
ITEM_ROLES = (Role.ITEMS, Role.PLACES)
RULES: dict[str | ops.Trait, list[Rule]] = {}


def rule(*kinds: str | ops.Trait) -> Callable[[Rule], Rule]:
    """It takes the op and its operands' facts, and gives None if it doesn't apply."""

    def register(function: Rule) -> Rule:
        for kind in kinds:
            RULES.setdefault(kind, []).append(function)
        return function

    return register


def in_role(role: Role, op: Op, of: Fact, shape: Shape | None = None, **more: Any) -> Fact:
    """The op's result in a role, for the list that `of` belongs to."""
    value = op.result if shape is None else Value(tensor(shape, op.result.dtype))
    return Fact(value, Kind.ROWS if role is Role.LENGTHS else Kind.RAGGED, role=role, items=of.items, **more)


def numbers(*facts: Fact) -> tuple[Size | None, ...]:
    return tuple(number_of(fact.value) for fact in facts)


def is_row_number(fact: Fact) -> bool:
    return fact.kind is Kind.POSITIONS and fact.extent == BATCH and _is_column(fact.value.shape, BATCH)


def _is_column(shape: Shape, size: Size) -> bool:
    return shape[:1] == (size,) and all(other == 1 for other in shape[1:])


def made_lists(op: Op, operands: Sequence[Fact]) -> list[Fact] | None:
    first, *others = operands
    if op.name == "text_ngrams":
        # With padding, an empty row has runs only if another row has words.
        fits = (first.role, others[0].role, op.attributes["padding"]) == (Role.ITEMS, Role.SPLITS, 0)
        if not fits or first.items != others[0].items or first.value.ndim != 1:
            return None
        rows: Shape = (BATCH,)
    elif first.kind is Kind.ROWS and all(fact.kind is Kind.SHARED for fact in others):
        if not _is_column(rows := first.value.shape, BATCH):
            return None
    else:
        return None
    found: list[Fact] = []
    items = None
    for result in op.results:
        if result.ndim == 1 and result.shape[0] != BATCH and not (items and result is op.results[-1]):
            items = items or new_items()
            value = Value(tensor([items], result.dtype))
            found.append(Fact(value, Kind.RAGGED, role=Role.ITEMS, items=items))
        elif items is not None:
            found.append(Fact(Value(tensor(rows, INT64)), Kind.ROWS, role=Role.LENGTHS, items=items))
            items = None
        elif symbols_in(result) <= symbols_in(*op.operands):
            found.append(Fact(result, Kind.ROWS))
        else:
            raise Unproved("pads each row to the longest in the batch")
    return found


@rule("cast", "reshape", "expand_dims", "squeeze", "broadcast_to", "ensure_shape")
def _same_elements(op: Op, x: Fact, *sizes: Fact) -> Fact | None:
    """Only axes of size 1 come or go, and those after the first."""
    keeps = (Role.LENGTHS, Role.STARTS, Role.ENDS, Role.SPLITS, Role.OWNERS, Role.ACROSS, Role.TRUE_CELLS)
    if x.role not in (*keeps, *ITEM_ROLES) or not keeps_integers(op) or not op.result.ranked:
        return None
    if any(fact.kind not in (Kind.SHARED, Kind.SIZES) for fact in sizes):
        return None
    old, new = x.value.shape, op.result.shape
    if op.name == "ensure_shape":
        return x if all(wanted in (-1, size) for wanted, size in zip(numbers(*sizes), old)) else None
    if op.name == "squeeze" and any(old[axis] != 1 for axis in op.attributes["axes"]):
        return None
    if op.name != "cast" and x.role is Role.ACROSS:
        return None
    big = [size for size in old if size != 1]
    fits = old == new if op.name in ("cast", "broadcast_to") else len(big) == 1 and _is_column(new, big[0])
    return replace(x, value=op.result, axis=0) if fits else None


@rule("ragged_indices")
def _pairs(op: Op, lengths: Fact) -> Fact | None:
    return in_role(Role.PAIRS, op, lengths, (lengths.items, 2)) if lengths.role is Role.LENGTHS else None


@rule("cumsum")
def _ends(op: Op, lengths: Fact) -> Fact | None:
    return in_role(Role.ENDS, op, lengths) if (lengths.role, op.result.ndim) == (Role.LENGTHS, 1) else None


@rule("pad")
def _one_more(op: Op, x: Fact, fill: Fact, *widths: Fact) -> Fact | None:
    if op.attributes["mode"] != "constant" or numbers(*widths) not in ((0, 1), (1, 0)):
        return None
    before, (value,) = numbers(*widths) == (1, 0), numbers(fill)
    if x.role is Role.ENDS and before and value == 0:
        return in_role(Role.SPLITS, op, x)
    if x.role is Role.LENGTHS and at_most(value, 0):
        return in_role(Role.SPARE_LENGTHS, op, x, shift=int(before))
    if x.role is Role.ITEMS and fill.kind is Kind.SHARED and op.result.dtype.kind in "iu":
        return Fact(op.result, Kind.PADDED)
    return in_role(Role.OTHER, op, x) if x.role is Role.OWNERS and fill.kind is Kind.SHARED else None


@rule("concatenate")
def _extended(op: Op, *parts: Fact) -> Fact | None:
    if len(parts) != 2 or op.attributes["axis"] % op.result.ndim:
        return None
    first, last = (part.value.constant for part in parts)
    if parts[1].role is Role.ENDS and first is not None and first.tolist() == [0]:
        return in_role(Role.SPLITS, op, parts[1])
    if parts[0].role is Role.ITEMS and last is not None and len(last):
        return in_role(Role.EXTENDED, op, parts[0], fill=last)
    return None


@rule("slice")
def _all_but_one(op: Op, x: Fact, start: Fact, stop: Fact) -> Fact | None:
    step, axis = op.attributes["step"], op.attributes["axis"] % x.value.ndim
    if (x.kind, step, axis) != (Kind.RAGGED, 1, x.axis):
        return None
    shift = {(1, ops.END): 1, (0, -1): 0}.get(numbers(start, stop))  # type: ignore[arg-type]
    if x.role in (Role.SPLITS, Role.ORDER) and shift is not None and x.value.ndim == 1:
        if x.role is Role.ORDER:
            return in_role(Role.ORDER_BUT_ONE, op, x, shift=shift)
        return in_role(Role.ENDS if shift else Role.STARTS, op, x, (BATCH,))
    dropped = 0 if numbers(start, stop) == (0, BATCH) else shift
    if x.role in (Role.SPARE, Role.SPARE_LENGTHS) and x.shift == dropped:
        shape = with_axis(x.value.shape, x.axis, BATCH)
        rows = in_role(Role.LENGTHS, op, x, shape, axis=x.axis)
        return rows if x.role is Role.SPARE_LENGTHS else Fact(rows.value, Kind.ROWS, x.axis)
    return None


@rule("subtract")
def _difference(op: Op, a: Fact, b: Fact) -> Fact | None:
    role = {Role.STARTS: Role.LENGTHS, Role.LENGTHS: Role.STARTS}.get(b.role)
    fits = (a.role, a.items, a.value.shape) == (Role.ENDS, b.items, b.value.shape)
    return in_role(role, op, a) if role and fits else None


@rule("add")
def _next_owner(op: Op, a: Fact, b: Fact) -> Fact | None:
    fits = (a.role, a.shift, *numbers(b)) == (Role.OWNERS, 0, 1)
    return in_role(Role.OWNERS, op, a, shift=1) if fits else None


@rule("take")
def _taken(op: Op, x: Fact, index: Fact) -> Fact | None:
    axis, (number,) = op.attributes["axis"] % x.value.ndim, numbers(index)
    if x.role is Role.PAIRS and axis == 1 and number in (0, 1):
        return in_role(Role.PLACES if number else Role.OWNERS, op, x)
    if (x.kind, x.axis, axis, index.role, index.shift) == (Kind.ROWS, 0, 0, Role.OWNERS, 0):
        return in_role(Role.ITEMS, op, index) if x.row_size == BATCH else None
    if x.value.ndim != 1:
        return None
    if x.role is Role.SPLITS and number == -1 and op.result.dtype.kind == "i":
        return size_fact(op.result, x.items)
    role = {(Role.SPLITS, 0): Role.STARTS, (Role.SPARE_LENGTHS, 0): Role.LENGTHS}.get((x.role, x.shift))
    return in_role(role, op, x) if role and is_row_number(index) else None


@rule("reduce_max")
def _greatest(op: Op, x: Fact) -> Fact | None:
    if op.result.shape != () or x.role not in (Role.SPARE_LENGTHS, Role.LENGTHS, Role.OTHER):
        return None
    return Fact(op.result, Kind.MIXED) if x.role is Role.OTHER else size_fact(op.result, longest_row(x))


@rule("broadcast_to")
def _filled(op: Op, x: Fact, *sizes: Fact) -> Fact | None:
    """One value in every cell, with sizes that only a ragged array has."""
    shape, fill = op.result.shape, x.value.constant
    if x.kind is not Kind.SHARED or x.value.shape != () or None in numbers(*sizes):
        return None
    varying = [size for size in shape if varies(size)]
    if varying == [BATCH]:
        return Fact(op.result, Kind.ROWS, shape.index(BATCH), fill=fill)
    if len(varying) == 1 and is_count_of_items(shape[0]):
        return Fact(op.result, Kind.RAGGED, role=Role.ITEMS, items=shape[0])
    if varying == [BATCH + 1] or (len(varying) == 2 and shape[0] == BATCH and is_longest_row(shape[1])):
        return Fact(op.result, Kind.RAGGED, role=Role.FILLED, fill=fill)
    return None


@rule("scatter")
def _gathered_by_row(op: Op, x: Fact, updates: Fact, *indices: Fact) -> Fact | None:
    """Each item goes to its own row. Within a row, items keep their order."""
    axis = next((at for at, index in enumerate(indices) if index.role is Role.OWNERS), None)
    if axis is None or indices[axis].value.ndim != 1:
        return None
    owners, size = indices[axis], x.value.shape[axis]
    others = [(index, 1) for index in indices if index is not owners]
    others.append((updates, x.value.ndim - len(indices) + 1))
    if not all(is_per_item(fact, rank, owners) for fact, rank in others):
        return None
    if any(map(varies, rest := with_axis(x.value.shape, axis))):
        return None
    counts = op.attributes["combine"] == "add" and numbers(updates) == (1,) and _is_zero(x.fill)
    counts = counts and all(each == 1 for each in rest)
    if x.role is Role.FILLED and size == BATCH + 1:
        return in_role(
            Role.SPARE_LENGTHS if counts else Role.SPARE, op, owners, axis=axis, shift=owners.shift
        )
    if (x.kind, x.axis, size, owners.shift) != (Kind.ROWS, axis, BATCH, 0):
        return None
    return in_role(Role.LENGTHS, op, owners, axis=axis) if counts else Fact(op.result, Kind.ROWS, axis)


def is_per_item(fact: Fact, rank: int, of: Fact) -> bool:
    """Whether it has `rank` axes and a slice for each item, or else is the same for all of them."""
    if fact.kind is Kind.SHARED:
        return fact.value.ndim < rank
    return fact.role in ITEM_ROLES and (fact.items, fact.value.ndim) == (of.items, rank)


def _is_zero(fill: Array | None) -> bool:
    return fill is not None and fill.dtype.kind == "i" and not fill.any()


@rule("row_bags")
def _bags(op: Op, table: Fact, ids: Fact, pairs: Fact, count: Fact) -> Fact | None:
    fits = (table.kind, ids.role, pairs.role, *numbers(count)) == (Kind.SHARED, Role.ITEMS, Role.PAIRS, BATCH)
    return Fact(op.result, Kind.ROWS) if fits and ids.items == pairs.items else None


@rule("text_join_groups")
def _joined(op: Op, x: Fact, owners: Fact, count: Fact) -> Fact | None:
    fits = (x.role, owners.role, owners.shift, *numbers(count)) == (Role.ITEMS, Role.OWNERS, 0, BATCH)
    return Fact(op.result, Kind.ROWS) if fits and x.items == owners.items else None
