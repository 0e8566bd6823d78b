"""Where in the user's code, or in a model, tracing has got to."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

import numpy as np

from asyncflow.errors import Location, TraceError

LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), np.__file__))
_LOCATION: ContextVar[Location | None] = ContextVar("location", default=None)


@contextmanager
def located(location: Location | None) -> Iterator[None]:
    """Attributes the ops recorded inside to a node of a model, not to a line of Python."""
    token = _LOCATION.set(location)
    try:
        yield
    finally:
        _LOCATION.reset(token)


def current_location() -> Location | None:
    """The innermost line of the user's own code."""
    if (location := _LOCATION.get()) is not None:
        return location
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return None if frame is None else Location(frame.f_code.co_filename, frame.f_lineno)


def trace_error(message: str, kind: type[TraceError] = TraceError) -> TraceError:
    location = current_location()
    return kind(f"{location}: {message}" if location else message)
