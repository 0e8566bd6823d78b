"""Keeps two jobs from writing one file. A lock outlives no job, however the job ends."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import filelock

from asyncflow.batch.outcomes import JobError
from asyncflow.batch.storage import LocalPlace, Place
from asyncflow.errors import Error

# A remote file can't be locked, so the holder keeps writing the time to it.
RENEWAL_SECONDS = 10
LEASE_SECONDS = 60
# The tokens of this process's running jobs. One that an outage stopped may have left its lease behind.
_RUNNING: set[str] = set()


@contextmanager
def locked(target: Place) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if the lock has been lost."""
    lock = target.beside(f".{target.base}.lock")
    with (_file_lock if isinstance(target, LocalPlace) else _lease)(lock, target) as is_held:

        def check() -> None:
            if not is_held():
                raise JobError(f"this job has lost its lock on {target}, and another may be writing it")

        yield check


def _busy(target: Place, detail: str = "") -> Error:
    return Error(f"another job is writing {target}{detail}. Wait for it, stop it, or choose another name")


@contextmanager
def _file_lock(lock: Place, target: Place) -> Iterator[Callable[[], bool]]:
    def is_held() -> bool:
        return os.path.exists(lock.path) and os.path.samestat(own, os.stat(lock.path))

    holder = filelock.FileLock(lock.path, timeout=0)
    try:
        holder.acquire()
    except filelock.Timeout:
        raise _busy(target) from None
    except OSError as error:
        raise Error(f"can't write {target}: {error.strerror}") from None
    try:
        own = os.stat(lock.path)
        yield is_held
    finally:
        # While it is held, so that no job locks a file that is about to go. Windows removes it on release.
        with suppress(OSError):
            if is_held():
                lock.remove()
        holder.release()


@contextmanager
def _lease(lock: Place, target: Place) -> Iterator[Callable[[], bool]]:
    token = secrets.token_hex(16)
    own = {"host": socket.gethostname(), "pid": os.getpid(), "token": token}
    released = threading.Event()

    def renew() -> None:
        lock.write(json.dumps({**own, "time": time.time()}).encode())

    def is_held() -> bool:
        return _holder(lock).get("token") == token

    def keep() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                if is_held():
                    renew()

    try:
        holder = _holder(lock)
        if _is_alive(holder):
            raise _busy(target, f" (process {holder['pid']} on {holder['host']})")
        renew()
    except OSError as error:
        raise Error(f"can't write {target}: {error.strerror or error}") from None
    # Of two jobs that get here together, the last to write has the lock. The other finds out in `check`.
    keeper = threading.Thread(target=keep, name="asyncflow lease", daemon=True)
    _RUNNING.add(token)
    keeper.start()
    try:
        yield is_held
    finally:
        _RUNNING.discard(token)
        released.set()
        keeper.join()
        with suppress(OSError):
            if is_held():
                lock.remove()


def _holder(lock: Place) -> dict[str, Any]:
    try:
        return dict(json.loads(lock.read()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _is_alive(holder: dict[str, Any]) -> bool:
    if time.time() - holder.get("time", 0) > LEASE_SECONDS:
        return False
    if (holder["host"], holder["pid"]) == (socket.gethostname(), os.getpid()):
        return holder["token"] in _RUNNING
    # On Windows, any signal ends a process.
    if holder["host"] == socket.gethostname() and os.name == "posix":
        try:
            os.kill(holder["pid"], 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True
