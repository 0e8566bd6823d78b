"""Exponentials, reciprocals and roots in fixed point, with the rounding of LiteRT's reference kernels.

A number is an int64 array, traced or not, that stands for a word of 16 or 32 bits. A word with `n` whole bits
spans [-2**n, 2**n), and the product of two has the sum of their whole bits. Each function follows the same
series or Newton's iteration as the kernels do, because a last bit grows into whole steps in later layers.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from asyncflow.importers.tflite.quantisation import shift_right
from asyncflow.ir import Array
from asyncflow.ir.dtypes import frozen


@dataclass(frozen=True)
class Words:
    bits: int

    @property
    def largest(self) -> int:
        """It also stands for 1, in a word with no whole bits."""
        return int(2 ** (self.bits - 1) - 1)

    def constant(self, value: float, whole: int) -> int:
        """A 16-bit one is rounded from the 32-bit one."""
        wide = np.int64(round(value * 2 ** (31 - whole)))
        return int(shift_right(wide, 32 - self.bits))

    def saturated(self, x: Any) -> Any:
        return np.clip(x, -self.largest - 1, self.largest)

    def times(self, a: Any, b: Any) -> Any:
        return (a * b + (1 << self.bits - 2)) >> self.bits - 1

    def doubled(self, x: Any, count: int) -> Any:
        """`x * 2**count`: the same value in a word of `count` fewer whole bits."""
        return self.saturated(x << count) if count > 0 else shift_right(x, -count)

    def exp(self, x: Any, whole: int) -> Any:
        """For `x <= 0`. A series gives the last quarter, and each higher bit is one more factor."""
        fraction = self.bits - 1 - whole
        quarter = 1 << fraction - 2
        last = (x & quarter - 1) - quarter
        result, rest = self._exp_of_quarter(self.doubled(last, whole)), last - x
        for power in range(-2, min(whole, 5)):
            factor = self.constant(math.exp(-(2.0**power)), 0)
            result = np.where(rest & 1 << fraction + power, self.times(result, factor), result)
        result = np.where(x < -32 << fraction, 0, result)
        return np.where(x == 0, self.largest, result)

    def _exp_of_quarter(self, x: Any) -> Any:
        """Taylor's series about -1/8, to the fourth power."""
        x = x + self.constant(1 / 8, 0)
        square = self.times(x, x)
        high = shift_right(self.times(square, square), 2) + self.times(square, x)
        series = x + shift_right(self.times(high, self.constant(1 / 3, 0)) + square, 1)
        centre = self.constant(math.exp(-1 / 8), 0)
        return self.saturated(centre + self.times(centre, series))

    def _two_over_one_plus(self, x: Any) -> Any:
        """For `x` in [0, 1]. The result has two whole bits."""
        half = (x + self.largest + 1) >> 1
        guess = self.constant(48 / 17, 2) + self.times(half, self.constant(-32 / 17, 2))
        for _ in range(3):
            error = self.constant(1, 2) - self.times(half, guess)
            guess = guess + self.doubled(self.times(guess, error), 2)
        return guess

    def one_over_one_plus(self, x: Any) -> Any:
        return self.doubled(self._two_over_one_plus(x), 1)

    def logistic(self, x: Any, whole: int) -> Any:
        upper = self.one_over_one_plus(self.exp(-np.abs(x), whole))
        return np.where(x == 0, self.constant(0.5, 0), np.where(x > 0, upper, self.largest - upper))

    def tanh(self, x: Any, whole: int) -> Any:
        ratio = self._two_over_one_plus(self.exp(-np.abs(x), whole + 1))
        return np.sign(x) * self.doubled(ratio - self.constant(1, 2), 2)


SHORT, LONG = Words(16), Words(32)


@cache
def curve_table(curve: str, whole: int) -> Array:
    """The "logistic" or the "tanh" of every 16-bit word, from the lowest."""
    return frozen(getattr(SHORT, curve)(np.arange(-(2**15), 2**15), whole).astype(np.int16))


def bit_length(x: Any) -> Any:
    """Of positive numbers below 2**32. Adding a half keeps the logarithm clear of whole numbers."""
    return np.log2(x.astype(np.float64) + 0.5).astype(np.int64) + 1


def inverse_root(x: Any) -> tuple[Any, Any]:
    """The multiplier and the shift, as `quantisation.multiply` takes them, of `1 / sqrt(max(x, 1))`."""
    is_least, x = x <= 1, np.maximum(x, 2)
    # Pairs of bits move until it lies in [2**27, 2**29).
    pairs = (29 - bit_length(x)) >> 1
    half = shift_right((x << 2 * (pairs + 1)) >> 3, 1)
    guess = np.int64(LONG.constant(1, 3))
    for _ in range(5):
        cube = LONG.doubled(LONG.times(LONG.times(guess, guess), guess), 6)
        guess = LONG.doubled(LONG.times(LONG.constant(1.5, 3), guess) - LONG.times(half, cube), 3)
    multiplier, shift = LONG.times(guess, LONG.constant(math.sqrt(0.5), 0)), pairs - 11
    multiplier, shift = multiplier << np.maximum(shift, 0), np.minimum(shift, 0)
    return np.where(is_least, LONG.largest, multiplier), np.where(is_least, 0, shift)
