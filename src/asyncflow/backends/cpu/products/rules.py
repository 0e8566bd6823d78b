"""Rules for matrix products."""

from asyncflow.backends.cpu.products.integers import in_lanes, narrowed
from asyncflow.ir import Op
from asyncflow.loops.lowering import Lowering, rule
from asyncflow.loops.nodes import Node
from asyncflow.loops.rules.reductions import reduced
from asyncflow.loops.views import View, new_view


def product(lowering: Lowering, left: View, right: View, rows: int) -> View:
    """`[*stack, *rows, *depth]` by `[*stack, depth, columns]`, where there are that many axes of rows."""
    stack = len(right.shape) - 2
    lowering.assembler.require_at_most(1, right.shape[-2])
    target = new_view(left.dtype, (*left.shape[: stack + rows], right.shape[-1]))
    if all(stride == 0 for _, stride in right.axes(range(stack)).runs):
        right = right.axes([stack, stack + 1])
    lowering.nodes.append(Node("product", target.shape, target, arrays=(left, right)))
    return target


@rule("matmul", accepts=lambda op: op.result.dtype.kind != "b")
def _matmul(lowering: Lowering, op: Op) -> View:
    a, b = map(lowering.view, op.operands)
    lowering.assembler.require_equal(a.shape[-1], b.shape[-2])
    stack = lowering.common_shape(a.shape[:-2], b.shape[:-2])
    depth = b.shape[-2]
    a = a.laid_out((*a.shape[:-1], depth), a.strides)
    rank = len(stack) + 2
    b = lowering.broadcast(lowering.in_memory(b), (*stack, *b.shape[-2:]))
    columns = b.axes([*range(rank - 2), rank - 1, rank - 2])
    if b.shape[-1] == 1:
        return reduced(lowering, lowering.apply("multiply", a.dtype, a, columns), "add", [rank - 1])
    if a.shape[-2] == 1 and b.strides[-2] == 1 and b.buffer is not None and b.buffer.constant is None:
        # One row doesn't repay transposing the other matrix into panels.
        sums = reduced(lowering, lowering.apply("multiply", a.dtype, columns, a), "add", [rank - 1])
        return sums.axes([*range(rank - 2), rank - 1, rank - 2])
    if narrow := narrowed(lowering, a, b, depth):
        lanes = in_lanes(lowering, narrow.elements)
        sums = product(lowering, lowering.broadcast(lanes, (*stack, *lanes.shape[-2:])), b, 1)
        return lowering.cast(narrow.corrected(lowering, sums, b), a.dtype)
    if a.dtype.kind != "f":
        shape = (*stack, a.shape[-2], b.shape[-1], depth)
        factors = lowering.in_memory(a).inserted(len(a.shape) - 1, 1), columns.inserted(rank - 2, 1)
        return lowering.fold("add", rank, *(lowering.broadcast(factor, shape) for factor in factors))
    return product(
        lowering, lowering.broadcast(lowering.with_adjacent_columns(a), (*stack, *a.shape[-2:])), b, 1
    )
