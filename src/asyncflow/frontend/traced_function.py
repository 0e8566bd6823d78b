"""`@af.function`: a Python function that is traced when a call fits none of its traces."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

from asyncflow import ops
from asyncflow.errors import SignatureError, TraceError
from asyncflow.frontend import signatures, trees
from asyncflow.frontend.function import Compiled, Function, best_fit
from asyncflow.frontend.spec import Spec, type_of_spec
from asyncflow.frontend.tracer import Tracer, is_weak, type_of, weakened
from asyncflow.frontend.tracing import Tracing, current_tracing, trace_error
from asyncflow.ir import Dim, Fixed, Graph, Parameter, Signature, Size, TensorType, Trace, Tree, Type, dims
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.types import loosened
from asyncflow.runtime import Options
from asyncflow.runtime.values import AsyncValue

# Traces that calls caused, beyond which the oldest is dropped. Registered traces are always kept.
MAX_AUTOMATIC_TRACES = 32

_KINDS: dict[Any, Any] = {
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*args",
    inspect.Parameter.VAR_KEYWORD: "**kwargs",
}


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, flattened."""

    parameters: tuple[Parameter, ...]
    leaves: list[Any]

    @property
    def structure(self) -> tuple[Tree, ...]:
        return tuple(parameter.tree for parameter in self.parameters)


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
        self._lock = threading.RLock()

    def trace(self, /, *specs: Any, **named_specs: Any) -> Function:
        """Registers a trace for these specs (or example values), and returns this function."""
        arguments = self._flatten(specs, named_specs)
        compiled = self._compile(arguments, [_leaf_type(leaf) for leaf in arguments.leaves])
        description = signatures.describe("", compiled.trace)
        with self._lock:
            others = [c for c in self._compiled if signatures.describe("", c.trace) != description]
            self._compiled, self._checked = [*others, compiled], {}
        return self

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        """As a method, each instance gets a function, and traces, of its own."""
        if instance is None:
            return self
        bound = TracedFunction(self._python.__get__(instance, owner), self._static, self._options)
        method: Function = vars(instance).setdefault(self.__name__, bound)
        return method

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it can be imported, as Python's functions are; otherwise as its traces."""
        importable = getattr(sys.modules.get(self.__module__), self.__name__, None) is self
        return self.__name__ if importable else super().__reduce__()

    def _fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Compiled, list[Any]]:
        fitted, _ = best_fit(self._compiled, args, kwargs, exact=True)
        if fitted is not None:
            return fitted
        with self._lock:
            # Another thread may have made the trace meanwhile.
            fitted, _ = best_fit(self._compiled, args, kwargs, exact=True)
            if fitted is not None:
                return fitted
            compiled = self._compile_for_call(self._flatten(args, kwargs))
            self._automatic.append(compiled)
            dropped = self._automatic.pop(0) if len(self._automatic) > MAX_AUTOMATIC_TRACES else None
            self._compiled, self._checked = [*(c for c in self._compiled if c is not dropped), compiled], {}
        return compiled, signatures.fit(compiled.trace, args, kwargs, exact=False)

    def _compile_for_call(self, arguments: Arguments) -> Compiled:
        """Traces for these shapes, with the sizes that have differed between calls left symbolic."""
        if any(isinstance(leaf, Spec) for leaf in arguments.leaves):
            raise SignatureError(f"{self.__name__}: a Spec goes to .trace(), and an array to a call")
        types = [_leaf_type(leaf) for leaf in arguments.leaves]
        general = types
        for compiled in self._automatic:
            if tuple(parameter.tree for parameter in compiled.trace.parameters) == arguments.structure:
                general = _generalised(general, [value.type for value in compiled.trace.graph.parameters])
        if general != types:
            try:
                return self._compile(arguments, general)
            except Exception:
                pass  # It needs a size as a Python int, as `range(x.shape[0])` does; or it fails again below.
        return self._compile(arguments, types)

    def _compile(self, arguments: Arguments, types: Sequence[Type]) -> Compiled:
        graph, results, _ = self._run(Tracing(self.__name__), arguments, types)
        return Compiled(Trace(graph, arguments.parameters, results), self._options)

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call from another traced function, which makes this one a function in its library."""
        outer = current_tracing()
        assert outer is not None
        arguments = self._flatten(args, kwargs)
        values = [Tracer(outer, outer.value_of(leaf)) for leaf in arguments.leaves]
        tracing = Tracing(self.__name__, outer)
        graph, tree, weak = self._run(tracing, arguments, [value.type for value in values])
        results = ops.call(*values, *(Tracer(outer, value) for value in tracing.captures), function=graph)
        return trees.unflatten(tree, (weakened(x) if number else x for x, number in zip(results, weak)))

    def _run(
        self, tracing: Tracing, arguments: Arguments, types: Sequence[Type]
    ) -> tuple[Graph, Tree, list[bool]]:
        """Runs the Python function on tracers. Returns its graph, its results' form, and which are weak."""
        try:
            with tracing.active():
                tracers = iter([tracing.parameter(t, is_weak(x)) for t, x in zip(types, arguments.leaves)])
                bound = self._signature.bind_partial()
                bound.arguments.update(
                    {p.name: trees.unflatten(p.tree, tracers) for p in arguments.parameters}
                )
                leaves, tree = trees.split(self._python(*bound.args, **bound.kwargs))
                try:
                    return tracing.finish(leaves), tree, [is_weak(leaf) for leaf in leaves]
                except TypeError as error:
                    raise trace_error(
                        f"'{self.__name__}' must return arrays and numbers, in tuples, lists and dicts: {error}"
                    ) from None
        finally:
            tracing.finished = True

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise SignatureError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        leaves: list[Any] = []
        return Arguments(tuple(self._parameters(bound.arguments, leaves)), leaves)

    def _parameters(self, values: dict[str, Any], leaves: list[Any]) -> Iterator[Parameter]:
        for name, declared in self._signature.parameters.items():
            value, own = values[name], list[Any]()
            # Text as a default is an option, such as a mode, not a tensor of strings.
            is_option = isinstance(declared.default, str) and isinstance(value, str)
            try:
                tree = (
                    Fixed(_hashable(value))
                    if name in self._static or is_option
                    else trees.flatten(value, own)
                )
                for leaf in own:
                    _leaf_type(leaf)
            except (TypeError, ValueError, OverflowError) as error:
                raise SignatureError(
                    f"{self.__name__}: argument '{name}' can't be {trees.describe(value)}: {error}. Pass arrays "
                    "and numbers, or name a hashable constant in @af.function(static=...)"
                ) from None
            leaves += own
            yield Parameter(
                name, tree, _KINDS.get(declared.kind, "positional"), _default(declared, tree, own)
            )


def _hashable(value: Any) -> Any:
    hash(value)
    return value


def _default(declared: inspect.Parameter, tree: Tree, leaves: list[Any]) -> Any:
    """The parameter's default as arrays, if a call that leaves it out can use this trace."""
    if declared.default is declared.empty:
        return None
    if isinstance(tree, Fixed):
        return () if type(declared.default) is type(tree.value) and Fixed(declared.default) == tree else None
    defaults: list[Any] = []
    try:
        if trees.flatten(declared.default, defaults) != tree:
            return None
        return tuple(frozen(signatures.as_argument(leaf)) for leaf in defaults)
    except (TypeError, ValueError, OverflowError):
        return None


def _leaf_type(leaf: Any) -> Type:
    if isinstance(leaf, Spec):
        return type_of_spec(leaf)
    if isinstance(leaf, AsyncValue):
        return loosened(leaf.type)
    return leaf.type if isinstance(leaf, Tracer) else type_of(signatures.as_argument(leaf))


def _generalised(types: list[Type], earlier: list[Type]) -> list[Type]:
    """`types`, with a symbol wherever `earlier` differs. Sizes that moved together share one."""
    symbols: dict[tuple[Size, Size], Dim] = {}
    result: list[Type] = []
    for new, old in zip(types, earlier):
        if not (isinstance(new, TensorType) and isinstance(old, TensorType)):
            return types
        if (
            new.dtype != old.dtype
            or new.shape is None
            or old.shape is None
            or len(new.shape) != len(old.shape)
        ):
            return types
        shape = (
            a
            if a == b and isinstance(a, int)
            else symbols.setdefault((a, b), dims.symbol(f"n{len(symbols)}"))
            for a, b in zip(new.shape, old.shape)
        )
        result.append(TensorType(tuple(shape), new.dtype))
    return result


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
) -> Any:
    """Compiles a NumPy function, tracing it on its first call.

    `static` names the arguments that are compile-time constants. Closed-over arrays are frozen when traced.
    """
    options = Options(device, threads, jit)
    if python is None:
        return lambda python: TracedFunction(python, static, options)
    return TracedFunction(python, static, options)
