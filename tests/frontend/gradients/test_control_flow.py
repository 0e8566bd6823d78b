"""Gradients through calls, branches and loops."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from tests.frontend.gradients.differences import check_gradient, floats


@af.function
def layer(x, w):
    return np.tanh(x @ w)


def test_calls():
    check_gradient(lambda x, w: layer(layer(x, w), w), floats(1, 2), floats(2, 2))


@pytest.mark.parametrize("shift", [-5, 5])
def test_cond(shift):
    def f(x, y):
        return af.cond(x.sum() + shift > 0, lambda: (np.sin(x) * y, y), lambda: (x[:1] ** 2, y * 0 + 1))

    check_gradient(f, floats(3), floats(1))


@pytest.mark.parametrize("index", [0, 1, 7])
def test_switch(index):
    branches = [np.sin, lambda x: x * x, np.exp]
    check_gradient(lambda x: af.switch((x.sum() > 99) + index, branches, x), floats(2))


def test_the_branch_not_taken_adds_no_nan():
    assert af.grad(lambda x: af.cond(x > 0, np.sqrt, lambda x: -x, x))(-4.0) == -1


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_while_loop(trips):
    def f(x, w):
        step = lambda i, a, b: (i + 1, np.tanh(a * w + b), a * b)  # noqa: E731
        return af.while_loop(lambda i, a, b: i < trips, step, (0, x, np.ones_like(x)))[1:]

    check_gradient(f, floats(2), floats(1))


def test_state_that_turns_active_late():
    def f(x):
        return af.while_loop(
            lambda i, *_: i < 4, lambda i, a, b, c: (i + 1, b, c, c * x), (0, 1.0, 1.0, 1.0)
        )[1]

    check_gradient(f, floats())


def test_a_trip_count_that_depends_on_the_argument():
    def root(x):
        return af.while_loop(lambda r: np.abs(r * r - x) > 1e-14, lambda r: (r + x / r) / 2, (x,))[0]

    assert af.grad(root)(4.0) == pytest.approx(0.25)
    assert af.grad(af.grad(root))(4.0) == pytest.approx(-1 / 32)


@pytest.mark.parametrize("symbolic", [False, True])
def test_state_that_grows(symbolic):
    def f(x):
        return af.while_loop(lambda a: a.shape[0] < 6, lambda a: np.concatenate([np.sin(a), x * a[-1]]), (x,))

    check_gradient(f, floats(2), symbolic=symbolic)


@pytest.mark.parametrize("rows", [0, 3])
def test_map(rows):
    check_gradient(
        lambda xs, w: af.map(lambda row: (np.sin(row * w), row.sum()), xs), floats(rows, 2), floats(2)
    )


@pytest.mark.parametrize("trips", [0, 4])
def test_an_array_that_a_loop_both_indexes_and_uses_whole(trips):
    def f(x):
        def step(i, total):
            return i + 1, np.sin(total * x[i % 2].sum() + ops.take(x, -1, axis=-1) * x.sum())

        return af.while_loop(lambda i, _: i < trips, step, (0, x[:, 0]))[1]

    check_gradient(f, floats(2, 3))


def test_loops_and_branches_within_loops():
    def inner(row, w):
        def step(i, a):
            return i + 1, af.cond(i % 2 == 0, lambda: np.cos(a * w), lambda: a * row)

        return af.while_loop(lambda i, a: i < 3, step, (0, row))[1]

    check_gradient(lambda xs, w: af.map(lambda row: inner(row, w), xs), floats(2, 1), floats())


def test_a_third_derivative_through_a_loop():
    def fifth_power(x):
        return af.while_loop(lambda i, a: i < 4, lambda i, a: (i + 1, a * x), (0, x))[1]

    assert af.grad(af.grad(af.grad(fifth_power)))(2.0) == 240


def test_an_op_without_a_rule_matters_only_on_the_path():
    def f(x):
        def step(i, a, b):
            return i + 1, a * x, ops.bitcast(ops.bitcast(b * x, dtype=b.dtype), dtype=b.dtype)

        return af.while_loop(lambda i, *_: i < 2, step, (0, x, x))

    assert af.grad(lambda x: f(x)[1])(np.array(2.0)) == 12
    with pytest.raises(af.TraceError, match=r"test_control_flow.py:\d+: the op 'bitcast' has no gradient"):
        af.grad(lambda x: f(x)[2])(np.array(2.0))


@pytest.mark.parametrize(("n", "m"), [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1)])
def test_different_symbolic_sizes_unbroadcast_at_run_time(n, m):
    check_gradient(lambda a, b: a * b, floats(n), floats(m, seed=1))


def test_arguments_of_unknown_rank():
    gradient = af.grad(lambda a, b: ops.reduce_sum(a * b, axes=None, keepdims=False), (0, 1))
    gradient.trace(af.Spec(None, float), af.Spec(None, float))
    of_a, of_b = gradient(np.ones((2, 3)), np.arange(3.0))
    assert (of_a.tolist(), of_b.tolist()) == ([[0, 1, 2]] * 2, [2, 2, 2])
