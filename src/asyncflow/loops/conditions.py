"""Where a call's sizes come from, and what they must satisfy. They are checked before any kernel runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from asyncflow.ir import Dim, Size, Value, dims

# What each size comes to, in one call.
Measure = Callable[[Size], int]
# Sizes that a lowering takes to have these values.
Assumed = frozenset[tuple[Dim, int]]


class Declined(Exception):
    """These ops can't be compiled, whatever their inputs."""


class Given(NamedTuple):
    """A symbol for the size of an input's axis, or for an element of an input that holds sizes."""

    symbol: Dim
    input: int
    position: int
    is_element: bool


class Required(NamedTuple):
    smaller: Size
    larger: Size
    is_equal: bool


class Conditions:
    def __init__(self) -> None:
        # In order, so an input's elements are read only once its shape has been checked.
        self.steps: dict[Given | Required, None] = {}

    def symbol_for(self, input: int, position: int, is_element: bool) -> Dim:
        # Named by number, so that the same ops give the same kernels every time.
        symbol = dims.symbol(f"n{len(self.steps):04}")
        self.steps[Given(symbol, input, position, is_element)] = None
        return symbol

    def require_equal(self, a: Size, b: Size) -> None:
        if a != b:
            self._require(Required(a, b, is_equal=True))

    def require_at_most(self, a: Size, b: Size) -> None:
        if isinstance(a, Dim) or isinstance(b, Dim) or a > b:
            self._require(Required(a, b, is_equal=False))

    def _require(self, step: Required) -> None:
        if not isinstance(step.smaller, Dim) and not isinstance(step.larger, Dim):
            raise Declined(f"sizes {step.smaller} and {step.larger} don't fit")
        self.steps[step] = None

    def met_by(self, inputs: Sequence[Any]) -> Measure | None:
        """The sizes of a call, or None unless they meet every condition."""
        symbols: dict[Dim, Size] = {}

        @cache
        def measure(size: Size) -> int:
            if not isinstance(number := dims.substitute(size, symbols), int):
                raise Declined("a size depends on data")
            return number

        for step in self.steps:
            if isinstance(step, Given):
                given = inputs[step.input]
                symbols[step.symbol] = int((given.flat if step.is_element else given.shape)[step.position])
            elif (gap := measure(step.larger) - measure(step.smaller)) < 0 or (gap and step.is_equal):
                return None
        return measure


def free_sizes(declared: Sequence[Value], inputs: Sequence[Any]) -> Iterator[tuple[Dim, int]]:
    """Each of the inputs' sizes that is known only at run time, with its value in this call."""
    for value, given in zip(declared, inputs):
        pairs = [*zip(value.shape, np.shape(given))]
        pairs += [] if value.sizes is None else zip(value.sizes.flat, np.ravel(given).tolist())
        yield from ((size, int(actual)) for size, actual in pairs if isinstance(size, Dim))


def ones_among(declared: Sequence[Value], inputs: Sequence[Any]) -> Assumed:
    """A general lowering supposes that no free size is stretched by broadcasting. These might be."""
    return frozenset(pair for pair in free_sizes(declared, inputs) if pair[1] == 1)
