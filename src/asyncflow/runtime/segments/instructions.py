"""The things that a segment does, one after another. None of them waits for anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

from asyncflow.backends.cpu.clusters import Cluster
from asyncflow.errors import Error
from asyncflow.ir import STRING, Graph, Op, TensorType, Value
from asyncflow.ir.graph import inputs_of
from asyncflow.ops.flow.control import chosen_branch
from asyncflow.ops.registry import Form, boxed, definition_of
from asyncflow.passes.in_place import with_state_in_place
from asyncflow.runtime.failures import display_name, first_failure, op_failure
from asyncflow.runtime.recoveries import Recoveries
from asyncflow.runtime.stacking import detached, stacked
from asyncflow.runtime.waiting.kernels import KernelUse, kernel_use

# Raises if the call has been cancelled. None where nothing can cancel it meanwhile.
Poll = Callable[[], None] | None


class Body(Protocol):
    """A segment, as the instructions that nest one see it."""

    def run(self, inputs: Sequence[Any], poll: Poll = None) -> Sequence[Any]: ...
    def run_nested(self, registers: list[Any], poll: Poll = None) -> Sequence[Any]: ...
    def describe(self) -> list[str]: ...


# Ops, their inputs and their outputs -> those ops on NumPy, one by one.
Unfused = Callable[[Sequence[Op], Sequence[Value], Sequence[Value]], Body]


class Instruction:
    # Takes the inputs, none of them an error, and returns the one result. None if `run` is needed.
    shortcut: Callable[..., Any] | None = None
    # Whether `run` gets a list to do with as it likes, which may hold the only references to its items.
    takes_inputs = False

    def __init__(self, op: Op) -> None:
        self.ops: Sequence[Op] = (op,)
        self.name = display_name(op)
        self.inputs = op.inputs
        self.outputs = op.results

    def run(self, inputs: Sequence[Any], poll: Poll) -> Sequence[Any]:
        """The results, each a value or an error."""
        error = first_failure(inputs)
        if error is None:
            try:
                return self._compute(inputs[: len(self.ops[0].operands)])
            except Exception as cause:
                error = op_failure(self.ops[0], cause)
        return [error] * len(self.outputs)

    def _compute(self, operands: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def describe(self) -> list[str]:
        return [self._line(self.name)]

    def _line(self, text: str) -> str:
        location = self.ops[0].location
        return f"{text}  {location}" if location else text


class NumpyKernel(Instruction):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        definition = definition_of(op)
        self._multiple = definition.multiple
        self._kernel = partial(definition.kernel, **op.attributes) if op.attributes else definition.kernel
        # NumPy gives an element of an object array bare, with no shape or dtype.
        bare = any(isinstance(value.type, TensorType) and value.dtype == STRING for value in op.results)
        if not (self._multiple or op.waits or bare):
            self.shortcut = self._kernel

    def _compute(self, operands: Sequence[Any]) -> Sequence[Any]:
        results = self._kernel(*operands)
        return [boxed(result) for result in results] if self._multiple else [boxed(results)]

    def describe(self) -> list[str]:
        return [self._line(f"fallback {self.name}")]


class InPlaceKernel(NumpyKernel):
    takes_inputs = True

    def __init__(self, op: Op, kernel: Callable[..., Any]) -> None:
        super().__init__(op)
        self._kernel, self.shortcut = partial(kernel, **op.attributes), None

    def run(self, inputs: Any, poll: Poll) -> Sequence[Any]:
        try:
            return [first_failure(inputs) or self._kernel(inputs)]
        except Exception as cause:
            return [op_failure(self.ops[0], cause)]

    def describe(self) -> list[str]:
        return [self._line(f"{self.name} in place")]


class PythonKernel(Instruction):
    @cached_property
    def _use(self) -> KernelUse:
        return kernel_use(self.ops[0])

    def _compute(self, operands: Sequence[Any]) -> Sequence[Any]:
        return self._use.call(operands)

    def describe(self) -> list[str]:
        return [self._line(f"python {self.name}")]


class Recover(Instruction):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._recoveries = Recoveries()

    def run(self, inputs: Sequence[Any], poll: Poll) -> Sequence[Any]:
        return [inputs[isinstance(inputs[0], Error) and self._recoveries.accepts(inputs[0])]]


class Switch(Instruction):
    takes_inputs = True

    def __init__(self, op: Op, body_of: Callable[[Graph], Body]) -> None:
        super().__init__(op)
        self._branches = [body_of(branch) for branch in op.attributes["branches"]]

    def run(self, inputs: Any, poll: Poll) -> Sequence[Any]:
        index = inputs.pop(0)
        if isinstance(index, Error):
            return [index] * len(self.outputs)
        return chosen_branch(self._branches, index).run_nested(inputs, poll)

    def describe(self) -> list[str]:
        lines = super().describe()
        for at, branch in enumerate(self._branches):
            lines += [f"  branch {at}", *indented(indented(branch.describe()))]
        return lines


class Loop(Instruction):
    """It keeps no reference to the state while an iteration runs, so that can update it in place."""

    takes_inputs = True

    def __init__(self, op: Op, body_of: Callable[[Graph], Body], in_place: bool) -> None:
        super().__init__(op)
        body = with_state_in_place(op) if in_place else op.attributes["body"]
        self._body, used = body_of(body), {*body.results, *inputs_of(body.ops)}
        self._wanted = [parameter in used for parameter in body.parameters[op.attributes["carried"] :]]

    def run(self, inputs: Any, poll: Poll) -> Sequence[Any]:
        op, iterate = self.ops[0], self._body.run_nested
        split = 1 + op.attributes["carried"]
        go, state = inputs[0], inputs[1:split]
        captured = [x if is_wanted else None for x, is_wanted in zip(inputs[split:], self._wanted)]
        inputs.clear()
        columns: list[list[Any]] = [[] for _ in op.results[split - 1 :]]
        while not isinstance(go, Error) and go:
            if poll is not None:
                poll()
            state += captured
            go, *state = iterate(state, poll)
            for column in reversed(columns):
                column.append(detached(state.pop()))
        if isinstance(go, Error):
            return [go] * len(self.outputs)
        return [*state, *(stacked(op, at, column) for at, column in enumerate(columns))]

    def describe(self) -> list[str]:
        return super().describe() + indented(self._body.describe())


class Native(Instruction):
    """A fused cluster. If it meets an error or declines, its ops run one by one, to fail exactly."""

    def __init__(self, cluster: Cluster, unfused: Unfused) -> None:
        self.cluster = cluster
        self.ops, self.inputs, self.outputs = cluster.ops, cluster.inputs, cluster.outputs
        names = list(dict.fromkeys(op.name for op in cluster.ops))
        self.name = f"native({', '.join(names[:4])}{', ...' if names[4:] else ''})"
        self._unfused = unfused

    @cached_property
    def _fallback(self) -> Body:
        return self._unfused(self.ops, self.inputs, self.outputs)

    def run(self, inputs: Sequence[Any], poll: Poll) -> Sequence[Any]:
        results = None if first_failure(inputs) else self.cluster.run(inputs, poll or never_cancelled)
        return self._fallback.run(inputs, poll) if results is None else results

    def describe(self) -> list[str]:
        return [f"native, {len(self.ops)} ops fused", *indented(self.cluster.describe())]


def instruction_for(op: Op, body_of: Callable[[Graph], Body], in_place: bool = False) -> Instruction:
    definition = definition_of(op)
    form = definition.form
    if definition.in_place is not None:
        return InPlaceKernel(op, definition.in_place)
    if form is Form.SWITCH:
        return Switch(op, body_of)
    if form is Form.LOOP:
        return Loop(op, body_of, in_place)
    return {Form.KERNEL: NumpyKernel, Form.PYTHON: PythonKernel, Form.RECOVER: Recover}[form](op)


def never_cancelled() -> None:
    pass


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
