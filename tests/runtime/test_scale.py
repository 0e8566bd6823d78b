"""Long programs and long loops, in flat stack and memory."""

from functools import reduce

import numpy as np
import pytest
import trio

import asyncflow as af
from tests.allocations import peak_bytes


def counting(step, jit):
    return af.function(
        lambda n: af.while_loop(lambda i, s: i < n, lambda i, s: (i + 1, s + step(i)), (0, 0))[1], jit=jit
    )


@af.op(returns=lambda x: x, name="scale.echo")
async def echo(x):
    return x


@pytest.mark.parametrize("jit", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_million_iterations(jit):
    assert counting(lambda i: i, jit)(1_000_000) == 499_999_500_000


@pytest.mark.parametrize("step", [lambda i: i, echo], ids=["arithmetic", "async"])
def test_memory_does_not_grow_with_the_trip_count(step):
    f = counting(step, jit=False)
    assert peak_bytes(lambda: f(3000)) < peak_bytes(lambda: f(100)) + 100_000


@pytest.mark.slow
def test_a_million_iterations_that_each_await():
    assert counting(echo, jit=False)(1_000_000) == 499_999_500_000


@pytest.mark.parametrize("length", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("jit", [True, False])
def test_a_long_chain_holds_only_a_few_arrays(length, jit, tmp_path):
    @af.function
    def chain(x):
        return reduce(lambda y, _: (y + 1) ^ 2, range(length // 2), x)  # A `for` would become one loop op.

    x = np.zeros(1000, np.int64)
    af.save(tmp_path / "chain.afb", chain.trace(x))
    loaded, wanted = af.load(tmp_path / "chain.afb", jit=jit)["main"], chain.__wrapped__(x)
    assert np.array_equal(loaded(x), wanted)
    assert peak_bytes(lambda: loaded(x)) < 10 * x.nbytes


def test_a_long_chain_of_async_ops_needs_no_stack():
    @af.function(jit=False)
    def chain(x):
        return reduce(lambda y, _: echo(y) + 1, range(3000), x)

    assert chain(0) == 3000


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    "step", [lambda i: i, echo, af.op(returns=lambda x: x, name="scale.same")(lambda x: x)]
)
async def test_an_endless_loop_can_be_cancelled(step, jit):
    f = counting(step, jit)
    assert await f.acall(3) == 3
    with trio.move_on_after(0.05) as scope:
        await f.acall(2**62)
    assert scope.cancelled_caught
    assert await f.acall(4) == 6
