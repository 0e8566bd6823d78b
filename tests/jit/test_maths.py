"""The error bounds that docs/performance.md states for the vector maths functions."""

import math

import numpy as np
import pytest
from scipy.special import erf

from asyncflow import ops
from tests.jit.native import Native, spec

# In units of the last place, against the exact result.
BOUNDS = {
    ("exp", "float32"): 1.5,
    ("log", "float32"): 1.5,
    ("tanh", "float32"): 7,
    ("erf", "float32"): 7,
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
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
def test_the_bounds_hold_for_every_float32(name):
    native = compiled(name, "float32")
    for start in range(0, 2**32, 2**22):
        x = np.arange(start, start + 2**22, dtype=np.uint32).view(np.float32)
        assert worst_error(native, name, x) <= BOUNDS[name, "float32"]


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_curves_reach_one_exactly_and_never_pass_it(name):
    x = np.concatenate([np.linspace(3, 10, 200_000), [10, 1e30, np.inf]]).astype(np.float32)
    (result,) = compiled(name, "float32")(x)
    assert result.max() == 1 and (result[-3:] == 1).all()
