"""Reading, scoring and saving, all at once. Each stage waits for the next, so memory stays bounded.

The caller's thread reads chunks and puts their results in order, a pool scores them, and one thread saves.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from contextvars import copy_context

from asyncflow.batch.job.calls import Calls
from asyncflow.batch.job.checkpoint import Checkpoint, Piece
from asyncflow.batch.job.plan import Chunk
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.outcomes import JobError, Scored

# Results are saved when there are this many bytes, or after a twentieth of the time so far, within bounds.
PIECE_BYTES = 2 << 20
MIN_PIECE_SECONDS = 0.2
MAX_PIECE_SECONDS = 10.0


class Pipeline:
    """`deliver` gets the rows in order, on one thread at a time, once they are saved."""

    def __init__(
        self, scorer: Scorer, checkpoint: Checkpoint | None, deliver: Callable[[Scored], None]
    ) -> None:
        self._scorer, self._job, self._checkpoint, self._deliver = scorer, scorer.job, checkpoint, deliver
        self._calls, self._began = Calls(), time.monotonic()
        self._unsaved: list[Scored] = []
        self._unsaved_bytes, self._due = 0, math.inf
        self._saving: Future[None] | None = None
        self._saved: list[Piece] = []
        self._rejected = 0

    def resume(self, piece: Piece) -> None:
        assert self._checkpoint is not None
        scored = self._checkpoint.load(piece)
        self._rejected += len(scored.rejects)
        self._deliver(scored)

    def score(self, start: int, stop: int) -> None:
        concurrency = self._job.pace.concurrency
        with (
            closing(self._job.chunks(start, stop)) as chunks,
            ThreadPoolExecutor(concurrency, "asyncflow scoring") as scorers,
            ThreadPoolExecutor(1, "asyncflow saving") as self._saver,
        ):
            try:
                pending: deque[Future[Scored]] = deque()
                for future in self._started(chunks, scorers):
                    pending.append(future)
                    while pending and (len(pending) > concurrency or pending[0].done()):
                        self._collect(pending.popleft())
                while pending:
                    self._collect(pending.popleft())
                self._pass_on()
                self._wait_until_saved()
            except BaseException:
                self.stop()
                if self._unsaved and self._checkpoint is not None:
                    with suppress(JobError):  # What stopped the job matters more.
                        self._checkpoint.save(Scored.joined(self._unsaved))
                raise

    def take_saved(self) -> list[Piece]:
        saved, self._saved = self._saved, []
        return saved

    def stop(self) -> None:
        """From any thread."""
        self._calls.stop()

    def _started(self, chunks: Iterator[Chunk], scorers: ThreadPoolExecutor) -> Iterator[Future[Scored]]:
        try:
            for chunk in chunks:
                yield scorers.submit(copy_context().run, self._scorer.score, chunk, self._calls)
        except Exception as error:
            # In its turn, so that the rows before it are saved, and a bad one among them is named first.
            failed: Future[Scored] = Future()
            failed.set_exception(error)
            yield failed

    def _collect(self, future: Future[Scored]) -> None:
        if self._unsaved:
            wait([future], max(0, self._due - time.monotonic()))
            if time.monotonic() >= self._due:
                self._pass_on()
        scored = future.result()
        self._job.check_rejects(self._rejected, scored.rejects)
        self._rejected += len(scored.rejects)
        self._unsaved.append(scored)
        self._unsaved_bytes += scored.table.nbytes
        now = time.monotonic()
        self._due = min(
            self._due, now + min(max(MIN_PIECE_SECONDS, (now - self._began) / 20), MAX_PIECE_SECONDS)
        )
        if self._unsaved_bytes >= PIECE_BYTES:
            self._pass_on()

    def _pass_on(self) -> None:
        self._wait_until_saved()
        if self._unsaved:
            self._saving = self._saver.submit(self._save, self._unsaved)
        self._unsaved, self._unsaved_bytes, self._due = [], 0, math.inf

    def _wait_until_saved(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def _save(self, parts: list[Scored]) -> None:
        scored = Scored.joined(parts)
        if self._checkpoint is not None:
            self._saved.append(self._checkpoint.save(scored))
        self._deliver(scored)
