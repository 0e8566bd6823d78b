"""A function whose kernels are all asyncio's runs on an asyncio caller's own loop, by the same rules."""

import asyncio
import contextlib
import contextvars

import numpy as np
import pytest

import asyncflow as af
from asyncflow.runtime import observing_kernels
from asyncflow.runtime.waiting import event_loops


def kernel(function, **options):
    return af.op(function, returns=lambda x: x, loop="asyncio", **options)


@pytest.fixture(autouse=True)
def without_trio(monkeypatch):
    monkeypatch.delattr(event_loops, "start_from_asyncio")


def test_lookups_overlap_within_their_limit():
    inside, most = [], []

    async def lookup(x):
        inside.append(x)
        most.append(len(inside))
        for _ in range(30):
            await asyncio.sleep(0)
        inside.pop()
        return x * 2

    limited = kernel(lookup, limit=3)
    f = af.function(lambda xs: af.map(limited, xs) + 1)
    assert asyncio.run(f.acall(np.arange(20))).tolist() == list(range(1, 41, 2))
    assert max(most) == 3


@pytest.mark.parametrize("width", [1, 3])
def test_a_kernel_that_swallows_its_cancellation_does_not_keep_the_call_going(width):
    events = []

    async def stubborn(x):
        events.append("in")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
        await asyncio.sleep(0)
        events.append("out")
        return x

    op = kernel(stubborn)
    f = af.function(lambda x: [op(op(x + at)) for at in range(width)])

    async def main():
        task = asyncio.create_task(f.acall(1))
        while len(events) < width:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert events == ["in"] * width + ["out"] * width

    asyncio.run(main())


def test_timeouts_and_stray_cancellations_are_failures_that_a_watch_sees():
    seen, mark = [], contextvars.ContextVar("mark", default=0)

    async def slow(x):
        mark.set(1)
        await asyncio.sleep(1000)

    async def cancelled(x):
        raise asyncio.CancelledError

    @contextlib.contextmanager
    def watch(name):
        try:
            yield
        except Exception as error:
            seen.append((name, type(error)))
            raise

    first, second = kernel(slow, timeout=0.001), kernel(cancelled)
    f = af.function(lambda x: af.recover(second(af.recover(first(x), 2)), 3))

    async def main():
        with observing_kernels(watch):
            assert await f.acall(1) == 3
        assert mark.get() == 0

    asyncio.run(main())
    assert seen == [("slow", TimeoutError), ("cancelled", RuntimeError)]
