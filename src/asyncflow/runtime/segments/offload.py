"""Hands a segment's work to devices, in an order that gives all of them theirs before anything waits.

A stage is: the host's ops that its launches need, the launches, the host's other ops, then the collecting.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends import names
from asyncflow.backends.driver import to_host
from asyncflow.backends.interface import Event
from asyncflow.backends.runs import DeviceAbilities, FusedRun, LoneRun, Run
from asyncflow.ir import CHAIN, Array, Graph, Op, Value
from asyncflow.ir.graph import tally
from asyncflow.ops.flow.devices import transfer
from asyncflow.passes.placement import HOST, is_size_arithmetic
from asyncflow.runtime.failures import first_failure, op_failure
from asyncflow.runtime.segments.instructions import Body, Instruction, Poll, Unfused, instruction_for

# Ops of the host alone, and the values that are needed afterwards -> their instructions.
OnHost = Callable[[Sequence[Op], Set[Value]], Sequence[Instruction]]
# A device's name for the ops that it fuses, or the one op that is launched alone.
_Group = str | Op


class Transfer(Instruction):
    """A copy to the host waits for it. A copy to a device is only enqueued."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self.name = f"transfer to {op.device}"
        self._copy: Callable[[Array], Any] = np.asarray
        if op.device is not None and op.device != HOST:
            driver = names.driver(op.device)
            self._copy = driver.resident if op.attributes["steady"] else driver.upload

    def _compute(self, operands: Sequence[Any]) -> Sequence[Any]:
        return [self._copy(np.asarray(to_host(operands[0])))]

    def describe(self) -> list[str]:
        return [f"{self.name}: {self.outputs[0].type}"]


class _Ticket(NamedTuple):
    inputs: Sequence[Any]
    # None if the host must run the ops.
    outputs: Sequence[Any] | None
    # Whether the device found that they fail, and when that is known.
    verdict: tuple[Array, Event] | None = None


class Launch(Instruction):
    """Enqueues ops on a device. Its one result is a ticket for `Collect`, so other work can go in between."""

    def __init__(self, run: Run) -> None:
        self.on_device, self.ops, self.inputs, self.outputs = run, run.ops, run.inputs, (Value(CHAIN),)
        self.name = f"launch({run.summary})"

    def run(self, inputs: Sequence[Any], poll: Poll) -> Sequence[Any]:
        try:
            launched = None if first_failure(inputs) else self.on_device.launch(inputs)
            if launched is None:
                return [_Ticket(inputs, None)]
            outputs, flag = launched
            if flag is None:
                return [_Ticket((), outputs)]
            return [_Ticket(inputs, outputs, self.on_device.device.driver.download(flag))]
        except Exception as cause:
            return [_Ticket((), self.failed(cause))]

    def failed(self, cause: Exception) -> list[Any]:
        """A failure of the device itself, such as a lack of memory, fails all that was launched together."""
        return [op_failure(self.on_device.work[-1], cause)] * len(self.on_device.outputs)

    def describe(self) -> list[str]:
        run, device = self.on_device, self.on_device.device.name
        if isinstance(run, LoneRun):
            return [self._line(f"{device} kernel {run.summary}")]
        count = len(run.work)
        return [f"{device}, {count} op{'s' * (count > 1)} fused: {tally(op.name for op in run.work)}"]


class Collect(Instruction):
    """A launch's outputs. It waits only if the ops can fail on their data.

    If they do, or meet an error, they run again on the host, where each fails just as it would have there.
    """

    def __init__(self, launch: Launch, unfused: Unfused) -> None:
        self.ops, self.name = launch.ops, f"collect({launch.on_device.summary})"
        self.inputs, self.outputs = launch.outputs, tuple(launch.on_device.outputs)
        self._launch, self._unfused = launch, unfused
        self._computed = launch.on_device.computed

    def run(self, inputs: Sequence[Any], poll: Poll) -> Sequence[Any]:
        ticket: _Ticket = inputs[0]
        try:
            if ticket.verdict is not None:
                ticket.verdict[1].wait()
            if ticket.outputs is not None and not (ticket.verdict and ticket.verdict[0]):
                return ticket.outputs
            arguments = [to_host(value) for value in ticket.inputs]
        except Exception as cause:
            return self._launch.failed(cause)
        return self._on_host(arguments, poll)

    def _on_host(self, arguments: Sequence[Any], poll: Poll) -> Sequence[Any]:
        results, upload = self._fallback.run(arguments, poll), self._launch.on_device.device.driver.upload
        try:
            return [
                upload(np.asarray(result))
                if value in self._computed and not first_failure([result])
                else result
                for value, result in zip(self.outputs, results)
            ]
        except Exception as cause:
            return self._launch.failed(cause)

    @cached_property
    def _fallback(self) -> Body:
        return self._unfused([replace(op, device=None) for op in self.ops], self._launch.inputs, self.outputs)

    def describe(self) -> list[str]:
        return []


@dataclass
class _Stage:
    host: list[Op] = field(default_factory=list)
    launches: dict[_Group, list[Op]] = field(default_factory=dict)


def staged(
    ops: Sequence[Op],
    outputs: Sequence[Value],
    jit: bool,
    on_host: OnHost,
    body_of: Callable[[Graph], Body],
    unfused: Unfused,
) -> list[Instruction]:
    devices = {op.device for op in ops if op.device is not None and op.device != HOST}
    abilities = {device: DeviceAbilities(names.driver(device), jit) for device in devices}
    # Built from the end, where it is known which values are still needed.
    backwards: list[Instruction] = []
    needed = set(outputs)

    def add_host_ops(ops: Sequence[Op]) -> None:
        for handles_devices, group in groupby(reversed(ops), lambda op: op.device is not None):
            run = list(group)
            if handles_devices:
                backwards.extend(
                    Transfer(op) if op.name == transfer.name else instruction_for(op, body_of) for op in run
                )
            else:
                backwards.extend(reversed(on_host(run[::-1], needed)))
            needed.update(value for op in run for value in op.inputs)

    for stage in reversed(_stages(ops, abilities)):
        early, late = _split(stage)
        launches = [
            Launch((FusedRun if type(group) is str else LoneRun)(abilities[str(run[0].device)], run, needed))
            for group, run in stage.launches.items()
        ]
        backwards += [Collect(launch, unfused) for launch in reversed(launches)]
        add_host_ops(late)
        backwards += reversed(launches)
        needed.update(value for launch in launches for value in launch.inputs)
        add_host_ops(early)
    return backwards[::-1]


def _stages(ops: Sequence[Op], abilities: dict[str, DeviceAbilities]) -> list[_Stage]:
    """Each op goes in the first stage that it can."""
    stages: list[_Stage] = []
    made: dict[Value, tuple[int, _Group | None]] = {}
    for op in ops:
        sources = [made[value] for value in op.inputs if value in made]
        group: _Group | None = None
        if op.device in abilities and op.name != transfer.name:
            group = op.device if abilities[op.device].fuses(op) else op
        elif is_size_arithmetic(op):
            # The size of a fused value is known before that is launched, so it needn't split the fusion.
            fused = [each for each in sources if isinstance(each[1], str) and abilities[each[1]].fuses(op)]
            latest = max(fused, key=lambda source: source[0], default=None)
            if latest is not None and _first_stage(sources, latest[1]) == latest[0]:
                group = latest[1]
        number = _first_stage(sources, group)
        if number == len(stages):
            stages.append(_Stage())
        (stages[number].host if group is None else stages[number].launches.setdefault(group, [])).append(op)
        made.update(dict.fromkeys(op.results, (number, group)))
    return stages


def _first_stage(sources: Sequence[tuple[int, _Group | None]], group: _Group | None) -> int:
    return max((stage + (maker is not None and maker != group) for stage, maker in sources), default=0)


def _split(stage: _Stage) -> tuple[list[Op], list[Op]]:
    """The host's ops that the launches need, and those that can run beside them."""
    needed = {value for run in stage.launches.values() for op in run for value in op.inputs}
    early: list[Op] = []
    late: list[Op] = []
    for op in reversed(stage.host):
        if needed.isdisjoint(op.results):
            late.append(op)
        else:
            early.append(op)
            needed.update(op.inputs)
    return early[::-1], late[::-1]
