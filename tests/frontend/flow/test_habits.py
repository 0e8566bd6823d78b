"""Python's control flow on traced values gives Python's answers, from one trace and after a load."""

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.flow.comparing import assert_as_python
from tests.frontend.flow.habits import HABITS
from tests.frontend.numpy.comparing import reloaded, traces_of

CALLS = [(np.random.default_rng(seed).normal(size=6), seed % 4) for seed in range(12)]


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_gives_pythons_answers(name, jit, tmp_path):
    function = HABITS[name]
    compiled = af.function(function, jit=jit)
    for args in CALLS:
        assert_as_python(compiled, function, *args)
    assert len(traces_of(compiled)) == 1
    if jit:
        assert_as_python(reloaded(compiled, tmp_path), function, *CALLS[3])
