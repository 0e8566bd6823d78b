"""Functions with state take the short way when they can, and behave as they do the long way."""

import numpy as np
import pytest

import asyncflow as af


def windowed(jit):
    past = af.Variable(np.zeros(3, np.float32))

    def step(x, at):
        window = np.concatenate([past.read(), x])
        past.assign(window[1:] * 2)
        return window[at] + window.sum()

    return af.function(step, jit=jit).trace(af.Spec([1], "float32"), af.Spec([], "int64")), past


def takes_short_way(function):
    return function._compiled[0].executable._native is not None


def test_state_carries_over_and_arrays_read_earlier_never_change():
    (short, past), (long, _) = windowed(True), windowed(False)
    seen = []
    for number in range(6):
        x, at = np.float32([number]), np.array(number % 4)
        assert short(x, at) == long(x, at)
        seen.append((past.read(), past.read().copy()))
    assert takes_short_way(short)
    assert all(np.array_equal(then, copy) for then, copy in seen)


def test_a_call_that_fails_sets_its_variables_once():
    (short, past), (long, expected) = windowed(True), windowed(False)
    for function in short, long:
        function(np.float32([1]), np.array(0))
        with pytest.raises(af.OpError, match="out of"):
            function(np.float32([5]), np.array(9))
    np.testing.assert_array_equal(past.read(), expected.read())


def test_a_result_that_is_also_kept_is_the_callers_own():
    total = af.Variable(np.zeros(2, np.float32))

    @af.function
    def add(x):
        new = np.tanh(total.read()) + x
        total.assign(new)
        return new

    for _ in range(3):
        result = add(np.float32([1, 2]))
        kept = result.copy()
        result[:] = 0
        np.testing.assert_array_equal(total.read(), kept)
