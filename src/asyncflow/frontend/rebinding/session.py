"""The stand-ins made during one run of a function, and what it read and assigned through them."""

import random
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from types import CodeType
from typing import Any, Protocol

import numpy as np

from asyncflow.frontend.outside.reads import Path, Reads, Treatment, attribute
from asyncflow.frontend.outside.states import CACHED_FUNCTION, IS_HEAP_TYPE, note_state
from asyncflow.frontend.outside.watch import Watch
from asyncflow.frontend.trace import texts
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Tracer, possible_classes
from asyncflow.frontend.varying.lists import TracedList
from asyncflow.frontend.varying.ranges import TracedRange
from asyncflow.frontend.varying.sets import TracedSet
from asyncflow.ir import Array, Value
from asyncflow.scopes import setting


class Converter(Protocol):
    """Gives the user's functions other code; see `frontend/flow`."""

    # The globals that such code needs.
    names: Mapping[str, Any]
    arguments: list[Any]

    def converted(self, code: CodeType) -> CodeType: ...


class Session:
    def __init__(
        self,
        function: Any,
        tracing: Tracing,
        treatment: Treatment,
        is_rehearsal: bool = False,
        converter: Converter | None = None,
    ) -> None:
        self.converter = converter
        # The traced function's own package, which is the user's code even if it is installed.
        self.package = str(getattr(function, "__module__", "")).partition(".")[0]
        self.tracing = tracing
        # A rehearsal leaves the user's objects as it found them, and gets unknowns from clocks and files.
        self.is_rehearsal = is_rehearsal
        # Each by id, with the object whose id it is kept alive.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        self.originals: dict[int, tuple[Any, Any]] = {}
        # The stand-in for each module's globals, by their id.
        self.scopes: dict[int, dict[str, Any]] = {}
        # Objects that the function made itself, and so may keep anything in.
        self.made: dict[int, Any] = {}
        # Objects that hold too many others for their state to be noted.
        self.vast: dict[int, Any] = {}
        # The tracers that a package has got a copy of, each with that copy and what it held.
        self.lent: dict[int, tuple[Tracer, Array, Array]] = {}
        self.reads = Reads(treatment)
        self.watch = Watch(self.reads)
        # What it assigned to, by the owner's id and the key; and the containers that it changed.
        self.written: set[tuple[int, Hashable]] = set()
        self.touched: set[int] = set()
        # Counts its assignments to outside attributes and items. The rest can only be found by looking: each
        # probe gives what some outside place holds now, and comes with what that held at first.
        self.assignments = 0
        self.probes: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        # The places that it read and left changed.
        self.carried: set[Path] = set()
        self.endings = ExitStack()
        # Why running the function again might do something else; and how to take its assignments back.
        self.doubts: list[str] = []
        self.undo = ExitStack()
        # The user's functions that it reached.
        self.codes: list[CodeType] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside, `rebound` makes stand-ins. On leaving, what was assigned reaches the real objects."""
        seeds = _random_states()
        try:
            with setting(SESSION, self), self.endings, self.watch.active():
                yield
            self.watch.library_globals.note(self.reads)
            self.carried = {
                read.path
                for read in (self.reads.changed() if self.written or self.touched else ())
                if id(read.owner) in self.touched or (id(read.owner), read.key) in self.written
            }
        finally:
            if self.is_rehearsal:
                self.undo.close()
        self.doubts += self.watch.unsteady or ["uses a clock"] * self.watch.saw_clock
        if any(before != now for before, now in zip(seeds, _random_states())):
            self.doubts.append("draws random numbers")

    def remember(self, real: Any, stand_in: Any) -> Any:
        self.stand_ins[id(real)] = real, stand_in
        self.originals[id(stand_in)] = stand_in, real
        if stand_in is not real:
            self.originals.pop(id(real), None)
        return stand_in

    def is_own_cache(self, x: Any) -> bool:
        """Whether the function has wrapped something in `functools.cache` during this run."""
        scope = getattr(x.__wrapped__, "__globals__", None) if type(x) is CACHED_FUNCTION else None
        return scope is not None and any(scope is each for each in self.scopes.values())

    def probe(self, look: Callable[[], list[Any]]) -> None:
        if self.converter is not None:
            self.probes.append((look, look()))

    def at_end(self, action: Callable[[], None]) -> None:
        self.endings.callback(action)

    def changed(self, what: str, undo: Callable[[], Any]) -> None:
        self.doubts.append(f"changes {what} outside itself")
        self.undo.callback(undo)

    @cached_property
    def from_inputs_alone(self) -> set[Value]:
        """Once the run is over: the values that would be known, were it not for its inputs from outside."""
        inputs = {each.parameter for each in self.reads.inputs}
        found, others = set(inputs), set(self.tracing.builder.parameters) - inputs
        for op in self.tracing.builder.ops if inputs else ():
            if not others.isdisjoint(op.operands):
                others.update(op.results)
            elif not found.isdisjoint(op.operands):
                found.update(op.results)
        return found


SESSION: ContextVar[Session | None] = ContextVar("rebinding", default=None)


def _random_states() -> list[Any]:
    """Of the global generators, which a library may draw from unseen."""
    if "numpy.random" not in sys.modules:
        return [random.getstate()]
    _, key, *position = sys.modules["numpy.random"].get_state(legacy=False).values()
    return [random.getstate(), position, [bytes(x) if getattr(x, "ndim", 0) else x for x in key.values()]]


def original(x: Any) -> Any:
    """What a stand-in stands for. Tracers stay as they are."""
    session = SESSION.get()
    if session is not None and id(x) in session.originals and not isinstance(x, Tracer):
        return session.originals[id(x)][1]
    return x


def originals(x: Any, handed: list[Any] | None = None) -> Any:
    """`original`, also of the items of an argument such as a list of dtypes, for code that isn't rebound.

    The objects from outside among them go to `handed`; by default, their whole state counts as read.
    """
    if type(x) in (list, tuple):
        return type(x)(originals(item, handed) for item in x)
    real, session = original(x), SESSION.get()
    if real is not x and session is not None and id(real) not in session.made:
        note_state(session.reads, [real]) if handed is None else handed.append(real)
    return real


def class_of(x: Any) -> type:
    """The class that a value would have if the function weren't being traced."""
    if isinstance(x, Tracer):
        kind, *others = possible_classes(x)
        if others:
            raise unknown_class()
        return kind
    if type(x) in (TracedList, TracedSet):
        return type(x.items)
    note_class(x)
    return range if type(x) is TracedRange else original(type(original(x)))


def note_class(x: Any) -> None:
    """For code that goes by the class of an object from outside, as `__class__` can be assigned."""
    real, session = original(x), SESSION.get()
    may_change = real is not x and type(real).__flags__ & IS_HEAP_TYPE and not isinstance(real, type)
    if may_change and session is not None and id(real) not in session.made:
        session.reads.note(attribute, real, "__class__", real.__class__)


def unknown_class() -> Exception:
    return trace_error(
        "this number's class may depend on which way a traced branch or loop went. Give each variable one "
        "class on every path, as in `total = 0.0`"
    )


def unbound(x: Any) -> Any:
    """No stand-in, and a real array for a known tracer."""
    session = SESSION.get()
    if session is not None and id(x) in session.originals:
        return session.originals[id(x)][1]
    if type(x) is tuple:
        return tuple(map(unbound, x))
    return x.known if isinstance(x, Tracer) and x.known is not None else x


def settled(x: Any) -> Any:
    """What to leave in the user's own objects when the run is over."""
    x, session = unbound(x), SESSION.get()
    texts.logged([x])
    if session is not None and isinstance(x, Tracer) and x.held in session.from_inputs_alone:
        raise trace_error("this keeps something that is computed from an outside array on each call")
    return x


def is_traced(x: Any) -> bool:
    return any(map(is_traced, x)) if type(x) is tuple else isinstance(x, Tracer) and x.known is None


def replaces_number(now: Any, before: Any) -> bool:
    """Whether a traced value has taken the place of a known one, as in `total += x`."""
    before = unbound(before)
    return is_traced(unbound(now)) and isinstance(before, int | float | np.ndarray | np.generic)


def carried_state(name: str) -> Exception:
    return trace_error(
        f"'{name}' carries a traced value from one call to the next, but Python runs only while tracing. "
        "Keep it in an af.Variable, or pass it in and return it"
    )
