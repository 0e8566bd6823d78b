"""A job on Dask. Workers read their own rows and write their own results; only names and counts come back.

The scheduler unpickles what it is sent, and needn't have asyncflow. So it is sent only bytes, and code that
is defined inside a function, which pickles by value.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import logging
import pickle
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import cloudpickle
import distributed

from asyncflow.backends.cores import usable_cores
from asyncflow.batch.job.checkpoint import Checkpoint, Piece
from asyncflow.batch.job.models import kernels_of
from asyncflow.batch.job.output import Output
from asyncflow.batch.job.plan import Job
from asyncflow.batch.job.progress import Progress
from asyncflow.batch.job.worker import Done, WorkerJob
from asyncflow.batch.outcomes import JobError
from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.runtime.waiting.kernel_scope import register

log = logging.getLogger("asyncflow.batch")

POLL_SECONDS = 1.0
# A terminal sends Ctrl-C to local workers too, and each would print a traceback. The job stops them.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
_TRIES = 3


def _plugin_and_task(name: str, arguments: bytes) -> tuple[Any, Callable[[int, int], bytes]]:
    """The scheduler gives the plugin to each worker, those that join later too."""
    run = secrets.token_hex(8)

    class Plugin(distributed.WorkerPlugin):  # type: ignore[misc]
        job: Any = None

        def setup(self, worker: Any) -> None:
            import threading

            self.run, self.lock = run, threading.Lock()

        def loaded(self) -> Any:
            with self.lock:
                if self.job is None:
                    kind, own = pickle.loads(arguments)
                    self.job = kind(*own)
            return self.job

        async def teardown(self, worker: Any) -> None:
            import asyncio

            self.run = ""
            if self.job is not None:
                await asyncio.to_thread(self.job.close)

    def task(start: int, stop: int) -> bytes:
        plugin = distributed.get_worker().plugins.get(name)
        if getattr(plugin, "run", None) != run:
            raise RuntimeError("another run of the job has taken this one's place")
        return pickle.dumps(plugin.loaded().task(start, stop))

    return Plugin(), task


class Cluster:
    def __init__(self, scheduler: str, workers: int | None) -> None:
        self._address, self._workers = scheduler, workers or usable_cores()
        self._stack = ExitStack()

    def __enter__(self) -> Cluster:
        with ExitStack() as stack:
            address: Any = self._address
            if address == "local":
                address = stack.enter_context(self._local_cluster())
            try:
                self._client: Any = stack.enter_context(distributed.Client(address, set_as_default=False))
            except (OSError, ValueError) as error:
                raise Error(f"can't reach a Dask scheduler at {self._address}: {error}") from None
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # The scheduler or a worker has gone.
            self._stack.close()

    def score(
        self,
        job: Job,
        function: Function,
        setup: Callable[[], None] | None,
        checkpoint: Checkpoint,
        out: Output,
        bar: bool,
    ) -> int:
        """Gives the number of rows that were done before."""

        def rows_done() -> int:
            spans = checkpoint.spans(0, job.rows, checked=False)
            return sum(span.stop - span.start for span in spans if isinstance(span, Piece))

        with _talking():
            workers = len(self._client.nthreads())
        if not workers:
            log.warning("Waiting for a worker to join the scheduler at %s", self._address)
        starts = job.divided(workers)
        parts = out.divide(checkpoint.folder, starts)
        work = cloudpickle.dumps((job, self._for_workers(function)))
        arguments = checkpoint, parts and parts.staging, _pickled_setup(setup, function), work
        resumed, looked = rows_done(), time.monotonic()
        futures = self._submit(checkpoint, pickle.dumps((WorkerJob, arguments)), starts)
        with closing(Progress(job.rows, resumed, bar)) as shown:
            for (start, stop), future in futures.items():
                while not _has_ended(future) or time.monotonic() > looked + POLL_SECONDS:
                    shown.reach(rows_done())
                    looked = time.monotonic()
                done = _result(future, job, start, stop)
                for each in map(checkpoint.load, done.pieces) if done.part is None else [done.part]:
                    out.add(each)
        return resumed

    def _submit(
        self, checkpoint: Checkpoint, arguments: bytes, starts: list[int]
    ) -> dict[tuple[int, int], Any]:
        # Named after the output, so that a job's next run replaces what a killed run left.
        name = f"asyncflow-{hashlib.sha256(checkpoint.folder.path.encode(errors='replace')).hexdigest()[:16]}"
        plugin, task = _plugin_and_task(name, arguments)
        self._stack.callback(self._withdraw, name)
        with _talking():
            for tries_left in reversed(range(_TRIES)):
                # It fails if a worker dies just then.
                with suppress(OSError) if tries_left else ExitStack():
                    self._client.register_plugin(plugin, name=name)
                    break
            futures = {
                span: self._client.submit(task, *span, pure=False, priority=-at)
                for at, span in enumerate(itertools.pairwise(starts))
            }
        self._stack.callback(futures.clear)
        return futures

    def _local_cluster(self) -> Any:
        # Memory is bounded already, and Dask would pause a worker for holding a large model.
        return distributed.LocalCluster(
            n_workers=self._workers,
            threads_per_worker=1,
            host="127.0.0.1",
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            preload=[_IGNORE_INTERRUPTS],
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )

    def _for_workers(self, function: Function) -> Function:
        """Its traces alone. Local workers share out the cores."""
        options = function._options
        if self._address == "local" and options.threads is None:
            options = dataclasses.replace(options, threads=max(1, usable_cores() // self._workers))
        return Function(function.__name__, signature_of(function), options)

    def _withdraw(self, name: str) -> None:
        if self._client.status == "running":
            with suppress(OSError, ValueError, KeyError):
                self._client.unregister_worker_plugin(name)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        remedy = "Install it on every worker" if is_missing else "The same command resumes"
        raise JobError(f"Dask failed: {type(error).__name__}: {error}. {remedy}") from error


def _has_ended(future: Any) -> bool:
    """A task's own `TimeoutError` can't be told from that of a wait for its result, so its state decides."""
    with suppress(Exception):
        distributed.wait([future], timeout=POLL_SECONDS)
    return bool(future.status not in ("pending", "lost") or future.client.status != "running")


def _result(future: Any, job: Job, start: int, stop: int) -> Done:
    with _talking():
        try:
            result: Done | Error = pickle.loads(future.result())
        except distributed.KilledWorker:
            result = JobError(
                f"workers keep dying on the {stop - start:,} rows from {job.place(start, None)}. "
                "If they run out of memory, lower --batch-size or --concurrency. The same command resumes"
            )
    if isinstance(result, Error):
        raise result
    return result


def _pickled_setup(setup: Callable[[], None] | None, function: Function) -> bytes:
    """By default it registers copies of the function's kernels."""
    used = kernels_of(function)

    def register_copies() -> None:
        for kernel in used.values():
            register(kernel)

    try:
        return bytes(cloudpickle.dumps(setup or register_copies))
    except (TypeError, pickle.PicklingError) as error:
        raise Error(
            f"can't send the Python kernels to Dask's workers: {error}. "
            "Give `worker_setup`, a function that imports the module which defines them"
        ) from None
