"""Ops about devices: the copy between two, and the marks that `af.replicate` turns into copies and sums."""

from typing import Any, Literal, NoReturn

import numpy as np

from asyncflow.ir import TensorType, Value, tensor
from asyncflow.ops.arrays.indexing import slice_axis
from asyncflow.ops.registry import OpDef, define
from asyncflow.ops.rules import broadcast_rows, require, require_numbers, same_gradient

Reduction = Literal["sum", "prod", "min", "max", "mean"]


def _transfer_type(x: Value, *, steady: bool) -> TensorType:
    return x.tensor


# The operand, on the op's own device. Placement adds these. A `steady` operand never changes, so it is
# copied only once.
transfer = define(
    "transfer", _transfer_type, lambda x, *, steady: x, rows=broadcast_rows, gradient=same_gradient
)


def _outside_replicas(*operands: Any, **attributes: Any) -> NoReturn:
    raise TypeError("this op runs only inside af.replicate")


def _all_reduce_type(x: Value, *, reduction: Reduction) -> TensorType:
    require_numbers(x)
    return x.tensor


def _all_reduce_gradient(g: Any, result: Any, x: Any, *, reduction: Reduction) -> Any:
    """The gradient of the sum of what all the replicas differentiate."""
    if reduction in ("sum", "mean"):
        return all_reduce(g, reduction=reduction)
    total = all_reduce(g, reduction="sum")
    if reduction == "prod":
        # The product of the other factors, without dividing by a zero.
        is_zero, factor = (x == 0).astype(np.int64), np.where(x == 0, 1, x)
        others = all_reduce(factor, reduction="prod") / factor
        return np.where(all_reduce(is_zero, reduction="sum") > is_zero, 0, total * others)
    chosen = (x == result).astype(g.dtype)
    return total * chosen / all_reduce(chosen, reduction="sum")


all_reduce: OpDef = define("all_reduce", _all_reduce_type, _outside_replicas, gradient=_all_reduce_gradient)


def _all_gather_type(x: Value) -> tuple[TensorType, TensorType]:
    require(x.ndim > 0, "the operand needs a leading axis")
    return tensor([None, *x.shape[1:]], x.dtype), tensor([], np.dtype(np.int64))


def _all_gather_gradient(g: Any, results: Any, x: Any) -> Any:
    start = results[1]
    return slice_axis(all_reduce(g[0], reduction="sum"), start, start + x.shape[0], axis=0, step=1)


# Every replica's operand joined along the leading axis, and the row at which this replica's starts.
all_gather = define(
    "all_gather", _all_gather_type, _outside_replicas, multiple=True, gradient=_all_gather_gradient
)
