"""Runs a plan under trio: each step starts as soon as its inputs have arrived.

All bookkeeping happens on the event loop's thread, through one queue, so there are no locks, and the
stack stays flat however long a chain of steps is.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from asyncflow.ops.registry import Form
from asyncflow.runtime import awaiting
from asyncflow.runtime.control_flow import Control, LoopRun, RecoverRun, Sink, SwitchRun
from asyncflow.runtime.event_loops import wait_for
from asyncflow.runtime.failures import first_failure, op_failure
from asyncflow.runtime.plan import ControlStep, KernelStep, Plan, ResultStep, SegmentStep, Step, Targets
from asyncflow.runtime.profiling import PROFILE, TASK_LANE, Timeline
from asyncflow.runtime.values import PendingArgument

# How long inline work may hold the event loop before other tasks, and cancellation, get a turn.
TIME_SLICE = 0.0005

_CONTROLS: dict[Form, Callable[[Frame, ControlStep], Control]] = {
    Form.SWITCH: SwitchRun,
    Form.LOOP: LoopRun,
    Form.RECOVER: RecoverRun,
}


async def execute(plan: Plan, arguments: Sequence[Any], on_result: Sink) -> None:
    """Runs one call to its end, handing each result, a value or an error, to `on_result` when it is ready."""
    await trio.lowlevel.checkpoint_if_cancelled()
    try:
        async with trio.open_nursery() as nursery:
            call = Call(nursery)
            frame = Frame(call, plan, on_result, on_done=lambda: None)
            for position, argument in enumerate(arguments):
                if isinstance(argument, PendingArgument):
                    call.spawn(_receive, frame, position, argument)
                else:
                    frame.give(position, argument)
            await call.drain()
    except BaseExceptionGroup as group:
        awaiting.raise_ungrouped(group)


class Call:
    """What the frames of one call share."""

    __slots__ = ("cause", "nursery", "profile", "ready")

    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.ready: deque[tuple[Callable[..., None], tuple[Any, ...], int | None]] = deque()
        self.profile = PROFILE.get()
        # When profiling, the event that led to what is being done now.
        self.cause: int | None = None

    def soon(self, action: Callable[..., None], *args: Any) -> None:
        self.ready.append((action, args, self.cause))

    def spawn(self, work: Callable[..., Awaitable[None]], *args: Any) -> None:
        self.nursery.start_soon(self._task, work, args, name="asyncflow step")

    def timeline(self) -> Timeline | None:
        return None if self.profile is None else Timeline(self.profile, self.cause)

    async def drain(self) -> None:
        ready, deadline = self.ready, time.perf_counter() + TIME_SLICE
        while ready:
            action, args, self.cause = ready.popleft()
            action(*args)
            if time.perf_counter() > deadline and ready:
                await trio.lowlevel.checkpoint()
                deadline = time.perf_counter() + TIME_SLICE

    async def _task(self, work: Callable[..., Awaitable[None]], args: tuple[Any, ...]) -> None:
        # Nothing starts once the call is cancelled: neither this work, nor what it makes ready.
        await trio.lowlevel.checkpoint_if_cancelled()
        await work(*args)
        await trio.lowlevel.checkpoint_if_cancelled()
        await self.drain()


class Frame:
    """The state of one run of a plan: a call, a branch or an iteration."""

    __slots__ = ("call", "controls", "inputs", "missing", "on_done", "on_result", "plan", "unfinished")

    def __init__(self, call: Call, plan: Plan, on_result: Sink, on_done: Callable[[], None]) -> None:
        self.call, self.plan, self.on_result, self.on_done = call, plan, on_result, on_done
        # A value is held here only until the steps that use it start, which releases it at its last use.
        self.inputs: list[Any] = [None] * plan.input_count
        self.missing = plan.counts.copy()
        self.controls: dict[ControlStep, Control] = {}
        self.unfinished = len(plan.steps)
        for step in plan.roots:
            call.soon(self._start, step)
        for targets, constant in plan.constants:
            self.send(targets, constant)
        if not plan.steps:
            call.soon(on_done)

    def child(self, plan: Plan, on_result: Sink, on_done: Callable[[], None]) -> Frame:
        return Frame(self.call, plan, on_result, on_done)

    def give(self, position: int, argument: Any) -> None:
        self.send(self.plan.parameters[position], argument)

    def send(self, targets: Targets, value: Any) -> None:
        for step, position in targets:
            if type(step) is ControlStep:
                self.call.soon(self._arrive, step, position, value)
                continue
            self.inputs[step.offset + position] = value
            self.missing[step.index] -= 1
            if not self.missing[step.index]:
                self.call.soon(self._start, step)

    def step_done(self) -> None:
        self.unfinished -= 1
        if not self.unfinished:
            self.call.soon(self.on_done)

    def finish(self, step: Step, results: Sequence[Any], timeline: Timeline | None = None) -> None:
        if timeline is not None:
            self.call.cause = timeline.last
        for targets, value in zip(step.targets, results):
            self.send(targets, value)
        self.step_done()

    def _arrive(self, step: ControlStep, position: int, value: Any) -> None:
        control = self.controls.pop(step, None) or _CONTROLS[step.form](self, step)
        self.missing[step.index] -= 1
        if self.missing[step.index]:
            self.controls[step] = control
        control.arrive(position, value)

    def _start(self, step: Step) -> None:
        span = slice(step.offset, step.offset + len(step.inputs))
        inputs = self.inputs[span]
        self.inputs[span] = [None] * len(inputs)
        if isinstance(step, KernelStep):
            self._start_kernel(step, inputs)
        elif isinstance(step, ResultStep):
            self.on_result(step.position, inputs[0])
            self.step_done()
        elif isinstance(step, SegmentStep):
            timeline = self.call.timeline()
            if step.segment.cost.deserves_thread(inputs):
                self.call.spawn(self._compute_on_thread, step, inputs, timeline)
            else:
                self.finish(step, step.segment.run(inputs, None, timeline), timeline)

    async def _compute_on_thread(
        self, step: SegmentStep, inputs: list[Any], timeline: Timeline | None
    ) -> None:
        results = await awaiting.compute_on_thread(step.segment, inputs, timeline)
        inputs.clear()
        self.finish(step, results, timeline)

    def _start_kernel(self, step: KernelStep, inputs: list[Any]) -> None:
        error = first_failure(inputs)
        if error is not None:
            self.finish(step, [error] * len(step.outputs))
        else:
            self.call.spawn(self._run_kernel, step, inputs, self.call.timeline())

    async def _run_kernel(self, step: KernelStep, inputs: list[Any], timeline: Timeline | None) -> None:
        use, start = step.use, time.perf_counter()
        try:
            arguments = use.arguments(inputs)
            inputs.clear()
            results = use.results(await awaiting.call_kernel(use.kernel, arguments), arguments)
        except Exception as cause:
            results = [op_failure(step.op, cause)] * len(step.outputs)
        if timeline is not None:
            timeline.record(use.kernel.name, [step.op], start, TASK_LANE)
        self.finish(step, results, timeline)


async def _receive(frame: Frame, position: int, argument: PendingArgument) -> None:
    await wait_for(argument.source.future)
    frame.give(position, argument.arrived())
