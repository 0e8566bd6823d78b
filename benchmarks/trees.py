"""Gradient-boosted trees against ONNX Runtime: `python -m benchmarks.trees`."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from sklearn.ensemble import GradientBoostingRegressor

from benchmarks.cpu_models import FLOAT, floats
from benchmarks.harness import Job, compare, duration

TREES, FEATURES = 300, 30
# The default shapes of scikit-learn's, XGBoost's and LightGBM's trees.
SHAPES: dict[str, dict[str, Any]] = {
    "depth 3": {"max_depth": 3},
    "depth 6": {"max_depth": 6},
    "31 leaves": {"max_depth": None, "max_leaf_nodes": 31},
}


def fitted(shape: dict[str, Any]) -> GradientBoostingRegressor:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((3000, FEATURES))
    y = np.sin(x @ generator.standard_normal((FEATURES, 8)) / 4).sum(1) + x[:, 0] * x[:, 1]
    model = GradientBoostingRegressor(n_estimators=TREES, max_features=0.2, init="zero", random_state=0)
    return model.set_params(**shape).fit(x, y)


def save(model: GradientBoostingRegressor, path: Path) -> None:
    lists: dict[str, list[Any]] = defaultdict(list)
    for number, tree in enumerate(estimator.tree_ for estimator in model.estimators_.flat):
        is_leaf = tree.children_left < 0
        leaves = np.flatnonzero(is_leaf)
        columns = {
            "nodes_treeids": np.full(tree.node_count, number),
            "nodes_nodeids": np.arange(tree.node_count),
            "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
            "nodes_featureids": tree.feature.clip(0),
            "nodes_values": tree.threshold,
            "nodes_truenodeids": tree.children_left.clip(0),
            "nodes_falsenodeids": tree.children_right.clip(0),
            "target_treeids": np.full(len(leaves), number),
            "target_nodeids": leaves,
            "target_ids": np.zeros_like(leaves),
            "target_weights": tree.value[leaves, 0, 0] * model.learning_rate,
        }
        for name, column in columns.items():
            lists[name] += column.tolist()
    node = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists)
    x = helper.make_tensor_value_info("x", FLOAT, ["rows", FEATURES])
    graph = helper.make_graph([node], "trees", [x], [helper.make_tensor_value_info("y", FLOAT, ["rows", 1])])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8, help="turns of a quarter second for each engine")
    options = parser.parse_args()

    print(f"| {TREES} trees | Rows | asyncflow | ONNX Runtime | Ratio | Difference |")
    print("|---" + "|--:" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        model, inputs = Path(folder, "trees.onnx"), Path(folder, "rows.npz")
        arguments = [str(model), str(inputs), options.threads]
        jobs = {
            engine: Job(f"benchmarks.cpu_engines:{engine}_model", arguments)
            for engine in ("asyncflow", "onnxruntime")
        }
        for title, shape in SHAPES.items():
            save(fitted(shape), model)
            for rows in (1, 10_000):
                np.savez(inputs, x=floats(rows, FEATURES))
                ours, peer = compare(jobs, "onnxruntime", 1e-5, options.rounds).values()
                times = f"{duration(ours.median)} | {duration(peer.median)} | {ours.median / peer.median:.2f}"
                print(f"| {title} | {rows:,} | {times} | {ours.error:.0e} |", flush=True)


if __name__ == "__main__":
    main()
