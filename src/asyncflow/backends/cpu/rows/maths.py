"""Maths functions and float16 conversions for vectors. A lane's result doesn't depend on the vector's width.

The float32 coefficients are minimax fits for relative error; the float64 ones are Taylor series.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from asyncflow.backends.cpu.llvm.values import Operand, Val
from asyncflow.ir import BOOL, INT64, DType
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32

# (exp(r) - 1 - r) / r², for |r| <= ln(2) / 2, by item size.
_EXP = {
    4: [0.499999934, 0.166665205, 0.0416683899, 0.00836873597, 0.00138145594],
    8: [1 / math.factorial(n) for n in range(2, 14)],
}
# ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
# Numerator and denominator in x², and the |x| from which they aren't used.
_TANH = (
    [1.0, 0.133839802, 0.00349899595, 2.06612607e-05, 1.34198198e-08],
    [1.0, 0.467173016, 0.0258902059, 0.000329103817, 7.80472839e-07],
    9.0,
)
_ERF = (
    [1.12837917, 0.189160427, 0.0526018157, 0.00371657769, 0.000284564235, 2.07041004e-06],
    [1.0, 0.500972033, 0.113610122, 0.0148710517, 0.0011520607, 3.82844195e-05],
    2.4,
)
# From there on, erfc is this cubic to the 16th power. GELU takes 1 + erf, which needs the last bit.
_ERFC_ROOT = [1.0016636, -0.0589625584, -0.0568089168, 0.00734056845]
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


def polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _layout(x: Val) -> tuple[DType, int, int]:
    """The integer type of the same width, the bits of the fraction, and the exponent's bias."""
    info = np.finfo(x.dtype)
    return np.dtype(f"u{x.dtype.itemsize}"), int(info.nmant), int(info.maxexp) - 1


def _reduce_exponent(x: Val, offset: int) -> tuple[Val, Val, Val]:
    """`r`, `n`, and `n + offset` in the low bits of an integer, where `x = n ln(2) + r`."""
    bits, fraction, _ = _layout(x)
    high, low = _LN2[x.dtype.itemsize]
    rounder = 1.5 * 2**fraction + offset  # Adding this leaves no bits for a fraction.
    shifted = x.times_plus(1 / math.log(2), rounder)
    n = shifted - rounder
    return n.times_plus(-low, n.times_plus(-high, x)), n, shifted.viewed(bits)


def exp(x: Val) -> Val:
    _, fraction, bias = _layout(x)
    x = x.at_least(-2 * bias * math.log(2)).at_most((bias + 2) * math.log(2))
    r, n, exponent = _reduce_exponent(x, 2 * bias)
    fractional = polynomial(r, [1, 1, *_EXP[x.dtype.itemsize]])
    if x.function.cpu.has("avx512f") and x.lanes * x.dtype.itemsize >= x.function.cpu.vector_bytes == 64:
        return fractional.by_register(_times_power_of_two, n)
    # 2ⁿ in two factors, so that results overflow and become subnormal just where they should.
    half = exponent >> 1
    first, second = ((part << fraction).viewed(x.dtype) for part in (half, exponent - half))
    return fractional * first * second


def _times_power_of_two(x: Val, n: Val) -> Val:
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == FLOAT32 else 'pd'}.512"
    all_lanes, current_rounding = f"i{x.lanes} -1", "i32 4"
    return x.function.call(name, x, n, x, all_lanes, current_rounding, returns=x.dtype, lanes=x.lanes)


def expm1(x: Val) -> Val:
    _, fraction, bias = _layout(x)
    r, _, exponent = _reduce_exponent(x.at_least(-50).at_most((bias + 1.4) * math.log(2)), bias - 1)
    half_scale = (exponent << fraction).viewed(x.dtype)  # 2ⁿ itself may overflow where the result doesn't.
    grown = (r * r).times_plus(polynomial(r, _EXP[x.dtype.itemsize]), r)
    return (x.intrinsic("fabs") < 2.0**-60).choose(x, half_scale.times_plus(grown, half_scale - 0.5) * 2)


def log(x: Val) -> Val:
    bits, fraction, bias = _layout(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    pattern = subnormal.choose(x * 2.0**fraction, x).viewed(bits)
    # x = 2ⁿ (1 + f), with 1 + f between √½ and √2.
    root_half = int(np.array(math.sqrt(0.5), x.dtype).view(bits))
    pattern += (bias << fraction) - root_half
    n = (pattern >> fraction).to(np.dtype(np.int32)).to(x.dtype) - subnormal.choose(
        x.like(bias + fraction), bias
    )
    f = ((pattern & (2**fraction - 1)) + root_half).viewed(x.dtype) - 1
    # log(1 + f) = 2 atanh(s) = f - s (f - rest).
    s = f / (f + 2)
    terms = 4 if x.dtype == FLOAT32 else 10
    rest = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    high, low = _LN2[x.dtype.itemsize]
    result = n.times_plus(high, f - s.times_plus(f - rest, n * -low))
    special = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def _odd_rational(
    x: Val, above: Sequence[float], below: Sequence[float], limit: float, beyond: Operand = 1
) -> Val:
    """A function that levels off at ±1 and never passes it. From `limit` on, its size is `beyond`."""
    size = x.intrinsic("fabs")
    square = size * size
    ratio = size * polynomial(square, above) / polynomial(square, below)
    return (size >= limit).choose(beyond, ratio.at_most(1)).intrinsic("copysign", x)


def tanh(x: Val) -> Val:
    if x.dtype == FLOAT32:
        return _odd_rational(x, *_TANH)
    grown = expm1(x.intrinsic("fabs").at_most(20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erf(x: Val) -> Val:
    if x.dtype != FLOAT32:
        return from_c_library("erf", x)
    tail = polynomial(x.intrinsic("fabs").at_most(4.5), _ERFC_ROOT)
    for _ in range(4):
        tail *= tail
    return _odd_rational(x, *_ERF, beyond=1 - tail)


def from_c_library(name: str, *operands: Val) -> Val:
    """Calls the function for one lane after another."""
    f, dtype, lanes = operands[0].function, operands[0].dtype, max(operand.lanes for operand in operands)
    places = [f.array(lanes, dtype) for _ in operands]
    for place, operand in zip(places, operands):
        place.store(operand.spread(lanes))
    with f.loop(0, lanes) as lane:
        places[0][lane] = f.call(
            name + "f" * (dtype == FLOAT32), *(place[lane] for place in places), returns=dtype
        )
    return places[0].load(lanes)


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
