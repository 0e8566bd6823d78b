"""Lays out a loaded program's weights for the kernels. What it makes takes the originals' place."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from asyncflow.backends.cpu.launches import RULES
from asyncflow.backends.cpu.machine import memory
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products import integers
from asyncflow.backends.cpu.products.integers import IntegerPanels
from asyncflow.backends.cpu.products.tasks import packed_view
from asyncflow.backends.cpu.products.tiles import panel_width
from asyncflow.backends.cpu.windows import winograd
from asyncflow.backends.cpu.windows.rules import in_integer_tiles, winograd_method
from asyncflow.backends.cpu.windows.winograd_filters import Transform, Transformed, may_transform
from asyncflow.heap import TRIM_BYTES, discard, trim_heap
from asyncflow.ir import Array, Graph, Op, Program
from asyncflow.ir.dtypes import FLOAT32, frozen, sealed
from asyncflow.ir.encoded import Form
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.rules import windows
from asyncflow.loops.rules.products import multiplied
from asyncflow.loops.views import View
from asyncflow.ops.arrays.narrow import narrow_conv, narrow_matmul
from asyncflow.passes.encoding import MIN_ELEMENTS, PACKED, Panels, encode_weights, unpacked

# A larger matrix is freed part by part as it is packed. Each row of a part should span some pages.
_PART_BYTES = 2**24
_MIN_PART_PANELS = 128


def pack_weights(program: Program) -> None:
    """Changes its graphs in place."""
    pool = memory.Pool(expected_bytes := sum(map(_weights_bytes, program.graphs())))
    if expected_bytes >= _PART_BYTES:
        from asyncflow.backends.cpu.llvm.compiler import release_memory  # LLVM is slow to import.

        release_memory()  # Most of what importing it has read is never needed again.

    encode_weights(program, PACKED, partial(_packed, pool))
    _gather_narrow_weights(program, pool)


def _packed(pool: memory.Pool, weights: Array, users: list[Op]) -> Form | None:
    op, *others = (user for user in users if user.name in PACKED)
    if op.name == "matmul":
        return _in_panels(pool, weights, 1)
    if not all(RULES.supports(each) and _needs(each) == _needs(op) for each in (op, *others)):
        return None
    groups = op.attributes.get("groups", 1)
    if op.name != "conv":
        return IntegerPanels.of(op, weights, pool) if groups == 1 else None
    if transform := _transform_for(op):
        return Transformed.of(weights, transform, pool) if may_transform(weights) else None
    # Narrower groups are merged, or have other kernels.
    is_wide = weights.shape[-1] >= groups * panel_width(current_processor(), FLOAT32)
    return _in_panels(pool, weights, groups) if groups == 1 or (is_wide and weights.shape[-2] > 1) else None


def _needs(op: Op) -> object:
    """Ops for which this is the same can share one form of their weights."""
    zeros = [None if zero.constant is None else zero.constant.tobytes() for zero in op.operands[3:]]
    return op.attributes.get("groups"), _transform_for(op), zeros


def _transform_for(op: Op) -> Transform | None:
    method = winograd_method(op) if op.name == "conv" else None
    return method.transform if method else None


def _in_panels(pool: memory.Pool, weights: Array, groups: int) -> Panels:
    width = panel_width(current_processor(), FLOAT32)
    matrices: Array = weights.reshape(-1, weights.shape[-1])
    if groups > 1:
        matrices = matrices.reshape(len(matrices), groups, -1).swapaxes(0, 1)
    panels, columns = pool.panels(matrices.shape, width, FLOAT32), matrices.shape[-1]
    step = width * max(_PART_BYTES * panels.shape[-3] // panels.nbytes, _MIN_PART_PANELS)
    for first in range(0, columns, step):
        part = matrices[..., first : first + step]
        memory.fill_panels(panels[..., first // width : (first + step) // width, :, :], part)
        if weights.flags.writeable and columns > step and groups == 1:
            for run in [part] if part.flags.f_contiguous else part:
                discard(run.ctypes.data, run.nbytes)
    return Panels(sealed(panels), weights.shape)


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


def _still_suits(form: Panels | IntegerPanels | Transformed, op: Op) -> bool:
    """A function that calls a model may fix its sizes, and so call for another kernel."""
    cpu = current_processor()
    if isinstance(form, IntegerPanels):
        return form.cpu == cpu
    transform = form.transform if isinstance(form, Transformed) else None
    return form.words.shape[-1] == panel_width(cpu, FLOAT32) and transform is _transform_for(op)


@RULES.rule(*(each.name for each in PACKED.values()), accepts=lambda op: RULES.supports(unpacked(op)))
def _packed_product(lowering: Lowering, packed: Op) -> View | Sequence[View]:
    form, op = packed.attributes["weights"], unpacked(packed)
    if not _still_suits(form, op):
        op.operands[1].constant = frozen(form.widened())
        return RULES[op.name].lower(lowering, op)
    if op.name == "integer_matmul":
        return integers.multiplied(lowering, op, form.weights)
    if op.name == "matmul":
        return multiplied(lowering, lowering.view(op.operands[0]), packed_view(form.words, form.shape))
    x = windows.image_of(lowering, op)
    if op.name == "integer_conv":
        return in_integer_tiles(lowering, op, x, form.weights, 1)
    if method := winograd_method(op):
        return winograd.convolved(lowering, op, x, method, form)
    return windows.convolved(lowering, op, x, packed_view(form.words, form.shape), op.attributes["groups"])
