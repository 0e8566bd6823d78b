"""Indices that keep each row to itself, as in `x[np.arange(n), columns]`.

Think of an axis as one block for each row. POSITIONS point into their own row's block of an axis of `extent`
places. They may be scaled, which scales the blocks, and an offset may be added if it can't leave the block:
exporters write `x[rows, columns]` as `x.ravel()[rows * width + columns]`.
"""

from collections.abc import Sequence
from dataclasses import replace

from asyncflow import ops
from asyncflow.ir import Op
from asyncflow.ops.registry import definition_of
from asyncflow.passes.rows.facts import NUMBERS, ONE_SIZE, Fact, Kind, Unproved
from asyncflow.passes.rows.spans import at_most, only_size, span_of


def moved_positions(op: Op, operands: Sequence[Fact]) -> Fact:
    """A product or a sum, as a change to the operand that holds the positions."""
    positions, other = operands if operands[0].kind is Kind.POSITIONS else operands[::-1]
    low, high = span_of(other)
    if op.name == "multiply" and other.kind is Kind.SHARED:
        scale = only_size(other.value)
        if scale is not None and at_most(0, scale):
            extent, slack = positions.extent * scale, (positions.slack + 1) * scale - 1
            return replace(positions, extent=extent, slack=slack)
    stays = at_most(0, low) and at_most(high, positions.slack)
    if op.name == "add" and other.kind in (Kind.SHARED, Kind.ROWS) and stays and high is not None:
        return replace(positions, slack=positions.slack - high)
    raise Unproved(NUMBERS)


def indexed_by_position(op: Op, operands: Sequence[Fact]) -> Fact:
    definition, x = definition_of(op), operands[0]
    indices = list(operands[2 if definition is ops.scatter else 1 :])
    first = op.attributes["axis"] % x.value.ndim if definition is ops.take else 0
    own = x.axis - first
    if x.kind is not Kind.ROWS or not 0 <= own < len(indices) or indices[own].kind is not Kind.POSITIONS:
        raise Unproved(NUMBERS)
    positions = indices[own]
    if (x.outer, x.row_size) != (1, positions.extent):
        raise Unproved(NUMBERS)
    indices[own] = replace(positions, kind=Kind.ROWS)
    # Each array, with the place of the rows in it, counted from its end.
    from_end = positions.axis - positions.value.ndim
    aligned = [(index, from_end) for index in indices]
    if definition is ops.scatter:
        aligned.append((operands[1], from_end - (x.value.ndim - len(indices))))
    for fact, at in aligned:
        if fact.kind is Kind.SHARED:
            if -at <= fact.value.ndim and fact.value.shape[at] != 1:
                raise Unproved(ONE_SIZE)
        elif (
            fact.kind is not Kind.ROWS
            or fact.axis - fact.value.ndim != at
            or (fact.outer, fact.row_size) != (positions.outer, positions.row_size)
        ):
            raise Unproved(NUMBERS)
    if definition is ops.scatter:
        return Fact(op.result, Kind.ROWS, x.axis)
    axis = first + max(index.value.ndim for index in indices) + from_end
    return Fact(op.result, Kind.ROWS, axis, positions.outer)
