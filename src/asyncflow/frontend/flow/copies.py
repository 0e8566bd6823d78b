"""The lists, dicts and objects that a merge copies, where Python would have one of the originals.

That shows only if a copy and its original are both in use, and one is changed. So then both are frozen.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

from asyncflow.frontend.flow.heap import items_of, refill
from asyncflow.frontend.flow.regions import Region, Side
from asyncflow.frontend.nests import Rows
from asyncflow.frontend.rebinding.dicts import WatchedDict
from asyncflow.frontend.trace.locations import current_location
from asyncflow.frontend.varying.columns import Frozen, rows_of

MAX_NESTING = 32


class Copies:
    def __init__(self, region: Region, sides: Sequence[Side]) -> None:
        self._region, self._heap, self._location = region, region.heap, current_location()
        # How often each holder is copied, by id.
        self._counts = Counter(id(each) for side in sides for each in side.copied)
        # Each copy since the last `settle`, with those of its originals that were there before.
        self._made: list[tuple[Any, list[Any]]] = []
        self._in_rows: list[Any] = []

    def expect(self, originals: Sequence[Any]) -> None:
        self._counts.update(set(map(id, originals)))

    def make(self, originals: Sequence[Any], items: list[Any]) -> Any:
        made = refill({} if type(originals[0]) is WatchedDict else copy.copy(originals[0]), items)
        self._made.append((made, list(filter(self._is_old, originals))))
        if any(self._counts[id(each)] > 1 for each in originals):
            self._freeze(made)
        return made

    def rows_of(self, items: list[Any]) -> Rows:
        frozen = self._region.converter.frozen
        earlier, rows = len(frozen), rows_of(items)
        holders = [each.container for each in frozen[earlier:]]
        del frozen[earlier:]
        self._counts.update(map(id, holders))
        self._in_rows += filter(self._is_old, holders)
        return rows

    def settle(self) -> None:
        """Once the copies are in their places: freezes those whose originals another name still holds."""
        copies = [pair for pair in (*self._made, *((None, [each]) for each in self._in_rows)) if pair[1]]
        self._made, in_reach = [], self._region.in_reach() if copies else Counter[int]()
        for made, originals in copies:
            shared = [x for x in originals if in_reach[id(x)] or id(x) in self._heap.session.originals]
            for each in [made, *shared] if shared else ():
                self._freeze(each)

    def _is_old(self, x: Any) -> bool:
        return id(x) in self._heap.met or id(x) in self._heap.session.originals

    def _freeze(self, x: Any, depth: int = 0) -> None:
        x = self._heap.unwrapped(x)
        if depth < MAX_NESTING and self._heap.has_parts(x):
            items = items_of(x)
            if not isinstance(x, tuple):
                self._region.converter.frozen.append(Frozen(x, items, self._location))
            for item in items:
                self._freeze(item, depth + 1)
