"""A function made ready to run. It is lowered and planned on first use."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import cache
from types import ModuleType
from typing import Any

from asyncflow.errors import Error
from asyncflow.ir import Graph
from asyncflow.ir.graph import reachable
from asyncflow.ops.flow.checks import CHECKS_FIRST
from asyncflow.ops.flow.emission import emits
from asyncflow.ops.registry import definition_of
from asyncflow.passes.lower import lower
from asyncflow.runtime import turns
from asyncflow.runtime.failures import first_failure
from asyncflow.runtime.options import Options
from asyncflow.runtime.outlet import OFFERED, Outlet, emitting_to
from asyncflow.runtime.plan import Plan
from asyncflow.runtime.profiling import PROFILE, new_timeline
from asyncflow.runtime.results import exported_all
from asyncflow.runtime.segments.native_calls import NativeCall
from asyncflow.runtime.segments.segment import Segment
from asyncflow.runtime.values import AsyncValue, PendingArgument
from asyncflow.runtime.waiting.kernels import python_ops


class Executable:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self._types = [result.type for result in graph.results]
        self._lock = threading.RLock()
        self._lowered: Graph | None = None
        self._plans: dict[tuple[frozenset[int], bool], Plan] = {}
        self._prepared = self._needs_trio = self._emits = self._calls_python = False
        # The whole function, if nothing in it needs an event loop.
        self._direct: Segment | None = None
        self._native: NativeCall | None = None
        self._access = turns.access_of(graph)

    @property
    def lowered(self) -> Graph:
        """The graph that runs: calls inlined, effects chained, and the chains last among its results."""
        with self._lock:
            if self._lowered is None:
                self._lowered = self._lower()
            return self._lowered

    def _lower(self) -> Graph:
        return lower(self.graph, optimise=self.options.optimise, is_native=self.options.is_native)

    def prepare(self) -> None:
        """Binds the function's Python kernels. Raises UnsupportedError if any is missing or ambiguous."""
        with self._lock:
            if not self._prepared:
                kernels = self.options.scope.bind(python_ops(reachable([self.lowered])))
                if kernels:
                    _warm_up(self.lowered)
                self._emits, self._calls_python = emits(self.lowered), bool(kernels)
                self._needs_trio = any(kernel.runs_on != "asyncio" for kernel in kernels)
                if not any(kernel.needs_event_loop for kernel in kernels):
                    self._direct = Segment.of_graph(self.lowered, self.options)
                    self._native = self._direct.as_native_call(len(self._types))
                self._prepared = True

    def compile(self) -> None:
        """Prepares, and builds the native code of every branch, in the form that `acall` runs."""
        self.prepare()
        # To describe a cluster is to compile it.
        (self.plan() if self._direct is None or self._calls_python else self._direct).describe()

    def plan(self, pending: frozenset[int] = frozenset(), separate_results: bool = False) -> Plan:
        key = pending, separate_results
        if key not in self._plans:
            with self._lock:
                if key not in self._plans:
                    self._plans[key] = Plan(self.lowered, pending, separate_results, self.options)
        return self._plans[key]

    def describe(self) -> str:
        """The plan of a call: segments, fused kernels, and the ops that fell back to NumPy."""
        return "\n".join(self.plan().describe())

    def call(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Runs to the end on this thread, or waits for it."""
        if self._access is None:
            return self._call(arguments)
        if not self._prepared:
            self.prepare()
        return turns.Claim(self._access, self._direct is None).run(self._calls_python, self._call, arguments)

    def _call(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._native is not None and PROFILE.get() is None:
            results = self._native(arguments)
            if results is not None:
                return results
        if not self._prepared:
            self.prepare()
        if self._emits:
            with emitting_to(None):
                return self._run(arguments)
        return self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._direct is None:
            return self._outcome(_calls().run_blocking(self.plan(), arguments), arguments)
        return self._outcome(self._direct.run(arguments, None, new_timeline()), arguments)

    async def acall(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if not self._prepared:
            self.prepare()
        if not (self._emits or self._access):
            return await self._await(arguments)
        outlet = OFFERED.get() if self._emits else None
        claim = turns.Claim(self._access, self._calls_python or self._direct is None, outlet)
        try:
            with emitting_to(outlet) if self._emits else nullcontext(), claim.running_kernels():
                return await self._await(arguments, claim)
        finally:
            claim.leave()

    async def _await(self, arguments: Sequence[Any], claim: turns.Claim | None = None) -> Sequence[Any]:
        """A function that is one segment needs no scheduling."""
        pending, direct, calls = _claim_pending(arguments), self._direct, _calls()
        if pending or (self._native is None and self._calls_python):
            direct = None
        is_inline = direct is not None and not direct.cost.deserves_thread(arguments)
        if is_inline:
            await calls.yield_to_trio()  # Before its turn, so that no other task finds it in the way.
        if claim is not None:
            await claim.take()
        if direct is None:
            results = await calls.run(self.plan(pending), arguments, self._needs_trio)
        elif not is_inline:
            results = await calls.run_on_thread(direct, arguments, self.options.share)
        else:
            return self._run(arguments) if self._native is None else self._call(arguments)
        return self._outcome(results, arguments)

    @asynccontextmanager
    async def start(self, arguments: Sequence[Any], outlet: Outlet) -> AsyncIterator[list[AsyncValue]]:
        self.prepare()
        plan = self.plan(_claim_pending(arguments), separate_results=True)
        types = [value.type for value in self.lowered.results]
        claim = turns.Claim(self._access, True, outlet)
        try:
            await claim.take()
            async with _calls().started(plan, arguments, types, outlet, claim) as values:
                yield values[: len(self._types)]
        finally:
            claim.leave()
        # One error may reach several results and chains. Whoever saw it once has dealt with it.
        outcomes = [(value.future.result(), value.observed) for value in values]
        seen = {id(outcome) for outcome, observed in outcomes if observed}
        for outcome, _ in outcomes:
            if isinstance(outcome, Error) and id(outcome) not in seen:
                raise outcome

    def _outcome(self, results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        error = first_failure(results)
        if error is not None:
            # Python would have stopped at a `raise`, which is likely to be why the ops after it failed.
            checked = first_failure(results[-1:]) if self.graph.attributes.get(CHECKS_FIRST) else None
            raise checked or error
        return exported_all(results, self._types, arguments)


def _warm_up(graph: Graph) -> None:
    for op in (op for each in reachable([graph]) for op in each.ops):
        if (warm_up := definition_of(op).warm_up) is not None:
            with suppress(Exception):  # The op fails in the same way when it runs.
                warm_up(**op.attributes)


def _claim_pending(arguments: Sequence[Any]) -> frozenset[int]:
    """The arguments that are other calls' results. Their failures are now this call's to report."""
    pending = [at for at, argument in enumerate(arguments) if type(argument) is PendingArgument]
    for at in pending:
        arguments[at].source.observed = True
    return frozenset(pending)


@cache
def _calls() -> ModuleType:
    """Importing trio takes longer than a small model's first answer, so only calls that wait do it."""
    from asyncflow.runtime import calls

    return calls
