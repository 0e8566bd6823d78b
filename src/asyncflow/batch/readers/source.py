"""What every reader gives: a surveyed file, and batches of its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyarrow as pa

from asyncflow.batch.cells import json_records
from asyncflow.batch.numerals import Numerals
from asyncflow.batch.outcomes import Reject
from asyncflow.batch.selection import Selection
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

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
    header_line: int | None = None
    footer_rows: int | None = None

    def __post_init__(self) -> None:
        mark = self.delimiter
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in '"\r\n'):
            raise Error(f"--delimiter must be one ASCII character or the word tab, not {mark!r}")
        if self.decimal not in (None, ".", ","):
            raise Error(f"--decimal must be . or , and not {self.decimal!r}")


@dataclass
class Rows:
    """Consecutive rows of a file. A malformed one is in `problems`, and null in every column."""

    count: int
    columns: Mapping[str, Column]
    # Arrays, by their names in the output.
    kept: Mapping[str, Any]
    problems: dict[int, str] = field(default_factory=dict)
    lines: Sequence[int] | None = None
    texts: Sequence[str] | None = None

    def line(self, at: int) -> int | None:
        return None if self.lines is None else self.lines[at]

    def reject(self, at: int, row: int, reason: str) -> Reject:
        text = self._as_json(at) if self.texts is None else self.texts[at].rstrip("\r\n")
        return Reject(row, printable(reason), self.line(at), printable(text[:MAX_REJECT_TEXT]))

    def _as_json(self, at: int) -> str:
        """Kept columns come first, so that an id isn't what a long row loses."""
        names = dict.fromkeys([*self.kept, *self.columns])
        columns = {name: self.kept[name] if name in self.kept else self.columns[name] for name in names}
        return str(json_records({name: column[at : at + 1] for name, column in columns.items()})[0].as_py())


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
    def read(self, start: int, stop: int, size: int) -> Generator[Rows, None, None]:
        """These rows, `size` at a time."""
