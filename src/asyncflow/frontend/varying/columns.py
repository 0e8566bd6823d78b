"""The items of a list, held as columns so that their number can depend on values.

A column is a copy, where Python's list would hold the arrays and lists themselves. So it is a rival of each
array that went into it, and each list or dict that went in or came out is *frozen*: changing it is an error.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.errors import Location
from asyncflow.frontend import nests
from asyncflow.frontend.holders import contents_of
from asyncflow.frontend.nests import Rows
from asyncflow.frontend.numpy.dispatch import as_common, dtype_of
from asyncflow.frontend.trace.aliasing import is_scalar, make_rivals, sharing
from asyncflow.frontend.trace.locations import NeedsConversion, current_location, trace_error
from asyncflow.frontend.trace.recording import active_tracing, current_tracing
from asyncflow.frontend.trace.tracer import Tracer, as_operand, rank_of, snapshot, type_of
from asyncflow.ir import STRING, Container, DType, Leaf, SequenceType, Tree
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ops.flow import sequences

_DATA = (bool, int, float, complex, str, bytes)


class Frozen(NamedTuple):
    container: Any
    items: list[Any]
    location: Location | None


# A longer list of numbers among the items is one column with two axes, not a column for each number.
MAX_SEPARATE_NUMBERS = 8
# Is frozen in place of the lists that two lists have in common, once those are only rows of columns.
SHARED: list[Any] = []
# Set while converted code runs.
FROZEN: ContextVar[list[Frozen] | None] = ContextVar("frozen", default=None)


class Mismatch(Exception):
    """Some values can't be one traced value. The message says what they are."""


def require_conversion() -> list[Frozen]:
    """Only converted code can read a value of traced form. Returns what it has frozen."""
    if (frozen := FROZEN.get()) is None:
        raise trace_error("a list's length isn't known until the function runs", NeedsConversion)
    return frozen


def freeze(value: Any) -> Any:
    """Notes the lists and dicts in `value` as they are now, and returns it."""
    frozen = require_conversion()
    if isinstance(value, list | dict | deque | tuple):
        items = contents_of(value)
        if not isinstance(value, tuple):
            frozen.append(Frozen(value, items, current_location()))
        for item in items:
            freeze(item)
    return value


def is_data(x: Any) -> bool:
    """Whether a graph can hold it."""
    if isinstance(x, Tracer):
        return x.labels is None
    if type(x) is int:
        return -(2**63) <= x < 2**63
    return type(x) in _DATA or (
        (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind not in "mM"
    )


def is_sequence(column: Any) -> bool:
    return isinstance(type_of(column), SequenceType)


def item_dtype(column: Any) -> DType:
    type: Any = type_of(column)
    return type.item.dtype if isinstance(type, SequenceType) else type.dtype  # type: ignore[union-attr]


def common_dtype(kinds: Iterable[tuple[DType, bool]]) -> DType:
    """The one dtype of the arrays, to which Python numbers adapt. Each kind says if it is such a number."""
    kinds = list(dict.fromkeys(kinds))
    strong = [dtype for dtype, weak in kinds if not weak]
    if len(strong) > 1 or (len(kinds) > 1 and STRING in strong):
        raise Mismatch(" and ".join(dict.fromkeys(dtype_name(dtype) for dtype, _ in kinds)))
    if len(kinds) > 1 and (tracing := current_tracing()) is not None:
        tracing.mixed.update(type(dtype.type(0).item()) if weak else dtype.type for dtype, weak in kinds)
    return np.result_type(*strong, *(dtype.type(0).item() for dtype, weak in kinds if weak))


def common_tree(trees: Sequence[Tree]) -> Tree:
    first = trees[0]
    if all(isinstance(tree, Leaf) for tree in trees):
        return Leaf(all(tree == Leaf(weak=True) for tree in trees))
    if all(tree == first for tree in trees):
        return first
    forms = [tree for tree in trees if isinstance(tree, Container)]
    if len(forms) < len(trees) or len({(x.kind, x.keys, len(x.children)) for x in forms}) > 1:
        raise Mismatch("items of different forms")
    return replace(forms[0], children=tuple(map(common_tree, zip(*(tree.children for tree in forms)))))


def as_sequence(column: Any) -> Any:
    return column if is_sequence(column) else _like(sequences.sequence_unstack(_traced(column)), [column])


def _traced(column: Any) -> Tracer:
    tracing = active_tracing()
    return Tracer(tracing, tracing.value_of(column))


def _like(value: Any, sources: Iterable[Any]) -> Tracer:
    """A value that may share the memory of these arrays, and of those in these columns."""
    result = _traced(value)
    result.refusal = "an array in a list whose length is traced can't be written to; write to a .copy() of it"
    arrays = (x for x in sources if isinstance(x, Tracer) and (is_sequence(x) or not is_scalar(x)))
    make_rivals(result, (root for x in arrays for root in sharing(x)))
    return result


def rows_of(items: Sequence[Any]) -> Rows:
    """Of a list that isn't empty. Raises Mismatch."""
    if len(items) == 1 and type(items[0]) is Rows:
        return items[0]
    if len(kinds := set(map(type, items))) == 1 and kinds <= {bool, int, float} and all(map(is_data, items)):
        return Rows(Leaf(weak=True), (_like(np.array(items), []),))
    parts = [item if type(item) is Rows else _one_row(item) for item in items]
    tree = common_tree([part.tree for part in parts])
    weak = zip(*([leaf.weak for leaf in nests.leaves_in(part.tree)] for part in parts))
    return Rows(tree, tuple(map(_joined, zip(*(part.columns for part in parts)), weak)))


def _one_row(item: Any) -> Rows:
    leaves: list[Any] = []
    tree = nests.flatten(_with_long_list_as_rows(freeze(item)), leaves)
    for leaf in leaves or [item]:
        if not is_data(leaf) or rank_of(leaf) is None:
            raise Mismatch(f"an item that is {nests.describe(leaf)}")
    rows = (ops.expand_dims(as_operand(snapshot(leaf)), axes=(0,)) for leaf in leaves)
    return Rows(
        tree, tuple(_like(x, [leaf]) if isinstance(leaf, Tracer) else x for x, leaf in zip(rows, leaves))
    )


def _with_long_list_as_rows(item: Any) -> Any:
    is_long = type(item) is list and len(item) > MAX_SEPARATE_NUMBERS
    return [rows_of(item)] if is_long and all(is_data(x) and rank_of(x) == 0 for x in item) else item


def _joined(parts: Sequence[Any], weak: Sequence[bool]) -> Tracer:
    dtype = common_dtype(zip(map(item_dtype, parts), weak))
    shapes: list[Any] = [type_of(part).shape[1:] for part in parts if not is_sequence(part)]  # type: ignore[union-attr,index]
    if len(set(map(len, shapes))) > 1:
        raise Mismatch("items of different ranks")
    if len(shapes) == len(parts) and len(set(shapes)) == 1:
        return _like(ops.concatenate(*(as_common(part, dtype) for part in parts), axis=0), parts)
    whole = as_sequence(parts[0])
    for part in parts[1:]:
        if is_sequence(part) or isinstance(part.shape[0], Tracer) or dtype_of(part) != item_dtype(whole):
            raise Mismatch("items of different shapes, joined as whole lists")
        for at in range(part.shape[0]):
            whole = sequences.sequence_insert(
                whole, sequences.sequence_length(whole), ops.take(part, at, axis=0)
            )
    return _like(whole, parts)


def item_of(rows: Rows, index: Any) -> Any:
    leaves = []
    for leaf, column in zip(nests.leaves_in(rows.tree), rows.columns):
        found = (
            sequences.sequence_get(column, index) if is_sequence(column) else ops.take(column, index, axis=0)
        )
        leaves.append(_like(found, [column]) if rank_of(found) else _traced(found))
        leaves[-1].weak = leaf.weak and rank_of(found) == 0
    return freeze(nests.unflatten(rows.tree, iter(leaves)))


def picked(rows: Rows, key: Any) -> Rows:
    """The items that a slice, or an array of positions, picks."""
    if any(map(is_sequence, rows.columns)):
        raise trace_error("a list whose length is traced can do this only if its items have one shape")
    if isinstance(rows.tree, Container) and rows.tree.kind == "rows":
        freeze(SHARED)
    return Rows(rows.tree, tuple(_like(_traced(column)[key], [column]) for column in rows.columns))


def with_item(rows: Rows, index: Any, item: Any) -> Rows:
    one = _one_row(item)
    tree, columns = common_tree([rows.tree, one.tree]), []
    for column, row, *leaves in zip(rows.columns, one.columns, *map(nests.leaves_in, (rows.tree, one.tree))):
        dtype = common_dtype((item_dtype(x), leaf.weak) for x, leaf in zip((column, row), leaves))
        value = ops.take(as_common(row, dtype), 0, axis=0)
        if is_sequence(column) or type_of(column).shape[1:] != type_of(value).shape:  # type: ignore[union-attr,index]
            changed = sequences.sequence_set(as_sequence(column), index, value)
        else:
            changed = ops.scatter(as_common(column, dtype), value, index, combine="set")
        columns.append(_like(changed, [column, row]))
    return Rows(tree, tuple(columns))


def rows_in(array: Tracer) -> Rows:
    """An array's own rows."""
    return Rows(Leaf(), (_like(array, [array] * (array.ndim > 1)),))
