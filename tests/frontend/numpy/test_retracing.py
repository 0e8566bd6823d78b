"""Calls that differ in sizes or numbers share a handful of traces, and never the wrong one."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import asyncflow as af
from asyncflow.frontend.calling.trace_sets import MAX_AUTOMATIC_TRACES
from tests.frontend.numpy.comparing import assert_same, reloaded, traces_of


def counted(function, **options):
    """The compiled function, and a list with an item for each time that its Python ran."""
    runs = []

    def counting(*args):
        runs.append(None)
        return function(*args)

    return af.function(counting, jit=False, **options), runs


def test_500_sizes_make_two_traces():
    compiled, runs = counted(lambda x, y: (x + y)[x > 2].sum() / max(len(x), 1) + np.arange(len(y)))
    for size in range(500):
        x = np.arange(float(size))
        assert_same(compiled(x, x), 2 * x[3:].sum() / max(size, 1) + x)
    assert len(runs) == 2


def test_sizes_that_vary_apart_make_a_handful():
    compiled, runs = counted(lambda x, y: x.sum(1)[:, None] + y)
    rng = np.random.default_rng(0)
    for n, m, k in [(2, 2, 2), (3, 3, 3), (4, 4, 3), *rng.integers(0, 30, (200, 3))]:
        assert compiled(np.ones((n, m)), np.ones(k)).shape == (n, k)
    assert len(runs) <= 5


def test_500_python_numbers_make_a_trace_for_each_type():
    compiled, runs = counted(lambda x, scale: x * scale)
    x = np.ones(2, np.float32)
    for number in range(250):
        assert_same((compiled(x, number), compiled(x, number / 2)), (x * number, x * (number / 2)))
    assert len(runs) == 2


def test_a_typed_scalar_and_a_python_number_never_share_a_trace():
    x = np.ones(2, np.float32)
    for order in (1, -1):
        compiled = af.function(lambda x, scale: x * scale, jit=False)
        for scale in [np.float64(2), 2.0, np.int64(2), 2, True, np.array(2.0)][::order]:
            assert_same(compiled(x, scale), x * scale)


def test_a_size_that_python_needs_stays_static_while_the_others_vary():
    compiled, runs = counted(lambda x: sum(x[:, at] for at in range(x.shape[1])))
    for rows in range(1, 200):
        assert_same(compiled(np.ones((rows, 2 + rows % 3))), np.full(rows, 2.0 + rows % 3))
    assert len(runs) <= 10


def checked_mean(x, weights):
    if len(x) == 0:
        return np.zeros(())
    if x.shape[0] != weights.shape[0]:
        raise ValueError("one weight for each row")
    assert len(x[1:]) < 1000
    return (weights @ x / weights.sum()).squeeze()


def test_tests_of_sizes_make_a_handful_of_traces_and_keep_their_meaning():
    compiled, runs = counted(checked_mean)
    for size in (*range(500), 0, 1):
        x, weights = np.arange(float(size))[:, None], np.ones(size)
        assert_same(compiled(x, weights), checked_mean(x, weights))
    assert len(runs) <= 5
    with pytest.raises(ValueError, match="one weight"):
        compiled(np.ones((3, 1)), np.ones(4))
    with pytest.raises(AssertionError):
        compiled(np.ones((1001, 1)), np.ones(1001))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if len(x) % 2 else -x,
        lambda x: (x[:, None] * 2).squeeze(),
        lambda x: af.function(lambda y: y.sum() if y.size > 40 else y)(np.r_[x, x[2:]]),
        lambda x: af.cond(x.sum() > 0, lambda y: y * (2 if len(y) < 9 else 3), np.negative, x[1:]),
    ],
)
def test_each_side_of_a_test_of_a_size_gets_its_own_trace(f):
    compiled, runs = counted(f)
    for size in np.random.default_rng(0).permutation(80):
        assert_same(compiled(np.ones(size)), f(np.ones(size)))
    assert len(runs) <= 12


def test_a_call_that_the_function_rejects_leaves_the_sizes_free():
    compiled, runs = counted(checked_mean)
    compiled(np.ones((2, 1)), np.ones(2))
    with pytest.raises(AssertionError):
        compiled(np.ones((1001, 1)), np.ones(1001))
    runs.clear()
    for size in range(3, 20):
        compiled(np.ones((size, 1)), np.ones(size))
    assert len(runs) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x if len(x) > 4 else -x,
        lambda x: af.function(lambda y: y if 2 * len(y) > 6 else -y)(x[1:]),
        lambda x: af.cond(x.sum() > 0, lambda y: y * (2 if len(y) > 4 else 3), np.negative, x),
        lambda x: af.while_loop(lambda s: s < 9, lambda s: s + (2 if len(x) > 4 else 5), (x[0],))[0],
    ],
)
def test_a_loaded_function_picks_the_trace_whose_tests_of_sizes_hold(f, tmp_path):
    compiled = af.function(f, jit=False)
    for size in (5, 6):
        compiled(np.ones(size))
    with pytest.raises(af.OpError, match=r"test_retracing.py.*other answer"):
        reloaded(compiled, tmp_path)(np.ones(2))
    compiled(np.ones(3))
    loaded = reloaded(compiled, tmp_path)
    for size in (5, 2, 6, 3, 70, 4):
        assert_same(loaded(np.ones(size)), f(np.ones(size)))


def test_a_registered_trace_tests_a_size_when_it_runs():
    compiled = af.function(lambda x: x if len(x) > 4 else -x).trace(af.Spec(["n"], "float64"))
    assert [compiled(np.ones(size))[0] for size in (5, 4)] == [1, -1]
    assert len(traces_of(compiled)) == 1


def test_memory_levels_off_when_every_size_needs_a_trace():
    compiled, _ = counted(lambda x: x * (len([0] * len(x)) % 2 * 2 - 1))

    def memory_after(sizes):
        for size in sizes:
            assert compiled(np.ones(size))[0] == (1 if size % 2 else -1)
        sys._clear_type_cache()  # It keeps up to 4,096 attribute names alive.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = memory_after(range(1, 50)), memory_after(range(50, 150))
    finally:
        tracemalloc.stop()
    assert len(traces_of(compiled)) == MAX_AUTOMATIC_TRACES
    assert late < 1.3 * early


def test_a_registered_trace_is_never_dropped_and_takes_numbers_and_lists():
    compiled = af.function(lambda x, scale: x * scale, jit=False)
    compiled.trace(af.Spec(["n"], "float32"), af.Spec([], "float32"))
    assert_same(compiled([1, 2], 2.0), np.float32([2, 4]))
    assert len(traces_of(compiled)) == 1


def test_static_arguments_tell_equal_values_of_different_types_apart():
    compiled = af.function(lambda x, by: x * by if by else x, static="by", jit=False)
    x = np.arange(3)
    for by in (1, 1.0, 0, 2, 1):
        assert_same(compiled(x, by=by), x * by if by else x)
    assert len(traces_of(compiled)) == 4
    with pytest.raises(af.SignatureError, match="hashable"):
        compiled(x, [1])
    with pytest.raises(af.TraceError, match="no such argument"):
        af.function(lambda x: x, static="y")


def test_a_default_is_a_run_time_value_where_it_can_be(tmp_path):
    compiled = af.function(lambda x, scale=2.0: x * scale, jit=False)
    assert_same((compiled(np.ones(1)), compiled(np.ones(1), 3.0)), ([np.float64(2)], [np.float64(3)]))
    assert len(traces_of(compiled)) == 1
    assert reloaded(compiled, tmp_path)(np.ones(1)) == 2


def test_a_default_that_python_needs_is_a_constant(tmp_path):
    def f(x, axis=-1, centre=True, mode="sum", dtype=np.float32, activation=np.tanh):
        x = x - x.mean(axis, keepdims=True) if centre else x
        return activation(getattr(np, mode)(x**2, axis)).astype(dtype)

    compiled, x = af.function(f, jit=False), np.arange(6.0).reshape(2, 3) / 9
    assert_same(compiled(x), f(x))
    assert_same(reloaded(compiled, tmp_path)(x), f(x))
    assert_same(compiled(x, mode="max", activation=np.exp), f(x, mode="max", activation=np.exp))
    assert_same(af.function(lambda x: compiled(x) + 1)(x), f(x) + 1)
    with pytest.raises(af.TraceError, match="static="):
        compiled(x, axis=0)


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: af.cond(x[0] > 0, f, lambda: x),
        lambda f, x: af.while_loop(lambda z: z[0] > 0, lambda z: f(), (x,))[0],
        lambda f, x: af.map(lambda _: af.cond(x[0] > 0, f, lambda: x), x)[0],
    ],
    ids=["branch", "loop", "both"],
)
def test_a_size_is_not_read_from_a_captured_value_that_may_fail(run):
    @af.op(returns=lambda x: x)
    def failing_lookup(x):
        raise KeyError("down")

    @af.function
    def f(x):
        y = failing_lookup(x)
        return run(lambda: af.recover(y + 1, np.zeros((y + 1).shape)), x)

    assert_same(f.trace(af.Spec(["n"], "float64"))(np.ones(3)), np.zeros(3))
