"""Holds a converted function's results, and what it wrote to its arguments, to Python's."""

import copy

import numpy as np

from tests.frontend.numpy.comparing import assert_same


def assert_alike(actual, expected):
    """A Python number takes on the dtype of the values that it meets on other paths."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        assert isinstance(actual, list if isinstance(expected, list) else tuple)
        assert len(actual) == len(expected)
        for own, other in zip(actual, expected):
            assert_alike(own, other)
    elif expected is None:
        assert actual is None
    elif type(expected) in (bool, int, float):
        assert np.ndim(actual) == 0
        np.testing.assert_allclose(actual, expected, rtol=1e-6 if np.asarray(actual).itemsize == 4 else 1e-9)
    elif isinstance(expected, str):
        assert np.asarray(actual, object).item() in (expected, expected.encode())
    else:
        assert_same(actual, expected)


def assert_as_python(compiled, function, *args):
    own, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    assert_alike(compiled(*own), expected)
    assert_alike(own, theirs)
