"""Tells a cell of several lines from rows between two quotes that were only text.

Many programs write TSV with no quoting at all. If one text there begins with a quote, and a later one ends
with one, the rows between read as a single cell, and nothing is malformed. What gives it away is that the
lines of that cell have the shape of the file's rows.
"""

import re
from collections.abc import Sequence
from functools import cached_property

from asyncflow.batch.readers.dialect import Dialect
from asyncflow.batch.values.numerals import is_numeral
from asyncflow.errors import Error


class StrayQuotes:
    def __init__(self, dialect: Dialect, width: int, sample: Sequence[Sequence[str]]) -> None:
        self._dialect, self._width = dialect, width
        self._sample = [row for row in sample if len(row) == width]

    @cached_property
    def _numeric(self) -> list[int]:
        """Prose has commas by chance, so there a line must have numbers where the rows do. It has no tabs."""
        columns = zip(*self._sample) if self._dialect.delimiter != "\t" else ()
        return [at for at, cells in enumerate(columns) if all(map(is_numeral, cells))]

    def check(self, record: str, line: int) -> None:
        dialect = self._dialect
        lines = [each for each in re.split("\r\n?|\n", record) if each.strip(f" {dialect.delimiter}")]
        if len(lines) < 2:
            return
        wide = [row for row in map(dialect.fields, lines) if len(row) == self._width]
        alike = sum(all(self._may_be_number(row[at]) for at in self._numeric) for row in wide)
        if len(wide) == len(lines) > 2 or (alike > 1 and 2 * alike >= len(lines)):
            last = line + len(re.findall("\r\n?|\n", record.rstrip("\r\n")))
            raise Error(
                f"line {line} opens a quote that closes on line {last}, and those lines look like rows. "
                f"If quotes are only text in this file, give --quote none. "
                f"If that is one cell, give --quote {dialect.quote!r}"
            )

    def _may_be_number(self, cell: str) -> bool:
        cell = cell.strip(f" {self._dialect.quote}")
        return not cell or is_numeral(cell)
