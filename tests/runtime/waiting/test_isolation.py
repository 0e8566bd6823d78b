"""A store that hangs, or a model that never ends, costs only its own callers."""

import asyncio
import threading
import time
from collections import Counter

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.runtime.waiting import limits, shares
from asyncflow.runtime.waiting.limits import Limit
from asyncflow.runtime.waiting.shares import Share, Turns


def or_default(kernel):
    return af.function(lambda x: af.recover(kernel(x), -1))


@pytest.fixture
def back():
    """Set when the store returns."""
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    fake = type("Clock", (), {"monotonic": staticmethod(lambda: now[0])})
    monkeypatch.setattr(limits, "time", fake)
    monkeypatch.setattr(shares, "time", fake)
    return now


def hanging(back, entered, **options):
    @af.op(returns=lambda x: x, blocking=True, timeout=1, **options)
    def store(x):
        entered.append(int(x))
        back.wait(60)
        return x

    return or_default(store)


async def until(condition):
    """In real time, while the virtual clock stands still."""
    while not condition():
        await trio.to_thread.run_sync(time.sleep, 0.001)


async def test_calls_behind_timed_out_ones_fail_at_once_until_the_store_returns(mock_clock, back):
    entered, answers = [], []
    f = hanging(back, entered, limit=2)

    async def call():
        answers.append(await f.acall(7))

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(call)
        await until(lambda: len(entered) == 2)
        mock_clock.jump(1)
    await call()
    assert (answers, len(entered), trio.current_time()) == ([-1] * 11, 2, 1)
    back.set()
    while await f.acall(7) != 7:
        await trio.to_thread.run_sync(time.sleep, 0.001)


async def test_a_cancelled_calls_thread_is_waited_for_only_until_its_timeout(mock_clock, back):
    entered, answers = [], []
    f = hanging(back, entered, limit=1)

    async def call():
        answers.append(await f.acall(7))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await until(lambda: entered)
        nursery.cancel_scope.cancel()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await trio.testing.wait_all_tasks_blocked()
        assert not answers
        mock_clock.jump(1)
    assert answers == [-1]


async def test_one_kernels_stuck_threads_leave_anothers_alone(back, monkeypatch):
    monkeypatch.setattr(limits, "BLOCKING_THREADS", 4)
    entered = []
    hung = af.op(returns=lambda x: x, blocking=True, name="hung")(
        lambda x: entered.append(x) or back.wait(60) * x
    )
    healthy = or_default(af.op(returns=lambda x: x, blocking=True, name="healthy")(lambda x: x))
    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(or_default(hung).acall, 1)
        await until(lambda: len(entered) == 4)
        assert await healthy.acall(7) == 7
        assert len(entered) == 4
        back.set()


async def test_a_queue_for_a_hung_async_kernel_does_not_take_a_timeout_for_each_call(autojump_clock):
    @af.op(returns=lambda x: x, limit=2, timeout=1)
    async def store(x):
        await trio.sleep(0.5 if x else 100)
        return x

    f = af.function(lambda xs: af.map(or_default(store), xs, parallel_iterations=100))
    assert (await f.acall(np.zeros(100, int))).tolist() == [-1] * 100
    assert trio.current_time() == 2
    # A few slow keys are no outage.
    assert (await f.acall(np.arange(1, 5))).tolist() == [1, 2, 3, 4]
    keys = np.arange(40) % 8
    assert (await f.acall(keys)).tolist() == np.where(keys, keys, -1).tolist()


def stick(limit):
    place = limit.request()
    limit.move_to_thread(place)
    limit.timed_out(place)


def test_without_a_limit_threads_level_off_and_a_probe_finds_the_store_back(clock):
    limit, threads = Limit(None), 0
    for _ in range(60_000):
        clock[0] += 0.01
        try:
            stick(limit)
            threads += 1
        except TimeoutError:
            pass
    assert limits.STUCK_BEFORE_PROBING < threads < 2 * limits.STUCK_BEFORE_PROBING + 10
    clock[0] += limits.MAX_PROBE_SECONDS
    limit.answered(limit.request())
    assert all(limit.request().turn is None for _ in range(limits.BLOCKING_THREADS))


def test_long_work_divides_the_cores_by_model_and_takes_turns(clock, monkeypatch):
    monkeypatch.setattr(shares, "_cores", lambda: 4)
    cores, greedy, modest = shares._Cores(), Share(), Share()
    work = [Turns(share, share.threads.request(), lambda: None) for share in [greedy] * 8 + [modest] * 2]

    def running():
        return Counter(each.share for each in work if each.has_turn and each.has_turn.is_set())

    for each in work[:8]:
        cores.requeue(each, is_over=False)
    assert running() == {greedy: 4}
    for each in [*work[8:], *work[:4]]:
        cores.requeue(each, is_over=False)
    assert running() == {greedy: 2, modest: 2}
    assert work[4].has_turn.is_set()
    for each in work[8:]:
        cores.requeue(each, is_over=True)
    assert running() == {greedy: 4}


@pytest.mark.parametrize("library", [trio, asyncio])
def test_a_model_whose_calls_never_end_leaves_threads_for_another_and_can_be_cancelled(library):
    def spin(n):
        return af.while_loop(lambda i: i != n, lambda i: ((i * 5 + 1) % 1021,), (0,))[0]

    endless, quick = af.function(spin), af.function(spin)
    assert endless(6) == quick(6) == 6

    async def on_trio():
        async with trio.open_nursery() as nursery:
            for _ in range(shares.COMPUTE_THREADS + 1):
                nursery.start_soon(endless.acall, -1)
            await trio.sleep(3 * shares.SLICE_SECONDS)
            assert await quick.acall(6) == 6
            nursery.cancel_scope.cancel()

    async def on_asyncio():
        tasks = [asyncio.create_task(endless.acall(-1)) for _ in range(shares.COMPUTE_THREADS + 1)]
        await asyncio.sleep(3 * shares.SLICE_SECONDS)
        assert await quick.acall(6) == 6
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    trio.run(on_trio) if library is trio else asyncio.run(on_asyncio())
    assert not shares._CORES[-1]._lines
    assert trio.run(endless.acall, 6) == 6
