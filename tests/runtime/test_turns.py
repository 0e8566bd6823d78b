"""No call undoes another's update of a variable, and none waits for ever."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio
import trio.testing

import asyncflow as af
from tests.frontend.numpy.comparing import reloaded

ONE = af.Spec([], "int64")


@af.op(returns=lambda x: x)
def after_a_pause(x):
    time.sleep(0.0002)
    return x


@af.op(returns=lambda x: x)
async def later(x):
    await trio.sleep(0.001)
    return x


def stepping(total, between):
    return af.function(lambda x: total.assign(between(total.read()) + x)).trace(ONE)


@pytest.mark.parametrize("between", [after_a_pause, later])
def test_threads_lose_no_update(between):
    total = af.Variable(0)
    add = af.function(lambda x: total.assign_add(x)).trace(ONE)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda f: f(1), [stepping(total, between), add, total.assign_add] * 40))
    assert total.read() == 120


def test_a_loaded_native_function_loses_no_update(tmp_path):
    state = af.Variable(np.zeros(200_000))
    step = reloaded(af.function(lambda: state.assign(np.sqrt((state.read() + 1) ** 2))).trace(), tmp_path)
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: step()[-1], range(100))) == [*range(1, 101)]


def test_functions_that_write_variables_in_either_order_both_end():
    a, b = af.Variable(0), af.Variable(0)
    steps = [stepping(a, after_a_pause), stepping(b, after_a_pause)]
    both = [af.function(lambda x, fs=fs: [f(x) for f in fs]) for fs in (steps, steps[::-1])]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda f: f(1), [*both, *steps] * 20))
    assert a.read() == b.read() == 60


async def test_tasks_lose_no_update_and_a_cancelled_one_gives_up_its_place(autojump_clock):
    step = stepping(total := af.Variable(0), later)

    async def started():
        async with step.start(1):
            pass

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(step.acall, 1)
            nursery.start_soon(started)
        await trio.testing.wait_all_tasks_blocked()
        with trio.move_on_after(0.005) as scope:
            await step.acall(1000)
    assert scope.cancelled_caught
    assert await step.acall(1) == total.read() == 21


def test_asyncio_tasks_lose_no_update():
    step = stepping(af.Variable(0), later)

    async def main():
        return await asyncio.gather(*(step.acall(1) for _ in range(20)))

    assert asyncio.run(main()) == [*range(1, 21)]


async def test_a_started_call_keeps_its_turn_only_while_it_runs():
    step = stepping(af.Variable(0), later)
    async with step.start(1) as first, step.start(first.results) as second:
        assert await second.results == 2
        assert await step.acall(1) == 3


def test_calls_that_only_add_still_overlap():
    total, meeting = af.Variable(0), threading.Barrier(2, timeout=30)
    meet = af.op(lambda x: x + meeting.wait() * 0, returns=lambda x: x, name="meet")
    add = af.function(lambda x: total.assign_add(meet(x))).trace(ONE)
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(add, [1, 1])) == [1, 2]


def test_a_kernel_that_would_wait_for_its_own_call_fails():
    total = af.Variable(0)
    meddle = af.op(lambda x: total.assign_add(1), returns=lambda x: x, name="meddle", blocking=True)
    with pytest.raises(af.OpError, match="one of its kernels"):
        stepping(total, meddle)(1)
    assert total.assign_add(1) == 1


async def test_a_write_that_would_stop_the_loop_fails(autojump_clock):
    step = stepping(af.Variable(0), later)
    async with step.start(1):
        with pytest.raises(af.Error, match="acall"):
            step(1)


async def test_a_short_call_is_never_in_the_way_of_another_task():
    step = stepping(total := af.Variable(0), np.positive)

    async def plainly():
        total.assign_add(1)

    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(step.acall, 1)
            nursery.start_soon(plainly)
    assert total.read() == 40


async def test_a_flag_that_a_loop_polls_can_be_raised_meanwhile(autojump_clock):
    stop = af.Variable(False)

    @af.function
    def spins(x):
        stop.assign(False)
        while not stop.read():
            x = later(x) + 1
        return x

    with trio.fail_after(1):
        async with spins.start(np.int64(0)) as call:
            await trio.sleep(0.01)
            stop.assign(True)
            assert await call.results > 5


async def test_the_reader_of_a_stream_may_wait_for_its_turn():
    step = stepping(total := af.Variable(0), later)

    @af.function
    def counts(n):
        for _ in range(n):
            af.emit(total.assign(total.read() + 1))

    async with counts.start(20) as first, counts.start(20) as second:
        assert await step.acall(1) == 41
        assert [int(each) for call in (first, second) async for each in call.emitted] == [*range(1, 41)]


def test_a_kernel_may_write_another_variable_while_a_call_waits_for_both():
    state, hits, entered = af.Variable(0), af.Variable(0), threading.Event()

    @af.op(returns=lambda x: x)
    def counted(x):
        entered.set()
        time.sleep(0.05)
        hits.assign_add(1)
        return x

    both = af.function(lambda: (hits.assign(hits.read() * 2), state.assign(state.read() * 2))).trace()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stepping(state, counted), 3)
        entered.wait()
        assert both() == (2, 6)


def test_of_two_kernels_that_would_wait_for_each_others_call_one_fails():
    a, b, meeting = af.Variable(0), af.Variable(0), threading.Barrier(2, timeout=30)

    def crossing(own, other):
        kernel = af.op(lambda x: other.assign_add(meeting.wait() * 0), returns=lambda x: x, name="cross")
        return stepping(own, kernel)

    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(crossing(*pair), 1) for pair in [(a, b), (b, a)]]
    assert sorted("can't end first" in str(call.exception()) for call in calls) == [False, True]


def test_an_async_kernel_waits_for_a_call_that_needs_no_loop():
    total = af.Variable(0)

    @af.op(returns=lambda x: x)
    async def counts(x):
        return total.assign_add(x)

    calls = [af.function(lambda x: counts(x)).trace(ONE), stepping(total, after_a_pause)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda f: f(1), calls * 50))
    assert total.read() == 100


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_doesnt_wait_for_its_parents_call():
    total, entered, finish = af.Variable(0), threading.Event(), threading.Event()
    hold = af.op(lambda x: (entered.set(), finish.wait(), x)[2], returns=lambda x: x, name="hold")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stepping(total, hold), 1)
        entered.wait()
        if (child := os.fork()) == 0:
            os._exit(int(total.assign_add(7)))
        finish.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
