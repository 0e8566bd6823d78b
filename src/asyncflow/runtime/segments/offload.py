"""The instructions that hand work to devices: transfers, launches, and the wait for a launch's verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends import names
from asyncflow.backends.driver import to_host
from asyncflow.backends.interface import Event
from asyncflow.backends.runs import DeviceAbilities, FusedRun, LoneRun
from asyncflow.ir import CHAIN, Array, Op, Value
from asyncflow.passes.placement import HOST, is_size_arithmetic
from asyncflow.runtime.failures import first_failure, op_failure
from asyncflow.runtime.segments.instructions import Body, Instruction, Poll, Unfused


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

    def __init__(
        self, device: DeviceAbilities, ops: Sequence[Op], outputs: Sequence[Value], is_fused: bool
    ) -> None:
        made = {result for op in ops for result in op.results}
        used = dict.fromkeys(value for op in ops for value in op.inputs)
        self.ops, self.outputs = ops, (Value(CHAIN),)
        self.inputs = tuple(value for value in used if value not in made and value.constant is None)
        self.work = [op for op in ops if not is_size_arithmetic(op)]
        self.counts = Counter(op.name for op in self.work)
        self.summary = ", ".join([*self.counts][:4] + ["..."] * (len(self.counts) > 4))
        self.name = f"launch({self.summary})"
        self.on_device = (FusedRun if is_fused else LoneRun)(device, ops, self.inputs, outputs, self.summary)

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
        return [op_failure(self.work[-1], cause)] * len(self.on_device.outputs)

    def describe(self) -> list[str]:
        device = self.on_device.device.name
        if isinstance(self.on_device, LoneRun):
            return [self._line(f"{device} kernel {self.summary}")]
        counted = (name if count == 1 else f"{name} ×{count}" for name, count in self.counts.items())
        return [f"{device}, {len(self.work)} op{'s' * (len(self.work) > 1)} fused: {', '.join(counted)}"]


class Collect(Instruction):
    """A launch's outputs. It waits only if the ops can fail on their data.

    If they do, or meet an error, they run again on the host, where each fails just as it would have there.
    """

    def __init__(self, launch: Launch, unfused: Unfused) -> None:
        self.ops, self.name = launch.ops, f"collect({launch.summary})"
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
