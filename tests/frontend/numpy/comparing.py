"""Holds a compiled function's results to NumPy's."""

import copy
import warnings

import numpy as np

import asyncflow as af

# By item size: float16 and bfloat16, float32, float64.
TOLERANCES = {2: 4e-2, 4: 2e-4, 8: 1e-9}


def plainly(function, *args):
    """What NumPy gives, on copies of the arguments."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*copy.deepcopy(args))


def assert_same(actual, expected, tolerance=0.0):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for own, other in zip(actual, expected):
            assert_same(own, other, tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "UT":
        expected = np.array([text.encode() for text in expected.flat], object).reshape(expected.shape)
    expected = expected.astype(object) if expected.dtype.kind == "S" else expected
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biuO":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = max(tolerance, TOLERANCES[expected.real.dtype.itemsize])
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_as_numpy(function, *args, **options):
    """Compiles `function`, checks one call, and returns the compiled function."""
    compiled = af.function(function, **options)
    assert_same(compiled(*args), plainly(function, *args))
    return compiled


def reloaded(function, folder):
    af.save(folder / "function.afb", {"main": function})
    return af.load(folder / "function.afb")["main"]


def traces_of(function):
    return [compiled.trace for compiled in function._compiled]
