"""General dot products and convolution. Each multiplies in its result's dtype, if that is the wider."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.layers import conv, flipped
from asyncflow.importers.common.operands import cast, is_constant, product, zero
from asyncflow.importers.stablehlo.converters.slicing import cut, pad
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import (
    Value,
    integers,
    reshaped,
    restored,
    transposed,
    with_axes,
)
from asyncflow.ir import DType
from asyncflow.ir.dtypes import is_float, portable

Axes = Sequence[int]


def _factors(a: Any, b: Any, dtype: DType) -> tuple[Any, Any]:
    if not a.dtype == b.dtype == dtype or not is_float(dtype):
        dtypes = [portable(each) for each in (a.dtype, b.dtype, dtype)]
        is_integral = all(each.kind in "biu" for each in dtypes)
        # Integers wrap round, so those of the result lose nothing that it would hold.
        dtype = dtypes[2] if is_integral else np.result_type(*(x for x in dtypes if x.kind in "fc"))
    return cast(a, dtype), cast(b, dtype)


@converts("dot_general")
def dot_general(
    a: Any,
    b: Any,
    *,
    dtype: DType,
    lhs_batching_dimensions: Axes = (),
    rhs_batching_dimensions: Axes = (),
    lhs_contracting_dimensions: Axes = (),
    rhs_contracting_dimensions: Axes = (),
) -> Any:
    a, b = _factors(a, b, dtype)
    left = _Factor(a, lhs_batching_dimensions, lhs_contracting_dimensions)
    right = _Factor(b, rhs_batching_dimensions, rhs_contracting_dimensions)
    # `einsum` and `vmap` may put the weights first. A product is fastest summing along its left rows.
    if right.sums_along_rows and not is_constant(b) and (is_constant(a) or not left.sums_along_rows):
        stack, columns, rank = len(left.batch), len(right.free), len(left.batch + left.free + right.free)
        order = [*range(stack), *range(stack + columns, rank), *range(stack, stack + columns)]
        return transposed(cast(_product(right, left), dtype), order)
    return cast(_product(left, right), dtype)


class _Factor:
    def __init__(self, array: Any, batch: Axes, summed: Axes) -> None:
        self.array, self.batch, self.summed = array, list(batch), list(summed)
        self.free = [axis for axis in range(array.ndim) if axis not in (*batch, *summed)]
        self.sums_along_rows = array.ndim - 1 in summed

    def sizes(self, axes: Axes) -> list[Any]:
        return [self.array.shape[axis] for axis in axes]


def _product(left: _Factor, right: _Factor) -> Any:
    stack, rows, columns = left.sizes(left.batch), left.sizes(left.free), right.sizes(right.free)
    a = transposed(left.array, left.batch + left.free + left.summed)
    b = transposed(right.array, right.batch + right.summed + right.free)
    if not left.summed:
        a = with_axes(a, range(a.ndim, a.ndim + len(columns)))
        return a * with_axes(b, range(len(stack), len(stack) + len(rows)))
    # One matrix serves any number of leading axes, which may then stay as they are.
    leading, depth = rows if rows and not stack else [*stack, product(rows)], product(left.sizes(left.summed))
    result = ops.matmul(reshaped(a, [*leading, depth]), reshaped(b, [*stack, depth, product(columns)]))
    return reshaped(result, stack + rows + columns)


@converts("dot")
def dot(a: Any, b: Any, *, dtype: DType) -> Any:
    return dot_general(
        a, b, dtype=dtype, lhs_contracting_dimensions=[a.ndim - 1], rhs_contracting_dimensions=[0]
    )


@converts("einsum")
def einsum(a: Any, b: Any, *, einsum_config: str, dtype: DType) -> Any:
    return cast(np.einsum(einsum_config, *_factors(a, b, dtype)), dtype)


@converts("convolution", "dynamic_conv", takes="values")
def convolution(
    lhs: Value,
    rhs: Value,
    dynamic_padding: Value | None = None,
    *,
    dtype: DType,
    layouts: Sequence[Sequence[str]],
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Sequence[int] = (),
    padding: Sequence[Sequence[Any]] = (),
    lhs_dilation: Sequence[int] = (),
    rhs_dilation: Sequence[int] = (),
    window_reversal: Sequence[bool] = (),
) -> Any:
    """`layouts` names the axes of the image, the filters and the result."""
    spatial = [str(axis) for axis in range(lhs.ndim - 2)]
    orders = [["b", *spatial, "f"], [*spatial, "i", "o"], ["b", *spatial, "f"]]
    image_order, filter_order, result_order = (
        list(map(own.index, order)) for own, order in zip(layouts, orders)
    )
    x, filters = _factors(transposed(lhs.array, image_order), transposed(rhs.array, filter_order), dtype)
    for axis in np.flatnonzero(window_reversal).tolist():
        filters = flipped(filters, axis)
    if batch_group_count > 1:
        x = _batch_groups_as_features(x, batch_group_count)
    if dynamic_padding is not None:
        widths = integers(dynamic_padding)
        padding = list(zip(widths[::2], widths[1::2]))
    if not spatial:
        x, filters = ops.expand_dims(x, axes=(1,)), ops.expand_dims(filters, axes=(0,))
    ones, pairs = (1,) * (x.ndim - 2), padding or [(0, 0)] * (x.ndim - 2)
    steps = (
        tuple(window_strides or ones),
        tuple(rhs_dilation or ones),
        pairs,
        feature_group_count * batch_group_count,
    )
    y = (
        _dilated(x, filters, tuple(lhs_dilation), *steps)
        if set(lhs_dilation) - {1}
        else _plain(x, filters, *steps)
    )
    return restored(cast(y if spatial else ops.squeeze(y, axes=(1,)), dtype), result_order)


def _batch_groups_as_features(x: Any, groups: int) -> Any:
    batch, *spatial, channels = x.shape
    split = np.moveaxis(ops.reshape(x, groups, batch // groups, *spatial, channels), 0, -2)
    return ops.reshape(split, batch // groups, *spatial, groups * channels)


def _with_margins(x: Any, pairs: Sequence[Sequence[Any]]) -> Any:
    low, high = zip((0, 0), *pairs, (0, 0))
    return pad(x, zero(x.dtype), edge_padding_low=low, edge_padding_high=high)


def _plain(x: Any, filters: Any, strides: Axes, dilations: Axes, pairs: Sequence[Any], groups: int) -> Any:
    if not all(is_constant(width) and width >= 0 for pair in pairs for width in pair):
        x, pairs = _with_margins(x, pairs), [(0, 0)] * len(pairs)
    return conv(x, filters, strides, dilations, pairs, groups)


def _dilated(
    x: Any, filters: Any, gaps: Axes, strides: Axes, dilations: Axes, pairs: Sequence[Any], groups: int
) -> Any:
    """A transposed convolution skips the zeros between the pixels. Its padding is the filters' reach."""
    reaches = [(taps - 1) * dilation for taps, dilation in zip(filters.shape, dilations)]
    for axis in range(len(gaps)):
        filters = flipped(filters, axis)
    y = ops.conv_transpose(x, filters, strides=gaps, dilations=dilations, groups=groups)
    y = _with_margins(y, [(low - reach, high - reach) for (low, high), reach in zip(pairs, reaches)])
    return cut(y, start_indices=[0] * y.ndim, limit_indices=y.shape, strides=[1, *strides, 1])
