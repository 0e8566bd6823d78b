"""Chooses Winograd's method for a convolution, and shares its work among tasks."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.machine.memory import Arrangement
from asyncflow.backends.cpu.processor import current_target
from asyncflow.backends.cpu.products.integers import is_finite, whole_bound
from asyncflow.backends.cpu.products.tiles import Tiles, panel_width
from asyncflow.backends.cpu.windows import winograd
from asyncflow.backends.cpu.windows.depthwise_tasks import image_of
from asyncflow.ir import Array, Op
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.nodes import Node
from asyncflow.loops.views import View, new_view
from asyncflow.ops.rules import ints

if TYPE_CHECKING:
    from asyncflow.backends.cpu.launches import Launch, LaunchBuilder

# With fewer channels the transforms cost more than they save. With fewer patches, reading the filters does.
MIN_CHANNELS = 16
MIN_PATCHES = 16
# The patches of a task. Filters that overflow the second-level cache need more to repay fetching them.
BLOCK_PATCHES = 24
BLOCK_PATCHES_FOR_LARGE_FILTERS = 60
LARGE_FILTERS_BYTES = 256 * 1024
TASKS_PER_THREAD = 2


def suits(op: Op, filters: View) -> bool:
    attributes, depths = op.attributes, op.operands[1].shape[2:]
    is_plain = attributes["groups"] == 1 and attributes["strides"] == attributes["dilations"] == (1, 1)
    if not (is_plain and filters.shape[:2] == (3, 3) and filters.dtype.kind == "f" and filters.is_fixed):
        return False
    height, width = op.result.shape[1:3]
    patches = (height + 1) // 2 * ((width + 1) // 2)
    if 1 in (height, width) or (isinstance(patches, int) and patches < MIN_PATCHES):
        return False
    if min(ints(depths)) < MIN_CHANNELS or winograd.CHUNK % panel_width(current_target(), filters.dtype):
        return False
    # Quantised models rely on sums of whole numbers being exact.
    return whole_bound(filters) is None and is_finite(filters)


def convolved(lowering: Lowering, op: Op, x: View, filters: View) -> View:
    x = lowering.with_adjacent_columns(x)
    target = new_view(x.dtype, (x.shape[0], *op.result.shape[1:]))
    method = partial(_launch, op, x, filters.elements())
    lowering.nodes.append(
        Node("product", target.shape, target, arrays=(x,), combine="winograd", method=method)
    )
    return target


def _launch(op: Op, x: View, filters: Array, builder: LaunchBuilder) -> Launch:
    site, dtype, counts = builder.site, x.dtype, op.result.shape[1:3]
    channels, outputs = filters.shape[2:]
    shape = -(-outputs // winograd.CHUNK), winograd.POINTS, channels, winograd.CHUNK
    arrangement = Arrangement(dtype, shape, winograd.transformed_filters)
    width = panel_width(site.target, dtype, outputs)
    panels = site.packer.panels(filters, width, arrangement)

    high, wide = (ceil_divide(builder.size(count), 2) for count in counts)
    patches = builder.size(x.shape[0]) * high * wide
    most = BLOCK_PATCHES_FOR_LARGE_FILTERS if panels.nbytes > LARGE_FILTERS_BYTES else BLOCK_PATCHES
    blocks = ceil_divide(patches, most)
    groups: Amount = 1
    if site.threads > 1:
        wanted = site.threads * TASKS_PER_THREAD
        groups = smaller(ceil_divide(wanted, larger(blocks, 1)), len(panels))
        # Tasks are long, so each thread should get the same number.
        even = ceil_divide(larger(blocks * groups, wanted), site.threads) * site.threads
        blocks = larger(blocks, smaller(ceil_divide(even, groups), patches // (2 * site.target.tile_rows)))

    image = image_of(builder, op, x, filters.shape[:2])
    tables = builder.start(constant(np.zeros(channels, dtype))), builder.start(constant(panels))
    tiles = builder.code(Tiles(dtype, width))
    shares = builder.argument(patches), builder.argument(blocks), builder.argument(groups)
    return builder.launching(
        winograd.WinogradKernel(
            len(builder.arguments), builder.terms, image, outputs, *tables, tiles, *shares
        ),
        tasks=blocks * groups,
        work=patches * outputs * (winograd.POINTS * channels // 2 + 4 * builder.element_work),
        scratch_bytes=winograd.scratch_elements(most, channels) * dtype.itemsize,
    )
