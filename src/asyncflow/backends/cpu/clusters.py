"""Runs of ops that execute as native code. Each is compiled when it is first needed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncflow.ir import Array, Graph, Op, Value
from asyncflow.loops.conditions import Assumed, Declined, ones_among
from asyncflow.loops.lowering import arrays, is_chain

if TYPE_CHECKING:
    from asyncflow.backends.cpu.compilation import NativeCode

_GENERAL: Assumed = frozenset()
# Past this many patterns of broadcasting, further ones run on NumPy.
MAX_VARIANTS = 16


class JitWarning(RuntimeWarning):
    """The JIT met a fault of its own. The results are still right."""


class Cluster:
    """Optimistic: `run` returns None if anything is amiss, and the caller then runs `ops` one by one."""

    def __init__(self, ops: Sequence[Op], outputs: Sequence[Value], threads: int | None) -> None:
        made = {result for op in ops for result in op.results}
        used = dict.fromkeys(value for op in ops for value in op.inputs)
        inputs = [value for value in used if value not in made and value.constant is None]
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

    def compile(self) -> None:
        """Builds the native code now, so that the first call needn't."""
        self._program(_GENERAL)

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

        graph = Graph("cluster", tuple(self._arrays), self.ops, tuple(arrays(self.outputs)))
        return compile_ops(graph, self.threads, ones)


class LoopCluster(Cluster):
    """A whole loop. It comes back to Python every few milliseconds, and whenever its stacks are full."""

    FIRST_STACK_ROWS = 32

    def run(self, inputs: Sequence[Any], poll: Callable[[], None]) -> Sequence[Any] | None:
        (loop,), given = self.ops, dict(zip(self.inputs, inputs))
        split = 1 + loop.attributes["carried"]
        changing = arrays(loop.operands[:split])
        captured = [value for value in arrays(loop.operands[split:]) if value.constant is None]
        go, *state = (np.array(given.get(value, value.constant), order="C") for value in changing)
        arguments = [*state, *(np.asarray(given[value], order="C") for value in captured)]
        stacks: list[list[Array]] = [[] for _ in loop.results[split - 1 :]]
        if not go:
            return None
        done = 0
        while go:
            poll()
            progress = np.array([0, max(done, self.FIRST_STACK_ROWS) if stacks else 2**62], np.int64)
            results = self.run_arrays([*arguments, progress], [*changing[1:], *captured])
            if results is None:
                return None
            go, count = results[0], int(progress[0])
            arguments[: len(state)] = results[1 : len(changing)]
            for stack, rows in zip(stacks, results[len(results) - len(stacks) :]):
                stack.append(rows[:count] if count == len(rows) else rows[:count].copy())
            done += count
        return [*arguments[: len(state)], *(np.concatenate(stack) for stack in stacks), *self._chains]

    def describe(self) -> list[str]:
        return ["loop", *(f"  {line}" for line in super().describe())]

    def _compile(self, ones: Assumed) -> NativeCode:
        from asyncflow.backends.cpu.compilation import compile_loop

        return compile_loop(self.ops[0], self.threads, ones)
