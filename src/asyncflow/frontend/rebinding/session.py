"""The stand-ins made during one trace, and what the function assigned through them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from asyncflow.frontend.locations import trace_error
from asyncflow.frontend.tracer import Tracer


class Session:
    def __init__(self, package: str) -> None:
        # The traced function's own package, which is the user's code even if it is installed.
        self.package = package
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

    def remember(self, real: Any, stand_in: Any) -> Any:
        self.stand_ins[id(real)] = real, stand_in
        self.originals[id(stand_in)] = stand_in, real
        if stand_in is not real:
            self.originals.pop(id(real), None)
        return stand_in

    def at_end(self, action: Callable[[], None]) -> None:
        self.endings.callback(action)


SESSION: ContextVar[Session | None] = ContextVar("rebinding", default=None)


@contextmanager
def rebinding(function: Any) -> Iterator[None]:
    """Inside, `rebound` makes stand-ins. On leaving, what was assigned to them reaches the real objects."""
    if SESSION.get() is not None:
        yield
        return
    session = Session(str(getattr(function, "__module__", "")).partition(".")[0])
    token = SESSION.set(session)
    try:
        with session.endings:
            yield
    finally:
        SESSION.reset(token)


def original(x: Any) -> Any:
    """What a stand-in stands for. Tracers stay as they are."""
    session = SESSION.get()
    if session is not None and id(x) in session.originals and not isinstance(x, Tracer):
        return session.originals[id(x)][1]
    return x


def originals(x: Any) -> Any:
    """`original`, also of the items of an argument such as a list of dtypes."""
    return type(x)(map(originals, x)) if type(x) in (list, tuple) else original(x)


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


def carried_state(name: str) -> Exception:
    return trace_error(
        f"'{name}' carries a traced value from one call to the next, but Python runs only while tracing. "
        "Keep it in an af.Variable, or pass it in and return it"
    )
