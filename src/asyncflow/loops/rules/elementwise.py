"""Rules for the ops that work element by element."""

import numpy as np

from asyncflow.ir import Op, Value
from asyncflow.loops.lowering import Lowering, Rule, rule
from asyncflow.loops.nodes import Literal, Source
from asyncflow.loops.views import View

# Other constants are read from memory, so that kernels which differ only in them are the same.
_BETTER_WITH_LITERAL = {"maximum", "minimum", "floor_divide", "remainder", "left_shift", "right_shift"}
# NumPy's `power` has these shortcuts too.
_POWERS = {2.0: "square", 1.0: "positive", 0.5: "sqrt", -1.0: "reciprocal"}


def elementwise_rule(kinds: str) -> Rule:
    def accepts(op: Op) -> bool:
        dtypes = {operand.dtype for operand in op.operands[op.name == "where" :]}
        return len(dtypes) == 1 and dtypes.pop().kind in kinds

    return Rule(_elementwise, accepts)


def _is_scalar_constant(value: Value) -> bool:
    return value.constant is not None and value.constant.ndim == 0


def _elementwise(lowering: Lowering, op: Op) -> View:
    operands = op.operands
    if op.name in ("maximum", "minimum") and _is_scalar_constant(operands[0]):
        operands = operands[::-1]
    sources: list[Source] = [lowering.view(operand) for operand in operands]
    if op.name in _BETTER_WITH_LITERAL and _is_scalar_constant(operands[1]):
        sources[1] = Literal(operands[1].dtype, np.asarray(operands[1].constant).tobytes())
    return lowering.apply(op.name, op.result.dtype, *sources)


def _exponent(op: Op) -> float | None:
    exponent = op.operands[1].constant
    return float(exponent) if exponent is not None and exponent.ndim == 0 else None


@rule("power", accepts=lambda op: op.result.dtype.kind == "f" or _exponent(op) in (1, 2, 3, 4))
def _power(lowering: Lowering, op: Op) -> View:
    base, dtype, exponent = lowering.view(op.operands[0]), op.result.dtype, _exponent(op)
    if exponent in _POWERS:
        return lowering.apply(_POWERS[exponent], dtype, base)
    if exponent in (3, 4):
        square = lowering.apply("square", dtype, base)
        return lowering.apply("multiply", dtype, square, base if exponent == 3 else square)
    return lowering.apply("power", dtype, base, lowering.view(op.operands[1]))


@rule("cast")
def _cast(lowering: Lowering, op: Op) -> View:
    return lowering.cast(lowering.view(op.operands[0]), op.result.dtype)


@rule("bitcast")
def _bitcast(lowering: Lowering, op: Op) -> View:
    return lowering.apply("bitcast", op.result.dtype, lowering.view(op.operands[0]))
