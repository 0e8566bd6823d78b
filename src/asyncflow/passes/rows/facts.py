"""How a value relates to the rows of the batch.

The proof gives each value a fact, and each op's rule makes its results' facts from its operands', or gives
up. A value that knows of other rows, such as their number, has a kind that lets it be used only where that
can't reach a result: as a shape, say. The rows are independent if every result is `ROWS` along axis 0.
"""

from __future__ import annotations

import enum
import itertools
from dataclasses import dataclass, replace

import numpy as np

from asyncflow.ir import Array, Dim, Op, Size, TensorType, Value, dims
from asyncflow.ir.types import join
from asyncflow.ops.rules import ints

_SPARE_ROWS = dims.symbol()
# The number of rows. In this form, the size algebra knows that it is at least one.
BATCH: Size = _SPARE_ROWS + 1
# The counter of a loop that takes one row in each iteration.
CURSOR = dims.symbol()
# The sizes of ragged arrays differ between batches too. Their names say which they are.
_ITEMS, _LONGEST = "<items ", "<longest "
_LISTS = itertools.count()

# The least and the greatest element, where that is known.
Span = tuple[Size | None, Size | None]


# The commonest reasons to give up.
MIXES = "mixes the rows of the batch"
COUNTS = "uses the number of rows as a number"
NUMBERS = "uses the position of a row in the batch"
ONE_SIZE = "fits only batches of one size"
NO_RULE = "is not known to keep the rows of the batch apart"


class Unproved(Exception):
    """`reason` follows the name of `op`, if there is one."""

    def __init__(self, reason: str, op: Op | None = None) -> None:
        self.reason = reason
        self.op = op


class Kind(enum.Enum):
    SHARED = enum.auto()  # The same for every batch.
    ROWS = enum.auto()  # Along `axis`, each slice depends on one row alone.
    POSITIONS = enum.auto()  # Along `axis`, each slice points at its own row: good only as an index.
    INDEX_TUPLES = enum.auto()  # Each place on the last axis is ROWS or POSITIONS, as `parts` says.
    SIZES = enum.auto()  # A few integers, some computed from the number of rows: good only as a shape.
    ALL_ROWS = enum.auto()  # True if a test holds for every row: good only for a check.
    PADDED = enum.auto()  # The rows and some shared elements: good only for the next two.
    GREATEST = enum.auto()  # Of the integers in all the rows.
    LEAST = enum.auto()
    MIXED = enum.auto()  # An integer computed from those, of which only the `span` may be known.
    GROUPS = enum.auto()  # Which group each row of `source` is in.
    GROUPED = enum.auto()  # A sequence of results for the groups of `source`; together they are `item`.
    RAGGED = enum.auto()  # It holds what its `role` says.


class Role(enum.Enum):
    """What an array holds, of a list in which each row has some items."""

    NONE = enum.auto()
    ITEMS = enum.auto()  # A slice for each item, which depends on its row alone.
    LENGTHS = enum.auto()  # How many items each row has. Its kind is ROWS.
    STARTS = enum.auto()  # Where each row begins in the list.
    ENDS = enum.auto()
    SPLITS = enum.auto()  # Zero, then the ends.
    OWNERS = enum.auto()  # Each item's row number, plus `shift`.
    PLACES = enum.auto()  # Each item's place in its row.
    PAIRS = enum.auto()  # Those two, side by side.
    FILLED = enum.auto()  # One value throughout, in a shape that no row has.
    SPARE = enum.auto()  # Along `axis`, the rows and one more slice: before them if `shift` is 1.
    SPARE_LENGTHS = enum.auto()  # The same of the lengths, where that one is not positive.
    EXTENDED = enum.auto()  # The items, then `fill`.
    ACROSS = enum.auto()  # The columns of the longest row. Below, a `source` is fixed columns in its place.
    INSIDE = enum.auto()  # For each row and column, whether there is an item.
    CELLS = enum.auto()  # For each row and column, where its item would be in the list.
    CELLS_OR_END = enum.auto()  # The same where there is one; else the list's length, or -1 if `shift` is.
    GRID = enum.auto()  # The rows' items, padded to the longest with `fill`.
    ROW_GRID = enum.auto()  # The row's number in each cell of that.
    TRUE_CELLS = enum.auto()  # Each item's place in the flattened grid.
    ROW_ORDER = enum.auto()  # Each item's row number times the longest row.
    ORDER = enum.auto()  # That plus its place.
    ORDER_BUT_ONE = enum.auto()  # That without its first if `shift` is 1, else without its last.
    TRUE = enum.auto()  # A test that always holds.
    OTHER = enum.auto()  # Good only for a summary.


@dataclass(frozen=True, eq=False)
class Fact:
    """Every size in `value`'s type is the same for all batches, except that of `axis`."""

    value: Value
    kind: Kind = Kind.SHARED
    # The axis is laid out as `[outer, BATCH, inner]`, flattened.
    axis: int = 0
    outer: Size = 1
    # For SIZES, the elements that differ between batches.
    varying: Array | None = None
    parts: tuple[Kind, ...] = ()
    span: Span = (None, None)
    # For POSITIONS, the size of the axis that they point into, and how much may be added to them.
    extent: Size = 0
    slack: Size = 0
    # For a part of a ragged array, its role and the number of items in its list.
    role: Role = Role.NONE
    items: Size = 0
    shift: int = 0
    fill: Array | None = None
    # For a sequence, what holds of every item; and whether it is known to have none.
    item: Fact | None = None
    empty: bool = False
    source: Value | None = None
    # Whether one bad row can turn the whole value into an error.
    exposed: bool = False

    @property
    def has_rows(self) -> bool:
        return self.kind in (Kind.ROWS, Kind.POSITIONS, Kind.INDEX_TUPLES)

    @property
    def plain(self) -> Fact:
        """Without what is known of its elements, for where other values may take its place."""
        if self.kind is Kind.RAGGED:
            raise Unproved("carries a ragged array of the whole batch")
        if self.role is Role.NONE and self.fill is None and self.span == (None, None):
            return self
        return replace(self, role=Role.NONE, items=0, fill=None, span=(None, None), source=None)

    @property
    def row_size(self) -> Size:
        return self.value.shape[self.axis]


def varies(size: Size) -> bool:
    symbols = dims.symbols_of(size)
    return any(x in (_SPARE_ROWS, CURSOR) or is_count_of_items(x) or is_longest_row(x) for x in symbols)


def new_items() -> Dim:
    return dims.symbol(f"{_ITEMS}{next(_LISTS)}>")


def longest_row(fact: Fact) -> Dim:
    return dims.symbol(str(fact.items).replace(_ITEMS, _LONGEST))


def items_of_longest(size: Size) -> Dim:
    return dims.symbol(str(size).replace(_LONGEST, _ITEMS))


def is_count_of_items(size: Size) -> bool:
    return isinstance(size, Dim) and (size.name or "").startswith(_ITEMS)


def is_longest_row(size: Size) -> bool:
    return isinstance(size, Dim) and (size.name or "").startswith(_LONGEST)


def per_row(size: Size | None) -> Size | None:
    """`k`, if `size` is `k` times the number of rows."""
    if size is None or not varies(size):
        return None
    factor = dims.substitute(size, {**{s: s for s in dims.symbols_of(size)}, _SPARE_ROWS: 0})
    return factor if factor is not None and not varies(factor) and factor * BATCH == size else None


def sizes_fact(value: Value, varying: Array) -> Fact:
    """For a small integer tensor. An element that is known not to vary doesn't, whatever it came from."""
    if value.sizes is not None:
        known = [was if size is None else varies(size) for size, was in zip(value.sizes.flat, varying.flat)]
        varying = np.array(known, bool).reshape(varying.shape)
    return Fact(value, Kind.SIZES, varying=varying) if varying.any() else Fact(value)


def size_fact(like: Value, size: Size) -> Fact:
    """For an integer scalar that is known to be this size, which differs between batches."""
    return Fact(Value(like.type, sizes=np.array(size, object)), Kind.SIZES, varying=np.array(True))


def varying_of(fact: Fact) -> Array:
    return np.zeros(ints(fact.value.shape), bool) if fact.varying is None else fact.varying


def joined(a: Fact, b: Fact, free: set[Dim], ragged: set[Dim]) -> Fact:
    """What holds of a value that is either, by a choice that the rows don't affect: `a` itself if it can be.

    Sizes that differ become new symbols, which are added to `free`, or to `ragged` for a sequence's items.
    """
    a, b = a.plain, b.plain
    if b.exposed and not a.exposed:
        a = replace(a, exposed=True)
    if a.empty or b.empty:
        return a if b.empty else replace(b, exposed=a.exposed)
    if not isinstance(a.value.type, TensorType) and Kind.ROWS in (a.kind, b.kind):
        if a.item is None or b.item is None:
            raise Unproved("holds a sequence that has rows in only some of its items")
        item = joined(a.item, b.item, ragged, ragged)
        return a if item is a.item else replace(a, item=item)
    if (a.kind, a.parts, a.extent, a.slack, a.source) != (b.kind, b.parts, b.extent, b.slack, b.source) or (
        a.has_rows and (a.axis, a.outer, a.row_size) != (b.axis, b.outer, b.row_size)
    ):
        raise Unproved("gives a value whose rows aren't always in the same place")
    if a.item is not None:
        shared = joined(a.item, b.item, ragged, ragged) if b.item is not None else None
        return a if shared is a.item else replace(a, item=shared)
    if not isinstance(a.value.type, TensorType):
        return a
    type = _joined_type(a.value.tensor, b.value.tensor, free)
    if a.has_rows and type.shape is None:
        raise Unproved("gives a value whose rank varies")
    if type == a.value.type and _same_contents(a, b):
        return a
    if a.kind is Kind.SIZES:
        raise Unproved(COUNTS)
    return replace(a, value=Value(type))


def _joined_type(a: TensorType, b: TensorType, free: set[Dim]) -> TensorType:
    shape = Value(join(a, b)).tensor.shape
    if shape is None or a.shape is None:
        return TensorType(None, a.dtype)
    shape = tuple(old if old in free else new for old, new in zip(a.shape, shape))
    free.update(new for old, new in zip(a.shape, shape) if new != old and isinstance(new, Dim))
    return TensorType(shape, a.dtype)


def _same_contents(a: Fact, b: Fact) -> bool:
    """Whether all that is known of the elements of `a` is true of `b`."""
    pairs = [(a.value.constant, b.value.constant), (a.value.sizes, b.value.sizes), (a.varying, b.varying)]
    return all(
        own is None or own is other or (other is not None and np.array_equal(own, other))
        for own, other in pairs
    )
