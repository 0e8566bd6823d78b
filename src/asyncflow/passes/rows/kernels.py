"""What one op does to the rows. Most say so in their `rows` rule; those that take sizes need more."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asyncflow import ops
from asyncflow.ir import Array, Op, Size, Value, dims, tensor
from asyncflow.ir.graph import symbols_in
from asyncflow.ops.arrays import reductions
from asyncflow.ops.registry import definition_of
from asyncflow.ops.rules import broadcast_rows, contents, ints, is_tracked, scalar_of, with_axis
from asyncflow.passes.rows.facts import (
    BATCH,
    COUNTS,
    CURSOR,
    MIXES,
    NO_RULE,
    NUMBERS,
    ONE_SIZE,
    Fact,
    Kind,
    Unproved,
    per_row,
    sizes_fact,
    varies,
    varying_of,
)
from asyncflow.passes.rows.positions import indexed_by_position, moved_positions
from asyncflow.passes.rows.spans import keeps_integers
from asyncflow.passes.rows.summaries import summary_fact

# These keep the values of their first operand, and the rest say where they go.
_MOVES = ops.having(ops.Trait.VIEW)
_RESHAPES = ops.having(ops.Trait.RESHAPE) - {ops.ensure_shape}
_TAKE_SIZES = _MOVES - {ops.transpose} | {reductions.sum_to}


def kernel_facts(op: Op, operands: Sequence[Fact]) -> list[Fact]:
    """`op` has the types of `operands`, and of those at least one is not shared."""
    definition, kinds = definition_of(op), {fact.kind for fact in operands}
    if (summary := summary_fact(op, operands)) is not None:
        return [summary]
    if definition in (ops.dim, ops.shape):
        return [sizes_fact(op.result, np.zeros(ints(op.result.shape), bool))]
    if takes_one_row(op, operands):
        return [Fact(op.result)]
    if Kind.INDEX_TUPLES in kinds:
        return [_index_part(op, operands)]
    if definition is ops.iota and per_row(scalar_of(op.operands[0])) is not None:
        return [Fact(op.result, Kind.POSITIONS, extent=op.result.shape[0])]
    if kinds <= {Kind.SIZES, Kind.SHARED} and all(is_tracked(result.type) for result in op.results):
        return [sizes_fact(result, _varying(op, operands, result)) for result in op.results]
    if Kind.SIZES in kinds:
        _check_sizes(op, operands)
    if not all(value.ranked for value in (*op.operands, *op.results)):
        raise Unproved("has an operand or a result of unknown rank")
    if definition in _RESHAPES and operands[0].has_rows:
        found = [_reshaped(op, operands)]
    elif definition is ops.broadcast_to and not operands[0].has_rows:
        found = [_repeated(op)]
    elif Kind.POSITIONS in kinds and definition in (ops.take, ops.gather, ops.scatter):
        found = [indexed_by_position(op, operands)]
    elif Kind.POSITIONS in kinds and op.name in ("add", "multiply"):
        moved = moved_positions(op, operands)
        (fact,) = by_rule(op, [replace(x, kind=Kind.ROWS) if x.has_rows else x for x in operands])
        found = [replace(fact, kind=Kind.POSITIONS, extent=moved.extent, slack=moved.slack)]
    elif Kind.POSITIONS in kinds and definition is ops.concatenate:
        found = [_index_tuples(op, operands)]
    else:
        found = by_rule(op, operands)
    if any(fact.has_rows for fact in operands[1:]) and definition in _TAKE_SIZES:
        raise Unproved("takes a size or a bound from the rows")
    for fact in found:
        if per_row(fact.row_size) is None or any(map(varies, with_axis(fact.value.shape, fact.axis))):
            raise Unproved(MIXES)
    return found


def takes_one_row(op: Op, operands: Sequence[Fact]) -> bool:
    """Within a loop over the rows, one row is like a value that no other row affects."""
    if definition_of(op) is not ops.take or not _is_indexed_axis(operands[0], op.attributes["axis"]):
        return False
    index = operands[1].value
    return index.tensor.shape == () and scalar_of(index) == CURSOR


def _is_indexed_axis(fact: Fact, axis: int) -> bool:
    return fact.kind is Kind.ROWS and fact.axis == axis % fact.value.ndim and fact.row_size == BATCH


def _varying(op: Op, operands: Sequence[Fact], result: Value) -> Array:
    """The elements of a result of shape arithmetic that may differ between batches."""
    definition = definition_of(op)
    varying = np.ones(ints(result.shape), bool)
    data = len(operands) if definition is ops.concatenate else 1
    places = [fact.value.constant for fact in operands[data:]]
    if not all(is_tracked(fact.value.type) for fact in operands):
        return varying
    if definition in (*_MOVES, ops.take, ops.concatenate):
        if all(place is not None for place in places):
            return np.asarray(definition.kernel(*map(varying_of, operands[:data]), *places, **op.attributes))
    elif definition.rows is broadcast_rows:
        return np.asarray(np.any(np.broadcast_arrays(*map(varying_of, operands)), axis=0) & varying)
    return varying


def _check_sizes(op: Op, operands: Sequence[Fact]) -> None:
    definition, (x, *sizes) = definition_of(op), operands
    if definition is ops.iota:
        raise Unproved("counts up to a number that depends on the whole batch")
    if definition not in _TAKE_SIZES or x.kind is Kind.SIZES:
        raise Unproved(COUNTS)
    if not (x.has_rows or definition is ops.broadcast_to):
        raise Unproved(COUNTS)
    if definition is ops.slice_axis and op.attributes["axis"] % x.value.ndim != x.axis:
        raise Unproved(COUNTS)
    for fact in sizes:
        known = contents(fact.value)
        if fact.kind is Kind.SIZES and (known is None or None in map(per_row, known[varying_of(fact)])):
            raise Unproved(COUNTS)


def _repeated(op: Op) -> Fact:
    """A shared value, once for each row."""
    x, shape = op.operands[0], op.result.shape
    axis = next((axis for axis, size in enumerate(shape) if varies(size)), None)
    if axis is None:
        raise Unproved(COUNTS)
    own = axis - (len(shape) - x.ndim)
    if own >= 0 and x.shape[own] != 1:
        raise Unproved(ONE_SIZE)
    return Fact(op.result, Kind.ROWS, axis)


def _reshaped(op: Op, operands: Sequence[Fact]) -> Fact:
    """The rows stay apart if the number of elements before their factor, or after it, stays the same."""
    x, old, new = operands[0], op.operands[0].shape, op.result.shape
    axis = next((axis for axis, size in enumerate(new) if varies(size)), None)
    had, has = per_row(x.row_size), None if axis is None else per_row(new[axis])
    if axis is None or had is None or has is None:
        raise Unproved(MIXES)
    has_shared_sizes = all(fact.kind is Kind.SHARED for fact in operands[1:])
    if definition_of(op) in (ops.reshape, ops.reshape_to) and has_shared_sizes:
        given = [contents(value) for value in op.operands[1:]]
        if not any(sizes is not None and -1 in sizes.ravel().tolist() for sizes in given):
            raise Unproved(ONE_SIZE)
    outer = _quotient(dims.product(old[: x.axis]) * x.outer, dims.product(new[:axis]))
    if outer is None:
        after = dims.product(old[x.axis + 1 :]) * dims.quotient(had, x.outer)
        inner = _quotient(after, dims.product(new[axis + 1 :]))
        outer = None if inner is None else _quotient(has, inner)
    if outer is None or _quotient(has, outer) is None:
        raise Unproved(MIXES)
    return Fact(op.result, x.kind, axis, outer, extent=x.extent, slack=x.slack)


def _quotient(a: Size, b: Size) -> Size | None:
    found = dims.quotient(a, b)
    return found if a != 0 and found * b == a else None


def by_rule(op: Op, operands: Sequence[Fact]) -> list[Fact]:
    definition = definition_of(op)
    if definition.rows is None:
        raise Unproved(NO_RULE)
    kind = operands[0].kind if keeps_integers(op) and operands[0].has_rows else Kind.ROWS
    if kind is Kind.ROWS and any(fact.kind is Kind.POSITIONS for fact in operands):
        raise Unproved(NUMBERS)
    places = {
        (definition.rows(op, index, fact.axis), fact.outer, fact.row_size)
        for index, fact in enumerate(operands)
        if fact.has_rows
    }
    (axis, outer, size), *others = places
    if axis is None or others:
        raise Unproved(MIXES)
    for index, fact in enumerate(operands):
        for own, length in enumerate(() if fact.has_rows else fact.value.shape):
            if length != 1 and definition.rows(op, index, own) == axis:
                raise Unproved(f"lines the rows up with {fact.value.type}, so it {ONE_SIZE}")
    if definition is ops.ensure_shape:
        _check_ensured(op, operands, axis)
    extent, slack = (operands[0].extent, operands[0].slack) if kind is Kind.POSITIONS else (0, 0)
    values = [_with_row_size(op, result, axis, size) for result in op.results]
    return [Fact(value, kind, axis, outer, extent=extent, slack=slack) for value in values]


def _check_ensured(op: Op, operands: Sequence[Fact], row_axis: int) -> None:
    for axis, (have, wanted) in enumerate(zip(op.operands[0].shape, operands[1:])):
        want = scalar_of(wanted.value)
        allows_any = isinstance(want, int) and want < 0
        if (axis == row_axis or wanted.kind is Kind.SIZES) and not allows_any and want != have:
            raise Unproved(ONE_SIZE)


def _with_row_size(op: Op, result: Value, axis: int, size: Size) -> Value:
    """The rule promises a slice for each of the operand's, even if the type leaves their number open."""
    if not 0 <= axis < result.ndim:
        raise Unproved(MIXES)
    own = result.shape[axis]
    if own == size:
        return result
    is_symbol = not isinstance(own, int) and own.atom is not None and own.atom.kind == "symbol"
    if not is_symbol or own in symbols_in(*op.operands) or definition_of(op) in _TAKE_SIZES:
        raise Unproved(ONE_SIZE)
    return Value(tensor(with_axis(result.shape, axis, size), result.dtype))


def _index_tuples(op: Op, operands: Sequence[Fact]) -> Fact:
    """Exporters stack the indices of `x[np.arange(n), columns]` along a last axis."""
    if not (_is_along_last_axis(op) and all(x.value.shape[-1] == 1 and x.has_rows for x in operands)):
        raise Unproved(NUMBERS)
    extent, *others = {fact.extent for fact in operands if fact.kind is Kind.POSITIONS}
    if others:
        raise Unproved(NUMBERS)
    (fact,) = by_rule(op, [replace(fact, kind=Kind.ROWS) for fact in operands])
    return replace(fact, kind=Kind.INDEX_TUPLES, extent=extent, parts=tuple(fact.kind for fact in operands))


def _index_part(op: Op, operands: Sequence[Fact]) -> Fact:
    place = op.operands[1].constant if definition_of(op) is ops.take and _is_along_last_axis(op) else None
    if place is None or place.shape != ():
        raise Unproved(NUMBERS)
    x = operands[0]
    return Fact(op.result, x.parts[int(place)], x.axis, x.outer, extent=x.extent)


def _is_along_last_axis(op: Op) -> bool:
    return op.attributes["axis"] in (-1, op.operands[0].ndim - 1)
