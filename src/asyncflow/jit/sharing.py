"""Lets an event loop in among native threads that fill every core."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

# While this isn't zero, the pool's threads offer their cores between tasks.
SHARERS = ctypes.c_int64(0)
_blocks: set[object] = set()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Without this, a loop whose I/O is ready waits for the system's next tick, which may be 4 ms away."""
    block = object()
    _blocks.add(block)
    SHARERS.value = len(_blocks)
    try:
        yield
    finally:
        _blocks.discard(block)
        SHARERS.value = len(_blocks)


def _forget() -> None:
    _blocks.clear()
    SHARERS.value = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
