"""The methods of ufuncs, for the combinations that have no primitive. `ufunc` names an elementwise op."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, tensor
from asyncflow.ops.arrays.elementwise import UFUNCS
from asyncflow.ops.arrays.indexing import scatter, take
from asyncflow.ops.arrays.searching import repeated_indices
from asyncflow.ops.arrays.shapes import iota
from asyncflow.ops.registry import define
from asyncflow.ops.rules import axes_of, axis_of, require, rows_beside_axis, rows_beside_reduced, with_axis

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
    return rows_beside_reduced(axis, op.attributes["axes"], op.operands[0].ndim, keepdims=False)


# How each result changes with each operand, given both.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "logaddexp": lambda x, result: np.exp(x - result),
    "logaddexp2": lambda x, result: np.exp2(x - result),
    "hypot": lambda x, result: x / np.where(result == 0, 1, result),
}


def _reduce_gradient(g: Any, result: Any, x: Any, *, ufunc: str, axes: tuple[int, ...]) -> Any:
    g, result = np.expand_dims(g, axes), np.expand_dims(result, axes)
    if ufunc in ("fmax", "fmin"):
        ties = np.sum(x == result, axes, keepdims=True)
        return np.where(x == result, g / np.maximum(ties, 1), 0)
    return g * _SLOPES[ufunc](x, result) if ufunc in _SLOPES else NotImplemented


ufunc_reduce = define(
    "ufunc_reduce",
    _reduce_type,
    lambda x, *, ufunc, axes: _BY_NAME[ufunc].reduce(x, axes, x.dtype.type),
    rows=_reduce_rows,
    gradient=_reduce_gradient,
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


def _reduceat_gradient(g: Any, result: Any, x: Any, starts: Any, *, ufunc: str, axis: int) -> Any:
    if ufunc != "add":
        return NotImplemented
    # Segments may overlap, so they are laid end to end. One that would be empty is a single element.
    lengths = np.maximum(np.append(starts[1:], x.shape[axis]) - starts, 1)
    segment = repeated_indices(lengths)
    positions = iota(segment.shape[0]) + take(starts - np.cumsum(lengths) + lengths, segment, axis=0)
    x, g = np.moveaxis(x, axis, 0), np.moveaxis(g, axis, 0)
    return np.moveaxis(scatter(np.zeros_like(x), g[segment], positions, combine="add"), 0, axis)


ufunc_reduceat = define(
    "ufunc_reduceat",
    _reduceat_type,
    lambda x, starts, *, ufunc, axis: _BY_NAME[ufunc].reduceat(x, starts, axis, x.dtype.type),
    rows=lambda op, index, axis: None if index else rows_beside_axis(op, index, axis),
    gradient=_reduceat_gradient,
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
