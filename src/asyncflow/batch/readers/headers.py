"""Which row of a CSV file is its header, and so which character is its delimiter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from asyncflow.batch.inputs.selection import MissingColumn, Wanted
from asyncflow.batch.readers.dialect import Dialect
from asyncflow.batch.readers.records import Records
from asyncflow.batch.readers.text import Utf8
from asyncflow.errors import Error

MAX_TITLE_ROWS = 50


@dataclass(frozen=True)
class Candidate:
    """One of the first rows, as one delimiter splits it."""

    dialect: Dialect
    text: str
    line: int
    # Where the next line begins.
    end: int
    # How many rows come before it.
    above: int

    @cached_property
    def fields(self) -> list[str]:
        return self.dialect.fields(self.text)

    @cached_property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)

    @property
    def next_line(self) -> int:
        return self.line + len(self.text.encode("utf-8", "surrogateescape").splitlines())

    def dialect_of_table(self) -> Dialect:
        later = [name for name in self.fields[1:] if name]
        padded = bool(later) and all(name.startswith(" ") for name in later)
        return replace(self.dialect, padded=padded, one_column=len(self.fields) == 1)


def first_rows(text: Utf8, dialect: Dialect, header_line: int | None) -> list[Candidate]:
    rows: list[Candidate] = []
    most = 1 if header_line else MAX_TITLE_ROWS + 1
    for block, records in text.blocks(dialect.split, *_start_of_line(text, header_line or 1)):
        for at, record in enumerate(records[: most - len(rows)].texts()):
            end = block.offset + int(records.stops[at])
            rows.append(Candidate(dialect, record, int(records.lines[at]), end, len(rows)))
        if len(rows) == most:
            break
    return rows


def _start_of_line(text: Utf8, line: int) -> tuple[int, int]:
    def as_they_are(lines: Records, _: bool) -> tuple[Records, int]:
        return lines, len(lines)

    for block, lines in text.blocks(as_they_are) if line > 1 else ():
        if line - block.line < len(lines):
            return block.offset + int(lines.starts[line - block.line]), line
    if line > 1:
        raise Error(f"it has no line {line}, which --header-line names")
    return 0, 1


def find_header(tops: Sequence[Sequence[Candidate]], wanted: Wanted) -> Candidate | None:
    """The first row that has the wanted columns, under the delimiter that shows most of them.

    `tops` has the first rows under each delimiter. If no row has them all, as other files may have the rest,
    it is the row that has most.
    """
    by_line: dict[int, list[tuple[Candidate, Sequence[Candidate]]]] = {}
    for top in tops:
        for row in top:
            by_line.setdefault(row.line, []).append((row, top))
    candidates = [each for line in sorted(by_line) for each in by_line[line]]
    rows = [row for row, _ in candidates]
    # Where a folder's name gives a column, the file may have it too.
    for own in (replace(wanted, keep=(), besides=()), wanted)[not wanted.besides :]:
        for line in sorted(by_line):
            for row, top in sorted(by_line[line], key=lambda each: -each[0].filled):
                if _has_columns(row, rows, own):
                    return _without_rival(row, top)
    if not candidates:
        return None
    row, top = max(candidates, key=lambda each: (wanted.names_found(each[0].fields), _is_tabular(*each)))
    return _without_rival(row, top) if wanted.names_found(row.fields) else row


def _has_columns(row: Candidate, rows: Sequence[Candidate], wanted: Wanted) -> bool:
    try:
        wanted.select(row.fields)
    except MissingColumn:
        return False
    # A glob may match a title.
    return bool(row.filled > 1 or wanted.names_found(row.fields) or not _has_wider_match(rows, row, wanted))


def _without_rival(row: Candidate, top: Sequence[Candidate]) -> Candidate:
    """A value may happen to be a column's name, and the rows above it would be lost."""
    for other in top[: row.above]:
        if other.filled >= row.filled > 1:
            raise Error(
                f"line {row.line} has the wanted columns, but line {other.line} looks like a header too. "
                "Say which it is with --header-line N"
            )
    return row


def _is_tabular(row: Candidate, top: Sequence[Candidate]) -> bool:
    return len(row.fields) > 1 and 2 * sum(len(other.fields) == len(row.fields) for other in top) > len(top)


def _has_wider_match(rows: Sequence[Candidate], title: Candidate, wanted: Wanted) -> bool:
    """Whether a later row of names, not of numbers, has the columns too."""
    for row in rows:
        if row.line > title.line and row.filled > 1 and any(map(str.isalpha, "".join(row.fields))):
            try:
                return len(wanted.select(row.fields).columns) > 1
            except MissingColumn:
                continue
    return False
