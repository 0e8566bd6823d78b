"""Random loops that write, append, swap and keep old versions of their state, against NumPy."""

import random

import numpy as np
import pytest

import asyncflow as af
from tests.passes.test_in_place import WAYS

# `a` and `b` are 4 x 5 x 256, `g` and `h` are 2 x n x 8, and `t` is a number.
STEADY = [
    "a = a.copy(); a[j] = b[j - 1] + t",
    "a = a.copy(); a[:, j] += a[:, 0]",
    "b = b.copy(); b[j, 1:3] = a[0, :2] - b[j, 2:4]",
    "b = b.copy(); b[1:] = b[:-1]",
    "a = a.copy(); a[j, j, j] = t",
    "c = a.copy(); c[..., j] = i; t = t + a[j, 0, j] + c[0, 1, j]; a = c",
    "c = a.copy(); c[j] = 1; b = c",
    "old = b[1]; b = b.copy(); b[1] = j; t = t + old[0, 0]",
    "a, b = b, a",
    "b = a",
    "t = t + a.max() - b[j].min()",
    "a = af.cond(j == 1, lambda: with_row(a, j), lambda: a)",
    "a = af.cond(j == 2, lambda: with_row(b, j), lambda: with_row(a, 0))",
]
GROWING = [
    "g = np.concatenate([g, a[:2, j, None, :8] + 1], axis=1)",
    "h = np.concatenate([h, g[:, -1:], h[:, :1] - t], axis=1)",
    "h = np.concatenate([g, h[:, -1:] + 1], axis=1)",
    "g = g.copy(); g[:, 0] += 1",
    "h = h.copy(); h[:, -1] = i",
    "g, h = h, g",
    "t = t + g.max() - (h[:, :1] @ g.transpose(0, 2, 1) > 0).sum().astype(np.float64)",
    "g = af.cond(j == 1, lambda: np.concatenate([g, h[:, :1]], axis=1), lambda: g)",
    "t = t + np.concatenate([g, h], axis=1).min()",
]


def with_row(x, j):
    x = x.copy()
    x[j] = x[j - 1] * 2
    return x


def program(seed, index):
    generator = random.Random(seed)
    lines = generator.choices(STEADY + GROWING * 2 * (seed % 2), k=generator.randint(2, 7))
    source = "\n    ".join(
        ["def step(i, a, b, g, h, t):", "j = index(i) % 4", *lines, "return i + 1, a, b, g, h, t"]
    )
    names = {"np": np, "af": af, "with_row": with_row, "index": index}
    exec(source, names)
    step = names["step"]
    return lambda *state: af.while_loop(lambda i, *_: i < 6, step, (np.int64(0), *state)), source


@pytest.mark.parametrize(
    "seed", [*range(8, 12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))]
)
def test_a_random_loop_agrees_with_numpy_however_it_is_run(seed):
    generator = np.random.default_rng(seed)
    shapes = [(4, 5, 256)] * 2 + [(2, 2, 8)] * 2 + [()]
    state = [generator.integers(-9, 9, shape).astype(np.float64) for shape in shapes]
    plain, source = program(seed, lambda i: i)
    before, expected = [x.copy() for x in state], plain(*state)
    for index, jit in WAYS:
        results = af.function(program(seed, index)[0], jit=jit)(*state)
        for result, wanted in zip([*results, *state], [*expected, *before], strict=True):
            np.testing.assert_allclose(
                result, wanted, rtol=1e-12, err_msg=f"{index.__name__}, {jit}: {source}"
            )
