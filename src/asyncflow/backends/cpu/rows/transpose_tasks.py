"""Launches a lone copy whose source and target are adjacent along different axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncflow.backends.cpu.machine.assembler import ceil_divide
from asyncflow.backends.cpu.rows.transposes import BLOCK, STRETCH, TransposeKernel, WeaveKernel
from asyncflow.loops.fusion import MIN_COLUMNS
from asyncflow.loops.views import count_of, merged_axes

if TYPE_CHECKING:
    from asyncflow.backends.cpu.launches import Launch, LaunchBuilder


def transpose_launch(builder: LaunchBuilder) -> Launch | None:
    """None if the group is anything else, or a row kernel would do as well."""
    node, *others = builder.group.nodes
    if others or node.op != "copy" or node.views[0].buffer is None:
        return None
    source, target = merged_axes(node.views[0], node.target)
    if source.strides.count(1) != 1 or target.strides.count(1) != 1:
        return None
    down, across = source.strides.index(1), target.strides.index(1)
    if down == across:
        return None
    stack = [axis for axis in range(len(target.shape)) if axis not in (down, across)]
    height, width = target.shape[down], target.shape[across]
    few = [side if isinstance(side, int) and side < MIN_COLUMNS else 0 for side in (height, width)]
    to_pixels = bool(few[1]) and not few[0] and target.strides[down] == width
    to_planes = bool(few[0]) and not few[1] and source.strides[across] == height
    if not (to_pixels or to_planes) and (any(few) or target.dtype.itemsize < 4):
        return None

    read, written = (
        builder.access(view.axes(stack), len(stack), 1)._replace(step=builder.number(view.strides[axis]))
        for view, axis in ((source, across), (target, down))
    )
    sides = builder.number(height), builder.number(width)
    matrices, work = builder.size(count_of(target.axes(stack).shape)), builder.size(target.count) * 4
    if to_pixels or to_planes:
        planes, pixels, length = (read, written, height) if to_pixels else (written, read, width)
        weave = WeaveKernel(
            len(builder.arguments), planes, pixels, to_pixels, max(few), builder.number(length)
        )
        return builder.launching(weave, matrices * ceil_divide(builder.size(length), STRETCH), work, 0)
    blocks = ceil_divide(builder.size(height), BLOCK) * ceil_divide(builder.size(width), BLOCK)
    return builder.launching(
        TransposeKernel(len(builder.arguments), read, written, *sides), matrices * blocks, work, 0
    )
