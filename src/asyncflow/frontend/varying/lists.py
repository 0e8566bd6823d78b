"""Lists whose length depends on values.

Python's own list stays in place, so that every name for it still sees its changes, but it holds `Rows` where
the items would be. Converted code reads such a list through a `TracedList`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.nests import Rows, has_rows, leaves_in
from asyncflow.frontend.numpy.calls import ArrayLike
from asyncflow.frontend.numpy.dispatch import as_number, as_strong, astype, check, dtype_of, hook
from asyncflow.frontend.numpy.operators import check_unwrapped
from asyncflow.frontend.trace.locations import MissingAttribute, NeedsConversion, trace_error
from asyncflow.frontend.trace.tracer import Tracer, is_weak, rank_of, snapshot, weakened
from asyncflow.frontend.varying import columns
from asyncflow.ir import INT64, Container, Leaf, Tree
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.flow import sequences

_CLASSES: dict[str, Any] = {"tuple": tuple, "namedtuple": tuple, "list": list, "rows": list}
_OTHER_FORM = "a list with traced items can be searched only for scalars, nested in the form of its items"


@contextmanager
def one_form() -> Iterator[None]:
    try:
        yield
    except columns.Mismatch as error:
        raise trace_error(
            "the items of a list that is sized or indexed by a traced value must be numbers, arrays, or "
            f"tuples, lists or dicts of them, all of one form and dtype; but this has {error}"
        ) from None


@hook("list")
class TracedList(ArrayLike):
    __array_ufunc__ = None

    def __init__(self, items: Any) -> None:
        self.items: list[Any] = items.items if type(items) is TracedList else items

    @property
    def rows(self) -> Rows:
        if not self.items:
            raise IndexError("the list is empty")
        with one_form():
            return columns.rows_of(self.items)

    @property
    def length(self) -> Any:
        firsts = (item.columns[0] for item in self.items if type(item) is Rows)
        sizes = [
            weakened(sequences.sequence_length(x)) if columns.is_sequence(x) else x.shape[0] for x in firsts
        ]
        rest = len(self.items) - len(sizes)
        return sum(sizes[1:], sizes[0] + rest if rest else sizes[0]) if sizes else rest

    def as_array(self) -> Any:
        rows = self.rows
        return _stacked(rows.tree, iter(rows.columns))

    def total(self) -> Any:
        array = self.as_array()
        total = array.sum(axis=0, dtype=INT64 if array.dtype == bool else array.dtype)
        if self.rows.tree != Leaf(weak=True):
            return total
        if array.dtype == INT64:
            check_unwrapped(total, astype(array, np.float64).sum())
        return weakened(total)

    def joined(self, name: str, axis: Any = 0, **options: Any) -> Any:
        """`np.stack`, `np.concatenate` and their kin."""
        if options or axis is None or name == "np.block":
            raise trace_error(
                f"{name} of a list whose length is traced: use np.concatenate, with only an axis"
            )
        rows = self.rows
        check(self.length > 0, f"{name} needs at least one array")
        column = rows.columns[0] if type(rows.tree) is Leaf else self.as_array()
        rank = len(column.type.item.shape) if columns.is_sequence(column) else column.ndim - 1
        if (name, rank) in (("np.vstack", 1), ("np.hstack", 0), ("np.column_stack", 1)):
            name, axis = "np.stack", int(name == "np.column_stack")
        elif name in ("np.hstack", "np.column_stack"):
            axis = int(rank > 1)
        if columns.is_sequence(column):
            return sequences.sequence_concatenate(column, axis=axis, new_axis=name == "np.stack")
        if name == "np.stack":
            return np.moveaxis(column, 0, axis).copy()
        if rank == 0 and name != "np.concatenate":
            return column.reshape((-1, 1) if name == "np.vstack" else (1, -1)).copy()
        axis = np.lib.array_utils.normalize_axis_index(axis, rank)
        moved = np.moveaxis(column, 0, axis)
        sizes = moved.shape
        return ops.reshape(moved, *sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return TracedList([columns.picked(self.rows, key)])
        return columns.item_of(self.rows, as_number(key))

    def __setitem__(self, key: Any, item: Any) -> None:
        if isinstance(key, slice):
            raise trace_error("a slice of a list whose length is traced can't be assigned; join lists with +")
        with one_form():
            self.items[:] = [columns.with_item(self.rows, as_number(key), item)]

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def append(self, item: Any) -> None:
        self.extend([item.items if type(item) is TracedList else item])

    def extend(self, items: Any) -> None:
        self.items.extend(spliced(items))
        self.items[:] = [self.rows]

    def insert(self, index: Any, item: Any) -> None:
        self.items[:] = [TracedList([*self[:index].items, item, *self[index:].items]).rows]

    def pop(self, index: Any = -1) -> Any:
        index, length = as_number(index), self.length
        check((index < length) & (index >= -length), "pop from an empty list, or at an index out of range")
        item = self[index]
        if not isinstance(index, Tracer) and index in (0, -1):
            self.items[:] = self[1:].items if index == 0 else self[:-1].items
        else:
            self.items[:] = [TracedList([*self[:index].items, *self[index:][1:].items]).rows]
        return item

    def matches(self, item: Any, is_hashed: bool = False) -> Any:
        """Which items equal this one; as members of a set or keys of a dict, if `is_hashed`."""
        rows = self.rows
        return _equal(rows.tree, iter(rows.columns), item, is_hashed)

    def count(self, item: Any) -> Any:
        return weakened(self.matches(item).sum())

    def index(self, item: Any) -> Any:
        found = self.matches(item)
        check(found.any(), "the item is not in the list")
        return weakened(found.argmax())

    def remove(self, item: Any) -> None:
        self.pop(self.index(item))

    def reverse(self) -> None:
        self.items[:] = self[::-1].items

    def clear(self) -> None:
        self.items.clear()

    def copy(self) -> "TracedList":
        return TracedList(list(self.items))

    def __add__(self, other: Any) -> Any:
        return TracedList([*self.items, *spliced(other)]) if _is_list(other) else self.as_array() + other

    def __radd__(self, other: Any) -> Any:
        return TracedList([*spliced(other), *self.items]) if _is_list(other) else other + self.as_array()

    def __iadd__(self, other: Any) -> Any:
        if isinstance(other, Tracer | np.ndarray):
            return self + other  # Python asks the array first.
        self.extend(other)
        return self

    __copy__ = copy

    def __len__(self) -> int:
        if isinstance(length := self.length, Tracer):
            raise trace_error(
                "the length of this list isn't known until the function runs, and Python needs it here. "
                "Go through it with `for`, or make it an array with np.array"
            )
        return int(length)

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __eq__(self, other: object) -> bool:
        raise trace_error("a list whose length is traced can't be compared; use np.array_equal")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute '{name}'")
        raise trace_error(f".{name} of a list whose length is traced can't be traced", MissingAttribute)


def _is_list(x: Any) -> bool:
    return isinstance(x, list | TracedList)


def _stacked(tree: Tree, rest: Iterator[Any], axis: int = 1) -> Any:
    if isinstance(tree, Leaf):
        column = next(rest)
        if columns.is_sequence(column):
            return sequences.sequence_stack(column, item=column.type.item)
        return snapshot(column)
    if not isinstance(tree, Container) or tree.kind == "dict":
        raise trace_error("a list of dicts, or one with None in it, can't become an array")
    if tree.kind == "rows":
        return _stacked(tree.children[0], rest, axis + 1)
    return np.stack([_stacked(child, rest, axis) for child in tree.children], axis)


def _equal(tree: Tree, rest: Iterator[Any], item: Any, is_hashed: bool) -> Any:
    if isinstance(tree, Leaf):
        if rank_of(column := next(rest)) == 1 and columns.is_data(item) and rank_of(item) == 0:
            return equal_numbers(column, tree.weak, item, is_hashed)
    elif isinstance(tree, Container) and isinstance(item, _CLASSES.get(tree.kind, ())) and not has_rows(item):
        children = tree.children
        if tree.kind == "rows":
            own = [_stacked(leaf, rest) for leaf in leaves_in(tree)]
            check(own[0].shape[1] == len(item), _OTHER_FORM)
            children, rest = children * len(item), (x[:, at] for at in range(len(item)) for x in own)
        if item and len(item) == len(children):
            return reduce(np.logical_and, [_equal(a, rest, b, is_hashed) for a, b in zip(children, item)])
    raise trace_error(_OTHER_FORM)


def equal_numbers(array: Any, are_weak: bool, x: Any, is_hashed: bool) -> Any:
    """`np.float32(0.1) == 0.1`, as a Python number takes on the other's dtype; but their hashes differ."""
    if is_hashed:
        return array == as_strong(x)
    if are_weak and not is_weak(x) and is_float(dtype_of(x)) and array.dtype.kind != "c":
        array = astype(array, dtype_of(x))
    return array == x


def spliced(items: Any) -> list[Any]:
    """What to extend Python's own list with."""
    if type(items) is TracedList:
        return list(items.items)
    if (
        isinstance(items, Tracer)
        and items.labels is None
        and items.ndim
        and isinstance(items.shape[0], Tracer)
    ):
        return [columns.rows_in(items)]
    return list(items)


@hook("rows")
def list_of_columns(tree: Tree, given: list[Any]) -> list[Any]:
    columns.require_conversion()
    return [Rows(tree, tuple(given))]


def _as_numbers(x: Any, method: str) -> Any:
    """In the dtype that holds what Python would get."""
    if x.dtype == np.uint64:
        check(x < 2**63, f".{method}() of a number that doesn't fit in a 64-bit integer")
    return astype(x, {"b": bool, "i": int, "u": int, "c": complex}.get(x.dtype.kind, float))


@hook("item")
def item(x: Tracer, *position: Any) -> Any:
    if x.known is not None and not any(isinstance(each, Tracer) for each in position):
        return x.known.item(*position)
    if position:
        position = position[0] if isinstance(position[0], tuple) else position
        x = (x.ravel() if len(position) == 1 else x)[position]
    number = snapshot(x) if rank_of(x) == 0 else ops.reshape(x)
    return number if number.dtype.hasobject else weakened(_as_numbers(number, "item"))


@hook("tolist")
def tolist(x: Tracer) -> Any:
    if x.known is not None:
        return x.known.tolist()
    if not x.ndim:
        return item(x)
    if columns.FROZEN.get() is None:
        raise trace_error(f"{x!r} has no .tolist() here. Keep it an array, or use an @af.op", NeedsConversion)
    tree: Tree = Leaf(weak=not x.dtype.hasobject)
    for _ in range(x.ndim - 1):
        tree = Container("rows", (tree,))
    return [Rows(tree, (snapshot(x) if x.dtype.hasobject else _as_numbers(x, "tolist"),))]
