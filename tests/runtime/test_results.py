"""A result is the caller's own, and an argument is never written."""

import numpy as np
import pytest

import asyncflow as af

WEIGHTS = np.arange(4.0)


@pytest.mark.parametrize("jit", [True, False])
def test_changing_a_result_changes_nothing_else(jit):
    variable, kept = af.Variable(WEIGHTS), WEIGHTS.copy()
    cached = af.op(returns=af.Spec([4], "float64"), name="results.cached")(lambda: kept)

    @af.function(jit=jit)
    def f(x):
        y = x + 0
        return x, x.reshape(2, 2), af.constant(WEIGHTS), variable.read(), variable.assign(y), cached(), y, y

    x = WEIGHTS.copy()
    for _ in range(2):
        for result in f(x):
            assert result.ravel().tolist() == [0, 1, 2, 3]
            result += 1
    x += 1
    assert variable.read().tolist() == kept.tolist() == [0, 1, 2, 3]


async def test_a_started_calls_result_can_be_changed_while_others_use_it():
    async with af.function(lambda x: x + 1).start(WEIGHTS) as call:
        (await call.results)[:] = 0
        assert (await call.results).tolist() == [1, 2, 3, 4]


def test_a_kernel_cannot_write_to_its_argument():
    @af.op(returns=lambda x: x)
    def vandal(x):
        x[0] = 9
        return x

    with pytest.raises(af.OpError, match="read-only"):
        af.function(lambda x: vandal(x))(WEIGHTS)


@pytest.mark.parametrize("jit", [True, False])
async def test_every_way_of_calling_gives_the_same_bits(jit):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(70, 90)).astype("f"), rng.normal(size=(200, 70)).astype("f")

    @af.function(jit=jit)
    def f(x):
        h = np.tanh(x @ w * 0.3 + 1)
        return h * 3 + 1, np.exp(h).sum(axis=1)

    async with f.start(x) as call:
        started = [await result for result in call.results]
    for results in (started, await f.acall(x), f(x)):
        assert [result.tobytes() for result in results] == [result.tobytes() for result in f(x)]
