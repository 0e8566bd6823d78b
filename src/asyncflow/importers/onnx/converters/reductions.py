"""Ops that combine elements along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype, is_constant, product, same
from asyncflow.importers.onnx.cases import with_axes
from asyncflow.importers.onnx.converters.arithmetic import divide
from asyncflow.importers.onnx.converters.slicing import padded
from asyncflow.importers.onnx.registry import converts
from asyncflow.importers.onnx.values import filled, integers, part
from asyncflow.ir import BOOL
from asyncflow.ir.dtypes import is_float
from asyncflow.passes.rewrite.normalisation import log_sum_exp_from_peak

Axes = tuple[int, ...]
Reduction = Callable[[Any, Axes, bool], Any]


def _sum(x: Any, axes: Axes, keepdims: bool) -> Any:
    return ops.reduce_sum(x, axes=axes, keepdims=keepdims)


def _count(x: Any, axes: Axes) -> Any:
    return product([ops.dim(x, axis=axis) for axis in axes])


def _mean(x: Any, axes: Axes, keepdims: bool) -> Any:
    if is_float(x.dtype):
        return layers.mean(x, axes, keepdims)
    return astype(
        divide(_sum(astype(x, np.int64), axes, keepdims), astype(_count(x, axes), np.int64)), x.dtype
    )


def _extreme(op: ops.OpDef, logical: ops.OpDef, neutral: Callable[[Any], Any]) -> Reduction:
    """The primitive fails on an empty axis, where ONNX gives the value that never wins."""

    def reduce(x: Any, axes: Axes, keepdims: bool) -> Any:
        if x.dtype == BOOL:
            return logical(x, axes=axes, keepdims=keepdims)
        for axis in axes:
            # A width that is zero unless the axis is empty.
            width = np.maximum(1 - ops.dim(x, axis=axis), 0)
            if not same(width, 0):
                afters = [width if at == axis % x.ndim else 0 for at in range(x.ndim)]
                x = padded(x, [0] * x.ndim, afters, neutral(x.dtype))
        return op(x, axes=axes, keepdims=keepdims)

    return reduce


_maximum = _extreme(ops.reduce_max, ops.reduce_any, layers.lowest)


def _in_floats(reduction: Reduction) -> Reduction:
    def reduce(x: Any, axes: Axes, keepdims: bool) -> Any:
        return astype(reduction(x if is_float(x.dtype) else astype(x, np.float64), axes, keepdims), x.dtype)

    return reduce


def _log_sum_exp(x: Any, axes: Axes, keepdims: bool) -> Any:
    peak = _maximum(x, axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = log_sum_exp_from_peak(x - peak, axes) + peak
    return total if keepdims else ops.squeeze(total, axes=axes)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": _maximum,
    "ReduceMin": _extreme(ops.reduce_min, ops.reduce_all, layers.highest),
    "ReduceProd": lambda x, axes, keepdims: ops.reduce_prod(x, axes=axes, keepdims=keepdims),
    "ReduceSumSquare": lambda x, *how: _sum(x * x, *how),
    "ReduceL1": lambda x, *how: _sum(np.abs(x), *how),
    "ReduceL2": _in_floats(lambda x, *how: np.sqrt(_sum(x * x, *how))),
    "ReduceLogSum": _in_floats(lambda x, *how: np.log(_sum(x, *how))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def _reducing(reduction: Reduction) -> Callable[..., Any]:
    def convert(
        x: Any, given: Any = None, *, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        axes = axes if given is None else given
        named = integers(axes, "the axes")
        if not named:
            return reduction(x, () if noop_with_empty_axes else tuple(range(x.ndim)), bool(keepdims))
        if is_constant(*named) and len(named) == 1:
            return reduction(x, tuple(named), bool(keepdims))
        return with_axes(axes, x.ndim, lambda axes: reduction(x, axes, bool(keepdims)))

    return convert


for _name, _reduction in _REDUCTIONS.items():
    converts(_name, widens=True)(_reducing(_reduction))


def _searching(op: ops.OpDef) -> Callable[..., Any]:
    def convert(x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if not select_last_index:
            return op(x, axis=axis, keepdims=bool(keepdims))
        return ops.dim(x, axis=axis) - 1 - op(layers.flipped(x, axis), axis=axis, keepdims=bool(keepdims))

    return convert


converts("ArgMax", widens=True)(_searching(ops.argmax))
converts("ArgMin", widens=True)(_searching(ops.argmin))


def _accumulating(op: ops.OpDef, neutral: int) -> Callable[..., Any]:
    def convert(x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
        def along(axis: int) -> Any:
            result = op(layers.flipped(x, axis) if reverse else x, axis=axis)
            if exclusive:
                first = filled(neutral, x.dtype, [1 if at == axis else n for at, n in enumerate(x.shape)])
                result = part(ops.concatenate(first, result, axis=axis), 0, -1, axis)
            return layers.flipped(result, axis) if reverse else result

        return ops.ensure_shape(with_axes(axis, x.ndim, lambda axes: along(*axes)), *x.shape)

    return convert


converts("CumSum", widens=True)(_accumulating(ops.cumsum, 0))
converts("CumProd", widens=True)(_accumulating(ops.cumprod, 1))
