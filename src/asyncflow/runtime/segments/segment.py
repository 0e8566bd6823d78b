"""A run of synchronous ops, executed in order over a list of registers.

A register is cleared at its value's last use, so an array is freed as soon as it can be, and an update that
gets the only reference to one may overwrite it. Errors are values too, but no instruction looks for them
until one has failed: up to then, most are a bare call of their NumPy kernel.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence, Set
from functools import cached_property, partial
from typing import Any

import numpy as np

from asyncflow.backends.cpu.clusters import fuse
from asyncflow.ir import Graph, Op, Value
from asyncflow.runtime.failures import first_failure, op_failure
from asyncflow.runtime.options import Options
from asyncflow.runtime.profiling import Timeline
from asyncflow.runtime.segments.costs import Cost
from asyncflow.runtime.segments.instructions import Instruction, Native, Poll, instruction_for
from asyncflow.runtime.segments.native_calls import Fetch, NativeCall, fetcher, native_call
from asyncflow.runtime.segments.offload import staged

# An instruction's shortcut, how to fetch its inputs, its result registers, and the registers to clear.
Line = tuple[Callable[..., Any] | None, Fetch, tuple[int, ...], tuple[int, ...], Instruction]


class Segment:
    """Immutable, so any number of calls may run it at once."""

    def __init__(
        self, ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value], options: Options
    ) -> None:
        self.ops = [op for op in ops if not is_constant(op)]
        self.inputs, self.outputs = inputs, outputs
        body_of = partial(Segment.of_graph, options=options)
        unfused = partial(Segment, options=Options(jit=False))

        def on_host(ops: Sequence[Op], live: Set[Value]) -> list[Instruction]:
            fused = fuse(ops, live, options.threads) if options.jit else ops
            in_place = not options.placed
            return [
                instruction_for(s, body_of, in_place) if isinstance(s, Op) else Native(s, unfused)
                for s in fused
            ]

        if options.placed:
            self.instructions = staged(self.ops, outputs, options.jit, on_host, body_of, unfused)
        else:
            self.instructions = on_host(self.ops, set(outputs))
        self._allocate_registers()
        self._all_native = all(isinstance(instruction, Native) for instruction in self.instructions)

    @classmethod
    def of_graph(cls, graph: Graph, options: Options) -> Segment:
        return cls(graph.ops, graph.parameters, graph.results, options)

    @cached_property
    def cost(self) -> Cost:
        return Cost(self.ops, self.inputs, len(self.instructions))

    def run(
        self, inputs: Sequence[Any], poll: Poll = None, timeline: Timeline | None = None
    ) -> Sequence[Any]:
        """The outputs. Inputs and outputs may be errors."""
        return self.consume([*inputs], poll, timeline)

    def consume(
        self, inputs: list[Any], poll: Poll = None, timeline: Timeline | None = None
    ) -> Sequence[Any]:
        """`run`, which empties the list. So an input that nothing else has is released at its last use."""
        if self._all_native:
            return self.run_nested(inputs, poll, timeline)
        with np.errstate(all="ignore"):
            return self.run_nested(inputs, poll, timeline)

    def run_nested(
        self, registers: list[Any], poll: Poll = None, timeline: Timeline | None = None
    ) -> Sequence[Any]:
        """`consume`, where NumPy's warnings are off already."""
        # Until something fails, no operand can be an error, and no instruction needs to look.
        careful = timeline is not None or first_failure(registers) is not None
        registers += self._other_registers
        for register in self._unused:
            registers[register] = None
        for shortcut, fetch, results, dead, instruction in self._lines:
            if poll is not None:
                poll()
            if shortcut is None or careful:
                careful |= _run_carefully(instruction, fetch, results, dead, registers, poll, timeline)
            else:
                try:
                    registers[results[0]] = shortcut(*fetch(registers))
                except Exception as cause:
                    registers[results[0]], careful = op_failure(instruction.ops[0], cause), True
            for register in dead:
                registers[register] = None
        outputs = self._fetch_outputs(registers)
        registers.clear()
        return outputs

    def as_native_call(self, count: int) -> NativeCall | None:
        """A shorter way to the first `count` outputs, if one cluster makes them and does the work."""
        return native_call(self.instructions, self.inputs, self.outputs[:count])

    def describe(self) -> list[str]:
        return [line for instruction in self.instructions for line in instruction.describe()]

    def _allocate_registers(self) -> None:
        """Gives each value a register, which is cleared and used again after the value's last use."""
        last_use = {value: at for at, each in enumerate(self.instructions) for value in each.inputs}
        last_use.update(dict.fromkeys(self.outputs, len(self.instructions)))
        register_of = {value: register for register, value in enumerate(self.inputs)}
        contents: list[Any] = [None] * len(self.inputs)
        for value in last_use:
            if value.constant is not None and value not in register_of:
                register_of[value] = len(contents)
                contents.append(value.constant)

        self._unused = [register for register, value in enumerate(self.inputs) if value not in last_use]
        free: list[int] = []
        self._lines: list[Line] = []
        for at, instruction in enumerate(self.instructions):
            fetch = fetcher([register_of[value] for value in instruction.inputs])
            dying = [
                register_of[value] for value in dict.fromkeys(instruction.inputs) if last_use[value] == at
            ]
            free += dying
            for value in instruction.outputs:
                if not free:
                    free.append(len(contents))
                    contents.append(None)
                register_of[value] = free.pop()
            results = tuple(register_of[value] for value in instruction.outputs)
            unused = [register_of[value] for value in instruction.outputs if value not in last_use]
            free += unused
            dead = (*(register for register in dying if register not in results), *unused)
            self._lines.append((instruction.shortcut, fetch, results, dead, instruction))
        self._other_registers = contents[len(self.inputs) :]
        self._fetch_outputs = fetcher([register_of[value] for value in self.outputs])


def is_constant(op: Op) -> bool:
    """A constant is no work: its array goes straight to the ops that use it."""
    return len(op.results) == 1 and op.results[0].constant is not None


def _run_carefully(
    instruction: Instruction,
    fetch: Fetch,
    results: tuple[int, ...],
    dead: tuple[int, ...],
    registers: list[Any],
    poll: Poll,
    timeline: Timeline | None,
) -> bool:
    """Runs an instruction whose inputs may be errors. Returns whether any result is one."""
    start = time.perf_counter() if timeline is not None else 0.0
    inputs = fetch(registers)
    if instruction.takes_inputs:
        inputs = [*inputs]
        for register in (*results, *dead):
            registers[register] = None
    values = instruction.run(inputs, poll)
    if timeline is not None:
        timeline.record(instruction.name, instruction.ops, start)
    for register, value in zip(results, values):
        registers[register] = value
    return first_failure(values) is not None
