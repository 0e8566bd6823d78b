"""The rule for matrix products."""

from collections.abc import Callable

from asyncflow.ir import Op
from asyncflow.ir.types import differ
from asyncflow.loops.lowering import Lowering, rule
from asyncflow.loops.origins import sole_writer, through
from asyncflow.loops.rules.reductions import reduced
from asyncflow.loops.views import View
from asyncflow.ops.arrays.products import is_movable_scale


def stacked(lowering: Lowering, a: View, b: View) -> tuple[View, View]:
    """Both with one depth, and `b` in memory with the stack of both."""
    lowering.conditions.require_equal(a.shape[-1], b.shape[-2])
    stack = lowering.common_shape(a.shape[:-2], b.shape[:-2])
    # A pipeline knows the rows that it passes on by their length, so `a` keeps its own spelling of that.
    depth = b.shape[-2] if isinstance(b.shape[-2], int) or a.shape[-1] == 1 else a.shape[-1]
    a = a.laid_out((*a.shape[:-1], depth), a.strides)
    b = b.laid_out((*b.shape[:-2], depth, b.shape[-1]), b.strides)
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
    a, b = map(lowering.view, op.operands)
    b, scale = _unscaled(lowering, b)
    product = by_groups(lowering, a, b, multiplied) or multiplied(lowering, a, b)
    return product if scale is None else lowering.apply("multiply", a.dtype, product, scale)


def _unscaled(lowering: Lowering, b: View) -> tuple[View, View | None]:
    """A matrix before it was multiplied by a number, and that number. PyTorch scales all the keys so."""
    node = sole_writer(lowering.nodes, b)
    if node is not None and node.op == "multiply" and b.dtype.kind == "f":
        for source, factor in (node.views, node.views[::-1]):
            is_number = factor.is_fixed and not any(factor.strides) and source.buffer is not None
            if is_number and is_movable_scale(factor.axes([]).elements()):
                axes = through(b, source)
                if axes is not None and all(len(axis.shape) < 2 for axis in axes):
                    return source.laid_out(b.shape, [sum(axis.strides) for axis in axes]), factor.axes([])
    return b, None


def by_groups(
    lowering: Lowering, a: View, b: View, multiply: Callable[[Lowering, View, View], View]
) -> View | None:
    """If `b` is a copy in which matrices repeat: the product with the original, which is read only once."""
    node = sole_writer(lowering.nodes, b)
    if node is None or node.op != "copy" or len(a.shape) != len(b.shape) or not node.views[0].buffer:
        return None
    *stack, down, across = through(b, node.views[0]) or [b, b]
    sizes, strides = ([x for axis in stack for x in getattr(axis, name)] for name in ("shape", "strides"))
    if len(down.shape) > 1 or len(across.shape) > 1 or 0 not in strides:
        return None
    if any(differ(own, other) or (own == 1) != (other == 1) for own, other in zip(a.shape, b.shape[:-2])):
        return None
    a, rows = lowering.broadcast(a, (*b.shape[:-2], *a.shape[-2:])), a.shape[-2]
    while strides and strides[-1] == 0:
        rows, _ = rows * sizes.pop(), strides.pop()
    matrices = down.laid_out((*sizes, *b.shape[-2:]), (*strides, sum(down.strides), sum(across.strides)))
    product = multiply(lowering, lowering.reshape(a, (*sizes, rows, a.shape[-1])), matrices)
    return lowering.reshape(product, (*a.shape[:-1], b.shape[-1]))
