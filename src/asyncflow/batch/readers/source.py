"""What every reader gives: a surveyed file, and batches of its rows."""

from __future__ import annotations

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from asyncflow.batch.readers.records import Records
from asyncflow.batch.storage import Place, Status
from asyncflow.batch.values.numerals import Numerals
from asyncflow.errors import Error
from asyncflow.ir import Array

# A pyarrow array, or a list of JSON values, which needn't all have one type.
Column: TypeAlias = Any
# Parsing is put off until this is called, so that it needn't be done on the one thread that reads.
Unparsed: TypeAlias = Callable[[], "Rows"]
Run = TypeVar("Run", Records, Any)


@dataclass(frozen=True)
class ReadOptions:
    """What the user says of the files. Whatever is None is worked out from each file, but the encoding."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    footer_rows: int | None = None

    def __post_init__(self) -> None:
        if self.quote not in (None, "none") and not (_is_mark(self.quote) and self.quote not in " \t,;|"):
            raise Error(f"--quote must be one ASCII character or the word none, not {self.quote!r}")
        if self.delimiter is not None and not (
            _is_mark(self.delimiter) and self.delimiter != self.quote_mark
        ):
            raise Error(f"--delimiter must be one ASCII character or the word tab, not {self.delimiter!r}")
        if self.decimal not in (None, ".", ","):
            raise Error(f"--decimal must be . or , and not {self.decimal!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise Error(f"there is no encoding {self.encoding!r}. Try cp1252, utf-16 or shift_jis") from None

    @property
    def quote_mark(self) -> str:
        return "" if self.quote == "none" else self.quote or '"'

    @property
    def codec(self) -> str:
        return codecs.lookup(self.encoding or "utf-8").name.removesuffix("-sig")


def _is_mark(text: str | None) -> bool:
    return isinstance(text, str) and len(text) == 1 and text.isascii() and text not in "\r\n\0"


class DeltaLayout(NamedTuple):
    """What a Delta table's log says of one of its files."""

    # The table's columns now. The file may lack some, or have them under other names.
    schema: Any
    # The rows that are deleted, in order.
    deleted: Array
    # It stands for a table that has no file.
    empty: bool = False


class DataFile(NamedTuple):
    place: Place
    # When it was found.
    status: Status
    # Columns that have one value in all its rows.
    partition: Mapping[str, Any]
    delta: DeltaLayout | None = None


class Needs(NamedTuple):
    """The columns that a job reads of a file."""

    columns: Sequence[str]
    kept: Collection[str]
    # Those that feed nothing but numbers, and an Arrow type that their text may be read as.
    numeric: Mapping[str, Any]


@dataclass
class Rows:
    """Consecutive rows of a file. A malformed one is in `problems`, and its values mean nothing."""

    # A record batch.
    table: Any
    problems: dict[int, str] = field(default_factory=dict)
    records: Records | None = None
    # JSON values that no Arrow array need hold, and which rows lack the key.
    loose: Mapping[str, list[Any]] = field(default_factory=dict)
    absent: Mapping[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __getitem__(self, rows: slice) -> Rows:
        return Rows(
            self.table[rows],
            {
                at - rows.start: problem
                for at, problem in self.problems.items()
                if rows.start <= at < rows.stop
            },
            self.records and self.records[rows],
            {name: values[rows] for name, values in self.loose.items()},
            {name: mask[rows] for name, mask in self.absent.items()},
        )

    def column(self, name: str) -> Column:
        return self.loose[name] if name in self.loose else self.table.column(name)

    def line(self, at: int) -> int | None:
        return None if self.records is None else int(self.records.lines[at])


class Source(ABC):
    """A file whose layout and number of rows are known. It holds nothing open, and pickles."""

    name: str
    rows: int
    # Its columns; and those with the fields inside them.
    names: Sequence[str]
    paths: Sequence[str]
    # About how many bytes come before each of some rows, the first and the one past the last among them.
    sizes: tuple[Sequence[int], Sequence[int]]
    # What may be wrong, if a column is missing.
    hint = ""
    numerals = Numerals()
    # Every cell is text, and an empty one is a null.
    is_untyped = False

    @abstractmethod
    def choose(self, needs: Needs) -> Mapping[str, Any]:
        """Settles which columns are read, and gives the types of the kept ones."""

    @abstractmethod
    def read(self, start: int, stops: Iterable[int]) -> Generator[Unparsed, None, None]:
        """The rows from `start` to the first stop, then those from there to the next, and so on."""

    def origin(self, row: int) -> tuple[str, int]:
        """A row's file, and its number there, from 1."""
        return self.name, row + 1


def recut(
    runs: Iterable[Run], at: int, start: int, stops: Iterable[int], join: Callable[[list[Run]], Run]
) -> Iterator[Run]:
    """Runs of rows of any lengths, which begin at row `at`, as those asked for. It ends if they do."""
    unread = iter(runs)
    run: Any = ()
    for stop in stops:
        held = []
        while start < stop:
            while at + len(run) <= start:
                at, run = at + len(run), next(unread, None)
                if run is None:
                    return
            held.append(run[start - at : min(stop - at, len(run))])
            start += len(held[-1])
        yield held[0] if len(held) == 1 else join(held)


def batch_of(columns: Mapping[str, Any], count: int) -> Any:
    """A record batch, which has its rows even if it has no column."""
    if columns:
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    return pa.RecordBatch.from_arrays([pa.nulls(count)], ["none"]).select([])


def printable(text: str) -> str:
    """With escapes for the bytes that weren't text."""
    return text.encode("utf-8", "backslashreplace").decode()
