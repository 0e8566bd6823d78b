"""What every reader gives: a surveyed file, and batches of its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyarrow as pa

from asyncflow.batch.numerals import Numerals
from asyncflow.batch.outcomes import Reject
from asyncflow.batch.selection import Selection
from asyncflow.batch.storage import Place

# A pyarrow array, or a list of JSON values, which needn't all have one type.
Column: TypeAlias = Any

MAX_REJECT_TEXT = 10_000


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of the files. Whatever is None is worked out from each file."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    footer_rows: int | None = None


@dataclass
class Rows:
    """Consecutive rows of a file. A malformed one is in `problems`, and null in every column."""

    start: int
    count: int
    columns: Mapping[str, Column]
    # Arrays, by their names in the output.
    kept: Mapping[str, Any]
    problems: dict[int, str] = field(default_factory=dict)
    lines: Sequence[int] | None = None
    texts: Sequence[str] | None = None

    def reject(self, at: int, reason: str) -> Reject:
        if self.lines is None or self.texts is None:
            return Reject(self.start + at, printable(reason))
        text = self.texts[at].rstrip("\r\n")[:MAX_REJECT_TEXT]
        return Reject(self.start + at, printable(reason), self.lines[at], printable(text))


def printable(text: str) -> str:
    """With escapes for the bytes that weren't text."""
    return text.encode("utf-8", "backslashreplace").decode()


class Source(ABC):
    """A file whose layout and number of rows are known. It holds nothing open, and pickles."""

    file: Place
    rows: int
    selection: Selection
    kept_types: Mapping[str, pa.DataType]
    numerals = Numerals()

    @abstractmethod
    def read(self, start: int, stop: int, size: int) -> Iterator[Rows]:
        """These rows, `size` at a time."""
