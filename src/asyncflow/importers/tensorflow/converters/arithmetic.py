"""Element-by-element arithmetic, comparisons and casts."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import truncated_quotient
from asyncflow.importers.common.layers import widened
from asyncflow.importers.common.operands import cast, symbolic_shape
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import checked, is_ranked, like, rank_of, with_shape
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import DType
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.arrays.elementwise import from_parts
from asyncflow.ops.arrays.shapes import view_as
from asyncflow.ops.maths import distributions, special
from asyncflow.ops.rules import broadcast_shapes

_SAME_AS_NUMPY: dict[str, np.ufunc] = {
    "Abs": np.absolute, "Acos": np.arccos, "Acosh": np.arccosh, "Add": np.add, "AddV2": np.add,
    "Asin": np.arcsin, "Asinh": np.arcsinh, "Atan": np.arctan, "Atan2": np.arctan2, "Atanh": np.arctanh,
    "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor, "Ceil": np.ceil,
    "ComplexAbs": np.absolute, "Conj": np.conjugate, "Cos": np.cos, "Cosh": np.cosh, "Exp": np.exp,
    "Expm1": np.expm1, "Floor": np.floor, "Greater": np.greater, "GreaterEqual": np.greater_equal,
    "Inv": np.reciprocal, "Invert": np.invert, "IsFinite": np.isfinite, "IsInf": np.isinf, "IsNan": np.isnan,
    "Less": np.less, "LessEqual": np.less_equal, "Log": np.log, "Log1p": np.log1p,
    "LogicalAnd": np.logical_and, "LogicalNot": np.logical_not, "LogicalOr": np.logical_or,
    "Maximum": np.maximum, "Minimum": np.minimum, "Mul": np.multiply, "Neg": np.negative,
    "NextAfter": np.nextafter, "Pow": np.power, "Reciprocal": np.reciprocal, "Rint": np.rint, "Sign": np.sign,
    "Sin": np.sin, "Sinh": np.sinh, "Sqrt": np.sqrt, "Square": np.square, "Sub": np.subtract, "Tan": np.tan,
    "Tanh": np.tanh,
}  # fmt: skip
_SAME_AS_OURS = {
    "Erf": ops.erf,
    "Erfc": ops.erfc,
    "Lgamma": special.log_gamma,
    "Digamma": special.digamma,
    "Ndtri": special.normal_quantile,
    "Igamma": distributions.lower_gamma,
    "Igammac": distributions.upper_gamma,
    "Betainc": distributions.incomplete_beta,
    "Complex": from_parts,
    "Real": ops.real,
    "Imag": ops.imag,
    "SelectV2": ops.where,
}


def _applying(op: ops.OpDef) -> Callable[..., Tensor]:
    return lambda *operands: op(*operands)


for _name, _op in {**{name: ops.UFUNCS[f] for name, f in _SAME_AS_NUMPY.items()}, **_SAME_AS_OURS}.items():
    converts(_name)(_applying(_op))


@converts("AddN", "AccumulateNV2")
def add_n(*terms: Tensor) -> Tensor:
    return reduce(np.add, terms)


@converts("Round")
def rounded(x: Tensor) -> Tensor:
    return np.rint(x) if is_float(x.dtype) else x


@converts("Rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return cast(1 / np.sqrt(widened(x)), x.dtype)


@converts("Erfinv")
def erfinv(x: Tensor) -> Tensor:
    # From the nearer tail, which keeps its digits.
    tail = special.normal_quantile((1 - np.abs(cast(x, np.dtype(float)))) / 2)
    return cast(np.copysign(tail * math.sqrt(0.5), x), x.dtype)


@converts("SquaredDifference")
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = x - y
    return difference * (np.conjugate(difference) if x.dtype.kind == "c" else difference)


def _divisor(y: Tensor) -> Tensor:
    return checked(y, y != 0, "integer division by zero") if y.dtype.kind in "iu" else y


@converts("Div", "RealDiv")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return truncated_quotient(x, _divisor(y)) if x.dtype.kind in "iu" else x / y


@converts("TruncateDiv")
def truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    return np.trunc(x / y) if is_float(x.dtype) else divide(x, y)


@converts("FloorDiv")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """The floor of the rounded quotient: `1 // 0.1` is 10, where NumPy says 9."""
    return np.floor(x / y) if is_float(x.dtype) else x // _divisor(y)


@converts("FloorMod")
def floor_modulo(x: Tensor, y: Tensor) -> Tensor:
    return x % _divisor(y)


@converts("Mod", "TruncateMod")
def truncate_modulo(x: Tensor, y: Tensor) -> Tensor:
    return np.fmod(x, _divisor(y))


def _zero_where_zero(test: Tensor, result: Tensor) -> Tensor:
    return ops.where(test == like(0, test), like(0, result), result)


converts("DivNoNan")(lambda x, y: _zero_where_zero(y, x / y))
converts("MulNoNan")(lambda x, y: _zero_where_zero(y, x * y))
converts("Xdivy")(lambda x, y: _zero_where_zero(x, x / y))
converts("Xlogy")(lambda x, y: _zero_where_zero(x, x * np.log(y)))
converts("Xlog1py")(lambda x, y: _zero_where_zero(x, x * np.log1p(y)))


def _shift(count: Tensor) -> Tensor:
    return clip(count, like(0, count), like(8 * count.dtype.itemsize - 1, count))


converts("LeftShift")(lambda x, count: np.left_shift(x, _shift(count)))
converts("RightShift")(lambda x, count: np.right_shift(x, _shift(count)))
converts("PopulationCount")(lambda x: np.bitwise_count(cast(x, np.dtype(f"u{x.dtype.itemsize}"))))


@converts("ClipByValue")
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return np.maximum(np.minimum(x, high), low)


def _comparison(ufunc: np.ufunc) -> Callable[..., Tensor]:
    def compare(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
        try:
            broadcast_shapes(symbolic_shape(x), symbolic_shape(y))
        except ValueError:
            if not incompatible_shape_error:
                return ufunc is np.not_equal
        return ops.UFUNCS[ufunc](x, y)

    return compare


converts("Equal")(_comparison(np.equal))
converts("NotEqual")(_comparison(np.not_equal))


@converts("ApproximateEqual")
def approximately_equal(x: Tensor, y: Tensor, *, tolerance: float = 1e-5) -> Tensor:
    return np.abs(x - y) < tolerance


@converts("Select")
def select(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """The condition is a scalar, has the operands' shape, or picks whole rows."""
    if symbolic_shape(condition) != () and (not is_ranked(condition) or condition.ndim == 1):
        rank = rank_of(yes if is_ranked(yes) else no)
        condition = ops.expand_dims(condition, axes=tuple(range(rank_of(condition), rank)))
    return ops.where(condition, yes, no)


converts("Angle")(lambda z: np.arctan2(ops.imag(z), ops.real(z)))


@converts("Cast")
def converted(x: Tensor, *, DstT: DType, Truncate: bool = False) -> Tensor:
    if Truncate and is_float(x.dtype) and is_float(DstT) and DstT.itemsize < x.dtype.itemsize:
        bits = ops.bitcast(x, dtype=np.dtype(f"i{x.dtype.itemsize}"))
        dropped = ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(DstT).nmant  # type: ignore[no-untyped-call]
        x = ops.where(np.isnan(x), x, ops.bitcast(bits & like(-1 << dropped, bits), dtype=x.dtype))
    return cast(x, DstT)


@converts("Bitcast")
def bitcast(x: Tensor, *, type: DType) -> Tensor:
    """A narrower type adds a last axis, and a wider one uses it up."""
    if x.dtype.itemsize == type.itemsize:
        return x if x.dtype == type else ops.bitcast(x, dtype=type)
    if x.dtype.itemsize > type.itemsize:
        return view_as(ops.expand_dims(x, axes=(-1,)), dtype=type)
    sizes: list[Any] = [*[None] * (rank_of(x) - 1), type.itemsize // x.dtype.itemsize]
    return ops.squeeze(view_as(with_shape(x, sizes), dtype=type), axes=(-1,))
