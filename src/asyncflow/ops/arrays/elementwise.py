"""Ops that work element by element, with NumPy's broadcasting. Each ufunc is the op of its name.

Operands must already have the dtypes of one of the ufunc's loops: promotion is the tracer's job.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from asyncflow.ir import BOOL, STRING, Array, Dim, DType, Size, TensorType, Value, dims
from asyncflow.ir.dtypes import as_dtype, dtype_name, is_float
from asyncflow.ops.registry import OpDef, Trait, define
from asyncflow.ops.rules import (
    broadcast_rows,
    broadcast_shapes,
    contents,
    require,
    same_dtype,
    same_gradient,
    zero_gradient,
)

_UFUNC_NAMES = """
    absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_count bitwise_or
    bitwise_xor cbrt ceil conjugate copysign cos cosh deg2rad degrees divide divmod equal exp exp2 expm1 fabs
    float_power floor floor_divide fmax fmin fmod frexp gcd greater greater_equal heaviside hypot invert
    isfinite isinf isnan lcm ldexp left_shift less less_equal log log10 log1p log2 logaddexp logaddexp2
    logical_and logical_not logical_or logical_xor maximum minimum modf multiply negative nextafter not_equal
    positive power rad2deg radians reciprocal remainder right_shift rint sign signbit sin sinh spacing sqrt
    square subtract tan tanh trunc
"""
COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def _at_least(a: Size, b: Size) -> int | None:
    return 1 if dims.is_nonnegative(a - b) else 0 if dims.is_nonnegative(b - a - 1) else None


def _equal(a: Size, b: Size) -> int | None:
    return 1 if a == b else 0 if 0 in (_at_least(a, b), _at_least(b, a)) else None


def _negated(truth: int | None) -> int | None:
    return None if truth is None else 1 - truth


# What the ufuncs that turn up in shape arithmetic do to one element. Booleans are 0 and 1.
_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "floor_divide": lambda a, b: None if b == 0 else a // b,
    "remainder": lambda a, b: a % b if _equal(b, 0) == 0 else None,
    "absolute": lambda a: dims.maximum(a, -a),
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "equal": _equal,
    "not_equal": lambda a, b: _negated(_equal(a, b)),
    "greater_equal": _at_least,
    "less_equal": lambda a, b: _at_least(b, a),
    "greater": lambda a, b: _at_least(a, b + 1),
    "less": lambda a, b: _at_least(b, a + 1),
}


def _power_gradient(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    # The guards keep 0 * inf out of the derivatives of `0 ** 0` and `0 ** b`.
    return (
        lambda: g * b * a ** np.where((b == 0) & (a == 0), b, b - 1),
        lambda: g * y * np.log(np.where(a == 0, 1, a)),
    )


def _chosen_gradient(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """For a result that is one of the operands. A tie is shared, and a NaN hands `g` to both."""
    share = np.where(a == b, g * 0.5, g)
    return np.where((y == b) & (y != a), 0, share), np.where((y == a) & (y != b), 0, share)


def _absolute_gradient(g: Any, y: Any, x: Any) -> Any:
    return g * np.conjugate(x) / np.where(y == 0, 1, y) if x.dtype.kind == "c" else g * np.sign(x)


_STEP_FUNCTIONS = ("ceil", "floor", "floor_divide", "rint", "spacing", "trunc")
_GRADIENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_STEP_FUNCTIONS, zero_gradient),
    **dict.fromkeys(("absolute", "fabs"), _absolute_gradient),
    **dict.fromkeys(("deg2rad", "radians"), lambda g, y, x: g * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda g, y, x: g * (180 / math.pi)),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _chosen_gradient),
    **dict.fromkeys(("power", "float_power"), _power_gradient),
    **dict.fromkeys(("remainder", "fmod"), lambda g, y, a, b: (g, -g * np.rint((a - y) / b))),
    "add": lambda g, y, a, b: (g, g),
    "arccos": lambda g, y, x: -g / np.sqrt(1 - x * x),
    "arccosh": lambda g, y, x: g / np.sinh(y),
    "arcsin": lambda g, y, x: g / np.sqrt(1 - x * x),
    "arcsinh": lambda g, y, x: g / np.cosh(y),
    "arctan": lambda g, y, x: g / (1 + x * x),
    "arctan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "arctanh": lambda g, y, x: g / (1 - x * x),
    "cbrt": lambda g, y, x: g / (3 * y * y),
    "conjugate": lambda g, y, x: np.conjugate(g),
    "copysign": lambda g, y, a, b: (g * np.sign(a) * np.sign(y), None),
    "cos": lambda g, y, x: -g * np.sin(x),
    "cosh": lambda g, y, x: g * np.sinh(x),
    "divide": lambda g, y, a, b: (g / b, -g * y / b),
    "divmod": lambda g, y, a, b: (g[1], -g[1] * y[0]),
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * y * math.log(2),
    "expm1": lambda g, y, x: g * np.exp(x),
    "frexp": lambda g, y, x: np.ldexp(g[0], -y[1]),
    "heaviside": lambda g, y, x, at_zero: (None, np.where(x == 0, g, 0)),
    "hypot": lambda g, y, a, b: (g * a / np.where(y == 0, 1, y), g * b / np.where(y == 0, 1, y)),
    "ldexp": lambda g, y, x, exponent: np.ldexp(g, exponent),
    "log": lambda g, y, x: g / x,
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "logaddexp": lambda g, y, a, b: (g * np.exp(a - y), g * np.exp(b - y)),
    "logaddexp2": lambda g, y, a, b: (g * np.exp2(a - y), g * np.exp2(b - y)),
    "modf": lambda g, y, x: g[0],
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "negative": lambda g, y, x: -g,
    "nextafter": lambda g, y, a, b: (g, None),
    "positive": same_gradient,
    "reciprocal": lambda g, y, x: -g * y * y,
    "sign": lambda g, y, x: NotImplemented if x.dtype.kind == "c" else None,
    "sin": lambda g, y, x: g * np.cos(x),
    "sinh": lambda g, y, x: g * np.cosh(x),
    "sqrt": lambda g, y, x: g / (2 * y),
    "square": lambda g, y, x: g * (2 * x),
    "subtract": lambda g, y, a, b: (g, -g),
    "tan": lambda g, y, x: g * (1 + y * y),
    "tanh": lambda g, y, x: g * (1 - y * y),
}


def _each_size(function: Callable[..., Size | None], *operands: Value) -> Array | None:
    known = [contents(operand) for operand in operands]
    if any(item is None for item in known):
        return None
    return np.asarray(np.frompyfunc(function, len(known), 1)(*known), object)


def _fitted(size: Size | None, dtype: DType) -> Size | None:
    """Forgets a number that would wrap around."""
    if isinstance(size, int) and dtype != BOOL and not np.iinfo(dtype).min <= size <= np.iinfo(dtype).max:
        return None
    return size


def _ufunc_sizes(function: Callable[..., Size | None]) -> Callable[..., Array | None]:
    def rule(*operands: Value) -> Array | None:
        dtype = operands[0].dtype
        if dtype == BOOL or all(operand.sizes is None for operand in operands):
            return None
        return _each_size(lambda *a: None if None in a else _fitted(function(*a), dtype), *operands)

    return rule


@cache
def _result_dtypes(ufunc: np.ufunc, dtypes: tuple[DType, ...]) -> tuple[DType, ...]:
    if len(dtypes) == ufunc.nin:
        if STRING not in dtypes:
            loop = ufunc.resolve_dtypes(dtypes + (None,) * ufunc.nout)
            if loop[: ufunc.nin] == dtypes:
                return tuple(map(as_dtype, loop[ufunc.nin :]))
        elif set(dtypes) == {STRING} and ufunc in (np.add, *COMPARISONS):
            return (STRING if ufunc is np.add else BOOL,)
    raise TypeError(f"{ufunc.__name__} doesn't take ({', '.join(map(dtype_name, dtypes))})")


def define_elementwise(
    name: str, infer: Callable[..., Any], kernel: Callable[..., Any], may_fail: bool = False, **rules: Any
) -> OpDef:
    traits = Trait.ELEMENTWISE | (Trait.PREDICTABLE if may_fail else Trait.SIMPLE)
    return define(name, infer, kernel, traits=traits, rows=broadcast_rows, **rules)


def _define_ufunc(name: str) -> OpDef:
    ufunc: np.ufunc = getattr(np, name)

    def infer(*operands: Value) -> TensorType | tuple[TensorType, ...]:
        dtypes = _result_dtypes(ufunc, tuple(operand.dtype for operand in operands))
        shape = broadcast_shapes(*(operand.tensor.shape for operand in operands))
        types = tuple(TensorType(shape, dtype) for dtype in dtypes)
        return types if ufunc.nout > 1 else types[0]

    sizes = _ufunc_sizes(_ON_SIZES[name]) if name in _ON_SIZES else None
    rules = {"multiple": ufunc.nout > 1, "sizes": sizes, "gradient": _GRADIENTS.get(name)}
    # An integer's power fails if the exponent is negative.
    return define_elementwise(name, infer, ufunc, may_fail=name == "power", **rules)


UFUNCS: dict[np.ufunc, OpDef] = {getattr(np, name): _define_ufunc(name) for name in _UFUNC_NAMES.split()}


def define_real_function(
    name: str, function: Callable[[float], float], gradient: Callable[..., Any] | None = None
) -> OpDef:
    """An op for a function of one real number that NumPy lacks."""

    def infer(x: Value) -> TensorType:
        require(is_float(x.dtype), f"{name} takes floats, not {dtype_name(x.dtype)}")
        return x.tensor

    def kernel(x: Array) -> Array:
        numbers = x.astype(np.float64, casting="same_kind").ravel().tolist()
        results = np.fromiter(map(function, numbers), np.float64, x.size)
        return results.astype(x.dtype).reshape(x.shape)

    return define_elementwise(name, infer, kernel, gradient=gradient)


def _erf_slope(x: Any) -> Any:
    return np.exp(-x * x) * (2 / math.sqrt(math.pi))


erf = define_real_function("erf", math.erf, lambda g, y, x: g * _erf_slope(x))
erfc = define_real_function("erfc", math.erfc, lambda g, y, x: -g * _erf_slope(x))


def _where_type(condition: Value, yes: Value, no: Value) -> TensorType:
    require(condition.dtype == BOOL, f"the condition must be bool, not {dtype_name(condition.dtype)}")
    shape = broadcast_shapes(condition.tensor.shape, yes.tensor.shape, no.tensor.shape)
    return TensorType(shape, same_dtype(yes, no))


def _choose(condition: Size | None, yes: Size | None, no: Size | None) -> Size | None:
    return yes if condition == 1 or yes == no else no if condition == 0 else None


where = define_elementwise(
    "where",
    _where_type,
    np.where,
    sizes=lambda *operands: _each_size(_choose, *operands),
    gradient=lambda g, y, condition, yes, no: (None, np.where(condition, g, 0), np.where(condition, 0, g)),
)


def _cast_type(x: Value, *, dtype: DType) -> TensorType:
    require((x.dtype == STRING) == (dtype == STRING), "cast doesn't convert between strings and numbers")
    return TensorType(x.tensor.shape, dtype)


def _cast(x: Array, *, dtype: DType) -> Array:
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real  # As `astype` does, without its warning.
    if not np.can_cast(x.dtype, dtype, "unsafe"):
        x = x.astype(np.float32)  # Narrow types don't all convert to each other directly.
    return x.astype(dtype)


def _cast_sizes(x: Value, *, dtype: DType) -> Array | None:
    def convert(size: Any) -> Size | None:
        if dtype == BOOL and size is not None:
            return _negated(_equal(size, 0))
        return size if isinstance(size, Dim) else _fitted(size, dtype)

    return None if x.sizes is None else _each_size(convert, x)


# NumPy's `astype`.
cast = define_elementwise("cast", _cast_type, _cast, sizes=_cast_sizes, gradient=same_gradient)


def _bitcast_type(x: Value, *, dtype: DType) -> TensorType:
    plain = not {STRING, BOOL} & {x.dtype, dtype}
    require(plain and x.dtype.itemsize == dtype.itemsize, f"can't view {x.type} as {dtype_name(dtype)}")
    return TensorType(x.tensor.shape, dtype)


# The same bits as another dtype of the same width.
bitcast = define_elementwise("bitcast", _bitcast_type, lambda x, *, dtype: x.view(dtype))


def _part_type(x: Value) -> TensorType:
    require(x.dtype.kind == "c", f"expected complex numbers, not {dtype_name(x.dtype)}")
    return TensorType(x.tensor.shape, np.finfo(x.dtype).dtype)


real = define_elementwise("real", _part_type, np.real, gradient=same_gradient)
imag = define_elementwise("imag", _part_type, np.imag, gradient=lambda g, y, x: g * -1j)


def _from_parts_type(real: Value, imag: Value) -> TensorType:
    dtype = same_dtype(real, imag)
    require(dtype in (np.float32, np.float64), f"the parts must be float32 or float64, not {real.type}")
    return TensorType(broadcast_shapes(real.tensor.shape, imag.tensor.shape), np.result_type(dtype, 1j))


def _from_parts(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real.dtype, 1j))
    result.real, result.imag = real, imag
    return result


# `real + 1j * imag` won't do: it turns an infinite `imag` into NaN.
from_parts = define_elementwise(
    "complex", _from_parts_type, _from_parts, gradient=lambda g, result, real, imag: (g.real, -g.imag)
)
