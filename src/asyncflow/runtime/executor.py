"""Runs a plan on an event loop: each step starts as soon as its inputs have arrived.

All bookkeeping happens on the event loop's thread, through queues, so there are no locks, and the
stack stays flat however long a chain of steps is.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

import trio

from asyncflow.ops.registry import Form
from asyncflow.runtime.control_flow import Control, LoopRun, RecoverRun, Sink, SwitchRun
from asyncflow.runtime.failures import first_failure, op_failure
from asyncflow.runtime.plan import ControlStep, Plan, PythonStep, ResultStep, SegmentStep, Step, Takers
from asyncflow.runtime.profiling import PROFILE, TASK_LANE, Timeline
from asyncflow.runtime.values import PendingArgument
from asyncflow.runtime.waiting import awaiting
from asyncflow.runtime.waiting.event_loops import under_trio
from asyncflow.runtime.waiting.kernels import WATCH, kernel_use

# How long inline work may hold the event loop before other tasks, and cancellation, get a turn.
TIME_SLICE = 0.0005
# A kernel needn't ever yield, so a task that runs one after another yields this often.
JOBS_PER_TURN = 8

# Work that may wait: an async function, and its two arguments.
Job = tuple[Callable[[Any, Any], Awaitable[None]], Any, Any]

_CONTROLS: dict[Form, Callable[[Frame, ControlStep], Control]] = {
    Form.SWITCH: SwitchRun,
    Form.LOOP: LoopRun,
    Form.RECOVER: RecoverRun,
}


def execute(plan: Plan, arguments: Sequence[Any], on_result: Sink) -> Awaitable[None]:
    """Runs one call to its end, handing each result, a value or an error, to `on_result` when it is ready."""
    call = Call() if under_trio() else AsyncioCall()
    frame = Frame(call, plan, on_result, on_done=None)
    for position, argument in enumerate(arguments):
        if type(argument) is PendingArgument:
            call.jobs.append((frame.receive, position, argument))
        else:
            frame.give(position, argument)
    return call.work(None)


class Call:
    """What the frames of one call share: the work that is ready, and the tasks that do it."""

    __slots__ = ("actions", "cause", "jobs", "profile", "tasks", "watch")

    open_tasks: Any = staticmethod(trio.open_nursery)
    check_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)
    give_way = staticmethod(trio.lowlevel.checkpoint)

    def __init__(self) -> None:
        self.actions: deque[tuple[Callable[..., None], tuple[Any, ...], int | None]] = deque()
        self.jobs: list[Job] = []
        # Its nursery, once the call has forked.
        self.tasks: Any = None
        self.profile = PROFILE.get()
        self.watch = WATCH.get()
        # When profiling, the event that led to what is being done now.
        self.cause: int | None = None

    def soon(self, action: Callable[..., None], *args: Any) -> None:
        self.actions.append((action, args, self.cause))

    def timeline(self) -> Timeline | None:
        return None if self.profile is None else Timeline(self.profile, self.cause)

    async def work(self, job: Job | None) -> None:
        """Does a job, then what that makes ready. A task costs more than a step, so one is started only
        where the work forks, and a call that never forks needs no nursery.
        """
        jobs, done = self.jobs, 0
        while True:
            # Once the call is cancelled, nothing starts.
            await self.check_cancelled()
            if job is not None:
                await job[0](job[1], job[2])
                job = None
                if self.actions:
                    continue
            elif self.actions:
                self._act()
            if not jobs:
                return
            if len(jobs) > 1 and self.tasks is None:
                return await self._fork()
            job = jobs.pop()
            if jobs:
                self._spawn_jobs()
            done += 1
            if done % JOBS_PER_TURN == 0:
                await self.give_way()

    def _act(self) -> None:
        actions, deadline = self.actions, perf_counter() + TIME_SLICE
        while actions:
            action, args, self.cause = actions.popleft()
            action(*args)
            if actions and perf_counter() > deadline:
                self.jobs.append((lambda *_: self.give_way(), None, None))
                return

    async def _fork(self) -> None:
        try:
            async with self.open_tasks() as self.tasks:
                self._spawn_jobs()
        except BaseExceptionGroup as group:
            awaiting.raise_ungrouped(group)

    def _spawn_jobs(self) -> None:
        start_soon, work = self.tasks.start_soon, self.work
        for job in self.jobs:
            start_soon(work, job, name="asyncflow step")
        self.jobs.clear()


class AsyncioCall(Call):
    """On an asyncio caller's own loop, for a function whose kernels are all asyncio's."""

    __slots__ = ()

    open_tasks = asyncio.TaskGroup

    @staticmethod
    async def check_cancelled() -> None:
        """A task is cancelled only while it waits, and no step swallows that."""

    @staticmethod
    async def give_way() -> None:
        await asyncio.sleep(0)

    def _spawn_jobs(self) -> None:
        for job in self.jobs:
            self.tasks.create_task(self.work(job))
        self.jobs.clear()


class Frame:
    """The state of one run of a plan: a call, a branch or an iteration."""

    __slots__ = ("call", "controls", "inputs", "missing", "on_done", "on_result", "plan", "unfinished")

    def __init__(self, call: Call, plan: Plan, on_result: Sink, on_done: Callable[[], None] | None) -> None:
        self.call, self.plan, self.on_result, self.on_done = call, plan, on_result, on_done
        # A value is held here only until the steps that use it start, which releases it at its last use.
        self.inputs: list[Any] = [None] * plan.input_count
        self.missing = plan.counts.copy()
        self.controls: dict[ControlStep, Control] = {}
        self.unfinished = len(plan.steps) + 1
        for step in plan.roots:
            self._start(step)
        for takers, constant in plan.constants:
            self.send(takers, constant)
        self.step_done()

    def child(self, plan: Plan, on_result: Sink, on_done: Callable[[], None]) -> Frame:
        return Frame(self.call, plan, on_result, on_done)

    def give(self, position: int, argument: Any) -> None:
        self.send(self.plan.parameters[position], argument)

    async def receive(self, position: int, argument: PendingArgument) -> None:
        await argument.source.outcome()
        self.give(position, argument.arrived())

    def send(self, takers: Takers, value: Any) -> None:
        for step, position in takers:
            if type(step) is ResultStep:
                if self.on_done is None:  # The call's own result leads to no more work.
                    self.on_result(step.position, value)
                else:
                    self.call.soon(self._hand_over, step.position, value)
            elif type(step) is ControlStep:
                self.call.soon(self._arrive, step, position, value)
            else:
                self.inputs[step.span.start + position] = value
                self.missing[step.index] -= 1
                if not self.missing[step.index]:
                    self._start(step)

    def finish(self, step: Step, results: Sequence[Any], timeline: Timeline | None = None) -> None:
        if timeline is not None:
            self.call.cause = timeline.last
        if len(results) == 1:
            self.send(step.takers[0], results[0])
        else:
            for takers, value in zip(step.takers, results):
                self.send(takers, value)
        if self.on_done is not None:
            self.step_done()

    def step_done(self) -> None:
        self.unfinished -= 1
        if not self.unfinished and self.on_done is not None:
            self.call.soon(self.on_done)

    def _hand_over(self, position: int, result: Any) -> None:
        self.on_result(position, result)
        self.step_done()

    def _arrive(self, step: ControlStep, position: int, value: Any) -> None:
        control = self.controls.pop(step, None) or _CONTROLS[step.form](self, step)
        self.missing[step.index] -= 1
        if self.missing[step.index]:
            self.controls[step] = control
        control.arrive(position, value)

    def _start(self, step: Step) -> None:
        if type(step) is PythonStep:
            self.call.jobs.append((self._run_kernel, step, self.call.timeline()))
        else:
            self.call.soon(self._run_segment, step)

    def _take_inputs(self, step: Step) -> list[Any]:
        inputs = self.inputs[step.span]
        self.inputs[step.span] = step.blanks
        return inputs

    def _run_segment(self, step: SegmentStep) -> None:
        timeline = self.call.timeline()
        if step.segment.cost.deserves_thread(self.inputs[step.span]):
            self.call.jobs.append((self._run_on_thread, step, timeline))
        else:
            self.finish(step, step.segment.consume(self._take_inputs(step), None, timeline), timeline)

    async def _run_on_thread(self, step: SegmentStep, timeline: Timeline | None) -> None:
        computed = awaiting.compute_on_thread(
            step.segment, self._take_inputs(step), timeline, self.plan.share
        )
        self.finish(step, await computed, timeline)

    async def _run_kernel(self, step: PythonStep, timeline: Timeline | None) -> None:
        values = self._take_inputs(step)
        error = first_failure(values)
        if error is None:
            use = step.use = step.use or kernel_use(step.op)
            start = 0.0 if timeline is None else perf_counter()
            try:
                if self.call.watch is not None:
                    with self.call.watch(use.kernel.name):
                        values = await awaiting.call_kernel(use, values)
                elif use.is_plain_async:
                    values = use.arguments(values)
                    values = use.results(await use.kernel.function(*values), values)
                else:
                    values = await awaiting.call_kernel(use, values)
            except Exception as cause:
                error = op_failure(step.op, cause)
            if timeline is not None:
                timeline.record(use.kernel.name, [step.op], start, TASK_LANE)
        self.finish(step, values if error is None else [error] * len(step.outputs), timeline)
