"""Comparisons and selection."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.layers import widened
from asyncflow.importers.common.operands import cast
from asyncflow.importers.stablehlo.converters.arithmetic import signed
from asyncflow.importers.stablehlo.idioms import is_never_negative, matches
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import Value, elementwise
from asyncflow.ir.dtypes import is_float, portable

_DIRECTIONS = {
    "EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal, "GT": np.greater,
    "GE": np.greater_equal,
}  # fmt: skip

# How JAX writes `a // b` and `a % b` with StableHLO's division, which rounds towards zero.
_QUOTIENT, _REST = ("divide", "a", "b"), ("remainder", "a", "b")
_FLOORED_QUOTIENT = (
    ("and", ("NE", ("sign", "a"), ("sign", "b")), ("NE", _REST, 0)), ("subtract", _QUOTIENT, 1), _QUOTIENT,
)  # fmt: skip
_FLOORED_REST = (
    ("and", ("NE", ("LT", _REST, 0), ("LT", "b", 0)), ("NE", _REST, 0)),
    ("add", _REST, "b"),
    _REST,
)


def comparable(x: Any, compare_type: str = "") -> Any:
    """What NumPy compares in the same order. In the total order, -NaN < -inf, -0 < 0 and inf < NaN."""
    x = widened(cast(x, portable(x.dtype)))
    if compare_type != "TOTALORDER" or not is_float(x.dtype):
        return x
    bits = signed(x)
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@converts("compare", takes="values")
def compare(a: Value, b: Value, *, comparison_direction: str, compare_type: str = "") -> Value:
    if comparison_direction == "LT" and b.uniform == 0 and is_never_negative(a):
        return Value(np.False_, a.shape)
    operands = (comparable(operand.compact, compare_type) for operand in (a, b))
    return elementwise(_DIRECTIONS[comparison_direction](*operands), (a, b))


@converts("select", takes="values")
def select(condition: Value, yes: Value, no: Value) -> Value:
    if isinstance(condition.uniform, bool):
        return yes if condition.uniform else no
    return _floored(condition, yes, no) or elementwise(
        ops.where(condition.compact, yes.compact, no.compact), (condition, yes, no)
    )


def _floored(*operands: Value) -> Value | None:
    """A floored division of sizes, in the form that the size algebra follows."""
    for pattern, is_rest in ((_FLOORED_QUOTIENT, False), (_FLOORED_REST, True)):
        found: dict[str, Value] = {}
        if all(matches(operand, part, found) for operand, part in zip(operands, pattern)):
            a, b = found["a"], found["b"]
            if a.dtype.kind == "i" and a.uniform is not None and b.uniform not in (None, 0):
                quotient: Any = a.compact // b.compact
                return elementwise(a.compact - quotient * b.compact if is_rest else quotient, (a, b))
    return None
