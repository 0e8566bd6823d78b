"""Conversions for float16, which kernels hold as float32. Not all processors have instructions for them."""

from asyncflow.backends.cpu.llvm.values import FLOAT32, INT16, INT32, Val

_EXPONENT = 0x7F800000
# A float16's bits lie this far to the right of a float32's, and its exponent's bias is this much less.
_SHIFT, _BIAS = 13, 112


def from_half(bits: Val) -> Val:
    """From int16 bits."""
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
