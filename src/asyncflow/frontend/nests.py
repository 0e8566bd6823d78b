"""Arrays nested in tuples, lists and dicts, to and from flat lists."""

import enum
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

from asyncflow.errors import TraceError
from asyncflow.frontend.trace.forwarding import METHODS
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, is_weak
from asyncflow.ir import Container, Fixed, Leaf, Tree
from asyncflow.ir.program import count_leaves
from asyncflow.ops.flow.control import chosen_branch

_STRONG, _WEAK = Leaf(), Leaf(weak=True)


@dataclass(frozen=True, eq=False)
class Rows:
    """As an item of a list, it stands for some number of items; see `varying/lists.py`.

    Each has the form `tree`. For each leaf there is a column: an array with a row for each item, or a
    sequence if they differ in shape.
    """

    tree: Tree
    columns: tuple[Any, ...]

    def __eq__(self, other: object) -> bool:
        raise escaped_rows()

    __hash__ = object.__hash__


def escaped_rows() -> TraceError:
    return trace_error(
        "a list whose length is traced has gone through code that can't follow it. Make it an array first"
    )


def has_rows(value: Any) -> bool:
    return type(value) is list and Rows in map(type, value)


def flatten(value: Any, leaves: list[Any], weak: Callable[[Any], bool] = is_weak) -> Tree:
    """Appends the leaves of `value` to `leaves`, and returns its structure."""
    if type(value) is METHODS.get("<list>") or has_rows(value):
        rows = METHODS["<list>"](value).rows
        leaves += rows.columns
        return Container("rows", (rows.tree,))
    if type(value) is METHODS.get("<choice>"):
        return Container("choice", tuple(flatten(x, leaves, weak) for x in (value.index, *value.options)))
    if isinstance(value, dict | tuple | list):
        items = value.values() if isinstance(value, dict) else value
        return container_of(value, tuple(flatten(item, leaves, weak) for item in items))
    if value is None:
        return Fixed(None)
    leaves.append(value)
    return _WEAK if weak(value) else _STRONG


def container_of(value: Any, children: tuple[Tree, ...], factory: Any = None) -> Container:
    """`factory` makes a dict into what it stands for."""
    if isinstance(value, dict):
        return Container("dict", children, tuple(value), factory)
    if hasattr(value, "_fields"):
        return Container("namedtuple", children, value._fields, type(value))
    return Container("tuple" if isinstance(value, tuple) else "list", children)


def is_pandas(value: Any) -> bool:
    """Whether it is a Series or a DataFrame, or the stand-in for one from outside."""
    return not isinstance(value, Tracer) and hasattr(value.__class__, "iloc")


def enum_text(member: enum.Enum) -> str:
    """What a file holds in place of a member of an enum."""
    return f"<enum {type(member).__name__}.{member.name}>"


def split(value: Any) -> tuple[list[Any], Tree]:
    """The leaves of `value`, and a structure that doesn't tell numbers from arrays."""
    leaves: list[Any] = []
    return leaves, flatten(value, leaves, lambda leaf: False)


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, Leaf):
        return next(leaves)
    if isinstance(tree, Fixed):
        return tree.value
    if tree.kind == "rows":
        return _listed(tree.children[0], [next(leaves) for _ in range(count_leaves(tree))])
    children = [next(leaves) if type(child) is Leaf else unflatten(child, leaves) for child in tree.children]
    return assembled(tree, children)


def assembled(tree: Container, children: list[Any]) -> Any:
    if tree.kind == "choice":
        index, *options = children
        if isinstance(index, Tracer):
            return METHODS["<choice>"](index, tuple(options))
        return chosen_branch(options, index)
    if tree.kind == "dict":
        items = dict(zip(tree.keys, children))
        return items if tree.factory is None else tree.factory(items)
    if tree.kind == "namedtuple":
        return (tree.factory or record_class(tree.keys))(*children)
    return children if tree.kind == "list" else tuple(children)


def _listed(item: Tree, columns: list[Any]) -> list[Any]:
    if any(isinstance(column, Tracer) for column in columns):
        return METHODS["<rows>"](item, columns)  # type: ignore[no-any-return]
    return _items(item, iter(columns), len(columns[0]))


def _items(tree: Tree, columns: Iterator[Any], count: int) -> list[Any]:
    """Column by column, which is far quicker than item by item."""
    if isinstance(tree, Leaf):
        column = next(columns)
        return column.tolist() if tree.weak and hasattr(column, "tolist") else list(column)
    if isinstance(tree, Fixed):
        return [tree.value] * count
    if tree.kind not in ("tuple", "list", "dict") or not tree.children:
        parts = [next(columns) for _ in range(count_leaves(tree))]
        return [unflatten(tree, (part[at] for part in parts)) for at in range(count)]
    rows = zip(*(_items(child, columns, count) for child in tree.children))
    if tree.kind == "dict":
        return [dict(zip(tree.keys, row)) for row in rows]
    return list(rows if tree.kind == "tuple" else map(list, rows))


def mapped(tree: Tree, change: Callable[[Any], Tree]) -> Tree:
    """Changes each part, after its children."""
    if isinstance(tree, Container):
        tree = replace(tree, children=tuple(mapped(child, change) for child in tree.children))
    return change(tree)


def as_columns(tree: Tree) -> Tree:
    """With each list whose length is traced as one item, of whole columns."""
    return mapped(tree, lambda x: x.children[0] if isinstance(x, Container) and x.kind == "rows" else x)


def _parts_of(tree: Tree) -> list[Tree]:
    """Itself, and all that is below it."""
    return [tree, *(part for child in getattr(tree, "children", ()) for part in _parts_of(child))]


def leaves_in(tree: Tree) -> list[Leaf]:
    return [part for part in _parts_of(tree) if isinstance(part, Leaf)]


def containers_in(tree: Tree) -> list[Container]:
    return [part for part in _parts_of(tree) if isinstance(part, Container)]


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
        if isinstance(value, enum.Enum) and type(tree.value) is str:
            value = enum_text(value)
        if type(value) is not type(tree.value) or Fixed(value) != tree:
            raise ValueError(f"{path} should be {tree.value!r}, not {describe(value)}")
        return []
    return [found for child in _children_like(tree, value, path) for found in leaves_like(*child)]


def nodes_like(tree: Tree, value: Any, path: str) -> Iterator[tuple[str, Tree, Any]]:
    """Every part of a `value` that has the form of `tree`, containers too."""
    yield path, tree, value
    # Traced code gets a frame as one value.
    if isinstance(tree, Container) and not isinstance(value, Tracer):
        for child in _children_like(tree, value, path):
            yield from nodes_like(*child)
    elif isinstance(tree, Container):
        yield from ((path, child, None) for child in tree.children)


def _children_like(tree: Container, value: Any, path: str) -> list[tuple[Tree, Any, str]]:
    if tree.kind == "dict":
        is_frame = is_pandas(value) and value.ndim == 2 and all(key in value for key in tree.keys)
        if not is_frame and (not isinstance(value, dict) or set(value) != set(tree.keys)):
            raise ValueError(f"{path} should be a dict with keys {list(tree.keys)}, not {describe(value)}")
        items = [(key, value[key]) for key in tree.keys]
    else:
        if not isinstance(value, tuple | list) or len(value) != len(tree.children):
            raise ValueError(f"{path} should be a {tree.kind} of {len(tree.children)}, not {describe(value)}")
        if tree.keys and getattr(value, "_fields", tree.keys) != tree.keys:
            raise ValueError(f"{path} should have the fields {list(tree.keys)}, not {list(value._fields)}")  # type: ignore[union-attr]
        items = list(enumerate(value))
    return [(child, item, f"{path}[{key!r}]") for child, (key, item) in zip(tree.children, items)]


def describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "an array" if getattr(value, "ndim", 0) else f"{value!r:.60}"


def is_loaded_record(value: Any) -> bool:
    return hasattr(type(value), "_fields") and type(value) is record_class(value._fields)


@lru_cache(maxsize=256)
def record_class(fields: tuple[str, ...]) -> Any:
    """A named tuple for a loaded function. `namedtuple` generates source, so it gets no names from a file."""
    base: Any = namedtuple("Record", [f"f{index}" for index in range(len(fields))])  # type: ignore[misc]
    public = {name: getattr(base, f"f{at}") for at, name in enumerate(fields) if not name.startswith("_")}
    return type("Record", (base,), {**public, "_fields": fields, "__slots__": (), "__repr__": tuple.__repr__})
