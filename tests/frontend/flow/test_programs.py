"""Programs in the styles of public code, written without regard to what is supported, compile unchanged."""

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.flow.comparing import assert_as_python
from tests.frontend.flow.programs import algebra, boxes, decoding, rules, stencils  # noqa: F401
from tests.frontend.flow.programs.catalogue import PROGRAMS
from tests.frontend.numpy.comparing import reloaded


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_pythons_results(name):
    function, arguments, _ = PROGRAMS[name]
    assert_as_python(af.function(function, jit=False), function, *arguments(np.random.default_rng(0), 12))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_pythons_results_natively_at_every_size_and_after_a_load(name, tmp_path):
    function, arguments, timed = PROGRAMS[name]
    compiled = af.function(function)
    for size in (timed, 12, 21, 17):
        args = arguments(np.random.default_rng(size), size)
        assert_as_python(compiled, function, *args)
    assert_as_python(reloaded(compiled, tmp_path), function, *args)
