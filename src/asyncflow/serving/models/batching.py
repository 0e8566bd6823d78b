"""One signature's queue. It merges and splits requests where that can't change an answer.

Nothing waits for company: a batch is whatever has queued up by the time that a place to run it is free.
"""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial

from asyncflow.backends.cores import usable_cores
from asyncflow.frontend.interface import Interface
from asyncflow.serving import logs
from asyncflow.serving.alarms import Alarms
from asyncflow.serving.facilities import Facilities
from asyncflow.serving.models.failures import Failures
from asyncflow.serving.models.merging import Tensors, joined, merge_key, rows_of, size_of
from asyncflow.serving.models.statistics import Statistics
from asyncflow.serving.models.timing import Timing
from asyncflow.serving.models.watching import watched
from asyncflow.serving.refusals import Code, Refusal, late, too_large
from asyncflow.serving.settings import Settings

# Calls with Python kernels mostly wait, and their kernels have limits of their own.
WAITING_CALLS = 256
# A stream may wait for its client, but has a thread and its state meanwhile.
STREAMING_CALLS = 64
# After an optimistic call fails, requests run apart for this long. While a store is down, few of them then
# wait for its timeout twice.
APART_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class _Ticket:
    """A request, or a piece of one. Tickets with equal keys may share a batch."""

    inputs: Tensors
    rows: int
    size: int
    key: Hashable
    timing: Timing
    context: contextvars.Context
    result: asyncio.Future[Tensors]
    # When it began to wait, or to run.
    since: float
    batch: _Batch | None = None


@dataclass(eq=False, slots=True)
class _Batch:
    task: asyncio.Task[None]
    # How many tickets still want it.
    wanted: int


class Batcher:
    """Requests that share a call go to `merged`: the interface itself, its optimistic form, or None."""

    def __init__(
        self,
        model: str,
        interface: Interface,
        merged: Interface | None,
        settings: Settings,
        shared: Facilities,
        statistics: Statistics,
    ) -> None:
        self.interface, self.merges = interface, merged is not None
        self.is_optimistic = merged not in (None, interface)
        self._call_alone, self._call_merged = _caller(interface, shared), _caller(merged or interface, shared)
        self._apart_until = 0.0
        self._model, self._settings, self._budget = model, settings, shared.requests
        self._failures = Failures(model, interface.kernels, metrics := shared.metrics)
        self._statistics = statistics
        self._building = asyncio.Lock()
        self._concurrency = settings.concurrency or _default_concurrency(interface, self.merges)
        if interface.takes_turns:
            self._concurrency = 1  # The others wait here, where they are counted and can be refused.
        self._loop = asyncio.get_running_loop()
        # The inner dicts are ordered sets, so that a cancelled ticket leaves at once.
        self._waiting: dict[Hashable, dict[_Ticket, None]] = {}
        self._queued_rows = self._reported_rows = 0
        self._running: dict[asyncio.Task[None], list[_Ticket]] = {}
        self._deadlines = Alarms(_expire)
        self._dispatch_due = False
        self._alarm: asyncio.TimerHandle | None = None

        self._batch_rows = metrics.batch_rows.labels(model)
        self._batch_seconds = metrics.batch_seconds.labels(model)
        self._queue_gauge = metrics.queued_rows.labels(model)
        self._reruns = metrics.reruns.labels(model)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    async def run(self, inputs: Tensors, timing: Timing) -> Tensors:
        """One request's outputs. Cancelling this stops its work, unless another request shares that."""
        self._budget.take(size := size_of(inputs))
        try:
            return await self._run(inputs, size, timing)
        finally:
            self._budget.give_back(size)

    def refuse_all(self, refusal: Refusal) -> None:
        """Answers the requests that are waiting or running. Their work then stops."""
        for tickets in (*self._waiting.values(), *self._running.values()):
            for ticket in tickets:
                if not ticket.result.done():
                    ticket.result.set_exception(refusal)

    async def _run(self, inputs: Tensors, size: int, timing: Timing) -> Tensors:
        context = contextvars.copy_context()
        rows = self.interface.rows_in(inputs) if self.merges else None
        if not rows or (self.is_optimistic and self._must_run_alone(rows)):
            if rows is None and self.interface.unbuilt(inputs):
                await timing.within(self._build(inputs))
            rows = max([1, *(len(array) for array in inputs.values() if array.ndim)])
            self._admit(rows)
            return await self._submit(inputs, rows, size, object(), timing, context)

        most, key = self._settings.max_batch_size, merge_key(self.interface, inputs, context)
        self._admit(min(rows, most))
        if rows <= most:
            return await self._submit(inputs, rows, size, key, timing, context)
        # One piece at a time, so that other requests get their turns in between.
        pieces, made, limit = [], 0, self._settings.max_reply_bytes
        for at in range(0, rows, most):
            piece = rows_of(inputs, at, most, self.interface.shared_inputs)
            pieces.append(
                await self._submit(piece, min(most, rows - at), size_of(piece), key, timing, context)
            )
            made += size_of(pieces[-1])
            if made * rows > limit * min(at + most, rows):
                raise too_large(f"the reply for {rows} rows", limit, "--max-reply-bytes")
        return await joined(pieces, made)

    async def _build(self, inputs: Tensors) -> None:
        async with self._building:
            if build := self.interface.unbuilt(inputs):
                await asyncio.to_thread(build)

    def _must_run_alone(self, rows: int) -> bool:
        """A request recovers as a whole, so it can't be split."""
        return rows > self._settings.max_batch_size or time.monotonic() < self._apart_until

    def _admit(self, rows: int) -> None:
        if self._queued_rows and self._queued_rows + rows > self._settings.max_queued_rows:
            message = f"model '{self._model}' is overloaded, with {self._queued_rows} rows queued. Try later"
            raise Refusal(message, Code.UNAVAILABLE)

    async def _submit(
        self,
        inputs: Tensors,
        rows: int,
        size: int,
        key: Hashable,
        timing: Timing,
        context: contextvars.Context,
    ) -> Tensors:
        now = time.monotonic()
        if now >= timing.deadline:
            raise late()
        ticket = _Ticket(inputs, rows, size, key, timing, context, self._loop.create_future(), now)
        self._waiting.setdefault(key, {})[ticket] = None
        self._queued_rows += rows
        self._dispatch_soon()
        self._deadlines.set(ticket, timing.deadline)
        try:
            return await ticket.result
        except BaseException:
            self._withdraw(ticket)
            raise
        finally:
            self._deadlines.cancel(ticket)
            _note_stage(ticket, "wait" if ticket.batch is None else "batch", time.monotonic())

    def _withdraw(self, ticket: _Ticket) -> None:
        if ticket.batch is not None:
            ticket.batch.wanted -= 1
            if not ticket.batch.wanted:
                ticket.batch.task.cancel()
        elif ticket in self._waiting.get(ticket.key, ()):
            del self._waiting[ticket.key][ticket]
            if not self._waiting[ticket.key]:
                del self._waiting[ticket.key]
            self._queued_rows -= ticket.rows
            self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """After this turn of the loop, so that the requests that arrived together are all in the queue."""
        if not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._waiting and len(self._running) < self._concurrency:
            key = self._due_key() if self._settings.batch_wait else next(iter(self._waiting))
            if key is None:
                break
            if tickets := self._take(key):
                task = self._loop.create_task(self._execute(tickets), context=tickets[0].context.copy())
                batch = _Batch(task, len(tickets))
                now = time.monotonic()
                for ticket in tickets:
                    ticket.batch = batch
                    _note_stage(ticket, "wait", now)
                self._running[batch.task] = tickets
                batch.task.add_done_callback(self._finished)
        if self._queued_rows != self._reported_rows:
            self._queue_gauge.inc(self._queued_rows - self._reported_rows)
            self._reported_rows = self._queued_rows

    def _due_key(self) -> Hashable | None:
        """The first group that is full or has waited long enough. If there is none, sets an alarm."""
        delays = []
        for key, group in self._waiting.items():
            delays.append(next(iter(group)).since + self._settings.batch_wait - time.monotonic())
            full = sum(ticket.rows for ticket in group) >= self._settings.max_batch_size
            if full or delays[-1] <= 0 or not isinstance(key, frozenset):
                return key
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._loop.call_later(min(delays), self._dispatch_soon)
        return None

    def _take(self, key: Hashable) -> list[_Ticket]:
        """As much of a group as fits in a batch. The rest goes behind the other groups."""
        group = self._waiting.pop(key)
        tickets: list[_Ticket] = []
        rows = 0
        for ticket in group:
            if tickets and rows + ticket.rows > self._settings.max_batch_size:
                self._waiting[key] = dict.fromkeys(list(group)[len(tickets) :])
                break
            tickets.append(ticket)
            rows += ticket.rows
        self._queued_rows -= rows
        return [ticket for ticket in tickets if not ticket.result.done()]

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if self._waiting:
            self._dispatch_soon()

    async def _execute(self, tickets: list[_Ticket]) -> None:
        rows, start = sum(ticket.rows for ticket in tickets), time.perf_counter()
        call = self._call_alone if len(tickets) == 1 else self._call_merged
        if len(tickets) > 1:
            logs.REQUEST.set(",".join([ticket.context.get(logs.REQUEST, "") for ticket in tickets]))
        try:
            inputs = tickets[0].inputs
            if len(tickets) > 1:
                size, shared = sum([ticket.size for ticket in tickets]), self.interface.shared_inputs
                inputs = await joined([ticket.inputs for ticket in tickets], size, shared)
            if self.interface.kernels or self.interface.recovers or tickets[0].timing.span:
                outputs = await watched(call, inputs, rows, [each.timing for each in tickets], self._failures)
            else:
                outputs = await call(inputs)
            if isinstance(tickets[0].key, frozenset):
                self._require_rows(outputs, rows)
        except Exception as error:
            waiting = [ticket for ticket in tickets if not ticket.result.done()]
            if len(tickets) > 1:
                self._rerun_apart(waiting, error)
            elif waiting:
                waiting[0].result.set_exception(self._failures.explained(error))
            return
        finally:
            self._batch_rows.observe(rows)
            self._batch_seconds.observe(seconds := time.perf_counter() - start)
        self._statistics.count_batch(min(rows, self._settings.max_batch_size) if self.merges else 1, seconds)
        at = 0
        for ticket in tickets:
            if not ticket.result.done():
                ticket.result.set_result(outputs if len(tickets) == 1 else rows_of(outputs, at, ticket.rows))
            at += ticket.rows

    def _require_rows(self, outputs: Tensors, rows: int) -> None:
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise Refusal(
                    f"output '{name}' has shape {list(array.shape)} for {rows} rows, so model "
                    f"'{self._model}' can't be batched. Serve it without --force-batching",
                    Code.FAILED_PRECONDITION,
                )

    def _rerun_apart(self, tickets: list[_Ticket], error: Exception) -> None:
        """Finds whose fault a failure was. What is merged has no effects, but a lookup may be repeated."""
        self._apart_until = time.monotonic() + APART_SECONDS
        self._reruns.inc(len(tickets))
        logs.warning(
            "a batch failed, so each of its requests runs again alone",
            model=self._model,
            requests=len(tickets),
            kernels_run_again=sorted(self.interface.kernels),
            error=str(error),
        )
        for ticket in tickets:
            ticket.batch, ticket.key = None, object()
            _note_stage(ticket, "batch", time.monotonic())
            self._queued_rows += ticket.rows
        self._waiting = {ticket.key: {ticket: None} for ticket in tickets} | self._waiting


def _expire(ticket: _Ticket) -> float | None:
    """Not a method, as the alarms' timer would keep an unloaded version alive until it rang."""
    if time.monotonic() < ticket.timing.deadline:  # Each reply of a stream moves it on.
        return ticket.timing.deadline
    if not ticket.result.done():
        ticket.result.set_exception(late())
    return None


def _caller(interface: Interface, shared: Facilities) -> Callable[[Tensors], Awaitable[Tensors]]:
    """Other functions run on this loop as they are, or on a thread."""
    if shared.guest is not None and interface.needs_trio:
        return partial(shared.guest.run, interface.acall)
    return interface.acall


def _default_concurrency(interface: Interface, merges: bool) -> int:
    """The fewer calls run at once, the larger the batches grow, and one call can use several cores.

    But with only one, the cores stand idle from the end of each batch to the start of the next.
    """
    if interface.emits:
        return STREAMING_CALLS
    if interface.kernels:
        return WAITING_CALLS
    cores = usable_cores()
    return max(min(2, cores), cores // 4) if merges else max(4, cores)


def _note_stage(ticket: _Ticket, stage: str, now: float) -> None:
    ticket.timing.add(stage, now - ticket.since)
    ticket.since = now
