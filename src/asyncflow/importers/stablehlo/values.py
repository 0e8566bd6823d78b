"""What flows between operations.

StableHLO broadcasts every operand to its full shape before using it. A `Value` puts that off: it holds the
smaller array and the shape, and elementwise ops work on the smaller arrays. So a bias stays a vector and a
literal a scalar, as the JIT and the proof of independent rows want them.

A value also remembers the operation that made it, which lets a converter see an idiom through calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import Tracing, current_tracing
from asyncflow.frontend.trace.tracer import Tracer, as_operand
from asyncflow.importers.common.folding import metered
from asyncflow.importers.common.limits import MAX_ELEMENTS, bounded
from asyncflow.importers.common.operands import integer, is_constant, same
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.ir import DType, Size, dims


@dataclass(eq=False)
class Value:
    # An array or a tracer; or None for a token or a tuple, whose items are its operands.
    compact: Any
    # The sizes, as ints and traced numbers, that `compact` is yet to be broadcast to.
    spread: tuple[Any, ...] | None = None
    origin: Operation | None = None
    operands: tuple[Value, ...] = ()
    is_argument: bool = False
    # For a loop's counter, the number of iterations.
    trips: Any = None
    # The same sizes, worked out again inside each loop and branch that uses them.
    copies: dict[Tracing, Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.compact, Tracer):
            self.compact = Tracer(self.compact.tracing, self.compact.value)
        elif self.compact is not None and not isinstance(self.compact, np.ndarray):
            self.compact = as_operand(self.compact)
        self.compact = metered(self.compact)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.compact.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return int(self.compact.ndim) if self.spread is None else len(self.spread)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.compact.shape) if self.spread is None else self.spread

    @property
    def array(self) -> Any:
        """With its whole shape."""
        if self.spread is None:
            return self.compact
        return broadcast(self.aligned if self.compact.ndim else self.compact, self.spread)

    @property
    def aligned(self) -> Any:
        """With all its axes, of which those that are broadcast have size 1."""
        return with_axes(self.compact, range(self.ndim - self.compact.ndim))

    @property
    def uniform(self) -> Any:
        """The number that every element is, if that is plain to see. An integer may be a symbolic size."""
        x = self.compact
        if is_constant(x):
            return x.item() if x.size == 1 else None
        return known_size(x) if x.value.sizes is not None and x.value.sizes.size == 1 else None

    def require_sizes(self, sizes: Sequence[Any]) -> None:
        """Its type takes these sizes from here on, and is checked to have them. None allows any."""
        x = self.compact
        if isinstance(x, Tracer) and x.tracing is current_tracing() and self.spread is None:
            kept = [size is None or known_size(size) == have for size, have in zip(sizes, x.value.shape)]
            if not all(kept):
                self.compact = ops.ensure_shape(x, *(-1 if keep else size for keep, size in zip(kept, sizes)))

    def made_by(self, *names: str) -> bool:
        return self.origin is not None and self.origin.name in names


def agree(operands: Sequence[Value]) -> None:
    """Gives the operands of an elementwise op the simplest of their formulas for each size.

    NumPy would broadcast sizes that StableHLO requires to be equal, and formulas would grow layer by layer.
    """
    rank = max(operand.ndim for operand in operands)
    arrays = [operand for operand in operands if operand.ndim == rank]
    if rank and len(arrays) > 1:
        columns = zip(*(operand.shape for operand in arrays))
        sizes = [min(column, key=_complexity) for column in columns]
        for operand in arrays:
            operand.require_sizes(sizes)


def _complexity(number: Any) -> float:
    size = known_size(number)
    return math.inf if size is None else 0 if isinstance(size, int) else len(size.key)


def elementwise(result: Any, operands: Sequence[Value]) -> Value:
    """The value of something computed from the compact forms of operands that have one shape, or none."""
    rank = max(operand.ndim for operand in operands)
    spreads = [operand.spread for operand in operands if operand.ndim == rank]
    return Value(result, spreads[0] if all(spread is not None for spread in spreads) else None)


def known_size(number: Any) -> Size | None:
    """A number, traced or not, in terms of the sizes of the trace in progress; None if it comes from data."""
    if not isinstance(number, Tracer):
        return int(number)
    sizes = (current_tracing() or number.tracing).value_of(number).sizes
    return None if sizes is None else sizes.item()


def equal_sizes(a: Any, b: Any) -> bool:
    size = known_size(a)
    return size is not None and size == known_size(b)


def at_least_zero(number: Any) -> Any:
    """JAX knows that its sizes are positive, so it may write `n - 1` where a slice has `max(n - 1, 0)`."""
    size = known_size(number)
    return number if size is not None and dims.is_nonnegative(size) else integer(np.maximum(number, 0))


def elements(vector: Value) -> list[Value]:
    """The scalars in a short tensor, such as a shape: where possible, the very ones that were put in it."""
    if vector.ndim == 0:
        return [vector]
    origin = vector.origin
    if origin and (origin.name == "reshape" or (origin.name == "concatenate" and vector.ndim == 1)):
        return [element for part in vector.operands for element in elements(part)]
    flat = ops.reshape(vector.array, -1)
    if not isinstance(flat.shape[0], int):
        raise Unsupported("the length of a shape is unknown; export the model with a rank for each input")
    count = bounded(flat.shape[0], "the length of a shape", MAX_ELEMENTS)
    return [Value(ops.take(flat, at, axis=0)) for at in range(count)]


def integers(vector: Value) -> list[Any]:
    """As ints where they are known, and otherwise as int64 scalars."""
    return [integer(element.compact) for element in elements(vector)]


def sizes_in(shape: Value) -> tuple[Any, ...]:
    return tuple(map(at_least_zero, integers(shape)))


def constant_integers(vector: Value, what: str) -> tuple[int, ...]:
    numbers = integers(vector)
    if not is_constant(*numbers):
        raise Unsupported(f"its {what} are computed at run time; export the model with fixed ones")
    return tuple(numbers)


def has_shape(x: Any, shape: Sequence[Any]) -> bool:
    """Whether an array or a `Value` is known to."""
    return bool(x.ndim == len(shape)) and all(map(equal_sizes, x.shape, shape))


def broadcast(x: Any, shape: Sequence[Any]) -> Any:
    return x if has_shape(x, shape) else ops.broadcast_to(x, *shape)


def reshaped(x: Any, shape: Sequence[Any]) -> Any:
    return x if has_shape(x, shape) else ops.reshape(x, *shape)


def with_axes(x: Any, axes: Any) -> Any:
    return ops.expand_dims(x, axes=tuple(axes)) if len(axes) else x


def transposed(x: Any, order: Sequence[int]) -> Any:
    return x if list(order) == sorted(order) else ops.transpose(x, axes=tuple(order))


def restored(x: Any, order: Sequence[int]) -> Any:
    """Undoes `transposed(x, order)`."""
    return transposed(x, sorted(range(len(order)), key=order.__getitem__))


def repeated(count: Any, step: Callable[..., Sequence[Any]], *state: Any) -> list[Any]:
    """`state = step(i, *state)` for each `i` below `count`."""
    if same(count, 0):
        return list(state)
    last = control.while_loop(
        lambda i, *_: i < count, lambda i, *own: (i + 1, *step(i, *own)), (np.int64(0), *state)
    )
    return list(last[1:])


def leaves_of(values: Sequence[Value]) -> Iterator[Value]:
    """The arrays among some values and in their tuples."""
    for value in values:
        if value.compact is not None:
            yield value
        elif value.made_by("tuple"):
            yield from leaves_of(value.operands)


def with_arrays(values: Sequence[Value], arrays: Iterator[Any]) -> list[Value]:
    """The tokens among some values, and other arrays in the places of the rest."""
    return [value if value.compact is None else Value(next(arrays)) for value in values]
