"""How a block was left, which may depend on traced values."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow.frontend.trace.tracer import weakened


class Way(enum.IntEnum):
    ONWARD = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3
    # A loop's own `break`, while its `else` runs: a `break` there is that of the loop outside.
    BROKEN = 4


@dataclass(frozen=True, eq=False)
class Exit:
    # A traced number, if there is more than one possible way.
    way: Any
    possible: frozenset[Way]

    def within(self, possible: frozenset[Way]) -> "Exit":
        return SURELY[min(possible)] if len(possible) == 1 else Exit(self.way, possible)

    def renamed(self, old: Way, new: Way) -> "Exit":
        if old not in self.possible:
            return self
        possible = self.possible - {old} | {new}
        if len(possible) == 1:
            return SURELY[new]
        return Exit(weakened(np.where(self.way == int(old), int(new), self.way)), possible)


SURELY = {way: Exit(int(way), frozenset([way])) for way in Way}
