"""The error bounds that docs/cpu.md states for the vector maths functions."""

import math

import numpy as np
import pytest
from scipy.special import erf

from asyncflow import ops
from tests.backends.cpu.native import Native, spec

# In units of the last place, against the exact result.
BOUNDS = {
    ("exp", "float32"): 1.5,
    ("log", "float32"): 1.5,
    ("tanh", "float32"): 7,
    ("erf", "float32"): 7,
    ("expm1", "float32"): 3,
    ("log1p", "float32"): 2,
    ("sin", "float32"): 2,
    ("cos", "float32"): 2,
    **{(name, "float32"): 0.51 for name in ["exp2", "log2", "log10", "sinh", "cosh"]},
    **{(name, "float32"): 0.51 for name in ["arcsin", "arccos", "arctan"]},
    ("expm1", "float64"): 3,
    ("log1p", "float64"): 2,
    ("exp", "float64"): 1.5,
    ("log", "float64"): 1.5,
    ("tanh", "float64"): 4,
}


def worst_error(native, name, x):
    (result,) = native(x)
    with np.errstate(all="ignore"):
        if name == "erf":
            exact = erf(x.astype(np.float64))
        else:
            exact = getattr(np, name)(x.astype(np.float64 if x.dtype == np.float32 else np.longdouble))
        rounded = exact.astype(x.dtype)
        finite = np.isfinite(rounded) & (np.abs(rounded) < np.finfo(x.dtype).max)
        np.testing.assert_array_equal(result[~finite], rounded[~finite])
        return (np.abs(result - exact)[finite] / np.spacing(np.abs(rounded[finite]))).max(initial=0)


def compiled(name, dtype):
    return Native(lambda x: ops.erf(x) if name == "erf" else getattr(np, name)(x), spec("n", dtype=dtype))


@pytest.mark.parametrize(("name", "dtype"), BOUNDS)
def test_errors_stay_within_the_stated_bounds(target, name, dtype):
    generator = np.random.default_rng(0)
    any_bits = np.frombuffer(generator.bytes(400_000), dtype)
    reach = -math.log(np.finfo(dtype).smallest_subnormal) + 2
    usual = [generator.uniform(-limit, limit, 60_000).astype(dtype) for limit in (2, 10, reach)]
    assert worst_error(compiled(name, dtype), name, np.concatenate([any_bits, *usual])) <= BOUNDS[name, dtype]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, dtype in BOUNDS if dtype == "float32"])
def test_the_bounds_hold_for_every_float32(name):
    native = compiled(name, "float32")
    for start in range(0, 2**32, 2**22):
        x = np.arange(start, start + 2**22, dtype=np.uint32).view(np.float32)
        assert worst_error(native, name, x) <= BOUNDS[name, "float32"]


def test_float32_powers_are_rounded_from_float64(target):
    generator = np.random.default_rng(0)
    x, y = (generator.uniform(-limit, limit, 50_000).astype(np.float32) for limit in (30, 20))
    y[::2] = np.rint(y[::2])
    (result,) = Native(lambda x, y: x**y, spec("n"), spec("n"))(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, np.float_power(x, y).astype(np.float32), rtol=2**-23, atol=1e-45)


@pytest.mark.parametrize("function", [np.arctan2, np.hypot])
def test_float32_angles_and_lengths_are_rounded_from_float64(target, function):
    generator = np.random.default_rng(0)
    special = np.array([0, 1e-45, 1, 3e38, np.inf, np.nan], np.float32)
    pairs = np.reshape(np.meshgrid(*[np.concatenate([special, -special])] * 2), (2, -1))
    any_bits = np.frombuffer(generator.bytes(400_000), np.float32).reshape(2, -1)
    y, x = np.hstack([pairs, any_bits, generator.standard_normal((2, 50_000), np.float32)])
    (result,) = Native(lambda y, x: function(y, x), spec("n"), spec("n"))(y, x)
    with np.errstate(all="ignore"):
        exact = function(y.astype(np.float64), x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(result[finite]), np.signbit(exact[finite]))
    assert (np.abs(result[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= 0.51


def test_exact_logarithms_and_powers_are_exact():
    n = np.arange(11, dtype=np.float32)
    native = Native(lambda n: [np.log10(10**n), np.log2(np.exp2(-n * 14)) / -14, 3**n], spec("n"))
    np.testing.assert_array_equal(native(n), [n, n, [3**k for k in range(11)]])


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_curves_reach_one_exactly_and_never_pass_it(name):
    x = np.concatenate([np.linspace(3, 10, 200_000), [10, 1e30, np.inf]]).astype(np.float32)
    (result,) = compiled(name, "float32")(x)
    assert result.max() == 1 and (result[-3:] == 1).all()


def test_erf_keeps_its_last_bit_near_one_as_gelu_needs(target):
    x = np.linspace(-6, -2.41, 100_000, dtype=np.float32)
    assert worst_error(compiled("erf", "float32"), "erf", x) <= 1
