"""Makes one state of the states in which several sides ended.

The sides' values are taken apart together. What they agree on stays a Python value; arrays and numbers that
differ become slots; lists of different lengths become columns; and what has no common form becomes a
`Choice`. Each part gives a *maker*, which builds the merged value once the slots have tracers.

A merged value is a copy, where Python would have one of the originals. So an array is a rival of all that it
may be, and a list or dict that another name still holds is frozen.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import CellType
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import nests
from asyncflow.frontend.flow.choices import ONE_FORM, UNBOUND, UNUSED, Choice, Conflict, describe
from asyncflow.frontend.flow.exits import SURELY, Exit
from asyncflow.frontend.flow.heap import items_of, refill
from asyncflow.frontend.flow.regions import Region, Side
from asyncflow.frontend.flow.slots import NO_ROWS, Held, Slot, can_share_slot
from asyncflow.frontend.numpy import columns
from asyncflow.frontend.numpy.columns import Frozen, Mismatch
from asyncflow.frontend.outside.reads import same
from asyncflow.frontend.rebinding import rebound
from asyncflow.frontend.trace import aliasing
from asyncflow.frontend.trace.locations import current_location, trace_error
from asyncflow.frontend.trace.tracer import Tracer, weakened

Path = tuple[Any, ...]
Maker = Callable[[], Any]

MAX_OPTIONS = 8
MAX_NESTING = 32


class Merge:
    def __init__(
        self, region: Region, sides: Sequence[Side], unused: Sequence[set[int]], unlikely: Side | None = None
    ) -> None:
        """`unused` has, for each side, the ids of the cells that nothing reads after it."""
        self.region, self.heap, self.sides, self.unlikely = region, region.heap, list(sides), unlikely
        self.location = current_location()
        self.slots: list[Slot] = []
        # With the slots' own, this is equal for merges whose states have the same form.
        self.form: list[Hashable] = []
        # Whether the first side has a form of its own, as the state before a loop may.
        self.first_differs = False
        self._tracers: dict[Slot, Tracer] = {}
        self._made: dict[int, Any] = {}
        self._makers: dict[tuple[int, ...], Maker] = {}
        # How often each holder is copied, by id; and each copy, with those of its originals that are old.
        self._copies = Counter(id(each) for side in sides for each in side.copied)
        self._copied: list[tuple[Any, list[Any]]] = []
        self._in_rows: list[Any] = []
        self._places: list[tuple[Any, Maker]] = []
        changed = {key for side in sides for key in side.changes} - self.heap.dead
        for key in (key for key in self.heap.before if key in changed):
            self._places.append((self.heap.met[key], self._holder(key, unused)))
        roots = {id(state.root): state.root for side in sides for state in side.roots}
        self.written = [(root, self._root(root)) for root in roots.values()]

    def _root(self, root: Tracer) -> Slot | str | list[Tracer]:
        """For an array that was there before: its contents, why it is spoiled, or those that it is behind."""
        states = [state for side in self.sides for state in side.roots if state.root is root]
        behind = [each for state in states for each in state.behind]
        if spoiled := next((state.spoiled for state in states if state.spoiled), None):
            self.form.append(id(root))
            return spoiled
        if all(each.home.depth <= self.region.outer.depth for each in (*states, *behind)):
            self.form.append((id(root), frozenset(map(id, behind))))
            return behind
        return self._slot((id(root),), self._held([root] * len(self.sides)))

    def signature(self) -> list[Any]:
        rivals = [{id(x) if type(x) is Tracer else x.path for x in each} for each in self._rivals(0).values()]
        return [self.form, [slot.signature for slot in self.slots], rivals]

    def apply(self, values: Sequence[Tracer], first_side: int = 0) -> None:
        """Gives the slots these values, which come from the sides from `first_side` on."""
        self._tracers = {slot: slot.tracer_for(value) for slot, value in zip(self.slots, values)}
        self._made, self._copied = {}, [(None, [each]) for each in self._in_rows]
        for slot in self.slots:
            self._tracers[slot].which_argument = slot.which_argument and self._tracers[slot.which_argument]
        for slot, rivals in self._rivals(first_side).items():
            aliasing.make_rivals(
                self._tracers[slot], (self._tracers[x] if type(x) is Slot else x for x in rivals)
            )
        for root, outcome in self.written:
            if isinstance(outcome, str):
                aliasing.spoil(root, outcome)
            elif isinstance(outcome, list):
                aliasing.fall_behind(root, outcome)
            else:
                aliasing.claim(root)
                root.behind = ()
                root.held = root.home.value_of(self._tracers[outcome])
        for holder, items in [(holder, make()) for holder, make in self._places]:
            refill(holder, items)
        if copied := [(made, old) for made, old in self._copied if old]:
            in_reach = self.region.in_reach()
            for made, old in copied:
                shared = [x for x in old if in_reach[id(x)] or id(x) in self.heap.session.originals]
                for each in [made, *shared] if shared else ():
                    self._freeze(each)

    def _rivals(self, first_side: int) -> dict[Slot, list[Any]]:
        """For each array, the roots outside and the other slots whose memory it may share."""
        own = [slot for slot in self.slots if slot.is_array and all(slot is not x for _, x in self.written)]
        found: dict[Slot, list[Any]] = {slot: [] for slot in own}
        for at in range(first_side, len(self.sides)):
            for slot in own:
                roots = {id(root): root for root in slot.roots_on(at)}
                outside = (x for x in roots.values() if x.home.depth <= self.region.outer.depth)
                found[slot] += [x for x in outside if x.refusal is None or slot.refusal is None]
                found[slot] += [
                    x for x in own if x is not slot and x.roots_on(at) and id(x.roots_on(at)[0]) in roots
                ]
        return found

    def _items(self, holder: Any, side: Side) -> list[Any]:
        return side.changes[id(holder)] if id(holder) in side.changes else items_of(holder)

    def _holder(self, key: int, unused: Sequence[set[int]]) -> Maker:
        """The new items of a holder that was there before."""
        holder, name = self.heap.met[key], self.region.names.get(key, "this value")
        if type(holder) is not CellType:
            try:
                return self._contents((f"a {type(holder).__name__}", key), [holder] * len(self.sides))
            except Mismatch as error:
                raise trace_error(self._explained(f"a {type(holder).__name__}", error)) from None
        values = [
            UNUSED if key in own else self._items(holder, side)[0] for side, own in zip(self.sides, unused)
        ]
        slots, makers = len(self.slots), dict(self._makers)
        try:
            make = self._merged((name, key), values)
        except Mismatch as error:
            del self.slots[slots:]
            self._makers, self.first_differs = makers, True
            self.form.append((key, Conflict))
            make = partial(Conflict, self._explained(name, error))
        return lambda: [make()]

    def _explained(self, name: str, error: Mismatch) -> str:
        if isinstance(error, _Earlier):
            return str(error)
        return f"{name} has {error}, depending on a traced value at {self.location}. {ONE_FORM}"

    def _merged(self, path: Path, values: list[Any]) -> Maker:
        values = list(map(self.heap.unwrapped, values))
        present = [x for x in values if x is not UNUSED]
        first = present[0] if present else UNUSED
        if all(x is first or _are_equal(x, first) for x in present) and not self._is_new(first, len(present)):
            return lambda: self._as_seen(first, path)
        for x in present:
            if type(x) is Conflict:
                raise _Earlier(x.why)
        if len(path) > MAX_NESTING:
            raise Mismatch("contents that nest too deep")
        key = tuple(map(id, values))
        if key not in self._makers or not any(
            isinstance(x, Tracer | list | dict) or self.heap.is_own_object(x) for x in present
        ):
            make = self._exit(path, values) if type(first) is Exit else self._chosen(path, values)
            # The closure keeps the values alive, so that their ids stay theirs.
            self._makers[key] = partial(self._once, make, values)
        return partial(lambda make: self._as_seen(make(), path), self._makers[key])

    def _once(self, make: Maker, values: list[Any]) -> Any:
        if id(make) not in self._made:
            self._made[id(make)] = make()
        return self._made[id(make)]

    def _as_seen(self, x: Any, path: Path) -> Any:
        """Traced code holds an object's stand-in, and an object's attributes hold the real thing."""
        is_attribute = len(path) > 2 and type(path[-1]) is _Attribute
        return x if is_attribute or not self.heap.is_own_object(x) else rebound(x, made=True)

    def _is_new(self, x: Any, sides: int) -> bool:
        """Whether a value that only one side has may hold tracers of that side."""
        has_parts = isinstance(
            x, Tracer | tuple | list | dict | deque | Choice | Exit
        ) or self.heap.is_own_object(x)
        return sides == 1 and has_parts and id(x) not in self.heap.met

    def _exit(self, path: Path, values: list[Any]) -> Maker:
        possible = frozenset().union(*(each.possible for each in values))
        self.form.append(possible)
        if len(possible) == 1:
            return lambda: SURELY[min(possible)]
        way = self._merged((*path, "way"), [each.way for each in values])
        return lambda: Exit(way(), possible)

    def _held(self, values: Sequence[Any]) -> list[Any]:
        return [self._held_on(side, x) for side, x in zip(self.sides, values)]

    def _held_on(self, side: Side, x: Any) -> Any:
        if not columns.is_data(x):
            return x
        with self.region.at_end_of(side):
            if isinstance(x, Tracer) and x.root.spoiled is not None:
                raise _Earlier(x.root.spoiled)
            return Held.of(x, side.tracing, self.region.outer)

    def _slot(self, path: Path, held: list[Any], is_column: bool = False) -> Slot:
        self.slots.append(Slot(path, held, is_column))
        return self.slots[-1]

    def _tracer_of(self, slot: Slot) -> Maker:
        return lambda: self._tracers[slot]

    def _chosen(self, path: Path, values: list[Any]) -> Maker:
        """Sorts the sides' values into groups that have one form each."""
        groups: list[list[Any]] = []
        places: list[list[int]] = []
        likely: set[int] = set()
        for at, (side, value) in enumerate(zip(self.sides, values)):
            options = value.options if type(value) is Choice else [] if value is UNUSED else [value]
            places.append([])
            for number, option in enumerate(options):
                option = self._held_on(side, self.heap.unwrapped(option))
                found = next(
                    (n for n, x in enumerate(groups) if x[at] is UNUSED and self._fits(x, option)),
                    len(groups),
                )
                if found == len(groups):
                    groups.append([UNUSED] * len(values))
                groups[found][at] = option
                places[at].append(found)
                if side is not self.unlikely and number not in getattr(
                    type(value) is Choice and value, "unlikely", ()
                ):
                    likely.add(found)
        if len(groups) > MAX_OPTIONS:
            raise Mismatch(f"over {MAX_OPTIONS} different forms")
        makers = [self._of_one_form((*path, *[n] * (len(groups) > 1)), x) for n, x in enumerate(groups)]
        if len(groups) == 1:
            return makers[0]
        self.first_differs |= (
            len(places[0]) == 1 and values[0] is not UNBOUND and places[0][0] not in places[-1]
        )
        self.form.append((path, len(groups)))
        index = self._tracer_of(
            self._slot((*path, "index"), self._held(list(map(self._index, self.sides, values, places))))
        )
        # Python allows None where a loop has found nothing.
        unlikely = frozenset(
            n for n, x in enumerate(groups) if n not in likely and all(y is not None for y in x)
        )
        return lambda: Choice(
            index(), tuple(self._as_seen(make(), ()) for make in makers), unlikely, path[0], self.location
        )

    def _index(self, side: Side, value: Any, places: list[int]) -> Any:
        if type(value) is not Choice:
            return places[0] if places else UNUSED
        if places == list(range(len(places))):
            return value.index
        with side.tracing.active():
            return weakened(ops.take(np.array(places), value.index, axis=0))

    def _fits(self, group: list[Any], x: Any) -> bool:
        others = [each for each in group if each is not UNUSED]
        other = others[0]
        if type(x) is Held or type(other) is Held:
            return type(x) is type(other) and can_share_slot([*others, x])
        if isinstance(x, dict) and isinstance(other, dict):
            return list(x) == list(other)
        if type(x) is not type(other):
            return False
        if isinstance(x, tuple | deque):
            return len(x) == len(other)
        return type(x) is list or self.heap.is_own_object(x) or x is other or _are_equal(x, other)

    def _of_one_form(self, path: Path, values: list[Any]) -> Maker:
        present = [x for x in values if x is not UNUSED]
        first = present[0]
        if type(first) is Held:
            slot, numbers = self._slot(path, values), [x if x is UNUSED else x.which_argument for x in values]
            if not any(x is None for x in numbers) and not all(
                x is UNUSED or _are_equal(x, -1) for x in numbers
            ):
                slot.which_argument = self._slot((*path, "argument"), self._held(numbers))
            return self._tracer_of(slot)
        has_parts = isinstance(first, tuple | list | dict | deque) or self.heap.is_own_object(first)
        if not has_parts or (all(x is first for x in present) and not self._is_new(first, len(present))):
            return lambda: first
        contents = self._contents(path, values)
        if isinstance(first, tuple):
            return lambda: getattr(type(first), "_make", type(first))(contents())
        self._copies.update({id(x) for x in present})

        def make() -> Any:
            made = refill({} if type(first).__name__ == "WatchedDict" else copy.copy(first), contents())
            self._copied.append((made, [x for x in present if self._is_old(x)]))
            if any(self._copies[id(x)] > 1 for x in present):
                self._freeze(made)
            return made

        return make

    def _is_old(self, x: Any) -> bool:
        return id(x) in self.heap.met or id(x) in self.heap.session.originals

    def _freeze(self, x: Any, depth: int = 0) -> None:
        x = self.heap.unwrapped(x)
        if depth < MAX_NESTING and (isinstance(x, list | dict | deque | tuple) or self.heap.is_own_object(x)):
            items = list(x) if isinstance(x, tuple) else items_of(x)
            if not isinstance(x, tuple):
                self.region.converter.frozen.append(Frozen(x, items, self.location))
            for item in items:
                self._freeze(item, depth + 1)

    def _contents(self, path: Path, holders: list[Any]) -> Maker:
        """The items for one holder that stands for these."""
        each = [
            x if x is UNUSED else list(x) if isinstance(x, tuple) else self._items(x, side)
            for side, x in zip(self.sides, holders)
        ]
        first, present = next(x for x in holders if x is not UNUSED), [x for x in each if x is not UNUSED]
        if isinstance(first, list) and (len(set(map(len, present))) > 1 or any(map(nests.has_rows, present))):
            return self._rows(path, each)
        if isinstance(first, tuple | list | deque):
            if len(set(map(len, present))) > 1:
                raise Mismatch("different lengths")
            keys: list[Any] = list(range(len(present[0])))
        elif isinstance(first, set):
            raise Mismatch("different members")
        else:
            keys = list(dict.fromkeys(key for items in present for key in items[::2]))
            if isinstance(first, dict) and any(items[::2] != keys for items in present):
                raise Mismatch(f"the keys {' or '.join(dict.fromkeys(str(items[::2]) for items in present))}")
            each = [
                x if x is UNUSED else dict.fromkeys(keys, UNBOUND) | dict(zip(x[::2], x[1::2])) for x in each
            ]
        step = (lambda key: key) if isinstance(first, tuple | list | deque | dict) else _Attribute
        makers = [
            self._merged((*path, step(key)), [x if x is UNUSED else x[key] for x in each]) for key in keys
        ]
        if isinstance(first, tuple | list | deque):
            return lambda: [make() for make in makers]
        return lambda: [part for key, make in zip(keys, makers) for part in (key, make())]

    def _rows(self, path: Path, lists: list[Any]) -> Maker:
        rows: list[Any] = []
        for side, items in zip(self.sides, lists):
            with self.region.at_end_of(side):
                rows.append(items if items is UNUSED else self._rows_of(items) if items else NO_ROWS)
        present = [each for each in rows if type(each) is nests.Rows]
        tree = columns.common_tree([each.tree for each in present])
        self.form.append((path, tree))
        makers = []
        for at in range(len(present[0].columns)):
            own = [x.columns[at] if type(x) is nests.Rows else x for x in rows]
            held = self._held(own)
            shapes = {x.is_sequence or x.shape[1:] for x in held if type(x) is Held}
            if len(shapes) > 1 or any(shape is not True and None in shape for shape in shapes):
                held = self._held([self._as_sequence(side, x) for side, x in zip(self.sides, own)])
            for x, each in zip(held, rows):
                if type(x) is Held:
                    x.weak = nests.leaves_in(each.tree)[at].weak and not x.is_sequence
            if not can_share_slot([x for x in held if type(x) is Held]):
                raise Mismatch(
                    " or ".join(
                        dict.fromkeys(f"items in {describe(x)}" for x in own if isinstance(x, Tracer))
                    )
                )
            makers.append(self._tracer_of(self._slot((*path, "rows", at), held, is_column=True)))
        return lambda: [nests.Rows(tree, tuple(make() for make in makers))]

    def _rows_of(self, items: list[Any]) -> nests.Rows:
        """Its items are frozen only if another name still holds them afterwards."""
        frozen = self.region.converter.frozen
        earlier, rows = len(frozen), columns.rows_of(items)
        self._copies.update(id(each.container) for each in frozen[earlier:])
        self._in_rows += [each.container for each in frozen[earlier:] if self._is_old(each.container)]
        del frozen[earlier:]
        return rows

    def _as_sequence(self, side: Side, column: Any) -> Any:
        with side.tracing.active():
            return columns.as_sequence(column) if isinstance(column, Tracer) else column


class _Earlier(Mismatch):
    """Its message is already a whole explanation."""


class _Attribute(str):
    """A step of a path."""


def _are_equal(a: Any, b: Any) -> bool:
    return not isinstance(a, Tracer | tuple) and not isinstance(b, Tracer) and same(a, b)
