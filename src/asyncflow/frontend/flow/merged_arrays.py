"""The slots of one merge; and the arrays from before, which the sides wrote to.

A slot's tracer is a copy, where Python would have one of the originals, so it is a rival of all that it may
be.
"""

from collections.abc import Callable, Sequence
from typing import Any

from asyncflow.frontend.flow.regions import Region, Side
from asyncflow.frontend.flow.slots import Held, Slot, can_share_slot
from asyncflow.frontend.nests import Rows, leaves_in
from asyncflow.frontend.trace import aliasing, loans
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying.choices import UNUSED, describe
from asyncflow.frontend.varying.columns import Mismatch, as_sequence, is_data

Path = tuple[Any, ...]
Maker = Callable[[], Any]


class Explained(Mismatch):
    """Its message is already a whole explanation."""


class MergedArrays:
    def __init__(self, region: Region, sides: Sequence[Side]) -> None:
        self._region, self._sides = region, sides
        self.slots: list[Slot] = []
        self._tracers: dict[Slot, Tracer] = {}
        roots = {id(state.root): state.root for side in sides for state in side.roots}
        self._written = [(root, self._outcome(root)) for root in roots.values()]

    def _outcome(self, root: Tracer) -> Slot | str | list[Tracer]:
        """Its new contents; or why it is spoiled; or the arrays that it is behind."""
        states = [state for side in self._sides for state in side.roots if state.root is root]
        behind = [each for state in states for each in state.behind]
        if spoiled := next((state.spoiled for state in states if state.spoiled), None):
            return spoiled
        if all(self._is_outside(each) for each in (*states, *behind)):
            return behind
        return self._slot((id(root),), self.held([root] * len(self._sides)))

    def _is_outside(self, x: Any) -> bool:
        return bool(x.home.depth <= self._region.outer.depth)

    def held(self, values: Sequence[Any]) -> list[Any]:
        return [self.held_on(side, x) for side, x in zip(self._sides, values)]

    def held_on(self, side: Side, x: Any) -> Any:
        """A `Held` for an array or a number, and anything else as it is."""
        if not is_data(x):
            return x
        with self._region.at_end_of(side):
            if isinstance(x, Tracer) and x.root.spoiled is not None:
                raise Explained(x.root.spoiled)
            return Held.of(x, side.tracing, self._region.outer)

    def _slot(self, path: Path, held: list[Any], is_column: bool = False) -> Slot:
        self.slots.append(Slot(path, held, is_column))
        return self.slots[-1]

    def add(self, path: Path, held: list[Any], is_column: bool = False) -> Maker:
        slot = self._slot(path, held, is_column)
        numbers = [x.which_argument if type(x) is Held else UNUSED for x in held]
        may_be_argument = any(isinstance(x, Tracer) or (type(x) is int and x >= 0) for x in numbers)
        if may_be_argument and not any(x is None for x in numbers):
            slot.which_argument = self._slot((*path, "argument"), self.held(numbers))
        return lambda: self._tracers[slot]

    def add_column(self, path: Path, rows: list[Any], at: int) -> Maker:
        """One column of each side's list. Items that may differ in shape need a sequence."""
        own = [x.columns[at] if type(x) is Rows else x for x in rows]
        held = self.held(own)
        shapes = {x.shape[1:] if x.shape and not x.is_sequence else (None,) for x in held if type(x) is Held}
        if len(shapes) > 1 or any(None in shape for shape in shapes):
            held = self.held(list(map(_as_sequence, self._sides, own)))
        for x, each in zip(held, rows):
            if type(x) is Held:
                x.weak = leaves_in(each.tree)[at].weak and not x.is_sequence
        if not can_share_slot([x for x in held if type(x) is Held]):
            kinds = dict.fromkeys(describe(x) for x in own if is_data(x))
            raise Mismatch(f"items in {' or '.join(kinds)}")
        return self.add(path, held, is_column=True)

    def signature(self) -> list[Any]:
        """Equal for merges whose arrays have the same types, and may share memory in the same ways."""
        rivals = (
            frozenset(x.path if type(x) is Slot else id(x) for x in each) for each in self._rivals(0).values()
        )
        written = (frozenset(map(id, x)) if type(x) is list else type(x) for _, x in self._written)
        return [*(slot.signature for slot in self.slots), *rivals, *written]

    def apply(self, values: Sequence[Tracer], first_side: int) -> None:
        tracers = self._tracers = {slot: slot.tracer_for(value) for slot, value in zip(self.slots, values)}
        for slot in self.slots:
            tracers[slot].which_argument = slot.which_argument and tracers[slot.which_argument]
        for slot, rivals in self._rivals(first_side).items():
            aliasing.make_rivals(tracers[slot], (tracers[x] if type(x) is Slot else x for x in rivals))
        for root, outcome in self._written:
            if isinstance(outcome, str):
                aliasing.spoil(root, outcome)
            elif isinstance(outcome, list):
                aliasing.fall_behind(root, outcome)
            else:
                loans.check_not_kept(root)
                aliasing.claim(root)
                root.held, root.behind = root.home.value_of(tracers[outcome]), ()

    def _rivals(self, first_side: int) -> dict[Slot, list[Any]]:
        """For each array, the roots outside and the other slots whose memory it may share."""
        own = [slot for slot in self.slots if slot.is_array and all(slot is not x for _, x in self._written)]
        found: dict[Slot, list[Any]] = {slot: [] for slot in own}
        for at in range(first_side, len(self._sides)):
            roots = {slot: id(slot.roots_on(at)[0]) for slot in own if slot.roots_on(at)}
            for slot in roots:
                shared = {id(root): root for root in slot.roots_on(at)}
                outside = filter(self._is_outside, shared.values())
                found[slot] += [x for x in outside if x.refusal is None or slot.refusal is None]
                found[slot] += [
                    other for other, root in roots.items() if other is not slot and root in shared
                ]
        return found


def _as_sequence(side: Side, column: Any) -> Any:
    with side.tracing.active():
        return as_sequence(column) if is_data(column) else column
