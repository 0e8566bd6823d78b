"""Reading, scoring and saving, all at once. Each stage waits for the next, so memory stays bounded."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import outcome
import trio

from asyncflow.batch.job.checkpoint import Checkpoint, Gap, Piece
from asyncflow.batch.job.plan import Chunk
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.outcomes import JobError, Scored
from asyncflow.runtime.waiting.event_loops import run_blocking

T = TypeVar("T")

# Results are saved when there are this many bytes, or after a twentieth of the time so far, within bounds.
PIECE_BYTES = 2 << 20
MIN_PIECE_SECONDS = 0.2
MAX_PIECE_SECONDS = 10.0


@dataclass
class _Slot:
    """A chunk's place in the order."""

    ready: trio.Event = field(default_factory=trio.Event)
    result: Any = None

    def fill(self, result: outcome.Outcome[Scored]) -> None:
        self.result = result
        self.ready.set()


class Pipeline:
    """Scores one gap. `deliver` gets each piece, in order and on a worker thread, once it is saved."""

    def __init__(
        self, scorer: Scorer, checkpoint: Checkpoint, deliver: Callable[[Piece, Scored], None], rejected: int
    ) -> None:
        self._scorer, self._checkpoint, self._deliver, self._rejected = scorer, checkpoint, deliver, rejected
        self._job = scorer.job
        # Trio's own limiter is shared with the user's kernels, which these threads wait for.
        self._threads = trio.CapacityLimiter(math.inf)
        self._unsaved: list[Scored] = []

    def run(self, gap: Gap) -> None:
        """On the runtime's own event loop, so that a kernel's connections last from one gap to the next."""
        try:
            with closing(self._job.chunks(gap.start, gap.stop)) as chunks:
                run_blocking(lambda: self._run(chunks))
        finally:
            if self._unsaved:
                with suppress(JobError):  # What stopped the job matters more.
                    self._checkpoint.save(Scored.joined(self._unsaved))

    async def _run(self, chunks: Generator[Chunk, None, None]) -> None:
        send_slot, slots = trio.open_memory_channel[_Slot](self._job.pace.concurrency)
        send_part, parts = trio.open_memory_channel[list[Scored]](0)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read, chunks, send_slot, nursery)
                nursery.start_soon(self._collect, slots, send_part)
                nursery.start_soon(self._save, parts)
        except BaseExceptionGroup as group:
            failure = group.exceptions[0]
        else:
            return
        raise failure

    async def _read(
        self,
        chunks: Generator[Chunk, None, None],
        slots: trio.MemorySendChannel[_Slot],
        nursery: trio.Nursery,
    ) -> None:
        running = trio.Semaphore(self._job.pace.concurrency)

        async def score(chunk: Chunk, slot: _Slot) -> None:
            try:
                slot.fill(outcome.Value(await self._on_thread(self._scorer.score, chunk)))
            except Exception as error:
                slot.fill(outcome.Error(error))
            running.release()

        while True:
            slot = _Slot()
            try:
                chunk = await self._on_thread(next, chunks, None)
            except Exception as error:
                # In its turn, so that the rows before it are saved, and a bad one among them is named first.
                slot.fill(outcome.Error(error))
                await slots.send(slot)
                return
            if chunk is None:
                slots.close()
                return
            await slots.send(slot)
            await running.acquire()
            nursery.start_soon(score, chunk, slot)

    async def _collect(
        self, slots: trio.MemoryReceiveChannel[_Slot], parts: trio.MemorySendChannel[list[Scored]]
    ) -> None:
        began, due, held = time.monotonic(), math.inf, 0

        async def pass_on() -> None:
            nonlocal due, held
            if self._unsaved:
                await parts.send(self._unsaved)
            self._unsaved, due, held = [], math.inf, 0

        async for slot in slots:
            with trio.move_on_at(due):
                await slot.ready.wait()
            if trio.current_time() >= due:
                await pass_on()
            await slot.ready.wait()
            scored: Scored = slot.result.unwrap()
            self._job.check_rejects(self._rejected, scored.rejects)
            self._rejected += len(scored.rejects)
            self._unsaved.append(scored)
            held += scored.table.nbytes
            wait = min(max(MIN_PIECE_SECONDS, (time.monotonic() - began) / 20), MAX_PIECE_SECONDS)
            due = min(due, trio.current_time() + wait)
            if held >= PIECE_BYTES:
                await pass_on()
        await pass_on()
        parts.close()

    async def _save(self, parts: trio.MemoryReceiveChannel[list[Scored]]) -> None:
        def save(part: list[Scored]) -> None:
            scored = Scored.joined(part)
            self._deliver(self._checkpoint.save(scored), scored)

        async for part in parts:
            with trio.CancelScope(shield=True):
                await self._on_thread(save, part)

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await trio.to_thread.run_sync(function, *arguments, limiter=self._threads)
