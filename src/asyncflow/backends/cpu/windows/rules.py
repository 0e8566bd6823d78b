"""Chooses the kernel for a convolution or a pool."""

import math

import numpy as np

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.integers import Factors, Weights, in_lanes
from asyncflow.backends.cpu.products.tiles import panel_width
from asyncflow.backends.cpu.windows import depthwise, winograd, winograd_lines
from asyncflow.backends.cpu.windows.winograd_filters import may_transform
from asyncflow.ir import BOOL, Array, DType, Op
from asyncflow.ir.dtypes import INT32
from asyncflow.loops.lowering import Lowering, constant, scalar
from asyncflow.loops.rules import quantised, windows
from asyncflow.loops.views import View
from asyncflow.ops.rules import ints


def _merged_groups(filters: Array, groups: int, sums: DType) -> tuple[Array, int]:
    """Neighbouring groups as one, with zeros between them, until they fill the width of a tile."""
    *window, inputs, outputs = filters.shape
    most = panel_width(current_processor(), sums) * groups // outputs
    merged = max((count for count in range(1, most + 1) if groups % count == 0), default=1)
    if merged == 1:
        return filters, groups
    owner = np.arange(outputs) // (outputs // groups) % merged
    blocks = np.where(np.arange(merged)[:, None, None] == owner, filters[..., None, :, :], 0)
    return blocks.reshape(*window, merged * inputs, outputs), groups // merged


def _keeps_channels_apart(op: Op, x: View, filters: View) -> bool:
    return filters.shape[-2:] == (1, op.attributes["groups"]) and filters.is_whole and depthwise.suits(op, x)


def _has_few_outputs(filters: View) -> bool:
    """Whether a tile would leave most of its lanes empty, while the channels could fill them."""
    (*depth, outputs), lanes = ints(filters.shape), current_processor().vector_bytes // filters.dtype.itemsize
    return filters.dtype.kind == "f" and outputs * 5 <= lanes <= depth[-1] and math.prod(depth) >= 4 * lanes


def _by_dot_products(lowering: Lowering, op: Op, x: View, filters: View) -> View:
    """Each channel is folded over the window, and then the channels are added up."""
    margins, rank = [(0, 0), *op.attributes["padding"], (0, 0)], len(filters.shape)
    image = lowering.with_adjacent_columns(lowering.padded(x, scalar(0, x.dtype), margins))
    # Both as [batch, *positions, output, channel, *window].
    left = windows.windows_of(op, image, filters.shape[:-2]).inserted(rank - 1, filters.shape[-1])
    left = left.axes([*range(rank), 2 * rank - 2, *range(rank, 2 * rank - 2)])
    turned = filters.axes([rank - 1, *range(rank - 1)])
    turned = constant(turned.elements()) if turned.is_fixed else lowering.copied(turned)
    right = lowering.broadcast(turned.axes([0, rank - 1, *range(1, rank - 1)]), left.shape)
    return lowering.reduce("add", lowering.fold("add", rank + 1, left, right))


def winograd_method(op: Op) -> winograd.Method | None:
    """The one that suits a convolution's shapes, if its filters are constants that may be transformed."""
    return winograd.method_for(op) or winograd_lines.method_for(op)


def _convolved(lowering: Lowering, op: Op, x: View, filters: View) -> View:
    groups = op.attributes["groups"]
    if filters.is_fixed and (method := winograd_method(op)) and may_transform(filters.elements()):
        return winograd.convolved(lowering, op, x, method, filters.elements())
    if groups == 1 and _has_few_outputs(filters):
        return _by_dot_products(lowering, op, x, filters)
    # That kernel leaves the padding out, which is right unless a zero there would meet an infinity.
    if _keeps_channels_apart(op, x, filters) and filters.is_finite:
        return depthwise.combined(lowering, op, x, filters)
    if filters.is_fixed and groups > 1 and filters.shape[-2] != 1 and x.dtype.kind == "f":
        known, groups = _merged_groups(filters.elements(), groups, x.dtype)
        filters = constant(known)
    result = windows.convolved(lowering, op, x, filters, groups)
    if groups != op.attributes["groups"]:
        # The zeros would carry one group's NaN or infinity into its neighbours.
        lowering.require(lowering.apply("isfinite", BOOL, result))
    return result


@RULES.rule("conv", accepts=windows.has_fixed_filters)
def _conv(lowering: Lowering, op: Op) -> View:
    return _convolved(lowering, op, *windows.image_and_filters(lowering, op))


def in_integer_tiles(lowering: Lowering, op: Op, x: View, weights: Weights, groups: int) -> View:
    factors, window, rank = Factors.of(lowering, op, x, weights), weights.steps.shape[:-2], len(x.shape)
    row_sums = None
    if weights.offset is not None:
        pixels = windows.windows_of(op, factors.row_sums(lowering).inserted(rank - 1, 1), window)
        row_sums = lowering.fold("add", rank - 1, pixels)
    matrices = windows.matrices_of(lowering, weights.steps, groups)
    sums = windows.by_group(lowering, windows.windows_of(op, factors.lanes(lowering), window), matrices, rank)
    return factors.corrected(lowering, windows.with_groups_joined(lowering, sums), row_sums)


@RULES.rule("integer_conv", accepts=quantised.is_plain_conv)
def _integer_conv(lowering: Lowering, op: Op) -> View:
    (x, filters), groups = windows.image_and_filters(lowering, op), op.attributes["groups"]
    known, zero = quantised.known_weights(op), op.operands[2]
    if known is not None and _keeps_channels_apart(op, x, filters) and zero.ndim == 0:
        return depthwise.of_bytes(lowering, op, x, known, lowering.view(zero))
    if known is not None and groups > 1 and known.shape[-2] > 1:
        known, groups = _merged_groups(known, groups, INT32)
    # Only the last group could be filled up to whole lanes.
    if known is not None and (groups == 1 or known.shape[-2] % INT32.itemsize == 0):
        weights = in_lanes(op, known, may_offset=op.attributes["groups"] == 1)
        if weights is not None:
            return in_integer_tiles(lowering, op, x, weights, groups)
    floats = quantised.image_and_filters_in_floats(lowering, op)
    return quantised.as_sums(lowering, _convolved(lowering, op, *floats))


@RULES.rule("pool")
def _pool(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    return (depthwise.combined if depthwise.suits(op, x) else windows.pooled)(lowering, op, x)
