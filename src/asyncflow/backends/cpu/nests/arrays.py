"""The arrays of a nest while it is compiled: strided views of memory, and elements yet to be computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from asyncflow.backends.cpu.llvm.emit import Function
from asyncflow.backends.cpu.llvm.spans import Span, lanes_to_hold, spans
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.ir import INT64, STRING, DType, Value

Amount: TypeAlias = int | Val
Sizes: TypeAlias = Sequence[Amount]
# An index for each axis. With a span of several lanes, the last is that of the first lane.
Place: TypeAlias = Sequence[Amount]


def held_as(value: Value) -> DType:
    """A string is the address of an object that Python keeps alive. The nest only moves it about."""
    return INT64 if value.dtype == STRING else value.dtype


def is_(amount: Amount, number: int) -> bool:
    """Whether it is known now to be that number."""
    return isinstance(amount, int) and amount == number


def times(a: Amount, b: Amount) -> Amount:
    return 0 if is_(a, 0) or is_(b, 0) else b if is_(a, 1) else a if is_(b, 1) else a * b


def count_of(shape: Sizes) -> Amount:
    return times(shape[0], count_of(shape[1:])) if shape else 1


def strides_for(shape: Sizes) -> tuple[Amount, ...]:
    return tuple(count_of(shape[at + 1 :]) for at in range(len(shape)))


@dataclass(eq=False)
class Owner:
    """One reference to a block."""

    block: Val


@dataclass(frozen=True, eq=False)
class Stored:
    data: Pointer
    shape: tuple[Amount, ...]
    strides: tuple[Amount, ...]
    owner: Owner
    is_contiguous: bool = True
    # Whether it may be only a part of what its owner holds.
    is_view: bool = False

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def owners(self) -> frozenset[Owner]:
        return frozenset([self.owner])

    @property
    def width(self) -> int:
        return self.dtype.itemsize

    def viewed(self, shape: Sizes, strides: Sizes, offset: Amount = 0, is_contiguous: bool = False) -> Stored:
        is_dense = all(is_(size, 1) for size in shape[:-1]) and (not shape or is_(strides[-1], 1))
        data = self.data if is_(offset, 0) else self.data + offset
        return Stored(data, tuple(shape), tuple(strides), self.owner, is_dense or is_contiguous, is_view=True)

    def axes(self, order: Sequence[int]) -> Stored:
        return self.viewed([self.shape[at] for at in order], [self.strides[at] for at in order])

    def picked(self, axis: int, index: Amount) -> Stored:
        shape, strides = (each[:axis] + each[axis + 1 :] for each in (self.shape, self.strides))
        return self.viewed(shape, strides, times(index, self.strides[axis]), self.is_contiguous and axis == 0)

    def sliced(self, axis: int, start: Amount, count: Amount, step: int = 1) -> Stored:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, times(strides[axis], step)
        is_contiguous = self.is_contiguous and (axis, step) == (0, 1)
        return self.viewed(shape, strides, times(start, self.strides[axis]), is_contiguous)

    def reshaped(self, shape: Sizes) -> Stored:
        assert self.is_contiguous
        return replace(self, shape=tuple(shape), strides=strides_for(shape))

    def _start(self, at: Place) -> Pointer:
        offsets = [times(index, stride) for index, stride in zip(at, self.strides)]
        offsets = [each for each in offsets if not is_(each, 0)]
        return self.data + sum(offsets[1:], offsets[0]) if offsets else self.data

    def element(self, at: Place, span: Span | None = None) -> Val:
        return span.load(self._start(at), self.strides[-1]) if span and self.shape else self._start(at).load()

    def store(self, at: Place, span: Span | None, value: Val) -> None:
        if span is None:
            self._start(at).store(value)
        else:
            span.store(self._start(at), value, self.strides[-1])


@dataclass(frozen=True, eq=False)
class Computed:
    """It is fused into the one op that uses it. An element may be a scalar that stands for every lane."""

    dtype: DType
    shape: tuple[Amount, ...]
    element: Callable[[Place, Span | None], Val]
    # The blocks that it reads, and the bytes of its widest step.
    owners: frozenset[Owner] = frozenset()
    width: int = 0
    # Whether it costs nothing to compute again.
    is_free: bool = False


Item: TypeAlias = Stored | Computed


def filled(value: Val, shape: Sizes = ()) -> Computed:
    """With no shape, a scalar."""
    return Computed(
        value.dtype, tuple(shape), lambda at, span: value, width=value.dtype.itemsize, is_free=True
    )


def scalar_of(item: Item) -> Val:
    return item.element([0] * len(item.shape), None)


def computed_from(sources: Sequence[Item], dtype: DType, shape: Sizes, element: Any) -> Computed:
    owners = frozenset[Owner]().union(*(source.owners for source in sources))
    return Computed(dtype, tuple(shape), element, owners, max(dtype.itemsize, *(x.width for x in sources)))


def lanes_for(f: Function, size: Amount, width: int) -> int:
    lanes = f.cpu.vector_bytes // max(width, 4)
    return min(lanes, lanes_to_hold(size)) if isinstance(size, int) else lanes


def each_place(f: Function, shape: Sizes, lanes: int = 1) -> Iterator[tuple[Place, Span | None]]:
    """The body of a `for` over this is emitted inside the loops over a shape, once or twice."""
    with ExitStack() as loops:
        outer = shape if lanes == 1 else shape[:-1]
        at = [0 if is_(size, 1) else loops.enter_context(f.loop(0, size)) for size in outer]
        if len(outer) == len(shape):
            yield at, None
            return
        size = shape[-1]
        if isinstance(size, int) and size <= lanes:
            yield [*at, 0], Span(f.literal(0), lanes, f.lane_numbers(lanes) < size if size < lanes else None)
        else:
            yield from (([*at, span.column], span) for span in spans(f, f.literal(0), f.integer(size), lanes))
