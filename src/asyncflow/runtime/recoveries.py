"""What `af.recover` does with a failure: it hides none, and lets mistakes in the code through."""

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from asyncflow.errors import Error, OpError
from asyncflow.runtime.waiting.kernel_strings import MixedStrings
from asyncflow.scopes import setting

Observer = Callable[[Error], None]

# No store's bad day causes these, so a default would stand in on every call for ever.
_MISTAKES = (NameError, ImportError, MixedStrings)

_OBSERVERS: ContextVar[tuple[Observer, ...]] = ContextVar("observers of recoveries", default=())


def observing_recoveries(observer: Observer) -> AbstractContextManager[None]:
    """Tells `observer` of each failure that gets a default, in the calls made inside the block."""
    return setting(_OBSERVERS, (*_OBSERVERS.get(), observer))


class Recoveries:
    """One `af.recover` of one function, and the kinds of failure that it has logged."""

    def __init__(self) -> None:
        self._logged: set[tuple[Any, ...]] = set()

    def accepts(self, error: Error) -> bool:
        """Whether the default replaces this failure. If so, it is reported, once however far it spread."""
        if is_mistake(error):
            return False
        if not vars(error).get("_is_recovered"):
            vars(error)["_is_recovered"] = True
            self._log_if_new(error)
            for observer in _OBSERVERS.get():
                observer(error)
        return True

    def _log_if_new(self, error: Error) -> None:
        cause = error.__cause__ or error
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(cause.__traceback__)]
        kind = getattr(error, "op", None), type(cause), *lines[-1:]
        if kind not in self._logged:
            import logging  # It adds to every start-up otherwise.

            self._logged.add(kind)
            # As text, since a handler that keeps its records would keep the call's arrays too.
            details = "".join(traceback.format_exception(cause)).rstrip()
            message = "af.recover gave its default, and won't log this kind of failure again: %s\n%s"
            logging.getLogger("asyncflow.runtime").warning(message, str(error), details)


def is_mistake(error: BaseException | None) -> bool:
    if isinstance(error, OpError):
        return is_mistake(error.__cause__)
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_mistake, error.exceptions))
    return isinstance(error, _MISTAKES)
