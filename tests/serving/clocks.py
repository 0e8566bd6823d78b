"""An asyncio loop whose clock jumps to the next timer when nothing is left to do, on it or on a thread."""

import asyncio
import functools
from unittest import mock

from asyncflow.runtime import KernelScope


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self._now, self._on_threads, select = 0.0, 0, self._selector.select

        def jump(timeout):
            if self._on_threads or timeout is None:
                return select(None if timeout else timeout)
            events = select(0)
            self._now += 0 if events else timeout
            return events

        self._selector.select = jump

    def time(self):
        return self._now

    def run_in_executor(self, executor, work, *args):
        def finished(_):
            self._on_threads -= 1

        self._on_threads += 1
        future = super().run_in_executor(executor, work, *args)
        future.add_done_callback(finished)
        return future


def on_virtual_clock(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        # Closing goes by a thread of its own, which the clock would not wait for.
        with mock.patch.object(KernelScope, "close"), asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run
