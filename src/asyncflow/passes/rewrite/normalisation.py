"""Keeps the digits of a log-softmax that is written out step by step.

It takes a second sum, so it is for front ends whose standard asks for those digits.
"""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.ir import Op, Value
from asyncflow.ir.dtypes import is_float
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter


def log_sum_exp_from_peak(shifted: Any, axes: tuple[int, ...] | None, keepdims: bool = True) -> Any:
    """`log(sum(exp(shifted)))` of values whose maximum is zero.

    The peak's own 1 stays out of the sum, where it would swallow the small terms.
    """
    call, zero, one = ops.UFUNCS, np.zeros((), shifted.dtype), np.ones((), shifted.dtype)
    is_peak = call[np.equal](shifted, zero)
    parts = ops.where(is_peak, zero, call[np.exp](shifted)), ops.cast(is_peak, dtype=shifted.dtype)
    others, peaks = (ops.reduce_sum(part, axes=axes, keepdims=keepdims) for part in parts)
    return call[np.log1p](call[np.add](others, call[np.subtract](peaks, one)))


def _uncast(rewriter: Rewriter, value: Value) -> Value:
    """Narrow floats are often widened for each step."""
    while (cast := rewriter.maker(value, "cast")) and is_float(value.dtype):
        value = cast.operands[0]
    return value


def _from_peak(rewriter: Rewriter, log: Op) -> Any:
    def maker(op: Op | None, index: int, name: str) -> Op | None:
        return op and rewriter.maker(_uncast(rewriter, op.operands[index]), name)

    total = maker(log, 0, "reduce_sum")
    subtract = maker(maker(total, 0, "exp"), 0, "subtract")
    peak = maker(subtract, 1, "reduce_max")
    if not (total and subtract and peak and all(is_float(op.result.dtype) for op in (total, subtract))):
        return None
    x, other = (_uncast(rewriter, op.operands[0]) for op in (subtract, peak))
    if x is not other or peak.attributes != {"axes": total.attributes["axes"], "keepdims": True}:
        return None
    wide = np.dtype(np.float64 if log.result.dtype.itemsize == 8 else np.float32)
    result = log_sum_exp_from_peak(ops.cast(subtract.result, dtype=wide), **total.attributes)
    return ops.cast(result, dtype=log.result.dtype)


NORMALISATION = [Rewrite(("log",), _from_peak)]
