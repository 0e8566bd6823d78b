"""A callable set of traces: what `@af.function` and `af.load` give."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from asyncflow import bytecode, ops
from asyncflow.errors import SignatureError
from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting, remembered_calls
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Attributes, Dim, Program, Signature, TensorType, Trace
from asyncflow.ops.registry import RECORDER
from asyncflow.runtime import Options
from asyncflow.runtime.placed import executable_for, homes_of
from asyncflow.runtime.values import PendingArgument

# How many forms of call a function remembers having checked.
MAX_REMEMBERED_CALLS = 512


@dataclass(frozen=True)
class Call:
    """A call in flight. `results` has the results' structure, with an awaitable at each leaf."""

    results: Any


class Compiled:
    """A trace, and the executable that runs it."""

    __slots__ = ("_elsewhere", "executable", "package", "trace")

    def __init__(self, trace: Trace, options: Options, homes: tuple[str, ...] = ()) -> None:
        self.trace = trace
        self.executable = executable_for(trace.graph, options, homes)
        self.package = nests.builder(trace.results)
        self._elsewhere: dict[tuple[str, ...], Compiled] = {}

    def where(self, arguments: Sequence[Any]) -> Compiled:
        """This trace for arguments of which some may be on devices."""
        homes = homes_of(arguments)
        if homes and homes not in self._elsewhere:
            self._elsewhere[homes] = Compiled(self.trace, self.executable.options, homes)
        return self._elsewhere[homes] if homes else self


class Function:
    """A compiled function. Call it, `await f.acall(...)`, or use `async with f.start(...)`."""

    def __init__(self, name: str, signature: Signature, options: Options) -> None:
        self.__name__ = name
        self._options = options
        self._attributes: Attributes = signature.attributes
        self._compiled = [Compiled(trace, options) for trace in signature.traces]
        # A call skips the checks when one of the same form has fitted before.
        self._checked: dict[tuple[Any, ...], tuple[Compiled, remembered_calls.Route | None]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if RECORDER.get() is not None:
            return self._call_traced(args, kwargs)
        compiled, arguments = self._select(args, kwargs, awaits=False)
        return compiled.package(compiled.executable.call(arguments))

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function under trio or asyncio, keeping the event loop live."""
        compiled, arguments = self._select(args, kwargs)
        return compiled.package(await compiled.executable.acall(arguments))

    @asynccontextmanager
    async def start(self, /, *args: Any, **kwargs: Any) -> AsyncIterator[Call]:
        """Starts a call whose results resolve one by one. Arguments may be another call's results.

        Leaving the block waits for the rest, and raises a failure that nobody awaited.
        """
        compiled, arguments = self._select(args, kwargs)
        async with compiled.executable.start(arguments) as results:
            yield Call(compiled.package(results))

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
        if form is not None and (checked := self._checked.get(form)) is not None:
            compiled, route = checked
            return compiled, leaves if route is None else route(leaves)
        compiled, arguments = self._fit(args, kwargs)
        if not awaits and any(isinstance(each, PendingArgument) for each in arguments):
            raise SignatureError(f"{self.__name__}: an async value needs .acall() or .start(), or an await")
        if form is not None:
            with suppress(remembered_calls.Converted):
                route = remembered_calls.route(compiled.trace, args, kwargs, leaves, arguments)
                if len(self._checked) >= MAX_REMEMBERED_CALLS:
                    self._checked = {}
                self._checked[form] = compiled, route
        return compiled.where(arguments), arguments

    def _fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        # Conversions come second, so that a call finds the trace that was made for it.
        for exact in (True, False) if len(self._compiled) > 1 else (False,):
            fitted, reasons = best_fit(self._compiled, args, kwargs, exact)
            if fitted is not None:
                return fitted
        raise SignatureError(f"{self.__name__}: {'; '.join(dict.fromkeys(reasons))}. {self._accepted()}")

    def _accepted(self) -> str:
        lines = [f"\n  {fitting.describe(self.__name__, c.trace)}" for c in self._compiled]
        return f"It accepts:{''.join(lines)}"

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        compiled, arguments = self._fit(args, kwargs)
        checked = fitting.with_checked_sizes(compiled.trace, arguments)
        return compiled.package(ops.call(*checked, function=compiled.trace.graph))


def signature_of(function: Function) -> Signature:
    """What `af.save` stores of a function."""
    return Signature(tuple(compiled.trace for compiled in function._compiled), function._attributes)


def best_fit(
    candidates: Sequence[Compiled], args: Sequence[Any], kwargs: dict[str, Any], exact: bool
) -> tuple[tuple[Compiled, list[Any]] | None, list[str]]:
    """The most specific trace that fits, with its arguments; and why the others don't."""
    fits, reasons = [], []
    for compiled in candidates:
        try:
            fits.append((compiled, fitting.fit(compiled.trace, args, kwargs, exact)))
        except SignatureError as error:
            reasons.append(str(error))
    if len(fits) > 1:
        # A traced size may be anything, so only the most general trace is sure to fit it.
        traced = any(isinstance(argument, Tracer) for argument in fits[0][1])
        fits.sort(key=lambda fit: _freedom(fit[0].trace), reverse=traced)
    return (fits[0] if fits else None), reasons


def _freedom(trace: Trace) -> tuple[int, int]:
    """How much a trace leaves open: ranks, then sizes."""
    shapes = [value.type.shape for value in trace.graph.parameters if isinstance(value.type, TensorType)]
    return shapes.count(None), len(
        {size for shape in shapes for size in shape or () if isinstance(size, Dim)}
    )


def _unpickle(data: bytes, options: Options) -> Function:
    ((name, signature),) = bytecode.decode(data).signatures.items()
    return Function(name, signature, options)
