"""Gathers a segment's ops into as few runs of native code as it can. Each is compiled when first needed."""

from __future__ import annotations

import os
import platform
import sys
import warnings
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncflow.backends.cpu import weights  # noqa: F401 (this and those below register their rules)
from asyncflow.backends.cpu.growth import Growth, can_grow
from asyncflow.backends.cpu.halves import has_halves, is_supported_with_halves
from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.nests.rules import are_one_nest, is_nest
from asyncflow.backends.cpu.products import narrow  # noqa: F401
from asyncflow.backends.cpu.routines import sequential, suppression, trees  # noqa: F401
from asyncflow.ir import Array, Graph, Op, Value
from asyncflow.ir.graph import inputs_of
from asyncflow.loops.conditions import Assumed, Declined, ones_among
from asyncflow.loops.lowering import arrays, is_chain, is_known, is_plain
from asyncflow.ops.flow.emission import emits
from asyncflow.ops.registry import Trait, definition_of, has_trait

if TYPE_CHECKING:
    from asyncflow.backends.cpu.compilation import NativeCode

_GENERAL: Assumed = frozenset()
# Past this many patterns of broadcasting, further ones run on NumPy.
MAX_VARIANTS = 16
HOST_IS_SUPPORTED = (
    os.name == "posix"
    and sys.implementation.name == "cpython"
    and sys.maxsize > 2**32
    and platform.machine().lower() in ("x86_64", "amd64", "aarch64", "arm64")
)
# NumPy gives the very same bits for these, and is about as fast when there is only one, but for float16.
_AS_GOOD_ALONE = frozenset([
    "absolute", "add", "append", "bitwise_and", "bitwise_or", "bitwise_xor", "cast", "check", "concatenate",
    "divide", "ensure", "equal", "floor_divide", "greater", "greater_equal", "invert", "less", "less_equal",
    "logical_and", "logical_not", "logical_or", "multiply", "negative", "not_equal", "remainder", "sqrt",
    "square", "subtract", "take",
])  # fmt: skip


class JitWarning(RuntimeWarning):
    """The JIT met a fault of its own. The results are still right."""


class Cluster:
    """Optimistic: `run` returns None if anything is amiss, and the caller then runs `ops` one by one."""

    def __init__(self, ops: Sequence[Op], outputs: Sequence[Value], threads: int | None) -> None:
        inputs = inputs_of(ops)
        self.ops, self.threads = tuple(ops), threads
        # Chains come last, where native code doesn't see them.
        self.inputs, self.outputs = tuple(sorted(inputs, key=is_chain)), tuple(sorted(outputs, key=is_chain))
        self._chains = (None,) * sum(map(is_chain, outputs))
        self._arrays = arrays(inputs)
        # A program, or the reason why there is none.
        self._programs: dict[Assumed, NativeCode | str] = {}

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Any] | None:
        results = self.run_arrays(inputs)
        return None if results is None else results + self._chains

    def describe(self) -> list[str]:
        program = self._program(_GENERAL)
        return [f"fallback, since {program}"] if isinstance(program, str) else program.lines

    def run_arrays(self, inputs: Sequence[Any], declared: Sequence[Value] = ()) -> tuple[Array, ...] | None:
        """The outputs that aren't chains, each a new array. `declared` is for a program with other inputs."""
        program = self._programs.get(_GENERAL) or self._program(_GENERAL)
        results = None if isinstance(program, str) else program.run(inputs)
        if results is None:
            ones = ones_among(declared or self._arrays, inputs)
            if ones and not isinstance(variant := self._program(ones), str):
                results = variant.run(inputs)
        return None if results is False else results

    def _program(self, ones: Assumed) -> NativeCode | str:
        if ones not in self._programs:
            # LLVM takes a tenth of a second to import.
            from asyncflow.backends.cpu.llvm.compiler import lock

            with lock:
                if len(self._programs) >= MAX_VARIANTS:
                    return "it broadcasts in too many ways"
                if ones not in self._programs:
                    try:
                        self._programs[ones] = self._compile(ones)
                    except (Declined, MemoryError) as reason:
                        self._programs[ones] = str(reason)
                    except Exception as error:  # A fault in the JIT needn't cost the caller an answer.
                        self._programs[ones] = f"the JIT failed with {error!r}"
                        warnings.warn(f"some ops run on NumPy: {self._programs[ones]}", JitWarning, 1)
        return self._programs[ones]

    def _compile(self, ones: Assumed) -> NativeCode:
        from asyncflow.backends.cpu.compilation import compile_ops

        return compile_ops(self._graph(), self.threads, ones)

    def _graph(self) -> Graph:
        return Graph("cluster", tuple(self._arrays), self.ops, tuple(arrays(self.outputs)))


class GrowingCluster(Cluster):
    """One that reads or lengthens a loop's growing state."""

    def __init__(self, ops: Sequence[Op], outputs: Sequence[Value], threads: int | None) -> None:
        super().__init__(ops, outputs, threads)
        self._growth, self._count = Growth(ops, self._arrays, arrays(self.outputs)), len(self._arrays)
        self._arrays = list(self._growth.graph.parameters)

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Any] | None:
        given = self._growth.arguments(inputs[: self._count])
        if given is None or (results := self.run_arrays(given[0])) is None:
            return None
        return self._growth.outputs(inputs, *given, results) + self._chains

    def _graph(self) -> Graph:
        return self._growth.graph


class SuppressionCluster(Cluster):
    """One op that picks boxes, whose results' sizes depend on the data."""

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Any] | None:
        (op,), given = self.ops, dict(zip(self.inputs, inputs))
        operands = [given.get(value, value.constant) for value in op.operands]
        arguments, program = suppression.suppression_arguments(operands), self._program(_GENERAL)
        rows = None if arguments is None or isinstance(program, str) else program.run(arguments)
        return suppression.suppression_results(op, operands, rows[0]) if rows else None

    def _graph(self) -> Graph:
        return suppression.suppression_graph()


class LoopCluster(Cluster):
    """A whole loop. It comes back to Python every few milliseconds, and whenever its stacks are full."""

    FIRST_STACK_ROWS = 32

    def __init__(self, ops: Sequence[Op], outputs: Sequence[Value], threads: int | None) -> None:
        super().__init__(ops, outputs, threads)
        (loop,), split = ops, 1 + ops[0].attributes["carried"]
        changing = arrays(loop.operands[:split])
        captured = [value for value in arrays(loop.operands[split:]) if value.constant is None]
        # Where each comes from: its place among the inputs, or else it is a constant.
        self._changing = [(x.constant is None and self.inputs.index(x), x.constant) for x in changing]
        self._captured = [self.inputs.index(value) for value in captured]
        self._declared, self._stacks = [*changing[1:], *captured], len(loop.results[split - 1 :])

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Any] | None:
        go, *state = [np.array(inputs[at] if own is None else own, order="C") for at, own in self._changing]
        if not go:
            return None
        progress = np.zeros(2, np.int64)
        arguments = [*state, *[np.asarray(inputs[at], order="C") for at in self._captured], progress]
        parts: list[list[Array]] = []
        done = 0
        while go:
            poll()
            progress[0], progress[1] = 0, max(done, self.FIRST_STACK_ROWS) if self._stacks else 2**62
            results = self.run_arrays(arguments, self._declared)
            if results is None:
                return None
            go, count, stacks = results[0], progress.item(0), results[len(results) - self._stacks :]
            parts.append([rows if count == len(rows) else rows[:count].copy() for rows in stacks])
            done += count
        return [*state, *(parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts))), *self._chains]

    def describe(self) -> list[str]:
        return ["loop", *(f"  {line}" for line in super().describe())]

    def _compile(self, ones: Assumed) -> NativeCode:
        from asyncflow.backends.cpu.compilation import compile_loop

        return compile_loop(self.ops[0], self.threads, ones)


class NestCluster(Cluster):
    """A whole loop with sizes that depend on its data, or with loops and branches inside it."""

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Any] | None:
        program: Any = self._programs.get(_GENERAL) or self._program(_GENERAL)
        results = None if isinstance(program, str) else program.run(inputs, poll)
        return None if results is None else [*results, *self._chains]

    def _compile(self, ones: Assumed) -> Any:
        from asyncflow.backends.cpu.nests.code import NestCode

        return NestCode(Graph("nest", tuple(self._arrays), self.ops, self.outputs))


def fuse(ops: Sequence[Op], live: Set[Value], threads: int | None) -> list[Op | Cluster]:
    """The steps that compute `ops`, in a valid order. `live` are the values that are needed afterwards."""
    if not HOST_IS_SUPPORTED:
        return list(ops)
    if are_one_nest(ops):
        return [NestCluster(ops, [x for op in ops for x in op.results if x in live], threads)]
    # Stage n is a cluster, then the other ops that can follow it. Each op goes in the first that it can.
    native: dict[int, list[Op]] = {}
    others: dict[int, list[Op]] = {}
    ready: dict[Value, tuple[int, bool]] = {}
    # What is emitted mustn't wait for the work that follows it in the program.
    earliest = (-1, True)
    # The last stage to read each array, itself or through views. An update in place must follow that.
    viewed: dict[Value, Value] = {}
    last_read: dict[Value, int] = {}
    for op in ops:
        stage, after_cluster = max([earliest, *(ready.get(value, earliest) for value in op.inputs)])
        if definition_of(op).in_place is not None:
            stage = max(stage, last_read.get(viewed.get(op.operands[0], op.operands[0]), -1))
        # Joins order effects, which needn't wait for a cluster.
        supported = op.name != "join" and is_supported_with_halves(op)
        stage += supported and after_cluster
        (native if supported else others).setdefault(stage, []).append(op)
        ready.update(dict.fromkeys(op.results, (stage, not supported)))
        for value in (viewed.get(value, value) for value in op.operands):
            last_read[value] = max(stage, last_read.get(value, stage))
        if has_trait(op, Trait.VIEW):
            viewed[op.result] = viewed.get(op.operands[0], op.operands[0])
        if emits(op):
            earliest = stage, True

    runs: list[Op | list[Op]] = []
    for stage in sorted(native.keys() | others.keys()):
        inside, outside = _worth_compiling(native.get(stage, []))
        runs += [inside] * bool(inside) + outside + others.get(stage, [])

    steps: list[Op | Cluster] = []
    wanted = set(live)
    for run in reversed(runs):
        if isinstance(run, list):
            grows = any(can_grow(x) for op in run for x in op.operands + op.results)
            kind = GrowingCluster if grows or any(op.name == "append" for op in run) else Cluster
            steps.append(kind(run, [x for op in run for x in op.results if x in wanted], threads))
        elif suppression.is_suppression(run):
            steps.append(SuppressionCluster([run], run.results, threads))
        else:
            whole = LoopCluster if _is_native_loop(run) else NestCluster if is_nest(run) else None
            steps.append(run if whole is None else whole([run], run.results, threads))
        wanted.update(steps[-1].inputs)
    return steps[::-1]


def _worth_compiling(ops: list[Op]) -> tuple[list[Op], list[Op]]:
    """Leaves out the views and sizes that no native op needs, since NumPy makes those without a copy."""
    working = [op for op in ops if not _is_free(op)]
    if len(working) < 2 and all(op.name in _AS_GOOD_ALONE and not has_halves(op) for op in working):
        return [], ops
    inside, computed = set(working), {result for op in working for result in op.results}
    for op in ops:
        # A view of a result stays with it, which may save a copy. A broadcast would add one.
        if has_trait(op, Trait.VIEW) and op.name != "broadcast_to" and op.operands[0] in computed:
            inside.add(op)
            computed.add(op.result)
    needed: set[Value] = set()
    for op in reversed(ops):
        if op in inside or not needed.isdisjoint(op.results):
            inside.add(op)
            needed.update(op.operands)
    return [op for op in ops if op in inside], [op for op in ops if op not in inside]


def _is_free(op: Op) -> bool:
    return RULES[op.name].is_free or (not RULES[op.name].always and is_known(op.results[0]))


def _is_native_loop(op: Op) -> bool:
    """Whether this is a loop of supported ops, whose state keeps its shapes."""
    if op.name != "loop" or op.waits:
        return False
    body, carried = op.attributes["body"], op.attributes["carried"]
    values = (*op.operands, *op.results, *body.parameters, *body.results)
    if arrays(op.results[carried:]) != list(op.results[carried:]):
        return False
    if not all(is_plain(value) and 0 not in value.shape for value in arrays(values)):
        return False
    steady = all(after.type == before.type for after, before in zip(op.results[:carried], op.operands[1:]))
    return steady and RULES.supports_all(body)
