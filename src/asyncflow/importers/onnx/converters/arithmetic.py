"""Arithmetic, comparison and logic, element by element."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import truncated_quotient
from asyncflow.importers.common.operands import astype, is_constant, scalar
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.ir.dtypes import is_float

_UNARY = {
    "Abs": np.absolute, "Acos": np.arccos, "Acosh": np.arccosh, "Asin": np.arcsin, "Asinh": np.arcsinh,
    "Atan": np.arctan, "Atanh": np.arctanh, "BitwiseNot": np.invert, "Ceil": np.ceil, "Cos": np.cos,
    "Cosh": np.cosh, "Exp": np.exp, "Expm1": np.expm1, "Floor": np.floor, "IsNaN": np.isnan, "Log": np.log,
    "Log1p": np.log1p, "Neg": np.negative, "Not": np.logical_not, "Reciprocal": np.reciprocal,
    "Round": np.rint, "Sign": np.sign, "Sin": np.sin, "Sinh": np.sinh, "Sqrt": np.sqrt, "Tan": np.tan,
    "Tanh": np.tanh,
}  # fmt: skip
_BINARY = {
    "Add": np.add, "And": np.logical_and, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor, "Equal": np.equal, "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal, "Mul": np.multiply,
    "Or": np.logical_or, "StringConcat": np.add, "Sub": np.subtract, "Xor": np.logical_xor,
}  # fmt: skip
_VARIADIC = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}


def _applying(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *inputs: ops.UFUNCS[ufunc](*inputs)


def _folding(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *inputs: reduce(ops.UFUNCS[ufunc], inputs)


for _name, _ufunc in (_UNARY | _BINARY).items():
    converts(_name)(_applying(_ufunc))
for _name, _ufunc in _VARIADIC.items():
    converts(_name)(_folding(_ufunc))


@converts("Mean", widens=True)
def mean(*inputs: Any) -> Any:
    return reduce(np.add, inputs) / len(inputs)


@converts("Div")
def divide(a: Any, b: Any) -> Any:
    return ops.UFUNCS[np.divide](a, b) if is_float(a.dtype) else truncated_quotient(a, b)


@converts("Mod")
def modulo(a: Any, b: Any, *, fmod: int = 0) -> Any:
    return ops.UFUNCS[np.fmod if fmod else np.remainder](a, b)


@converts("Pow", widens=True)
def power(base: Any, exponent: Any) -> Any:
    if is_constant(exponent) and exponent.shape == () and exponent in (2, 3):
        return base * base if exponent == 2 else base * base * base
    if is_float(base.dtype):
        return np.power(base, astype(exponent, base.dtype))
    real = astype(np.power(astype(base, np.float64), astype(exponent, np.float64)), base.dtype)
    if is_float(exponent.dtype):
        return real
    # Whole powers stay exact beyond 2**53. NumPy refuses the negative ones.
    return np.where(exponent < 0, real, np.power(base, astype(np.maximum(exponent, 0), base.dtype)))


@converts("BitShift")
def bit_shift(x: Any, count: Any, *, direction: str) -> Any:
    return ops.UFUNCS[chosen({"LEFT": np.left_shift, "RIGHT": np.right_shift}, direction, "direction")](
        x, count
    )


@converts("Erf")
def erf(x: Any) -> Any:
    return ops.erf(x) if is_float(x.dtype) else astype(ops.erf(astype(x, np.float64)), x.dtype)


@converts("IsInf", widens=True)
def is_infinite(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return np.isinf(x) & np.where(x > 0, bool(detect_positive), bool(detect_negative))


@converts("Where")
def where(condition: Any, yes: Any, no: Any) -> Any:
    return ops.where(condition, yes, no)


@converts("Clip")
def clip(
    x: Any, low: Any = None, high: Any = None, *, min: float | None = None, max: float | None = None
) -> Any:
    for ufunc, bound in (
        (np.maximum, min if low is None else low),
        (np.minimum, max if high is None else high),
    ):
        if bound is not None:
            x = ops.UFUNCS[ufunc](x, scalar(astype(bound, x.dtype)))
    return x
