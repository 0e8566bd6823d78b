"""Branches, loops and recoveries in flight. Each begins when its first input arrives; the rest may follow.

A branch or an iteration is a frame of its own. Values may be ready before the frame that takes them exists,
so they go through a relay. Each iteration sends its results to the relay of the next, which is connected to a
new frame if the condition is true, and to the loop's results if it is false. So each piece of state moves on
by itself, and iterations overlap as far as their data allow. Every result is resolved exactly once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from asyncflow.errors import Error
from asyncflow.ops.flow.control import chosen_branch
from asyncflow.runtime.plan import ControlStep, Plan, Step, Takers
from asyncflow.runtime.stacking import detached, stacked

# Takes a position and the value for it.
Sink = Callable[[int, Any], None]


class Frame(Protocol):
    """One run of a plan, as the executor keeps it."""

    on_result: Sink

    def child(self, plan: Plan, on_result: Sink, on_done: Callable[[], None]) -> Frame: ...
    def give(self, position: int, argument: Any) -> None: ...
    def send(self, takers: Takers, value: Any) -> None: ...
    def finish(self, step: Step, results: Sequence[Any]) -> None: ...
    def step_done(self) -> None: ...


def _discard(position: int, value: Any) -> None:
    pass


class Relay:
    """Holds values until it is known where they go, and passes them straight on from then."""

    __slots__ = ("_held", "_sink")

    def __init__(self) -> None:
        self._held: list[tuple[int, Any]] = []
        self._sink: Sink | None = None

    def put(self, position: int, value: Any) -> None:
        if self._sink is None:
            self._held.append((position, value))
        else:
            self._sink(position, value)

    def connect(self, sink: Sink) -> None:
        self._sink = sink
        for position, value in self._held:
            sink(position, value)
        self._held.clear()


class Control:
    def __init__(self, frame: Frame, step: ControlStep) -> None:
        self.frame, self.step = frame, step
        self.arguments = Relay()

    def arrive(self, position: int, value: Any) -> None:
        if position:
            self.arguments.put(position - 1, value)
        else:
            self.begin(value)

    def begin(self, selector: Any) -> None:
        raise NotImplementedError

    def resolve(self, position: int, value: Any) -> None:
        self.frame.send(self.step.takers[position], value)


class RecoverRun(Control):
    def begin(self, selector: Any) -> None:
        if isinstance(selector, Error) and self.step.recoveries.accepts(selector):
            self.arguments.connect(lambda _, default: self.frame.finish(self.step, [default]))
        else:
            self.arguments.connect(_discard)
            self.frame.finish(self.step, [selector])


class SwitchRun(Control):
    def begin(self, selector: Any) -> None:
        if isinstance(selector, Error):
            self.arguments.connect(_discard)
            self.frame.finish(self.step, [selector] * len(self.step.outputs))
            return
        plan = chosen_branch(self.step.bodies, selector)
        self.arguments.connect(self.frame.child(plan, self.resolve, self.frame.step_done).give)


class LoopRun(Control):
    """Starts each iteration once its condition is true and the window has room for it."""

    def __init__(self, frame: Frame, step: ControlStep) -> None:
        super().__init__(frame, step)
        self.carried: int = step.op.attributes["carried"]
        self.captured: dict[int, Any] = {}
        self.in_flight: dict[int, Frame] = {}
        self.started = 0
        # The state for the iteration after those started, and whether that one is due.
        self.state, self.due = self.arguments, False
        self.ended = False
        # The rows so far of each stacked output that hasn't been resolved, by iteration.
        self.columns: dict[int, dict[int, Any]] = {at: {} for at in range(len(step.outputs) - self.carried)}

    def arrive(self, position: int, value: Any) -> None:
        if position <= self.carried:
            super().arrive(position, value)
            return
        if not self.ended:
            self.captured[position - 1] = value
        for iteration in self.in_flight.values():
            iteration.give(position - 1, value)

    def begin(self, selector: Any) -> None:
        """Takes the condition of the next iteration."""
        if isinstance(selector, Error):
            self.state.connect(_discard)
            self.columns.clear()
            for position in range(len(self.step.outputs)):
                self.resolve(position, selector)
        elif selector:
            self.due = True
            self._start_if_due()
            return
        else:
            self.state.connect(self.resolve)
        self.ended = True
        self.captured.clear()
        for output in list(self.columns):
            self._stack_if_complete(output)
        if not self.in_flight:
            self.frame.step_done()

    def _start_if_due(self) -> None:
        if not self.due or len(self.in_flight) >= self.step.op.attributes["window"]:
            return
        number, state = self.started, self.state
        self.started, self.state, self.due = number + 1, Relay(), False
        on_result = partial(self._take_result, number, self.state)
        iteration = self.frame.child(self.step.bodies[0], on_result, partial(self._retire, number))
        self.in_flight[number] = iteration
        state.connect(iteration.give)
        for position, value in self.captured.items():
            iteration.give(position, value)

    def _take_result(self, number: int, next_state: Relay, position: int, value: Any) -> None:
        output = position - 1 - self.carried
        if position == 0:
            self.begin(value)
        elif output < 0:
            next_state.put(position - 1, value)
        elif output in self.columns:
            self.columns[output][number] = detached(value)
            self._stack_if_complete(output)

    def _stack_if_complete(self, output: int) -> None:
        if self.ended and len(self.columns[output]) == self.started:
            rows = self.columns.pop(output)
            self.resolve(
                self.carried + output, stacked(self.step.op, output, [rows[n] for n in sorted(rows)])
            )

    def _retire(self, number: int) -> None:
        # Each iteration reaches the next through its relay: unlink it, or the first would keep them all.
        self.in_flight.pop(number).on_result = _discard
        self._start_if_due()
        if self.ended and not self.in_flight:
            self.frame.step_done()
