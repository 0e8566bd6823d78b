"""Seeded random programs over the ops that fuse, against NumPy."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow.backends.cpu.llvm.compiler import counts
from tests.backends.cpu.native import Native, random, spec


def grow(choose, values):
    """One more value from the earlier ones. `choose(n)` is a random number below n."""
    x = values[-1 - choose(min(len(values), 4))]
    other, axis = values[choose(len(values))], choose(x.ndim) if x.ndim else None
    match choose(13) if x.ndim else 0:
        case 0:
            return np.tanh(x) + 0.5
        case 1 | 2 | 3:
            return [np.add, np.multiply, np.maximum][choose(3)](x, other)
        case 4:
            return x.sum(axis, keepdims=True) / 4
        case 5:
            return x - x.max(-1, keepdims=True)
        case 6:
            return np.moveaxis(x, axis, choose(x.ndim))
        case 7:
            return x.reshape(-1, x.shape[-1]) if choose(2) else x.reshape(x.shape[::-1])
        case 8:
            return x[
                (slice(None),) * axis
                + ([slice(None, None, -1), slice(0, None, 2), slice(-3, None)][choose(3)],)
            ]
        case 9:
            return np.concatenate([x, x * 2], axis)
        case 10:
            return np.tanh(x @ np.swapaxes(other, -1, -2) / 8)
        case 11:
            return np.take(x, np.array([0, -1, 0]), axis)
    return x.max(axis)


def random_program(seed, inputs):
    """The choices of a program that is valid for these inputs, and a function that replays them."""
    generator, values, script = np.random.default_rng(seed), list(inputs), []
    while len(script) < 14:
        choices = []

        def choose(limit, choices=choices):
            choices.append(int(generator.integers(limit)))
            return choices[-1]

        try:
            value = grow(choose, values)
        except ValueError:
            continue
        if value.size < 20_000:
            values.append(value)
            script.append(choices)

    def replay(a, b, c):
        values = [a, b, c]
        for choices in script:
            values.append(grow(lambda limit, rest=iter(choices): next(rest), values))  # noqa: B008
        return values[-1] + 1, values[-2] * 2, values[8] - 1

    return replay


def run_program(seed):
    m, n = [(4, 16), (9, 9), (3, 21)][seed % 3]
    inputs = random(2, m, n), random(m, n), random(n)
    sizes = ("m", "n") if seed % 2 else (m, n)
    native = Native(random_program(seed, inputs), spec(2, *sizes), spec(*sizes), spec(sizes[1]))
    # A result may be only the rounding left when numbers near 1 cancel.
    native.check_between_guards(*inputs, tolerance=1e-4, least_scale=0.01)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_agree_with_numpy(seed):
    run_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 1000))
def test_many_more_random_programs(seed):
    run_program(seed)


def test_ops_that_stay_on_numpy_split_a_segment_as_little_as_possible():
    def interleaved(x):
        parts = [np.exp(np.sort(np.tanh(x + k))) for k in range(4)]
        return sum(parts)

    native = Native(interleaved, spec("n"), on_numpy=["sort"])
    native.check(random(9))
    assert len(native.clusters) == 2


def test_a_long_chain_reuses_a_few_kernels():
    def chain(x):
        for step in range(1500):
            x = x * 0.999 + step / 1000
        return x

    before = counts.loaded
    Native(chain, af.Spec(["n"], "float32")).check(random(33), tolerance=0)
    assert counts.loaded - before <= 5
