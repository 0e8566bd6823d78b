"""Turns trees with ONNX's seven comparisons into the tables of `tree_ensemble`, which has only `<=`.

A forest may have millions of nodes, so each step works on whole columns. A node is a branch's number, or the
complement (`~`) of a leaf's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from asyncflow.importers.common.limits import spend_bytes
from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.models.decision_trees import NEUTRAL, Combine, tree_ensemble
from asyncflow.ops.rules import require

# In the order of TreeEnsemble's numbers for them.
MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_AT_MOST, _LESS, _AT_LEAST, _MORE, _EQUAL, _UNEQUAL, _MEMBER = range(len(MODES))


class Branches(NamedTuple):
    features: Array
    thresholds: Array
    missing_goes_left: Array
    # `[branches, 2]`: where a row goes if the test holds, and if it doesn't.
    children: Array


class Weights(NamedTuple):
    """An entry for each weight. A leaf may have any number of them."""

    leaves: Array
    targets: Array
    values: Array


def with_one_comparison(given: Branches, modes: Array, sets: Iterator[Array]) -> Branches:
    """Branches that all test `<=`, with any new ones last. `sets` has an item for each BRANCH_MEMBER."""
    require(np.all((modes >= 0) & (modes < len(MODES))), "a branch has an unknown mode")
    is_opposite = np.isin(modes, (_AT_LEAST, _MORE, _UNEQUAL))
    children = np.where(is_opposite[:, None], given.children[:, ::-1], given.children)
    # NaN differs from everything.
    missing_goes_left = (given.missing_goes_left | (modes == _UNEQUAL)) ^ is_opposite
    thresholds = np.where(np.isin(modes, (_LESS, _AT_LEAST)), _below(given.thresholds), given.thresholds)
    added: list[tuple[int, float, bool, tuple[int, int]]] = []

    def search(at: int, edges: Array, low: int, high: int) -> int:
        """A binary search. A member of the set is above an odd number of the edges."""
        if low == high:
            return int(children[at, 1 - low % 2])
        middle = (low + high) // 2
        sides = search(at, edges, low, middle), search(at, edges, middle + 1, high)
        added.append((given.features[at], edges[middle], False, sides))
        return len(modes) + len(added) - 1

    for at in np.flatnonzero(modes >= _EQUAL).tolist():
        members = np.unique(next(sets, []) if modes[at] == _MEMBER else thresholds[at])
        members = members[~np.isnan(members)]
        edges = np.stack([_below(members), members], axis=1).ravel()
        # The first test passes every number, and sends NaN its own way.
        children[at] = search(at, edges, 0, len(edges)), children[at, 0 if missing_goes_left[at] else 1]
        thresholds[at], missing_goes_left[at] = np.inf, False
    branches = Branches(given.features, thresholds, missing_goes_left, children)
    return Branches(*map(np.concatenate, zip(branches, zip(*added)))) if added else branches


def _below(values: Array) -> Array:
    """The thresholds that make `<=` mean `< value`. Nothing is at most NaN."""
    return np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))


@dataclass(frozen=True)
class Forest:
    roots: Array
    branches: Branches
    leaf_count: int
    weights: Weights

    def evaluate(self, x: Any, width: int, combine: Combine) -> Any:
        """Each target's weights, combined over the trees. A target that no tree gives a weight is zero."""
        targets, (features, thresholds, missing_goes_left, children) = self.weights.targets, self.branches
        require(np.all((targets >= 0) & (targets < width)), "a leaf's target is out of range")
        require(np.all(features == features.astype(np.int32)), "a feature is out of range")
        levels = list(self._levels())
        order = self._order(levels)
        numbers = self._per_node(0)
        numbers[order] = np.arange(len(order))
        numbers[~np.arange(self.leaf_count)] = len(order) + np.arange(self.leaf_count)

        # A boosted tree serves one target, so its leaves need one column and not all of them.
        first = self._over_each_tree(levels, np.minimum, width)
        narrow = bool(np.all(first >= self._over_each_tree(levels, np.maximum, 0)))
        columns = 1 if narrow else width
        spend_bytes(
            8 * self.leaf_count * columns, f"a table of {self.leaf_count} leaves by {columns} targets"
        )
        leaves = np.full((self.leaf_count, columns), NEUTRAL[combine])
        getattr(np, combine).at(leaves, (self.weights.leaves, 0 if narrow else targets), self.weights.values)
        tables = {
            "roots": numbers[self.roots].astype(np.int32),
            "columns": np.where(narrow & (first < width), first, 0).astype(np.int32),
            "features": features[order].astype(np.int32),
            "thresholds": _rounded_down(thresholds[order], x.dtype),
            "missing_goes_left": missing_goes_left[order],
            "children": numbers[children[order]].astype(np.int32),
            "leaves": leaves.astype(x.dtype),
        }
        result = tree_ensemble(
            x, width=width, combine=combine, **{name: frozen(t) for name, t in tables.items()}
        )
        return result if combine == "add" else np.where(result == NEUTRAL[combine], 0, result)

    def _per_node(self, fill: int) -> Array:
        """Leaves' numbers are negative, so they index it from the end."""
        return np.full(len(self.branches.features) + self.leaf_count, fill)

    def _levels(self) -> Iterator[Array]:
        """The branches, in groups that each come after all their parents."""
        children = self.branches.children
        parents = np.bincount(children[children >= 0], minlength=len(children))
        level = np.flatnonzero(parents == 0)
        while len(level):
            yield level
            below, counts = np.unique(children[level][children[level] >= 0], return_counts=True)
            parents[below] -= counts
            level = below[parents[below] == 0]
        require(not parents.any(), "a tree has a cycle")

    def _order(self, levels: list[Array]) -> Array:
        """The branches that rows can reach, tree by tree. One that trees share goes with the last of them."""
        trees = self._per_node(-1)
        trees[self.roots] = np.arange(len(self.roots))
        for level in levels:
            np.maximum.at(trees, self.branches.children[level].ravel(), trees[level].repeat(2))
        order = np.concatenate([np.empty(0, np.int64), *levels])
        order = order[trees[order] >= 0]
        return np.asarray(order[np.argsort(trees[order], kind="stable")])

    def _over_each_tree(self, levels: list[Array], extreme: np.ufunc, neutral: int) -> Array:
        """The least or the greatest target among each tree's leaves."""
        found = self._per_node(neutral)
        extreme.at(found, ~self.weights.leaves, self.weights.targets)
        for level in reversed(levels):
            found[level] = extreme(*found[self.branches.children[level].T])
        return found[self.roots]


def _rounded_down(thresholds: Array, dtype: DType) -> Array:
    """Thresholds that numbers of `dtype` compare with just as they do with the exact ones."""
    nearest = thresholds.astype(dtype)
    return np.where(nearest > thresholds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


def columns_of(attributes: Mapping[str, Any], prefix: str, **dtypes: type) -> list[Array]:
    """Attributes that list one thing about each node. A tensor of the same name takes precedence."""
    names = [f"{prefix}_{name}" for name in dtypes]
    given = (attributes.get(f"{name}_as_tensor", attributes.get(name, ())) for name in names)
    columns: list[Array] = [np.array(column, dtype).ravel() for column, dtype in zip(given, dtypes.values())]
    require(len(set(map(len, columns))) == 1, f"{', '.join(names)} differ in length")
    return columns
