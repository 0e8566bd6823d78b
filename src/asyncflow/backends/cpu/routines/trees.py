"""The kernel for tree ensembles, and the tables that it walks.

A row goes down several trees abreast, without a branch that depends on one comparison. Features and
thresholds are compared as integer keys, in which a missing value is simply the lowest or the highest.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from asyncflow.backends.cpu.launches import RULES, TASKS_PER_THREAD, Launch, LaunchBuilder, launch_of
from asyncflow.backends.cpu.llvm.emit import Function, Module
from asyncflow.backends.cpu.llvm.values import Pointer, Val
from asyncflow.backends.cpu.machine.assembler import Amount, ceil_divide, larger, smaller
from asyncflow.backends.cpu.routines.ordering import key_dtype, ordered
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cpu.rows.body import ROW_SLACK, Arguments, Body, Share, kernel_entry
from asyncflow.ir import INT64, Array, Op
from asyncflow.ir.dtypes import FLOAT64
from asyncflow.loops.lowering import Lowering, constant
from asyncflow.loops.nodes import Producer, identity
from asyncflow.loops.terms import Access, Argument, Term
from asyncflow.loops.views import View, new_view

# Enough independent walks to hide the latency of a step's three loads, and few enough for the registers.
ABREAST = 8
# The words of a node. Children are offsets in words from the first branch; the leaves lie before that one.
_THRESHOLD, _KEY, _LEFT, _RIGHT, NODE_WORDS = range(5)
# A leaf's values are read this many at a time, at most.
LEAF_LANES = 4
# A task takes each tree through all its rows, so their keys and totals should stay in the cache.
BLOCK_BYTES = 64 * 1024
MAX_BLOCK_ROWS = 256
# What one tree costs one row, in the machine's units of work.
TREE_WORK = 50


class Tables(NamedTuple):
    keys: Array  # For each key that a row needs: its feature, and the key of a missing value.
    bundles: Array  # For each `ABREAST` trees: their roots, then the column that they share.
    nodes: Array
    leaves: Array  # Padded with a row, and with columns, that change no total.


def tables_of(ensemble: Mapping[str, Any]) -> Tables:
    """From the attributes of a `tree_ensemble`, whose type rule has checked every index."""
    features, thresholds, leaves, columns = (
        ensemble[name] for name in ("features", "thresholds", "leaves", "columns")
    )
    words, branches = key_dtype(leaves.dtype), len(features)
    limits = np.iinfo(words)
    tests, key_of = np.unique(
        features.astype(np.int64) * 2 + ensemble["missing_goes_left"], return_inverse=True
    )
    keys = np.stack([tests // 2, np.where(tests % 2, limits.min, limits.max)], 1)

    lanes = min(leaves.shape[1], LEAF_LANES)
    lanes += lanes == 3
    padding = (0, 1), (0, -leaves.shape[1] % lanes)
    leaves = np.pad(leaves, padding, constant_values=identity(ensemble["combine"], leaves.dtype))

    def offset(node: Array) -> Array:
        node = node.astype(np.int64)
        return np.where(node < branches, node, branches - 1 - node) * NODE_WORDS

    nodes = np.zeros((len(leaves) + branches, NODE_WORDS), words)
    ends, tests = nodes[: len(leaves)], nodes[len(leaves) :]
    ends[:, _LEFT:] = np.arange(-len(leaves), 0)[:, None] * NODE_WORDS  # A walk that has ended stays put.
    tests[:, _THRESHOLD] = np.where(np.isnan(thresholds), limits.min, ordered(thresholds))
    tests[:, _KEY], tests[:, _LEFT:] = key_of, offset(ensemble["children"])

    order, bundles = np.argsort(columns, kind="stable"), []
    firsts, starts = np.unique(columns[order], return_index=True)
    for column, own in zip(firsts, np.split(offset(ensemble["roots"][order]), starts[1:])):
        filled = np.append(own, [-len(leaves) * NODE_WORDS] * (-len(own) % ABREAST)).reshape(-1, ABREAST)
        bundles.append(np.column_stack([filled, np.full(len(filled), column)]))
    return Tables(keys, np.concatenate(bundles).astype(np.int64), nodes, leaves)


class TreeKernel(NamedTuple):
    """A task is a block of rows. Its scratch space holds their totals, their keys, and one finished row."""

    terms: tuple[Term, ...]
    width: int
    combine: str
    x: Access  # Its window is the stride between features.
    rows: Share
    keys: Argument
    key_count: Argument
    bundles: Argument
    bundle_count: Argument
    first_branch: Argument
    leaves: Argument
    leaf_width: int

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        dtype = self.x.dtype
        body = Body(arguments, self.terms, self.width)
        first, last = arguments.bounds(self.rows)
        count = last - first
        key_count, pitch = arguments[self.key_count], self.width + LEAF_LANES - 1
        totals = f.parameters[2].pointer(FLOAT64)
        keys = (totals + count * pitch).viewed(key_dtype(dtype))
        finished = (keys + count * key_count).viewed(dtype)

        with f.loop(0, count * pitch) as at:
            totals[at] = identity(self.combine, FLOAT64)
        with f.loop(0, count) as row:
            self._make_keys(arguments, arguments.pointer(self.x, first + row), keys + row * key_count)
        with f.loop(0, arguments[self.bundle_count]) as number:
            bundle = arguments[self.bundles].pointer() + number * (ABREAST + 1)
            with f.loop(0, count) as row:
                nodes = arguments[self.first_branch].pointer(keys.dtype)
                reached = _walk(f, nodes, bundle, keys + row * key_count)
                self._take_in(arguments, reached, totals + (row * pitch + bundle[ABREAST]))
        with f.loop(0, count) as row:
            with f.loop(0, self.width) as column:
                finished[column] = totals[row * pitch + column].to(dtype)
            body.row(first + row, products=finished)

    def _make_keys(self, arguments: Arguments, row: Pointer, keys: Pointer) -> None:
        with arguments.f.loop(0, arguments[self.key_count]) as at:
            entry = arguments[self.keys].pointer() + at * 2
            x = row[entry[0] * arguments[self.x.window[0]]]
            keys[at] = x.differs(x).choose(entry[1].to(keys.dtype), ordered(x))

    def _take_in(self, arguments: Arguments, reached: list[Val], totals: Pointer) -> None:
        combine, lanes = OPERATIONS[self.combine].emit, min(self.leaf_width, LEAF_LANES)
        leaves = arguments[self.leaves].pointer(self.x.dtype)
        with arguments.f.loop(0, self.leaf_width, lanes) as at:
            rows = (leaves + (~node // NODE_WORDS * self.leaf_width + at) for node in reached)
            values = reduce(combine, (row.load(lanes).to(FLOAT64) for row in rows))
            (totals + at).store(combine((totals + at).load(lanes), values))


def _walk(f: Function, nodes: Pointer, roots: Pointer, keys: Pointer) -> list[Val]:
    """The offset of the leaf that each tree leads to. This ends, since children come after their parents."""
    places = [f.variable(roots[at]) for at in range(ABREAST)]
    with f.repeat() as leave_if:
        for place in places:
            node = nodes + place.value
            goes_right = keys[node[_KEY].to(INT64)] > node[_THRESHOLD]
            place.value = (node + _LEFT)[goes_right.to(INT64)].to(INT64)
        leave_if(reduce(Val.__and__, (place.value for place in places)) < 0)
    return [place.value for place in places]


class Ensemble(Producer):
    """Its one array has a row of features for each row of the result."""


def _is_walkable(op: Op) -> bool:
    """Whether there is anything to add up, and the nodes' offsets fit their words."""
    features, leaves = op.attributes["features"], op.attributes["leaves"]
    fits = (len(features) + len(leaves) + 1) * NODE_WORDS < 2**31
    return bool(fits and len(op.attributes["roots"]) and leaves.size)


@RULES.rule("tree_ensemble", accepts=_is_walkable)
def _ensemble(lowering: Lowering, op: Op) -> View:
    x = lowering.in_memory(lowering.view(op.operands[0]))
    lowering.conditions.require_at_most(int(op.attributes["features"].max(initial=-1)) + 1, x.shape[1])
    target = new_view(x.dtype, (x.shape[0], op.attributes["width"]))
    return lowering.add(Ensemble("trees", target, (), (x,), op.attributes))


@launch_of.register
def _launch(node: Ensemble, builder: LaunchBuilder) -> Launch:
    (x,), tables, width = node.arrays, tables_of(node.attributes), node.attributes["width"]
    rows, itemsize = builder.size(x.shape[0]), x.dtype.itemsize
    row_bytes = (width + LEAF_LANES) * 8 + len(tables.keys) * itemsize
    block: Amount = min(BLOCK_BYTES // row_bytes, MAX_BLOCK_ROWS)
    block = larger(smaller(block, ceil_divide(rows, builder.site.threads * TASKS_PER_THREAD)), 1)
    share, tasks = builder.share(rows, block)
    keys, bundles, nodes, leaves = map(constant, tables)
    parts = {
        "x": builder.access(x, 1, 1),
        "rows": share,
        "keys": builder.start(keys),
        "key_count": builder.argument(len(tables.keys)),
        "bundles": builder.start(bundles),
        "bundle_count": builder.argument(len(tables.bundles)),
        "first_branch": builder.start(nodes.sliced(0, len(tables.leaves), 0)),
        "leaves": builder.start(leaves),
        "leaf_width": tables.leaves.shape[1],
    }
    return builder.launching(
        TreeKernel(builder.terms, width, node.attributes["combine"], **parts),
        tasks=tasks,
        work=rows * (len(tables.bundles) * ABREAST * (TREE_WORK + tables.leaves.shape[1]) + row_bytes),
        scratch_bytes=block * row_bytes + (width + ROW_SLACK) * itemsize,
    )
