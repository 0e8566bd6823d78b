"""`@af.function`: a Python function that is traced when a call fits none of its traces."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, overload

from asyncflow.errors import OpError, TraceError
from asyncflow.frontend import nests
from asyncflow.frontend.calling.compiled_function import Compiled, Function
from asyncflow.frontend.calling.parameters import Arguments
from asyncflow.frontend.calling.runs import recorded_call
from asyncflow.frontend.calling.trace_sets import MAX_AUTOMATIC_TRACES, Fit, TraceSet
from asyncflow.frontend.calling.traces import Traced
from asyncflow.frontend.labelled import Labelled
from asyncflow.frontend.rebinding import rebound
from asyncflow.frontend.trace.recording import active_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Signature
from asyncflow.ir.graph import reachable, symbols_in
from asyncflow.ops.registry import graph_effects
from asyncflow.runtime import Options
from asyncflow.runtime.waiting.kernels import python_ops

_METHODS = "_asyncflow_methods"


class Uncaught(OpError, TraceError):
    """An op failed where Python would have gone to an `except`."""


class TracedFunction(Function):
    def __init__(self, python: Callable[..., Any], static: Iterable[str], options: Options) -> None:
        super().__init__(getattr(python, "__name__", "function"), Signature(()), options)
        functools.update_wrapper(self, python, updated=())
        if inspect.iscoroutinefunction(python):
            raise TraceError(f"'{self.__name__}' is async. Put the awaiting in an @af.op, and call that")
        self._python = python
        self._static = {static} if isinstance(static, str) else set(static)
        self._traces = TraceSet(self.__name__, python, self._static, options)
        for name in self._static - set(self._traces.signature.parameters):
            raise TraceError(f"static names '{name}', but '{self.__name__}' has no such argument")
        # Failures that an exact trace had too.
        self._real_failures: deque[tuple[Any, ...]] = deque(maxlen=MAX_AUTOMATIC_TRACES)

    def trace(self, /, *specs: Any, **named_specs: Any) -> Function:
        """Registers a trace for these specs (or example values), and returns this function."""
        self._traces.register(specs, named_specs)
        self._take_traces()
        return self

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        """As a method, each instance gets a function, and traces, of its own."""
        if instance is None:
            return self
        if not hasattr(instance, "__dict__"):
            raise TraceError(
                f"'{self.__name__}' keeps its traces in the instance: add '__dict__' to __slots__"
            )
        methods: _Methods | None = vars(instance).get(_METHODS)
        # A shallow copy of an instance starts with the original's.
        if methods is None or methods.instance is not instance:
            methods = vars(instance)[_METHODS] = _Methods(instance)
        if self not in methods.functions:
            bound = TracedFunction(self._python.__get__(instance, owner), self._static, self._options)
            methods.functions.setdefault(self, bound)
        return methods.functions[self]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it can be imported, as Python's functions are; otherwise as its traces."""
        importable = getattr(sys.modules.get(self.__module__), self.__name__, None) is self
        return self.__name__ if importable else super().__reduce__()

    def _signature(self) -> Signature:
        return Signature(self._traces.frozen(), self._attributes)

    def _take_traces(self) -> None:
        if self._compiled is not self._traces.all:
            self._compiled, self._checked = self._traces.all, {}

    def _fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        traced, arguments = self._traces.fit(args, kwargs)
        self._take_traces()
        return traced, arguments

    @contextmanager
    def _second_chance(
        self, failed: Traced, error: OpError, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[Fit]:
        """Gives a trace for just this call; or else raises the failure.

        Python may do something else for one size or number, as `10**k` gives a float for a negative `k`.
        """
        failure = error.location, re.sub(r"\d+", "", error.reason)
        if failure not in self._real_failures and _may_run_again(failed, error):
            try:
                exact = self._traces.exact(args, kwargs, failed.request.converts)
            except Exception:
                exact = None
            try:
                if exact is not None:
                    yield self._traces.first_call(exact, args, kwargs)
                    self._traces.keep(exact)
                    self._take_traces()
                    return
            except OpError:
                pass
            self._real_failures.append(failure)
        if error.location not in failed.under_except:
            raise error
        remedy = "An `except` can't catch that, as Python runs only while tracing. Use af.recover"
        raise Uncaught(error.op, error.location, f"{error.reason}. {remedy}") from error.__cause__

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves = nests.split((args, kwargs))[0]
        has_labels = any(type(leaf) is Labelled or nests.is_pandas(leaf) for leaf in leaves)
        results = (
            NotImplemented if has_labels else self._traces.with_arguments(self._record_call, args, kwargs)
        )
        # A function in the graph's library could take neither labels nor the caller's own lists.
        return rebound(self._python)(*args, **kwargs) if results is NotImplemented else results

    def _record_call(self, arguments: Arguments, leaves: list[Any]) -> Any:
        outer = active_tracing()
        values = [Tracer(outer, outer.value_of(leaf)) for leaf in leaves]
        request = self._traces.request(arguments, [value.type for value in values])
        return recorded_call(replace(request, trusts_looks=True), outer, values, self._options.precision)


def _may_run_again(failed: Traced, error: OpError) -> bool:
    """Whether the trace left something open that may explain the failure, and the call changed nothing."""
    graph = failed.trace.graph
    has_numbers = failed.has_inputs or any(each.weak for each in failed.request.arguments.samples)
    if graph_effects(graph).writes or not (
        has_numbers or failed.has_rolled_loops or symbols_in(*graph.parameters)
    ):
        return False
    kernels = {op.attributes["kernel"] for op in python_ops(reachable([graph]))}
    is_on_values = isinstance(error.__cause__, IndexError) and error.location not in failed.under_except
    is_users = error.op == "check_reporting" or str(error.__cause__) in failed.messages
    return not (failed.is_registered or is_on_values or error.op in kernels or is_users)


class _Methods:
    """An instance's traced methods. A pickled or deep-copied instance traces them anew."""

    def __init__(self, instance: Any = None) -> None:
        self.instance = instance
        self.functions: dict[TracedFunction, Function] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


@overload
def function(python: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def function(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def function(  # type: ignore[misc]
    python: Callable[..., Any] | None = None,
    /,
    *,
    static: Iterable[str] = (),
    device: str = "cpu",
    threads: int | None = None,
    jit: bool = True,
    keep_on_device: bool = False,
    precision: str | None = None,
) -> Any:
    """Compiles a NumPy function, tracing it on its first call.

    `static` names the arguments that are compile-time constants.
    `precision` narrows its products and convolutions to "bfloat16", "int8" or "int4".
    """
    options = Options(device, threads, jit, keep_on_device, precision)
    if python is None:
        return lambda python: TracedFunction(python, static, options)
    return TracedFunction(python, static, options)
