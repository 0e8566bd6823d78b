"""Choosing among overlapping boxes."""

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.models.selection import overlaps_among, select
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
