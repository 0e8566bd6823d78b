"""Programs written in plain NumPy, without regard to what is supported, compile unchanged."""

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import assert_same, plainly, reloaded, traces_of
from tests.frontend.numpy.programs import features, finance, objects, ranking, science, signals  # noqa: F401
from tests.frontend.numpy.programs.catalogue import PROGRAMS

# Four sizes make two traces, unless Python loops over the size or spells it out, or it doesn't vary.
TRACES = {
    "viterbi": 4,
    "columns_in_a_dict": 4,
    "kalman_filter": 1,
    "robot_arm": 1,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_numpys_results_at_every_size_and_after_a_load(name, tmp_path):
    function, arguments = PROGRAMS[name]
    compiled = af.function(function)
    for size in (9, 12, 17, 14):
        args = arguments(np.random.default_rng(size), size)
        expected = plainly(function, *args)
        assert_same(compiled(*args), expected)
    assert len(traces_of(compiled)) == TRACES.get(name, 2)
    assert_same(reloaded(compiled, tmp_path)(*args), expected)
