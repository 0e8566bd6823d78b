"""Reductions over sliding windows: pooling, running totals, and the gradient of a pool."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.layers import flipped, pool, widened
from asyncflow.importers.common.operands import cast, is_constant, same, zero
from asyncflow.importers.stablehlo.conversion import Region
from asyncflow.importers.stablehlo.converters.indexing import scattered
from asyncflow.importers.stablehlo.converters.reductions import folded, is_neutral, reduced
from asyncflow.importers.stablehlo.converters.slicing import pad
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.importers.stablehlo.registry import converts, dtype_of
from asyncflow.importers.stablehlo.values import (
    Value,
    at_least_zero,
    broadcast,
    equal_sizes,
    integers,
    restored,
    transposed,
    with_axes,
)
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.arrays.ufunc_methods import ufunc_accumulate


class _Slide(NamedTuple):
    """How the window moves along one axis. Each is an int or a traced size."""

    taps: Any
    stride: Any
    base_dilation: Any
    dilation: Any
    low: Any
    high: Any

    @property
    def is_still(self) -> bool:
        return all(map(same, self, (1, 1, 1, 1, 0, 0)))


def _slides(
    window: Sequence[Any], strides: Sequence[Any], gaps: Sequence[Any], dilations: Sequence[Any], padding: Any
) -> list[_Slide]:
    ones = [1] * len(window)
    columns = window, strides or ones, gaps or ones, dilations or ones, padding or [(0, 0)] * len(window)
    return [_Slide(*steps, *pair) for *steps, pair in zip(*columns)]


def _moving(slides: Sequence[_Slide]) -> list[int]:
    return [axis for axis, slide in enumerate(slides) if not slide.is_still]


@converts("reduce_window", takes="values")
def reduce_window(
    *operands: Value,
    regions: list[Region],
    operation: Operation,
    window_dimensions: Sequence[Any],
    window_strides: Sequence[Any] = (),
    base_dilations: Sequence[Any] = (),
    window_dilations: Sequence[Any] = (),
    padding: Sequence[Any] = (),
) -> list[Any]:
    slides = _slides(window_dimensions, window_strides, base_dilations, window_dilations, padding)
    region, initials = regions[0], operands[len(operands) // 2 :]
    arrays = [cast(x.array, dtype_of(type)) for x, type in zip(operands, operation.result_types)]
    firsts = [cast(initial.array, x.dtype) for initial, x in zip(initials, arrays)]
    moving, name = _moving(slides), region.lone_op
    if len(moving) == 1 and (running := _running(arrays, initials, moving[0], slides[moving[0]], region)):
        return running
    is_fixed = all(is_constant(*slide[:4]) for slide in slides)
    is_real = is_float(arrays[0].dtype) or arrays[0].dtype.kind in "iu"
    if (
        moving
        and is_fixed
        and is_real
        and name in ("add", "maximum", "minimum")
        and is_neutral(initials[0], name)
    ):
        return [_pooled(arrays[0], firsts[0], slides, name)]
    taps = [_taps(x, first, slides) for x, first in zip(arrays, firsts)]
    return reduced(taps, initials, range(len(slides), taps[0].ndim), region)


@converts("@stablehlo.dynamic_reduce_window", takes="values")
def dynamic_reduce_window(*operands: Value, regions: list[Region], operation: Operation) -> list[Any]:
    *steps, widths = map(integers, operands[-5:])
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    pairs = list(zip(widths[::2], widths[1::2]))
    return reduce_window(
        *operands[:-5], regions=regions, operation=operation, padding=pairs, **dict(zip(names, steps))
    )


def _padded(x: Any, fill: Any, slides: Sequence[_Slide]) -> Any:
    low, high, gaps = ([slide[at] for slide in slides] for at in (4, 5, 2))
    return pad(
        x, fill, edge_padding_low=low, edge_padding_high=high, interior_padding=[gap - 1 for gap in gaps]
    )


def _pooled(x: Any, neutral: Any, slides: Sequence[_Slide], name: str) -> Any:
    """The first axis that is still is the pool's batch, and the last its channels."""
    moving = _moving(slides)
    still = [axis for axis in range(x.ndim) if axis not in moving]
    if not all(slide.base_dilation == 1 and is_constant(*slide) and min(slide) >= 0 for slide in slides):
        x, slides = _padded(x, neutral, slides), [slide._replace(low=0, high=0) for slide in slides]
    batch, channels = still[:1], still[1:][-1:]
    spatial = [axis for axis in range(x.ndim) if axis not in batch + channels]
    added = [0] * (not batch) + [len(spatial) + 1] * (not channels)
    image = with_axes(transposed(x, batch + spatial + channels), added)
    taps, strides, _, dilations, low, high = zip(*(slides[axis] for axis in spatial))
    mirror = np.negative if is_float(x.dtype) else np.invert
    image = image if name != "minimum" else mirror(image)
    y = pool(image, "sum" if name == "add" else "max", taps, strides, dilations, list(zip(low, high)))
    y = y if name != "minimum" else mirror(y)
    return restored(ops.squeeze(y, axes=tuple(added)) if added else y, batch + spatial + channels)


def _taps(x: Any, fill: Any, slides: Sequence[_Slide]) -> Any:
    """The elements of each window, along a further last axis for each one that it moves on."""
    x = _padded(x, fill, slides)
    for axis in _moving(slides):
        slide = slides[axis]
        count = at_least_zero((x.shape[axis] - (slide.taps - 1) * slide.dilation - 1) // slide.stride + 1)
        places = positions(count, 0, 2) * slide.stride + ops.iota(slide.taps) * slide.dilation
        x = np.moveaxis(ops.take(x, places, axis=axis), axis + 1, -1)
    return x


def _running(
    arrays: list[Any], initials: Sequence[Value], axis: int, slide: _Slide, region: Region
) -> list[Any] | None:
    """JAX writes a running total as a window as long as the axis, padded so that it grows from one end."""
    size, name = arrays[0].shape[axis], region.lone_op
    directions = [(size, 1, 1, 1, size - 1, 0), (size, 1, 1, 1, 0, size - 1)]
    forwards, backwards = (all(map(equal_sizes, slide, direction)) for direction in directions)
    if not (forwards or backwards):
        return None
    arrays = arrays if forwards else [flipped(x, axis) for x in arrays]
    if name in ("add", "multiply", "maximum", "minimum") and is_neutral(initials[0], name):
        scan = {"add": ops.cumsum, "multiply": ops.cumprod}.get(name)
        wide = widened(arrays[0])
        total = scan(wide, axis=axis) if scan else ufunc_accumulate(wide, ufunc=name, axis=axis)
        totals = [cast(total, arrays[0].dtype)]
    else:
        firsts = [cast(initial.array, x.dtype) for initial, x in zip(initials, arrays)]
        totals = _doubled(arrays, firsts, axis, region, forwards)
    return totals if forwards else [flipped(x, axis) for x in totals]


def _doubled(arrays: list[Any], firsts: list[Any], axis: int, region: Region, forwards: bool) -> list[Any]:
    """Each step doubles the stretch that every element sums up."""
    size, shape = arrays[0].shape[axis], arrays[0].shape

    def step(reach: Any, *totals: Any) -> tuple[Any, ...]:
        places = ops.iota(size) - reach
        inside = with_axes(places >= 0, range(1, len(shape) - axis))
        taken = (ops.take(x, np.maximum(places, 0), axis=axis) for x in totals)
        earlier = [ops.where(inside, x, first) for x, first in zip(taken, firsts)]
        return 2 * reach, *region.on_elements(*((*earlier, *totals) if forwards else (*totals, *earlier)))

    return list(control.while_loop(lambda reach, *_: reach < size, step, (np.int64(1), *arrays))[1:])


@converts("select_and_scatter")
def select_and_scatter(
    x: Any,
    source: Any,
    initial: Any,
    *,
    regions: list[Region],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] = (),
    padding: Sequence[Any] = (),
) -> list[Any]:
    """Each window chooses one of its elements, never its padding, and that place gets the window's source."""
    slides, (prefers_left, combine) = _slides(window_dimensions, window_strides, (), (), padding), regions
    moving, outside = _moving(slides) or [0], np.array(-1, np.int64)
    grid = [positions(size, axis, x.ndim) for axis, size in enumerate(x.shape)]
    fills = [zero(x.dtype), *[outside] * len(moving)]
    arrays = [x, *(broadcast(grid[axis], x.shape) for axis in moving)]
    taps = [_taps(array, fill, slides) for array, fill in zip(arrays, fills)]

    def chosen(*both: Any) -> list[Any]:
        left, right = both[: len(taps)], both[len(taps) :]
        stays = (right[1] < 0) | ((left[1] >= 0) & prefers_left.on_elements(left[0], right[0])[0])
        return [ops.where(stays, a, b) for a, b in zip(left, right)]

    _, *places = folded(chosen, taps, fills, range(x.ndim, taps[0].ndim))
    for axis, place in zip(moving, places):
        grid[axis] = np.maximum(place, 0)
    return scattered([broadcast(initial, x.shape)], [source], grid, {moving[0]: places[0] >= 0}, combine)
