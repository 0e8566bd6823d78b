"""Notices a run that is unrolling a long loop."""

from collections import Counter

from asyncflow.errors import Location
from asyncflow.frontend.trace.locations import NeedsConversion, trace_error

# A run is unrolling a loop once it has this many ops, of which one line has made so many.
MAX_OPS = 500
MAX_OPS_OF_A_LINE = 32


class TooLong(NeedsConversion):
    pass


class LengthWatch:
    def __init__(self, limit: int = MAX_OPS) -> None:
        self._left = limit
        self._lines: Counter[Location | None] = Counter()

    def __call__(self, location: Location | None) -> None:
        self._left -= 1
        self._lines[location] += 1
        if self._left < 0 and self._lines[location] > MAX_OPS_OF_A_LINE:
            raise trace_error("this loop is too long to unroll", TooLong)
