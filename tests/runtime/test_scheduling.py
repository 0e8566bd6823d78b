"""What overlaps, under a virtual clock."""

import random
import threading

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.frontend.calling.compiled_function import signature_of

SCALAR = af.Spec([], "int64")


@af.op(returns=lambda x, seconds: x, name="scheduling.sleep")
async def sleep(x, seconds):
    await trio.sleep(float(seconds))
    return x


@af.op(returns=lambda x, seconds: x, name="scheduling.fail")
async def fail(x, seconds):
    await trio.sleep(float(seconds))
    raise LookupError("no such user")


@pytest.mark.parametrize("seed", range(10))
async def test_a_graph_of_sleeps_takes_exactly_its_critical_path(seed, autojump_clock):
    rng = random.Random(seed)
    nodes = [
        (rng.sample(range(at + 1), min(at + 1, rng.randint(1, 3))), rng.randint(1, 9)) for at in range(60)
    ]
    finish = [0]
    for sources, seconds in nodes:
        finish.append(max(finish[at] for at in sources) + seconds)

    @af.function
    def graph(x):
        values = [x]
        for sources, seconds in nodes:
            values.append(sleep(sum(values[at] for at in sources) % 7, seconds))
        return values

    await graph.acall(np.array(1))
    assert trio.current_time() == max(finish)


async def test_a_sum_of_many_lookups_holds_none_of_them_up(autojump_clock):
    total = af.function(lambda x: sleep(sum(sleep(x + at, 1 + at % 3) for at in range(200)), 1))
    assert await total.acall(np.array(0)) == sum(range(200))
    assert trio.current_time() == 4


async def test_map_keeps_a_window_of_lookups_in_flight(autojump_clock):
    doubled = af.function(lambda xs: af.map(lambda x: sleep(x, 1) * 2, xs, parallel_iterations=4))
    assert (await doubled.acall(np.arange(12))).tolist() == list(range(0, 24, 2))
    assert trio.current_time() == 3


async def test_a_slow_iteration_takes_only_its_own_place_in_the_window(autojump_clock):
    waits = af.function(lambda xs: af.map(lambda x: sleep(x, x), xs, parallel_iterations=2))
    assert (await waits.acall(np.array([5, 1, 1, 1, 1, 1]))).tolist() == [5, 1, 1, 1, 1, 1]
    assert trio.current_time() == 5


async def test_a_loop_starts_before_what_it_captures_has_arrived(autojump_clock):
    @af.function
    def f(x):
        late = sleep(x, 3)
        return af.while_loop(lambda i, s: i < 3, lambda i, s: (i + 1, s + sleep(i, 3) * late), (0, 0))[1]

    assert await f.acall(np.array(10)) == 30
    assert trio.current_time() == 3


async def test_a_branch_of_arithmetic_does_not_wait_for_what_the_other_needs(autojump_clock):
    @af.function
    def f(x):
        slow = sleep(x, 9)
        return sleep(af.cond(x > 0, lambda: x + 1, lambda: slow), 1)

    async with f.start(np.array(1)) as call:
        assert await call.results == 2
        assert trio.current_time() == 1


async def test_a_pending_result_feeds_another_call(autojump_clock):
    first = af.function(lambda x: {"fast": x + 1, "slow": sleep(x, 4)})
    second = af.function(lambda a, b: sleep(a, 3) + b)
    async with first.start(np.array([1, 2])) as call:
        assert not call.results["slow"].ready
        assert (await second.acall(call.results["fast"], call.results["slow"])).tolist() == [3, 5]
    assert trio.current_time() == 4


async def test_a_pending_argument_is_checked_when_it_arrives(autojump_clock):
    positive = af.function(lambda x: x[x > 0])
    add = af.function(lambda a, b: a + b).trace(af.Spec(["n"], "int64"), af.Spec(["n"], "int64"))
    async with positive.start(np.array([1, -1])) as call:
        with pytest.raises(af.SignatureError, match=r"argument 'b' has n = 3"):
            await add.acall(call.results, np.arange(3))
        with pytest.raises(af.SignatureError, match="acall"):
            add(call.results, np.arange(3))


async def test_leaving_start_raises_only_a_failure_that_nobody_awaited(autojump_clock):
    f = af.function(lambda x: (sleep(x, 1), fail(x, 2)))
    with pytest.raises(af.OpError, match="no such user"):
        async with f.start(1) as call:
            assert await call.results[0] == 1
    async with f.start(1) as call:
        with pytest.raises(af.OpError):
            await call.results[1]


async def test_an_exception_in_the_block_cancels_the_call_and_comes_out_bare(autojump_clock):
    with pytest.raises(ZeroDivisionError):
        async with af.function(lambda x: sleep(x, 100)).start(1) as call:
            await trio.sleep(1)
            raise ZeroDivisionError
    assert trio.current_time() == 1
    with pytest.raises(af.Error, match="cancelled"):
        await call.results


async def test_cancelling_one_call_leaves_another_alone(autojump_clock):
    f, results = af.function(lambda x: sleep(x, 2)), []

    async def call(timeout):
        with trio.move_on_after(timeout):
            results.append(await f.acall(timeout))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, 1)
        nursery.start_soon(call, 3)
    assert results == [3]


async def test_costly_compute_runs_on_a_thread_beside_a_lookup():
    @af.op(returns=lambda x: x, name="scheduling.lookup")
    async def lookup(x):
        return x

    f = af.function(lambda key, x: (x @ x).sum() + lookup(key + 1), jit=False)
    with af.profile() as profile:
        assert await f.acall(np.float32(1), np.ones((300, 300), np.float32)) == pytest.approx(300**3)
    lanes = {event.name: event.lane for event in profile._events}
    assert lanes["matmul"] != f"thread {threading.get_native_id()}" == lanes["add"]


async def test_sizes_that_the_cost_estimate_cannot_reconcile_leave_the_call_to_decide():
    f = af.function(lambda x, y: x[x > 0] * y).trace(af.Spec(["n"], "int64"), af.Spec(["m"], "int64"))
    assert (await f.acall([1, -1, 2], [3, 4])).tolist() == [3, 8]
    with pytest.raises(af.OpError, match="multiply failed"):
        await f.acall([1, 1, 2], [3, 4])


def test_a_known_number_of_lookups_is_not_scheduled_as_a_loop():
    lookups = af.function(lambda x: [sleep(x + at, 0) for at in range(300)]).trace(af.Spec([], "int64"))
    names = [op.name for op in signature_of(lookups).traces[0].graph.ops]
    assert (names.count("python"), names.count("loop")) == (300, 0)
