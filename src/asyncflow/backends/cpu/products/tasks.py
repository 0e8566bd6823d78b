"""Launches a stack of matrix products, as tasks that suit the caches and the threads.

A row of the left factor may be several evenly long *segments*, as a convolution's window is. The right factor
is panels: packed already, or packed once if it is constant, or else by each task in its scratch space. The
sizes here may be registers, so choices that depend on them are made by arithmetic, and not by branches.
"""

from dataclasses import dataclass

import numpy as np

from asyncflow.backends.cpu.launches import TASKS_PER_THREAD, Launch, LaunchBuilder, Site, launch_of
from asyncflow.backends.cpu.llvm.emit import Recipe
from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.machine.memory import Arrangement
from asyncflow.backends.cpu.processor import Processor
from asyncflow.backends.cpu.products.few_rows import FEW_ROWS, FewRows
from asyncflow.backends.cpu.products.kernel import ProductKernel, packs_in_parts
from asyncflow.backends.cpu.products.tiles import DEPTH_BLOCK, IN_LANES, MAX_COLUMNS, Tiles, panel_width
from asyncflow.ir import Array, Dim, DType, Shape, Size
from asyncflow.loops.lowering import constant
from asyncflow.loops.nodes import Node, Product
from asyncflow.loops.views import Buffer, View, count_of, runs_of, strides_of

# The panels that a task multiplies by, and those that it prefetches, should fit the second-level cache.
GROUP_BYTES = 96 * 1024
BLOCK_ROWS = 192
# A task that must pack its panels first prefetches none, and needs more rows to repay the packing.
GROUP_BYTES_WHEN_PACKING = 256 * 1024
BLOCK_ROWS_WHEN_PACKING = 512
# A pipeline's block should fit that cache too, beside the panels that all the blocks of its task share.
PIPELINE_ELEMENTS = 32 * 1024
MIN_PIPELINE_ROWS = 32
PIPELINE_TASK_ROWS = 768
# Up to these, a row's elements are listed one by one.
SHORT_RUN, SHORT_DEPTH = 8, 64


@dataclass(eq=False)
class Packed(Buffer):
    """Weights that are panels already. A view of them has their shape, and only a product may read it."""

    width: int = 0
    # The code that multiplies by them, unless it is the usual `Tiles`.
    tiles: Recipe | None = None
    # Further arrays that it takes, each with a part for each panel.
    tables: tuple[Array, ...] = ()


def packed_view(
    panels: Array, shape: Shape, tiles: Recipe | None = None, tables: tuple[Array, ...] = ()
) -> View:
    """For `[*stack, panel, line, column]`."""
    buffer = Packed(panels.dtype, panels.size, panels, panels.shape[-1], tiles, tables)
    return View(buffer, panels.dtype, shape, strides_of(shape))


@launch_of.register(Product)
def product_launch(node: Node, builder: LaunchBuilder, blocks: Amount | None = None) -> Launch:
    """A pipeline chooses its products' blocks of rows."""
    site, (left, right) = builder.site, node.arrays
    stack, rank = len(right.shape) - 2, len(node.shape) - 1
    packed = right.buffer if isinstance(right.buffer, Packed) else None
    own_tiles = packed and packed.tiles
    rounds = node.attributes.get("rounds", False)
    width = packed.width if packed else panel_width(site.cpu, left.dtype, builder.number(node.shape[-1]))
    segments = list(runs_of(left.shape[rank:], left.strides[rank:]))
    run = segments.pop()[0] if segments and segments[-1][1] == 1 else 1
    # Runs of bytes are four times shorter. Floats would gain too little to repay compiling more code.
    is_listed = not own_tiles and left.dtype.kind != "f" and _is_short(run, count_of(left.shape[rank:]))
    if is_listed:
        segments, run = [*segments, (run, 1)], 1
    sizes = tuple(size for size, _ in segments if isinstance(size, int))
    assert len(sizes) == len(segments)
    left = left.laid_out((*left.shape[:rank], *sizes), (*left.strides[:rank], *(s for _, s in segments)))
    panels = packed.constant if packed else _panels(site, right, width, left.dtype)
    if panels is None:
        matrix = builder.access(right.axes([*range(stack), stack]), stack, 1)
        right_access = matrix._replace(step=builder.number(right.strides[-1]))
    else:
        steps = [
            0 if size == 1 else step for size, step in zip(panels.shape[:stack], strides_of(panels.shape))
        ]
        right_access = builder.access(constant(panels).laid_out(right.shape[:-2], steps), stack, 1)

    matrices, height = (builder.size(count_of(axes)) for axes in (node.shape[:stack], node.shape[stack:-1]))
    columns, depth = builder.size(node.shape[-1]), builder.size(run * count_of(sizes))
    in_parts, line = packs_in_parts(right_access, sizes, builder.number(run)), width * left.dtype.itemsize
    lines = panels.shape[-2] if own_tiles and panels is not None else None
    panel_bytes = (lines or (smaller(depth, DEPTH_BLOCK) if in_parts else depth)) * line
    tables = packed.tables if packed else ()
    per_group, own_blocks, groups = _division(
        site, (matrices, height, columns), width, panel_bytes, packs=panels is None
    )
    kept = None if blocks is None else (builder.argument(0), builder.argument(0))
    blocks = own_blocks if blocks is None else blocks
    scratch_bytes = panel_bytes * per_group if panels is None else 0
    if in_parts:
        # Room for a block's sums so far, if there is more than one part.
        most_rows = most_block_rows(site.cpu, height, blocks)
        scratch_bytes += per_group * line * most_rows * smaller(depth // (DEPTH_BLOCK + 1), 1)

    recipe = ProductKernel(
        terms=builder.terms,
        columns=builder.number(node.shape[-1]),
        tiles=builder.code(own_tiles or Tiles(left.dtype, width, rounds, is_listed)),
        left=builder.access(left, rank, 1),
        segments=sizes,
        depth=builder.number(run),
        right=right_access,
        height=builder.argument(height),
        blocks=builder.argument(blocks),
        groups=builder.argument(groups),
        width=width,
        lines=lines,
        tables=tuple((builder.start(constant(own)), own[0].nbytes // width) for own in tables),
        rounds=rounds,
        kept=kept,
    )
    is_even = panels is None and not sizes and 1 in (right_access.step, *right_access.window)
    if is_even and not (isinstance(height, int) and height > FEW_ROWS):
        recipe = recipe._replace(few_rows=builder.code(FewRows(left.dtype, right_access.step != 1, rounds)))
    # With few rows, the time goes into reading the weights.
    work = matrices * (height + 3) * columns * (depth // 2 + builder.element_work)
    return builder.launching(recipe, matrices * blocks * groups, work, scratch_bytes)


def _is_short(run: Size, depth: Size) -> bool:
    return isinstance(run, int) and isinstance(depth, int) and run <= SHORT_RUN and depth <= SHORT_DEPTH


def _panels(site: Site, right: View, width: int, lane: DType) -> Array | None:
    """The place for a constant stack, with each distinct matrix once."""
    if not right.is_fixed or any(isinstance(size, Dim) for size in right.shape[-2:]):
        return None
    matrices = right.once(len(right.shape) - 2).elements()
    (*distinct, depth, columns), (count, make) = matrices.shape, IN_LANES.get(lane, (1, np.asarray))
    return site.packer.panels(matrices, width, Arrangement(lane, (*distinct, depth // count, columns), make))


def _division(
    site: Site, shape: tuple[Amount, Amount, Amount], width: int, panel_bytes: Amount, packs: bool
) -> tuple[Amount, Amount, Amount]:
    """The most panels in a group, and each matrix's blocks of rows and groups of panels."""
    (matrices, height, columns), cpu, threads = shape, site.cpu, site.threads
    panel_count = ceil_divide(columns, width)
    # Tiles of one row work on four panels at a time. This is 4 for one row, and 1 for more.
    fewest = larger(1, 5 + -1 * smaller(height, 4) * smaller(height, 4))
    fitting = (GROUP_BYTES_WHEN_PACKING if packs else GROUP_BYTES) // panel_bytes
    per_group = smaller(larger(fitting, fewest), MAX_COLUMNS // width)
    groups = ceil_divide(panel_count, per_group)
    blocks = ceil_divide(height, BLOCK_ROWS_WHEN_PACKING if packs else BLOCK_ROWS)
    if threads > 1:
        wanted = ceil_divide(threads * TASKS_PER_THREAD, larger(matrices, 1))
        most_groups, most_blocks = panel_count // larger(fewest, 2), height // (4 * cpu.tile_rows)
        groups = larger(groups, smaller(ceil_divide(wanted, larger(blocks, 1)), most_groups))
        blocks = larger(blocks, smaller(ceil_divide(wanted, larger(groups, 1)), most_blocks))
    return per_group, blocks, groups


def pipeline_division(site: Site, matrices: Amount, height: Amount, columns: Amount) -> tuple[Amount, Amount]:
    """The tasks and the blocks of rows in each matrix of a pipeline, whose stages pass on rows that long."""
    wanted = ceil_divide(site.threads * TASKS_PER_THREAD if site.threads > 1 else 1, larger(matrices, 1))
    tasks = larger(
        ceil_divide(height, PIPELINE_TASK_ROWS), smaller(wanted, height // (4 * site.cpu.tile_rows))
    )
    fitting = larger(PIPELINE_ELEMENTS // larger(columns, 1), MIN_PIPELINE_ROWS)
    return tasks, ceil_divide(height, fitting * larger(tasks, 1)) * tasks


def most_block_rows(cpu: Processor, height: Amount, blocks: Amount) -> Amount:
    """Blocks are made of whole tiles, and so are a little uneven."""
    return smaller(ceil_divide(height, larger(blocks, 1)) + 2 * cpu.tile_rows, height)
