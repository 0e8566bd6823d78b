"""Programs written in plain NumPy, without regard to what is supported, compile unchanged."""

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import assert_same, plainly, reloaded, traces_of
from tests.frontend.numpy.programs import features, finance, ranking, signals  # noqa: F401
from tests.frontend.numpy.programs.catalogue import PROGRAMS

# These have a Python loop over a size, and so are traced for each.
UNROLLED = {"viterbi", "forward_fill_and_smooth"}


def test_there_are_forty():
    assert len(PROGRAMS) == 40


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_numpys_results_at_every_size_and_after_a_load(name, tmp_path):
    function, arguments = PROGRAMS[name]
    compiled = af.function(function)
    for size in (9, 12, 17, 14):
        args = arguments(np.random.default_rng(size), size)
        expected = plainly(function, *args)
        assert_same(compiled(*args), expected)
    assert len(traces_of(compiled)) == (4 if name in UNROLLED else 2)
    assert_same(reloaded(compiled, tmp_path)(*args), expected)
