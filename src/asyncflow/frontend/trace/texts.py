"""Follows the text of a traced value, which is only a description.

`f"{k}"` has to work, for logs and messages. But nothing can hook the string that it goes into, and as a key
it would quietly miss. So each description names its line, and must be seen to arrive at a log.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

from asyncflow.errors import Location, TraceError
from asyncflow.frontend.trace.locations import REBOUND
from asyncflow.scopes import setting

# How a value without contents begins as text.
PLACEHOLDER = "<traced "
_LINE = re.compile(r"<traced [^>]* at line (\d+)>")

# These modules make text for their callers.
_FORMATTERS = (
    "json",
    "string",
    "collections",
    "dataclasses",
    "reprlib",
    "asyncflow.frontend.rebinding.proxies",
)
# By line, the code that made a description which no log has had yet.
_UNLOGGED: ContextVar[dict[int, CodeType] | None] = ContextVar("unlogged", default=None)
# Where a `raise` may want the values in its message: each one that has been described, with its format.
SHOWN: ContextVar[list[tuple[Any, str]] | None] = ContextVar("shown", default=None)
NUMBERED = re.compile(r"<traced ([^>]*) #(\d+) at line \d+>")


def described(what: Any, asker: FrameType, value: Any = None, spec: str = "") -> str:
    unlogged = _UNLOGGED.get()
    while asker.f_back and _only_formats(asker):
        asker = asker.f_back
    if unlogged is None or not asker.f_globals.get(REBOUND):
        return f"{PLACEHOLDER}{what}>"
    unlogged[asker.f_lineno] = asker.f_code
    if value is not None and (shown := SHOWN.get()) is not None:
        what = f"{what} #{len(shown)}"
        shown.append((value, spec))
    return f"{PLACEHOLDER}{what} at line {asker.f_lineno}>"


def _only_formats(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_qualname.startswith("__create_fn__")  # A dataclass's `__repr__`.
    return is_generated or str(frame.f_globals.get("__name__")).startswith(_FORMATTERS)


def logged(values: Iterable[Any]) -> None:
    if unlogged := _UNLOGGED.get():
        for value in values:
            if type(value) is str:
                for line in _LINE.findall(value):
                    unlogged.pop(int(line), None)
            elif type(value) in (tuple, list, dict):
                logged(x for x in (value.values() if type(value) is dict else value) if type(x) is not list)


def logged_by(frame: FrameType) -> None:
    """For a write to a file, whose argument can't be seen."""
    logged(frame.f_locals.values())
    if unlogged := _UNLOGGED.get():
        unlogged.pop(frame.f_lineno, None)


@contextmanager
def only_for_logs() -> Iterator[None]:
    unlogged: dict[int, CodeType] = {}
    with setting(_UNLOGGED, unlogged):
        try:
            yield
        except KeyError as error:
            if PLACEHOLDER not in str(error) or not unlogged:
                raise
    for line, code in unlogged.items():
        raise TraceError(
            f"{Location(code.co_filename, line)}: this makes text of a value that isn't known until the "
            "function runs, and not for print, logging or af.check. Use af.Table, or .astype(str) and "
            "np.strings; or name the argument in @af.function(static=...)"
        )
