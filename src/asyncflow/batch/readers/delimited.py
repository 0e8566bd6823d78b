"""CSV and TSV as people save them. A kept cell is read as text, so that it stays as it is."""

import codecs
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from asyncflow.batch.inputs.selection import Wanted
from asyncflow.batch.readers.dialect import Dialect
from asyncflow.batch.readers.headers import Candidate, find_header, first_rows
from asyncflow.batch.readers.records import SPACED, SPANS_LINES, UNCLOSED, Records
from asyncflow.batch.readers.source import DataFile, Needs, ReadOptions, Rows, batch_of
from asyncflow.batch.readers.stray_quotes import StrayQuotes
from asyncflow.batch.readers.text import TextSource, Utf8
from asyncflow.batch.values.numerals import Numerals
from asyncflow.batch.values.times import date_order_in
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

# The layout and the decimal mark are judged from this many records, or from as many as have this many cells.
SAMPLE_RECORDS = 1000
SAMPLE_CELLS = 5000
_TOTAL = re.compile(r"((grand |sub)?total(s|e|es)?|sum|summe|gesamt|totaal|suma|somme|合计|合計):?", re.I)
_UNCLOSED = (
    "a quoted value has no closing quote, or has text after it (if quotes are text, give --quote none)"
)
# After a mark, any number of digits but three shows that it is the decimal one.
_TELLING = rb"(?:[0-9]{1,2}|[0-9]{4,})(?![0-9.,:]*[.:])(?![0-9])"


class DelimitedSource(TextSource):
    is_untyped = True

    def __init__(self, file: DataFile, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file.place, options)
        self._options = options
        self.names = self.paths = []
        self._sample: list[list[str]] = []
        self._last: tuple[str, int] | None = None
        usual = "\t,;|" if (options.format or file.place.format) == "tsv" else ",;\t|"
        with self._opened() as text:
            dialects = [Dialect(mark, options.quote_mark) for mark in options.delimiter or usual]
            header = find_header([first_rows(text, each, options.header_line) for each in dialects], wanted)
            if header is None:
                self.rows, self.hint = 0, "It is empty, without even a header"
                return
            if re.search("[\0\udc80-\udcff]", header.text):
                raise Error(f"line {header.line}: {self._not_text}")
            if header.above:
                log.warning(
                    "%s: taking line %d as the header, and leaving out what is above", self.name, header.line
                )
            self.names = self.paths = header.fields
            self.hint = "If its fields are separated by something else, give --delimiter" * (
                len(self.names) == 1
            )
            self._dialect = header.dialect_of_table()
            self._survey(text, header)
        self.rows = max(0, self.rows - (options.footer_rows or 0))

    def _survey(self, text: Utf8, header: Candidate) -> None:
        dialect, most = self._dialect, max(3, min(SAMPLE_RECORDS, SAMPLE_CELLS // len(self.names)))
        first: list[str] = []
        for _, records in text.blocks(dialect.split, header.end, header.next_line):
            first += records[: most - len(first)].texts()
            if len(first) == most:
                break
        self._sample = list(map(dialect.fields, first))
        self._width = _width(header.fields, self._sample)
        # A program that quotes all text, even the header, leaves no quote unescaped.
        is_all_quoted = header.text.startswith(dialect.quote) and all(dialect.quote in each for each in first)
        is_sure = self._options.quote is not None or (is_all_quoted and header.next_line == header.line + 1)
        strays = StrayQuotes(dialect, self._width, self._sample)
        if not is_sure:
            strays.check(header.text, header.line)
        shown = self._options.decimal or Numerals.judged_from_columns(self._sampled_columns()).mark
        for records in self._scan(text, header.end, header.next_line):
            for at in [] if is_sure else np.flatnonzero(records.flaws & SPANS_LINES).tolist():
                strays.check(records.text(at), int(records.lines[at]))
            if not shown and len(self._sample) < 2 * most:
                self._sample += map(dialect.fields, self._with_fractions(records, most).texts())
            self._last = records.text(-1), int(records.lines[-1])

    def _with_fractions(self, records: Records, most: int) -> Records:
        """Some that may show the decimal mark."""
        quote = re.escape(self._dialect.quote).encode() or b"(?!)"
        comma = quote + rb"-?[0-9.]++," if self._dialect.delimiter == "," else b","
        places = [
            match.start()
            for mark, before in ((b".", rb"\."), (b",", comma))
            if mark in records.data
            for match, _ in zip(re.finditer(before + _TELLING, records.data), range(most))
        ]
        found = np.unique(records.stops.searchsorted(places, "right"))
        return records[found[found < len(records)]]

    def choose(self, needs: Needs) -> Mapping[str, Any]:
        positions = {name: at for at, name in enumerate(self.names)}
        self._positions = {name: positions[name] for name in needs.columns}
        if self.rows:
            fed = [positions[name] for name in needs.numeric]
            cells = (row[at] for row in self._sample if len(row) == self._width for at in fed)
            self.numerals = replace(self._numerals(fed), date_order=date_order_in(cells))
        # Numbers that aren't kept go straight to their types. With no mark known, only whole ones can.
        self._numbers = {
            name: type if self.numerals.mark else pa.int64()
            for name, type in needs.numeric.items()
            if name not in needs.kept
        }
        self._floats = [name for name, type in self._numbers.items() if type != pa.int64()]
        if self._options.footer_rows is None and self._last and needs.numeric and self.rows > 1:
            self._refuse_totals(*self._last)
        self._sample = []
        return dict.fromkeys(needs.kept, pa.string())

    def _numerals(self, fed: list[int]) -> Numerals:
        if self._options.decimal is not None:
            return Numerals(self._options.decimal, is_sure=True)
        columns = self._sampled_columns()
        numerals = Numerals.judged_from(cell for at in fed if columns for cell in columns[at])
        if numerals.mark is None:
            numerals = Numerals.judged_from_columns(columns)
        # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
        return numerals if numerals.mark or self._dialect.delimiter == ";" else Numerals(".")

    def _sampled_columns(self) -> list[tuple[str, ...]]:
        return list(zip(*(row for row in self._sample if len(row) == self._width)))

    def _refuse_totals(self, text: str, line: int) -> None:
        label = next((field.strip() for field in self._dialect.fields(text) if field.strip()), "")
        if _TOTAL.fullmatch(label):
            raise Error(
                f"line {line} begins with {label!r}, and may be a row of totals. "
                "Give --footer-rows 1 to leave it out, or --footer-rows 0 to score it"
            )

    def _split(self, lines: Records, has_more: bool) -> tuple[Records, int]:
        return self._dialect.split(lines, has_more)

    def _parse(self, records: Records) -> Rows:
        problems = dict.fromkeys(np.flatnonzero(records.flaws & UNCLOSED).tolist(), _UNCLOSED)
        problems |= dict.fromkeys(records.not_text(), self._not_text)
        data = self._standard(records, problems)
        table = self._with_numbers(data) if self._numbers else None
        if table is None:
            try:
                table = self._table(data, {})
            except pa.ArrowInvalid:
                for at, text in enumerate(records.texts()):
                    if at not in problems and (count := len(self._dialect.fields(text))) != self._width:
                        problems[at] = self._miscounted(text, count)
                table = self._table(self._standard(records, problems), {})
        if len(table) != len(records):
            raise ValueError(
                f"the {len(records)} records from line {records.lines[0]} give {len(table)} rows"
            )
        return Rows(table, problems, records)

    def _standard(self, records: Records, problems: Mapping[int, str]) -> bytes:
        """As pyarrow must have them. Zeros stand in for a bad record."""
        dialect = self._dialect
        spaced = range(len(records)) if dialect.padded else np.flatnonzero(records.flaws & SPACED).tolist()
        if spaced or problems:
            each = records.each()
            for at in spaced:
                each[at] = dialect.standard(records.text(at)).encode("utf-8", "surrogateescape")
            for at in problems:
                each[at] = f"{dialect.delimiter.join('0' * self._width)}\n".encode()
            data = b"".join(each)
        else:
            data = records.whole()
        # The empty line keeps pyarrow from taking U+FEFF in the first cell for a byte-order mark.
        return b"\n" + data if data.startswith(codecs.BOM_UTF8) else data

    def _with_numbers(self, data: bytes) -> Any:
        """None if any number needs a closer look.

        pyarrow would take 0x10 and nan(1), and 1e999 for infinity.
        """
        if len(self._floats) < len(self._numbers) and _has_any(data, b"0x", b"0X"):
            return None
        try:
            table = self._table(data, self._numbers)
        except pa.ArrowInvalid:
            return None
        if not self._floats:
            return table
        floats = table.select(self._floats).to_tensor(null_to_nan=True, row_major=False)
        if np.isfinite(floats.to_numpy()).all():
            return table
        return None if np.isinf(floats.to_numpy()).any() or _has_any(data, b"n(", b"N(") else table

    def _table(self, data: bytes, types: Mapping[str, Any]) -> Any:
        # pyarrow reads every column if it is given none.
        wanted = {str(at): types.get(name, pa.string()) for name, at in self._positions.items()}
        wanted = wanted or {"0": pa.string()}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            read_options=pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(self._width)))
            ),
            parse_options=pyarrow.csv.ParseOptions(
                delimiter=self._dialect.delimiter,
                quote_char=self._dialect.quote or False,
                newlines_in_values=True,
            ),
            convert_options=pyarrow.csv.ConvertOptions(
                check_utf8=False,
                include_columns=list(wanted),
                column_types=wanted,
                null_values=[""],
                decimal_point=self.numerals.mark or ".",
            ),
        )
        if not self._positions:
            return batch_of({}, len(table))
        return table.combine_chunks().to_batches()[0].rename_columns(list(self._positions))

    def _miscounted(self, text: str, count: int) -> str:
        reason = f"it has {count} field{'s' * (count != 1)}, but the header has {self._width}"
        if text.count(self._dialect.delimiter) + 1 == self._width:
            return f"{reason} (if quotes are text, give --quote none)"
        if self._width == 1:
            return f"{reason} (if {self._dialect.delimiter!r} is part of the value, give another --delimiter)"
        return f"{reason} (a quoted value runs over several lines)" if "\n" in text.rstrip() else reason


def _has_any(data: bytes, *pairs: bytes) -> bool:
    """A search for the second byte alone is far quicker, and it is rare."""
    return any(pair[1:] in data and pair in data for pair in pairs)


def _width(header: list[str], sample: list[list[str]]) -> int:
    """Some programs end every row with a delimiter but not the header, or the other way round."""
    named = max((at + 1 for at, name in enumerate(header) if name.strip()), default=1)
    widths = Counter(len(row) for row in sample)
    usual = widths.most_common(1)[0][0] if widths else len(header)
    ends_empty = not any(field.strip() for row in sample if len(row) == usual for field in row[named:])
    return usual if usual >= named and ends_empty else len(header)
