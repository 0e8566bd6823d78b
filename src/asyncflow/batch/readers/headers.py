"""Which row of a CSV file is its header, and so which character is its delimiter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from asyncflow.batch.readers.dialect import Dialect
from asyncflow.batch.readers.text import Mark, is_unicode
from asyncflow.batch.selection import MissingColumn, Selection, Wanted
from asyncflow.errors import Error


@dataclass(frozen=True)
class Candidate:
    """One of the first rows, as one delimiter splits it."""

    dialect: Dialect
    fields: list[str]
    line: int
    after: Mark
    # How many rows come before it.
    above: int

    @property
    def filled(self) -> int:
        return sum(bool(field.strip()) for field in self.fields)

    def dialect_of_table(self) -> Dialect:
        later = [name for name in self.fields[1:] if name]
        padded = bool(later) and all(name.startswith(" ") for name in later)
        return replace(self.dialect, padded=padded, one_column=len(self.fields) == 1)


def find_header(tops: Sequence[Sequence[Candidate]], wanted: Wanted) -> tuple[Candidate, Selection]:
    """The first row that has the wanted columns, under the delimiter that shows most of them.

    `tops` has the first rows under each delimiter.
    """
    candidates = sorted(
        ((row, top) for top in tops for row in top), key=lambda each: (each[0].line, -each[0].filled)
    )
    if not candidates:
        raise Error("it is empty, without even a header")
    rows = [row for row, _ in candidates]
    for row, top in candidates:
        try:
            selection = wanted.select(row.fields)
        except MissingColumn:
            continue
        # A glob may match a title.
        if row.filled == 1 and not wanted.names_found(row.fields) and _has_wider_match(rows, row, wanted):
            continue
        # A value may happen to be a column's name, and the rows above it would be lost.
        for other in top[: row.above]:
            if other.filled >= row.filled > 1:
                raise Error(
                    f"line {row.line} has the wanted columns, but line {other.line} looks like a header too. "
                    "Say which it is with --header-line N"
                )
        return row, selection
    closest, _ = max(candidates, key=lambda each: (wanted.names_found(each[0].fields), _is_tabular(*each)))
    try:
        return closest, wanted.select(closest.fields)
    except MissingColumn as error:
        hint = ". If its fields are separated by something else, give --delimiter" * (
            len(closest.fields) == 1
        )
        hint += ". Its header is not UTF-8: give --encoding" * (not is_unicode("".join(closest.fields)))
        raise Error(f"{error}{hint}") from None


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
