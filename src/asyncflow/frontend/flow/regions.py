"""Runs the sides of a traced branch or loop, each from the same state, and in a graph of its own.

After a side has run, what it changed is noted in its `Side` and taken back: holders by comparing the heap
with what it was, and arrays from their journal. So between runs Python's state is always that from before the
statement, until a `Merge` installs the one for after it. A change that can't be taken back is an error.
"""

import dis
import linecache
import re
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType, CodeType, ModuleType
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Error, Location, TraceError
from asyncflow.frontend.flow.heap import Changes, Heap, items_of
from asyncflow.frontend.flow.syntax import conversion
from asyncflow.frontend.flow.syntax.expressions import FLOW
from asyncflow.frontend.holders import are_same
from asyncflow.frontend.rebinding import SESSION
from asyncflow.frontend.trace import handlers, texts
from asyncflow.frontend.trace.aliasing import RootState
from asyncflow.frontend.trace.hooks import hooked
from asyncflow.frontend.trace.locations import REBOUND, located, trace_error
from asyncflow.frontend.trace.recording import Tracing, active_tracing, current_tracing
from asyncflow.frontend.varying.choices import UNUSED
from asyncflow.frontend.varying.columns import FROZEN, SHARED, Frozen
from asyncflow.ops.flow.checks import check_reporting
from asyncflow.scopes import setting

# A file allows 64, and this is how recursion on a traced value shows.
MAX_DEPTH = 40


class Converter:
    """What one run of converted code shares."""

    def __init__(self, calls: ModuleType, unrolled: frozenset[Location | None] | None) -> None:
        self.names: Mapping[str, Any] = {FLOW: calls}
        # The loops with real bounds that stay unrolled; None for all of them.
        self.unrolled = unrolled
        # Those that it tried to make into loops, with the likeliest cause of a failure last.
        self.rolled: list[Location | None] = []
        self.blamed = False
        self.frames: list[weakref.ref[Any]] = []
        # The function's arguments, whose lists the caller holds too.
        self.arguments: list[Any] = []
        self.frozen: list[Frozen] = []
        self.shown: list[tuple[Any, str]] = []
        self.ops = 0
        # Whether it has made a region at all; and how many loops with real bounds it is rolling now.
        self.is_used, self.rolling = False, 0

    def count_op(self, location: Location | None) -> None:
        self.ops += 1

    def converted(self, code: CodeType) -> CodeType:
        return conversion.converted(code)

    @contextmanager
    def active(self) -> Iterator[None]:
        with setting(FROZEN, self.frozen), setting(texts.SHOWN, self.shown):
            yield
        self.check_frozen()

    def check_frozen(self) -> None:
        for each in self.frozen:
            if not are_same(items_of(each.container), each.items):
                raise _changed_copy(each)


def _changed_copy(frozen: Frozen) -> TraceError:
    with located(frozen.location):
        return trace_error(
            f"a traced branch, loop or list copies a {type(frozen.container).__name__} here, which Python "
            "would share, and one of the two is also changed. Make a copy of your own here"
        )


def current_converter() -> Converter | None:
    session = SESSION.get()
    return session.converter if session and current_tracing() else None  # type: ignore[return-value]


@dataclass(eq=False)
class Side:
    """The state in which one side ended."""

    tracing: Tracing
    changes: Changes = field(default_factory=dict)
    roots: list[RootState] = field(default_factory=list)
    copied: list[Any] = field(default_factory=list)
    # If it ended in an exception: the line, and the message unless that has traced values in it.
    failure: tuple[Location | None, str | None] | None = None


class Region:
    def __init__(self, *starts: Any, dead: frozenset[int] = frozenset()) -> None:
        """`starts` lead to all that the sides can reach, beside the running functions' variables."""
        session, converter, outer = SESSION.get(), current_converter(), current_tracing()
        assert session is not None and converter is not None and outer is not None
        if outer.depth >= MAX_DEPTH:
            raise trace_error(
                f"traced branches and loops nest over {MAX_DEPTH} deep here. Write recursion as a loop"
            )
        self.converter, self.outer, converter.is_used = converter, outer, True
        converter.frames = [each for each in converter.frames if each() is not None]
        frames = [frame for each in converter.frames if (frame := each()) is not None]
        # Its variables' names, by the ids of their cells.
        self.names = {id(cell): name for frame in frames for name, cell in frame.cells.items()}
        # What the side that is running has as its value.
        self.value = CellType(UNUSED)
        self._held = [
            self.value,
            *(x for frame in frames for x in frame.cells.values()),
            *converter.arguments,
        ]
        self.heap = Heap(session, [*self._held, *starts], set(dead))

    def in_reach(self) -> Counter[int]:
        """By id, what the live variables and the caller hold now."""
        return Heap(self.heap.session, self._held, self.heap.dead).references

    def run(self, name: str, function: Callable[[], Any]) -> Side:
        side = Side(Tracing(f"{self.outer.builder.name}_{name}"[-80:], self.outer))
        journal: dict[int, RootState] = {}
        side.tracing.journal, frozen = journal, self.converter.frozen
        earlier, side.tracing.is_conditional = len(frozen), True
        try:
            with side.tracing.active():
                try:
                    self.value.cell_contents = hooked(function)
                except Error:
                    raise
                except Exception as error:
                    side.failure = _as_check(error, self.converter.shown)
            self.converter.check_frozen()
            if (change := self.heap.lasting_change()) is not None:
                raise trace_error(
                    f"a branch or loop on a traced value {change}, but Python runs only while tracing. "
                    "Do that before it, keep state in a local variable or an af.Variable, or use af.random"
                )
        finally:
            side.changes = self.heap.changes()
            side.roots = [RootState.of(state.root) for state in journal.values()]
            self.heap.take_back(side.changes)
            for state in journal.values():
                state.restore()
        # What it made itself lives on only as copies.
        side.copied = [each.container for each in frozen[earlier:]]
        frozen[earlier:] = [
            each
            for each in frozen[earlier:]
            if id(each.container) in self.heap.met or each.container is SHARED
        ]
        for each in frozen[earlier:]:
            if id(each.container) in side.changes:
                raise _changed_copy(each)
        return side

    @contextmanager
    def at_end_of(self, side: Side) -> Iterator[None]:
        """Brings back the arrays as a side left them, and its graph."""
        before = [RootState.of(state.root) for state in side.roots]
        for state in side.roots:
            state.restore()
        self.heap.install(side.changes)
        try:
            with side.tracing.active():
                yield
        finally:
            self.heap.take_back(side.changes)
            for state in before:
                state.restore()


def _as_check(error: Exception, shown: list[tuple[Any, str]]) -> tuple[Location | None, str | None]:
    """Records that the call fails if it gets here."""
    trail = list(traceback.walk_tb(error.__traceback__))
    own = [Location(frame.f_code.co_filename, line) for frame, line in trail if REBOUND in frame.f_globals]
    location, message = own[-1] if own else None, f"{type(error).__name__}: {error}"
    with located(location):
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__ from None
        if _is_from_raise(error):
            texts.logged([message])
        elif not isinstance(error, ArithmeticError | LookupError) or not own:
            raise trace_error(
                f"this fails inside a branch or loop on a traced value: {message:.300}"
            ) from error
        if handlers.is_under_except():
            raise trace_error(
                f"whether this raises {type(error).__name__} depends on a traced value, so an `except` can't "
                "catch it. Return a flag, or test the condition with `if`"
            ) from error
        if location is not None and not str(error):
            message += linecache.getline(location.file, location.line).strip()
        message, tracing = message.removeprefix("AssertionError: "), active_tracing()
        text = _with_values(message, shown)
        if not isinstance(text, str):
            check_reporting(False, text)
            return location, None
        tracing.messages.add(text)
        ops.check(False, message=text)
        return location, text


def _is_from_raise(error: Exception) -> bool:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or REBOUND not in last.tb_frame.f_globals:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _with_values(message: str, shown: list[tuple[Any, str]]) -> Any:
    """Text in which each traced number is spelt out when the call runs."""
    text, *parts = texts.NUMBERED.split(message)
    for type, number, after in zip(parts[::3], parts[1::3], parts[2::3]):
        value, spec = shown[int(number)]
        if value.tracing.finished or not type.endswith("[]") or value.dtype.kind not in "biufO":
            text = text + f"<{type}>{after}"
        elif re.fullmatch(r"[+ ]?\d*(\.\d+)?[efgd]", spec):
            text = text + np.strings.mod(f"%{spec}", value) + after
        else:
            text = text + value.astype(str) + after
    return text
