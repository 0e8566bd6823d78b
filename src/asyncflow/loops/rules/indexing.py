"""Rules for the ops that pick elements by indices, which the kernels check."""

from collections.abc import Sequence

from asyncflow.ir import Op
from asyncflow.loops.lowering import Lowering, rule
from asyncflow.loops.nodes import Pick
from asyncflow.loops.views import View, new_view


def _pick(lowering: Lowering, x: View, table: View, indices: Sequence[View]) -> View:
    """`table` is `x` with the result's axes, then one for each array of indices."""
    target = new_view(table.dtype, table.shape[: -len(indices)])
    # NumPy checks the indices even when it picks nothing. A kernel may read index 0 in place of a bad one.
    # No indices at all, as from a mask that is all false, are no trouble.
    are_alike = all(index.shape == indices[0].shape for index in indices)
    lowering.conditions.require_at_most(1, x.count if are_alike else table.count)
    sources = tuple(lowering.broadcast(index, target.shape) for index in indices)
    return lowering.add(Pick("pick", target, sources, (table,)))


@rule("take")
def _take(lowering: Lowering, op: Op) -> View:
    x, indices = map(lowering.view, op.operands)
    rank = len(x.shape)
    axis, known = op.attributes["axis"] % rank, op.operands[1].constant
    others = [at for at in range(rank) if at != axis]
    if known is not None and known.ndim == 0:
        index = int(known) if known >= 0 else x.shape[axis] + int(known)
        lowering.conditions.require_at_most(0, index)
        lowering.conditions.require_at_most(index + 1, x.shape[axis])
        return x.sliced(axis, index, 1).axes(others)
    table = lowering.in_memory(x).axes([*others, axis]).inserted(axis, *indices.shape)
    return _pick(lowering, x, table, [indices.inserted(len(indices.shape), *[1] * (rank - axis - 1))])


@rule("take_along_axis")
def _take_along_axis(lowering: Lowering, op: Op) -> View:
    x, indices = map(lowering.view, op.operands)
    rank = len(x.shape)
    axis = op.attributes["axis"] % rank
    table = lowering.in_memory(x).axes([*(at for at in range(rank) if at != axis), axis]).inserted(axis, 1)
    shape = lowering.common_shape(table.shape[:-1], indices.shape)
    return _pick(lowering, x, lowering.broadcast(table, (*shape, x.shape[axis])), [indices])


@rule("gather")
def _gather(lowering: Lowering, op: Op) -> View:
    x, *indices = map(lowering.view, op.operands)
    shape = lowering.common_shape(*(index.shape for index in indices))
    rest = range(len(indices), len(x.shape))
    table = lowering.in_memory(x).axes([*rest, *range(len(indices))]).inserted(0, *shape)
    return _pick(
        lowering, x, table, [index.inserted(len(index.shape), *[1] * len(rest)) for index in indices]
    )
