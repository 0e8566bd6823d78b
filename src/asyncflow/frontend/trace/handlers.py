"""`try` and `except` in traced code, which run while tracing and so see none of a call's failures.

A code object's exception table says whether a frame is under an `except`. The lines of ops recorded there are
kept, so that a call which fails at one can say why nothing caught it. And an `except` must not hide a failure
that only a tracer caused, or the trace would take a path that NumPy doesn't: a hook notes each, to raise it.
"""

import dis
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

from asyncflow.errors import Error, Location, TraceError
from asyncflow.frontend.trace.locations import LIBRARY_FOLDERS, REBOUND, is_users_file
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.scopes import setting


@dataclass
class Handlers:
    """Of one run: the ops that were recorded under an `except`, and the tracer's failures that one hid."""

    lines: set[Location | None] = field(default_factory=set)
    hidden: list[BaseException] = field(default_factory=list)
    any_entered: bool = False


_HANDLERS: ContextVar[Handlers | None] = ContextVar("handlers", default=None)


@lru_cache(maxsize=4096)
def _protected(code: CodeType) -> tuple[range, ...]:
    """The stretches of a function from which an exception can come to an `except`."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    steps = list(dis.get_instructions(code)) if entries else []

    def catches(target: int, depth: int) -> bool:
        names = [step.opname for step in steps if step.offset >= target]
        ends = (name for name in names if name in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START", "RERAISE"))
        end = next(ends, None)
        if names[0] == "PUSH_EXC_INFO" and (names[1] == "POP_TOP" or end == "CHECK_EXC_MATCH"):
            return True
        if end == "WITH_EXCEPT_START" and "suppress" in code.co_names:
            return True
        # A `with` or a `finally` passes it on to whatever encloses that.
        outer = [each.target for each in entries if each.start <= target < each.end]
        return bool(outer) and depth < len(entries) and catches(outer[0], depth + 1)

    return tuple(range(each.start, each.end) for each in entries if catches(each.target, 0))


def _is_protected(frame: FrameType) -> bool:
    return any(frame.f_lasti in stretch for stretch in _protected(frame.f_code))


def is_under_except(location: Location | None = None) -> bool:
    """Whether the user's code would catch an exception from here. If so, `location` is remembered."""
    handlers = _HANDLERS.get()
    if handlers is None or not handlers.any_entered:
        return False
    if not any(
        frame.f_globals.get(REBOUND) and _is_protected(frame) for frame, _ in traceback.walk_stack(None)
    ):
        return False
    handlers.lines.add(location)
    return True


def enter(frame: FrameType) -> None:
    """Follows the exceptions of a call of the user's code, unless a debugger has that hook."""
    handlers = _HANDLERS.get()
    if handlers is None or not _protected(frame.f_code):
        return
    handlers.any_entered = True

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and _is_protected(frame) and _is_tracers_fault(argument[1], argument[2]):
            handlers.hidden.append(_refusal(argument[1], Location(frame.f_code.co_filename, frame.f_lineno)))
        return on_event

    if sys.gettrace() in (None, _follow_no_other):
        frame.f_trace, frame.f_trace_lines = on_event, False
        sys.settrace(_follow_no_other)


def _follow_no_other(frame: FrameType, event: str, argument: Any) -> None:
    return None


def _is_tracers_fault(error: BaseException, trail: Any) -> bool:
    """Whether code that the tracer has no hook in has rejected a stand-in, as it wouldn't an array."""
    if isinstance(error, Error) or not isinstance(error, Exception):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(trail)]
    if Tracer.__name__ in str(error) and not isinstance(error, AttributeError):
        return True
    if not frames or not _is_foreign(frames[-1]) or isinstance(error, StopIteration):
        return False
    # Only the calls since the user's last one: `contextlib` and its kin pass any exception through.
    inner = takewhile(_is_foreign, reversed(frames))
    return any(_holds_tracer(value) for frame in inner for value in frame.f_locals.values())


def _is_foreign(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (frame.f_globals.get(REBOUND) or is_users_file(file) or file.startswith(LIBRARY_FOLDERS))


def _holds_tracer(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return any(issubclass(type(item), Tracer) for item in items)


def _refusal(error: BaseException, location: Location) -> TraceError:
    refusal = TraceError(
        f"{location}: this gives a traced value to code that needs a real one ({type(error).__name__}: "
        f"{error!s:.200}). Use NumPy's own functions, or do that step in an @af.op"
    )
    refusal.__cause__ = error
    return refusal


@contextmanager
def following_exceptions() -> Iterator[Handlers]:
    handlers, before = Handlers(), sys.gettrace()
    try:
        with setting(_HANDLERS, handlers):
            yield handlers
    except Exception as error:
        if not isinstance(error, Error) and handlers.hidden:
            raise handlers.hidden[0] from error
        lines = [
            Location(frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get(REBOUND)
        ]
        if lines and _is_tracers_fault(error, error.__traceback__):
            raise _refusal(error, lines[-1]) from error
        raise
    finally:
        if before is None and sys.gettrace() is _follow_no_other:
            sys.settrace(None)
    if handlers.hidden:
        raise handlers.hidden[0]
