"""Chooses the depthwise kernel for a convolution or a pool, and shares its work among tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from asyncflow.backends.cpu.machine.assembler import ceil_divide, smaller
from asyncflow.backends.cpu.rows.body import ROW_SLACK
from asyncflow.backends.cpu.windows.depthwise import ABREAST, STRIP, Axis, DepthwiseKernel, Image
from asyncflow.ir import Op
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.nodes import Node
from asyncflow.loops.views import View, new_view

if TYPE_CHECKING:
    from asyncflow.backends.cpu.launches import Launch, LaunchBuilder

# With fewer, it is better that vectors run along a row of the image.
MIN_CHANNELS = 8
# The kernel finds the edges of the image by arithmetic that must not overflow.
MAX_STEP = 2**24
TASKS_PER_THREAD = 8


def suits(op: Op, x: View) -> bool:
    steps = [step for name in ("window", "strides", "dilations") for step in op.attributes.get(name, ())]
    is_modest = max(*steps, *map(max, op.attributes["padding"])) <= MAX_STEP
    return is_modest and len(x.shape) <= 4 and isinstance(x.shape[-1], int) and x.shape[-1] >= MIN_CHANNELS


def combined(lowering: Lowering, op: Op, x: View, combine: str, filters: View | None = None) -> View:
    """Pools an image or, given contiguous filters, convolves each channel alone."""
    x = lowering.with_adjacent_columns(x)
    target = new_view(x.dtype, (x.shape[0], *op.result.shape[1:-1], x.shape[-1]))
    arrays, method = (x,) if filters is None else (x, filters), partial(_launch, op, x, combine, filters)
    lowering.nodes.append(Node("product", target.shape, target, (), arrays, "depthwise", method))
    return target


def image_of(builder: LaunchBuilder, op: Op, x: View, window: Sequence[Any]) -> Image:
    """The operand of a convolution or a pool, with a height of one if it has a single axis."""
    steps = window, op.attributes["strides"], op.attributes["dilations"]
    axes = [Axis(1, 0, 1, 1, 1, 1, 0)]
    for at, (before, _) in enumerate(op.attributes["padding"]):
        sizes = x.shape[at + 1], x.strides[at + 1], op.result.shape[at + 1]
        axes.append(Axis._make([*map(builder.number, sizes), *(int(step[at]) for step in steps), before]))
    channels = x.shape[-1]
    assert isinstance(channels, int)
    return Image(builder.start(x), x.dtype, builder.number(x.strides[0]), axes[-2], axes[-1], channels)


def _launch(op: Op, x: View, combine: str, filters: View | None, builder: LaunchBuilder) -> Launch:
    image = image_of(builder, op, x, op.attributes["window"] if filters is None else filters.shape[:-2])
    *outer, width = map(builder.size, (x.shape[0], *op.result.shape[1:-1]))
    lines = math.prod(outer)
    strips = lines * ceil_divide(width, STRIP)
    tasks = smaller(strips, builder.site.threads * TASKS_PER_THREAD)
    weights = None if filters is None else builder.start(filters)
    shares = builder.argument(strips), builder.argument(tasks)
    pixel_work = (builder.element_work + image.down.taps * image.across.taps) * image.channels
    return builder.launching(
        DepthwiseKernel(len(builder.arguments), builder.terms, image, combine, weights, *shares),
        tasks=tasks,
        work=lines * width * pixel_work,
        scratch_bytes=(ABREAST * image.channels + ROW_SLACK) * x.dtype.itemsize,
    )
