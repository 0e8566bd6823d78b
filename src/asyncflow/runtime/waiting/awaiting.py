"""How a step waits: for a user's kernel, or for a segment on a thread."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import trio

from asyncflow.runtime.profiling import Timeline
from asyncflow.runtime.segments.segment import Segment
from asyncflow.runtime.waiting import needs
from asyncflow.runtime.waiting.event_loops import run_on_asyncio, wait_for, within
from asyncflow.runtime.waiting.kernels import KernelUse
from asyncflow.runtime.waiting.limits import Limit, Place, stalled
from asyncflow.runtime.waiting.shares import TURNS, Share, Turns
from asyncflow.runtime.waiting.threads import on_thread, on_trio_thread


async def compute_on_thread(
    segment: Segment, inputs: list[Any], timeline: Timeline | None, share: Share
) -> Sequence[Any]:
    """If cancelled, the segment stops at its next op, and this waits for that. It empties `inputs`."""

    def compute(check_cancelled: Callable[[], None]) -> list[Any]:
        TURNS.set(turns := Turns(share, place, check_cancelled))
        try:
            return [*segment.consume(inputs, turns.poll, timeline)]
        finally:
            turns.end()

    place = await _take_place(share.threads)
    try:
        returned = await on_thread(compute)
    finally:
        share.threads.answered(place)
    # The thread may keep that list for a moment longer, which would prevent an update in place.
    results = [*returned]
    returned.clear()
    return results


async def call_kernel(use: KernelUse, inputs: Sequence[Any]) -> list[Any]:
    """Runs a kernel where it asks to be run, with what it needs, within its limit and its timeout."""
    kernel, limit = use.kernel, use.kernel.limit
    needed = () if kernel.needs is None else (await needs.value_for(kernel, use.scope),)
    if use.has_many_strings(inputs):
        arguments = await on_thread(lambda _: use.arguments(inputs))
    else:
        arguments = use.arguments(inputs)
    if limit is None:
        results = await within(kernel.timeout, partial(_call, use, needed, arguments, None))
    else:
        results = await _call_within_limit(use, needed, arguments, limit)
    if results is None:
        raise TimeoutError(f"it took longer than its timeout of {kernel.timeout} s")
    return results


async def _call_within_limit(
    use: KernelUse, needed: Sequence[Any], arguments: Sequence[Any], limit: Limit
) -> list[Any] | None:
    place, timeout = await _take_place(limit), use.kernel.timeout
    # The clock starts now: whether a call times out shouldn't depend on the healthy calls before it.
    began = trio.current_time() if use.kernel.runs_on == "thread" else 0.0
    try:
        results = await within(timeout, partial(_call, use, needed, arguments, place))
    except Exception:
        limit.answered(place)
        raise
    except BaseException:
        limit.withdraw(place)
        if place.is_on_thread and timeout is not None:
            with contextlib.suppress(RuntimeError):  # The loop is ending.
                trio.lowlevel.spawn_system_task(_time_out_at, began + timeout, limit, place)
        raise
    (limit.timed_out if results is None else limit.answered)(place)
    return results


async def _time_out_at(deadline: float, limit: Limit, place: Place) -> None:
    """A cancelled call's thread is as healthy as any other, until its timeout has passed."""
    try:
        await trio.sleep_until(deadline)
    finally:
        limit.timed_out(place)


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
        return await on_trio_thread(call_on_thread, kernel.name, abandon_on_cancel=kernel.timeout is not None)
    if kernel.runs_on == "asyncio":
        return use.results(await run_on_asyncio(lambda: kernel.function(*needed, *arguments)), arguments)
    returned = kernel.function(*needed, *arguments)
    return use.results(returned if kernel.runs_on == "caller" else await returned, arguments)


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
