"""Lays out a loaded program's weights for the kernels. What it makes takes the originals' place."""

from collections import defaultdict

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.machine import memory
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.tasks import Packed, packed_product
from asyncflow.backends.cpu.products.tiles import Tiles, panel_width
from asyncflow.heap import TRIM_BYTES, discard, trim_heap
from asyncflow.ir import Array, Graph, Op, Program
from asyncflow.ir.dtypes import FLOAT32, frozen, sealed
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.rules.products import multiplied
from asyncflow.loops.views import View
from asyncflow.ops.arrays.narrow import narrow_conv, narrow_matmul
from asyncflow.passes.encoding import MIN_ELEMENTS, Panels, encode_weights, packed_matmul

# A larger matrix is freed part by part as it is packed. Each row of a part should span some pages.
_PART_BYTES = 2**24
_MIN_PART_PANELS = 128


def pack_weights(program: Program) -> None:
    """Changes its graphs in place."""
    pool = memory.Pool(expected_bytes := sum(map(_weights_bytes, program.graphs())))
    if expected_bytes >= _PART_BYTES:
        from asyncflow.backends.cpu.llvm.compiler import release_memory  # LLVM is slow to import.

        release_memory()  # Most of what importing it has read is never needed again.

    def packed(matrix: Array, is_table: bool) -> Panels:
        (depth, columns), width = matrix.shape, panel_width(current_processor(), FLOAT32)
        panels = pool.zeros((-(-columns // width), depth, width), FLOAT32)
        step = width * max(_PART_BYTES // panels[0].nbytes, _MIN_PART_PANELS)
        for first in range(0, columns, step):
            part = matrix[:, first : first + step]
            memory.fill_panels(panels[first // width :][: step // width], part)
            if matrix.flags.writeable and columns > step:
                for run in [part] if part.flags.f_contiguous else part:
                    discard(run.ctypes.data, run.nbytes)
        return Panels(sealed(panels), matrix.shape)

    encode_weights(program, packed)
    _gather_narrow_weights(program, pool)


def _gather_narrow_weights(program: Program, pool: memory.Pool) -> None:
    """Moves them into huge pages, in the order of their use. A product of one row gains about a tenth."""
    makers: dict[int, list[Op]] = defaultdict(list)
    wanted: dict[int, None] = {}
    for op in (op for graph in program.graphs() for op in graph.ops):
        if op.name == "constant":
            makers[id(op.result.constant)].append(op)
        elif op.name in (narrow_matmul.name, narrow_conv.name):
            wanted.update(dict.fromkeys(id(x.constant) for x in op.operands[1:] if x.constant is not None))
    freed = 0
    for own in (makers[key] for key in wanted if key in makers):
        array = own[0].attributes["value"]
        moved = pool.zeros(array.shape, array.dtype)
        moved[...] = array
        attributes = {"value": sealed(moved)}
        for op in own:
            op.attributes, op.result.constant = attributes, attributes["value"]
        if (freed := freed + array.nbytes) >= TRIM_BYTES:
            trim_heap()
            freed = 0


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
