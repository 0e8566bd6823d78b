"""Non-max suppression of float32 boxes.

Native code must know its results' sizes before it starts. So the kernel fills a row for each image and class,
with a count and then that many picks, and the op's own results are cut from those rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import RULES, Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.spans import spans
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.routines.ordering import Heap, ordered
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cpu.rows.body import ROW_SLACK, kernel_entry
from asyncflow.ir import INT64, Array, Graph, Op, TensorType, Value, dims, tensor
from asyncflow.ir.dtypes import FLOAT32
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.nodes import Routine
from asyncflow.loops.rules.movement import known_size
from asyncflow.loops.terms import Argument
from asyncflow.loops.views import View, new_view
from asyncflow.ops.builder import Builder
from asyncflow.ops.registry import define_internal
from asyncflow.ops.rules import size_of

# A candidate is one int64: its score, ordered as an integer, above the complement of its index.
MAX_BOXES = 2**32 - 1
# Of each box that is taken: its top, left, bottom, right and area.
FIELDS = 5
# In the machine's units of work: a pick's way through the heap, and its comparison with the others.
PICK_WORK = 1000


def _rows_type(boxes: Value, scores: Value, limit: Value, overlap: Value, floor: Value) -> TensorType:
    return TensorType((*scores.shape[:2], 1 + size_of(limit)), INT64)


_picked_boxes = define_internal("picked_boxes", _rows_type, NotImplemented)


def is_suppression(op: Op) -> bool:
    return op.name in ("non_max_suppression", "select_boxes") and op.operands[0].dtype == FLOAT32


def suppression_graph() -> Graph:
    builder, (images, classes, count) = Builder("suppression"), (dims.symbol() for _ in range(3))
    shapes = (images, count, 4), (images, classes, count)
    boxes, scores = (builder.parameter(tensor(shape, FLOAT32)) for shape in shapes)
    limit, *thresholds = (builder.parameter(tensor((), dtype)) for dtype in (INT64, FLOAT32, FLOAT32))
    limit.sizes = np.array(dims.symbol(), object)
    return builder.finish(builder.add(_picked_boxes, [boxes, scores, limit, *thresholds], {}).results)


def suppression_arguments(operands: Sequence[Any]) -> list[Any] | None:
    """Those of `suppression_graph`, unless the op is to lower scores, or to drop boxes that don't touch."""
    boxes, scores, limit, overlap, floor, *sigma = operands
    if sigma:
        if sigma[0] > 0 or overlap < 0:
            return None
        boxes, scores = boxes[None], scores[None, None]
    return [boxes, scores, np.array(min(max(int(limit), 0), scores.shape[-1])), overlap, floor]


def suppression_results(op: Op, operands: Sequence[Any], rows: Array) -> list[Array]:
    counts = rows[..., :1]
    if len(op.results) > 1:
        picks = rows[0, 0, 1 : 1 + counts.item()].copy()
        return [picks, operands[1][picks]]
    images, classes, places = (np.arange(counts.max(initial=0)) < counts).nonzero()
    results = np.empty((len(places), 3), INT64)
    results[:, 0], results[:, 1], results[:, 2] = images, classes, rows[images, classes, places + 1]
    return [results]


class SuppressionKernel(NamedTuple):
    """A task is one class of one image. Its scratch space is a heap of candidates, then the boxes taken."""

    boxes: Argument
    scores: Argument
    overlap: Argument
    floor: Argument
    target: Argument
    classes: Argument
    count: Argument  # type: ignore[assignment]
    limit: Argument

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        task, heap = f.parameters[1], Heap(f, 1)
        count, limit = arguments[self.count], arguments[self.limit]
        overlap, floor = (arguments[at].pointer(FLOAT32).load() for at in (self.overlap, self.floor))
        boxes = arguments[self.boxes].pointer(FLOAT32) + task // arguments[self.classes] * count * 4
        scores = arguments[self.scores].pointer(FLOAT32) + task * count
        row = arguments[self.target].pointer() + task * (limit + 1)
        fields = [(heap.start + count).viewed(FLOAT32) + (limit + ROW_SLACK) * at for at in range(FIELDS)]
        waiting, taken, lanes = f.variable(0), f.variable(0), f.cpu.vector_bytes // FLOAT32.itemsize

        for span in spans(f, f.literal(0), count, lanes):
            with (
                f.when(span.any(arguments.load(scores, 1, span) > floor)),
                f.loop(span.column, (span.column + lanes).at_most(count)) as at,
            ):
                heap[waiting.value] = [ordered(scores[at]).to(INT64) << 32 | (~at & MAX_BOXES)]
                waiting.value += (scores[at] > floor).to(INT64)
        heap.settle(waiting.value)

        with f.repeat() as leave_if:
            leave_if(waiting.value.equals(0) | taken.value.equals(limit))
            waiting.value -= 1
            best = ~heap.pop(waiting.value)[0] & MAX_BOXES
            box = _with_area(boxes + best * 4)
            for field, value in zip(fields, box):
                field[taken.value] = value
            row[1 + taken.value] = best
            taken.value += (~_clashes(f, box, fields, taken.value, overlap)).to(INT64)
        row[0] = taken.value


def _with_area(corners: Pointer) -> list[Val]:
    """A NaN anywhere makes the area NaN, and so the box clashes with none."""
    top, left, bottom, right = (
        OPERATIONS[name].emit(corners[at], corners[at + 2])
        for name in ("minimum", "maximum")
        for at in (0, 1)
    )
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _clashes(f: Function, box: list[Val], fields: list[Pointer], count: Val, overlap: Val) -> Val:
    lanes, start = f.cpu.vector_bytes // FLOAT32.itemsize, f.variable(0)
    with f.repeat() as leave_if:
        leave_if(start.value >= count)
        others = [(field + start.value).load(lanes) for field in fields]
        height, width = (
            (others[at + 2].at_most(box[at + 2]) - others[at].at_least(box[at])).at_least(0) for at in (0, 1)
        )
        shared, is_taken = height * width, f.lane_numbers(lanes) < count - start.value
        leave_if(((shared / (others[4] + box[4] - shared) > overlap) & is_taken).any())
        start.value += lanes
    return start.value < count


class Suppression(Routine):
    """Its arrays are the boxes, the scores and the two thresholds, all contiguous."""


@RULES.rule(_picked_boxes.name)
def _lower(lowering: Lowering, op: Op) -> View:
    boxes, scores, _, *thresholds = op.operands
    lowering.conditions.require_at_most(scores.shape[-1], MAX_BOXES)
    target = new_view(INT64, (*scores.shape[:2], 1 + known_size(op.operands[2])))
    arrays = tuple(map(lowering.view, (boxes, scores, *thresholds)))
    return lowering.add(Suppression("suppression", target, (), arrays))


@launch_of.register
def _launch(node: Suppression, builder: LaunchBuilder) -> Launch:
    images, classes, count = map(builder.size, node.arrays[1].shape)
    limit, places = builder.size(node.shape[-1] - 1), map(builder.start, (*node.arrays, node.target))
    return builder.launching(
        SuppressionKernel(*places, *map(builder.argument, (classes, count, limit))),
        tasks=images * classes,
        work=images * classes * (count + limit * PICK_WORK),
        scratch_bytes=count * INT64.itemsize + (limit + ROW_SLACK) * (FIELDS * FLOAT32.itemsize),
    )
