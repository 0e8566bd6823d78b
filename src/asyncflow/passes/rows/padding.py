"""Ragged rows laid out in a grid: a fixed number of columns, or as many as the longest row has items.

The first is one result for each row. The second depends on the other rows, but only in its padding, whose
value is followed through elementwise ops. If that has become zero, a sum along the row doesn't see it.
"""

from dataclasses import replace

import numpy as np

from asyncflow.ir import Op, Value
from asyncflow.ops.registry import Trait, definition_of
from asyncflow.passes.rows.facts import BATCH, Fact, Kind, Role, is_longest_row, items_of_longest, longest_row
from asyncflow.passes.rows.ragged import in_role, is_per_item, is_row_number, numbers, rule
from asyncflow.passes.rows.spans import at_most, span_of


@rule("iota")
def _across(op: Op, count: Fact) -> Fact | None:
    (size,) = numbers(count)
    if size is None or not is_longest_row(size):
        return None
    return Fact(op.result, Kind.RAGGED, role=Role.ACROSS, items=items_of_longest(size))


def _columns(columns: Fact, of: Fact) -> tuple[Value | None] | None:
    """What tells one choice of columns from another, if this is one, and `of` has one number for each row."""
    if of.value.shape != (BATCH, 1) or columns.value.ndim != 1:
        return None
    if columns.role is Role.ACROSS:
        return (None,) if columns.items == of.items else None
    return (columns.value,) if columns.kind is Kind.SHARED and at_most(0, span_of(columns)[0]) else None


@rule("less")
def _inside(op: Op, columns: Fact, lengths: Fact) -> Fact | None:
    if lengths.role is not Role.LENGTHS or (chosen := _columns(columns, lengths)) is None:
        return None
    inside = in_role(Role.INSIDE, op, lengths, source=chosen[0])
    return inside if chosen[0] is None else replace(inside, kind=Kind.ROWS)


@rule("add")
def _cells(op: Op, a: Fact, b: Fact) -> Fact | None:
    if a.role is Role.STARTS and (chosen := _columns(b, a)) is not None:
        return in_role(Role.CELLS, op, a, source=chosen[0])
    if (a.role, b.role, a.items, a.value.shape) == (Role.ROW_ORDER, Role.PLACES, b.items, b.value.shape):
        return in_role(Role.ORDER, op, a)
    return None


@rule("where")
def _cells_or_padding(op: Op, inside: Fact, cells: Fact, outside: Fact) -> Fact | None:
    if (inside.role, inside.value.ndim) != (Role.INSIDE, 2):
        return None
    if (cells.role, cells.items, cells.source) != (Role.CELLS, inside.items, inside.source):
        return None
    if numbers(outside) not in ((-1,), (cells.items,)):
        return None
    return in_role(Role.CELLS_OR_END, op, cells, source=cells.source, shift=-(numbers(outside) == (-1,)))


@rule("take")
def _laid_out(op: Op, x: Fact, index: Fact) -> Fact | None:
    if op.attributes["axis"] % x.value.ndim or x.items != index.items:
        return None
    if (x.role, index.role, x.value.ndim) == (Role.ROW_GRID, Role.TRUE_CELLS, 1):
        return in_role(Role.OWNERS, op, x)
    if (x.role, index.role) != (Role.EXTENDED, Role.CELLS_OR_END) or x.fill is None:
        return None
    if index.source is not None:
        return Fact(op.result, Kind.ROWS)
    return in_role(Role.GRID, op, x, fill=x.fill[None, [index.shift]])


@rule("scatter")
def _scattered(op: Op, x: Fact, updates: Fact, *indices: Fact) -> Fact | None:
    roles = [x.role, *(index.role for index in indices)]
    if roles != [Role.FILLED, Role.OWNERS, Role.PLACES] or x.fill is None:
        return None
    owners, places = indices
    fits = x.value.shape == (BATCH, longest_row(owners)) and (owners.shift, owners.value.ndim) == (0, 1)
    if not (fits and is_per_item(updates, 1, owners) and is_per_item(places, 1, owners)):
        return None
    return in_role(Role.GRID, op, owners, fill=x.fill[None, None])


# TensorFlow checks that a sparse tensor's cells are in order: `row * width + place` must rise.
@rule("multiply")
def _row_order(op: Op, owners: Fact, width: Fact) -> Fact | None:
    fits = owners.role is Role.OWNERS and numbers(width) == (longest_row(owners),)
    return in_role(Role.ROW_ORDER, op, owners) if fits else None


@rule("greater")
def _rises(op: Op, later: Fact, earlier: Fact) -> Fact | None:
    fits = later.role is earlier.role is Role.ORDER_BUT_ONE and (later.shift, earlier.shift) == (1, 0)
    return in_role(Role.TRUE, op, later) if fits and later.items == earlier.items else None


# It finds each item's row by filling a grid with row numbers, and keeping the cells that are inside a row.
@rule("broadcast_to")
def _row_grid(op: Op, rows: Fact, *sizes: Fact) -> Fact | None:
    if not is_row_number(rows) or rows.value.ndim != 2 or numbers(*sizes) != op.result.shape:
        return None
    if op.result.ndim != 2 or op.result.shape[0] != BATCH or not is_longest_row(op.result.shape[1]):
        return None
    return Fact(op.result, Kind.RAGGED, role=Role.ROW_GRID, items=items_of_longest(op.result.shape[1]))


@rule("reshape")
def _flattened(op: Op, x: Fact, *sizes: Fact) -> Fact | None:
    if x.kind is not Kind.RAGGED or x.role not in (Role.ROW_GRID, Role.INSIDE):
        return None
    cells = BATCH * longest_row(x)
    return in_role(x.role, op, x, (cells,)) if numbers(*sizes) in ((-1,), (cells,)) else None


@rule("argwhere")
def _true_cells(op: Op, x: Fact) -> Fact | None:
    fits = (x.kind, x.role, x.value.ndim) == (Kind.RAGGED, Role.INSIDE, 1)
    return in_role(Role.TRUE_CELLS, op, x, (x.items, 1)) if fits else None


@rule("take", "expand_dims", Trait.ELEMENTWISE)
def _on_each_cell(op: Op, *operands: Fact) -> Fact | None:
    """The op is tried on the padding, which must not make it fail."""
    grids = [fact for fact in operands if fact.role is Role.GRID]
    if not grids or len(op.results) > 1 or not op.result.ranked:
        return None
    if op.name == "take" and (operands[0].role is Role.GRID or op.attributes["axis"] != 0):
        return None
    aligned = op.name in ("take", "expand_dims") or all(fact.value.ndim == op.result.ndim for fact in grids)
    samples = [fact.fill if fact.role is Role.GRID else fact.value.constant for fact in operands]
    if not aligned or any(x is None for x in samples) or len({fact.items for fact in grids}) > 1:
        return None
    try:
        fill = np.asarray(definition_of(op).compute(samples, op.attributes))
    except Exception:
        return None
    fits = fill.shape[:2] == (1, 1) and op.result.shape[:2] == grids[0].value.shape[:2]
    return in_role(Role.GRID, op, grids[0], fill=fill) if fits else None


@rule("reduce_sum", "reduce_any")
def _along_the_row(op: Op, x: Fact) -> Fact | None:
    if x.role is not Role.GRID or x.fill is None or x.fill.any() or op.attributes["axes"] is None:
        return None
    axes = {axis % x.value.ndim for axis in op.attributes["axes"]}
    return Fact(op.result, Kind.ROWS) if 1 in axes and 0 not in axes else None
