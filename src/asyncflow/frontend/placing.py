"""`af.device`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from asyncflow.backends.names import full_name
from asyncflow.frontend.trace.recording import DEVICE, current_tracing, trace_error
from asyncflow.scopes import setting


@contextmanager
def device(name: str) -> Iterator[None]:
    """Places the ops traced inside the block on a device, and those of the functions that they call."""
    name = full_name(name)
    if current_tracing() is None:
        raise trace_error(
            f"af.device places ops inside an @af.function. For a whole function, pass device={name!r} "
            "to @af.function or af.load"
        )
    with placed_on(name):
        yield


def placed_on(name: str | None) -> AbstractContextManager[None]:
    """`device`, for a name that needs no check. None leaves the choice to whatever calls the function."""
    return setting(DEVICE, name)
