"""Ops that cut a block out of an array, put one in, or pad it. A start that is out of range is clamped."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.operands import cast, integer, is_constant, same
from asyncflow.importers.stablehlo.idioms import is_within, matches
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import (
    Value,
    at_least_zero,
    constant_integers,
    elements,
    equal_sizes,
    integers,
    known_size,
    restored,
    sizes_in,
    transposed,
)
from asyncflow.ir import INT64, dims
from asyncflow.ops.arrays.indexing import END


def as_index(x: Any) -> Any:
    """As int64, in which the largest unsigned numbers stay beyond any size."""
    return cast(np.minimum(x, np.uint64(END)) if x.dtype == np.uint64 else x, INT64)


def clamped(index: Any, last: Any) -> Any:
    return np.minimum(np.maximum(index, 0), at_least_zero(last))


def _start(start: Value, last: Any) -> Any:
    index = as_index(start.compact)
    return integer(index if is_within(start, last) else clamped(index, last))


@converts("slice")
def cut(x: Any, *, start_indices: Sequence[Any], limit_indices: Sequence[Any], strides: Sequence[int]) -> Any:
    for axis, (start, limit, stride) in enumerate(zip(start_indices, limit_indices, strides)):
        if not (same(start, 0) and stride == 1 and equal_sizes(limit, x.shape[axis])):
            x = ops.slice_axis(x, start, limit, axis=axis, step=stride)
    return x


@converts("dynamic_slice", takes="values")
def dynamic_slice(operand: Value, *starts: Value, slice_sizes: Sequence[Any]) -> Any:
    x = operand.array
    for axis, (given, size) in enumerate(zip(starts, slice_sizes)):
        if equal_sizes(size, x.shape[axis]):
            continue
        start = _start(given, x.shape[axis] - size)
        if is_constant(start):
            x = ops.slice_axis(x, start, start + size, axis=axis, step=1)
        elif same(size, 1):
            x = ops.expand_dims(ops.take(x, start, axis=axis), axes=(axis,))
        else:
            x = ops.take(x, start + ops.iota(size), axis=axis)
    return x


@converts("real_dynamic_slice", takes="values")
def real_dynamic_slice(x: Value, starts: Value, limits: Value, strides: Value) -> Any:
    steps = constant_integers(strides, "strides")
    found = {"starts": starts}
    if set(steps) != {1} or not matches(limits, ("add", "starts", "sizes"), found):
        return cut(x.array, start_indices=sizes_in(starts), limit_indices=sizes_in(limits), strides=steps)
    # It is a `dynamic_slice` with symbolic sizes, whose clamping JAX spells out.
    sizes = sizes_in(found["sizes"])
    if matches(starts, ("clamp", "low", "given", "high"), found):
        lasts = [whole - size for whole, size in zip(x.shape, sizes)]
        bounds = integers(found["low"]) + integers(found["high"])
        if len(bounds) == 2 * x.ndim and all(map(equal_sizes, bounds, [0] * x.ndim + lasts)):
            starts = found["given"]
    return dynamic_slice(x, *elements(starts), slice_sizes=sizes)


@converts("dynamic_update_slice", takes="values")
def dynamic_update_slice(operand: Value, update: Value, *starts: Value) -> Any:
    x, block, sizes = operand.array, update.array, update.shape
    partial = [axis for axis, size in enumerate(sizes) if not equal_sizes(size, x.shape[axis])]
    firsts = [_start(starts[axis], x.shape[axis] - sizes[axis]) for axis in partial]
    if not partial:
        return block
    if len(partial) == 1 and known_size(firsts[0]) is not None:
        return ops.update_slice(x, block, firsts[0], firsts[0] + sizes[partial[0]], axis=partial[0], step=1)
    order = partial + [axis for axis in range(x.ndim) if axis not in partial]
    grid = [firsts[at] + positions(sizes[axis], at, len(partial)) for at, axis in enumerate(partial)]
    return restored(ops.scatter(transposed(x, order), transposed(block, order), *grid, combine="set"), order)


@converts("pad")
def pad(
    x: Any,
    fill: Any,
    *,
    edge_padding_low: Sequence[Any],
    edge_padding_high: Sequence[Any],
    interior_padding: Sequence[Any] = (),
) -> Any:
    """A negative width crops."""
    for axis, gap in enumerate(interior_padding):
        x = x if same(gap, 0) else spaced(x, fill, axis, gap)
    pairs = list(zip(edge_padding_low, edge_padding_high))
    sizes = [at_least_zero(size + low + high) for size, (low, high) in zip(x.shape, pairs)]
    widths = [width if _is_margin(*pair) else at_least_zero(width) for pair in pairs for width in pair]
    if not all(same(width, 0) for width in widths):
        x = ops.pad(x, fill, *widths, mode="constant")
    for axis, (low, high) in enumerate(pairs):
        if not _is_margin(low, high):
            start = at_least_zero(-low)
            x = ops.slice_axis(x, start, start + sizes[axis], axis=axis, step=1)
    padded = Value(x)
    padded.require_sizes(sizes)
    return padded.compact


def _is_margin(low: Any, high: Any) -> bool:
    """Whether neither is negative: each on its own, or as the halves of a width."""
    before, after = known_size(low), known_size(high)
    if before is None or after is None:
        return False
    total = before + after
    return all(map(dims.is_nonnegative, [total] if total // 2 in (before, after) else [before, after]))


def spaced(x: Any, fill: Any, axis: int, gap: Any) -> Any:
    """With `gap` fills between neighbours along an axis."""
    shape, widths = list(x.shape), [0] * (2 * x.ndim + 2)
    shape[axis], widths[2 * axis + 3] = shape[axis] * (gap + 1), gap
    x = ops.reshape(ops.pad(ops.expand_dims(x, axes=(axis + 1,)), fill, *widths, mode="constant"), *shape)
    return ops.slice_axis(x, 0, at_least_zero(shape[axis] - gap), axis=axis, step=1)


@converts("dynamic_pad", takes="values")
def dynamic_pad(x: Value, fill: Value, low: Value, high: Value, interior: Value) -> Any:
    widths = {"edge_padding_low": integers(low), "edge_padding_high": integers(high)}
    return pad(x.array, fill.array, **widths, interior_padding=sizes_in(interior))
