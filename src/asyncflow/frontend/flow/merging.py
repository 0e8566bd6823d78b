"""Makes one state of the states in which several sides ended.

The sides' values are taken apart together. What they agree on stays a Python value; arrays and numbers that
differ become slots; lists of different lengths become columns; and what has no common form becomes a
`Choice`. Each part gives a *maker*, which builds the merged value once the slots have tracers.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.flow.copies import MAX_NESTING, Copies
from asyncflow.frontend.flow.exits import SURELY, Exit
from asyncflow.frontend.flow.heap import items_of, refill
from asyncflow.frontend.flow.merged_arrays import Explained, Maker, MergedArrays, Path
from asyncflow.frontend.flow.regions import Region, Side
from asyncflow.frontend.flow.slots import NO_ROWS, Held, can_share_slot
from asyncflow.frontend.labelled import Labelled
from asyncflow.frontend.nests import Rows, has_rows
from asyncflow.frontend.numpy.dispatch import is_too_long
from asyncflow.frontend.outside.reads import same
from asyncflow.frontend.rebinding import rebound
from asyncflow.frontend.trace.locations import current_location, trace_error
from asyncflow.frontend.trace.tracer import Tracer, weakened
from asyncflow.frontend.varying.choices import ONE_FORM, UNBOUND, UNUSED, Choice, Conflict
from asyncflow.frontend.varying.columns import Mismatch, common_tree
from asyncflow.ir.program import count_leaves

MAX_OPTIONS = 8


class Merge:
    def __init__(
        self, region: Region, sides: Sequence[Side], unused: Sequence[set[int]], unlikely: Side | None = None
    ) -> None:
        """`unused` has, for each side, the ids of the cells that nothing reads after it."""
        self.region, self.heap, self.sides, self.unlikely = region, region.heap, list(sides), unlikely
        self.location = current_location()
        self._arrays, self._copies = MergedArrays(region, self.sides), Copies(region, sides)
        self.slots = self._arrays.slots
        # Whether the first side has a form of its own, as the state before a loop may.
        self.first_differs = False
        self._form: list[Hashable] = []
        # By the ids of the values, so that two names for one thing stay so; and what each has made.
        self._makers: dict[tuple[int, ...], Maker] = {}
        self._made: dict[Maker, Any] = {}
        changed = {key for side in sides for key in side.changes} - self.heap.dead
        self._holders = [
            (self.heap.met[key], self._holder(key, unused)) for key in self.heap.before if key in changed
        ]

    def signature(self) -> list[Hashable]:
        """Equal for merges whose states have the same form."""
        return [*self._form, *self._arrays.signature()]

    def apply(self, values: Sequence[Tracer], first_side: int = 0) -> None:
        """Gives the slots these values, which come from the sides from `first_side` on."""
        self._arrays.apply(values, first_side)
        self._made = {}
        for holder, items in [(holder, make()) for holder, make in self._holders]:
            refill(holder, items)
        self._copies.settle()

    def _items(self, holder: Any, side: Side) -> Any:
        if holder is UNUSED:
            return holder
        return side.changes[id(holder)] if id(holder) in side.changes else items_of(holder)

    def _holder(self, key: int, unused: Sequence[set[int]]) -> Maker:
        """The new items of a holder that was there before."""
        holder = self.heap.met[key]
        is_variable = type(holder) is CellType
        name = self.region.names.get(key, "this value") if is_variable else f"a {type(holder).__name__}"
        slots, makers = len(self.slots), dict(self._makers)
        try:
            if not is_variable:
                return self._contents((name, key), [holder] * len(self.sides))
            pairs = zip(self.sides, unused)
            make = self._merged(
                (name, key), [UNUSED if key in own else self._items(holder, x)[0] for x, own in pairs]
            )
        except Mismatch as error:
            why = f"{name} has {error}, depending on a traced value at {self.location}. {ONE_FORM}"
            why = str(error) if isinstance(error, Explained) else why
            if not is_variable:
                raise trace_error(why) from None
            del self.slots[slots:]
            self._makers, self.first_differs, make = makers, True, partial(Conflict, why)
            self._form.append((key, Conflict))
        return lambda: [make()]

    def _merged(self, path: Path, values: list[Any]) -> Maker:
        values = list(map(self.heap.unwrapped, values))
        present = _present(values)
        if not present or self._are_one(present):
            return lambda: self._as_seen(present[0] if present else UNUSED, path)
        for x in present:
            if type(x) is Conflict:
                raise Explained(x.why)
        if len(path) > MAX_NESTING:
            raise Mismatch("contents that nest too deep")
        if all(type(x) is Labelled and x.by_name is None and x.labels == present[0].labels for x in present):
            for x in present:
                x.note_columns_seen()
            plain = self._merged((*path, "values"), [x if x is UNUSED else x.plain for x in values])
            return lambda: _labelled(plain(), present[0].labels)
        key = tuple(map(id, values))
        if key not in self._makers or not any(
            isinstance(x, Tracer) or self.heap.has_parts(x) for x in present
        ):
            make = self._exit(path, values) if type(present[0]) is Exit else self._chosen(path, values)
            self._makers[key] = partial(self._once, make, values)
        once = self._makers[key]
        return lambda: self._as_seen(once(), path)

    def _once(self, make: Maker, kept_alive: list[Any]) -> Any:
        if make not in self._made:
            self._made[make] = make()
        return self._made[make]

    def _as_seen(self, x: Any, path: Path) -> Any:
        """Traced code holds an object's stand-in, and an object's attributes hold the real thing."""
        is_attribute = len(path) > 2 and type(path[-1]) is _Attribute
        return x if is_attribute or not self.heap.is_own_object(x) else rebound(x, made=True)

    def _are_one(self, present: list[Any]) -> bool:
        """Not if only one side has a value, and that may hold tracers of the side's own."""
        first = present[0]
        if len(present) == 1 and (isinstance(first, Tracer | Choice | Exit) or self.heap.has_parts(first)):
            return id(first) in self.heap.met
        return all(_are_equal(x, first) for x in present)

    def _exit(self, path: Path, values: list[Any]) -> Maker:
        possible = frozenset().union(*(each.possible for each in values))
        self._form.append(possible)
        if len(possible) == 1:
            return lambda: SURELY[min(possible)]
        way = self._merged((*path, "way"), [each.way for each in values])
        return lambda: Exit(way(), possible)

    def _chosen(self, path: Path, values: list[Any]) -> Maker:
        # Each group has values of one form, at most one from each side.
        groups: list[list[Any]] = []
        places = [[self._place(x, at, groups) for x in _options(value)] for at, value in enumerate(values)]
        if len(groups) == 1:
            return self._of_one_form(path, groups[0])
        if len(groups) > MAX_OPTIONS:
            raise Mismatch(f"over {MAX_OPTIONS} different forms")
        makers = [self._of_one_form((*path, at), group) for at, group in enumerate(groups)]
        self.first_differs |= (
            len(places[0]) == 1 and values[0] is not UNBOUND and places[0][0] not in places[-1]
        )
        self._form.append((path, len(groups)))
        indices = self._arrays.held(list(map(_index, self.sides, values, places)))
        index = self._arrays.add((*path, "index"), indices)
        likely = {
            place
            for side, value, own in zip(self.sides, values, places)
            for at, place in enumerate(own)
            if side is not self.unlikely and not (type(value) is Choice and at in value.unlikely)
        }
        # Python allows None where a loop has found nothing.
        unlikely = frozenset(
            at
            for at, group in enumerate(map(_present, groups))
            if at not in likely and group[0] is not None and not _is_long_constant(group)
        )
        return lambda: Choice(
            index(), tuple(self._as_seen(make(), ()) for make in makers), unlikely, path[0], self.location
        )

    def _place(self, x: Any, side: int, groups: list[list[Any]]) -> int:
        x = self._arrays.held_on(self.sides[side], self.heap.unwrapped(x))
        fitting = (
            at for at, group in enumerate(groups) if group[side] is UNUSED and self._fits(_present(group), x)
        )
        if (place := next(fitting, len(groups))) == len(groups):
            groups.append([UNUSED] * len(self.sides))
        groups[place][side] = x
        return place

    def _fits(self, others: list[Any], x: Any) -> bool:
        other = others[0]
        if isinstance(x, dict) and isinstance(other, dict):
            return list(x) == list(other) and list(map(type, x)) == list(map(type, other))
        if type(x) is not type(other):
            return False
        if type(x) is Held:
            return can_share_slot([*others, x])
        if isinstance(x, tuple | deque):
            return len(x) == len(other)
        return self.heap.has_parts(x) or _are_equal(x, other)

    def _of_one_form(self, path: Path, values: list[Any]) -> Maker:
        present = _present(values)
        first = present[0]
        if type(first) is Held:
            if _is_long_constant(present):
                return lambda: first.contents
            return self._arrays.add(path, values)
        if not self.heap.has_parts(first) or self._are_one(present):
            return lambda: first
        contents = self._contents(path, values)
        if isinstance(first, tuple):
            return lambda: getattr(type(first), "_make", type(first))(contents())
        self._copies.expect(present)
        return lambda: self._copies.make(present, contents())

    def _contents(self, path: Path, holders: list[Any]) -> Maker:
        """The items for one holder that stands for these."""
        each = list(map(self._items, holders, self.sides))
        first, present = _present(holders)[0], _present(each)
        lengths_differ = len(set(map(len, present))) > 1
        if isinstance(first, set) or (
            isinstance(first, list) and (lengths_differ or any(map(has_rows, present)))
        ):
            if type(first) not in (list, set) or not self.heap.foreign.isdisjoint(map(id, holders)):
                raise Explained(
                    f"a traced value decides the length of a {type(first).__name__} whose class or owner "
                    "can't follow that. Use a plain list or set"
                )
            return self._rows(path, each)
        if isinstance(first, tuple | list | deque):
            if lengths_differ:
                raise Mismatch("different lengths")
            makers = self._parts(path, each, range(len(present[0])))
            return lambda: [make() for make in makers]
        keys = list(dict.fromkeys(key for items in present for key in items[::2]))
        if not isinstance(first, dict):
            keys = list(map(_Attribute, keys))
        elif any(items[::2] != keys for items in present):
            raise Mismatch(f"the keys {' or '.join(dict.fromkeys(str(items[::2]) for items in present))}")
        each = [x if x is UNUSED else dict.fromkeys(keys, UNBOUND) | dict(zip(x[::2], x[1::2])) for x in each]
        makers = self._parts(path, each, keys)
        return lambda: [
            part
            for key, make in zip(keys, makers)
            for part in (str(key) if type(key) is _Attribute else key, make())
        ]

    def _parts(self, path: Path, each: list[Any], keys: Sequence[Any]) -> list[Maker]:
        return [self._merged((*path, key), [x if x is UNUSED else x[key] for x in each]) for key in keys]

    def _rows(self, path: Path, lists: list[Any]) -> Maker:
        rows: list[Any] = []
        for side, items in zip(self.sides, lists):
            with self.region.at_end_of(side):
                rows.append(items if items is UNUSED else self._copies.rows_of(items) if items else NO_ROWS)
        present = [each for each in rows if type(each) is Rows]
        if not present:
            return list
        tree = common_tree([each.tree for each in present])
        self._form.append((path, tree))
        makers = [self._arrays.add_column((*path, "rows", at), rows, at) for at in range(count_leaves(tree))]
        return lambda: [Rows(tree, tuple(make() for make in makers))]


class _Attribute(str):
    """A step of a path."""


def _present(values: list[Any]) -> list[Any]:
    return [x for x in values if x is not UNUSED]


def _is_long_constant(group: list[Any]) -> bool:
    """It stays a constant, by which later merges know to keep it apart from floats."""
    return all(
        type(x) is Held and not x.is_array and is_too_long(x.contents) and x.contents == group[0].contents
        for x in group
    )


def _options(x: Any) -> Sequence[Any]:
    return x.options if type(x) is Choice else _present([x])


def _are_equal(a: Any, b: Any) -> bool:
    return a is b or (not isinstance(a, Tracer | tuple) and not isinstance(b, Tracer) and same(a, b))


def _labelled(plain: Any, labels: Any) -> Any:
    return Conflict(str(plain.refusal())) if type(plain) is Choice else Labelled(plain, labels)


def _index(side: Side, value: Any, places: list[int]) -> Any:
    """Which of the merged options a side has."""
    if type(value) is not Choice:
        return places[0] if places else UNUSED
    if places == list(range(len(places))):
        return value.index
    with side.tracing.active():
        return weakened(ops.take(np.array(places), value.index, axis=0))
