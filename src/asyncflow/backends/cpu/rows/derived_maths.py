"""More functions for vectors, mostly built on `exp` and `log`, and conversions for float16."""

import math
from collections.abc import Callable
from functools import partial

from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.rows.maths import exp, expm1, from_c_library, log, polynomial
from asyncflow.ir import BOOL, INT64
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32

# π/2 in two parts. The first has 33 bits, so its product with a count of quarter turns is exact up to here.
_HALF_PI = 1.5707963267341256, 6.077100506506192e-11
_MAX_ANGLE = 2.0**20
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5)]
_COSINE = [(-1) ** n / math.factorial(2 * n) for n in range(6)]
# Enough terms for float32 and ten more bits, up to tan(π/8).
_ARCTANGENT = [(-1) ** n / (2 * n + 1) for n in range(12)]
_EXPONENT = 0x7F800000
# A float16's bits lie this far to the right of a float32's, and its exponent's bias is this much less.
_SHIFT, _BIAS = 13, 112


def log1p(x: Val) -> Val:
    rounded = x + 1
    lost = ((rounded > 0) & (rounded < math.inf)).choose((x - (rounded - 1)) / rounded, 0)
    return rounded.equals(1).choose(x, log(rounded) + lost)


def logaddexp(a: Val, b: Val) -> Val:
    gap = a.equals(b).choose(0, (a - b).intrinsic("fabs"))  # Two equal infinities have no gap either.
    return a.at_least(b) + log1p(exp(-gap))


def _sine(name: str, x: Val) -> Val:
    if x.dtype != FLOAT32:
        return from_c_library(name, x)
    is_near = x.intrinsic("fabs") < _MAX_ANGLE
    angle, rounder = x.to(FLOAT64), 1.5 * 2**23  # Adding this leaves no bits for a fraction.
    shifted = x.times_plus(2 / math.pi, rounder)
    quarters = (shifted - rounder).to(FLOAT64)
    r = quarters.times_plus(-_HALF_PI[1], quarters.times_plus(-_HALF_PI[0], angle)).to(FLOAT32)
    square, quadrant = r * r, shifted.viewed(INT32) + int(name == "cos")
    odd = (r * square).times_plus(polynomial(square, _SINE), r).intrinsic("copysign", r)
    value = (quadrant & 1).to(BOOL).choose(polynomial(square, _COSINE), odd)
    result = x.function.variable((quadrant & 2).to(BOOL).choose(-value, value))
    with x.function.when((~is_near).any()):
        result.value = is_near.choose(result.value, from_c_library(name, x))
    return x.like(result.value)


sin, cos = partial(_sine, "sin"), partial(_sine, "cos")


def _through_float64(name: str, formula: Callable[..., Val], *operands: Val) -> Val:
    """The spare bits absorb the formula's error, so that an exact case such as log10(1000) is exact."""
    if operands[0].dtype != FLOAT32:
        return from_c_library(name, *operands)
    return formula(*(operand.to(FLOAT64) for operand in operands)).to(FLOAT32)


def _power(x: Val, y: Val) -> Val:
    size = x.intrinsic("fabs")
    is_one = y.equals(0) | x.equals(1) | (size.equals(1) & y.equals(y))
    result = is_one.choose(1, exp(y * log(size)))
    is_whole = y.intrinsic("floor").equals(y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").differs(y * 0.5)
    result = is_odd.choose(result.intrinsic("copysign", x), result)
    return ((x < 0) & (size < math.inf) & ~is_whole).choose(math.nan, result)


def _sinh(x: Val) -> Val:
    grown = expm1(x.intrinsic("fabs").at_most(100))
    return ((grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)


def _cosh(x: Val) -> Val:
    grown = exp(x)
    return (grown + 1 / grown) * 0.5


def _angle(y: Val, x: Val) -> Val:
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = rise > run
    small, large = is_steep.choose(run, rise), is_steep.choose(rise, run)
    # Past π/8, the angle is measured from π/4. Two zeros or two infinities have no ratio.
    is_wide = (small > large * math.tan(math.pi / 8)) | small.equals(math.inf)
    ratio = is_wide.choose(small - large, small) / is_wide.choose(small + large, large)
    ratio = small.equals(large).choose(0, ratio)
    angle = ratio.times_plus(polynomial(ratio * ratio, _ARCTANGENT), is_wide.choose(x.like(math.pi / 4), 0))
    angle = is_steep.choose(math.pi / 2 - angle, angle)
    return (x.viewed(INT64) < 0).choose(math.pi - angle, angle).intrinsic("copysign", y)


def _other_side(x: Val) -> Val:
    """Of a right triangle whose longest side is 1."""
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def _hypot(x: Val, y: Val) -> Val:
    across, up = x * x, y * y
    return (across.equals(math.inf) | up.equals(math.inf)).choose(math.inf, (across + up).intrinsic("sqrt"))


arctan2 = partial(_through_float64, "atan2", _angle)
arctan = partial(_through_float64, "atan", lambda x: _angle(x, x.like(1)))
arcsin = partial(_through_float64, "asin", lambda x: _angle(x, _other_side(x)))
arccos = partial(_through_float64, "acos", lambda x: _angle(_other_side(x), x))
hypot = partial(_through_float64, "hypot", _hypot)
power = partial(_through_float64, "pow", _power)
exp2 = partial(_through_float64, "exp2", lambda x: exp(x * math.log(2)))
log2 = partial(_through_float64, "log2", lambda x: log(x) * (1 / math.log(2)))
log10 = partial(_through_float64, "log10", lambda x: log(x) * (1 / math.log(10)))
sinh = partial(_through_float64, "sinh", _sinh)
cosh = partial(_through_float64, "cosh", _cosh)


def from_half(bits: Val) -> Val:
    """From int16 bits. Not all processors have instructions for these."""
    wide = bits.to(INT32)
    size = (((wide & 0x7FFF) << _SHIFT).viewed(FLOAT32) * 2.0**_BIAS).viewed(INT32)
    size = (wide & 0x7C00).equals(0x7C00).choose(size | _EXPONENT, size)  # Infinity or NaN.
    return (size | (wide & -(2**31))).viewed(FLOAT32)


def to_half(x: Val) -> Val:
    """To int16 bits, from a number that has been rounded."""
    bits = (x * 2.0**-_BIAS).viewed(INT32)
    return ((bits >> _SHIFT & 0x7FFF) | (bits >> 16 & 0x8000)).to(INT16)


def round_to_half(x: Val) -> Val:
    size = x.intrinsic("fabs").at_most(2.0**16)
    # Adding this leaves only the bits that a float16 has.
    rounder = (size.viewed(INT32) & _EXPONENT).viewed(FLOAT32).at_least(2.0**-14) * 2.0**_SHIFT
    # The first product overflows just where a float16 does.
    return (((size + rounder) - rounder) * 2.0**_BIAS * 2.0**-_BIAS).intrinsic("copysign", x)
