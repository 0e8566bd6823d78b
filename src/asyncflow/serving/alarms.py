"""Many timeouts on one timer. Nearly all are cancelled, and a timer for each slows a quick request."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Alarms(Generic[T]):
    """Calls `ring` with each item when its time comes, by `time.monotonic`, unless it is cancelled first.

    If that returns a time, the item is set again for it.
    """

    def __init__(self, ring: Callable[[T], float | None]) -> None:
        self._on_time = ring
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        # In order of time. An item that would break the order gets a timer of its own.
        self._queue: OrderedDict[T, float] = OrderedDict()
        self._latest = 0.0
        self._apart: dict[T, asyncio.TimerHandle] = {}

    def set(self, item: T, when: float) -> None:
        loop = asyncio.get_running_loop()
        if loop is not self._loop and not self._queue:
            self._loop, self._timer = loop, None
        if when < self._latest or loop is not self._loop:
            self._apart[item] = loop.call_later(when - time.monotonic(), self._ring, item)
            return
        self._queue[item] = self._latest = when
        if self._timer is None:
            self._timer = loop.call_later(when - time.monotonic(), self._ring_due)

    def cancel(self, item: T) -> None:
        """Every item needs this in the end, whether it has rung or not."""
        if self._queue.pop(item, None) is None and item in self._apart:
            self._apart.pop(item).cancel()

    def _ring(self, item: T) -> None:
        if (when := self._on_time(item)) is not None:
            self._apart[item] = asyncio.get_running_loop().call_later(
                when - time.monotonic(), self._ring, item
            )

    def _ring_due(self) -> None:
        self._timer = None
        while self._queue:
            item, when = next(iter(self._queue.items()))
            if (delay := when - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(delay, self._ring_due)
                return
            del self._queue[item]
            self._ring(item)
