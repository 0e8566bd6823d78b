"""The rule for padding: with one number, or with margins that repeat an array's own elements."""

import itertools

from asyncflow.ir import Dim, Op, Size
from asyncflow.loops.lowering import Lowering, rule
from asyncflow.loops.rules.movement import known_size, sizes_known
from asyncflow.loops.views import View, new_view
from asyncflow.ops.rules import scalar_of

# Each padded axis triples the number of copies.
MAX_PADDED_AXES = 3


def _least_size(mode: str, width: int) -> int:
    """An axis that is any shorter would be repeated more than once."""
    return width and {"edge": 1, "reflect": width + 1}.get(mode, width)


def _widths(op: Op) -> list[tuple[int, int]]:
    widths = [width for operand in op.operands[2:] if isinstance(width := scalar_of(operand), int)]
    return list(zip(widths[::2], widths[1::2]))


def _are_simple(op: Op) -> bool:
    widths, mode = _widths(op), op.attributes["mode"]
    if len(widths) != op.result.ndim or sum(map(any, widths)) > MAX_PADDED_AXES:
        return False
    return all(
        min(pair) >= 0 and (isinstance(size, Dim) or size >= _least_size(mode, max(pair)))
        for size, pair in zip(op.operands[0].shape, widths)
    )


def _stretches(mode: str, size: Size, before: int, after: int) -> list[tuple[Size, Size, Size, int]]:
    """For each part of a padded axis: its start and length, and its source's start and step."""
    left, right, step = {
        "edge": (0, size - 1, 0),
        "reflect": (before, size - 2, -1),
        "symmetric": (before - 1, size - 1, -1),
        "wrap": (size - before, 0, 1),
    }[mode]
    parts: list[tuple[Size, Size, Size, int]] = [
        (0, before, left, step),
        (before, size, 0, 1),
        (before + size, after, right, step),
    ]
    return [part for part in parts if part[1] != 0]


def _with_repeats(lowering: Lowering, op: Op) -> View:
    x, widths, mode = lowering.view(op.operands[0]), _widths(op), op.attributes["mode"]
    for size, pair in zip(x.shape, widths):
        lowering.conditions.require_at_most(_least_size(mode, max(pair)), size)
    # An image stays channels-last.
    order = x.memory_order() or range(len(x.shape))
    whole = new_view(x.dtype, [x.shape[axis] + sum(widths[axis]) for axis in order]).restored(order)
    for box in itertools.product(*(_stretches(mode, size, *pair) for size, pair in zip(x.shape, widths))):
        source, target = x, whole
        for axis, (start, length, origin, step) in enumerate(box):
            source, target = source.sliced(axis, origin, length, step), target.sliced(axis, start, length)
        lowering.copy(source, target)
    return whole


def _has_known_margins(op: Op) -> bool:
    return sizes_known(op) if op.attributes["mode"] == "constant" else _are_simple(op)


@rule("pad", accepts=_has_known_margins)
def _pad(lowering: Lowering, op: Op) -> View:
    if op.attributes["mode"] != "constant":
        return _with_repeats(lowering, op)
    widths = [known_size(operand) for operand in op.operands[2:]]
    for width in widths:
        lowering.conditions.require_at_most(0, width)
    x, fill = map(lowering.view, op.operands[:2])
    return lowering.padded(x, fill, list(zip(widths[::2], widths[1::2])))
