"""Names for the arrays in a nested argument or result."""

from collections.abc import Iterator
from typing import Any

from asyncflow.frontend import trees
from asyncflow.ir import Array, Leaf, Node, Tree
from asyncflow.ir.dtypes import as_array


def leaf_names(tree: Tree, name: str | None = None) -> list[str]:
    """Keys name the leaves. A bare result is `output`, and a tuple's are `output_0`, `output_1` and so on."""
    if not isinstance(tree, Node):
        return ["output" if name is None else name] if isinstance(tree, Leaf) else []
    if tree.keys:
        names = [str(key) if name is None else f"{name}.{key}" for key in tree.keys]
    else:
        names = [f"{name or 'output'}_{index}" for index in range(len(tree.children))]
    return [leaf for child, own in zip(tree.children, names) for leaf in leaf_names(child, own)]


def named_results(result: Any) -> Iterator[tuple[str, Array]]:
    leaves, tree = trees.split(result)
    return zip(leaf_names(tree), map(as_array, leaves))
