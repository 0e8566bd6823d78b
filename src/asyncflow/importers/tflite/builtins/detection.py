"""Non-max suppression, and the custom op that ends an SSD detector."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import integer
from asyncflow.importers.tensorflow.converters.boxes import (
    best_of_all_classes,
    count_of,
    filled_up,
    selected_boxes,
)
from asyncflow.importers.tensorflow.operands import sliced, with_shape
from asyncflow.importers.tflite.registry import Invocation, builtin


def _just_below(threshold: Any) -> Any:
    """Turns a strict comparison with the threshold into one that includes it."""
    return np.nextafter(threshold, np.float32(-np.inf))


@builtin("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppress(
    node: Invocation, boxes: Any, scores: Any, limit: Any, overlap: Any, floor: Any, *sigma: Any
) -> list[Any]:
    indices, kept = selected_boxes(boxes, scores, limit, _just_below(overlap), floor, *sigma)
    columns = [indices, kept] if sigma else [indices]
    return [*(filled_up(column, integer(limit)) for column in columns), count_of(indices)]


@builtin("CUSTOM:TFLite_Detection_PostProcess")
def detect(node: Invocation, encodings: Any, scores: Any, anchors: Any) -> list[Any]:
    """Gives the boxes, classes, scores and count of one image's detections."""
    options = node.custom_options()
    encodings, scores = (ops.squeeze(with_shape(x, (1, None, None)), axes=(0,)) for x in (encodings, scores))
    boxes = _decoded(encodings, anchors, np.array([options[f"{axis}_scale"] for axis in "yxhw"], np.float64))
    # Any further columns come first, and are the background's.
    scores = sliced(scores, 1, -options["num_classes"])
    total, per_box = (
        options["max_detections"],
        bounded(options["max_classes_per_detection"], "max_classes_per_detection"),
    )
    thresholds = options["nms_iou_threshold"], _just_below(np.float32(options["nms_score_threshold"]))
    if options.get("use_regular_nms"):
        per_class = min(options.get("detections_per_class", 100), total)
        shared = ops.expand_dims(boxes, axes=(1,))
        found, kept, classes, count = best_of_all_classes(shared, scores, per_class, total, *thresholds)
    else:
        best, labels = layers.top_k(scores, per_box)
        indices, _ = selected_boxes(boxes, ops.take(best, 0, axis=1), total, *thresholds)
        found = ops.take(boxes, np.repeat(indices, per_box), axis=0)
        kept, classes = (ops.reshape(ops.take(x, indices, axis=0), -1) for x in (best, labels))
        count = count_of(indices)
    columns = (filled_up(column, total * per_box) for column in (found, classes, kept))
    return [ops.expand_dims(column.astype(np.float32), axes=(0,)) for column in (*columns, count)]


def _decoded(encodings: Any, anchors: Any, scales: Any) -> Any:
    """Corners, from each box's shift and log size relative to its anchor's centre and size."""
    relative, anchor_sizes = sliced(encodings, 1, 0, 4) / scales, sliced(anchors, 1, 2, 4)
    centres = (sliced(relative, 1, 0, 2) * anchor_sizes + sliced(anchors, 1, 0, 2)).astype(np.float32)
    halves = (0.5 * np.exp(sliced(relative, 1, 2, 4)) * anchor_sizes).astype(np.float32)
    return ops.concatenate(centres - halves, centres + halves, axis=1)
