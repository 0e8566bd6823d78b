"""Bounds on the work that a few bytes of a file can ask of an importer.

Each import has a budget of steps and of bytes: a fixed allowance, and more for each byte of the model's
files. Whatever repeats or allocates by a number from a file spends from it first.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from asyncflow.errors import Location, UnsupportedError
from asyncflow.frontend.trace.locations import current_location, located
from asyncflow.passes.inline import MAX_INLINED_OPS
from asyncflow.scopes import setting

# Of one node's results, or the taps of a window.
MAX_COUNT = 2**16
# Of a vector of sizes or axes that is known only at run time: each element becomes an op.
MAX_ELEMENTS = 4096

# A step is about the work of converting a node, or of recording an op.
FREE_STEPS = 100_000
STEPS_PER_BYTE = 1
# How many operands, or numbers in a list, take a step to go through.
ITEMS_PER_STEP = 16

FREE_BYTES = 2**28
# Enough to unpack 2-bit weights into floats, with every array on the way.
BYTES_PER_BYTE = 128


class _OverBudget(Exception):
    """Not an `Error`, which importers catch in order to try again in another way."""


@dataclass
class _Budget:
    file_bytes: int = 0
    steps: int = 0
    items: int = 0
    needed_bytes: int = 0
    # Folding has an allowance of its own, so that it never takes what something else needs.
    folded_bytes: int = 0
    # By device and inode, as one file may have many names.
    files: set[tuple[int, int]] = field(default_factory=set)

    @property
    def byte_limit(self) -> int:
        return FREE_BYTES + BYTES_PER_BYTE * self.file_bytes


_BUDGET: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def budgeted(path: Path, size: int = 0) -> Iterator[None]:
    """One import. `size` is that of a model which is in no file."""
    try:
        # An op that belongs to no node would otherwise record the path of the caller's own source.
        with setting(_BUDGET, _Budget(size)), located(Location(path.name)):
            yield
    except _OverBudget as error:
        raise UnsupportedError(f"{path}: {error}") from None
    except MemoryError as error:
        raise UnsupportedError(
            f"{path}: there isn't enough memory to load it; give the process more"
        ) from error
    except RecursionError:
        raise UnsupportedError(
            f"{path}: its nodes are nested too deeply; export it with its constants folded"
        ) from None


def counted_already() -> AbstractContextManager[None]:
    """For making again what has been paid for and dropped."""
    return setting(_BUDGET, None)


def count_file(path: Path) -> None:
    """Adds one of the model's files to its size. One that is missing is reported when it is read."""
    if (budget := _BUDGET.get()) is not None:
        with suppress(OSError):
            status = path.stat()
            if (status.st_dev, status.st_ino) not in budget.files:
                budget.files.add((status.st_dev, status.st_ino))
                budget.file_bytes += status.st_size


def spend_steps(steps: int = 1, items: int = 0) -> None:
    if (budget := _BUDGET.get()) is not None:
        budget.steps += steps
        budget.items += items
        limit = FREE_STEPS + STEPS_PER_BYTE * budget.file_bytes
        if budget.steps + budget.items // ITEMS_PER_STEP > limit or budget.steps > MAX_INLINED_OPS:
            raise _refusal(
                f"with calls inlined, it takes over {min(limit, MAX_INLINED_OPS)} steps to convert",
                budget,
                "Export it with loops in place of repeated calls, and with a shape for each input",
            )


def spend_bytes(count: int, what: str) -> None:
    """Comes before making something that the model can't load without."""
    if (budget := _BUDGET.get()) is not None:
        budget.needed_bytes += max(count, 0)
        if budget.needed_bytes > budget.byte_limit:
            raise _refusal(
                f"{what} takes {count} bytes, which brings its constants to over {budget.byte_limit}",
                budget,
                "If the size is meant, export the model with its constants stored in full",
            )


def affords_folding(count: int) -> bool:
    """Whether bytes can be spared for something that could also wait until the model runs. Spends them."""
    if (budget := _BUDGET.get()) is not None:
        if budget.folded_bytes + count > budget.byte_limit:
            return False
        budget.folded_bytes += count
    return True


def _refusal(cause: str, budget: _Budget, remedy: str) -> _OverBudget:
    location = current_location()
    node = location and (location.name or (location.line and f"line {location.line}"))
    place = f"at {node}, " if node else ""
    return _OverBudget(f"{place}{cause}, the limit for a model of {budget.file_bytes} bytes. {remedy}")


def bounded(count: int, what: str, limit: int = MAX_COUNT) -> int:
    """A number from the file that sizes the importer's own work. A damaged file may hold any."""
    if not 0 <= count <= limit:
        raise ValueError(f"{what} is {count}, and must be from 0 to {limit}")
    return count
