"""Rules for reductions."""

from collections.abc import Collection

from asyncflow.ir import BOOL, INT64, Op, Size
from asyncflow.ir.dtypes import INT32
from asyncflow.loops.conditions import Declined
from asyncflow.loops.lowering import Lowering, rule, scalar
from asyncflow.loops.origins import sole_writer
from asyncflow.loops.views import View, count_of
from asyncflow.ops.registry import Trait, definition_of, having
from asyncflow.ops.rules import axes_of, contents

# A whole array is reduced row by row first, so that threads share it, unless it or its rows are shorter.
MIN_SHARED_COUNT = 32768
MIN_ROW = 64


def reduced(lowering: Lowering, x: View, combine: str, axes: Collection[int]) -> View:
    """The reduction, with its axes kept.

    Those of the axes that are innermost in memory are reduced as rows, by vectors along each. If there are
    none, the axes are folded instead, by vectors across the results. What is left of them is reduced next.
    """
    rank = len(x.shape)
    axes = {axis for axis in axes if x.shape[axis] != 1}
    if not axes:
        return x
    order = [axis for axis in x.memory_order() or range(rank) if x.shape[axis] != 1]
    inner = len(order)
    while inner and order[inner - 1] in axes:
        inner -= 1
    if inner == 0 and len(order) > 1:
        count, row = x.count, x.shape[order[-1]]
        is_small = isinstance(count, int) and count < MIN_SHARED_COUNT
        if not is_small and not (isinstance(row, int) and row < MIN_ROW):
            inner = len(order) - 1

    gone = order[inner:] or [axis for axis in order if axis in axes]
    kept = [axis for axis in order if axis not in gone]
    if inner < len(order):
        rows = lowering.reshape(x.axes(order), (*x.axes(kept).shape, count_of(x.axes(gone).shape)))
        target = lowering.reduce(combine, rows)
    else:
        root = _before_squaring(lowering, x) if combine == "add" else None
        factors = [lowering.in_memory(x)] if root is None else [root, root]
        target = lowering.fold(combine, len(kept), *(each.axes([*kept, *gone]) for each in factors))
    dropped = [axis for axis in range(rank) if axis not in kept]
    result = target.inserted(len(kept), *[1] * len(dropped)).restored([*kept, *dropped])
    return reduced(lowering, result, combine, axes)


def _before_squaring(lowering: Lowering, x: View) -> View | None:
    """A fold reads from memory. If it squares by itself, a variance stores one array and not two."""
    node = sole_writer(lowering.nodes, x)
    if node is None or node.op not in ("square", "multiply") or len(set(node.sources)) > 1:
        return None
    root = node.views[0]
    return x._replace(buffer=root.buffer) if root.is_whole and root.dtype.kind == "f" else None


def _without(x: View, axes: Collection[int], keepdims: bool) -> View:
    return x if keepdims else x.axes([axis for axis in range(len(x.shape)) if axis not in axes])


@rule(*(definition.name for definition in having(Trait.REDUCTION)))
def _reduction(lowering: Lowering, op: Op) -> View:
    x, given = lowering.view(op.operands[0]), op.attributes["axes"]
    axes = range(len(x.shape)) if given is None else axes_of(given, len(x.shape))
    if op.name in ("reduce_max", "reduce_min"):
        for axis in axes:
            lowering.conditions.require_at_most(1, x.shape[axis])
    return _without(reduced(lowering, x, definition_of(op).combine, axes), axes, op.attributes["keepdims"])


@rule("argmax", "argmin")
def _search(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    axis = op.attributes["axis"] % len(x.shape)
    lowering.conditions.require_at_most(1, x.shape[axis])
    best = reduced(lowering, x, "maximum" if op.name == "argmax" else "minimum", [axis])
    found = lowering.apply("equal", BOOL, x, best)
    if x.dtype.kind == "f":
        found = lowering.apply("logical_or", BOOL, found, lowering.apply("isnan", BOOL, x))
    positions = View(None, INT64, x.shape, tuple(int(at == axis) for at in range(len(x.shape))))
    # Vectors of int64 have no minimum before AVX-512.
    lowering.conditions.require_at_most(x.shape[axis], last := 2**31 - 1)
    candidates = lowering.apply("where", INT32, found, lowering.cast(positions, INT32), scalar(last, INT32))
    first = lowering.cast(reduced(lowering, candidates, "minimum", [axis]), INT64)
    return _without(first, [axis], op.attributes["keepdims"])


def _wanted_shape(op: Op) -> list[Size] | None:
    sizes = contents(op.operands[1])
    return None if sizes is None or None in list(sizes.flat) else list(sizes.flat)


@rule("sum_to", accepts=lambda op: _wanted_shape(op) is not None and op.result.dtype != BOOL)
def _sum_to(lowering: Lowering, op: Op) -> View:
    """Supposes, as broadcasting does, that a size known only at run time wasn't stretched."""
    x, wanted = lowering.view(op.operands[0]), _wanted_shape(op)
    if wanted is None:
        raise Declined("a size depends on data")
    padded = [1] * (len(x.shape) - len(wanted)) + wanted
    for have, want in zip(x.shape, padded):
        if want != 1:
            lowering.conditions.require_equal(have, want)
    total = reduced(lowering, x, "add", [axis for axis, want in enumerate(padded) if want == 1])
    return total.axes(range(len(padded) - len(wanted), len(padded)))
