"""The rule for matrix products."""

from asyncflow.ir import Op
from asyncflow.loops.lowering import Lowering, rule
from asyncflow.loops.rules.reductions import reduced
from asyncflow.loops.views import View


def stacked(lowering: Lowering, a: View, b: View) -> tuple[View, View]:
    """`a` with the depth of `b`, and `b` in memory with the stack of both."""
    lowering.conditions.require_equal(a.shape[-1], b.shape[-2])
    stack = lowering.common_shape(a.shape[:-2], b.shape[:-2])
    a = a.laid_out((*a.shape[:-1], b.shape[-2]), a.strides)
    return a, lowering.broadcast(lowering.in_memory(b), (*stack, *b.shape[-2:]))


def multiplied(lowering: Lowering, a: View, b: View) -> View:
    a, b = stacked(lowering, a, b)
    stack, rank = b.shape[:-2], len(b.shape)
    columns = b.axes([*range(rank - 2), rank - 1, rank - 2])
    if b.shape[-1] == 1:
        return reduced(lowering, lowering.apply("multiply", a.dtype, a, columns), "add", [rank - 1])
    if a.shape[-2] == 1 and b.strides[-2] == 1 and b.memory.constant is None:
        # One row doesn't repay transposing the other matrix.
        sums = reduced(lowering, lowering.apply("multiply", a.dtype, columns, a), "add", [rank - 1])
        return sums.axes([*range(rank - 2), rank - 1, rank - 2])
    if a.dtype.kind != "f":
        shape = (*stack, a.shape[-2], b.shape[-1], a.shape[-1])
        factors = lowering.in_memory(a).inserted(len(a.shape) - 1, 1), columns.inserted(rank - 2, 1)
        return lowering.fold("add", rank, *(lowering.broadcast(factor, shape) for factor in factors))
    return lowering.product(lowering.broadcast(lowering.left_factor(a), (*stack, *a.shape[-2:])), b, 1)


@rule("matmul", accepts=lambda op: op.result.dtype.kind != "b")
def _matmul(lowering: Lowering, op: Op) -> View:
    return multiplied(lowering, *map(lowering.view, op.operands))
