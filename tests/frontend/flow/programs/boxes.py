"""Box suppression and matching, as detection code writes them."""

import numpy as np

from tests.frontend.flow.programs.catalogue import program


def boxes_of(rng, n):
    corners = rng.uniform(0, 8 * n**0.5, (n, 2))
    return np.hstack([corners, corners + rng.uniform(15, 40, (n, 2))]).astype(np.float32)


def scored(rng, n):
    return boxes_of(rng, n), rng.permutation(n).astype(np.float32) / n


@program(lambda rng, n: (np.column_stack(scored(rng, n)), 0.4), 500)
def nms_by_shrinking_order(dets, thresh):
    left, top, right, bottom, scores = dets[:, 0], dets[:, 1], dets[:, 2], dets[:, 3], dets[:, 4]
    areas = (right - left + 1) * (bottom - top + 1)
    order = scores.argsort()[::-1]
    keep = []
    while order.size > 0:
        i = order[0]
        keep.append(i)
        rest = order[1:]
        w = np.maximum(0.0, np.minimum(right[i], right[rest]) - np.maximum(left[i], left[rest]) + 1)
        h = np.maximum(0.0, np.minimum(bottom[i], bottom[rest]) - np.maximum(top[i], top[rest]) + 1)
        overlap = w * h / (areas[i] + areas[rest] - w * h)
        order = order[np.where(overlap <= thresh)[0] + 1]
    return keep


@program(lambda rng, n: (boxes_of(rng, n).astype(int), 0.3), 500)
def nms_by_deleting(boxes, limit):
    if len(boxes) == 0:
        return []
    if boxes.dtype.kind == "i":
        boxes = boxes.astype("float")
    pick = []
    x1, y1, x2, y2 = boxes.T
    area = (x2 - x1 + 1) * (y2 - y1 + 1)
    waiting = np.argsort(y2, kind="stable")
    while len(waiting) > 0:
        last = len(waiting) - 1
        i = waiting[last]
        pick.append(i)
        w = np.maximum(0, np.minimum(x2[i], x2[waiting[:last]]) - np.maximum(x1[i], x1[waiting[:last]]) + 1)
        h = np.maximum(0, np.minimum(y2[i], y2[waiting[:last]]) - np.maximum(y1[i], y1[waiting[:last]]) + 1)
        covered = (w * h) / area[waiting[:last]]
        waiting = np.delete(waiting, np.concatenate(([last], np.where(covered > limit)[0])))
    return boxes[pick].astype("int")


def iou(a, b):
    w = min(a[2], b[2]) - max(a[0], b[0])
    h = min(a[3], b[3]) - max(a[1], b[1])
    if w <= 0 or h <= 0:
        return 0.0
    both = w * h
    return both / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both)


@program(scored, 150)
def nms_by_flags(boxes, scores, threshold=0.45):
    order = np.argsort(-scores)
    suppressed = np.zeros(len(boxes), dtype=bool)
    kept = []
    for rank, i in enumerate(order):
        if suppressed[i]:
            continue
        kept.append(int(i))
        for j in order[rank + 1 :]:
            if not suppressed[j] and iou(boxes[i], boxes[j]) > threshold:
                suppressed[j] = True
    return np.array(kept)


def overlaps(box, boxes):
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    both = np.prod(np.clip(sides, 0, None), axis=1)
    return both / (np.prod(box[2:] - box[:2]) + np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) - both)


def suppress(boxes, scores, threshold):
    ranked = np.argsort(scores)[::-1]
    chosen = []
    while ranked.size:
        chosen.append(ranked[0])
        if ranked.size == 1:
            break
        ranked = ranked[1:][overlaps(boxes[ranked[0]], boxes[ranked[1:]]) < threshold]
    return chosen


@program(lambda rng, n: (*scored(rng, n), rng.integers(0, 5, n)), 400)
def nms_for_each_class(boxes, scores, classes):
    keep = []
    for label in np.unique(classes):
        members = np.where(classes == label)[0]
        keep.extend(members[suppress(boxes[members], scores[members], 0.5)])
    return boxes[keep], classes[keep]


@program(scored, 300)
def soft_nms_in_place(boxes, scores, sigma=0.5, floor=0.2):
    n = boxes.shape[0]
    for i in range(n - 1):
        best = i + np.argmax(scores[i:])
        if best != i:
            boxes[[i, best]] = boxes[[best, i]]
            scores[i], scores[best] = scores[best], scores[i]
        scores[i + 1 :] *= np.exp(-(overlaps(boxes[i], boxes[i + 1 :]) ** 2) / sigma)
    return np.flatnonzero(scores > floor)


@program(lambda rng, n: (boxes_of(rng, n), rng.random((n, 6)).astype(np.float32) ** 4, 320, 240), 1000)
def detections_as_records(boxes, class_scores, width, height):
    found = []
    for box, row in zip(boxes, class_scores):
        label = int(np.argmax(row))
        confidence = float(row[label])
        if confidence < 0.5:
            continue
        x, y = max(0, int(box[0])), max(0, int(box[1]))
        if x >= width or y >= height:
            continue
        found.append(
            {"box": [x, y, int(box[2] - box[0]), int(box[3] - box[1])], "label": label, "p": confidence}
        )
    return found


@program(lambda rng, n: (*scored(rng, n), boxes_of(rng, n)[: n // 2]), 300)
def average_precision(predicted, scores, truth):
    taken = np.zeros(len(truth), bool)
    hits = np.zeros(len(predicted))
    for rank, i in enumerate(np.argsort(-scores)):
        fits = overlaps(predicted[i], truth)
        j = fits.argmax()
        if fits[j] >= 0.3 and not taken[j]:
            taken[j] = True
            hits[rank] = 1
    recall = np.concatenate(([0.0], np.cumsum(hits) / len(truth)))
    precision = np.concatenate(([0.0], np.cumsum(hits) / np.arange(1, len(hits) + 1)))
    for i in range(precision.size - 1, 0, -1):
        precision[i - 1] = np.maximum(precision[i - 1], precision[i])
    return np.sum(np.diff(recall) * precision[1:])


@program(lambda rng, n: (rng.random((n, n + 3)),), 100)
def greedy_assignment(cost):
    cost = cost.copy()
    matches = []
    while True:
        row, column = np.unravel_index(np.argmin(cost), cost.shape)
        if cost[row, column] > 0.3:
            break
        matches.append((row, column))
        cost[row, :] = np.inf
        cost[:, column] = np.inf
    return np.array(matches).reshape(-1, 2)
