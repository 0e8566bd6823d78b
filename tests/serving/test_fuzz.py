"""A seeded run of the fuzz targets."""

import random

import pytest

from tests.fuzzing.test_readers import mutated
from tests.serving.fuzz_targets import JSON_BODIES, OUTCOMES, TARGETS, json_input, rest_json

ODDITIES = [None, True, 0, -1, 2**31, 2**64, 1e308, float("nan"), "", "\ud800", "x", "BYTES", "sum"]
ODDITIES += [[], [[]], [None], {}, {"b64": 1}, {"\ud800": 1}]
COUNTS = [2000, pytest.param(50_000, marks=pytest.mark.slow)]
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.__name__)


def with_oddities(value, chance):
    """The same JSON with a few of its parts swapped for others, or left out."""
    if chance.random() < 0.08:
        return chance.choice(ODDITIES)
    if isinstance(value, dict):
        return {key: with_oddities(item, chance) for key, item in value.items() if chance.random() > 0.03}
    return [with_oddities(item, chance) for item in value] if isinstance(value, list | tuple) else value


def outcomes(target, inputs):
    """How many were answered, and how many refused."""
    OUTCOMES.clear()
    for data in inputs:
        target(data)
    return OUTCOMES[target.__name__, True], OUTCOMES[target.__name__, False]


@each_target
def test_the_seeds_are_valid_requests(target):
    assert outcomes(target, TARGETS[target]) == (len(TARGETS[target]), 0)


@each_target
@pytest.mark.parametrize("count", COUNTS)
def test_damaged_requests_are_answered_or_refused(target, count):
    chance = random.Random(count)
    damaged = (mutated(chance.choice(TARGETS[target]), chance) for _ in range(count))
    assert min(outcomes(target, [b"", *damaged])) > count / 100


@pytest.mark.parametrize("count", COUNTS)
def test_json_of_the_wrong_form_is_answered_or_refused(count):
    chance = random.Random(count)
    bodies = chance.choices(list(JSON_BODIES.items()), k=count)
    odd = (json_input(path, with_oddities(fields, chance)) for path, fields in bodies)
    assert min(outcomes(rest_json, odd)) > count / 10
