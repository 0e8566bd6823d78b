"""How a step waits under trio: for a user's kernel, or for a segment on a thread."""

import os
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import trio

from asyncflow.runtime.profiling import Timeline
from asyncflow.runtime.segments.segment import Segment
from asyncflow.runtime.waiting.event_loops import run_on_asyncio, wait_for
from asyncflow.runtime.waiting.kernels import Kernel
from asyncflow.runtime.waiting.limits import Limit

# Per event loop. Some segments run for long, so there are more than cores; blocking kernels mostly wait.
COMPUTE_THREADS = max(8, 2 * (os.cpu_count() or 1))
BLOCKING_THREADS = 256

_COMPUTE_LIMITER: trio.lowlevel.RunVar[trio.CapacityLimiter] = trio.lowlevel.RunVar("compute threads")
_BLOCKING_LIMITER: trio.lowlevel.RunVar[trio.CapacityLimiter] = trio.lowlevel.RunVar("blocking threads")


async def compute_on_thread(
    segment: Segment, inputs: Sequence[Any], timeline: Timeline | None
) -> Sequence[Any]:
    """If cancelled, the segment stops at its next op, and this waits for that."""
    return await trio.to_thread.run_sync(
        segment.run,
        inputs,
        trio.from_thread.check_cancelled,
        timeline,
        thread_name="asyncflow compute",
        limiter=_limiter(_COMPUTE_LIMITER, COMPUTE_THREADS),
    )


async def call_kernel(kernel: Kernel, arguments: Sequence[Any]) -> Any:
    """Runs a kernel where it asks to be run, within its limit and its timeout."""
    place = _Place(kernel.limit)
    await place.take()
    try:
        # The clock starts now: whether a call times out shouldn't depend on who was queued before it.
        with trio.move_on_after(float("inf") if kernel.timeout is None else kernel.timeout):
            if kernel.runs_on == "thread":
                return await _call_on_thread(kernel, arguments, place)
            if kernel.runs_on == "asyncio":
                return await run_on_asyncio(lambda: kernel.function(*arguments))
            returned = kernel.function(*arguments)
            return returned if kernel.runs_on == "caller" else await returned
        raise TimeoutError(f"it took longer than its timeout of {kernel.timeout} s")
    finally:
        if place.claim():
            place.release()


async def _call_on_thread(kernel: Kernel, arguments: Sequence[Any], place: "_Place") -> Any:
    def call() -> Any:
        if not place.claim():
            return None  # It timed out before the thread began.
        try:
            return kernel.function(*arguments)
        finally:
            place.release()

    # A thread can't be stopped. A call waits for it, unless the kernel's timeout says not to.
    return await trio.to_thread.run_sync(
        call,
        thread_name=f"asyncflow {kernel.name}",
        abandon_on_cancel=kernel.timeout is not None,
        limiter=_limiter(_BLOCKING_LIMITER, BLOCKING_THREADS),
    )


class _Place:
    """A place under a kernel's limit. Whoever claims it releases it: an abandoned thread keeps its own."""

    def __init__(self, limit: Limit | None) -> None:
        self._limit = limit
        self._claimed = threading.Lock()

    async def take(self) -> None:
        turn = None if self._limit is None else self._limit.request()
        if self._limit is not None and turn is not None:
            try:
                await wait_for(turn)
            except BaseException:
                self._limit.withdraw(turn)
                raise

    def claim(self) -> bool:
        return self._claimed.acquire(blocking=False)

    def release(self) -> None:
        if self._limit is not None:
            self._limit.release()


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


def _limiter(variable: trio.lowlevel.RunVar[trio.CapacityLimiter], capacity: int) -> trio.CapacityLimiter:
    try:
        return variable.get()
    except LookupError:
        variable.set(trio.CapacityLimiter(capacity))
        return variable.get()
