"""Chooses the kernel for a convolution or a pool."""

import numpy as np

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.integers import centred, in_lanes, narrowed
from asyncflow.backends.cpu.products.tiles import panel_width
from asyncflow.backends.cpu.windows import depthwise, winograd
from asyncflow.ir import BOOL, Array, Op
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.rules import windows
from asyncflow.loops.views import View


def _merged_groups(filters: Array, groups: int) -> tuple[Array, int]:
    """Neighbouring groups as one, with zeros between them, until they fill the width of a tile."""
    *window, inputs, outputs = filters.shape
    most = panel_width(current_processor(), filters.dtype) * groups // outputs
    merged = max((count for count in range(1, most + 1) if groups % count == 0), default=1)
    if merged == 1:
        return filters, groups
    owner = np.arange(outputs) // (outputs // groups) % merged
    blocks = np.where(np.arange(merged)[:, None, None] == owner, filters[..., None, :, :], 0)
    return blocks.reshape(*window, merged * inputs, outputs), groups // merged


@RULES.rule("conv", "integer_conv", accepts=windows.has_fixed_filters)
def _conv(lowering: Lowering, op: Op) -> View:
    (given, filters), groups = windows.image_and_filters(lowering, op), op.attributes["groups"]
    known, padding = op.operands[1].constant, [(0, 0), *op.attributes["padding"], (0, 0)]
    x = given if op.name == "conv" else centred(lowering, op, given)
    if winograd.suits(op, filters):
        return winograd.convolved(lowering, op, x, filters)
    # That kernel leaves the padding out, which is right unless a zero there would meet an infinity.
    keeps_channels_apart = filters.shape[-2:] == (1, groups) and filters.is_whole
    if keeps_channels_apart and depthwise.suits(op, x) and filters.is_finite:
        return depthwise.combined(lowering, op, x, filters)
    if known is not None and groups > 1 and known.shape[-2] > 1 and x.dtype.kind == "f":
        known, groups = _merged_groups(known, groups)
        filters = constant(known)
    matrices, is_padded = windows.matrices_of(lowering, filters, groups), any(map(any, padding))
    if op.name != "conv" and (
        narrow := narrowed(lowering, op, given, matrices, filters.shape[-2], is_padded)
    ):
        image = narrow.elements
        image = lowering.padded(image, narrow.padding(lowering), padding) if is_padded else image
        patches = windows.windows_of(op, in_lanes(lowering, image), filters.shape[:-2])
        sums = windows.by_group(lowering, patches, matrices, len(filters.shape))
        result = windows.with_groups_joined(lowering, narrow.corrected(lowering, sums, matrices))
    else:
        result = windows.convolved(lowering, op, x, filters, groups)
    if groups != op.attributes["groups"]:
        # The zeros would carry one group's NaN or infinity into its neighbours.
        lowering.require(lowering.apply("isfinite", BOOL, result))
    return result


@RULES.rule("pool")
def _pool(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    return (depthwise.combined if depthwise.suits(op, x) else windows.pooled)(lowering, op, x)
