"""Tree ensembles."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.importers.onnx.converters.ml import scores
from asyncflow.importers.onnx.converters.ml.forest import MODES, Forest, columns_of
from asyncflow.importers.onnx.registry import ML, chosen, converts
from asyncflow.importers.onnx.values import part
from asyncflow.ops.rules import require

# In the order of TreeEnsemble's numbers for them.
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}


def _aggregated(forest: Forest, roots: list[Any], x: Any, width: int, aggregate: str) -> Any:
    totals = forest.evaluate(
        scores.as_rows(x), roots, width, chosen(_AGGREGATES, aggregate, "aggregate_function")
    )
    return totals / len(roots) if aggregate == "AVERAGE" else totals


def _numbered_forest(attributes: dict[str, Any], prefix: str) -> tuple[Forest, list[Hashable]]:
    """The older form, in which nodes are known by their tree's number and their own."""
    names = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    nodes = columns_of(attributes, *(f"nodes_{name}" for name in names))
    missing = attributes.get("nodes_missing_value_tracks_true") or [0] * len(nodes[0])
    require(len(missing) == len(nodes[0]), "nodes_missing_value_tracks_true needs an entry for each node")
    forest, known, children = Forest(), dict.fromkeys(zip(*nodes[:2])), set()
    for tree, node, mode, feature, value, yes, no, missing_is_yes in zip(*nodes, missing):
        if mode != "LEAF":
            forest.add_branch((tree, node), mode, feature, [value], (tree, yes), (tree, no), missing_is_yes)
            children |= {(tree, yes), (tree, no)}
    require(children <= known.keys(), "a branch leads to a node that doesn't exist")
    leaves = columns_of(
        attributes, *(f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights"))
    )
    for tree, node, target, weight in zip(*leaves):
        forest.weights[tree, node].append((target, weight))
    roots: dict[int, Hashable] = {}
    branching = {tree for tree, _ in children}
    for key in known:
        if key not in children and (key in forest.splits or key[0] not in branching):
            roots.setdefault(key[0], key)
    require(len(roots) == len(set(nodes[0])), "a tree has a cycle")
    return forest, list(roots.values())


def _with_base(totals: Any, attributes: dict[str, Any]) -> Any:
    (base,) = columns_of(attributes, "base_values")
    return totals + np.array(base, totals.dtype) if base else totals


@converts("TreeEnsembleRegressor", domain=ML)
def regressor(
    x: Any,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Any:
    forest, roots = _numbered_forest(attributes, "target")
    if n_targets == 1:
        # scikit-learn's converter repeats a leaf's weight for each class, and ONNX Runtime reads the first.
        forest.weights.update({leaf: weights[:1] for leaf, weights in forest.weights.items()})
    totals = _aggregated(forest, roots, x, n_targets, aggregate_function)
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
    classes, weights = columns_of(attributes, "class_ids", "class_weights")
    is_binary = len(labels) == 2 and len(set(classes)) == 1
    if is_binary:
        # The trees give the second class's score alone: a probability, or else a margin.
        attributes["class_ids"] = [0] * len(classes)
    totals = _aggregated(*_numbered_forest(attributes, "class"), x, 1 if is_binary else len(labels), "SUM")
    totals = _with_base(totals, attributes)
    if not is_binary:
        return scores.best_label(labels, totals), astype(
            scores.transformed(totals, post_transform), np.float32
        )
    score = totals if totals.shape[1] == 1 else part(totals, 0, 1)
    is_probability = min(weights) >= 0 and post_transform != "LOGISTIC"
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
    names = ("modes", "featureids", "splits", "trueleafs", "truenodeids", "falseleafs", "falsenodeids")
    nodes = columns_of(attributes, *(f"nodes_{name}" for name in names))
    missing = attributes.get("nodes_missing_value_tracks_true") or [0] * len(nodes[0])
    forest, sets = Forest(), iter(_sets(np.ravel(membership_values).tolist()))
    for leaf, entry in enumerate(zip(*columns_of(attributes, "leaf_targetids", "leaf_weights"))):
        forest.weights[True, leaf].append(entry)
    children = {(False, root) for root in tree_roots}
    for node, (code, feature, split, *ends) in enumerate(zip(*nodes)):
        mode = chosen(dict(enumerate(MODES)), code, "nodes_modes")
        values = next(sets, []) if mode == "BRANCH_MEMBER" else [split]
        yes, no = (bool(ends[0]), ends[1]), (bool(ends[2]), ends[3])
        forest.add_branch((False, node), mode, feature, values, yes, no, missing[node])
        children |= {yes, no}
    require(
        children <= forest.splits.keys() | forest.weights.keys(),
        "a branch leads to a node that doesn't exist",
    )
    aggregate = chosen(dict(enumerate(_AGGREGATES)), aggregate_function, "aggregate_function")
    totals = _aggregated(forest, [(False, root) for root in tree_roots], x, n_targets, aggregate)
    transform = chosen(dict(enumerate(scores.TRANSFORMS)), post_transform, "post_transform")
    return astype(scores.transformed(totals, transform), x.dtype)


def _sets(values: list[float]) -> list[list[float]]:
    """A NaN ends each set."""
    sets: list[list[float]] = [[]]
    for value in values:
        if np.isnan(value):
            sets.append([])
        else:
            sets[-1].append(value)
    return sets
