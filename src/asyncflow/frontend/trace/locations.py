"""Where in the user's code, or in a model, tracing has got to; and the errors that name that place."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from types import FrameType

import numpy as np

from asyncflow.errors import Location, TraceError
from asyncflow.scopes import setting

LIBRARY_FOLDERS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}")
STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen")
# The global that marks a frame as running a rebound copy of a function; and whether that is the user's.
REBOUND = "__asyncflow_is_users__"
# Among such a frame's built-ins: gives a value's class as that code sees it.
CLASS_OF = "__asyncflow_class_of__"

_LOCATION: ContextVar[Location | None] = ContextVar("location", default=None)
_RAISED: ContextVar[list[TraceError] | None] = ContextVar("raised", default=None)


class MissingAttribute(TraceError, AttributeError):
    pass


class NeedsConversion(TraceError):
    """Python wants a value, which it may not once the source is converted; see `frontend/flow`."""


class Unhashable(NeedsConversion, TypeError):
    pass


class NeedsLooks(TraceError):
    """The answer depends on how an array lies in memory, or on whether two arguments are one array."""


def located(location: Location | None) -> AbstractContextManager[None]:
    """Attributes the ops recorded inside to a node of a model, not to a line of Python."""
    return setting(_LOCATION, location)


def current_location() -> Location | None:
    """The innermost line of the user's own code."""
    if (location := _LOCATION.get()) is not None:
        return location
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (frame.f_code.co_filename.startswith(LIBRARY_FOLDERS) or _is_borrowed(frame)):
        frame = frame.f_back
    return None if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def traced_line() -> Location | None:
    """The innermost line of the function being traced or its helpers, and not of a package that it calls."""
    frames = (each for each in traceback.walk_stack(sys._getframe()) if each[0].f_globals.get(REBOUND))
    return next((Location(frame.f_code.co_filename, line) for frame, line in frames), None)


def _is_borrowed(frame: FrameType) -> bool:
    return not frame.f_globals.get(REBOUND, not is_standard(frame.f_code.co_filename))


def is_installed(file: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.split(os.sep)))


@lru_cache(maxsize=4096)
def is_standard(file: str) -> bool:
    return file.startswith(STANDARD_LIBRARY) and not is_installed(file)


@lru_cache(maxsize=4096)
def is_users_file(file: str) -> bool:
    return not (is_standard(file) or is_installed(file) or file.startswith(LIBRARY_FOLDERS))


@lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    return is_installed(file) and not file.startswith(LIBRARY_FOLDERS)


def trace_error(message: str, kind: type[TraceError] = TraceError) -> TraceError:
    location = current_location()
    error = kind(f"{location}: {message}" if location else message)
    if (raised := _RAISED.get()) is not None:
        raised.append(error)
    return error


@contextmanager
def uncatchable_errors() -> Iterator[None]:
    """Raises again a TraceError that traced code catches: with NumPy, its `except` would not have run."""
    raised: list[TraceError] = []
    outer = _RAISED.get()
    try:
        with setting(_RAISED, raised):
            yield
    except TraceError as error:
        if outer is not None:
            outer.append(error)
        raise
    except Exception as error:
        # NumPy and other libraries replace the tracer's own complaint with one that doesn't help.
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__ from None
        _raise_if_caught(raised)
        raise
    else:
        _raise_if_caught(raised)


def _raise_if_caught(raised: list[TraceError]) -> None:
    for error in raised:
        # A traceback begins at the frame that caught it.
        if error.__traceback__ is not None and REBOUND in error.__traceback__.tb_frame.f_globals:
            raise error from None
