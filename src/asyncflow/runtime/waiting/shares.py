"""Each model's share of the cores, for the segments that run on threads.

Every model has threads of its own, so none waits for another's. Work that is short never waits for a core.
Work that has run for longer than a slice is *long*: the cores are divided equally among the models that have
any, at least one each, and a model's long work takes turns on its part. A turn changes hands only where a
segment polls for cancellation, between its ops and within its loops.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from asyncflow.backends.cores import usable_cores
from asyncflow.runtime.waiting.limits import Limit, Place

# For each model. Some segments run for long, so there are more than cores.
COMPUTE_THREADS = max(8, 2 * (os.cpu_count() or 1))
SLICE_SECONDS = 0.02
# How often work that is waiting for its turn looks whether it has been cancelled.
POLL_SECONDS = 0.01


class Share:
    """One model's. A copy in another process starts afresh."""

    def __init__(self) -> None:
        self.threads = Limit(COMPUTE_THREADS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, ()


class _Line:
    """A model's long work: the first few of `turns` are running."""

    def __init__(self) -> None:
        self.turns: deque[Turns] = deque()
        self.running = 0


class _Cores:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[Share, _Line] = {}

    def requeue(self, work: Turns, is_over: bool) -> None:
        """Ends the work's turn, if it has one, and puts it at the back of its model's line."""
        with self._lock:
            line = self._lines.setdefault(work.share, _Line())
            if work.has_turn is None:
                work.has_turn = threading.Event()
            else:
                line.turns.remove(work)
                line.running -= work.has_turn.is_set()
                work.has_turn.clear()
            if not is_over:
                line.turns.append(work)
            elif not line.turns:
                del self._lines[work.share]
            for line in self._lines.values():
                while line.running < min(len(line.turns), max(1, _cores() // len(self._lines))):
                    has_turn = line.turns[line.running].has_turn
                    assert has_turn is not None
                    has_turn.set()
                    line.running += 1


_CORES = [_Cores()]
_cores = cache(usable_cores)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _CORES.append(_Cores()))


class Turns:
    """One run of a segment on a thread."""

    __slots__ = ("_check_cancelled", "_slice_ends", "has_turn", "place", "share")

    def __init__(self, share: Share, place: Place, check_cancelled: Callable[[], None]) -> None:
        self.share, self.place, self._check_cancelled = share, place, check_cancelled
        self._slice_ends = time.monotonic() + SLICE_SECONDS
        # None while the work is short.
        self.has_turn: threading.Event | None = None

    def poll(self) -> None:
        self._check_cancelled()
        if time.monotonic() > self._slice_ends:
            _CORES[-1].requeue(self, is_over=False)
            while self.has_turn is not None and not self.has_turn.wait(POLL_SECONDS):
                self._check_cancelled()
            self._slice_ends = time.monotonic() + SLICE_SECONDS

    def end(self) -> None:
        if self.has_turn is not None:
            _CORES[-1].requeue(self, is_over=True)
            self.has_turn = None

    def idle(self, until: threading.Event) -> None:
        """Waits a little, without a core or a place among the model's threads. It may be for a long time."""
        self.end()
        self.share.threads.answered(self.place)
        until.wait(POLL_SECONDS)
        self._check_cancelled()


# Those of the segment that this thread is running.
TURNS: ContextVar[Turns] = ContextVar("turns")


def idle_while(condition: Callable[[], bool], changed: threading.Event) -> None:
    """From inside a segment that is on a thread. Raises if its call is cancelled meanwhile."""
    while True:
        changed.clear()
        if not condition():
            return
        TURNS.get().idle(changed)
