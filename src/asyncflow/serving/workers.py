"""Several server processes on the same ports, with a supervisor that replaces any that dies."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from asyncflow.errors import Error
from asyncflow.serving import logs
from asyncflow.serving.daemon import STOP_SIGNALS, Daemon

# A replacement that dies before it listens is tried again after this many seconds.
RETRY_SECONDS = 1.0
TICK_SECONDS = 0.1


@dataclass
class _Worker:
    process: BaseProcess
    # It sends None once it is listening, or else why it couldn't.
    report: Connection


def supervise(daemon: Daemon) -> None:
    if sys.platform == "win32":
        raise Error("several workers can't share a port on Windows. Use --workers 1")
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    with tempfile.TemporaryDirectory(prefix="asyncflow-metrics-") as folder:
        # This is the only way to tell prometheus-client to keep its values where all can read them.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        workers = [_start(daemon, Path(folder)) for _ in range(daemon.workers)]
        try:
            for worker in workers:
                _await_listening(worker, stop)
            logs.info("all workers are listening", pids=[worker.process.pid for worker in workers])
            _replace_the_dead(workers, lambda: _start(daemon, Path(folder)), stop)
        finally:
            _stop(workers, daemon.ports.http, daemon.longest_exit + RETRY_SECONDS)


def _await_listening(worker: _Worker, stop: threading.Event) -> None:
    while not worker.report.poll(TICK_SECONDS):
        if stop.is_set():
            return
    problem = _problem_of(worker)
    if problem is not None and not stop.is_set():
        raise Error(problem)


def _problem_of(worker: _Worker) -> str | None:
    with suppress(EOFError):
        problem: str | None = worker.report.recv()
        return problem
    return "a worker died while starting"


def _replace_the_dead(workers: list[_Worker], start: Callable[[], _Worker], stop: threading.Event) -> None:
    replacements: set[int] = set()
    while not stop.is_set():
        wait([worker.process.sentinel for worker in workers], TICK_SECONDS)
        for at, worker in enumerate(workers):
            if worker.process.is_alive() or stop.is_set():
                continue
            problem = _problem_of(worker) if at in replacements else None
            code, pid = worker.process.exitcode, worker.process.pid
            logs.warning("a worker died, and is being replaced", worker=pid, exit_code=code, error=problem)
            mark_process_dead(pid)  # type: ignore[no-untyped-call]
            worker.report.close()
            if problem is not None:
                time.sleep(RETRY_SECONDS)
            workers[at] = start()
            replacements.add(at)


def _stop(workers: list[_Worker], http: socket.socket | None, seconds: float) -> None:
    # While any copy of the socket is open, clients can connect, and would wait for an answer in vain.
    if http is not None:
        http.close()
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()


def _start(daemon: Daemon, metrics: Path) -> _Worker:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(daemon, metrics, theirs))
    process.start()
    theirs.close()
    return _Worker(process, ours)


def _work(daemon: Daemon, metrics: Path, report: Connection) -> None:
    os.setpgid(0, 0)  # A terminal's Ctrl-C goes to the supervisor alone, which passes it on.
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    try:
        daemon.run(metrics, on_listening=lambda: report.send(None))
    except Error as error:
        report.send(str(error))


def _stop_when_orphaned() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os.kill(os.getpid(), signal.SIGTERM)
