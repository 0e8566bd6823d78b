"""What happens around every NumPy call on tracers: known arguments, `out=`, aliasing and errors."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from asyncflow.errors import Error
from asyncflow.frontend import aliasing
from asyncflow.frontend.locations import trace_error
from asyncflow.frontend.tracer import METHODS, Layout, Tracer, as_operand
from asyncflow.ops.builder import RULE_ERRORS

# What a function does with memory. It returns a new array, in any order or in that of its arguments;
# or it may return a view of its first argument; or it writes to that.
Memory: TypeAlias = Literal["new", "ordered", "view", "writes"]


class Arguments:
    """A call's arguments, with each known tracer replaced by its array."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.known: list[Tracer] = []
        self.traced = False
        self.layout = Layout.CONTIGUOUS
        self.args = [self._lowered(argument) for argument in args]
        self.kwargs = {name: self._lowered(argument) for name, argument in kwargs.items()}

    def _lowered(self, x: Any) -> Any:
        if isinstance(x, Tracer):
            if x.known is None:
                self.traced = True
            else:
                self.known.append(x)
                x = x.known
        elif type(x) in (list, tuple):
            return type(x)(map(self._lowered, x))
        elif type(x) is slice:
            return slice(*map(self._lowered, (x.start, x.stop, x.step)))
        if aliasing.layout_of(x) is Layout.UNKNOWN and x.ndim > 1:
            self.layout = Layout.UNKNOWN
        return x

    def pass_to(self, function: Callable[..., Any]) -> Any:
        """Calls NumPy itself, or other code that takes real arrays."""
        return each_result(function(*self.args, **self.kwargs), self._lifted)

    def _lifted(self, result: Any) -> Any:
        return aliasing.known_result(result, self.known) if type(result) is np.ndarray else result


def each_result(result: Any, change: Callable[[Any], Any]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(each_result(item, change) for item in result)
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return type(result)(*(each_result(item, change) for item in result))
    return change(result)


def call(
    name: str,
    native: Callable[..., Any],
    traced: Callable[..., Any] | None,
    memory: Memory,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `native` if nothing in the arguments is traced, and otherwise `traced`."""
    arguments = Arguments(args, kwargs)
    out = kwargs.get("out")
    targets = out if isinstance(out, tuple) else (out,)
    if not arguments.traced:
        for target in (*targets, *args[: memory == "writes"]):
            if isinstance(target, Tracer):
                aliasing.begin_write(target)
        return arguments.pass_to(native)
    if traced is None:
        raise trace_error(f"{name} can't be traced. Use other NumPy functions, or call it in an @af.op")
    if memory in ("view", "writes") and args:
        arguments.args[0] = args[0]
    arguments.kwargs.pop("out", None)
    try:
        with np.errstate(all="ignore"):
            result = traced(*arguments.args, **arguments.kwargs)
        if out is not None:
            return _stored(
                result, targets, kwargs.get("casting", "same_kind"), kwargs.get("where", True), name
            )
    except Error:
        raise
    except RULE_ERRORS as error:
        raise trace_error(f"{name}: {_explained(error)}") from error
    if memory == "view":
        return result
    layout = arguments.layout if memory == "ordered" else Layout.UNKNOWN
    return each_result(result, lambda item: _unshared(item, layout))


def _explained(error: Exception) -> str:
    message = str(error)
    if "unexpected keyword argument" in message:
        return f"the argument {message.split('argument ')[1]} can't be traced; leave it out, or use an @af.op"
    if "positional argument" in message and " given" in message:
        return "too many arguments by position; pass the options by keyword"
    return message


def _unshared(x: Any, layout: Layout) -> Any:
    if not isinstance(x, Tracer):
        return x
    result = Tracer(x.tracing, x.value, x.weak)
    if len(getattr(x.type, "shape", None) or ()) > 1:
        result.layout = layout
    return result


def _stored(result: Any, targets: tuple[Any, ...], casting: Any, where: Any, name: str) -> Any:
    results = result if isinstance(result, tuple) else (result,)
    # The `where` of a reduction picks operands; that of an elementwise function picks results.
    elementwise = isinstance(getattr(np, name.removeprefix("np."), None), np.ufunc)
    for target, value in zip(targets, results):
        if target is not None:
            METHODS["<copy to>"](target, as_operand(value), casting, where if elementwise else True)
    stored = tuple(value if target is None else target for target, value in zip(targets, results))
    return stored if isinstance(result, tuple) else stored[0]
