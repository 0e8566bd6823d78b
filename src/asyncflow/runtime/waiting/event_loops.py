"""Crossing between plain threads, trio and asyncio.

Callers that aren't under trio share one trio loop on a background thread, so that a kernel's connections
outlive a call. Asyncio kernels run on the caller's asyncio loop if there is one, else on a shared one.
"""

import asyncio
import atexit
import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import outcome
import trio

from asyncflow.errors import Error

T = TypeVar("T")

# How long the interpreter's exit waits for cancelled kernels to clean up.
EXIT_GRACE = 2.0
_STRAY_CANCELLATION = "its asyncio task was cancelled from outside the call"

_CALLER_LOOP: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar(
    "caller's asyncio loop", default=None
)


class _SharedLoops:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.threads: list[threading.Thread] = []
        self._trio: tuple[trio.lowlevel.TrioToken, trio.Event] | None = None
        self._asyncio: asyncio.AbstractEventLoop | None = None

    def trio_token(self) -> trio.lowlevel.TrioToken:
        with self.lock:
            if self._trio is None:
                started: Future[tuple[trio.lowlevel.TrioToken, trio.Event]] = Future()

                async def serve() -> None:
                    stop = trio.Event()
                    started.set_result((trio.lowlevel.current_trio_token(), stop))
                    await stop.wait()

                self._start_thread("asyncflow trio", lambda: trio.run(serve))
                self._trio = started.result()
            return self._trio[0]

    def asyncio_loop(self) -> asyncio.AbstractEventLoop:
        with self.lock:
            if self._asyncio is None:
                self._asyncio = asyncio.new_event_loop()
                self._start_thread("asyncflow asyncio", self._asyncio.run_forever)
            return self._asyncio

    def stop(self) -> None:
        """Cancels the calls in flight. Asyncio kernels end with them, so their loop can simply be left."""
        if self._trio is not None:
            token, stop = self._trio
            token.run_sync_soon(stop.set)
            next(thread for thread in self.threads if thread.name == "asyncflow trio").join(EXIT_GRACE)

    def _start_thread(self, name: str, run: Callable[[], Any]) -> None:
        self.threads.append(threading.Thread(target=run, name=name, daemon=True))
        self.threads[-1].start()


# The last is this process's. Those before it are a forked parent's: their threads are gone, and
# collecting them would run the clean-up of calls that belong to the parent.
_SHARED = [_SharedLoops()]
atexit.register(lambda: _SHARED[-1].stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _SHARED.append(_SharedLoops()))


def under_trio() -> bool:
    return trio.lowlevel.in_trio_task()


def on_shared_loop() -> bool:
    return threading.current_thread() in _SHARED[-1].threads


def current_task() -> object:
    return trio.lowlevel.current_task() if under_trio() else asyncio.current_task()


async def checkpoint() -> None:
    """Lets other tasks run, and notices cancellation."""
    await (trio.lowlevel.checkpoint() if under_trio() else asyncio.sleep(0))


class Job:
    """Async work on the shared trio loop, in a copy of the starter's context."""

    def __init__(self, work: Callable[[], Awaitable[Any]], caller: asyncio.AbstractEventLoop | None) -> None:
        self.done: Future[outcome.Outcome[Any]] = Future()
        self._scope = trio.CancelScope()
        self._spawned = False
        self._token = _SHARED[-1].trio_token()
        self._work, self._context = work, contextvars.copy_context()
        self._context.run(_CALLER_LOOP.set, caller)

    def start(self) -> None:
        self._token.run_sync_soon(self._spawn)

    def cancel(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)
            self._token.run_sync_soon(self._spawn)  # Ctrl-C may have interrupted `start`.

    def _spawn(self) -> None:
        if not self._spawned:
            self._spawned = True
            trio.lowlevel.spawn_system_task(self._run, context=self._context)

    async def _run(self) -> None:
        try:
            with self._scope:
                result: outcome.Outcome[Any] = outcome.Value(await self._work())
            if self._scope.cancelled_caught:
                result = outcome.Error(Error("the call was cancelled"))
        except trio.Cancelled:
            result = outcome.Error(Error("the call was cancelled, because the interpreter is exiting"))
        except BaseException as error:
            result = outcome.Error(error)
        self.done.set_result(result)

    async def join(self) -> Any:
        """The result, under asyncio. Cancelling this cancels the work, and waits until it has stopped."""
        try:
            await wait_for(self.done)
        except asyncio.CancelledError:
            await self.stop()
            raise
        return self.done.result().unwrap()

    async def stop(self) -> None:
        self.cancel()
        await outlast(self.done)


def start_from_asyncio(work: Callable[[], Awaitable[Any]]) -> Job:
    job = Job(work, asyncio.get_running_loop())
    job.start()
    return job


def with_trio(work: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Trio code, from trio or from asyncio."""
    return work() if under_trio() else start_from_asyncio(work).join()


def run_blocking(work: Callable[[], Awaitable[T]]) -> T:
    """Runs async work from plain code. Ctrl-C cancels it, and a second one stops waiting for that."""
    if on_shared_loop():
        raise Error(
            "a kernel on the event loop can't wait for a function that needs that loop: "
            "use `await f.acall(...)` in an async kernel, or declare this one blocking=True"
        )
    job = Job(work, caller=None)
    try:
        job.start()
        finished = job.done.result()
    except BaseException:
        job.cancel()
        job.done.result()
        raise
    result: T = finished.unwrap()
    return result


async def wait_for(future: Future[T]) -> T:
    """A future's result, under trio or asyncio. Cancelling the wait leaves the future alone."""
    event: trio.Event | asyncio.Event
    loop: trio.lowlevel.TrioToken | asyncio.AbstractEventLoop
    if under_trio():
        event, loop = trio.Event(), trio.lowlevel.current_trio_token()
        wake: Callable[[Callable[[], None]], Any] = loop.run_sync_soon
    else:
        event, loop = asyncio.Event(), asyncio.get_running_loop()
        wake = loop.call_soon_threadsafe

    def on_done(_: Future[T]) -> None:
        if loop is (trio.lowlevel.current_trio_token() if under_trio() else asyncio._get_running_loop()):
            event.set()  # At once, so that a virtual clock never sees everything idle in between.
        else:
            with contextlib.suppress(RuntimeError):  # The waiter's loop has ended.
                wake(event.set)

    future.add_done_callback(on_done)
    await event.wait()
    return future.result()


async def outlast(future: Future[Any]) -> None:
    """Waits for work that has been told to stop, however often the waiter is cancelled."""
    if under_trio():
        with trio.CancelScope(shield=True):
            await wait_for(future)
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await wait_for(future)


async def within(seconds: float | None, work: Callable[[], Awaitable[T]]) -> T | None:
    """The result, under trio or asyncio; or None if it took too long, and was cancelled."""
    if seconds is None:
        return await work()
    if under_trio():
        with trio.move_on_after(seconds):
            return await work()
        return None
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await work()
    except TimeoutError:
        if timeout.expired():
            return None
        raise


def asyncio_loop() -> asyncio.AbstractEventLoop:
    """Where the asyncio kernels of this call run."""
    if not under_trio():
        return asyncio.get_running_loop()
    return _CALLER_LOOP.get() or _host_loop() or _SHARED[-1].asyncio_loop()


async def run_on_asyncio(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Runs an asyncio coroutine in a task of its own. Cancelling this cancels it, and waits for that."""
    if not under_trio():
        return await _in_own_task(work())
    loop = asyncio_loop()
    done: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    async def run() -> T:
        return await work()

    def start() -> None:
        tasks.append(loop.create_task(run()))
        tasks[0].add_done_callback(done.set_result)

    loop.call_soon_threadsafe(start)
    try:
        task = await wait_for(done)
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            await outlast(done)
        raise
    if task.cancelled():
        raise RuntimeError(_STRAY_CANCELLATION)
    return task.result()


async def _in_own_task(work: Coroutine[Any, Any, T]) -> T:
    """The waiter's cancellation passes on to the task, and stands even if the task swallows it."""
    waiter = asyncio.current_task()
    assert waiter is not None
    cancellations = waiter.cancelling()
    try:
        return await asyncio.create_task(work)
    except asyncio.CancelledError:
        if waiter.cancelling() > cancellations:
            raise
        raise RuntimeError(_STRAY_CANCELLATION) from None
    finally:
        if waiter.cancelling() > cancellations and not isinstance(sys.exception(), asyncio.CancelledError):
            raise asyncio.CancelledError


def _host_loop() -> asyncio.AbstractEventLoop | None:
    """The asyncio loop that trio is a guest on. A loop that called `trio.run` is blocked, and no use."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return None
    return loop if asyncio.current_task(loop) is None else None
