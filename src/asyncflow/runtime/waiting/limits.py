"""A cap on a kernel's calls in flight. Unlike trio's limiters, it holds across threads and event loops."""

import os
import threading
import weakref
from concurrent.futures import Future

_LIMITS: "weakref.WeakSet[Limit]" = weakref.WeakSet()


class Limit:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reset()
        _LIMITS.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._free = self.capacity
        self._queue: dict[Future[None], None] = {}

    def request(self) -> Future[None] | None:
        """Takes a place and returns None, or returns a future for when one has been taken, in turn."""
        with self._lock:
            if self._free:
                self._free -= 1
                return None
            turn: Future[None] = Future()
            self._queue[turn] = None
            return turn

    def withdraw(self, turn: Future[None]) -> None:
        """Leaves the queue, or gives the place back if it came meanwhile."""
        with self._lock:
            if turn in self._queue:
                del self._queue[turn]
                return
        self.release()

    def release(self) -> None:
        with self._lock:
            turn = next(iter(self._queue), None)
            if turn is None:
                self._free += 1
                return
            del self._queue[turn]
        turn.set_result(None)


def _reset_all() -> None:
    """The parent's calls aren't in flight in a forked child."""
    for limit in _LIMITS:
        limit.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
