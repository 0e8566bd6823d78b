"""The rule for tree ensembles."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.routines.trees import (
    ABREAST,
    LEAF_LANES,
    NODE_WORDS,
    Tables,
    TreeKernel,
    tables_of,
)
from asyncflow.backends.cpu.rows.body import ROW_SLACK
from asyncflow.ir import Op
from asyncflow.loops.lowering import Lowering, constant, rule
from asyncflow.loops.nodes import Node
from asyncflow.loops.views import View, new_view

if TYPE_CHECKING:
    from asyncflow.backends.cpu.launches import Launch, LaunchBuilder

# A task takes each tree through all its rows, so their keys and totals should stay in the cache.
BLOCK_BYTES = 64 * 1024
MAX_BLOCK_ROWS = 256
TASKS_PER_THREAD = 4
# What one tree costs one row, in the machine's units of work.
TREE_WORK = 50


def _is_walkable(op: Op) -> bool:
    """Whether there is anything to add up, and the nodes' offsets fit their words."""
    features, leaves = op.attributes["features"], op.attributes["leaves"]
    fits = (len(features) + len(leaves) + 1) * NODE_WORDS < 2**31
    return bool(fits and len(op.attributes["roots"]) and leaves.size)


@rule("tree_ensemble", accepts=_is_walkable)
def _ensemble(lowering: Lowering, op: Op) -> View:
    x, tables = lowering.in_memory(lowering.view(op.operands[0])), tables_of(op.attributes)
    lowering.assembler.require_at_most(int(op.attributes["features"].max(initial=-1)) + 1, x.shape[1])
    target = new_view(x.dtype, (x.shape[0], op.attributes["width"]))
    method = partial(_launch, x, tables, op.attributes["width"], op.attributes["combine"])
    lowering.nodes.append(Node("product", target.shape, target, arrays=(x,), combine="trees", method=method))
    return target


def _launch(x: View, tables: Tables, width: int, combine: str, builder: LaunchBuilder) -> Launch:
    rows, itemsize = builder.size(x.shape[0]), x.dtype.itemsize
    row_bytes = (width + LEAF_LANES) * 8 + len(tables.keys) * itemsize
    block: Amount = min(BLOCK_BYTES // row_bytes, MAX_BLOCK_ROWS)
    block = larger(smaller(block, ceil_divide(rows, builder.site.threads * TASKS_PER_THREAD)), 1)
    keys, bundles, nodes, leaves = map(constant, tables)
    parts = {
        "x": builder.access(x, 1, 1),
        "rows": builder.argument(rows),
        "rows_per_task": builder.argument(block),
        "keys": builder.start(keys),
        "key_count": builder.argument(len(tables.keys)),
        "bundles": builder.start(bundles),
        "bundle_count": builder.argument(len(tables.bundles)),
        "first_branch": builder.start(nodes.sliced(0, len(tables.leaves), 0)),
        "leaves": builder.start(leaves),
        "leaf_width": tables.leaves.shape[1],
    }
    return builder.launching(
        TreeKernel(len(builder.arguments), builder.terms, width, combine, **parts),
        tasks=ceil_divide(rows, block),
        work=rows * (len(tables.bundles) * ABREAST * (TREE_WORK + tables.leaves.shape[1]) + row_bytes),
        scratch_bytes=block * row_bytes + (width + ROW_SLACK) * itemsize,
    )
