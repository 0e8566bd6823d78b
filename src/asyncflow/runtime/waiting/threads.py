"""Work on a thread, from trio or asyncio. Each kind of work has a cap of its own on threads."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import outcome
import trio

from asyncflow.runtime.waiting.event_loops import outlast, under_trio, wait_for

T = TypeVar("T")


class _NoLimit:
    async def acquire_on_behalf_of(self, borrower: object) -> None:
        pass

    def release_on_behalf_of(self, borrower: object) -> None:
        pass


def on_trio_thread(work: Callable[[], T], name: str, abandon_on_cancel: bool = False) -> Awaitable[T]:
    limiter: Any = _NoLimit()
    return trio.to_thread.run_sync(
        work, thread_name=f"asyncflow {name}", abandon_on_cancel=abandon_on_cancel, limiter=limiter
    )


def on_thread(work: Callable[[Callable[[], None]], T]) -> Awaitable[T]:
    """`work` gets a function that raises once the waiter is cancelled. The waiter outlasts it even then."""
    if under_trio():
        return on_trio_thread(partial(work, trio.from_thread.check_cancelled), "compute")
    return _from_asyncio(work)


async def to_the_end(work: Callable[[], object]) -> None:
    """Runs `work` on a thread, even if the waiter has been cancelled already."""
    with trio.CancelScope(shield=True) if under_trio() else nullcontext():
        await on_thread(lambda _: work())


async def _from_asyncio(work: Callable[[Callable[[], None]], T]) -> T:
    done: Future[outcome.Outcome[T]] = Future()
    is_cancelled = False

    def check_cancelled() -> None:
        if is_cancelled:
            raise asyncio.CancelledError

    run = partial(contextvars.copy_context().run, work, check_cancelled)
    trio.lowlevel.start_thread_soon(run, done.set_result, "asyncflow compute")
    try:
        return (await wait_for(done)).unwrap()
    except asyncio.CancelledError:
        is_cancelled = True
        await outlast(done)
        raise
