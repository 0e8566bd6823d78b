"""Compares gradients with central differences."""

import numpy as np

import asyncflow as af

STEP = 1e-6


def floats(*shape, low=-1.0, high=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def weighted_sum(results):
    """One float that depends on every float in `results`, each in another way, and not linearly."""
    total = 0.0
    for at, result in enumerate(results if isinstance(results, tuple | list) else [results]):
        parts = [af.ops.real(result), af.ops.imag(result)] if result.dtype.kind == "c" else [result]
        for shift, part in enumerate(part for part in parts if part.dtype.kind == "f"):
            flat = af.ops.reshape(part, -1)
            phases = af.ops.iota(flat.shape[0]) + at + 0.5 * shift
            total = total + np.sin(flat * 0.3 + phases).sum()
    return total


def differences(f, arguments):
    found = []
    for at, argument in enumerate(arguments):
        slopes = np.zeros_like(argument)
        for index in np.ndindex(argument.shape):
            nudge = np.zeros_like(argument)
            nudge[index] = STEP
            up, down = (np.asarray(argument + sign * nudge) for sign in (1, -1))
            ends = [f(*arguments[:at], end, *arguments[at + 1 :]) for end in (up, down)]
            slopes[index] = (ends[0] - ends[1]) / (2 * STEP)
        found.append(slopes)
    return found


def specs_of(arguments, symbolic):
    """With `symbolic`, every size is unknown and has no known relation to any other."""
    return [af.Spec([None] * x.ndim if symbolic else x.shape, x.dtype) for x in arguments]


def check_gradient(f, *arguments, order=2, symbolic=True, specs=None):
    """Checks the derivatives of `f` with respect to all its arguments, up to `order`."""
    specs = specs or specs_of(arguments, symbolic)
    scalar = af.function(lambda *given: weighted_sum(f(*given)), jit=False).trace(*specs)
    gradient = af.grad(scalar, tuple(range(len(arguments)))).trace(*specs)
    for actual, expected in zip(gradient(*arguments), differences(scalar, arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
    if order > 1:
        check_gradient(gradient, *arguments, order=order - 1, specs=specs)
