"""The stand-ins made during one trace, and what the function assigned through them."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any

from asyncflow.frontend.numpy.calls import TracedRange
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, python_class
from asyncflow.scopes import setting


class Session:
    def __init__(self, package: str, is_rehearsal: bool) -> None:
        # The traced function's own package, which is the user's code even if it is installed.
        self.package = package
        # A rehearsal leaves the user's objects as it found them.
        self.is_rehearsal = is_rehearsal
        # Each by id, with the object whose id it is kept alive.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        self.originals: dict[int, tuple[Any, Any]] = {}
        # The stand-in for each module's globals, by their id.
        self.scopes: dict[int, dict[str, Any]] = {}
        # Objects that the function made itself, and so may keep anything in.
        self.made: dict[int, Any] = {}
        # The attributes and globals that were read before the function assigned to them.
        self.read: set[tuple[int, str]] = set()
        self.written: set[tuple[int, str]] = set()
        self.endings = ExitStack()
        # Why running the function again might do something else; and how to take its assignments back.
        self.doubts: list[str] = []
        self.undo = ExitStack()
        # The user's functions that it reached.
        self.codes: list[CodeType] = []

    def remember(self, real: Any, stand_in: Any) -> Any:
        self.stand_ins[id(real)] = real, stand_in
        self.originals[id(stand_in)] = stand_in, real
        if stand_in is not real:
            self.originals.pop(id(real), None)
        return stand_in

    def at_end(self, action: Callable[[], None]) -> None:
        self.endings.callback(action)

    def changed(self, what: str, undo: Callable[[], Any]) -> None:
        self.doubts.append(f"changes {what} outside itself")
        self.undo.callback(undo)


SESSION: ContextVar[Session | None] = ContextVar("rebinding", default=None)


@contextmanager
def rebinding(function: Any, is_rehearsal: bool = False) -> Iterator[Session]:
    """Inside, `rebound` makes stand-ins. On leaving, what was assigned to them reaches the real objects."""
    if (session := SESSION.get()) is not None:
        yield session
        return
    session = Session(str(getattr(function, "__module__", "")).partition(".")[0], is_rehearsal)
    seeds = _random_states()
    try:
        with setting(SESSION, session), session.endings:
            yield session
    finally:
        if is_rehearsal:
            session.undo.close()
    if any(before != now for before, now in zip(seeds, _random_states())):
        session.doubts.append("draws random numbers")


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


def originals(x: Any) -> Any:
    """`original`, also of the items of an argument such as a list of dtypes."""
    return type(x)(map(originals, x)) if type(x) in (list, tuple) else original(x)


def class_of(x: Any) -> type:
    """The class that a value would have if the function weren't being traced."""
    if isinstance(x, Tracer):
        return python_class(x)
    kind: type = range if type(x) is TracedRange else original(type(original(x)))
    return kind


def settled(x: Any) -> Any:
    """What to leave in the user's own objects: no stand-in, and a real array for a known tracer."""
    session = SESSION.get()
    if session is not None and id(x) in session.originals:
        return session.originals[id(x)][1]
    if type(x) is tuple:
        return tuple(map(settled, x))
    return x.known if isinstance(x, Tracer) and x.known is not None else x


def is_traced(x: Any) -> bool:
    return any(map(is_traced, x)) if type(x) is tuple else isinstance(x, Tracer) and x.known is None


def replaces_number(now: Any, before: Any) -> bool:
    """Whether a traced value has taken the place of a known one, as in `total += x`."""
    return is_traced(now) and isinstance(before, Tracer | int | float) and not is_traced(before)


def carried_state(name: str) -> Exception:
    return trace_error(
        f"'{name}' carries a traced value from one call to the next, but Python runs only while tracing. "
        "Keep it in an af.Variable, or pass it in and return it"
    )
