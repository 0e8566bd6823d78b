"""How a step waits under trio: for a user's kernel, or for a segment on a thread."""

import contextlib
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import trio

from asyncflow.runtime.profiling import Timeline
from asyncflow.runtime.segments.segment import Segment
from asyncflow.runtime.waiting import needs
from asyncflow.runtime.waiting.event_loops import on_thread, run_on_asyncio, wait_for
from asyncflow.runtime.waiting.kernels import KernelUse
from asyncflow.runtime.waiting.limits import Limit, Place, stalled
from asyncflow.runtime.waiting.shares import Share, Turns

# For each model, on each event loop. Some segments run for long, so there are more than cores.
COMPUTE_THREADS = max(8, 2 * (os.cpu_count() or 1))

_THREADS: trio.lowlevel.RunVar[weakref.WeakKeyDictionary[Share, trio.Semaphore]] = trio.lowlevel.RunVar(
    "compute threads"
)


async def compute_on_thread(
    segment: Segment, inputs: Sequence[Any], timeline: Timeline | None, share: Share
) -> Sequence[Any]:
    """If cancelled, the segment stops at its next op, and this waits for that."""

    def compute() -> Sequence[Any]:
        turns = Turns(share, trio.from_thread.check_cancelled)
        try:
            return segment.run(inputs, turns.poll, timeline)
        finally:
            turns.end()

    threads = _threads_of(share)
    try:
        threads.acquire_nowait()
    except trio.WouldBlock:
        await threads.acquire()
    try:
        return await on_thread(compute, "compute")
    finally:
        threads.release()


def _threads_of(share: Share) -> trio.Semaphore:
    try:
        threads = _THREADS.get()
    except LookupError:
        _THREADS.set(threads := weakref.WeakKeyDictionary())
    return threads.get(share) or threads.setdefault(share, trio.Semaphore(COMPUTE_THREADS))


async def call_kernel(use: KernelUse, inputs: Sequence[Any]) -> list[Any]:
    """Runs a kernel where it asks to be run, with what it needs, within its limit and its timeout."""
    kernel, limit = use.kernel, use.kernel.limit
    needed = () if kernel.needs is None else (await needs.value_for(kernel, use.scope),)
    if use.has_many_strings(inputs):
        arguments = await on_thread(lambda: use.arguments(inputs), "compute")
    else:
        arguments = use.arguments(inputs)
    place = None if limit is None else await _take_place(limit)
    # The clock starts now: whether a call times out shouldn't depend on the healthy calls before it.
    deadline = math.inf if kernel.timeout is None else trio.current_time() + kernel.timeout
    try:
        with contextlib.nullcontext() if kernel.timeout is None else trio.move_on_at(deadline):
            results = await _call(use, needed, arguments, place)
            if limit is not None and place is not None:
                limit.answered(place)
            return results
    except BaseException as error:
        if limit is not None and place is not None:
            _give_up(limit, place, deadline, is_answer=isinstance(error, Exception))
        raise
    if limit is not None and place is not None:
        limit.timed_out(place)
    raise TimeoutError(f"it took longer than its timeout of {kernel.timeout} s")


async def _take_place(limit: Limit) -> Place:
    place = limit.request()
    if place.turn is not None:
        try:
            may_go = await wait_for(place.turn)
        except BaseException:
            limit.withdraw(place)
            raise
        if not may_go:
            raise stalled()
    return place


async def _call(
    use: KernelUse, needed: Sequence[Any], arguments: Sequence[Any], place: Place | None
) -> list[Any]:
    kernel = use.kernel

    def call_on_thread() -> list[Any]:
        assert kernel.limit is not None and place is not None
        if not kernel.limit.move_to_thread(place):
            return []  # It timed out before the thread began.
        try:
            return use.results(kernel.function(*needed, *arguments), arguments)
        finally:
            kernel.limit.answered(place)

    if kernel.runs_on == "thread":
        # A thread can't be stopped. A call waits for it, unless the kernel's timeout says not to.
        return await on_thread(call_on_thread, kernel.name, abandon_on_cancel=kernel.timeout is not None)
    if kernel.runs_on == "asyncio":
        return use.results(await run_on_asyncio(lambda: kernel.function(*needed, *arguments)), arguments)
    returned = kernel.function(*needed, *arguments)
    return use.results(returned if kernel.runs_on == "caller" else await returned, arguments)


def _give_up(limit: Limit, place: Place, deadline: float, is_answer: bool) -> None:
    """A cancelled call's thread is as healthy as any other, until its timeout has passed."""

    async def watch() -> None:
        try:
            await trio.sleep_until(deadline)
        finally:
            limit.timed_out(place)

    (limit.answered if is_answer else limit.withdraw)(place)
    if place.is_on_thread:
        with contextlib.suppress(RuntimeError):  # The loop is ending.
            trio.lowlevel.spawn_system_task(watch)


def raise_ungrouped(group: BaseExceptionGroup[BaseException]) -> NoReturn:
    """A call's nursery is its own affair: callers catch `Cancelled` or their own exception, not a group."""
    others = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
    if len(others) > 1:
        raise group
    error = (others or group.exceptions)[0]
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
