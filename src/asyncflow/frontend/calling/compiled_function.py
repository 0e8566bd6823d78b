"""A callable set of traces: what `@af.function` and `af.load` give."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from asyncflow import bytecode, ops
from asyncflow.errors import OpError, SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting, looks, remembered_calls
from asyncflow.frontend.calling.flat_results import awaitables
from asyncflow.frontend.calling.writes import Writes, own_results
from asyncflow.frontend.outside.reads import mutable
from asyncflow.frontend.trace import size_guards
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Attributes, Dim, Program, Signature, TensorType, Trace
from asyncflow.ops.registry import RECORDER
from asyncflow.runtime import Options
from asyncflow.runtime.failures import first_failure
from asyncflow.runtime.outlet import Outlet
from asyncflow.runtime.placed import executable_for, homes_of
from asyncflow.runtime.results import exported
from asyncflow.runtime.values import PendingArgument

# How many forms of call a function remembers having checked.
MAX_REMEMBERED_CALLS = 512

C = TypeVar("C", bound="Compiled")


@dataclass(frozen=True)
class Call:
    """A call in flight. `results` has the results' structure, with an awaitable at each leaf."""

    results: Any
    # An async iterator over what the function emits, which ends with the call.
    emitted: Outlet


class Compiled:
    """A trace, and the executable that runs it."""

    def __init__(self, trace: Trace, options: Options) -> None:
        self.trace = trace
        self.executable = executable_for(trace.graph, options, ())
        self.results = own_results(trace.results)
        self.writes = None if self.results is trace.results else Writes(trace)
        self.package = nests.builder(self.results)
        # The arrays from outside that are folded into it.
        self.outside: Sequence[Any] = ()
        # How many of the graph's parameters come from the call's arguments.
        self.given = len(trace.graph.parameters)
        self._elsewhere: dict[tuple[str, ...], Compiled] = {}

    def where(self, arguments: Sequence[Any]) -> Compiled:
        """This trace for arguments of which some may be on devices."""
        homes = homes_of(arguments)
        if homes and homes not in self._elsewhere:
            moved = copy.copy(self)
            moved.executable = executable_for(self.trace.graph, self.executable.options, homes)
            self._elsewhere[homes] = moved
        return self._elsewhere[homes] if homes else self

    def prepared(
        self, args: Sequence[Any], kwargs: dict[str, Any], arguments: Sequence[Any]
    ) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Any]]:
        """What a call runs on, and what to do with its results. Raises if an argument can't be written."""
        if (writes := self.writes) is None:
            return arguments, self.package
        targets = writes.targets(args, kwargs, (*self.outside, *arguments[self.given :]))
        arguments = list(arguments)
        originals = writes.originals(targets, arguments) if RECORDER.get() is None else {}
        return arguments, lambda results: self.package(writes.apply(targets, originals, results))

    def remembered(self, route: remembered_calls.Route | None) -> remembered_calls.Route | None:
        """The route for later calls of a form. Raises `Converted` if each must be checked."""
        if any(aspect in looks.UNREMEMBERED for aspect, _, _ in looks.expectations(self.trace.graph)):
            raise remembered_calls.Converted
        return route


class OtherSizes(OpError, SignatureError):
    """The sizes fail a test that the function made of them while it was traced."""


class Function:
    """A compiled function. Call it, `await f.acall(...)`, or use `async with f.start(...)`."""

    def __init__(self, name: str, signature: Signature, options: Options) -> None:
        self.__name__ = name
        self._options = options
        self._attributes: Attributes = signature.attributes
        self._compiled: Sequence[Compiled] = [Compiled(trace, options) for trace in signature.traces]
        # A call skips the checks when one of the same form has fitted before.
        self._checked: dict[tuple[Any, ...], tuple[Compiled, remembered_calls.Route | None]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if RECORDER.get() is not None:
            return self._call_traced(args, kwargs)
        compiled, arguments = self._select(args, kwargs, awaits=False)
        package = compiled.package
        if compiled.writes is not None:
            arguments, package = compiled.prepared(args, kwargs, arguments)
        try:
            results = compiled.executable.call(arguments)
        except OpError as error:
            with self._second_chance(compiled, error, args, kwargs) as (compiled, arguments):
                arguments, package = compiled.prepared(args, kwargs, arguments)
                results = compiled.where(arguments).executable.call(arguments)
        return package(results)

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function under trio or asyncio, keeping the event loop live."""
        compiled, arguments = self._select(args, kwargs)
        arguments, package = compiled.prepared(args, kwargs, arguments)
        try:
            results = await compiled.executable.acall(arguments)
        except OpError as error:
            with self._second_chance(compiled, error, args, kwargs) as (compiled, arguments):
                arguments, package = compiled.prepared(args, kwargs, arguments)
                results = await compiled.where(arguments).executable.acall(arguments)
        return package(results)

    @asynccontextmanager
    async def start(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Call]:
        """Starts a call whose results resolve one by one. Arguments may be another call's results.

        Leaving the block waits for the rest, and raises a failure that nobody awaited. Only then do the
        function's writes reach its arguments.
        """
        compiled, arguments = self._select(args, kwargs)
        arguments, package = compiled.prepared(args, kwargs, arguments)
        # The caller may refill its buffers inside the block.
        arguments = [*map(_detached, arguments[: compiled.given]), *arguments[compiled.given :]]
        outlet = Outlet(nests.unflatten)
        async with compiled.executable.start(arguments, outlet) as results:
            yield Call(awaitables(compiled.results, iter(results)), outlet)
        if compiled.writes is not None and first_failure(x.future.result() for x in results) is None:
            package([exported(x.future.result(), x.type) for x in results])

    def trace(self, /, *specs: Any, **named_specs: Any) -> Function:
        raise SignatureError(f"a loaded function can't be traced again. {self._accepted()}")

    def __repr__(self) -> str:
        described = "; ".join(fitting.describe(self.__name__, c.trace) for c in self._compiled)
        return f"<asyncflow function {described or self.__name__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        program = Program({self.__name__: signature_of(self)})
        return _unpickle, (bytecode.encode(program), self._options)

    def _select(
        self, args: Sequence[Any], kwargs: dict[str, Any], awaits: bool = True
    ) -> tuple[Compiled, Sequence[Any]]:
        """The trace for a call, and the arguments of its graph."""
        form, leaves = remembered_calls.form_of(args, kwargs)
        if form is not None and (
            checked := self._checked.get(form)
            or self._checked.get(form := remembered_calls.with_spelled_keys(form))
        ):
            compiled, route = checked
            if route is None:
                return compiled, leaves
            if (routed := route(leaves)) is not None:
                return compiled, routed
        compiled, arguments = self._fit(args, kwargs)
        if not awaits and any(isinstance(each, PendingArgument) for each in arguments):
            raise SignatureError(f"{self.__name__}: an async value needs .acall() or .start(), or an await")
        if form is not None:
            with suppress(remembered_calls.Converted):
                given = arguments[: compiled.given]
                route = compiled.remembered(
                    remembered_calls.route(compiled.trace, args, kwargs, leaves, given)
                )
                if len(self._checked) >= MAX_REMEMBERED_CALLS:
                    self._checked = {}
                self._checked[form] = compiled, route
        return compiled.where(arguments), arguments

    def _fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        # Conversions come second, so that a call finds the trace that was made for it.
        broken = None
        for exact in (True, False) if len(self._compiled) > 1 else (False,):
            fits, reasons = fits_of(self._compiled, args, kwargs, exact)
            suitable = []
            for compiled, arguments in fits:
                try:
                    score = _agreement(compiled.trace, args, kwargs)
                except ValueError as error:
                    reasons.append(str(error))
                    continue
                failed = size_guards.failed_test(compiled.trace.graph, arguments)
                broken = broken or failed
                if failed is None:
                    suitable.append((score, compiled, arguments))
            if suitable:
                return max(suitable, key=itemgetter(0))[1:]
        if broken is not None:
            raise OtherSizes(broken.name, broken.location, broken.attributes["message"])
        raise SignatureError(f"{self.__name__}: {'; '.join(dict.fromkeys(reasons))}. {self._accepted()}")

    def _second_chance(self, failed: Any, error: OpError, args: Any, kwargs: Any) -> Any:
        raise error  # Only a Python function can be traced again.

    def _signature(self) -> Signature:
        return Signature(tuple(compiled.trace for compiled in self._compiled), self._attributes)

    def _accepted(self) -> str:
        lines = [f"\n  {fitting.describe(self.__name__, c.trace)}" for c in self._compiled]
        return f"It accepts:{''.join(lines)}"

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        compiled, arguments = self._fit(args, kwargs)
        checked = fitting.with_checked_sizes(compiled.trace, arguments)
        _, package = compiled.prepared(args, kwargs, ())
        return package(ops.call(*checked, function=compiled.trace.graph))


def signature_of(function: Function) -> Signature:
    """What `af.save` stores of a function: its traces, with the values that it reads from outside now."""
    return function._signature()


def _agreement(trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    expected = looks.expectations(trace.graph)
    if not expected:
        return 0
    return looks.agreement(
        expected, looks.facts_of(trace.parameters, fitting.bind_names(trace.parameters, args, kwargs))
    )


def _detached(argument: Any) -> Any:
    if type(argument) is tuple:
        return tuple(map(_detached, argument))
    return argument.copy() if isinstance(argument, np.ndarray) and mutable(argument) else argument


def fits_of(
    candidates: Sequence[C], args: Sequence[Any], kwargs: dict[str, Any], exact: bool
) -> tuple[list[tuple[C, list[Any]]], list[str]]:
    """The traces whose types fit, the most specific first, with their arguments; and why the others don't."""
    fits, reasons = [], []
    for compiled in candidates:
        try:
            fits.append((compiled, fitting.fit(compiled.trace, args, kwargs, exact)))
        except SignatureError as error:
            reasons.append(str(error))
    if len(fits) > 1:
        # A traced size may be anything, so only the most general trace is sure to fit it.
        traced = any(isinstance(argument, Tracer) for argument in fits[0][1])
        fits.sort(key=lambda fit: _freedom(fit[0]), reverse=traced)
    return fits, reasons


def _freedom(compiled: Compiled) -> tuple[int, int, int]:
    """How much a trace leaves open: ranks, then sizes, then values."""
    types = [value.type for value in compiled.trace.graph.parameters]
    shapes = [type.shape for type in types if isinstance(type, TensorType)]
    sizes = {size for shape in shapes for size in shape or () if isinstance(size, Dim)}
    return shapes.count(None), len(sizes), compiled.given


def _unpickle(data: bytes, options: Options) -> Function:
    ((name, signature),) = options.adopt(bytecode.decode(data)).signatures.items()
    return Function(name, signature, options)
