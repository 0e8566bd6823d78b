"""Packs a loaded program's float32 matrices into panels, which take the originals' place."""

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.machine import memory
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.tasks import Packed, packed_product
from asyncflow.backends.cpu.products.tiles import Tiles, panel_width
from asyncflow.ir import Array, Graph, Op, Program
from asyncflow.ir.dtypes import FLOAT32, frozen, sealed
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.rules.products import multiplied
from asyncflow.loops.views import View
from asyncflow.passes.encoding import MIN_ELEMENTS, Panels, encode_weights, packed_matmul


def pack_weights(program: Program) -> None:
    """Changes its graphs in place."""
    pool = memory.Pool(sum(map(_weights_bytes, program.graphs())))

    def packed(matrix: Array, is_table: bool) -> Panels:
        (depth, columns), width = matrix.shape, panel_width(current_processor(), FLOAT32)
        panels = pool.zeros((-(-columns // width), depth, width), FLOAT32)
        memory.fill_panels(panels, matrix)
        return Panels(sealed(panels), matrix.shape)

    encode_weights(program, packed)


def _weights_bytes(graph: Graph) -> int:
    known = (op.results[0].constant for op in graph.ops if op.results)
    return sum(array.nbytes for array in known if array is not None and array.size >= MIN_ELEMENTS)


@RULES.rule(packed_matmul.name)
def _packed_matmul(lowering: Lowering, op: Op) -> View:
    x, words, (depth, columns) = (
        lowering.view(op.operands[0]),
        op.operands[1].constant,
        op.attributes["shape"],
    )
    assert words is not None
    if (width := words.shape[-1]) != panel_width(current_processor(), FLOAT32):
        return multiplied(lowering, x, constant(frozen(Panels(words, (depth, columns)).widened())))
    lowering.conditions.require_equal(x.shape[-1], depth)
    left = lowering.left_factor(x.laid_out((*x.shape[:-1], depth), x.strides))
    return packed_product(
        lowering, left, len(x.shape) - 1, words, columns, Packed(Tiles(FLOAT32, width), width, depth)
    )
