"""Loops along a row by whole vectors. The last is masked, so nothing outside an array is touched."""

from collections.abc import Iterator
from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import Function
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.ir.dtypes import BOOL, INT32


class Span(NamedTuple):
    """The columns that one pass of a loop covers."""

    column: Val
    lanes: int
    mask: Val | None = None  # At the end of a row: which lanes are inside it.
    inside: int | None = None  # How many those are, if that is known now.

    @property
    def active(self) -> Val:
        """Which lanes are inside the row."""
        return self.column.function.literal(True, BOOL, self.lanes) if self.mask is None else self.mask

    def any(self, condition: Val) -> Val:
        """Whether it holds inside the row. A scalar stands for every lane."""
        return (condition & self.active if condition.lanes > 1 else condition).any()

    def offsets(self, step: Val | int) -> Val:
        return self.column.function.lane_numbers(self.lanes) * step

    def load(self, first: Pointer, step: Val | int = 1) -> Val:
        """Elements that lie that far apart. With a step of 0, a scalar."""
        if step == 0 or self.lanes == 1:
            return first.load()
        return (
            first.load(self.lanes, self.mask) if step == 1 else first.gather(self.offsets(step), self.active)
        )

    def store(self, first: Pointer, value: Val, step: Val | int = 1) -> None:
        value = value.spread(self.lanes)
        if self.lanes == 1:
            first.store(value)
        elif step != 1:
            first.scatter(self.offsets(step), value, self.active)
        elif self.inside is not None:
            first.store(value.shuffle(range(self.inside)))  # Masked stores are slow on some processors.
        else:
            first.store(value, self.mask)


def spans(f: Function, first: Val, last: Val, lanes: int) -> Iterator[Span]:
    """The body of a `for` over this is emitted for whole vectors, and for the columns that are left."""
    whole = last - (last - first) % lanes
    with f.loop(first, whole, lanes) as column:
        yield Span(column, lanes)
    if lanes > 1:
        with f.when(whole < last):
            yield last_span(whole, last - whole, lanes)


def lanes_to_hold(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def last_span(column: Val, inside: Val | int, lanes: int) -> Span:
    """The span for the columns left over after a row's whole vectors."""
    f = column.function
    if isinstance(inside, Val):
        return Span(column, lanes, f.lane_numbers(lanes, INT32) < inside.to(INT32))
    if (lanes := lanes_to_hold(inside)) == inside:
        return Span(column, lanes)
    return Span(column, lanes, f.lane_numbers(lanes) < inside, inside)
