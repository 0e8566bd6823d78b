"""The methods of ufuncs, for the combinations that have no primitive. `ufunc` names an elementwise op."""

from typing import Any

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, tensor
from asyncflow.ops.elementwise import UFUNCS
from asyncflow.ops.indexing import scatter
from asyncflow.ops.registry import define
from asyncflow.ops.rules import axes_of, axis_of, require, rows_beside_axis, with_axis

_BY_NAME = {definition.name: ufunc for ufunc, definition in UFUNCS.items() if ufunc.nout == 1}


def _require_closed(ufunc: str, x: Value) -> None:
    """The ufunc must take two of the operand's dtype, and give a third."""
    require(ufunc in _BY_NAME, f"there is no ufunc {ufunc!r}")
    result = UFUNCS[_BY_NAME[ufunc]].infer(x, x)
    require(result.dtype == x.dtype, f"{ufunc} can't reduce {x.type}")


def _reduce_type(x: Value, *, ufunc: str, axes: tuple[int, ...]) -> TensorType:
    _require_closed(ufunc, x)
    gone = axes_of(axes, x.ndim)
    return tensor([size for axis, size in enumerate(x.shape) if axis not in gone], x.dtype)


def _reduce_rows(op: Any, index: int, axis: int) -> int | None:
    gone = axes_of(op.attributes["axes"], op.operands[0].ndim)
    return None if axis in gone else axis - sum(at < axis for at in gone)


ufunc_reduce = define(
    "ufunc_reduce",
    _reduce_type,
    lambda x, *, ufunc, axes: _BY_NAME[ufunc].reduce(x, axes, x.dtype.type),
    rows=_reduce_rows,
)


def _accumulate_type(x: Value, *, ufunc: str, axis: int) -> TensorType:
    _require_closed(ufunc, x)
    axis_of(axis, x.ndim)
    return x.tensor


def _accumulate_gradient(g: Any, result: Any, x: Any, *, ufunc: str, axis: int) -> Any:
    """A running extreme passes each cotangent to the element that last set it."""
    if ufunc not in ("maximum", "minimum", "fmax", "fmin"):
        return NotImplemented
    grid = list(np.unravel_index(np.cumsum(np.ones_like(x, INT64)).reshape(x.shape) - 1, x.shape))
    grid[axis] = np.maximum.accumulate(np.where(x == result, grid[axis], 0), axis)
    return scatter(np.zeros_like(g), g, *grid, combine="add")


ufunc_accumulate = define(
    "ufunc_accumulate",
    _accumulate_type,
    lambda x, *, ufunc, axis: _BY_NAME[ufunc].accumulate(x, axis, x.dtype.type),
    rows=rows_beside_axis,
    gradient=_accumulate_gradient,
)


def _reduceat_type(x: Value, starts: Value, *, ufunc: str, axis: int) -> TensorType:
    _require_closed(ufunc, x)
    require(starts.dtype == INT64 and starts.ndim == 1, f"expected an int64 vector, not {starts.type}")
    return tensor(with_axis(x.shape, axis, starts.shape[0]), x.dtype)


ufunc_reduceat = define(
    "ufunc_reduceat",
    _reduceat_type,
    lambda x, starts, *, ufunc, axis: _BY_NAME[ufunc].reduceat(x, starts, axis, x.dtype.type),
    rows=lambda op, index, axis: None if index else rows_beside_axis(op, index, axis),
)


def _at_type(x: Value, positions: Value, *values: Value, ufunc: str) -> TensorType:
    require(ufunc in _BY_NAME and _BY_NAME[ufunc].nin == 1 + len(values), f"can't apply {ufunc!r} in place")
    require(positions.dtype == INT64, f"positions must be int64, not {positions.type}")
    return x.tensor


def _at(x: Array, positions: Array, *values: Array, ufunc: str) -> Array:
    result = np.array(x)
    _BY_NAME[ufunc].at(result, positions, *values)
    return result


# A copy of `x` after `ufunc.at`.
ufunc_at = define("ufunc_at", _at_type, _at)
