"""`exp`, `expm1`, `log`, `tanh` and `erf` for vectors. A lane's result doesn't depend on the vector's width.

The float32 coefficients are minimax fits for relative error; the float64 ones are Taylor series.
"""

import math
from collections.abc import Sequence

import numpy as np

from asyncflow.backends.cpu.llvm.values import Operand, Val
from asyncflow.ir import DType
from asyncflow.ir.dtypes import FLOAT32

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
    if x.function.cpu.has("avx512f") and x.lanes * x.dtype.itemsize >= 64:
        return _times_power_of_two(fractional, n)
    # 2ⁿ in two factors, so that results overflow and become subnormal just where they should.
    half = exponent >> 1
    first, second = ((part << fraction).viewed(x.dtype) for part in (half, exponent - half))
    return fractional * first * second


def _times_power_of_two(x: Val, n: Val) -> Val:
    """By AVX-512's instruction, a register at a time."""
    if x.lanes * x.dtype.itemsize > 64:
        low, high = (
            _times_power_of_two(x.shuffle(half), n.shuffle(half))
            for half in (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
        )
        return low.shuffle(range(x.lanes), high)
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
