"""Tiny segments on each side of a fan-out are merged, and costly ones still overlap with it."""

import numpy as np
import pytest
import trio

import asyncflow as af


@af.op(returns=lambda x, seconds: x, name="merging.sleep")
async def sleep(x, seconds):
    await trio.sleep(float(seconds))
    return x


def segments(python, shape):
    f = af.function(python, jit=False).trace(af.Spec(shape, "int64"))
    return f._compiled[0].executable.describe().count("segment of")


def fan_out(x):
    return sum(sleep(x + at, 1) for at in range(1, 17))


@pytest.mark.parametrize("shape", [[4], ["n"]])
def test_a_fan_out_has_one_segment_before_it_and_one_after(shape):
    assert segments(fan_out, shape) == 2


def test_costly_segments_stay_apart():
    assert segments(fan_out, [1000, 1000]) == 32


async def test_merging_delays_no_result_and_no_effect(autojump_clock):
    seen = af.Variable(0)

    @af.function
    def f(x):
        early = sleep(x, 1) + 1
        seen.assign(early * 2)
        return early, early + seen.read() + sleep(x, 5)

    async with f.start(np.array(1)) as call:
        assert await call.results[0] == 2
        await trio.sleep(0.5)
        assert (seen.read(), trio.current_time()) == (4, 1.5)
        assert await call.results[1] == 7
