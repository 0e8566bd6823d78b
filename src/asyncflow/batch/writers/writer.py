"""What every writer does. It is given tables of one schema, and a stream that may be unable to seek."""

from abc import ABC, abstractmethod
from typing import Any


class Writer(ABC):
    """Its constructor raises `Error` for a schema that the format can't hold."""

    # How many cells it has changed, so that a spreadsheet doesn't run them.
    escaped = 0

    @abstractmethod
    def write(self, table: Any) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Lets go of what it holds, finished or not."""
