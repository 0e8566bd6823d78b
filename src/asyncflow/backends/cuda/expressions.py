"""Each elementwise op in CUDA C++. Edge cases follow NumPy."""

from collections.abc import Sequence

import numpy as np

from asyncflow.ir import DType
from asyncflow.loops.conditions import Declined
from asyncflow.loops.rules import rules_for

C_TYPES = {
    np.dtype(code): name
    for code, name in {
        "?": "bool", "f4": "float", "f8": "double",
        "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long",
        "u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned", "u8": "unsigned long long",
    }.items()
}  # fmt: skip

PRELUDE = """\
template <class To, class From> __device__ inline To same_bits(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

__device__ inline float nearest_bfloat16(float x) {
  const unsigned bits = same_bits<unsigned>(x);
  return x != x ? x : same_bits<float>((bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
}

// The threads of a row each bring a value, and all get the same total, combined in one fixed order.
template <class T, class F> __device__ inline T across_row(T x, F combine) {
  for (unsigned gap = (blockDim.x < 32 ? blockDim.x : 32) / 2; gap; gap /= 2) {
    T other = (T)__shfl_xor_sync(0xffffffffu, x, gap);
    x = threadIdx.x & gap ? combine(other, x) : combine(x, other);
  }
  if (blockDim.x > 32) {
    __shared__ T parts[32];
    unsigned warps = blockDim.x / 32, first = threadIdx.y * warps;
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[first + threadIdx.x / 32] = x;
    __syncthreads();
    x = parts[first];
    for (unsigned warp = 1; warp < warps; ++warp) x = combine(x, parts[first + warp]);
  }
  return x;
}
"""

_FROM_LIBRARY = {
    "arccos": "acos", "arccosh": "acosh", "arcsin": "asin", "arcsinh": "asinh", "arctan": "atan",
    "arctan2": "atan2", "arctanh": "atanh", "power": "pow", "absolute": "fabs",
    **{name: name for name in ["cbrt", "ceil", "copysign", "cos", "cosh", "erf", "erfc", "exp", "exp2"]},
    **{name: name for name in ["expm1", "fabs", "floor", "fmod", "hypot", "log", "log10", "log1p", "log2"]},
    **{name: name for name in ["rint", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"]},
}  # fmt: skip

# By op, then by the kinds of dtype that its last operand may have. Signed overflow is undefined in C++, so
# integers wrap in {U}, an unsigned type that is at least as wide as an int.
_TEMPLATES: dict[str, dict[str, str]] = {
    "add": {"f": "{0} + {1}", "iu": "({U}){0} + ({U}){1}", "b": "{0} || {1}"},
    "subtract": {"f": "{0} - {1}", "iu": "({U}){0} - ({U}){1}"},
    "multiply": {"f": "{0} * {1}", "iu": "({U}){0} * ({U}){1}", "b": "{0} && {1}"},
    "square": {"f": "{0} * {0}", "iu": "({U}){0} * ({U}){0}"},
    "negative": {"f": "-{0}", "iu": "0 - ({U}){0}"},
    "divide": {"f": "{0} / {1}"},
    "logaddexp": {"f": "({0} < {1} ? {1} : {0}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))"},
    **{name: {"f": "{0} * ({T})(3.141592653589793 / 180)"} for name in ["deg2rad", "radians"]},
    **{name: {"f": "{0} * (180 / ({T})3.141592653589793)"} for name in ["rad2deg", "degrees"]},
    "reciprocal": {"f": "1 / {0}"},
    "floor_divide": {
        "u": "{1} ? {0} / {1} : 0",
        "i": "{1} == 0 ? 0 : {1} == -1 ? 0 - ({U}){0} : {0} / {1} - ({0} % {1} != 0 && ({0} ^ {1}) < 0)",
    },
    "remainder": {
        "u": "{1} ? {0} % {1} : 0",
        "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1} + ({0} % {1} != 0 && ({0} ^ {1}) < 0 ? {1} : 0)",
    },
    "absolute": {"i": "{0} < 0 ? 0 - ({U}){0} : {0}", "u": "{0}"},
    "sign": {"if": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}", "u": "{0} != 0"},
    "maximum": {"biuf": "{0} > {1} || {0} != {0} ? {0} : {1}"},
    "minimum": {"biuf": "{0} < {1} || {0} != {0} ? {0} : {1}"},
    "fmax": {"biuf": "{0} >= {1} || {1} != {1} ? {0} : {1}"},
    "fmin": {"biuf": "{0} <= {1} || {1} != {1} ? {0} : {1}"},
    **{name: {"biu": "{0}"} for name in ["ceil", "floor", "trunc"]},
    "positive": {"iuf": "{0}"},
    "equal": {"biuf": "{0} == {1}"},
    "not_equal": {"biuf": "{0} != {1}"},
    "less": {"biuf": "{0} < {1}"},
    "less_equal": {"biuf": "{0} <= {1}"},
    "greater": {"biuf": "{0} > {1}"},
    "greater_equal": {"biuf": "{0} >= {1}"},
    "isnan": {"biuf": "{0} != {0}"},
    "isinf": {"f": "{0} == {0} && {0} - {0} != 0"},
    "isfinite": {"f": "{0} - {0} == 0"},
    "round_to_bfloat16": {"f": "nearest_bfloat16({0})"},
    "signbit": {"f": "same_bits<{U}>({0}) >> ({bits} - 1)"},
    "logical_and": {"biuf": "{0} && {1}"},
    "logical_or": {"biuf": "{0} || {1}"},
    "logical_xor": {"biuf": "!{0} != !{1}"},
    "logical_not": {"biuf": "!{0}"},
    "bitwise_and": {"biu": "{0} & {1}"},
    "bitwise_or": {"biu": "{0} | {1}"},
    "bitwise_xor": {"biu": "{0} ^ {1}"},
    "invert": {"b": "!{0}", "iu": "~{0}"},
    "left_shift": {"iu": "({U}){1} < {bits} ? ({U}){0} << {1} : 0"},
    "right_shift": {
        "i": "{0} >> (({U}){1} < {bits} ? {1} : {bits} - 1)",
        "u": "{1} < {bits} ? {0} >> {1} : 0",
    },
    "where": {"biuf": "{0} ? {1} : {2}"},
}
RULES = rules_for(
    {op: "".join(_TEMPLATES.get(op, "")) + "f" * (op in _FROM_LIBRARY) for op in _TEMPLATES | _FROM_LIBRARY}
)


def _template(op: str, dtype: DType) -> str | None:
    return next((text for kinds, text in _TEMPLATES.get(op, {}).items() if dtype.kind in kinds), None)


def expression(op: str, dtype: DType, operands: Sequence[tuple[str, DType]]) -> str:
    """An op's result of that dtype, from the names and dtypes of its operands."""
    names, last = [name for name, _ in operands], operands[-1][1]
    if op == "bitcast":
        return f"same_bits<{C_TYPES[dtype]}>({names[0]})"
    if op == "cast":
        return f"({C_TYPES[dtype]})({_convertible(names[0], last, dtype)})"
    if op in _FROM_LIBRARY and last.kind == "f":
        return f"{_FROM_LIBRARY[op]}{'f' * (last.itemsize == 4)}({', '.join(names)})"
    template = _template(op, last)
    if template is None or len({each for _, each in operands[op == "where" :]}) > 1:
        raise Declined(f"there is no CUDA code for {op} of {last}")
    wrapping = "unsigned long long" if last.itemsize == 8 else "unsigned"
    code = template.format(*names, T=C_TYPES[last], U=wrapping, bits=8 * last.itemsize)
    return f"({C_TYPES[dtype]})({code})"


def literal(dtype: DType, data: bytes) -> str:
    """By its bits, which is exact for every number."""
    bits = f"({C_TYPES[np.dtype(f'u{dtype.itemsize}')]}){int.from_bytes(data, 'little'):#x}ull"
    return f"same_bits<{C_TYPES[dtype]}>({bits})"


def _convertible(x: str, source: DType, target: DType) -> str:
    """A float outside an integer's range is undefined in C++. This gives what NumPy gives on x86-64."""
    if source.kind != "f" or target.kind not in "iu":
        return x
    bits, through = (32, "int") if target.itemsize < 4 or target == np.int32 else (64, "long long")
    limit, lowest = f"({C_TYPES[source]})0x1p{bits - 1}", f"({through})(1ull << {bits - 1})"
    signed = f"{x} > -{limit} && {x} < {limit} ? ({through}){x} : {lowest}"
    if target != np.uint64:
        return signed
    return (
        f"{x} >= {limit} ? ({x} < 2 * {limit} ? (unsigned long long){x} : 0) : (unsigned long long)({signed})"
    )
