"""Non-max suppression, against its definition, for more boxes than one block of them."""

import numpy as np
import pytest

from asyncflow.ops.models.selection import non_max_suppression, overlaps_among, select_unlike


def greedy(likeness, scores, limit, most, floor):
    taken = []
    for at in sorted(range(len(scores)), key=lambda at: -scores[at]):
        if len(taken) < limit and scores[at] > floor and not (likeness[at, taken] > most).any():
            taken.append(at)
    return taken


@pytest.mark.parametrize("count", [0, 1, 95, 96, 97, 400])
@pytest.mark.parametrize("limit", [-1, 0, 3, 70, 2**62])
def test_each_box_is_taken_unless_it_overlaps_a_better_one(count, limit):
    rng = np.random.default_rng(count)
    boxes, scores = rng.integers(0, 12, (2, count, 4)).astype("f4"), rng.random((2, 3, count), "f4").round(1)
    scores[:, 1] = 0
    settings, everything = (np.array(limit), np.float32(0.3), np.float32(0)), np.arange(count)
    with np.errstate(invalid="ignore"):
        found = non_max_suppression.kernel(boxes, scores, *settings)
        overlaps = [overlaps_among(own)(everything[:, None], everything) for own in boxes]
    assert found.tolist() == [
        [image, label, box]
        for image, label in np.ndindex(2, 3)
        for box in greedy(overlaps[image], scores[image, label], *settings)
    ]


def test_overlap_is_the_intersection_over_the_union_whichever_corners_are_given():
    overlaps = overlaps_among(np.array([[0, 0, 2, 4], [3, 2, 1, 0], [5, 5, 6, 6]], float))
    assert overlaps(np.array([0]), np.arange(3)).tolist() == [1, 0.2, 0]


def test_a_likeness_need_not_be_symmetric():
    rng = np.random.default_rng(0)
    arguments = rng.random((300, 300)), rng.random(300), np.array(300), np.array(0.99), np.array(0.1)
    assert select_unlike.kernel(*arguments)[0].tolist() == greedy(*arguments)
