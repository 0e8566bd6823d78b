"""Divides a stack of matrix products into tasks that suit the caches and the threads."""

from asyncflow.jit.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.jit.kernels.tiles import MAX_COLUMNS
from asyncflow.jit.target import Target

# The panels that a task multiplies by, and those that it prefetches, should fit the second-level cache.
GROUP_BYTES = 96 * 1024
BLOCK_ROWS = 192
# A task that must pack its panels first prefetches none, and needs more rows to repay the packing.
GROUP_BYTES_WHEN_PACKING = 256 * 1024
BLOCK_ROWS_WHEN_PACKING = 512
# A pipeline's block should fit that cache too, but each block packs its products' panels anew.
PIPELINE_ELEMENTS = 32 * 1024
MIN_PIPELINE_ROWS = 128
# Enough tasks for threads to end at about the same time.
TASKS_PER_THREAD = 4


def division(
    target: Target,
    threads: int,
    shape: tuple[Amount, Amount, Amount],
    width: int,
    panel_bytes: Amount,
    packs: bool,
) -> tuple[Amount, Amount, Amount]:
    """The most panels in a group, and each matrix's blocks of rows and groups of panels."""
    matrices, height, columns = shape
    panel_count = ceil_divide(columns, width)
    # Tiles of one row work on four panels at a time.
    fewest = larger(1, 5 + -1 * smaller(height, 4) * smaller(height, 4))
    fitting = (GROUP_BYTES_WHEN_PACKING if packs else GROUP_BYTES) // panel_bytes
    per_group = smaller(larger(fitting, fewest), MAX_COLUMNS // width)
    groups = ceil_divide(panel_count, per_group)
    blocks = ceil_divide(height, BLOCK_ROWS_WHEN_PACKING if packs else BLOCK_ROWS)
    if threads > 1:
        wanted = ceil_divide(threads * TASKS_PER_THREAD, larger(matrices, 1))
        most_groups, most_blocks = panel_count // larger(fewest, 2), height // (4 * target.tile_rows)
        groups = larger(groups, smaller(ceil_divide(wanted, larger(blocks, 1)), most_groups))
        blocks = larger(blocks, smaller(ceil_divide(wanted, larger(groups, 1)), most_blocks))
    return per_group, blocks, groups


def pipeline_blocks(
    target: Target, threads: int, matrices: Amount, height: Amount, columns: Amount
) -> Amount:
    """The blocks of rows in each matrix of a pipeline, whose stages pass on rows of that many columns."""
    rows = smaller(
        larger(PIPELINE_ELEMENTS // larger(columns, 1), MIN_PIPELINE_ROWS), BLOCK_ROWS_WHEN_PACKING
    )
    wanted = ceil_divide(threads * TASKS_PER_THREAD if threads > 1 else 1, larger(matrices, 1))
    return larger(ceil_divide(height, rows), smaller(wanted, height // (4 * target.tile_rows)))


def most_block_rows(target: Target, height: Amount, blocks: Amount) -> Amount:
    """Blocks are made of whole tiles, and so are a little uneven."""
    return smaller(ceil_divide(height, larger(blocks, 1)) + 2 * target.tile_rows, height)
