"""What each elementwise op does to generated values. Edge cases follow NumPy."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cpu.llvm import bfloat16
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.rows import maths
from asyncflow.ir import BOOL, INT64, DType
from asyncflow.ir.dtypes import INT32, UINT64


class Operation(NamedTuple):
    kinds: str  # The kinds of dtype that its last operand may have.
    emit: Callable[..., Val]
    work: int = 1


def _is_float(x: Val) -> bool:
    return x.dtype.kind == "f"


def _add(a: Val, b: Val) -> Val:
    return a | b if a.dtype == BOOL else a + b


def _multiply(a: Val, b: Val) -> Val:
    return a & b if a.dtype == BOOL else a * b


def _maximum(a: Val, b: Val) -> Val:
    return b.differs(b).choose(b, a.at_least(b))


def _minimum(a: Val, b: Val) -> Val:
    return b.differs(b).choose(b, a.at_most(b))


def _absolute(x: Val) -> Val:
    return x.intrinsic("fabs") if _is_float(x) else (x < 0).choose(-x, x)


def _sign(x: Val) -> Val:
    return (x > 0).choose(1, (x < 0).choose(-1, x.equals(0).choose(0, x)))


def _rounded(name: str, x: Val) -> Val:
    return x.intrinsic(name) if _is_float(x) else x


def _divide_integers(a: Val, b: Val) -> tuple[Val, Val]:
    """The floored quotient and remainder. A zero divisor gives zeros, and overflow wraps around."""
    if a.dtype.kind == "u":
        divisor = b.at_least(1)
        return b.equals(0).choose(0, a // divisor), a % divisor
    trapping = b.equals(0) | b.equals(-1)
    divisor = trapping.choose(1, b)
    quotient, rest = a.binary("sdiv", divisor), a.binary("srem", divisor)
    inexact = rest.differs(0) & ((rest ^ divisor) < 0)
    return trapping.choose(a * b, quotient - inexact.to(a.dtype)), inexact.choose(rest + divisor, rest)


def floor_divide(a: Val, b: Val) -> Val:
    return _divide_integers(a, b)[0]


def _too_far(x: Val, count: Val) -> Val:
    return count.binary("icmp uge", x.dtype.itemsize * 8, BOOL)


def _right_shift(x: Val, count: Val) -> Val:
    return _too_far(x, count).choose((x < 0).choose(x.like(-1), 0), x >> count)


def _high_product(bits: int, x: Val, multiplier: Val) -> Val:
    """`(x * multiplier + 2**30) >> bits` of int32, in 64 bits."""
    lanes = max(x.lanes, multiplier.lanes)
    if lanes == 1 or not x.function.cpu.is_x86:
        return ((x.to(INT64) * multiplier.to(INT64) + 2**30) >> bits).to(INT32)
    # x86 multiplies the even lanes into 64 bits where they lie, which saves widening and narrowing them.
    a, b = x.spread(lanes).viewed(INT64), multiplier.spread(lanes).viewed(INT64)
    products = (a << 32 >> 32) * (b << 32 >> 32), (a >> 32) * (b >> 32)
    even, odd = ((product + 2**30 << 32 - bits).viewed(INT32) for product in products)
    return even.shuffle([(lane | 1) + lane % 2 * lanes for lane in range(lanes)], odd)


def cast(x: Val, dtype: DType) -> Val:
    """NumPy leaves a float outside an integer's range to the processor, and so does this."""
    if not _is_float(x) or dtype.kind not in "iu":
        return x.to(dtype)
    if dtype == UINT64:
        return (x >= 2.0**63).choose(cast(x - 2.0**63, INT64) ^ -(2**63), cast(x, INT64)).to(dtype)
    if dtype not in (INT32, INT64):
        return cast(x, INT32 if dtype.itemsize < 4 else INT64).to(dtype)
    if not x.function.cpu.is_x86:
        suffix = x.function.literal(0, dtype, x.lanes).suffix
        return x.function.call(f"llvm.fptosi.sat.{suffix}.{x.suffix}", x, returns=dtype, lanes=x.lanes)
    limit = 1 << (dtype.itemsize * 8 - 1)
    return (x.intrinsic("fabs") < limit).choose(x.to(dtype), -limit)


_C_NAMES = {
    "arccosh": "acosh", "arcsinh": "asinh", "arctanh": "atanh",
    **{name: name for name in ["cbrt", "erfc", "fmod", "tan"]},
}  # fmt: skip
_DERIVED = [
    "arccos", "arcsin", "arctan", "arctan2", "cos", "cosh", "exp2", "hypot", "log10", "log1p", "log2",
    "logaddexp", "power", "sin", "sinh",
]  # fmt: skip

OPERATIONS: dict[str, Operation] = {
    "add": Operation("biuf", _add),
    "subtract": Operation("iuf", operator.sub),
    "multiply": Operation("biuf", _multiply),
    "divide": Operation("f", operator.truediv, 4),
    "floor_divide": Operation("iu", floor_divide, 30),
    "remainder": Operation("iu", lambda a, b: _divide_integers(a, b)[1], 30),
    "negative": Operation("iuf", operator.neg),
    "positive": Operation("iuf", lambda x: x),
    "absolute": Operation("iuf", _absolute),
    "fabs": Operation("f", _absolute),
    "sign": Operation("iuf", _sign),
    "copysign": Operation("f", lambda a, b: a.intrinsic("copysign", b)),
    "square": Operation("iuf", lambda x: x * x),
    "sqrt": Operation("f", lambda x: x.intrinsic("sqrt"), 6),
    "reciprocal": Operation("f", lambda x: 1 / x, 4),
    "maximum": Operation("biuf", _maximum),
    "minimum": Operation("biuf", _minimum),
    "fmax": Operation("biuf", lambda a, b: a.differs(a).choose(b, a.at_least(b))),
    "fmin": Operation("biuf", lambda a, b: a.differs(a).choose(b, a.at_most(b))),
    "floor": Operation("biuf", partial(_rounded, "floor")),
    "ceil": Operation("biuf", partial(_rounded, "ceil")),
    "trunc": Operation("biuf", partial(_rounded, "trunc")),
    "rint": Operation("f", partial(_rounded, "roundeven")),
    "exp": Operation("f", maths.exp, 12),
    "expm1": Operation("f", maths.expm1, 12),
    "log": Operation("f", maths.log, 16),
    "tanh": Operation("f", maths.tanh, 12),
    "erf": Operation("f", maths.erf, 12),
    "equal": Operation("biuf", Val.equals),
    "not_equal": Operation("biuf", Val.differs),
    "less": Operation("biuf", operator.lt),
    "less_equal": Operation("biuf", operator.le),
    "greater": Operation("biuf", operator.gt),
    "greater_equal": Operation("biuf", operator.ge),
    "isnan": Operation("biuf", lambda x: x.differs(x)),
    "isinf": Operation("f", lambda x: _absolute(x).equals(math.inf)),
    "isfinite": Operation("f", lambda x: _absolute(x) < math.inf),
    "signbit": Operation("f", lambda x: x.viewed(np.dtype(f"i{x.dtype.itemsize}")) < 0),
    "logical_and": Operation("biuf", lambda a, b: a.to(BOOL) & b.to(BOOL)),
    "logical_or": Operation("biuf", lambda a, b: a.to(BOOL) | b.to(BOOL)),
    "logical_xor": Operation("biuf", lambda a, b: a.to(BOOL) ^ b.to(BOOL)),
    "logical_not": Operation("biuf", lambda x: x.equals(0)),
    "bitwise_and": Operation("biu", operator.and_),
    "bitwise_or": Operation("biu", operator.or_),
    "bitwise_xor": Operation("biu", operator.xor),
    "invert": Operation("biu", operator.invert),
    "left_shift": Operation("iu", lambda x, count: _too_far(x, count).choose(0, x << count)),
    "right_shift": Operation("iu", _right_shift),
    "round_to_bfloat16": Operation("f", bfloat16.rounded, 2),
    # These are steps of the lowering, and not ops.
    "to_bfloat16": Operation("f", bfloat16.bits_of, 2),
    "high_product": Operation("i", partial(_high_product, 31), 8),
    "upper_product": Operation("i", partial(_high_product, 32), 6),
    "short_right_shift": Operation("i", operator.rshift),  # By fewer bits than there are.
    "from_half": Operation("i", maths.from_half, 4),
    "to_half": Operation("f", maths.to_half, 4),
    "round_to_half": Operation("f", maths.round_to_half, 4),
    "where": Operation("biuf", Val.choose),
    **dict.fromkeys(["deg2rad", "radians"], Operation("f", lambda x: x * (math.pi / 180))),
    **dict.fromkeys(["rad2deg", "degrees"], Operation("f", lambda x: x * (x.like(180) / math.pi))),
    **{name: Operation("f", getattr(maths, name), 40) for name in _DERIVED},
    **{name: Operation("f", partial(maths.from_c_library, c_name), 100) for name, c_name in _C_NAMES.items()},
}


def across_lanes(operation: str, vector: Val) -> Val:
    """A vector's lanes, combined by that operation."""
    total, combine = vector, OPERATIONS[operation].emit
    # One look for a NaN takes less time than one at each step.
    is_extreme = _is_float(vector) and operation in ("maximum", "minimum")
    if is_extreme:
        combine = Val.at_least if operation == "maximum" else Val.at_most
    while total.lanes > 1:
        half = total.lanes // 2
        total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
    return vector.differs(vector).any().choose(math.nan, total) if is_extreme else total
