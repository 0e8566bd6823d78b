"""Ensembles of decision trees.

Nodes are numbered with the branches first and the leaves after them. A branch sends a row to
`children[branch, 0]` if `x[features[branch]] <= thresholds[branch]`, or if that feature is NaN and
`missing_goes_left[branch]`; and otherwise to `children[branch, 1]`. A child has a higher number than its
parent, and may have several parents. Each tree's leaf gives one row of `leaves`, which is combined into
the result's columns from the tree's entry in `columns` onwards.
"""

from typing import Literal

import numpy as np

from asyncflow.ir import BOOL, Array, Op, Size, TensorType, Value, dims, tensor
from asyncflow.ops.registry import define
from asyncflow.ops.rules import leading_rows, require

Combine = Literal["add", "minimum", "maximum"]
NEUTRAL = {"add": 0.0, "minimum": np.inf, "maximum": -np.inf}

# Rows are walked in blocks of about this many (row, tree) pairs, which stay in the cache.
_BLOCK = 1 << 15
# Roughly what one tree costs one row.
_STEPS_PER_TREE = 40


def _ensemble_type(
    x: Value,
    *,
    roots: Array,
    columns: Array,
    features: Array,
    thresholds: Array,
    missing_goes_left: Array,
    children: Array,
    leaves: Array,
    width: int,
    combine: Combine,
) -> TensorType:
    """Checks every index in the tables, so that no kernel has to."""
    require(x.ndim == 2 and x.dtype in (np.float32, np.float64), f"expected a matrix of floats, not {x.type}")
    require(
        thresholds.dtype == leaves.dtype == x.dtype, "the thresholds and leaves must have the rows' dtype"
    )
    whole = all(table.dtype == np.int32 for table in (roots, columns, features, children))
    require(whole and missing_goes_left.dtype == BOOL, "indices must be int32, and flags bool")
    branches = features.size
    require(
        features.shape == thresholds.shape == missing_goes_left.shape == (branches,)
        and children.shape == (branches, 2)
        and roots.shape == columns.shape == (roots.size,)
        and leaves.ndim == 2,
        "the tables' shapes don't fit each other",
    )
    nodes = branches + len(leaves)
    later = (children > np.arange(branches)[:, None]) & (children < nodes)
    require(later.all() and np.all((roots >= 0) & (roots < nodes)), "a root or a child is out of range")
    inside = (columns >= 0) & (columns.astype(np.int64) + leaves.shape[1] <= width)
    require(inside.all() and width >= 0, "a tree's columns are out of range")
    require(features.min(initial=0) >= 0, "a feature can't be negative")
    if isinstance(x.shape[1], int):
        _require_features(features, x.shape[1])
    return tensor([x.shape[0], width], x.dtype)


def _require_features(features: Array, count: int) -> None:
    needed = features.max(initial=-1) + 1
    require(needed <= count, f"the trees use {needed} features, but the rows have {count}")


def _ensemble(
    x: Array,
    *,
    roots: Array,
    columns: Array,
    features: Array,
    thresholds: Array,
    missing_goes_left: Array,
    children: Array,
    leaves: Array,
    width: int,
    combine: Combine,
) -> Array:
    _require_features(features, x.shape[1])
    result = np.full((len(x), width), NEUTRAL[combine], x.dtype)
    groups = [(int(column), np.flatnonzero(columns == column)) for column in np.unique(columns)]
    step, ufunc = max(_BLOCK // max(len(roots), 1), 1), getattr(np, combine)
    for start in range(0, len(x), step):
        block = x[start : start + step]
        nodes = np.tile(roots, len(block))
        walking = np.flatnonzero(nodes < len(features))
        while len(walking):
            at = nodes[walking]
            values = block.take(walking // len(roots) * x.shape[1] + features.take(at))
            left = (values <= thresholds.take(at)) | (np.isnan(values) & missing_goes_left.take(at))
            nodes[walking] = at = children.take(2 * at + ~left)
            walking = walking[at < len(features)]
        reached = nodes.reshape(len(block), len(roots)) - len(features)
        for column, trees in groups:
            totals = result[start : start + step, column : column + leaves.shape[1]]
            ufunc(totals, ufunc.reduce(leaves[reached[:, trees]], axis=1), out=totals)
    return result


def _ensemble_cost(op: Op) -> Size:
    return dims.product([op.operands[0].shape[0], len(op.attributes["roots"]), _STEPS_PER_TREE])


tree_ensemble = define("tree_ensemble", _ensemble_type, _ensemble, cost=_ensemble_cost, rows=leading_rows)
