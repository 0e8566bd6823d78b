"""`assert` and `raise` fail the call with the user's message, and what follows them doesn't happen."""

import sys

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import reloaded


def guarded(x, at):
    assert np.isfinite(x).all(), "x must be finite"
    if not 0 <= at < len(x):
        raise KeyError(f"no item {at} among {len(x)}, which add up to {x.sum():.1f}")
    if x[at] == 0:
        raise ZeroDivisionError("item %d is zero" % at)  # noqa: UP031
    assert x[at] < 10
    return 1 / x[at]


@pytest.mark.parametrize(
    ("x", "at", "message", "line"),
    [
        ([np.nan, 1], 7, "x must be finite", 1),
        ([2.0, 1.25], 7, r"KeyError: 'no item 7 among 2, which add up to 3\.2'", 3),
        ([2.0, 0.0], 1, "ZeroDivisionError: item 1 is zero", 5),
        ([20.0, 0.0], 0, r"assert x\[at\] < 10", 6),
    ],
)
def test_the_first_failure_has_its_message_and_line(x, at, message, line, tmp_path):
    compiled = af.function(guarded, jit=False)
    assert compiled(np.array([2.0, 4.0]), 1) == 0.25
    for function in (compiled, reloaded(compiled, tmp_path)):
        with pytest.raises(af.OpError, match=message) as raised:
            function(np.array(x), at)
        assert raised.value.location.line == guarded.__code__.co_firstlineno + line


@pytest.mark.parametrize("jit", [False, True])
def test_a_raise_keeps_a_loop_from_running_for_ever(jit):
    def halvings(x, limit):
        if x == np.inf:
            raise ValueError("infinite")
        count = 0
        while not x < 1:
            x, count = x / 2, count + 1
            if count > limit:
                raise RuntimeError("no progress")
        return count

    compiled = af.function(halvings, jit=jit)
    assert compiled(9.0, 5) == 4
    with pytest.raises(af.OpError, match="infinite"):
        compiled(np.inf, 2**62)
    with pytest.raises(af.OpError, match="no progress"):
        compiled(np.nan, 5)


def test_effects_before_a_raise_happen_and_those_after_it_dont():
    total = af.Variable(0.0)

    @af.function(jit=False)
    def add_all(x):
        for value in x[x != 0]:
            if value < 0:
                total.assign_add(100.0)
                raise ValueError("negative")
            total.assign_add(value)

    with pytest.raises(af.OpError, match="negative"):
        add_all(np.array([1.0, 2.0, -1.0, 4.0]))
    assert total.read() == 103


def test_a_variable_that_is_unassigned_or_none_fails_the_call_only_if_it_is_used():
    @af.function(jit=False)
    def f(x, k):
        best = None
        for i in range(k):
            last = x[i]
            if last > 1:
                best = last
        return last + best

    assert f(np.array([2.0, 1.0]), 2) == 3
    with pytest.raises(af.OpError, match="'last' is unassigned"):
        f(np.array([2.0, 1.0]), 0)
    with pytest.raises(af.OpError, match="'best' is None"):
        f(np.array([1.0, 1.0]), 2)


def latest_by_branch(times):
    latest = -np.inf
    for each in times:
        if each > latest:
            latest = each
    return latest


@pytest.mark.parametrize("latest", [latest_by_branch, lambda times: max(-np.inf, times[0], times[1])])
def test_an_integer_that_is_chosen_over_a_float_never_loses_digits(latest):
    function = af.function(latest, jit=False)
    assert function(np.int64([5, 2**53, 7])) == 2**53
    for times in ([2**53 + 1, 5, 5], [2**60, 2**60 + 1, 5]):
        with pytest.raises(af.OpError, match="would lose digits"):
            function(np.int64(times))


def least_by_branch(costs):
    best = sys.maxsize
    for cost in costs[costs > 0]:
        if cost > 1 and cost < best:
            best = cost
    return best


def least_by_min(costs):
    best = sys.maxsize
    for cost in costs:
        if cost > 1:
            best = min(best, cost)
    return best


@pytest.mark.parametrize("f", [least_by_branch, least_by_min, lambda x: 2**53 + 1 if x[0] > 0 else 0.5])
def test_a_long_constant_that_a_branch_chooses_over_a_float_keeps_its_digits(f):
    function = af.function(f, jit=False)
    for x in np.array([[0.5, 3.5, 2.5], [0.5, 0.5, 0.5], [-1, -1, -1]]):
        assert np.asarray(function(x)).item() == f(x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: min(2**53 + 1, x),
        lambda x: [2**53 + 1, 0.5][int(x < 0)],
        lambda x: (2**53 + 1 if x else 0.5) - 1,
    ],
)
def test_a_long_constant_that_would_become_a_float_fails_the_call(f):
    with pytest.raises(af.OpError, match="would lose digits"):
        af.function(f, jit=False)(np.float64(1e300))


@pytest.mark.parametrize("choose", [min, max])
@pytest.mark.parametrize(
    ("x", "number"), [(np.float16(1), 100_000), (np.float32(1), -1e300), (np.uint8(3), -1)]
)
def test_min_and_max_keep_a_number_that_the_dtype_cannot_hold(choose, x, number):
    assert af.function(lambda x: choose(x, number), jit=False)(x).item() == choose(x.item(), number)
