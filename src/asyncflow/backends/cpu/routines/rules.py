"""Rules for running totals, scatters, and the best elements of a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger
from asyncflow.backends.cpu.routines.kernels import STRIP, ScanKernel, ScatterKernel, TopKernel
from asyncflow.ir import INT64, Op, Size
from asyncflow.loops.lowering import Lowering, rule
from asyncflow.loops.nodes import Node
from asyncflow.loops.rules.movement import known_size, sizes_known
from asyncflow.loops.views import View, count_of, new_view

if TYPE_CHECKING:
    from asyncflow.backends.cpu.launches import Launch, LaunchBuilder

TASKS_PER_THREAD = 4
# In the machine's units of work: a scalar step that waits for the last, and an entry's way through a heap.
STEP_WORK = 8
HEAP_WORK = 1000


def _add_routine(
    lowering: Lowering,
    name: str,
    target: View,
    arrays: Sequence[View],
    launch: Callable[[LaunchBuilder], Launch],
) -> View:
    lowering.assembler.require_at_most(1, target.count)
    lowering.nodes.append(Node("routine", target.shape, target, (), tuple(arrays), name, launch))
    return target


def _per_task(builder: LaunchBuilder, count: Amount) -> Amount:
    return larger(ceil_divide(count, builder.site.threads * TASKS_PER_THREAD), 1)


@rule("cumsum", "cumprod")
def _scan(lowering: Lowering, op: Op) -> View:
    x = lowering.in_memory(lowering.view(op.operands[0]))
    order = x.memory_order() or range(len(x.shape))
    x, axis = x.axes(order), order.index(op.attributes["axis"] % len(order))
    x = x if x.is_contiguous else lowering.copied(x)
    target = new_view(x.dtype, x.shape)
    launch = partial(_launch_scan, "add" if op.name == "cumsum" else "multiply", x, target, axis)
    return _add_routine(lowering, op.name, target, [x], launch).restored(order)


def _launch_scan(combine: str, x: View, target: View, axis: int, builder: LaunchBuilder) -> Launch:
    matrices, columns = builder.size(count_of(x.shape[:axis])), count_of(x.shape[axis + 1 :])
    strips = matrices * ceil_divide(builder.size(columns), STRIP)
    per_task, places = _per_task(builder, strips), (builder.start(x), builder.start(target))
    sizes = (
        builder.argument(matrices),
        builder.argument(builder.size(x.shape[axis])),
        builder.argument(per_task),
    )
    width = builder.number(columns)
    return builder.launching(
        ScanKernel(len(builder.arguments), combine, x.dtype, *places, *sizes, columns=width),
        tasks=ceil_divide(strips, per_task),
        work=builder.size(x.count) * (STEP_WORK if columns == 1 else 2),
        scratch_bytes=0,
    )


def _has_plain_updates(op: Op) -> bool:
    x, updates, *indices = op.operands
    return updates.ndim <= max(index.ndim for index in indices) + x.ndim - len(indices)


@rule("scatter", accepts=_has_plain_updates)
def _scatter(lowering: Lowering, op: Op) -> View:
    x, updates, *indices = (lowering.view(operand) for operand in op.operands)
    picks, row = lowering.common_shape(*(index.shape for index in indices)), x.shape[len(indices) :]
    indices = [lowering.broadcast(lowering.in_memory(index), picks) for index in indices]
    updates = lowering.broadcast(lowering.in_memory(updates), (*picks, *row))
    updates, target = lowering.reshape(updates, (*picks, count_of(row))), lowering.copied(x)
    launch = partial(_launch_scatter, op.attributes["combine"], target, updates, indices)
    return _add_routine(lowering, "scatter", target, [target, updates, *indices], launch)


def _launch_scatter(
    combine: str, target: View, updates: View, indices: Sequence[View], builder: LaunchBuilder
) -> Launch:
    rank, columns = len(updates.shape) - 1, updates.shape[-1]
    picks = builder.size(count_of(updates.shape[:-1]))
    rows = builder.access(updates.axes(range(rank)), rank, 1)._replace(
        step=builder.number(updates.strides[-1])
    )
    accesses = tuple(builder.access(index, rank, 1) for index in indices)
    sizes = tuple(map(builder.number, target.shape[: len(indices)]))
    parts = builder.start(target), rows, accesses, sizes, builder.argument(picks), builder.number(columns)
    work = picks * (builder.size(columns) + STEP_WORK)
    return builder.launching(ScatterKernel(len(builder.arguments), combine, *parts), 1, work, 0)


@rule("top_indices", accepts=lambda op: op.operands[0].dtype.kind != "b" and sizes_known(1)(op))
def _top_indices(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    lowering.assembler.require_at_most(0, known_size(op.operands[1]))
    axis = op.attributes["axis"] % len(x.shape)
    order = [*(at for at in range(len(x.shape)) if at != axis), axis]
    x, count = lowering.with_adjacent_columns(x.axes(order)), op.result.shape[axis]
    target = new_view(INT64, (*x.shape[:-1], count))
    launch = partial(_launch_top, op.attributes["largest"], x, target, count)
    return _add_routine(lowering, op.name, target, [x], launch).restored(order)


def _launch_top(largest: bool, x: View, target: View, count: Size, builder: LaunchBuilder) -> Launch:
    rank = len(x.shape) - 1
    rows, columns, kept = map(builder.size, (count_of(x.shape[:-1]), x.shape[-1], count))
    per_task = _per_task(builder, rows)
    places = builder.access(x.axes(range(rank)), rank, 1), builder.start(target)
    sizes = [builder.argument(size) for size in (rows, columns, kept, per_task)]
    return builder.launching(
        TopKernel(len(builder.arguments), largest, *places, *sizes),
        tasks=ceil_divide(rows, per_task),
        work=rows * (columns + kept * HEAP_WORK),
        scratch_bytes=kept * 2 * INT64.itemsize,
    )
