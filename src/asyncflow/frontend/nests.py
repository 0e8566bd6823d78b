"""Arrays nested in tuples, lists and dicts, to and from flat lists."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from asyncflow.frontend.trace.tracer import is_weak
from asyncflow.ir import Container, Fixed, Leaf, Tree

_STRONG, _WEAK = Leaf(), Leaf(weak=True)


def flatten(value: Any, leaves: list[Any], weak: Callable[[Any], bool] = is_weak) -> Tree:
    """Appends the leaves of `value` to `leaves`, and returns its structure."""
    if isinstance(value, dict):
        return Container("dict", tuple(flatten(item, leaves, weak) for item in value.values()), tuple(value))
    if isinstance(value, tuple | list):
        children = tuple(flatten(item, leaves, weak) for item in value)
        if hasattr(value, "_fields"):
            return Container("namedtuple", children, value._fields, type(value))
        return Container("tuple" if isinstance(value, tuple) else "list", children)
    if value is None:
        return Fixed(None)
    leaves.append(value)
    return _WEAK if weak(value) else _STRONG


def split(value: Any) -> tuple[list[Any], Tree]:
    """The leaves of `value`, and a structure that doesn't tell numbers from arrays."""
    leaves: list[Any] = []
    return leaves, flatten(value, leaves, lambda leaf: False)


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, Leaf):
        return next(leaves)
    if isinstance(tree, Fixed):
        return tree.value
    children = [next(leaves) if type(child) is Leaf else unflatten(child, leaves) for child in tree.children]
    if tree.kind == "dict":
        return dict(zip(tree.keys, children))
    if tree.kind == "namedtuple":
        return (tree.factory or _record_class(tree.keys))(*children)
    return children if tree.kind == "list" else tuple(children)


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """`unflatten` for one tree, which is quicker for the usual ones."""
    if isinstance(tree, Leaf):
        return itemgetter(0)
    if isinstance(tree, Container) and all(isinstance(child, Leaf) for child in tree.children):
        if tree.kind == "dict":
            keys = tree.keys
            return lambda leaves: dict(zip(keys, leaves))
        if tree.kind in ("tuple", "list"):
            return tuple if tree.kind == "tuple" else list
    return lambda leaves: unflatten(tree, iter(leaves))


def leaves_like(tree: Tree, value: Any, path: str) -> list[tuple[str, Leaf, Any]]:
    """What `value` holds at each leaf of `tree`, with its path. Raises ValueError if it has another form.

    Dicts match by key, and a list stands in for a tuple.
    """
    if isinstance(tree, Leaf):
        return [(path, tree, value)]
    if isinstance(tree, Fixed):
        if type(value) is not type(tree.value) or Fixed(value) != tree:
            raise ValueError(f"{path} should be {tree.value!r}, not {describe(value)}")
        return []
    if tree.kind == "dict":
        if not isinstance(value, dict) or set(value) != set(tree.keys):
            raise ValueError(f"{path} should be a dict with keys {list(tree.keys)}, not {describe(value)}")
        items = [(key, value[key]) for key in tree.keys]
    else:
        if not isinstance(value, tuple | list) or len(value) != len(tree.children):
            raise ValueError(f"{path} should be a {tree.kind} of {len(tree.children)}, not {describe(value)}")
        items = list(enumerate(value))
    return [
        found
        for child, (key, item) in zip(tree.children, items)
        for found in leaves_like(child, item, f"{path}[{key!r}]")
    ]


def describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "an array" if getattr(value, "ndim", 0) else f"{value!r:.60}"


@lru_cache(maxsize=256)
def _record_class(fields: tuple[str, ...]) -> Any:
    """A named tuple for a loaded function. `namedtuple` generates source, so it gets no names from a file."""
    base: Any = namedtuple("Record", [f"f{index}" for index in range(len(fields))])  # type: ignore[misc]
    public = {name: getattr(base, f"f{at}") for at, name in enumerate(fields) if not name.startswith("_")}
    return type("Record", (base,), {**public, "_fields": fields, "__slots__": (), "__repr__": tuple.__repr__})
