"""`@af.function`: a Python function that is traced when a call fits none of its traces."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np

from asyncflow import ops
from asyncflow.errors import Location, SignatureError, TraceError
from asyncflow.frontend import nests
from asyncflow.frontend.calling import fitting
from asyncflow.frontend.calling.compiled_function import Compiled, Function, best_fit
from asyncflow.frontend.calling.generalising import attempts, generalised
from asyncflow.frontend.calling.parameters import OMITTED, Arguments, flattened, leaf_type
from asyncflow.frontend.rebinding import Session, original, rebinding, rebound
from asyncflow.frontend.spec import Spec
from asyncflow.frontend.trace import surprises
from asyncflow.frontend.trace.locations import located, uncatchable_errors
from asyncflow.frontend.trace.recording import Tracing, current_tracing, trace_error
from asyncflow.frontend.trace.size_guards import Guards, guarded_by
from asyncflow.frontend.trace.tracer import Tracer, is_weak, weakened
from asyncflow.ir import Container, Fixed, Graph, Signature, Trace, Tree, Type
from asyncflow.runtime import Options

# Traces that calls caused, beyond which the oldest is dropped. Registered traces are always kept.
MAX_AUTOMATIC_TRACES = 32
# Sizes that take the other side of a test get exact traces, until there have been this many.
MAX_EXCEPTIONAL_SIZES = 4

_METHODS = "_asyncflow_methods"
T = TypeVar("T")


class Guarded(Compiled):
    """A trace that is only for sizes that pass its tests."""

    def __init__(self, trace: Trace, options: Options, guards: Guards) -> None:
        super().__init__(trace, options)
        self.guards = guards


class TracedFunction(Function):
    def __init__(self, python: Callable[..., Any], static: Iterable[str], options: Options) -> None:
        super().__init__(getattr(python, "__name__", "function"), Signature(()), options)
        functools.update_wrapper(self, python, updated=())
        if inspect.iscoroutinefunction(python):
            raise TraceError(f"'{self.__name__}' is async. Put the awaiting in an @af.op, and call that")
        self._python = python
        self._signature = inspect.signature(python)
        self._static = {static} if isinstance(static, str) else set(static)
        for name in self._static - set(self._signature.parameters):
            raise TraceError(f"static names '{name}', but '{self.__name__}' has no such argument")
        self._automatic: list[Compiled] = []
        # Symbolic signatures that failed to trace, so that each new size doesn't try them again.
        self._too_general: deque[tuple[Any, ...]] = deque(maxlen=MAX_AUTOMATIC_TRACES)
        self._lock = threading.RLock()

    def trace(self, /, *specs: Any, **named_specs: Any) -> Function:
        """Registers a trace for these specs (or example values), and returns this function."""
        compiled = self._with_defaults(
            lambda arguments: self._compile(arguments, list(map(leaf_type, arguments.leaves))),
            specs,
            named_specs,
        )
        description = fitting.describe("", compiled.trace)
        with self._lock:
            others = [c for c in self._compiled if fitting.describe("", c.trace) != description]
            self._automatic = [c for c in self._automatic if c in others]
            self._keep([*(c for c in others if c not in self._automatic), compiled])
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

    def _fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        fitted = self._existing(args, kwargs)
        if fitted is not None:
            return fitted
        with self._lock:
            # Another thread may have made the trace meanwhile.
            fitted = self._existing(args, kwargs)
            if fitted is not None:
                return fitted
            compiled = self._with_defaults(self._compile_for_call, args, kwargs)
            registered = [c for c in self._compiled if c not in self._automatic]
            self._automatic = [*self._automatic, compiled][-MAX_AUTOMATIC_TRACES:]
            self._keep(registered)
        return compiled, fitting.fit(compiled.trace, args, kwargs, exact=False)

    def _keep(self, registered: list[Compiled]) -> None:
        """A server shows the first trace: a registered one, or else the newest, which is the most general."""
        self._compiled, self._checked = [*registered, *reversed(self._automatic)], {}

    def _existing(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]] | None:
        """Only a registered trace converts its arguments: the others must give what NumPy would."""
        candidates = self._compiled
        while (fitted := best_fit(candidates, args, kwargs, exact=True)[0]) is not None:
            compiled, arguments = fitted
            if not isinstance(compiled, Guarded) or compiled.guards.hold_for(arguments):
                return fitted
            candidates = [other for other in candidates if other is not compiled]
        registered = [compiled for compiled in self._compiled if compiled not in self._automatic]
        return best_fit(registered, args, kwargs, exact=False)[0]

    def _with_defaults(
        self, trace: Callable[[Arguments], T], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> T:
        """Traces; and again if that fails, with the defaults that the caller left out as constants."""
        flatten = functools.partial(flattened, self.__name__, self._signature, self._static, args, kwargs)
        arguments = flatten()
        try:
            return trace(arguments)
        except TraceError:
            fixed = flatten(fix_defaults=True)
            if fixed.structure == arguments.structure:
                raise
        return trace(fixed)

    def _compile_for_call(self, arguments: Arguments) -> Compiled:
        """Traces for these shapes, with the sizes that have differed between calls left symbolic."""
        if any(isinstance(leaf, Spec) for leaf in arguments.leaves):
            raise SignatureError(f"{self.__name__}: a Spec goes to .trace(), and an array to a call")
        types = [leaf_type(leaf) for leaf in arguments.leaves]
        general = types
        for compiled in self._automatic:
            if _structure(compiled) == arguments.structure:
                general = generalised(general, _types(compiled))
        failed = []
        for attempt in attempts(general, types):
            guards = Guards(attempt, arguments.leaves)
            # Sizes of 0 and 1 tend to be the special cases, so no answer is taken from them.
            typical = all(isinstance(size, int) and size > 1 for size in guards.example.values())
            key = arguments.structure, tuple(attempt), typical
            if key not in self._too_general and not self._has_guarded(arguments, attempt):
                try:
                    compiled = self._compile(arguments, attempt, guards if typical else None)
                    break
                except Exception:
                    # It needs a size as a Python int, as `for row in x` does; or it fails again below.
                    failed.append(key)
        else:
            compiled = self._compile(arguments, types)
        # Not before, or one call that the function rejects would keep every later size exact.
        self._too_general.extend(failed)
        return compiled

    def _has_guarded(self, arguments: Arguments, types: Sequence[Type]) -> bool:
        """Whether to trace for exact sizes, as a file can't choose between traces of the same types."""
        similar = [compiled for compiled in self._automatic if _structure(compiled) == arguments.structure]
        rivals = [
            at
            for at, compiled in enumerate(similar)
            if isinstance(compiled, Guarded) and _types(compiled) == list(types)
        ]
        return bool(rivals) and len(similar) - rivals[-1] <= MAX_EXCEPTIONAL_SIZES

    def _compile(self, arguments: Arguments, types: Sequence[Type], guards: Guards | None = None) -> Compiled:
        with rebinding(self._python) as session, guarded_by(guards):
            graph, results, _ = self._run(Tracing(self.__name__), arguments, types)
        with located(self._definition()):
            surprises.refuse_placeholders(graph, results)
        if session.doubts and current_tracing() is None:
            self._rehearse(graph, session, arguments, types, guards and Guards(types, arguments.leaves))
        trace = Trace(graph, arguments.parameters, results)
        return (
            Guarded(trace, self._options, guards)
            if guards and guards.answers
            else Compiled(trace, self._options)
        )

    def _definition(self) -> Location | None:
        code = getattr(inspect.unwrap(self._python), "__code__", None)
        return None if code is None else Location(code.co_filename, code.co_firstlineno)

    def _rehearse(
        self, graph: Graph, first: Session, arguments: Arguments, types: Sequence[Type], guards: Guards | None
    ) -> None:
        """Runs the Python once more, to see that a second call would do the same as the first."""
        cause = None
        try:
            with rebinding(self._python, is_rehearsal=True), guarded_by(guards):
                again = self._run(Tracing(self.__name__), arguments, types)[0]
            if surprises.same_computation(graph, again):
                return
        except Exception as error:
            cause = error
        first.undo.close()
        with located(self._definition()):
            raise trace_error(
                f"'{self.__name__}' {' and '.join(dict.fromkeys(first.doubts))}, and so does something else "
                "on its next call; but Python runs only while tracing. Keep state in an af.Variable, "
                "pass it in and return it, or use af.random"
            ) from cause

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._with_defaults(self._record_call, args, kwargs)

    def _record_call(self, arguments: Arguments) -> Any:
        """A call from another traced function, which makes this one a function in its library."""
        outer = current_tracing()
        assert outer is not None
        values = [Tracer(outer, outer.value_of(leaf)) for leaf in arguments.leaves]
        tracing = Tracing(self.__name__, outer)
        graph, tree, weak = self._run(tracing, arguments, [value.type for value in values])
        results = ops.call(*values, *(Tracer(outer, value) for value in tracing.captures), function=graph)
        return nests.unflatten(tree, (weakened(x) if number else x for x, number in zip(results, weak)))

    def _run(
        self, tracing: Tracing, arguments: Arguments, types: Sequence[Type]
    ) -> tuple[Graph, Tree, list[bool]]:
        """Runs the Python function on tracers. Returns its graph, its results' form, and which are weak."""
        try:
            with tracing.active(), rebinding(self._python) as session, uncatchable_errors():
                reached = len(session.codes)
                tracers = iter([_parameter(tracing, t, leaf) for t, leaf in zip(types, arguments.leaves)])
                bound = self._signature.bind_partial()
                for parameter in arguments.parameters:
                    value = nests.unflatten(_with_classes(parameter.tree, rebound), tracers)
                    if parameter.tree == OMITTED:
                        value = self._signature.parameters[parameter.name].default
                    bound.arguments[parameter.name] = (
                        rebound(value) if type(parameter.tree) is Fixed else value
                    )
                leaves, tree = nests.split(rebound(self._python)(*bound.args, **bound.kwargs))
                flags = any(type(leaf) is bool for leaf in arguments.leaves)
                surprises.refuse_identity_tests(session.codes[reached:], flags)
                try:
                    graph = tracing.finish(leaves)
                except TypeError as error:
                    wanted = "arrays and numbers, in tuples, lists and dicts"
                    raise trace_error(f"'{self.__name__}' must return {wanted}: {error}") from None
                outermost = tracing.parent is None
                return graph, _with_classes(tree, original) if outermost else tree, list(map(is_weak, leaves))
        finally:
            tracing.finished = True


class _Methods:
    """An instance's traced methods. A pickled or deep-copied instance traces them anew."""

    def __init__(self, instance: Any = None) -> None:
        self.instance = instance
        self.functions: dict[TracedFunction, Function] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


def _structure(compiled: Compiled) -> tuple[Tree, ...]:
    return tuple(parameter.tree for parameter in compiled.trace.parameters)


def _types(compiled: Compiled) -> list[Type]:
    return [value.type for value in compiled.trace.graph.parameters]


def _with_classes(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """Swaps the classes of named tuples for their stand-ins, or back."""
    if not isinstance(tree, Container):
        return tree
    children = tuple(_with_classes(child, change) for child in tree.children)
    return replace(tree, children=children, factory=change(tree.factory))


def _parameter(tracing: Tracing, type: Type, leaf: Any) -> Tracer:
    tracer = tracing.parameter(type, is_weak(leaf))
    # `x += 1` would write to a 0-d array too. A Spec without axes stands for a scalar.
    tracer.is_array = isinstance(leaf, np.ndarray) or getattr(leaf, "is_array", False)
    return tracer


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
) -> Any:
    """Compiles a NumPy function, tracing it on its first call.

    `static` names the arguments that are compile-time constants. Closed-over arrays are frozen when traced.
    """
    options = Options(device, threads, jit, keep_on_device)
    if python is None:
        return lambda python: TracedFunction(python, static, options)
    return TracedFunction(python, static, options)
