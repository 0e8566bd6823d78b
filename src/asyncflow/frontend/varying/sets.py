"""Sets whose members depend on values. As a list does, Python's own set then holds `Rows`."""

from typing import Any, NoReturn

from asyncflow.frontend.nests import Rows
from asyncflow.frontend.trace.locations import MissingAttribute, trace_error
from asyncflow.frontend.trace.tracer import weakened
from asyncflow.frontend.varying.columns import picked, rows_of
from asyncflow.frontend.varying.lists import TracedList, one_form


def has_traced_members(x: Any) -> bool:
    return type(x) is set and Rows in map(type, x)


class TracedSet:
    """It has no order, so it can only be changed, searched and counted."""

    def __init__(self, items: set[Any]) -> None:
        self.items = items

    @property
    def length(self) -> Any:
        return TracedList(list(self.items)).length

    def has(self, item: Any) -> Any:
        return weakened(TracedList(list(self.items)).matches(item, is_hashed=True).any())

    def add(self, item: Any) -> None:
        self.discard(item)
        with one_form():
            self._become(rows_of([*self.items, item]))

    def discard(self, item: Any) -> None:
        if self.items:
            members = TracedList(list(self.items))
            self._become(picked(members.rows, ~members.matches(item, is_hashed=True)))

    def __copy__(self) -> "TracedSet":
        return TracedSet(set(self.items))

    def _become(self, rows: Rows) -> None:
        self.items.clear()
        self.items.add(rows)

    def _refuse(self, *args: Any) -> NoReturn:
        raise trace_error(
            "a set with traced members has only add, discard, len and `in`. Use a list, or an array of flags",
            MissingAttribute,
        )

    __iter__ = __len__ = __eq__ = __sub__ = __rsub__ = __or__ = __ror__ = __and__ = __rand__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()
