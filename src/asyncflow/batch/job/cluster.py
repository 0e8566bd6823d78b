"""A job on Dask. Workers read their own rows and save their own pieces; only names come back."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle
import distributed

from asyncflow.backends.cores import usable_cores
from asyncflow.batch.job.checkpoint import Checkpoint, Gap, Piece, pieces_in
from asyncflow.batch.job.pipeline import Pipeline
from asyncflow.batch.job.plan import Job
from asyncflow.batch.job.progress import Progress
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.outcomes import JobError, Scored
from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.frontend.module import program_of
from asyncflow.runtime.waiting.kernel_scope import register

log = logging.getLogger("asyncflow.batch")

# Enough to even out the workers' loads. No more, because a task may have to skip the rows before its own.
TASKS_PER_WORKER = 4
# Workers may join after the job has begun.
MIN_TASKS = 16
POLL_SECONDS = 1.0
# A terminal sends Ctrl-C to local workers too, and each would print a traceback. The job stops them.
_IGNORE_INTERRUPTS = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"

# Kernels are registered by name for the whole process, so two jobs must not load at once.
_LOADING = threading.Lock()


class _WorkerJob(distributed.WorkerPlugin):  # type: ignore[misc]
    """The scheduler gives it to each worker, those that join later too. The first task there loads it."""

    def __init__(self, checkpoint: Checkpoint, setup: bytes, work: bytes) -> None:
        self.checkpoint, self._setup, self._work = checkpoint, setup, work
        self._scorer: Scorer | None = None
        self.stopped = False

    def teardown(self, worker: Any) -> None:
        self.stopped = True

    def scorer(self) -> Scorer:
        with _LOADING:
            if self._scorer is None:
                if not self.checkpoint.is_visible():
                    raise JobError(
                        f"a worker can't see {self.checkpoint.folder}. The input and the output must be "
                        "at the same paths on every machine, or behind URLs"
                    )
                pickle.loads(self._setup)()
                self._scorer = Scorer(*pickle.loads(self._work))
            return self._scorer


def _score_on_worker(name: str, token: str, gap: Gap) -> list[Piece] | Error:
    """An error is returned, because Dask would log one that is raised, with its traceback."""
    plugin = distributed.get_worker().plugins.get(name)
    pieces: list[Piece] = []

    def deliver(piece: Piece, _: Scored) -> None:
        pieces.append(piece)
        if plugin.stopped:
            raise JobError("the job was stopped")

    try:
        if not isinstance(plugin, _WorkerJob) or plugin.checkpoint.token != token:
            raise JobError("the job was stopped")
        scorer = plugin.scorer()
        # A worker that died may have done some of it.
        for span in plugin.checkpoint.spans(gap.start, gap.stop):
            if isinstance(span, Piece):
                pieces.append(span)
            else:
                Pipeline(scorer, plugin.checkpoint, deliver, rejected=0).run(span)
    except Error as error:
        return error
    return pieces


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
        self._stack.close()

    def pieces(
        self,
        job: Job,
        function: Function,
        setup: Callable[[], None] | None,
        checkpoint: Checkpoint,
        spans: Sequence[Piece | Gap],
        progress: Progress,
    ) -> Iterator[Piece]:
        """All the job's pieces, in order, each once it is saved."""
        client = self._client
        # Named after the output, so that a job's next run replaces what a killed run left.
        name = f"asyncflow-{hashlib.sha256(checkpoint.folder.path.encode(errors='replace')).hexdigest()[:16]}"
        work = cloudpickle.dumps((job, self._for_workers(function)))
        client.register_plugin(_WorkerJob(checkpoint, _pickled_setup(setup, function), work), name=name)
        self._stack.callback(self._withdraw, name)
        workers = len(client.nthreads())
        if not workers:
            log.warning("Waiting for a worker to join the scheduler at %s", self._address)
        parts = list(_divided(job, spans, max(MIN_TASKS, TASKS_PER_WORKER * workers)))
        futures = {
            part: client.submit(_score_on_worker, name, checkpoint.token, part, pure=False, priority=-at)
            for at, part in enumerate(parts)
            if isinstance(part, Gap)
        }
        self._stack.callback(futures.clear)
        looked = time.monotonic()
        for part in parts:
            if isinstance(part, Piece):
                yield part
                continue
            while (
                pieces := _result(futures[part], job, part)
            ) is None or time.monotonic() > looked + POLL_SECONDS:
                progress.reach(sum(piece.stop - piece.start for piece in pieces_in(checkpoint.folder)))
                looked = time.monotonic()
            yield from pieces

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
            with suppress(OSError, ValueError):
                self._client.unregister_worker_plugin(name)


def _result(future: Any, job: Job, gap: Gap) -> list[Piece] | None:
    """None if it isn't ready yet."""
    try:
        result: list[Piece] | Error = future.result(timeout=POLL_SECONDS)
    except TimeoutError:
        return None
    except distributed.KilledWorker:
        raise JobError(
            f"workers keep dying on the {gap.stop - gap.start:,} rows from {job.place(gap.start, None)}. "
            "If they run out of memory, lower --batch-size or --concurrency. The same command resumes"
        ) from None
    except Exception as error:
        raise JobError(f"Dask failed: {type(error).__name__}: {error}. The same command resumes") from error
    if isinstance(result, Error):
        raise result
    return result


def _divided(job: Job, spans: Sequence[Piece | Gap], tasks: int) -> Iterator[Piece | Gap]:
    """Cut only where one machine would, so that every batch has the same rows."""
    size = 1 + sum(span.stop - span.start for span in spans if isinstance(span, Gap)) // tasks
    for span in spans:
        if isinstance(span, Piece):
            yield span
            continue
        start = span.start
        while start < span.stop:
            stop = min(span.stop, job.next_boundary(start + size))
            yield Gap(start, stop)
            start = stop


def _pickled_setup(setup: Callable[[], None] | None, function: Function) -> bytes:
    """By default it registers copies of the function's kernels."""
    used = function._options.scope.kernels_of(program_of({"main": function}).graphs())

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
