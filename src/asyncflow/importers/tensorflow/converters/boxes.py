"""Non-max suppression."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import true_positions
from asyncflow.importers.common.operands import cast, integer, scalar
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import checked, nonnegative, with_rank
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir.dtypes import FLOAT32, INT32
from asyncflow.ops.models.selection import select_boxes, select_unlike


def _floats(*settings: Any) -> list[Tensor]:
    return [cast(scalar(setting), FLOAT32) for setting in settings]


def selected_boxes(
    boxes: Tensor, scores: Tensor, limit: Any, overlap: Any, floor: Any, sigma: Any = 0.0
) -> tuple[Tensor, Tensor]:
    """The int32 indices of the boxes that are kept, best first, and their scores."""
    operands = cast(with_rank(boxes, 2), FLOAT32), cast(with_rank(scores, 1), FLOAT32)
    indices, kept = select_boxes(*operands, integer(limit), *_floats(overlap, floor, sigma))
    return cast(indices, INT32), cast(kept, scores.dtype)


def filled_up(x: Tensor, count: Any) -> Tensor:
    """`x`, with zeros after it up to `count` rows."""
    widths = 0, count - x.shape[0], *[0] * (2 * x.ndim - 2)
    padded = ops.pad(x, np.zeros((), x.dtype), *widths, mode="constant")
    return ops.ensure_shape(padded, count, *[-1] * (x.ndim - 1))


def count_of(rows: Tensor) -> Tensor:
    return cast(rows.shape[0], INT32)


def _fraction(overlap: Any) -> Tensor:
    (overlap,) = _floats(overlap)
    return checked(overlap, (overlap >= 0) & (overlap <= 1), "iou_threshold must lie between 0 and 1")


@converts("NonMaxSuppression")
def suppress_v1(boxes: Tensor, scores: Tensor, limit: Tensor, *, iou_threshold: float = 0.5) -> Tensor:
    return suppress(boxes, scores, limit, iou_threshold)


@converts("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(
    boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor = -np.inf
) -> Tensor:
    return selected_boxes(boxes, scores, limit, _fraction(overlap), floor)[0]


@converts("NonMaxSuppressionV4")
def suppress_v4(*operands: Tensor, pad_to_max_output_size: bool = False) -> dict[str, Tensor]:
    given: Any = *operands, np.float32(0)
    outputs = suppress_softly(*given, pad_to_max_output_size=pad_to_max_output_size)
    return {name: outputs[name] for name in ("selected_indices", "valid_outputs")}


@converts("NonMaxSuppressionV5")
def suppress_softly(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    floor: Tensor,
    sigma: Tensor,
    *,
    pad_to_max_output_size: bool = False,
) -> dict[str, Tensor]:
    """With a positive `sigma`, no overlap drops a box outright."""
    overlap = np.where(scalar(sigma) > 0, np.inf, _fraction(overlap))
    indices, kept = selected_boxes(boxes, scores, limit, overlap, floor, nonnegative(sigma, "soft_nms_sigma"))
    count = count_of(indices)
    if pad_to_max_output_size:
        indices, kept = filled_up(indices, integer(limit)), filled_up(kept, integer(limit))
    return {"selected_indices": indices, "selected_scores": kept, "valid_outputs": count}


@converts("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(
    overlaps: Tensor, scores: Tensor, limit: Tensor, most: Tensor, floor: Tensor
) -> Tensor:
    indices, _ = select_unlike(
        with_rank(overlaps, 2), with_rank(scores, 1), integer(limit), *_floats(most, floor)
    )
    return cast(indices, INT32)


def best_of_all_classes(
    boxes: Tensor, scores: Tensor, per_class: Any, total: Any, overlap: Any, floor: Any
) -> tuple[Tensor, ...]:
    """Suppresses within each class, and keeps the best.

    Boxes are `[n, 1 or classes, 4]`, and scores `[n, classes]`. Returns the boxes, scores and classes, filled
    up to `total` with zeros, and how many are real.
    """
    classes = scores.shape[1]

    def one_class(label: Tensor) -> tuple[Tensor, ...]:
        own = ops.take(boxes, np.minimum(label, boxes.shape[1] - 1), axis=1)
        indices, kept = selected_boxes(own, ops.take(scores, label, axis=1), per_class, overlap, floor)
        is_real = ops.iota(per_class) < indices.shape[0]
        return filled_up(ops.take(own, indices, axis=0), per_class), filled_up(kept, per_class), is_real

    found, kept, is_real = control.map_rows(one_class, ops.iota(classes))
    real = true_positions(ops.reshape(is_real, -1))
    best_scores, order = layers.top_k(ops.take(ops.reshape(kept, -1), real, axis=0), total)
    best = ops.take(real, order, axis=0)
    columns = ops.take(ops.reshape(found, -1, 4), best, axis=0), best_scores, cast(best // per_class, FLOAT32)
    return *(filled_up(column, total) for column in columns), count_of(best)


@converts("CombinedNonMaxSuppression")
def suppress_combined(
    boxes: Tensor,
    scores: Tensor,
    per_class: Tensor,
    total: Tensor,
    overlap: Tensor,
    floor: Tensor,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> dict[str, Tensor]:
    boxes, scores = with_rank(boxes, 4), with_rank(scores, 3)
    per_class, total, overlap = integer(per_class), integer(total), _fraction(overlap)
    total = np.minimum(total, per_class * scores.shape[2]) if pad_per_class else total
    # Models ask for huge limits, to mean none.
    per_class = np.minimum(np.minimum(per_class, total), np.maximum(scores.shape[1], 1))
    found, *others = control.map_rows(
        lambda image: best_of_all_classes(image[0], image[1], per_class, total, overlap, floor),
        (boxes, scores),
    )
    names = "nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"
    return dict(zip(names, (np.clip(found, 0, 1) if clip_boxes else found, *others)))
