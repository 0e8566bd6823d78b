"""Tree ensembles."""

from dataclasses import replace
from typing import Any

import numpy as np

from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.converters.ml import scores
from asyncflow.importers.onnx.converters.ml.forest import (
    MODES,
    Branches,
    Forest,
    Weights,
    columns_of,
    with_one_comparison,
)
from asyncflow.importers.onnx.registry import ML, chosen, converts
from asyncflow.importers.onnx.values import part
from asyncflow.ir import Array
from asyncflow.ops.rules import require

# In the order of TreeEnsemble's numbers for them.
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
_LEAF = -1
_CODES = {"LEAF": _LEAF} | {mode: code for code, mode in enumerate(MODES)}
_ABSENT = "it refers to a node that doesn't exist"


def _aggregated(forest: Forest, x: Any, width: int, aggregate: str) -> Any:
    totals = forest.evaluate(scores.as_rows(x), width, chosen(_AGGREGATES, aggregate, "aggregate_function"))
    return totals / len(forest.roots) if aggregate == "AVERAGE" else totals


def _missing_is_yes(attributes: dict[str, Any], count: int) -> Array:
    flags = np.array(attributes.get("nodes_missing_value_tracks_true") or np.zeros(count), bool)
    require(len(flags) == count, "nodes_missing_value_tracks_true needs an entry for each node")
    return flags


def _keys(trees: Array, nodes: Array) -> Array:
    require(np.all((trees | nodes) >> 31 == 0), "a tree's or a node's number is out of range")
    return np.asarray(trees << 32 | nodes)


def _numbered_forest(attributes: dict[str, Any], prefix: str) -> Forest:
    """The older form, in which nodes are known by their tree's number and their own."""
    codes = [chosen(_CODES, mode, "nodes_modes") for mode in attributes.get("nodes_modes", ())]
    whole = dict.fromkeys(("treeids", "nodeids", "modes", "featureids", "truenodeids", "falsenodeids"), int)
    trees, nodes, modes, features, *sides, thresholds = columns_of(
        attributes | {"nodes_modes": codes}, "nodes", **whole, values=float
    )
    is_branch = modes != _LEAF
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    known, places = np.unique(_keys(trees, nodes), return_index=True)
    require(len(known) == len(nodes), "two nodes of a tree have one number")

    def find(trees: Array, nodes: Array) -> Array:
        wanted = _keys(trees, nodes)
        at = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        require(np.array_equal(known[at], wanted), _ABSENT)
        return np.asarray(numbers[places[at]])

    children = np.stack([find(trees[is_branch], side[is_branch]) for side in sides], axis=1)
    missing = _missing_is_yes(attributes, len(nodes))
    given = Branches(features[is_branch], thresholds[is_branch], missing[is_branch], children)
    branches = with_one_comparison(given, modes[is_branch], iter(()))

    *owners, targets, values = columns_of(
        attributes, prefix, treeids=int, nodeids=int, ids=int, weights=float
    )
    leaves = ~find(*owners)
    # Old converters gave branches weights too, which mean nothing.
    weights = Weights(*(column[leaves >= 0] for column in (leaves, targets, values)))
    is_top = np.ones(len(nodes), bool)
    is_top[children] = False
    tops = np.flatnonzero(is_top[numbers])
    roots = numbers[tops[np.unique(trees[tops], return_index=True)[1]]]
    return Forest(roots, branches, int(np.sum(~is_branch)), weights)


def _with_base(totals: Any, attributes: dict[str, Any]) -> Any:
    (base,) = columns_of(attributes, "base", values=float)
    return totals + base.astype(totals.dtype) if len(base) else totals


@converts("TreeEnsembleRegressor", domain=ML)
def regressor(
    x: Any,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Any:
    forest = _numbered_forest(attributes, "target")
    if n_targets == 1:
        # scikit-learn's converter repeats a leaf's weight for each class, and ONNX Runtime reads the first.
        firsts = np.unique(forest.weights.leaves, return_index=True)[1]
        forest = replace(forest, weights=Weights(*(column[firsts] for column in forest.weights)))
    totals = _aggregated(forest, x, n_targets, aggregate_function)
    return astype(scores.transformed(_with_base(totals, attributes), post_transform), np.float32)


@converts("TreeEnsembleClassifier", domain=ML)
def classifier(
    x: Any,
    *,
    classlabels_strings: Any = (),
    classlabels_int64s: Any = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> Any:
    labels = scores.strings_or_ints(classlabels_strings, classlabels_int64s, "class labels")
    forest = _numbered_forest(attributes, "class")
    weights = forest.weights
    if len(labels) != 2 or len(np.unique(weights.targets)) != 1:
        totals = _with_base(_aggregated(forest, x, len(labels), "SUM"), attributes)
        return scores.best_label(labels, totals), astype(
            scores.transformed(totals, post_transform), np.float32
        )
    # The trees give the second class's score alone: a probability, or else a margin.
    forest = replace(forest, weights=weights._replace(targets=np.zeros_like(weights.targets)))
    totals = _with_base(_aggregated(forest, x, 1, "SUM"), attributes)
    score = totals if totals.shape[1] == 1 else part(totals, 0, 1)
    is_probability = bool(weights.values.min() >= 0) and post_transform != "LOGISTIC"
    both = scores.transformed(scores.both_classes(score, is_probability), post_transform)
    return scores.label_if(labels, score > (0.5 if is_probability else 0)), astype(both, np.float32)


@converts("TreeEnsemble", domain=ML, since=5)
def ensemble(
    x: Any,
    *,
    tree_roots: tuple[int, ...],
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    membership_values: Any = (),
    **attributes: Any,
) -> Any:
    modes, features, thresholds = columns_of(attributes, "nodes", modes=int, featureids=int, splits=float)
    targets, values = columns_of(attributes, "leaf", targetids=int, weights=float)
    is_leaf = np.stack(columns_of(attributes, "nodes", trueleafs=bool, falseleafs=bool), axis=1)
    children = np.stack(columns_of(attributes, "nodes", truenodeids=int, falsenodeids=int), axis=1)
    roots = np.array(tree_roots, np.int64)
    require(len(is_leaf) == len(children) == len(modes), "the nodes' attributes differ in length")
    require(np.all((children >= 0) & (children < np.where(is_leaf, len(values), len(modes)))), _ABSENT)
    require(np.all((roots >= 0) & (roots < len(modes))), _ABSENT)

    missing = _missing_is_yes(attributes, len(modes))
    given = Branches(features, thresholds, missing, np.where(is_leaf, ~children, children))
    # A NaN ends each set.
    members = np.array(membership_values, np.float64).ravel()
    branches = with_one_comparison(given, modes, iter(np.split(members, np.flatnonzero(np.isnan(members)))))
    forest = Forest(roots, branches, len(values), Weights(np.arange(len(values)), targets, values))
    aggregate = chosen(dict(enumerate(_AGGREGATES)), aggregate_function, "aggregate_function")
    transform = chosen(dict(enumerate(scores.TRANSFORMS)), post_transform, "post_transform")
    return astype(scores.transformed(_aggregated(forest, x, n_targets, aggregate), transform), x.dtype)
