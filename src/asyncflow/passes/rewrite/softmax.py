"""Divides each row of a softmax once. Its total is from 1 to its length, so the reciprocal is safe."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.ir import Op
from asyncflow.ir.dtypes import FLOAT32
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter


def _by_reciprocal(rewriter: Rewriter, divide: Op, exp: Op, subtract: Op) -> Any:
    total = rewriter.maker(divide.operands[1], "reduce_sum")
    peak = rewriter.maker(subtract.operands[1], "reduce_max")
    if not (total and peak and total.attributes == peak.attributes and peak.attributes["keepdims"]):
        return None
    if (*total.operands, *peak.operands) != (exp.result, subtract.operands[0]) or exp.result.dtype != FLOAT32:
        return None
    return ops.UFUNCS[np.multiply](exp.result, ops.UFUNCS[np.reciprocal](total.result))


SOFTMAX = [Rewrite(("divide", "exp", "subtract"), _by_reciprocal)]
