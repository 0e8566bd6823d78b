"""What a Dask worker does: it reads its own rows, saves its own pieces, and writes its own parts."""

from __future__ import annotations

import pickle
import threading
from contextlib import ExitStack
from typing import NamedTuple

from asyncflow.batch.job.checkpoint import Checkpoint, Piece
from asyncflow.batch.job.models import needs_held
from asyncflow.batch.job.pipeline import Pipeline
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.outcomes import JobError, Scored
from asyncflow.batch.storage import Place
from asyncflow.batch.writers.drafts import writing
from asyncflow.batch.writers.parts import Part, PartWriter
from asyncflow.errors import Error
from asyncflow.frontend.interface import Interface
from asyncflow.runtime import KernelScope


class Done(NamedTuple):
    """A task's rows are in the checkpoint, and in a part if the output has parts."""

    pieces: list[Piece]
    part: Part | None


class WorkerJob:
    """One run of a job, on one worker. The first task there loads it."""

    def __init__(self, checkpoint: Checkpoint, staging: Place | None, setup: bytes, work: bytes) -> None:
        self._checkpoint, self._staging, self._setup, self._work = checkpoint, staging, setup, work
        self._held = ExitStack()
        self._scorer: Scorer | None = None
        self._running: set[Pipeline] = set()
        self._is_closed = False
        self._changed = threading.Condition()

    def task(self, start: int, stop: int) -> Done | Error:
        """An error is returned, because Dask would log one that is raised, with its traceback."""
        try:
            with writing(self._checkpoint.folder):
                return self._done(start, stop)
        except Error as error:
            return error

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            for pipeline in self._running:
                pipeline.stop()
            self._changed.wait_for(lambda: not self._running)
            self._held.close()

    def _done(self, start: int, stop: int) -> Done:
        def deliver(scored: Scored) -> None:
            if writer is not None:
                writer.write(scored)

        with self._changed:
            if self._is_closed:
                raise JobError("the job was stopped")
            scorer = self._scorer = self._scorer or self._loaded()
            self._running.add(pipeline := Pipeline(scorer, self._checkpoint, deliver))
        staging, schema = self._staging, scorer.empty_table.schema
        writer = None if staging is None else PartWriter(staging, start, schema)
        try:
            # An earlier run, or a worker that died, may have done some of it.
            pieces = []
            for span in self._checkpoint.spans(start, stop):
                if not isinstance(span, Piece):
                    pipeline.score(*span)
                    pieces += pipeline.take_saved()
                elif writer is not None:
                    pipeline.resume(span)
                else:
                    pieces.append(span)
            return Done(pieces, None if writer is None else writer.finish())
        finally:
            if writer is not None:
                writer.discard()
            with self._changed:
                self._running.discard(pipeline)
                self._changed.notify_all()

    def _loaded(self) -> Scorer:
        if not self._checkpoint.is_visible():
            raise JobError(
                f"a worker can't see {self._checkpoint.folder}. The input and the output must be "
                "at the same paths on every machine, or behind URLs"
            )
        # Its kernels are its own, whatever other jobs this worker has.
        with KernelScope().active():
            try:
                pickle.loads(self._setup)()
            except Exception as error:
                reason = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                raise JobError(f"a worker can't set up the Python kernels: {reason}") from None
            job, function = pickle.loads(self._work)
        interface = Interface(function)
        interface.prepare()
        self._held.enter_context(needs_held(function))
        return Scorer(job, interface)
