"""Child processes, for work that would hold the GIL, and so the event loop, for long.

A thread is no help there: parsing 100 MB of JSON is one call into C. A child is sent a pickled function with
its arguments, and sends back the outcome. It starts when it is first needed, and ends when its pipe closes.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from asyncflow.errors import Error

T = TypeVar("T")

# A job's weight is the bytes of JSON that would take as long: about 10 ms for each megabyte.
# Up to this, it costs less to do the job in place than to send it.
LIGHT = 2**17
# Copying bytes is this many times quicker than parsing them.
COPY_DISCOUNT = 32
# Above this, a job leaves a child free for others, and is killed when nobody wants it any more.
HEAVY = 2**22

_PIPE_BYTES = 2**20
# The exit code after SIGKILL, which Windows has no name for.
_KILLED = -9


class Children:
    def __init__(self, count: int, idle_seconds: float) -> None:
        self._places, self._heavy_places = asyncio.Semaphore(count), asyncio.Semaphore(max(1, count - 1))
        self._threads = ThreadPoolExecutor(count, "asyncflow child")
        self._idle_seconds = idle_seconds
        self._idle: dict[_Child, asyncio.TimerHandle] = {}
        self._busy: set[_Child] = set()

    async def run(self, weight: float, work: Callable[..., T], *args: Any) -> T:
        loop = asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            if weight > HEAVY:
                await stack.enter_async_context(self._heavy_places)
            await self._places.acquire()
            child = self._take()
            job = loop.run_in_executor(self._threads, child.call, work, args)
            job.add_done_callback(lambda _: self._put_back(child, job))
            try:
                return await asyncio.shield(job)
            except asyncio.CancelledError:
                if weight > HEAVY:
                    child.kill()
                raise

    def close(self) -> None:
        for child in list(self._idle):
            self._dismiss(child)
        for child in self._busy:
            child.kill()

    def _take(self) -> "_Child":
        child = _Child()
        if self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
        self._busy.add(child)
        return child

    def _put_back(self, child: "_Child", job: asyncio.Future[Any]) -> None:
        if not job.cancelled():
            job.exception()  # Whoever wanted it may have gone.
        self._busy.discard(child)
        self._places.release()
        seconds = 0 if child.is_killed else self._idle_seconds
        self._idle[child] = asyncio.get_running_loop().call_later(seconds, self._dismiss, child)

    def _dismiss(self, child: "_Child") -> None:
        self._idle.pop(child).cancel()
        self._threads.submit(child.stop)


class _Child:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.is_killed = False

    def call(self, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        if self.is_killed or (self._process is not None and self._process.poll() is not None):
            self.stop()
        self.is_killed = False
        process = self._process = self._process or _start()
        assert process.stdin is not None and process.stdout is not None
        try:
            _send((work, args), process.stdin)
            error, result = pickle.load(process.stdout)
        except BaseException as cause:  # The pipes are out of step.
            self.stop()
            if isinstance(cause, MemoryError) or process.returncode == _KILLED:
                raise MemoryError("a child process was killed, most likely for want of memory") from cause
            raise RuntimeError(f"a child process ended with code {process.returncode}") from cause
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def kill(self) -> None:
        self.is_killed = True
        if (process := self._process) is not None:
            process.kill()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.terminate()


def _start() -> "subprocess.Popen[bytes]":
    """Not by `multiprocessing`, which would import the main module of the program that embeds the server."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve_parent()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # A terminal's Ctrl-C is for the parent, which has requests to finish.
        pipesize=_PIPE_BYTES,
    )


def _send(value: Any, pipe: Any) -> None:
    pickle.dump(value, pipe, protocol=5)
    pipe.flush()


def serve_parent() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            _send(_outcome(*pickle.load(sys.stdin.buffer)), replies)
    os._exit(0)


def _outcome(work: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    try:
        return None, work(*args)
    except Error as error:
        return error, None
    except MemoryError:
        return MemoryError(), None
    except Exception:
        return RuntimeError(f"in a child process: {traceback.format_exc()}"), None
