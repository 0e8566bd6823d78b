"""Plans a run of ops for a device that fuses them: once, with its sizes left free.

The ops are lowered by the same rules as the host's, but for two things that suit a GPU. A product is a call
of BLAS, and a long row is reduced in pieces.
"""

from abc import abstractmethod
from collections.abc import Callable, Set
from typing import Any, ClassVar

from asyncflow.backends.interface import Device, DeviceKernel
from asyncflow.ir import Array, Dim, Graph, Size, Value, dims
from asyncflow.loops import fusion
from asyncflow.loops.conditions import Assumed, Measure
from asyncflow.loops.lowering import Lowering, RuleTable
from asyncflow.loops.nodes import Reduce, Routine
from asyncflow.loops.views import View, count_of, new_view

# BLAS takes sizes as C ints.
MAX_GEMM_SIZE = 2**31 - 1
# One block of threads reduces a row, so a longer row is reduced in pieces of this length first.
MAX_REDUCED_ROW = 16384
PIECE = 4096

# Gives a plan's kernel for the sizes of a call.
KernelFor = Callable[[Measure], DeviceKernel]


class Gemm(Routine):
    """Multiplies two stacks of matrices, each of which has a `matrix_layout`."""


def matrix_layout(stack: View) -> tuple[bool, Size] | None:
    """Whether a stack's matrices lie column by column, and the distance between their rows or columns."""
    (rows, columns), (apart, down, across) = stack.shape[1:], stack.strides
    if apart != 0 and dims.is_nonnegative(-apart):
        return None
    for by_column, length, step, gap in (
        (False, columns, across, columns if rows == 1 else down),
        (True, rows, down, rows if columns == 1 else across),
    ):
        # Lines mustn't repeat, run backwards or overlap. What can't be told yet becomes a condition.
        if 1 in (step, length) and not (dims.is_nonnegative(-gap) or dims.is_nonnegative(length - gap - 1)):
            return by_column, gap
    return None


class DevicePlan(Lowering):
    """Raises `Declined` if the ops can't be compiled. `long_rows` are free sizes to reduce in pieces."""

    def __init__(self, rules: RuleTable, graph: Graph, assumed: Assumed, long_rows: Set[Size]) -> None:
        super().__init__(rules, graph.parameters, assumed)
        self.graph, self._long_rows = graph, long_rows
        # Of the rows that are reduced whole.
        self.row_lengths: set[Size] = set()
        # This plan's own form of each of the graph's values.
        self.values: dict[Value, Value] = dict(zip(graph.parameters, self.inputs))
        self.run(graph.ops, self.values)
        self.results = [self.output(self.view(self.values[result])) for result in graph.results]
        nodes = self.needed_nodes()
        self.groups = fusion.grouped(nodes, self.output_buffers.keys())
        self.buffers_read = {view.buffer for node in nodes for view in node.views}
        self.can_fail = any(node.can_fail for node in nodes)

    def reduce(self, combine: str, rows: View) -> View:
        *outer, length = rows.shape
        if length not in self._long_rows and (isinstance(length, Dim) or length <= MAX_REDUCED_ROW):
            self.row_lengths.add(length)
            return super().reduce(combine, rows)
        whole, rest, step = length // PIECE, length % PIECE, rows.strides[-1]
        parts = new_view(rows.dtype, (*outer, whole + (rest != 0)))
        head = rows.laid_out((*outer, whole, PIECE), (*rows.strides[:-1], step * PIECE, step))
        self.add(Reduce(combine, parts.sliced(-1, 0, whole), (head,)))
        if rest != 0:
            last = parts.sliced(-1, whole, 1).axes(range(len(outer)))
            self.add(Reduce(combine, last, (rows.sliced(-1, whole * PIECE, rest),)))
        return self.reduce(combine, parts)

    def left_factor(self, view: View) -> View:
        return self.in_memory(view)

    def product(self, left: View, right: View, rows: int) -> View:
        stack, (depth, columns) = len(right.shape) - 2, right.shape[-2:]
        count, height = count_of(left.shape[:stack]), count_of(left.shape[stack : stack + rows])
        if all(stride == 0 for _, stride in right.axes(range(stack)).runs):  # One matrix for all the rows.
            count, height, right = 1, count * height, right.axes([stack, stack + 1])
        self.conditions.require_at_most(1, depth)
        factors = self._matrices(left, count, height, depth), self._matrices(right, count, depth, columns)
        target = self.add(Gemm("gemm", new_view(left.dtype, (count, height, columns)), arrays=factors))
        return self.reshape(target, (*left.shape[: stack + rows], columns))

    def _matrices(self, view: View, *shape: Size) -> View:
        view = self.reshape(view, shape)
        if (layout := matrix_layout(view)) is None:
            return self._matrices(self.copied(view), *shape)
        by_column, gap = layout
        self.conditions.require_at_most(shape[2 - by_column], gap)
        self.conditions.require_at_most(0, view.strides[0])
        for size in *shape, gap:
            self.conditions.require_at_most(size, MAX_GEMM_SIZE)
        return view


class FusingDevice(Device):
    """A device that runs many ops as one kernel. It sees the IR, so this is not public."""

    rules: ClassVar[RuleTable]

    @abstractmethod
    def compile(self, plan: DevicePlan, resident: Callable[[Array], Any]) -> KernelFor:
        """`resident` gives the buffer of a constant."""
