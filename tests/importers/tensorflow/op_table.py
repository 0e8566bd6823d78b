"""`python -m tests.importers.tensorflow.op_table` rewrites docs/reference/tensorflow-ops.md."""

from collections import defaultdict
from pathlib import Path

from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tflite.registry import BUILTINS

PAGE = Path(__file__).parents[3] / "docs/reference/tensorflow-ops.md"
MARK = "<!-- The rest is written by `python -m tests.importers.tensorflow.op_table`. -->"
# The converters' modules that make up each family.
FAMILIES = {
    "Arithmetic": "arithmetic",
    "Activations and normalisation": "activations layers",
    "Reductions and ranking": "reductions scoring",
    "Matrices and transforms": "matrices fourier",
    "Shapes": "shapes blocks",
    "Indexing": "indexing",
    "Segments, counts and searches": "segments",
    "Convolution and pooling": "convolution transposed_convolution neighbourhoods",
    "Images and boxes": "pictures resizing colours boxes",
    "Recurrent cells": "cells",
    "Simulated quantisation": "fake_quantisation",
    "Random numbers": "random",
    "Gradients and optimisers": "gradients optimisers",
    "Sparse and ragged tensors": "sparse ragged sets",
    "Strings and hashing": "strings hashing",
    "Parsing": "parsing",
    "Calls and control flow": "calls branches loops xla",
    "Lists": "lists",
    "Variables": "variables",
    "Tables": "tables",
}


def _listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def current_page():
    family_of = {module: family for family, modules in FAMILIES.items() for module in modules.split()}
    ops = {op: converter for op, converter in all_converters().items() if op.isidentifier()}
    members = defaultdict(list)
    for op, converter in ops.items():
        members[family_of[converter.function.__module__.rpartition(".")[2]]].append(op)
    lines = [
        MARK,
        "",
        "## TensorFlow ops",
        "",
        f"These {len(ops)} serve SavedModels, GraphDefs, MLIR, and a TFLite model's Flex ops.",
        "",
        "| Family | Ops |",
        "|---|---|",
        *(f"| {family} | {_listed(members[family])} |" for family in FAMILIES),
        "",
        "## TFLite operators",
        "",
        "| Kind | Count | Operators |",
        "|---|--:|---|",
    ]
    for kind, is_custom in (("Builtin", False), ("Custom", True)):
        names = [name.removeprefix("CUSTOM:") for name in BUILTINS if name.startswith("CUSTOM:") == is_custom]
        lines.append(f"| {kind} | {len(names)} | {_listed(names)} |")
    return PAGE.read_text("utf-8").partition(MARK)[0] + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
