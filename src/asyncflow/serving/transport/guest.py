"""Trio as a guest on the server's asyncio loop, so that a call's async kernels need no other thread."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

import outcome
import trio

T = TypeVar("T")


class Guest:
    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._finished: asyncio.Future[outcome.Outcome[None]] = self._loop.create_future()
        self._stop = trio.Event()
        trio.lowlevel.start_guest_run(
            self._stop.wait,
            run_sync_soon_threadsafe=self._loop.call_soon_threadsafe,
            run_sync_soon_not_threadsafe=self._loop.call_soon,
            done_callback=self._finished.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop.set()
        (await self._finished).unwrap()

    async def run(self, work: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Runs trio code from asyncio. Cancelling this cancels it, and waits until it has stopped."""
        scope, done = trio.CancelScope(), asyncio.Event()
        results: list[outcome.Outcome[T]] = []

        async def task() -> None:
            with scope:
                results.append(await outcome.acapture(work, *args))
            done.set()

        trio.lowlevel.spawn_system_task(task, context=contextvars.copy_context())
        try:
            await done.wait()
        except asyncio.CancelledError:
            scope.cancel()
            while not done.is_set():
                with suppress(asyncio.CancelledError):
                    await done.wait()
            raise
        return results.pop().unwrap()
