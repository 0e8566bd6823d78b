"""Holds a compiled function's results to NumPy's."""

import copy
import warnings

import ml_dtypes
import numpy as np

import asyncflow as af

# Relative, then absolute, by item size. A narrow float's relative error is no excuse for a small element.
TOLERANCES = {2: (5e-3, 1e-4), 4: (2e-4, 2e-4), 8: (1e-9, 1e-9)}
BFLOAT16_TOLERANCE = 4e-2, 1e-4


def tolerance_of(dtype):
    return (
        BFLOAT16_TOLERANCE if dtype == ml_dtypes.bfloat16 else TOLERANCES[np.zeros((), dtype).real.itemsize]
    )


def plainly(function, *args):
    """What NumPy gives, on copies of the arguments."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*copy.deepcopy(args))


def assert_same(actual, expected, tolerance=(0.0, 0.0)):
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
    relative, absolute = np.maximum(tolerance, tolerance_of(expected.dtype))
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, expected, rtol=relative, atol=absolute)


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
