"""Choosing among overlapping boxes."""

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, same_dtype, same_size, scalar_of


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


def _kept(boxes: Array, scores: Array, limit: int, overlap: Array, floor: Array) -> list[int]:
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(axis=1)
    waiting = np.flatnonzero(scores > floor)
    waiting = waiting[np.argsort(-scores[waiting], stable=True)]
    kept: list[int] = []
    while len(waiting) and len(kept) < limit:
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        sides = np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])
        shared = np.maximum(sides, 0).prod(axis=1)
        # Boxes of no area give NaN, and so never suppress each other.
        waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > overlap)]
    return kept


def _suppress(boxes: Array, scores: Array, limit: Array, overlap: Array, floor: Array) -> Array:
    fits = boxes.shape == (scores.shape[0], scores.shape[2], 4)
    require(fits, f"boxes {boxes.shape} don't fit scores {scores.shape}")
    rows = [
        (image, label, box)
        for image, label in np.ndindex(*scores.shape[:2])
        for box in _kept(boxes[image], scores[image, label], int(limit), overlap, floor)
    ]
    return np.array(rows, np.int64).reshape(len(rows), 3)


# Boxes are `[images, boxes, 4]`, each two opposite corners; scores are `[images, classes, boxes]`. For each
# image and class, takes up to `limit` boxes that score over `floor`, best first, skipping any whose
# intersection over union with one already taken is over `overlap`. Returns (image, class, box) rows.
non_max_suppression = define("non_max_suppression", _suppression_type, _suppress)
