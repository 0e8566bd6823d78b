"""Seeded random numbers follow their distributions, and depend on the seed alone."""

import numpy as np
import pytest
from scipy import stats

import asyncflow as af
from asyncflow import random
from tests.frontend.numpy.comparing import assert_same, reloaded, traces_of

COUNT = 20_000


def draws(seed, x):
    first, second = random.split(seed)
    return (
        random.uniform(first, x.shape, -1, 1, np.float32),
        random.normal(second, x.shape, scale=2),
        random.integers(seed, 3, -5, 5),
        random.permutation(seed, x),
        random.permutation([seed, 1], len(x)),
        random.categorical(seed, x),
    )


def test_draws_are_the_same_traced_loaded_and_plain(tmp_path):
    compiled = af.function(draws).trace(0, af.Spec(["n", 3], "float64"))
    loaded = reloaded(compiled, tmp_path)
    for seed in (0, 7, -1):
        x = np.arange(12.0 + 3 * seed).reshape(-1, 3) % 2
        assert_same(compiled(seed, x), draws(seed, x))
        assert_same(loaded(seed, x), draws(seed, x))
    assert len(traces_of(compiled)) == 1


def test_the_numbers_for_a_seed_never_change():
    assert random.integers(0, 4, 0, 1000).tolist() == [204, 617, 830, 418]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_follow_their_distributions(dtype):
    assert stats.kstest(random.uniform(1, COUNT, 2, 5, dtype), "uniform", (2, 3)).pvalue > 0.01
    assert stats.kstest(random.normal(1, COUNT, 2, 5, dtype), "norm", (2, 5)).pvalue > 0.01


def test_a_narrow_uniform_never_rounds_up_to_one():
    assert all(random.uniform(1, COUNT, dtype=dtype).max() < 1 for dtype in ("float16", "bfloat16"))


def test_choices_have_their_frequencies():
    assert stats.chisquare(np.bincount(random.integers(2, COUNT, 3, 10) - 3, minlength=7)).pvalue > 0.01
    weights = np.array([0.1, 0.2, 0.7])
    chosen = random.categorical(2, np.tile(np.log(weights), (COUNT, 1)))
    assert stats.chisquare(np.bincount(chosen), weights * COUNT).pvalue > 0.01
    assert sorted(random.permutation(2, 50)) == list(range(50)) != list(random.permutation(2, 50))


def test_near_seeds_and_different_kinds_of_draw_are_uncorrelated():
    seeds = [0, 1, 2, [0, 1], [1, 0], *random.split(0)]
    rows = [random.uniform(seed, COUNT) for seed in seeds] + [abs(random.normal(0, COUNT))]
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.03


def test_a_seed_must_be_an_integer():
    with pytest.raises(af.TraceError, match="a seed is an integer"):
        random.uniform(0.5, 3)
