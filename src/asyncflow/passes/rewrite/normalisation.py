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
    """`log(sum(exp(shifted)))`, which keeps its digits if their maximum is zero.

    The peak's own 1 stays out of the sum, where it would swallow the small terms.
    """
    call, zero, one = ops.UFUNCS, np.zeros((), shifted.dtype), np.ones((), shifted.dtype)
    is_peak = call[np.equal](shifted, zero)
    # At a peak, `shifted` is `exp(shifted) - 1`, and has its gradient too.
    parts = ops.where(is_peak, shifted, call[np.exp](shifted)), ops.cast(is_peak, dtype=shifted.dtype)
    others, peaks = (ops.reduce_sum(part, axes=axes, keepdims=keepdims) for part in parts)
    beyond_one = call[np.add](others, call[np.maximum](call[np.subtract](peaks, one), zero))
    as_written = call[np.log](call[np.add](others, peaks))
    return ops.where(call[np.greater](peaks, zero), call[np.log1p](beyond_one), as_written)


def _uncast(rewriter: Rewriter, value: Value) -> Value:
    """Narrow floats are often widened for each step."""
    while (cast := rewriter.maker(value, "cast")) and is_float(value.dtype):
        value = cast.operands[0]
    return value


def _from_peak(rewriter: Rewriter, log: Op) -> Any:
    def maker(op: Op | None, index: int, name: str) -> Op | None:
        return op and rewriter.maker(_uncast(rewriter, op.operands[index]), name)

    total = maker(log, 0, "reduce_sum")
    exp = maker(total, 0, "exp")
    if not (total and exp and all(is_float(op.result.dtype) for op in (total, exp))):
        return None
    wide = np.dtype(np.float64 if log.result.dtype.itemsize == 8 else np.float32)
    result = log_sum_exp_from_peak(ops.cast(exp.operands[0], dtype=wide), **total.attributes)
    return ops.cast(result, dtype=log.result.dtype)


NORMALISATION = [Rewrite(("log",), _from_peak)]
