"""A cap on a kernel's calls in flight. Unlike trio's limiters, it holds across threads and event loops.

Calls queue behind healthy calls for as long as it takes, but never behind a store that has stopped answering.
A blocking call that times out can't be stopped, so its thread is *stuck*. Under `limit=` it keeps its place,
and when every place is stuck, calls fail at once. Without one it gives its place up, and when many are stuck,
calls fail at once but for a rare probe, which finds out that the store is back even if those never end.
"""

from __future__ import annotations

import enum
import os
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

# For a blocking kernel that has no limit: its healthy calls at once, the stuck ones in a row after which only
# probes get through, and the stuck ones after which nothing does.
BLOCKING_THREADS = 256
STUCK_BEFORE_PROBING = 32
MAX_STUCK = 1024
# The pause between probes is a part of the outage so far, so threads grow with its logarithm.
PROBE_FRACTION, MIN_PROBE_SECONDS, MAX_PROBE_SECONDS = 0.25, 0.25, 60.0

_LIMITS: weakref.WeakSet[Limit] = weakref.WeakSet()


def stalled() -> TimeoutError:
    return TimeoutError("it was not called, because the calls before it have timed out")


class _State(enum.Enum):
    QUEUED = enum.auto()
    HELD = enum.auto()
    ON_THREAD = enum.auto()
    STUCK = enum.auto()
    LEFT = enum.auto()


class Place:
    """One call's. If it has to queue, `turn` says when that is over, and whether the call may go ahead."""

    __slots__ = ("state", "turn")

    def __init__(self) -> None:
        self.state = _State.QUEUED
        self.turn: Future[bool] | None = None

    @property
    def is_on_thread(self) -> bool:
        return self.state is _State.ON_THREAD


class Limit:
    def __init__(self, capacity: int | None) -> None:
        self.capacity = capacity
        self.reset()
        _LIMITS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Limit, (self.capacity,)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: dict[Place, Future[bool]] = {}
        self._places = self.capacity or BLOCKING_THREADS
        self._healthy = self._stuck = self._timeouts_in_a_row = 0
        self._failing_since = self._probed = 0.0

    def request(self) -> Place:
        place = Place()
        with self._lock:
            if self._refuses():
                raise stalled()
            if self._has_room():
                place.state = _State.HELD
                self._healthy += 1
            else:
                place.turn = self._queue[place] = Future()
        return place

    def move_to_thread(self, place: Place) -> bool:
        """From now on the place is the thread's to leave. False if the call has gone already."""
        with self._lock:
            if place.state is _State.HELD:
                place.state = _State.ON_THREAD
            return place.is_on_thread

    def answered(self, place: Place) -> None:
        """The kernel has returned or raised."""
        with self._changing():
            if place.state is _State.STUCK:
                self._stuck -= 1
            elif place.state is not _State.LEFT:
                self._healthy -= 1
                self._timeouts_in_a_row = 0
            place.state = _State.LEFT

    def timed_out(self, place: Place) -> None:
        with self._changing():
            if place.state in (_State.HELD, _State.ON_THREAD):
                self._healthy -= 1
                self._stuck += place.is_on_thread
                place.state = _State.STUCK if place.is_on_thread else _State.LEFT
                if not self._timeouts_in_a_row:
                    self._failing_since = time.monotonic()
                self._timeouts_in_a_row += 1

    def withdraw(self, place: Place) -> None:
        """The call was cancelled, which says nothing of the store. A thread keeps its place."""
        with self._changing():
            if place.state in (_State.QUEUED, _State.HELD):
                self._queue.pop(place, None)
                self._healthy -= place.state is _State.HELD
                place.state = _State.LEFT

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Afterwards, answers those in the queue that needn't wait any longer."""
        verdicts = []
        with self._lock:
            before = self._timeouts_in_a_row
            yield
            # One slow key is no outage. More timeouts in a row than there are places is one.
            is_down = self._timeouts_in_a_row > max(before, self._places, 2)
            while self._queue:
                refused = is_down or self._refuses()
                if not refused and not self._has_room():
                    break
                place = next(iter(self._queue))
                place.state = _State.LEFT if refused else _State.HELD
                self._healthy += not refused
                verdicts.append((self._queue.pop(place), not refused))
        for turn, may_go in verdicts:
            turn.set_result(may_go)

    def _has_room(self) -> bool:
        return self._healthy + (self._stuck if self.capacity else 0) < self._places

    def _refuses(self) -> bool:
        if self._stuck >= (self.capacity or MAX_STUCK):
            return True
        if self.capacity or min(self._stuck, self._timeouts_in_a_row) < STUCK_BEFORE_PROBING:
            return False
        now = time.monotonic()
        pause = min(max(MIN_PROBE_SECONDS, PROBE_FRACTION * (now - self._failing_since)), MAX_PROBE_SECONDS)
        if now < self._probed + pause:
            return True
        self._probed = now
        return False


def _reset_all() -> None:
    """The parent's calls aren't in flight in a forked child."""
    for limit in _LIMITS:
        limit.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
