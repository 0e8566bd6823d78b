"""`@af.op`: a Python function as one op of a traced function."""

import functools
import inspect
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, Literal

from asyncflow import ops
from asyncflow.errors import Error
from asyncflow.frontend import nests
from asyncflow.frontend.spec import Spec, spec_of_type, type_of_spec
from asyncflow.frontend.trace.recording import Tracing, current_tracing, trace_error
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import CHAIN, Dim, Leaf, TensorType, Tree, Type, dims
from asyncflow.ir.types import map_dims
from asyncflow.runtime.waiting.kernel_scope import register
from asyncflow.runtime.waiting.kernels import KernelName, RegisteredKernel
from asyncflow.runtime.waiting.limits import Limit

_KERNELS_CODE: weakref.WeakSet[CodeType] = weakref.WeakSet()


def op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    returns: Any = None,
    name: str | None = None,
    effects: str | Iterable[str] | None = None,
    blocking: bool = False,
    loop: Literal["trio", "asyncio"] = "trio",
    timeout: float | None = None,
    limit: int | None = None,
    per_row: bool = False,
    needs: Callable[[], Any] | None = None,
    text: bool = False,
) -> Any:
    """Registers a kernel, `def` or `async def`. Outside a traced function it is the function that it was.

    `returns` is a Spec, a nest of them, a function from the arguments' specs to either, or None.
    `effects` names the resources that it writes: such ops keep program order, and always run.
    `blocking` runs it on a thread. `limit` is the most calls in flight, in the whole process.
    `per_row` promises that result row i depends only on argument row i.
    `needs` makes a context manager, whose value is kept open and passed as the first argument.
    `text` gives it strings as str, not bytes.
    """
    written = (effects,) if isinstance(effects, str) else tuple(dict.fromkeys(effects or ()))

    def problems(name: str, runs_on: str) -> Iterable[str]:
        if not isinstance(name, str) or not name:
            yield "it needs a name"
        if loop not in ("trio", "asyncio"):
            yield f"loop must be 'trio' or 'asyncio', not {loop!r}"
        if blocking and runs_on != "thread":
            yield "an async kernel can't be blocking; drop one of the two"
        if loop == "asyncio" and runs_on != "asyncio":
            yield "loop='asyncio' needs an `async def` kernel"
        if timeout is not None and runs_on == "caller":
            yield "a plain function can't be interrupted; for a timeout, make it async or blocking=True"
        if timeout is not None and not timeout > 0:
            yield f"timeout must be a positive number of seconds, not {timeout!r}"
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            yield f"limit must be a positive integer, not {limit!r}"
        if not all(isinstance(resource, str) and resource for resource in written):
            yield f"effects must be names, not {effects!r}"
        if returns is None and not written:
            yield "with no results or effects it would never run; give returns=af.Spec(...) or effects='name'"
        if needs is not None and (not callable(needs) or _is_context_manager(needs)):
            yield "needs takes the factory itself, as in needs=store, not store()"

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise Error("@af.op takes its options by keyword, as in @af.op(returns=af.Spec(...))")
        kernel_name = name or getattr(function, "__name__", "")
        runs_on = _placement(function, blocking, loop)
        for problem in problems(kernel_name, runs_on):
            raise Error(f"@af.op {kernel_name!r}: {problem}")
        cap = None if limit is None and runs_on != "thread" else Limit(limit)
        for each in (inspect.unwrap(function), type(function).__call__):
            if (code := getattr(getattr(each, "func", each), "__code__", None)) is not None:
                _KERNELS_CODE.add(code)
        splitter = functools.partial(_splitter, returns)
        known = register(
            RegisteredKernel(
                kernel_name,
                function,
                runs_on,
                written,
                bool(per_row),
                timeout,
                cap,
                needs,
                bool(text),
                splitter,
            )
        )

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            tracing = current_tracing()
            if tracing is None:
                return function(*args, **kwargs)
            return _record(tracing, known, returns, _by_position(known.kernel, args, kwargs))

        return call

    return decorate if function is None else decorate(function)


def running_kernel() -> str | None:
    """The name of the kernel's function that this is called from, at any depth."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((code.co_name for code in codes if code in _KERNELS_CODE), None)


def _placement(function: Any, blocking: bool, loop: Any) -> Any:
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return loop
    return "thread" if blocking else "caller"


def _is_context_manager(value: Any) -> bool:
    """Those of `contextlib` can be called too, as decorators."""
    return hasattr(type(value), "__enter__") or hasattr(type(value), "__aenter__")


def _by_position(kernel: RegisteredKernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
    """A file keeps no argument names, so they are resolved now."""
    try:
        signature = inspect.signature(kernel.function)
    except ValueError:  # A built-in function may have none.
        signature = inspect.signature(lambda *args: None)
    needed = [None] * (kernel.needs is not None)
    try:
        bound = signature.bind(*needed, *args, **kwargs)
    except TypeError as error:
        raise trace_error(f"{kernel.name}: {error}") from None
    if bound.kwargs:
        raise trace_error(f"{kernel.name}: pass '{next(iter(bound.kwargs))}', and all before it, by position")
    return bound.args[len(needed) :]


def _record(tracing: Tracing, name: KernelName, returns: Any, arguments: Sequence[Any]) -> Any:
    for at, argument in enumerate(arguments):
        nested = isinstance(argument, tuple | list) and any(
            isinstance(x, Tracer) for x in nests.split(argument)[0]
        )
        if nested or isinstance(argument, dict):
            raise trace_error(f"{name}: argument {at} must be one array; pass its parts separately")
    try:
        operands = [Tracer(tracing, tracing.value_of(argument)) for argument in arguments]
    except TypeError as error:
        raise trace_error(f"{name}: its arguments must be arrays, numbers or strings: {error}") from None
    parameters = _with_named_sizes([operand.type for operand in operands])
    specs, tree = _declared(returns, parameters)
    if not all(isinstance(spec, Spec) for spec in specs):
        raise trace_error(f"{name}: `returns` must give an af.Spec for each result")
    results = ops.python(
        *operands,
        kernel=name,
        parameters=parameters,
        results=tuple(map(type_of_spec, specs)) or (CHAIN,),
        effects=name.kernel.effects,
        per_row=name.kernel.per_row,
    )
    return nests.unflatten(tree, iter(results)) if specs else results[0]


def _with_named_sizes(types: Sequence[Type]) -> tuple[Type, ...]:
    """The types with a name for every symbolic size, so that `returns` can refer to it."""
    names: dict[Dim, Dim] = {}

    def named(size: Dim) -> Dim:
        return size if size.name else names.setdefault(size, dims.symbol(f"_size{len(names)}"))

    return tuple(map_dims(type, named) for type in types)


def _declared(returns: Any, parameters: Sequence[Type]) -> tuple[list[Any], Tree]:
    if callable(returns):
        returns = returns(
            *(spec_of_type(type) if isinstance(type, TensorType) else None for type in parameters)
        )
    return nests.split(returns)


def _splitter(returns: Any, parameters: Sequence[Type]) -> Callable[[Any], Sequence[Any]]:
    specs, tree = _declared(returns, parameters)
    if not specs:
        return lambda returned: (None,)
    if isinstance(tree, Leaf):
        return lambda returned: (returned,)
    return lambda returned: [leaf for _, _, leaf in nests.leaves_like(tree, returned, "its result")]
