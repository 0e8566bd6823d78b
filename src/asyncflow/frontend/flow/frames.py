"""The variables of one call of a converted function, and where its jumps have got to.

How a block was left, and the result, are cells like any variable, so a jump on one side of a traced branch is
merged into a traced number. A statement runs only where that number says that nothing has left.
"""

import weakref
from collections.abc import Callable, Collection
from types import CellType
from typing import Any

from asyncflow.frontend.flow.branches import Block, branch
from asyncflow.frontend.flow.exits import SURELY, Exit, Way
from asyncflow.frontend.flow.regions import Side, current_converter
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying.choices import UNUSED


def nothing() -> None:
    pass


class Variables:
    def __init__(self, closure: Callable[[], Any] = nothing, private: Collection[str] = ()) -> None:
        """`closure` closes over the variables. No other function can see the `private` ones."""
        named = dict(zip(closure.__code__.co_freevars, closure.__closure__ or ()))
        self._private = {name: id(named[name]) for name in private}
        self._exit, self.result = CellType(SURELY[Way.ONWARD]), CellType(UNUSED)
        self.cells = {"how it ends": self._exit, "the result": self.result}
        self.cells |= {f"'{name}'": cell for name, cell in named.items()}
        if (converter := current_converter()) is not None:
            converter.frames.append(weakref.ref(self))

    @property
    def exit(self) -> Exit:
        return self._exit.cell_contents  # type: ignore[no-any-return]

    @exit.setter
    def exit(self, exit: Exit) -> None:
        self._exit.cell_contents = exit

    def exit_of(self, side: Side) -> Exit:
        return side.changes.get(id(self._exit), [self.exit])[0]  # type: ignore[no-any-return]

    def dead(self, live: Collection[str]) -> frozenset[int]:
        return frozenset(key for name, key in self._private.items() if name not in live)

    def unused_after(self, side: Side) -> set[int]:
        return set(self._private.values()) if self.exit_of(side).possible == {Way.RETURN} else set()

    def leave(self, way: int, *result: Any) -> None:
        self.exit = SURELY[Way(way)]
        if result:
            (self.result.cell_contents,) = result

    def branch(
        self,
        condition: Any,
        yes: Block | None,
        no: Block | None,
        live: Collection[str],
        is_likely: bool = False,
    ) -> Any:
        yes, no = yes or nothing, no or nothing
        if not isinstance(condition, Tracer):
            return yes() if condition else no()
        return branch(condition, yes, no, self.dead(live), self.unused_after, is_likely)

    def unless_left(self, block: Block, live: Collection[str]) -> None:
        exit = self.exit
        if Way.ONWARD not in exit.possible:
            return

        def onward() -> None:
            self.exit, self.result.cell_contents = SURELY[Way.ONWARD], UNUSED
            block()

        def left() -> None:
            self.exit = exit.within(exit.possible - {Way.ONWARD})

        self.branch(exit.way == int(Way.ONWARD), onward, left, live)
