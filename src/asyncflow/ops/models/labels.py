"""Rows of labels as sets and as sequences. Each label comes with its row's number."""

import heapq
import math
import operator
from itertools import groupby
from typing import Any, Literal

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require, require_integers, same_dtype, size_of

SetOperation = Literal["union", "intersection", "difference"]
Labels = tuple[int, ...]

_SET_OPERATIONS = {"union": operator.or_, "intersection": operator.and_, "difference": operator.sub}


def _require_rows(rows: Value, labels: Value, other_rows: Value, others: Value) -> None:
    require_integers(rows, other_rows)
    same_dtype(labels, others)
    require(all(x.ndim == 1 for x in (rows, labels, other_rows, others)), "rows and labels must be vectors")


def _sets_types(*operands: Value, operation: SetOperation) -> list[TensorType]:
    _require_rows(*operands)
    count = dims.symbol()
    return [tensor([count], INT64), tensor([count], operands[1].dtype)]


def _sets(rows: Array, labels: Array, other_rows: Array, others: Array, *, operation: SetOperation) -> Any:
    first = set(zip(rows.tolist(), labels.tolist(), strict=True))
    second = set(zip(other_rows.tolist(), others.tolist(), strict=True))
    pairs = sorted(_SET_OPERATIONS[operation](first, second))
    return np.array([row for row, _ in pairs], INT64), np.array([label for _, label in pairs], labels.dtype)


# Combines the sets in equal rows. The result's rows and labels are sorted.
combine_sets = define("combine_sets", _sets_types, _sets, multiple=True)


def _distances_type(rows: Value, labels: Value, other_rows: Value, others: Value, count: Value) -> TensorType:
    _require_rows(rows, labels, other_rows, others)
    return tensor([size_of(count)], INT64)


def _by_row(rows: Array, labels: Array, count: int) -> list[list[Any]]:
    require(((rows >= 0) & (rows < count)).all(), "a row is out of range")
    lists: list[list[Any]] = [[] for _ in range(count)]
    for row, label in zip(rows.tolist(), labels.tolist(), strict=True):
        lists[row].append(label)
    return lists


def _distance(first: list[Any], second: list[Any]) -> int:
    costs = list(range(len(second) + 1))
    for done, label in enumerate(first, 1):
        before, costs = costs, [done]
        for at, other in enumerate(second):
            costs.append(min(before[at] + (label != other), before[at + 1] + 1, costs[at] + 1))
    return costs[-1]


def _distances(rows: Array, labels: Array, other_rows: Array, others: Array, count: Array) -> Array:
    sides = _by_row(rows, labels, int(count)), _by_row(other_rows, others, int(count))
    return np.fromiter(map(_distance, *sides), INT64)


# The Levenshtein distance between the two sequences in each of `count` rows.
edit_distances = define("edit_distances", _distances_type, _distances)


def _beams_types(scores: Value, lengths: Value, *, width: int, paths: int, merge: bool) -> list[TensorType]:
    require_integers(lengths)
    require(
        is_float(scores.dtype) and scores.ndim == 3, f"expected [batch, time, classes], not {scores.type}"
    )
    require(0 < paths <= width, f"a beam of width {width} can't give {paths} paths")
    shape = [scores.shape[0], paths]
    return [tensor([*shape, scores.shape[1]], INT64), tensor(shape, INT64), tensor(shape, scores.dtype)]


def _log_sum(a: float, b: float) -> float:
    return max(a, b) if -math.inf in (a, b) else max(a, b) + math.log1p(math.exp(-abs(a - b)))


def _advanced(beam: dict[Labels, tuple[float, float]], scores: list[float], width: int) -> Any:
    """A beam holds each prefix's log probability in all, and that of its paths that end in a blank."""

    def extended(prefix: Labels, label: int) -> float:
        return beam[prefix][prefix[-1:] == (label,)] + scores[label]

    following = {}
    for prefix, (total, blank) in beam.items():
        labelled = -math.inf
        if prefix and blank < total:
            labelled = total + math.log(-math.expm1(blank - total)) + scores[prefix[-1]]
        if prefix and prefix[:-1] in beam:
            labelled = _log_sum(labelled, extended(prefix[:-1], prefix[-1]))
        following[prefix] = _log_sum(labelled, total + scores[-1]), total + scores[-1]
    worst_first = sorted((total, prefix) for prefix, (total, _) in following.items())

    def has_room(score: float) -> bool:
        return score > (worst_first[0][0] if len(following) == width else -math.inf)

    # As in TensorFlow, a prefix that has been pushed out and fails to come back isn't extended.
    rejected = set()
    for prefix in sorted(beam, key=beam.__getitem__, reverse=True):
        if prefix in rejected or not has_room(beam[prefix][0]):
            continue
        for label in range(len(scores) - 1):
            longer, score = (*prefix, label), extended(prefix, label)
            if longer in following:
                continue
            if not has_room(score):
                rejected.add(longer)
                continue
            if len(following) == width:
                del following[heapq.heappop(worst_first)[1]]
            following[longer] = score, -math.inf
            heapq.heappush(worst_first, (score, longer))
    return following


def _beams(scores: Array, lengths: Array, *, width: int, paths: int, merge: bool) -> tuple[Array, ...]:
    batch, steps, _ = scores.shape
    require(lengths.shape == (batch,) and (lengths <= steps).all(), "the lengths don't fit the scores")
    labels, counts = np.zeros((batch, paths, steps), INT64), np.zeros((batch, paths), INT64)
    totals = np.zeros((batch, paths), scores.dtype)
    for row, length in enumerate(lengths.tolist()):
        beam: dict[Labels, tuple[float, float]] = {(): (0.0, 0.0)}
        for step in scores[row, : max(length, 0)].tolist():
            beam = _advanced(beam, step, width)
        require(len(beam) >= paths, f"a sequence has fewer than {paths} paths")
        for path, prefix in enumerate(heapq.nlargest(paths, beam, key=beam.__getitem__)):
            kept = [label for label, _ in groupby(prefix)] if merge else prefix
            labels[row, path, : len(kept)] = kept
            counts[row, path], totals[row, path] = len(kept), beam[prefix][0]
    return labels, counts, totals


# CTC decoding of log probabilities whose last class is the blank: the labels of the best paths, filled up
# with zeros; how many each has; and their log probabilities. `merge` makes one label of a run of equal ones.
ctc_beam_search = define("ctc_beam_search", _beams_types, _beams, multiple=True)
