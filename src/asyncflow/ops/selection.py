"""Greedy selection, in which each pick lowers the scores of the candidates that resemble it."""

from collections.abc import Callable

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, same_dtype, same_size, scalar_of


def _selection_types(rows: Value, scores: Value, limit: Value, *settings: Value) -> tuple[TensorType, ...]:
    require(is_float(same_dtype(rows, scores, *settings)), "the operands must be floats")
    require((rows.ndim, scores.ndim) == (2, 1), f"expected ranks 2 and 1, not {rows.type} and {scores.type}")
    require(all(setting.shape == () for setting in settings), "the thresholds must be scalars")
    same_size(rows.shape[0], scores.shape[0])
    scalar_of(limit)
    count = dims.symbol()
    return tensor([count], INT64), tensor([count], scores.dtype)


def select(
    likeness: Callable[[int, Array], Array],
    scores: Array,
    limit: Array,
    most: Array,
    floor: Array,
    sigma: Array | float = 0,
) -> tuple[Array, Array]:
    scores, waiting = np.array(scores), np.flatnonzero(scores > floor)
    if not sigma > 0:
        # The scores never change, so one sort finds every pick.
        waiting = waiting[np.argsort(-scores[waiting], stable=True)]
    picked: list[int] = []
    while len(waiting) and len(picked) < limit:
        at = np.argmax(scores[waiting]) if sigma > 0 else 0
        picked.append(int(waiting[at]))
        waiting = np.delete(waiting, at) if at else waiting[1:]
        alike = likeness(picked[-1], waiting)
        if sigma > 0:
            scores[waiting] *= np.exp(-0.5 / sigma * alike * alike)
        waiting = waiting[~(alike > most) & (scores[waiting] > floor)]
    return np.array(picked, np.int64), scores[picked]


def overlaps_among(boxes: Array) -> Callable[[int, Array], Array]:
    """Gives one box's intersection over union with each of some others: NaN if neither has any area."""
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(axis=1)

    def overlaps(best: int, others: Array) -> Array:
        sides = np.minimum(high[best], high[others]) - np.maximum(low[best], low[others])
        shared = np.maximum(sides, 0).prod(axis=1)
        return np.asarray(shared / (areas[best] + areas[others] - shared))

    return overlaps


def _select_boxes(
    boxes: Array, scores: Array, limit: Array, overlap: Array, floor: Array, sigma: Array
) -> tuple[Array, Array]:
    require(boxes.shape == (len(scores), 4), f"boxes {boxes.shape} don't fit scores {scores.shape}")
    overlaps = overlaps_among(boxes)
    return select(
        lambda best, others: np.fmax(overlaps(best, others), 0), scores, limit, overlap, floor, sigma
    )


# Soft non-max suppression of `[n, 4]` boxes, each two opposite corners. Takes up to `limit` boxes that score
# over `floor`, best first. Each drops the boxes whose intersection over union with it is over `overlap` and,
# if `sigma` is positive, scales the others' scores by `exp(-iou**2 / (2 * sigma))`.
# Returns the indices, and the scores that the boxes had when they were taken.
select_boxes = define(
    "select_boxes",
    lambda boxes, scores, limit, overlap, floor, sigma: _selection_types(
        boxes, scores, limit, overlap, floor, sigma
    ),
    _select_boxes,
    multiple=True,
)


def _select_unlike(
    likeness: Array, scores: Array, limit: Array, most: Array, floor: Array
) -> tuple[Array, Array]:
    require(
        likeness.shape == scores.shape * 2, f"a matrix {likeness.shape} doesn't fit scores {scores.shape}"
    )
    return select(lambda best, others: likeness[others, best], scores, limit, most, floor)


# The same without `sigma`, given the `[n, n]` overlaps of each candidate with each pick.
select_unlike = define(
    "select_unlike",
    lambda likeness, scores, limit, most, floor: _selection_types(likeness, scores, limit, most, floor),
    _select_unlike,
    multiple=True,
)
