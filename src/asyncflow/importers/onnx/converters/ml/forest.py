"""Turns trees with ONNX's seven comparisons into the tables of `tree_ensemble`, which has only `<=`."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow.importers.onnx.registry import chosen
from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.rules import require
from asyncflow.ops.trees import NEUTRAL, Combine, tree_ensemble

# Whether each comparison is the opposite of `<=`, `<` or membership.
_OPPOSITES = {
    "BRANCH_LEQ": False, "BRANCH_LT": False, "BRANCH_GTE": True, "BRANCH_GT": True, "BRANCH_EQ": False,
    "BRANCH_NEQ": True, "BRANCH_MEMBER": False,
}  # fmt: skip
# In the order of TreeEnsemble's numbers for them.
MODES = tuple(_OPPOSITES)


class Split(NamedTuple):
    feature: int
    threshold: float
    missing_goes_left: bool
    left: Hashable
    right: Hashable


def _below(value: float) -> float:
    """The threshold that makes `<=` mean `< value`. Nothing is at most NaN."""
    return math.nan if value == -math.inf else math.nextafter(value, -math.inf)


class Forest:
    """Nodes have keys of the caller's choosing. One that isn't a branch is a leaf."""

    def __init__(self) -> None:
        self.splits: dict[Hashable, Split] = {}
        self.weights: dict[Hashable, list[tuple[int, float]]] = defaultdict(list)

    def add_branch(
        self,
        key: Hashable,
        mode: str,
        feature: int,
        values: Sequence[float],
        yes: Any,
        no: Any,
        missing_is_yes: Any,
    ) -> None:
        """`values` is the threshold alone, or the members of a set."""
        # NaN differs from everything.
        missing_goes_left = bool(missing_is_yes) or mode == "BRANCH_NEQ"
        if chosen(_OPPOSITES, mode, "nodes_modes"):
            yes, no, missing_goes_left = no, yes, not missing_goes_left
        if mode in ("BRANCH_LEQ", "BRANCH_GT"):
            self.splits[key] = Split(feature, values[0], missing_goes_left, yes, no)
        elif mode in ("BRANCH_LT", "BRANCH_GTE"):
            self.splits[key] = Split(feature, _below(values[0]), missing_goes_left, yes, no)
        else:
            members = sorted({value for value in values if not math.isnan(value)})
            edges = [edge for member in members for edge in (_below(member), member)]
            # The first test passes every number, and sends NaN its own way.
            missing = yes if missing_goes_left else no
            self.splits[key] = Split(
                feature, math.inf, False, self._search(key, feature, edges, yes, no), missing
            )

    def _search(self, key: Hashable, feature: int, edges: list[float], odd: Any, even: Any) -> Hashable:
        """A binary search that ends at `odd` if the feature is above an odd number of the edges."""

        def node(low: int, high: int) -> Hashable:
            if low == high:
                return odd if low % 2 else even  # type: ignore[no-any-return]
            middle = (low + high) // 2
            self.splits[key, "edge", middle] = Split(
                feature, edges[middle], False, node(low, middle), node(middle + 1, high)
            )
            return key, "edge", middle

        return node(0, len(edges))

    def evaluate(self, x: Any, roots: Sequence[Hashable], width: int, combine: Combine) -> Any:
        """Each target's weights, combined over the trees. A target that no tree gives a weight is zero."""
        branches, leaves_by_tree = self._ordered(roots)
        targets = [
            {target for leaf in leaves for target, _ in self.weights[leaf]} for leaves in leaves_by_tree
        ]
        require(
            all(0 <= target < width for own in targets for target in own), "a leaf's target is out of range"
        )
        # A boosted tree serves one target, so its leaves need one column and not all of them.
        narrow = all(len(own) <= 1 for own in targets)
        leaves = list(dict.fromkeys(leaf for own in leaves_by_tree for leaf in own))
        numbers = {key: number for number, key in enumerate([*branches, *leaves])}
        splits = [self.splits[key] for key in branches]
        tables = {
            "roots": np.array([numbers[root] for root in roots], np.int32),
            "columns": np.array([min(own, default=0) * narrow for own in targets], np.int32),
            "features": np.array([split.feature for split in splits], np.int32),
            "thresholds": _rounded_down(np.array([split.threshold for split in splits], np.float64), x.dtype),
            "missing_goes_left": np.array([split.missing_goes_left for split in splits], bool),
            "children": np.array([(numbers[s.left], numbers[s.right]) for s in splits], np.int32).reshape(
                -1, 2
            ),
            "leaves": self._leaf_table(leaves, 1 if narrow else width, combine).astype(x.dtype),
        }
        result = tree_ensemble(
            x, width=width, combine=combine, **{name: frozen(t) for name, t in tables.items()}
        )
        return result if combine == "add" else np.where(result == NEUTRAL[combine], 0, result)

    def _ordered(self, roots: Sequence[Hashable]) -> tuple[list[Hashable], list[list[Hashable]]]:
        """The branches, each before its children; and each tree's leaves."""
        finished: dict[Hashable, None] = {}
        leaves_by_tree = []
        for root in reversed(roots):
            leaves, seen, waiting = [], set(), [(root, False)]
            while waiting:
                key, is_done = waiting.pop()
                if is_done:
                    finished[key] = None
                elif key in seen:
                    require(key in finished or key not in self.splits, "a tree has a cycle")
                elif (split := self.splits.get(key)) is None:
                    leaves.append(key)
                else:
                    waiting += (key, True), (split.left, False), (split.right, False)
                seen.add(key)
            leaves_by_tree.append(leaves)
        return list(reversed(finished)), leaves_by_tree[::-1]

    def _leaf_table(self, leaves: Sequence[Hashable], width: int, combine: Combine) -> Array:
        table = np.full((len(leaves), width), NEUTRAL[combine])
        entries = [(row, *entry) for row, leaf in enumerate(leaves) for entry in self.weights[leaf]]
        if entries:
            rows, targets, weights = map(np.array, zip(*entries))
            getattr(np, combine).at(table, (rows, targets if width > 1 else 0), weights)
        return table


def _rounded_down(thresholds: Array, dtype: DType) -> Array:
    """Thresholds that numbers of `dtype` compare with just as they do with the exact ones."""
    nearest = thresholds.astype(dtype)
    return np.where(nearest > thresholds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


def columns_of(attributes: Mapping[str, Any], *names: str) -> list[list[Any]]:
    """Attributes that list one thing about each node. A tensor of the same name takes precedence."""
    given = (attributes.get(f"{name}_as_tensor", attributes.get(name, ())) for name in names)
    columns = [
        column.ravel().tolist() if isinstance(column, np.ndarray) else list(column) for column in given
    ]
    require(len(set(map(len, columns))) == 1, f"{', '.join(names)} differ in length")
    return columns
