"""CSV and TSV as people save them. Every cell is read as text, so that a kept one stays as it is."""

import logging
import re
from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.csv

from asyncflow.batch.numerals import Numerals
from asyncflow.batch.readers.dialect import Dialect
from asyncflow.batch.readers.headers import Candidate, find_header
from asyncflow.batch.readers.source import ReadOptions, Rows
from asyncflow.batch.readers.text import SAMPLE_RECORDS, Lines, Mark, Records, TextSource
from asyncflow.batch.selection import Wanted
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

MAX_TITLE_ROWS = 50
_TOTAL = re.compile(r"((grand |sub)?total(s|e|es)?|sum|summe|gesamt|totaal|suma|somme|合计|合計):?", re.I)


class DelimitedSource(TextSource):
    def __init__(self, file: Place, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file, options)
        usual = "\t,;|" if (options.format or file.format) == "tsv" else ",;\t|"
        tops = [self._first_rows(Dialect(mark), options.header_line) for mark in options.delimiter or usual]
        found, self.selection = find_header(tops, wanted)
        if found.above:
            log.warning("%s: taking line %d as the header, and leaving out what is above", file, found.line)
        header, self._dialect, self._marks = found.fields, found.dialect_of_table(), [found.after]
        self._positions = {name: header.index(name) for name in self.selection.columns}
        self.kept_types = dict.fromkeys(self.selection.kept, pa.string())

        with self._lines(self._marks[0]) as lines:
            sample = [self._dialect.fields(text) for text in self._take(lines, SAMPLE_RECORDS).texts]
        self._width = _width(header, sample)
        feeds = self.selection.feeds
        numeric = [
            self._positions[column] for name in wanted.numeric & feeds.keys() for column in feeds[name]
        ]
        if options.decimal is not None:
            self.numerals = Numerals(options.decimal, stated=True)
        else:
            cells = (row[at] for row in sample if len(row) == self._width for at in numeric)
            # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
            self.numerals = Numerals.judged_from(cells, None if self._dialect.delimiter == ";" else ".")

        last = None
        for records in self._scan():
            last = records.texts[-1], records.lines[-1]
        if options.footer_rows is not None:
            self.rows = max(0, self.rows - options.footer_rows)
        elif last is not None and numeric and self.rows > 1:
            self._refuse_totals(*last)

    def _first_rows(self, dialect: Dialect, header_line: int | None) -> list[Candidate]:
        rows: list[Candidate] = []
        with self._lines(self._start) as lines:
            while lines.number + 1 < (header_line or 0) and lines.take(1):
                pass
            while len(rows) <= (0 if header_line else MAX_TITLE_ROWS) and (records := dialect.take(lines, 1)):
                fields, after = dialect.fields(records.texts[0]), Mark(0, lines.offset, lines.number)
                rows.append(Candidate(dialect, fields, records.lines[0], after, len(rows)))
        return rows

    def _refuse_totals(self, text: str, line: int) -> None:
        label = next((field.strip() for field in self._dialect.fields(text) if field.strip()), "")
        if _TOTAL.fullmatch(label):
            raise Error(
                f"line {line} begins with {label!r}, and may be a row of totals. "
                "Give --footer-rows 1 to leave it out, or --footer-rows 0 to score it"
            )

    def _take(self, lines: Lines, count: int) -> Records:
        return self._dialect.take(lines, count)

    def _parse(self, records: Records) -> Rows:
        problems = records.problems
        table = self._table(records)
        if table is None:
            for at, text in enumerate(records.texts):
                if at not in problems and (count := len(self._dialect.fields(text))) != self._width:
                    problems[at] = self._miscounted(text, count)
            table = self._table(records, checked=True)
        columns = {name: table[str(at)].combine_chunks() for name, at in self._positions.items()}
        kept = self.selection.kept_from(columns)
        return Rows(len(records), columns, kept, problems, records.lines, records.texts)

    def _miscounted(self, text: str, count: int) -> str:
        reason = f"it has {count} field{'s' * (count != 1)}, but the header has {self._width}"
        if self._width == 1:
            return f"{reason} (if {self._dialect.delimiter!r} is part of the value, give another --delimiter)"
        return f"{reason} (a quoted value runs over several lines)" if "\n" in text.rstrip() else reason

    def _table(self, records: Records, checked: bool = False) -> Any:
        """None if a record that isn't known to be bad has the wrong number of fields."""
        texts = records.texts
        if records.problems:
            empty = self._dialect.delimiter.join(['""'] * self._width) + "\n"
            texts = [empty if at in records.problems else text for at, text in enumerate(texts)]
        # The empty line keeps pyarrow from taking U+FEFF in the first cell for a byte-order mark.
        data = f"\n{self._dialect.standard(texts)}\n".encode()
        names = [str(at) for at in self._positions.values()]
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=list(map(str, range(self._width))),
                ),
                pyarrow.csv.ParseOptions(delimiter=self._dialect.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    include_columns=names, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            if checked:
                raise
            return None


def _width(header: list[str], sample: list[list[str]]) -> int:
    """Some programs end every row with a delimiter but not the header, or the other way round."""
    named = max(at + 1 for at, name in enumerate(header) if name.strip())
    widths = Counter(len(row) for row in sample)
    usual = widths.most_common(1)[0][0] if widths else len(header)
    ends_empty = not any(field.strip() for row in sample if len(row) == usual for field in row[named:])
    return usual if usual >= named and ends_empty else len(header)
