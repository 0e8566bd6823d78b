"""From a function whose sizes are all known to the kernels and products that compute it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncflow.backends.cpu.machine.assembler import Declined
from asyncflow.backends.cpu.rows.arithmetic import identity
from asyncflow.backends.cpu.rules import Lowering, is_supported
from asyncflow.backends.cpu.windows.rules import filtered_by_folding, pooled_by_folding, windows_of
from asyncflow.backends.fusable import PRODUCTS
from asyncflow.ir import Graph, Op, Value
from asyncflow.loops import fusion
from asyncflow.loops.buffers import plan_arena
from asyncflow.loops.lowering import scalar
from asyncflow.loops.nodes import Node
from asyncflow.loops.rules.reductions import reduced
from asyncflow.loops.views import Buffer, View, count_of, new_view

# A node that cuBLAS computes, from stacks of matrices. Its shape is (), which keeps it out of every fusion.
GEMM = "gemm"
# cuBLAS takes sizes as C ints.
MAX_GEMM_SIZE = 2**31 - 1
# One block of threads reduces a row, so a longer row is reduced in pieces of about this length first.
MAX_REDUCED_ROW = 16384
PIECE = 4096


class Lowered(NamedTuple):
    groups: Sequence[fusion.Group]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    # Where the other buffers lie in an arena of that many bytes.
    offsets: dict[Buffer, Any]
    arena_bytes: Any


def lowered(graph: Graph) -> Lowered:
    """Raises `Declined` if the ops can't be compiled for these sizes."""
    lowering = Lowering()
    inputs = [new_view(parameter.dtype, parameter.shape) for parameter in graph.parameters]
    values = dict(zip(graph.parameters, map(lowering.value_of, inputs)))
    for op in graph.ops:
        if not (op.name in PRODUCTS or is_supported(op)):
            raise Declined(f"there is no rule for this {op.name}")
        if op.name in PRODUCTS:
            operands = [lowering.in_memory(lowering.view(values.get(x, x))) for x in op.operands]
            values[op.result] = lowering.value_of(_RULES[op.name](lowering, op, *operands))
        else:
            lowering.run([op], values)
    given = [_buffer(view) for view in inputs]
    outputs = _outputs(lowering, [values[result] for result in graph.results], given)
    nodes = [piece for node in fusion.needed(lowering.nodes, set(outputs)) for piece in _in_pieces(node)]
    groups = fusion.grouped(nodes, set(outputs))
    return Lowered(groups, given, outputs, *plan_arena(groups, {*given, *outputs}, lowering.assembler))


def matrix_layout(stack: View) -> tuple[bool, int] | None:
    """Whether a stack's matrices lie column by column, and the distance between their rows or columns."""
    sizes: Any = (*stack.shape[1:], *stack.strides[1:])
    rows, columns, down, across = sizes
    if stack.strides[0] not in range(2**62):
        return None
    if (across == 1 or columns == 1) and (columns <= down <= MAX_GEMM_SIZE or rows == 1):
        return False, columns if rows == 1 else down
    if (down == 1 or rows == 1) and (rows <= across <= MAX_GEMM_SIZE or columns == 1):
        return True, rows if columns == 1 else across
    return None


def _buffer(view: View) -> Buffer:
    assert view.buffer is not None
    return view.buffer


def _outputs(lowering: Lowering, results: Sequence[Value], inputs: Sequence[Buffer]) -> list[Buffer]:
    """Each is a whole buffer that nothing else has."""
    outputs: list[Buffer] = []
    for result in results:
        view = lowering.view(result)
        is_new = view.is_whole and _buffer(view).constant is None and view.buffer not in (*inputs, *outputs)
        outputs.append(_buffer(view if is_new else lowering.copied(view)))
    return outputs


def _in_pieces(node: Node) -> list[Node]:
    source: Any = node.sources[0] if node.op == "reduce" else None
    if source is None or source.shape[-1] <= MAX_REDUCED_ROW:
        return [node]
    *rows, length = source.shape
    whole, rest = divmod(length, PIECE)
    parts, step = new_view(source.dtype, (*rows, whole + bool(rest))), source.strides[-1]
    head = source.laid_out((*rows, whole, PIECE), (*source.strides[:-1], step * PIECE, step))
    nodes = [Node("reduce", head.shape, parts.sliced(-1, 0, whole), (head,), combine=node.combine)]
    if rest:
        tail, last = source.sliced(-1, whole * PIECE, rest), parts.sliced(-1, whole, 1).axes(range(len(rows)))
        nodes.append(Node("reduce", tail.shape, last, (tail,), combine=node.combine))
    return [*nodes, *_in_pieces(Node("reduce", parts.shape, node.target, (parts,), combine=node.combine))]


def _matmul(lowering: Lowering, op: Op, a: View, b: View) -> View:
    return _product(lowering, a, b)


def _product(lowering: Lowering, a: View, b: View) -> View:
    stack = lowering.common_shape(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns, rank = a.shape[-2:], b.shape[-1], len(stack) + 2
    a, b = (lowering.broadcast(each, (*stack, *each.shape[-2:])) for each in (a, b))
    across = b.axes([*range(rank - 2), rank - 1, rank - 2])
    if columns == 1:
        return reduced(lowering, lowering.apply("multiply", a.dtype, a, across), "add", [rank - 1])
    if a.dtype.kind != "f":
        factors = a.inserted(rank - 1, columns), across.inserted(rank - 2, rows)
        return lowering.fold("add", rank, *factors)

    count: Any = count_of(stack)
    if all(stride == 0 for _, stride in b.axes(range(rank - 2)).runs):  # One matrix for all the rows.
        count, height, b = 1, count * rows, b.axes([rank - 2, rank - 1])
    else:
        height = rows
    sizes: Any = count, height, depth, columns
    if max(sizes) > MAX_GEMM_SIZE:
        raise Declined("a product is too large for cuBLAS")
    stacks = lowering.reshape(a, (count, height, depth)), lowering.reshape(b, (count, depth, columns))
    arrays = tuple(each if matrix_layout(each) else lowering.copied(each) for each in stacks)
    target = new_view(a.dtype, (count, height, columns))
    lowering.nodes.append(Node(GEMM, (), target, arrays=arrays))
    return lowering.reshape(target, (*stack, rows, columns))


def _padded(lowering: Lowering, op: Op, x: View, fill: float) -> View:
    return lowering.padded(x, scalar(fill, x.dtype), [(0, 0), *op.attributes["padding"], (0, 0)])


def _conv(lowering: Lowering, op: Op, x: View, filters: View) -> View:
    windows, groups = windows_of(op, _padded(lowering, op, x, 0), filters.shape[:-2]), op.attributes["groups"]
    if groups > 1:
        return filtered_by_folding(lowering, windows, filters, groups)
    depth = count_of(filters.shape[:-1])
    patches = lowering.reshape(windows, (count_of(op.result.shape[:-1]), depth))
    result = _product(lowering, patches, lowering.reshape(filters, (depth, filters.shape[-1])))
    return lowering.reshape(result, op.result.shape)


def _pool(lowering: Lowering, op: Op, x: View) -> View:
    combine = "maximum" if op.attributes["reduce"] == "max" else "add"
    return pooled_by_folding(lowering, op, _padded(lowering, op, x, identity(combine, x.dtype)), combine)


_RULES: dict[str, Any] = {"matmul": _matmul, "conv": _conv, "pool": _pool}
