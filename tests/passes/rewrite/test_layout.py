import math
import random
from contextlib import suppress

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.passes.rewrite.layout import LAYOUT
from tests.passes.rewrite.checking import check


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.reshape(np.arange(math.prod(shape)) ** 3 % 11 % 5 - 2.0, shape)


def convolved(x):
    """With its channels first, as ONNX and PyTorch have them."""
    spatial = x.ndim - 2
    ones, filters = (1,) * spatial, whole_numbers(*(3,) * spatial, x.shape[1], 4)
    geometry = {"strides": ones, "dilations": ones, "padding": ((1, 1),) * spatial, "groups": 1}
    return np.moveaxis(ops.conv(np.moveaxis(x, 1, -1), filters, **geometry), -1, 1)


BETWEEN = {
    "bias and activation": lambda x: np.maximum(x + whole_numbers(4, 1, 1), 0),
    "residual": lambda x: x + convolved(x),
    "joined": lambda x: np.concatenate([x, x * 2], axis=1),
    "padded": lambda x: np.pad(x, ((0, 0), (0, 0), (1, 0), (2, 1)), mode="edge"),
    "sliced": lambda x: x[:, 1:, ::2],
    "taken": lambda x: np.take(x, np.array([0, 0, 4]), axis=-2),
    "squeeze and excite": lambda x: x * x.max(axis=(2, 3), keepdims=True),
    "scaled by its size": lambda x: x * x.shape[2],
}


@pytest.mark.parametrize("free", [(), (2, 5, 6)])
@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_first_and_last_transposes_are_left(name, free):
    counts = check(
        LAYOUT, lambda x: convolved(BETWEEN[name](convolved(x))), whole_numbers(2, 3, 5, 6), free=free
    )
    assert counts["transpose"] == 2


def test_a_branch_is_rewritten_too():
    def model(x):
        return af.cond(x.sum() > -99, lambda: convolved(-convolved(x)), lambda: convolved(x))

    assert check(LAYOUT, model, whole_numbers(2, 3, 5))["transpose"] == 4


def test_traced_numpy_gets_the_rewrite():
    f = af.function(lambda x: convolved(np.tanh(convolved(x)))).trace(af.Spec([1, 3, 5, 6], "float64"))
    assert [op.name for op in f._compiled[0].executable.lowered.ops].count("transpose") == 2


def step(rng, values):
    x, y = rng.choice(values[-2:]), rng.choice(values)
    axis, keep = rng.randrange(-x.ndim, x.ndim), rng.random() < 0.7
    axes = rng.choice([None, tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))])
    steps = [
        lambda: convolved(x),
        lambda: x - y,
        lambda: np.where(x > 0, y, whole_numbers(*x.shape[axis:])),
        lambda: np.divmod(x, 2)[0],
        lambda: np.concatenate([x, y], axis),
        lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
        lambda: x.sum(axes, keepdims=keep),
        lambda: (x > 0).any(axes, keepdims=keep) * 1.0,
        lambda: np.take(x, np.array(rng.choice([0, [1, -1], [[0], [1]]])), axis),
        lambda: np.flip(x, axis),
        lambda: np.pad(x, [(rng.randrange(2), rng.randrange(3)) for _ in x.shape], constant_values=7),
    ]
    return rng.choice(steps)()


def following(seeds):
    def program(x):
        values = [x, convolved(x)]
        for seed in seeds:
            values.append(step(random.Random(seed), values))
        return values[-3:]

    return program


@pytest.mark.parametrize("numbers", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.slow)])
def test_random_programs_give_the_same_results(numbers):
    for number in numbers:
        x, seeds = whole_numbers(*[(2, 4, 3), (2, 4, 3, 5), (4, 4, 4, 4), (1, 4, 2, 3, 2)][number % 4]), []
        for seed in range(8 * number, 8 * number + 8):
            with suppress(ValueError, IndexError):  # The step doesn't fit.
                following([*seeds, seed])(x)
                seeds.append(seed)
        check(LAYOUT, following(seeds), x, free=(5,) if number % 3 else ())


def test_a_bad_index_fails_the_same_op():
    picks = np.array([1, 5])
    assert (
        check(LAYOUT, lambda x, at: convolved(x).take(at, axis=2), whole_numbers(1, 2, 5), picks)["take"] == 1
    )
