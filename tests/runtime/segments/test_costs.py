"""Only work that is known to be small runs on the event loop."""

import threading

import numpy as np
import pytest

import asyncflow as af


@af.op(returns=lambda x: x, name="costs.lookup")
async def lookup(x):
    return x


async def uses_a_thread(python, argument):
    f = af.function(python, jit=False).trace(af.Spec(["n"], argument.dtype))
    with af.profile() as profile:
        await f.acall(argument)
    return bool({event.lane for event in profile._events} - {"task", f"thread {threading.get_native_id()}"})


@pytest.mark.parametrize(
    "python",
    [
        lambda k: np.arange(k[0]).sum(),
        lambda k: np.zeros((k[0], 2)).sum(),
        lambda k: np.repeat(k, k).sum(),
        lambda k: np.bincount(k),
        lambda k: np.pad(k, (0, k[0])).sum(),
        lambda k: np.arange(lookup(k)[0]).sum(),
        lambda k: af.cond(k[0] > 0, lambda: np.arange(k[0]).sum(), lambda: k[0]),
        lambda k: np.strings.zfill(k.astype(str), k),
    ],
)
async def test_a_size_that_comes_from_a_value_takes_a_thread(python):
    assert await uses_a_thread(python, np.array([3, 1]))


@pytest.mark.parametrize(
    "python",
    [
        lambda k: k[k > 1].sum(),
        lambda k: k[: k[1]] + 1,
        lambda k: np.arange(k.shape[0]) + lookup(k),
        lambda k: np.arange(10)[k] * 2.0,
        lambda k: af.recover(lookup(k), 0) + 1,
    ],
)
async def test_a_size_that_the_inputs_bound_does_not(python):
    assert not await uses_a_thread(python, np.array([3, 1]))


async def test_a_long_string_takes_a_thread():
    def upper(text):
        return np.strings.upper(text)

    assert not await uses_a_thread(upper, np.array([b"short"], object))
    assert await uses_a_thread(upper, np.array([b"long" * 100_000], object))
