"""Names for the arrays in a nested argument or result."""

from collections.abc import Iterator
from typing import Any

from asyncflow.frontend import trees
from asyncflow.ir import Array, Leaf, Node, Trace, Tree
from asyncflow.ir.dtypes import as_array


def leaf_names(tree: Tree, name: str | None = None) -> list[str]:
    """Each leaf's path, as the server names it: `features.age`, and for results `output` or `output.0`."""
    if not isinstance(tree, Node):
        return ["output" if name is None else name] if isinstance(tree, Leaf) else []
    prefix = f"{name}." if name else "" if tree.keys else "output."
    names = [f"{prefix}{key}" for key in tree.keys or range(len(tree.children))]
    return [leaf for child, own in zip(tree.children, names) for leaf in leaf_names(child, own)]


def input_names(trace: Trace) -> list[str]:
    return [name for parameter in trace.parameters for name in leaf_names(parameter.tree, parameter.name)]


def named_results(result: Any) -> Iterator[tuple[str, Array]]:
    leaves, tree = trees.split(result)
    return zip(leaf_names(tree), map(as_array, leaves))
