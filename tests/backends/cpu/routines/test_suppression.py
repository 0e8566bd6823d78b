"""Native non-max suppression picks exactly what the NumPy kernels pick."""

import numpy as np
import pytest

from asyncflow.backends.cpu.clusters import Cluster, SuppressionCluster
from asyncflow.backends.cpu.routines.suppression import suppression_graph
from asyncflow.ops.models.selection import non_max_suppression, select_boxes
from tests.backends.cpu.native import Native, check_fenced, spec

SETTINGS = spec(dtype="int64"), spec(), spec()


def scene(count):
    """With ties, boxes of no area, corners in any order, and numbers that aren't finite."""
    rng = np.random.default_rng(count)
    boxes, scores = rng.integers(0, 12, (2, count, 4)).astype("f4"), rng.normal(size=(2, 3, count)).round(1)
    for array, oddity in zip((boxes, boxes, scores, scores), (np.nan, np.inf) * 2):
        array[rng.random(array.shape) < 0.02] = oddity
    scores[:, 1] = -9
    return boxes, scores.astype("f4")


def test_the_picks_are_the_same_and_in_the_same_order(target):
    native = Native(non_max_suppression, spec("n", "count", 4), spec("n", "c", "count"), *SETTINGS)
    assert [type(cluster) for cluster in native.clusters] == [SuppressionCluster]
    for count in 0, 1, 2, 15, 17, 333:
        for limit, overlap, floor in [(-1, 0.3, 0), (3, 0, -0.5), (2**62, 0.5, -np.inf), (70, -1, -1)]:
            given = *scene(count), np.array(limit), np.float32(overlap), np.float32(floor)
            np.testing.assert_array_equal(native(*given)[0], native.reference(*given), strict=True)


@pytest.mark.parametrize("count", [1, 17, 65])
def test_nothing_outside_its_arrays_is_touched(target, count):
    graph = suppression_graph()
    cluster = Cluster(graph.ops, graph.results, threads=2)
    boxes, scores = (
        np.zeros((2, count, 4), "f4"),
        np.broadcast_to(np.arange(count, dtype="f4"), (2, 3, count)),
    )
    rows = np.tile([count, *range(count)[::-1]], (2, 3, 1))
    check_fenced(cluster, [boxes, scores, np.array(count), np.float32(0.5), np.float32(-1)], [rows])


def test_one_class_comes_with_its_scores_and_soft_suppression_is_left_to_numpy():
    native = Native(select_boxes, spec("n", 4), spec("n"), *SETTINGS, spec())
    boxes, scores = scene(100)
    given = boxes[0], scores[0, 0], np.array(20), np.float32(0.2), np.float32(0)
    for got, wanted in zip(
        native(*given, np.float32(0)), native.reference(*given, np.float32(0)), strict=True
    ):
        np.testing.assert_array_equal(got, wanted, strict=True)
    assert native(*given, np.float32(0.5)) is None
    assert native(boxes[0, 1:], *given[1:], np.float32(0)) is None
