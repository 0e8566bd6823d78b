"""Loops that run natively from start to end."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow.backends.cpu.clusters import LoopCluster
from tests.backends.cpu.native import Native, random, spec

COUNT = spec(dtype="int64")


def native_loop(function, *specs, on_numpy=()):
    native = Native(function, *specs, on_numpy={"less", "greater", "not_equal", *on_numpy})
    assert any(isinstance(cluster, LoopCluster) for cluster in native.clusters)
    return native


def test_scalar_state_may_swap_places():
    def fibonacci(n):
        return af.while_loop(lambda i, a, b: i < n, lambda i, a, b: (i + 1, b, a + b), (0, 0, 1))

    native = native_loop(fibonacci, COUNT)
    for count in (1, 2, 90):
        native.check(np.array(count))
    assert native(np.array(200)) is None  # The tracer checks Python's integers for overflow.


def test_a_scalar_loop_with_a_branch_and_a_table():
    weights = np.arange(7)

    def collatz(n):
        def step(n, total):
            return af.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), total + af.constant(
                weights
            )[n % 7]

        return af.while_loop(lambda n, total: n != 1, step, (n, 0))

    native_loop(collatz, COUNT).check(np.array(27))


def test_a_long_loop_resumes_where_it_left_off_and_polls():
    def triangle(n):
        return af.while_loop(lambda i, total: i < n, lambda i, total: (i + 1, total * 3 % 1001 + i), (0, 0))

    polls = []
    count, _ = native_loop(triangle, COUNT)(np.array(30_000_000), poll=lambda: polls.append(None))
    assert count == 30_000_000 and len(polls) > 3


@pytest.mark.parametrize("shape", [(), (3, 20)])
def test_an_endless_loop_can_be_cancelled(shape):
    native = native_loop(
        lambda x: af.while_loop(lambda x: x.sum() < 1, lambda x: (x * 2,), (x,)), spec(*shape)
    )
    remaining = iter(range(3))
    with pytest.raises(StopIteration):
        native(np.zeros(shape, np.float32), poll=lambda: next(remaining))


def test_a_recurrence_leaves_its_arguments_alone():
    weights = random(20, 20) / 5

    def recur(xs, h):
        return af.while_loop(
            lambda t, h: t < xs.shape[0], lambda t, h: (t + 1, np.tanh(h @ weights + xs[t])), (0, h)
        )

    native, h = native_loop(recur, spec("t", "b", 20), spec("b", 20)), random(3, 20)
    native.check(random(50, 3, 20), h, tolerance=1e-4)
    np.testing.assert_array_equal(h, random(3, 20))


@pytest.mark.parametrize("count", [1, 31, 32, 33, 500])
def test_stacked_outputs_grow(count):
    native_loop(lambda xs: af.map(lambda x: (np.exp(x), x.sum()), xs), spec("n", "k")).check(random(count, 9))


def test_a_bad_index_in_a_late_iteration_is_declined():
    native = native_loop(
        lambda x, n: af.while_loop(lambda i, total: i < n, lambda i, total: (i + 1, total + x[i]), (0, x[0])),
        spec("n"),
        COUNT,
    )
    native.check(random(9), np.array(9))
    assert native(random(9), np.array(10)) is None
