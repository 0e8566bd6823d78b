"""What happens around every NumPy call on tracers: known arguments, `out=`, aliasing and errors."""

import inspect
import warnings
from array import ArrayType
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from types import MethodDescriptorType
from typing import Any, Literal, TypeAlias

import numpy as np

from asyncflow.errors import Error
from asyncflow.frontend.nests import has_rows, is_pandas
from asyncflow.frontend.trace import aliasing, handlers, loans
from asyncflow.frontend.trace.forwarding import METHODS
from asyncflow.frontend.trace.hooks import is_hooked, unhooked
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Layout, Tracer, as_operand, holds_tracer, rank_of
from asyncflow.ir import Array
from asyncflow.ops.builder import RULE_ERRORS

# What a function does with memory. It returns a new array, in any order or in that of its arguments;
# or it may return a view of its first argument, or views of all of them; or it writes to the first.
Memory: TypeAlias = Literal["new", "ordered", "view", "views", "writes"]
_BUFFERS = (bytearray, memoryview, ArrayType)
_JOINS = ("np.stack", "np.concatenate", "np.vstack", "np.hstack", "np.column_stack", "np.block")


class ArrayLike:
    """A stand-in for a sequence of traced length, which NumPy's functions take as an array."""

    def as_array(self) -> Any:
        raise NotImplementedError


class Arguments:
    """A call's arguments, with each known tracer replaced by its array."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.known: list[Tracer] = []
        self._loans: dict[int, tuple[Array, Array]] = {}
        self._has_others_memory = False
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
        elif issubclass(type(x), ArrayLike):
            return self._lowered(x.as_array())
        elif has_rows(x):
            return self._lowered(METHODS["<list>"](x).as_array())
        elif type(x) in (list, tuple):
            return type(x)(map(self._lowered, x))
        elif isinstance(x, deque | tuple) and holds_tracer(list(x)):
            return (tuple if isinstance(x, tuple) else list)(map(self._lowered, x))
        elif type(x) is slice:
            return slice(*map(self._lowered, (x.start, x.stop, x.step)))
        elif issubclass(type(x), _BUFFERS) or (hasattr(type(x), "__array__") and not np.isscalar(x)):
            self._has_others_memory = True
        if aliasing.layout_of(x) is Layout.UNKNOWN and x.ndim > 1:
            self.layout = Layout.UNKNOWN
        return x

    def lend(self) -> None:
        """For a call that may keep its arguments."""
        arrays = ((x, x.array) for x in self.known if x.array is not None)
        self._loans = {id(array): (array, loans.lend(x, array)) for x, array in arrays}
        if self._loans:
            self.args = self._on_loan(self.args)
            self.kwargs = {name: self._on_loan(argument) for name, argument in self.kwargs.items()}

    def _on_loan(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._on_loan, x))
        return self._loans[id(x)][1] if id(x) in self._loans else x

    def pass_to(self, function: Callable[..., Any]) -> Any:
        """Calls NumPy itself, or other code that takes real arrays."""
        return each_result(function(*self.args, **self.kwargs), self._lifted)

    def _lifted(self, result: Any) -> Any:
        if type(result) is np.ndarray:
            lifted = aliasing.known_result(self._off_loan(result), self.known)
            is_new = isinstance(lifted, Tracer) and lifted.root.array is result
            if self._has_others_memory and is_new and all(lifted is not x for x in self.known):
                loans.borrow(lifted, result)
            return lifted
        for x in self.known if issubclass(type(result), np.ndarray) else ():
            if np.may_share_memory(result, x.array):
                loans.note_keeper(x, result)
        return result

    def _off_loan(self, result: Array) -> Array:
        """A view that becomes a tracer sees every write, so it mustn't count as keeping the loan."""
        for array, loan in self._loans.values():
            if result is loan:
                return array
            if loan is not array and result.base is not None and np.may_share_memory(result, loan):
                return loans.rebased(result, array)
        return result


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
    # A function with no traced form may read a file, and that must be seen too.
    if is_hooked() and traced is not None and not _calls_back(name, *args, *kwargs.values()):
        return unhooked(call, name, native, traced, memory, args, kwargs)
    args, kwargs = _with_out_by_name(native, args, kwargs)
    if any(map(_has_labels, args)) and any(isinstance(x, Tracer) and x.known is None for x in args):

        def again(*plain: Any, **options: Any) -> Any:
            return call(name, native, traced, memory, plain, options)

        return METHODS["<labelled>"](name, native, again, args, kwargs)
    if name in _JOINS and args and (type(args[0]) is METHODS["<list>"] or has_rows(args[0])):
        return METHODS["<list>"](args[0]).joined(name, *args[1:], **kwargs)
    arguments = Arguments(args, kwargs)
    out = kwargs.get("out")
    targets = out if isinstance(out, tuple) else (out,)
    if not arguments.traced:
        for target in (*targets, *args[: memory == "writes"]):
            if isinstance(target, Tracer):
                aliasing.begin_write(target)
        if traced is None or isinstance(native, type):
            arguments.lend()
        return arguments.pass_to(native)
    if traced is None:
        raise trace_error(f"{name} can't be traced. Use other NumPy functions, or call it in an @af.op")
    for at, argument in enumerate(args if memory == "views" else args[: memory in ("view", "writes")]):
        if isinstance(argument, Tracer):
            arguments.args[at] = argument
    if name == "indexing" and memory != "writes" and handlers.is_under_except():
        _raise_as_numpy_would(native, args, kwargs)  # The op would fail only when it runs.
    # The others say what kind of array to make, and there is only one.
    for option in ("out", "subok", "like", "device"):
        arguments.kwargs.pop(option, None)
    try:
        with np.errstate(all="ignore"):
            result = traced(*arguments.args, **arguments.kwargs)
        if out is not None:
            return _stored(
                result, targets, kwargs.get("casting", "same_kind"), kwargs.get("where", True), name
            )
    except (Error, *RULE_ERRORS) as error:
        if handlers.is_under_except():
            _raise_as_numpy_would(native, args, kwargs)
        if isinstance(error, Error):
            raise
        raise trace_error(f"{name}: {_explained(error)}") from error
    if memory in ("view", "views"):
        return result
    layout = arguments.layout if memory == "ordered" else Layout.UNKNOWN
    return each_result(result, lambda item: _unshared(item, layout))


def _calls_back(name: str, *arguments: Any) -> bool:
    return name == "np.piecewise" or any(callable(x) and not isinstance(x, type) for x in arguments)


def _has_labels(x: Any) -> bool:
    return x.labels is not None if isinstance(x, Tracer) else is_pandas(x)


def _raise_as_numpy_would(native: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """If NumPy rejects these shapes too, an `except` is meant to see its error."""

    def zeros(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(zeros, x))
        if not isinstance(x, Tracer):
            return x
        if x.known is not None:
            return x.known.copy()
        if (
            x.weak
            or (x.dtype.hasobject and not x.ndim)
            or (x.dtype.kind not in "fc" and x is not args[0])
            or not all(type(size) is int for size in x.shape)
        ):
            raise LookupError  # Its value may be what matters.
        return np.zeros(x.shape, x.dtype)

    try:
        samples, options = zeros(args), {name: zeros(x) for name, x in kwargs.items()}
    except LookupError:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            native(*samples, **options)
    except RULE_ERRORS as error:
        if "Singular" not in str(error) and "positive definite" not in str(error):
            raise error from None


def _with_out_by_name(
    native: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Implementations don't take `out`, so they take what comes after it by keyword."""
    function = getattr(np, native.__name__, None) if type(native) is MethodDescriptorType else native
    names = _positional_names(function) if len(args) > 1 and type(function) is type(np.sum) else ()
    if "out" not in names[: len(args)] or len(args) > len(names):
        return args, kwargs
    at = names.index("out")
    return args[:at], {**dict(zip(names[at:], args[at:])), **kwargs}


@lru_cache(maxsize=512)
def _positional_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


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
    result = aliasing.copy_of(x, x.weak)
    if (rank_of(x) or 0) > 1:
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
