"""Where a call's emitted values wait for their reader.

The ops that emit always run on a thread, which stops while the outlet is full. But a caller who waits for a
result in place of reading would then wait for ever, so in that case the outlet takes any number of values.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from asyncflow.errors import Error
from asyncflow.ir import Array, Tree
from asyncflow.ops.flow.emission import LISTENER
from asyncflow.runtime.waiting.shares import idle_while
from asyncflow.scopes import setting

# How far a function may run ahead of its reader. A few values spare it a wait for each hand-over.
CAPACITY = 4
# The same, while another call waits for it to end. A small value counts as a kibibyte.
HURRIED_BYTES = 64 << 20

# The outlet for the next call that emits. A call that one of its kernels makes in turn doesn't get it.
OFFERED: ContextVar[Outlet | None] = ContextVar("offered outlet", default=None)


class Outlet:
    """An async iterator, under trio or asyncio. `package` makes each item from a nest's form and leaves."""

    def __init__(self, package: Callable[[Tree, Iterator[Array]], Any]) -> None:
        self._package = package
        self._lock = threading.Lock()
        self._values: deque[tuple[Tree, list[Array]]] = deque()
        self._arrival: Future[None] | None = None
        self._room = threading.Event()
        self._has_ended = self._is_closed = self._has_dropped = self._is_hurried = False
        # The task of each `async for` in progress, and the tasks that are waiting for a result.
        self._readers: weakref.WeakKeyDictionary[_Reader, object] = weakref.WeakKeyDictionary()
        self._waiters: list[object] = []

    def send(self, tree: Tree, arrays: Sequence[Array]) -> None:
        copies = [np.array(array, order="C") for array in arrays]
        with self._lock:
            if self._is_closed:
                self._has_dropped = True
                return
            self._values.append((tree, copies))
        self._wake_readers()
        idle_while(self._is_full, self._room)

    def hurry(self) -> None:
        self._is_hurried = True
        self._room.set()

    def end(self) -> None:
        """No more values will come."""
        self._has_ended = True
        self._wake_readers()

    def close(self) -> None:
        """Lets the call run on, and drops the rest unless somebody is still reading."""
        with self._lock:
            self._is_closed = not self._readers
            self._waiters.append(_current_task())
        self._room.set()

    @contextmanager
    def awaiting_result(self) -> Iterator[None]:
        with self._lock:
            self._waiters.append(task := _current_task())
        self._room.set()
        try:
            yield
        finally:
            with self._lock:
                self._waiters.remove(task)

    def __aiter__(self) -> _Reader:
        reader = _Reader(self)
        with self._lock:
            self._readers[reader] = _current_task()
        return reader

    async def __anext__(self) -> Any:
        from asyncflow.runtime.waiting.event_loops import checkpoint, wait_for  # trio is slow to import.

        await checkpoint()
        while True:
            with self._lock:
                if self._values:
                    tree, arrays = self._values.popleft()
                    break
                if self._has_dropped:
                    raise Error("later values were dropped: read call.emitted inside the `async with` block")
                if self._has_ended:
                    raise StopAsyncIteration
                arrival = self._arrival = self._arrival or Future()
            await wait_for(arrival)
        self._room.set()
        return self._package(tree, iter(arrays))

    def _wake_readers(self) -> None:
        with self._lock:
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.set_result(None)

    def _is_full(self) -> bool:
        with self._lock:
            will_be_read = not self._waiters or any(x not in self._waiters for x in self._readers.values())
            if not will_be_read or len(self._values) < CAPACITY:
                return False
            if not self._is_hurried:
                return True
            size = max(1024, sum(array.nbytes for array in self._values[-1][1]))
            return len(self._values) * size >= HURRIED_BYTES


class _Reader:
    """It lives as long as its `async for` does."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet

    def __aiter__(self) -> _Reader:
        return self

    async def __anext__(self) -> Any:
        return await self._outlet.__anext__()


@contextmanager
def emitting_to(outlet: Outlet | None) -> Iterator[None]:
    """Around the whole of a call that emits."""
    try:
        with setting(LISTENER, None if outlet is None else outlet.send), setting(OFFERED, None):
            yield
    finally:
        if outlet is not None:
            outlet.end()


def _current_task() -> object:
    from asyncflow.runtime.waiting.event_loops import current_task

    return current_task()
