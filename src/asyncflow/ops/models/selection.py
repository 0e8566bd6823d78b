"""Greedy selection, in which each pick lowers the scores of the candidates that resemble it."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, same_dtype, same_size, scalar_of

# How alike picks and candidates are, given arrays of their indices that broadcast together.
Likeness: TypeAlias = Callable[[Array, Array], Array]
# Candidates are compared this many at a time, which keeps both Python's steps and the wasted pairs few.
_BLOCK = 96


def _selection_types(rows: Value, scores: Value, limit: Value, *settings: Value) -> tuple[TensorType, ...]:
    require(is_float(same_dtype(rows, scores, *settings)), "the operands must be floats")
    require((rows.ndim, scores.ndim) == (2, 1), f"expected ranks 2 and 1, not {rows.type} and {scores.type}")
    require(all(setting.shape == () for setting in settings), "the thresholds must be scalars")
    same_size(rows.shape[0], scores.shape[0])
    scalar_of(limit)
    count = dims.symbol()
    return tensor([count], INT64), tensor([count], scores.dtype)


def select(
    likeness: Likeness, scores: Array, limit: Array, most: Array, floor: Array, sigma: Array | float = 0
) -> tuple[Array, Array]:
    waiting = np.flatnonzero(scores > floor)
    if not sigma > 0:
        # The scores never change, so one sort finds every pick.
        chosen = _in_order(likeness, waiting[np.argsort(-scores[waiting], stable=True)], int(limit), most)
        return chosen, scores[chosen]
    scores, picked = np.array(scores), list[int]()
    while len(waiting) and len(picked) < limit:
        at = np.argmax(scores[waiting])
        picked.append(int(waiting[at]))
        waiting = np.delete(waiting, at)
        alike = likeness(np.array(picked[-1:]), waiting)
        scores[waiting] *= np.exp(-0.5 / sigma * alike * alike)
        waiting = waiting[~(alike > most) & (scores[waiting] > floor)]
    return np.array(picked, np.int64), scores[picked]


def _in_order(likeness: Likeness, candidates: Array, limit: int, most: Array) -> Array:
    """Takes each candidate that is unlike all those taken before it."""
    picked = np.zeros(0, np.int64)
    for start in range(0, len(candidates), _BLOCK):
        if len(picked) >= limit:
            break
        block = candidates[start : start + _BLOCK]
        if len(picked):
            block = block[~(likeness(picked[:, None], block) > most).any(axis=0)]
        clashes = np.packbits(likeness(block[:, None], block) > most, axis=1, bitorder="little")
        dropped, taken = 0, []
        for at, row in enumerate(clashes):
            if not dropped >> at & 1:
                taken.append(at)
                dropped |= int.from_bytes(row, "little")
        picked = np.concatenate([picked, block[taken]])
    return picked[: max(limit, 0)]


def overlaps_among(boxes: Array) -> Likeness:
    """Gives boxes' intersection over union with others: NaN if neither has any area."""
    corners = np.ascontiguousarray(boxes.T)
    (top, left), (bottom, right) = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
    areas = (bottom - top) * (right - left)

    def overlaps(picks: Array, others: Array) -> Array:
        height, width = (
            np.maximum(np.minimum(high[picks], high[others]) - np.maximum(low[picks], low[others]), 0)
            for low, high in ((top, bottom), (left, right))
        )
        shared = height * width
        return np.asarray(shared / (areas[picks] + areas[others] - shared))

    return overlaps


def _select_boxes(
    boxes: Array, scores: Array, limit: Array, overlap: Array, floor: Array, sigma: Array
) -> tuple[Array, Array]:
    require(boxes.shape == (len(scores), 4), f"boxes {boxes.shape} don't fit scores {scores.shape}")
    overlaps = overlaps_among(boxes)
    return select(
        lambda picks, others: np.fmax(overlaps(picks, others), 0), scores, limit, overlap, floor, sigma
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
    return select(lambda picks, others: likeness[others, picks], scores, limit, most, floor)


# The same without `sigma`, given the `[n, n]` overlaps of each candidate with each pick.
select_unlike = define(
    "select_unlike",
    lambda likeness, scores, limit, most, floor: _selection_types(likeness, scores, limit, most, floor),
    _select_unlike,
    multiple=True,
)


def _suppression_type(boxes: Value, scores: Value, limit: Value, overlap: Value, floor: Value) -> TensorType:
    require(is_float(same_dtype(boxes, scores, overlap, floor)), "boxes and scores must be floats")
    require(
        boxes.ndim == scores.ndim == 3,
        f"expected boxes and scores of rank 3, not {boxes.type}, {scores.type}",
    )
    require(overlap.shape == floor.shape == (), "the thresholds must be scalars")
    same_size(boxes.shape[2], 4)
    scalar_of(limit)
    return tensor([None, 3], INT64)


def _suppress(boxes: Array, scores: Array, limit: Array, overlap: Array, floor: Array) -> Array:
    fits = boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes {boxes.shape} don't fit scores {scores.shape}")
    rows = [np.zeros((0, 3), np.int64)]
    for image, overlaps in enumerate(map(overlaps_among, boxes)):
        for label in np.flatnonzero((scores[image] > floor).any(axis=1)):
            picked, _ = select(overlaps, scores[image, label], limit, overlap, floor)
            rows.append(np.full((len(picked), 3), (image, label, 0), np.int64))
            rows[-1][:, 2] = picked
    return np.concatenate(rows)


# Boxes are `[images, boxes, 4]`, each two opposite corners; scores are `[images, classes, boxes]`. For each
# image and class, takes up to `limit` boxes that score over `floor`, best first, skipping any whose
# intersection over union with one already taken is over `overlap`. Returns (image, class, box) rows.
non_max_suppression = define("non_max_suppression", _suppression_type, _suppress)
