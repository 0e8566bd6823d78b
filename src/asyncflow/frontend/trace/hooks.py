"""Takes the profiling hook of `outside/watch.py` away from code that it would only slow down."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

HOOK: ContextVar[Any] = ContextVar("hook", default=None)


def is_hooked() -> bool:
    return sys.getprofile() is HOOK.get() is not None


def unhooked(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if not is_hooked():
        return function(*args, **kwargs)
    sys.setprofile(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(HOOK.get())


def hooked(function: Callable[[], T]) -> T:
    """For the user's code, when it is called from `unhooked` code."""
    hook = HOOK.get()
    if hook is None or sys.getprofile() is not None:
        return function()
    sys.setprofile(hook)
    try:
        return function()
    finally:
        sys.setprofile(None)
