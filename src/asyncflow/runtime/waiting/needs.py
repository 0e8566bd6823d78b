"""The values of `needs=`: entered once, shared by the kernels that name their factory, and left in the end.

Each value has a keeper: a task on the kernel's event loop, or for a plain context manager a thread. The
keeper enters it, waits and leaves it, so a factory may open a nursery or a task group, and no call's
cancellation or context variables reach it. It is told to leave when the last scope that used the value
closes, when its loop ends, or when the process exits. After a failure, the next call tries again.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import trio

from asyncflow.errors import Error
from asyncflow.runtime.waiting.event_loops import EXIT_GRACE, asyncio_loop, wait_for, within

log = logging.getLogger("asyncflow.runtime")

# The first calls wait this long for a value, however short their timeout. Connecting is slower than asking.
FIRST_OPENING_SECONDS = 2.0
CLOSING_SECONDS = 5.0

# Where a value is kept: a trio loop's token, an asyncio loop, or None for the whole process.
Home = trio.lowlevel.TrioToken | asyncio.AbstractEventLoop | None
# What a loop's keeper gives if the factory turns out to be plain.
_LOOK_AGAIN = object()


class Needy(Protocol):
    """A kernel, as far as its needs go."""

    @property
    def name(self) -> str: ...
    @property
    def needs(self) -> Callable[[], Any] | None: ...
    @property
    def runs_on(self) -> str: ...
    @property
    def timeout(self) -> float | None: ...


class _Kept:
    def __init__(self, factory: Callable[[], Any], home: Home, is_first: bool) -> None:
        self.factory, self.home = factory, home
        self.value: Future[Any] = Future()
        self.told_to_leave: Future[None] = Future()
        self.left: Future[None] = Future()
        self.scopes: set[object] = set()
        # Whether calls should wait for it past their timeout.
        self.is_awaited = is_first
        # Whether the context manager has an async form too, which async kernels then use.
        self.has_async_form = False

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self.value.done():
                self.value.set_exception(error if isinstance(error, Exception) else Error("it was cancelled"))
            elif isinstance(error, Exception):
                log.warning("%s failed after it was opened", _name(self.factory), exc_info=error)
        finally:
            if not self.value.done():
                self.value.set_exception(Error("it was closed before it had opened"))
            self.left.set_result(None)

    def keep_on_thread(self, manager: Any) -> None:
        with self.keeping():
            manager = self.factory() if manager is None else manager
            self.has_async_form = hasattr(manager, "__aenter__")
            if not hasattr(manager, "__enter__"):
                raise _unfit(self.factory, manager)
            with manager as value:
                self.value.set_result(value)
                self.told_to_leave.result()

    async def keep_on_loop(self) -> None:
        # It is made on the loop, as some async clients must be.
        manager = self.factory()
        if not hasattr(manager, "__aenter__"):
            for scope in list(self.scopes):
                _kept(self.factory, None, scope, manager)
            self.value.set_result(_LOOK_AGAIN)
            return
        async with manager as value:
            self.value.set_result(value)
            # `asyncio.run` ends by cancelling its tasks, and the factory should see an ordinary exit.
            with contextlib.suppress(asyncio.CancelledError):
                await wait_for(self.told_to_leave)

    async def keep_on_trio(self) -> None:
        shield = trio.CancelScope(shield=True)

        async def keep() -> None:
            with self.keeping(), shield:
                await self.keep_on_loop()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep)
            try:
                await wait_for(self.told_to_leave)
            finally:
                self.tell_to_leave()
                shield.relative_deadline = CLOSING_SECONDS if self.value.done() else 0

    async def keep_on_asyncio(self) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def hurry() -> None:
            if task is not None and not task.done():
                loop.call_later(CLOSING_SECONDS if self.value.done() else 0, task.cancel)

        def on_told(_: Future[None]) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(hurry)

        self.told_to_leave.add_done_callback(on_told)
        with self.keeping():
            await self.keep_on_loop()

    def start(self, manager: Any) -> None:
        empty, home = contextvars.Context(), self.home
        self.left.add_done_callback(lambda _: self.tell_to_leave())
        if home is None:
            name = f"asyncflow {_name(self.factory)}"
            threading.Thread(target=self.keep_on_thread, args=[manager], name=name, daemon=True).start()
        elif isinstance(home, asyncio.AbstractEventLoop):
            self.task = empty.run(asyncio.run_coroutine_threadsafe, self.keep_on_asyncio(), home)
        else:
            trio.lowlevel.spawn_system_task(self.keep_on_trio, context=empty)

    def tell_to_leave(self) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.told_to_leave.set_result(None)

    @property
    def is_usable(self) -> bool:
        return not self.told_to_leave.done() and not (self.value.done() and self.value.exception())


class _Table:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.kept: dict[tuple[Callable[[], Any], Home], _Kept] = {}


# The last is this process's. A forked child must neither use its parent's connections nor close them.
_TABLES = [_Table()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _TABLES.append(_Table()))


def _kept(factory: Callable[[], Any], home: Home, scope: object, manager: Any = None) -> _Kept:
    table = _TABLES[-1]
    with table.lock:
        plain = table.kept.get((factory, None))
        home = None if plain is not None and not plain.has_async_form else home
        kept = table.kept.get((factory, home))
        if kept is not None and kept.is_usable:
            kept.scopes.add(scope)
            return kept
        # A loop that has ended leaves its entries behind.
        table.kept = {key: each for key, each in table.kept.items() if not _has_ended(each)}
        new = table.kept[factory, home] = _Kept(factory, home, is_first=kept is None)
        new.scopes = {scope, *(kept.scopes if kept else ())}
        new.start(manager)
        return new


def _has_ended(kept: _Kept) -> bool:
    if isinstance(kept.home, asyncio.AbstractEventLoop):
        return kept.home.is_closed()
    return kept.home is not None and kept.left.done() and not kept.value.exception()


def _home(kernel: Needy) -> Home:
    if kernel.runs_on == "asyncio":
        return asyncio_loop()
    return trio.lowlevel.current_trio_token() if kernel.runs_on == "trio" else None


async def value_for(kernel: Needy, scope: object, is_timed: bool = True) -> Any:
    """A call that gives up leaves the opening to go on, for the next one."""
    assert kernel.needs is not None
    kept = _kept(kernel.needs, _home(kernel), scope)
    if not kept.value.done():
        seconds = kernel.timeout if is_timed else None
        if seconds is not None and kept.is_awaited:
            seconds = max(seconds, FIRST_OPENING_SECONDS)
        await within(seconds, lambda: wait_for(kept.value))
        if not kept.value.done():
            kept.is_awaited = False
            raise TimeoutError(f"{_name(kernel.needs)} is still opening")
    value = kept.value.result()
    return await value_for(kernel, scope, is_timed) if value is _LOOK_AGAIN else value


def value_now(kernel: Needy, scope: object) -> Any:
    """For a plain kernel, in a call that has no event loop."""
    assert kernel.needs is not None
    return _kept(kernel.needs, None, scope).value.result()


async def open_all(kernels: Sequence[Needy], scope: object) -> None:
    for kernel in kernels:
        try:
            await value_for(kernel, scope, is_timed=False)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise Error(f"what kernel {kernel.name!r} needs can't be opened: {reason}") from error


async def close_all(scope: object) -> None:
    """The values that no other scope uses, the newest first."""
    table = _TABLES[-1]
    with table.lock:
        for kept in table.kept.values():
            kept.scopes.discard(scope)
        unused = [table.kept.pop(key) for key, kept in list(table.kept.items()) if not kept.scopes]
    with trio.move_on_after(CLOSING_SECONDS) as closing:
        closing.shield = True
        for kept in reversed(unused):
            kept.tell_to_leave()
            if kept.value.done() and not _has_ended(kept):
                await wait_for(kept.left)
    for kept in unused:
        kept.tell_to_leave()


@atexit.register
def _close_at_exit() -> None:
    for kept in reversed(list(_TABLES[-1].kept.values())):
        kept.tell_to_leave()
        is_stopped = isinstance(kept.home, asyncio.AbstractEventLoop) and not kept.home.is_running()
        if kept.value.done() and not is_stopped:
            concurrent.futures.wait([kept.left], EXIT_GRACE)


def _name(factory: Callable[[], Any]) -> str:
    return f"needs={getattr(factory, '__name__', type(factory).__name__)}"


def _unfit(factory: Callable[[], Any], manager: Any) -> TypeError:
    if hasattr(manager, "__aenter__"):
        return TypeError(
            f"{_name(factory)} gives an async context manager, so the kernel must be `async def`"
        )
    if inspect.iscoroutine(manager):
        manager.close()
    return TypeError(
        f"{_name(factory)} must give a context manager, not a {type(manager).__name__}. "
        "Yield the value under @contextlib.contextmanager or @contextlib.asynccontextmanager"
    )
