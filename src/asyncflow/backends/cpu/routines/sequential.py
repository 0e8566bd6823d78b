"""Kernels whose steps depend on one another: running totals, scatters, and picking the best of a row."""

from typing import NamedTuple, cast

import numpy as np

from asyncflow.backends.cpu.launches import RULES, TASKS_PER_THREAD, Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.spans import spans
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger
from asyncflow.backends.cpu.routines.ordering import Heap, key_dtype, ordered
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cpu.rows.body import Share, checked_index, kernel_entry
from asyncflow.ir import INT64, Attributes, DType, Op
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.nodes import Routine
from asyncflow.loops.rules.movement import known_size
from asyncflow.loops.terms import Access, Argument, Number
from asyncflow.loops.views import View, count_of, new_view
from asyncflow.ops import scatter, slice_axis
from asyncflow.ops.builder import infer_results
from asyncflow.ops.flow.in_place import PathOp, write
from asyncflow.ops.registry import definition_of
from asyncflow.ops.rules import scalar_of

# The columns whose running totals one task takes down an array together.
STRIP = 256
# In the machine's units of work: a scalar step that waits for the last, and an entry's way through a heap.
STEP_WORK = 8
HEAP_WORK = 1000


def _lanes(f: Function, dtype: DType, columns: Number) -> int:
    return 1 if columns == 1 else f.cpu.vector_bytes // max(dtype.itemsize, 4)


class ScanKernel(NamedTuple):
    """Running totals down each of a stack of contiguous matrices, in NumPy's order."""

    combine: str
    dtype: DType
    source: Argument
    target: Argument
    strips: Share
    height: Argument
    columns: Number

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        combine = OPERATIONS[self.combine].emit
        height, columns = arguments[self.height], arguments[self.columns]
        across, lanes = columns.ceil_divide(STRIP), _lanes(f, self.dtype, self.columns)
        with f.loop(*arguments.bounds(self.strips)) as strip:
            corner, first = strip // across * height * columns, strip % across * STRIP
            source, target = (arguments[at].pointer(self.dtype) + corner for at in (self.source, self.target))
            for span in spans(f, first, (first + STRIP).at_most(columns), lanes):
                total = f.variable(arguments.load(source, 1, span))
                arguments.store(target, 1, span, total.value)
                with f.loop(1, height) as row:
                    total.value = combine(total.value, arguments.load(source + row * columns, 1, span))
                    arguments.store(target + row * columns, 1, span, total.value)


class ScatterKernel(NamedTuple):
    """Combines rows of updates into the rows that indices pick, in order. It is one task."""

    combine: str
    target: Access
    updates: Access
    indices: tuple[Access, ...]
    axes: tuple[tuple[Number, Number], ...]  # The size and the stride of each that they index.
    picks: Argument
    columns: Number

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        dtype = self.updates.dtype
        columns = arguments[self.columns]
        with f.loop(0, arguments[self.picks]) as pick:
            target, step = arguments.pointer(self.target, pick), self.target.step
            for access, (size, stride) in zip(self.indices, self.axes):
                index, is_outside = checked_index(arguments.pointer(access, pick).load(), arguments[size])
                f.fail_if(is_outside)
                target += index * arguments[stride]
            updates = arguments.pointer(self.updates, pick)
            for span in spans(f, f.literal(0), columns, _lanes(f, dtype, self.columns)):
                value = arguments.load(updates, self.updates.step, span)
                if self.combine != "set":
                    value = OPERATIONS[self.combine].emit(arguments.load(target, step, span), value)
                arguments.store(target, step, span, value)


class TopKernel(NamedTuple):
    """Where each row's best elements are. It keeps a heap of (rank, index), with the worst at its root."""

    largest: bool
    source: Access
    target: Argument
    rows: Share
    columns: Argument
    kept: Argument

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        heap, columns, count = Heap(f, 2), arguments[self.columns], arguments[self.kept]
        with f.loop(*arguments.bounds(self.rows)) as row:
            source = arguments.pointer(self.source, row)
            with f.loop(0, count) as at:
                heap[at] = self._rank(source[at]).to(INT64), at
            heap.settle(count)
            # Few vectors hold anything better than the worst so far.
            for span in spans(f, count, columns, _lanes(f, self.source.dtype, self.columns)):
                ranks = self._rank(arguments.load(source, 1, span))
                with (
                    f.when(span.any(ranks < heap[0][0].to(ranks.dtype))),
                    f.loop(span.column, (span.column + span.lanes).at_most(columns)) as at,
                ):
                    rank = self._rank(source[at]).to(INT64)
                    with f.when(rank < heap[0][0]):
                        heap.sink(count, 0, (rank, at))
            target = arguments[self.target].pointer() + row * count
            with f.loop(0, count) as taken:
                left = count - 1 - taken
                target[left] = heap.pop(left)[1]

    def _rank(self, x: Val) -> Val:
        """A signed integer that is smaller for a better element. NaN is the largest number."""
        limits = np.iinfo(signed := key_dtype(x.dtype))
        if x.dtype.kind == "f":
            key = x.differs(x).choose(int(limits.max), ordered(x))
        else:
            key = x.to(signed) ^ (int(limits.min) if x.dtype.kind == "u" else 0)
        return ~key if self.largest else key


class Scan(Routine):
    """Running totals of its one array, which is contiguous."""


class Scatter(Routine):
    """Its arrays are its own target, the updates, and the indices."""


class Top(Routine):
    """Where the best elements of each row of its one array are."""


def _added(lowering: Lowering, node: Routine) -> View:
    lowering.conditions.require_at_most(1, node.target.count)
    return lowering.add(node)


def _shared_evenly(builder: LaunchBuilder, count: Amount) -> tuple[Share, Amount]:
    return builder.share(count, larger(ceil_divide(count, builder.site.threads * TASKS_PER_THREAD), 1))


@RULES.rule("cumsum", "cumprod")
def _scan(lowering: Lowering, op: Op) -> View:
    x = lowering.in_memory(lowering.view(op.operands[0]))
    order = x.memory_order() or range(len(x.shape))
    x, axis = x.axes(order), order.index(op.attributes["axis"] % len(order))
    x = x if x.is_contiguous else lowering.copied(x)
    how = {"axis": axis, "combine": definition_of(op).combine}
    return _added(lowering, Scan(op.name, new_view(x.dtype, x.shape), (), (x,), how)).restored(order)


@launch_of.register
def _launch_scan(node: Scan, builder: LaunchBuilder) -> Launch:
    (x,), target, axis = node.arrays, node.target, node.attributes["axis"]
    matrices, columns = builder.size(count_of(x.shape[:axis])), count_of(x.shape[axis + 1 :])
    strips, tasks = _shared_evenly(builder, matrices * ceil_divide(builder.size(columns), STRIP))
    sizes = strips, builder.argument(builder.size(x.shape[axis])), builder.number(columns)
    recipe = ScanKernel(node.attributes["combine"], x.dtype, builder.start(x), builder.start(target), *sizes)
    return builder.launching(recipe, tasks, builder.size(x.count) * (STEP_WORK if columns == 1 else 2))


def _has_plain_updates(op: Op) -> bool:
    x, updates, *indices = op.operands
    return updates.ndim <= max(index.ndim for index in indices) + x.ndim - len(indices)


@RULES.rule("scatter", accepts=_has_plain_updates)
def _scatter(lowering: Lowering, op: Op) -> View:
    x, updates, *indices = (lowering.view(operand) for operand in op.operands)
    _scatter_into(lowering, target := lowering.copied(x), updates, indices, op.attributes)
    return target


def _scatter_into(lowering: Lowering, x: View, updates: View, indices: list[View], how: Attributes) -> None:
    picks, count = lowering.common_shape(*(index.shape for index in indices)), len(indices)
    # A row that isn't evenly spaced is several, each of them a pick.
    sizes, strides = zip(*(x.axes(range(count, len(x.shape))).runs or [(1, 1)]))
    indices = [lowering.broadcast(lowering.in_memory(index), picks) for index in indices]
    indices = [index.inserted(len(picks), *sizes[:-1]) for index in indices]
    updates = lowering.broadcast(lowering.in_memory(updates), (*picks, *x.shape[count:]))
    updates = lowering.reshape(updates, (*picks, *sizes))
    target = x.laid_out((*x.shape[:count], *sizes), (*x.strides[:count], *strides))
    _added(lowering, Scatter("scatter", target, (), (target, updates, *indices), how))


@RULES.rule(write.name, accepts=lambda op: False)
def _write(lowering: Lowering, op: Op) -> View:
    """Only for a whole native loop, which owns its state. Elsewhere its NumPy kernel saves the copy."""
    x, others = lowering.view(op.operands[0]), op.operands[1:]
    *views, (update, how, count) = op.attributes["path"]
    given = [lowering.view(each) for each in others[-count:][: count if update is scatter else 1]]
    # Nothing may read the array after it is copied, if the copy is to be left out.
    updates, *indices = (lowering.copied(each) if each.buffer is x.buffer else each for each in given)
    target = lowering.value_of(whole := lowering.copied(x))
    if update is not scatter:
        views, others = [*views, PathOp(slice_axis, how, 2)], (*others[:-3], *others[-2:])
    for definition, attributes, count in views:
        operands, others = (target, *others[:count]), others[count:]
        view = Op(definition.name, operands, attributes, infer_results(definition, operands, attributes))
        target = lowering.value_of(cast(View, RULES[definition.name].lower(lowering, view)))
    if update is scatter:
        _scatter_into(lowering, lowering.view(target), updates, indices, how)
    else:
        lowering.copy(updates, lowering.view(target))
    return whole


@launch_of.register
def _launch_scatter(node: Scatter, builder: LaunchBuilder) -> Launch:
    target, updates, *indices = node.arrays
    rank, columns = len(updates.shape) - 1, updates.shape[-1]
    picks = builder.size(count_of(updates.shape[:-1]))
    rows = builder.lines(updates, range(rank), along=-1)
    accesses = tuple(builder.access(index, rank, 1) for index in indices)
    axes = tuple(zip(map(builder.number, target.shape[: len(indices)]), map(builder.number, target.strides)))
    row = target.axes(range(len(indices), len(target.shape)))
    places = builder.lines(row.inserted(0, *updates.shape[: -len(row.shape)]), range(rank), along=-1)
    parts = places, rows, accesses, axes, builder.argument(picks), builder.number(columns)
    work = picks * (builder.size(columns) + STEP_WORK)
    return builder.launching(ScatterKernel(node.attributes["combine"], *parts), 1, work)


@RULES.rule(
    "top_indices",
    accepts=lambda op: op.operands[0].dtype.kind != "b" and scalar_of(op.operands[1]) is not None,
)
def _top_indices(lowering: Lowering, op: Op) -> View:
    x = lowering.view(op.operands[0])
    lowering.conditions.require_at_most(0, known_size(op.operands[1]))
    axis = op.attributes["axis"] % len(x.shape)
    order = [*(at for at in range(len(x.shape)) if at != axis), axis]
    x, count = lowering.with_adjacent_columns(x.axes(order)), op.result.shape[axis]
    target = new_view(INT64, (*x.shape[:-1], count))
    return _added(lowering, Top(op.name, target, (), (x,), op.attributes)).restored(order)


@launch_of.register
def _launch_top(node: Top, builder: LaunchBuilder) -> Launch:
    (x,), target, count, rank = node.arrays, node.target, node.shape[-1], len(node.shape) - 1
    rows, columns, kept = map(builder.size, (count_of(x.shape[:-1]), x.shape[-1], count))
    share, tasks = _shared_evenly(builder, rows)
    places = builder.access(x.axes(range(rank)), rank, 1), builder.start(target)
    return builder.launching(
        TopKernel(
            node.attributes["largest"], *places, share, builder.argument(columns), builder.argument(kept)
        ),
        tasks=tasks,
        work=rows * (columns + kept * HEAP_WORK),
        scratch_bytes=kept * 2 * INT64.itemsize,
    )
