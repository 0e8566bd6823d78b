"""Where the records and fields of a CSV file begin and end.

pyarrow parses the cells, but tells neither a record's line nor that its quotes are wrong. So records are
found here. Nearly all are one line each: one regular expression runs past every quote that is in order and
closes on its own line, and only the record at which it stops is looked at.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from asyncflow.batch.readers.records import MAX_RECORD_BYTES, SPACED, SPANS_LINES, UNCLOSED, Records


@dataclass(frozen=True)
class Dialect:
    """RFC 4180 with any delimiter. A quote is special only at the start of a field, and "" is no quote."""

    delimiter: str
    quote: str
    # Fields have spaces around them for looks.
    padded: bool = False
    # In a file of one column, `""` is a row. In others, a row of empty fields is a blank line.
    one_column: bool = False

    def split(self, lines: Records, has_more: bool) -> tuple[Records, int]:
        """If a record's quotes are wrong, only its first line is lost, and later rows are still read."""
        records, count = lines, len(lines)
        if self.quote and self.quote.encode() in lines.data:
            records, count = self._quoted_records(lines, has_more)
        return records.without_blanks(self._filler, self._is_blank), count

    def fields(self, record: str) -> list[str]:
        """A quote that doesn't open a whole field is text."""
        record = record.rstrip("\r\n")
        if not (self.padded or (self.quote and self.quote in record)):
            return record.split(self.delimiter)
        return [
            quoted.replace(2 * self.quote, self.quote) or (bare.strip(" ") if self.padded else bare)
            for quoted, bare in self._fields.findall(self.delimiter + record)
        ]

    def standard(self, record: str) -> str:
        """The record as a strict parser would want it."""
        quote = self.quote
        cells = (quote + field.replace(quote, 2 * quote) + quote for field in self.fields(record))
        return self.delimiter.join(cells) + "\n"

    def _quoted_records(self, lines: Records, has_more: bool) -> tuple[Records, int]:
        data, stops, flaws = lines.data, lines.stops.copy(), lines.flaws.copy()
        is_first, count, at = np.ones(len(lines), bool), len(lines), 0
        while (orderly := self._orderly.match(data, at)) and orderly.end() < len(data):
            line = int(lines.stops.searchsorted(orderly.end(), "right"))
            start = int(lines.starts[line])
            if record := self._record.match(data, start):
                at, last = record.end(), int(lines.stops.searchsorted(record.end()))
                is_first[line + 1 : last + 1], stops[line] = False, at
                flaws[line] = SPANS_LINES * (last > line) | SPACED * (
                    not self._strict.fullmatch(data, start, at)
                )
            elif has_more and len(data) - start <= MAX_RECORD_BYTES and self._open.fullmatch(data, start):
                is_first[line:], count = False, line
                break
            else:
                at, flaws[line] = int(stops[line]), UNCLOSED
        return replace(lines, stops=stops, flaws=flaws)[is_first], count

    def _is_blank(self, record: str) -> bool:
        if record.strip(self._filler):
            return False
        return not (self.quote and self.quote in record and any(self.fields(record)))

    @property
    def _filler(self) -> str:
        return f" \t\r\n\x1a\xa0{self.delimiter}{'' if self.one_column else self.quote}"

    @property
    def _marks(self) -> tuple[str, str, str]:
        """The delimiter, the quote and the spaces beside a quote, for a regular expression."""
        return re.escape(self.delimiter), re.escape(self.quote), "" if self.delimiter == " " else " *+"

    def _field(self, space: str) -> str:
        delimiter, quote, any_space = self._marks
        quoted = f"{space}{quote}(?:[^{quote}]++|{quote}{quote})*+{quote}{space}"
        return rf"(?:{quoted}|(?!{any_space}{quote})[^{delimiter}\r\n]*+)"

    def _whole(self, field: str) -> re.Pattern[bytes]:
        return re.compile(rf"{field}(?:{self._marks[0]}{field})*+(?:\r\n?|\n|\Z)".encode())

    @cached_property
    def _record(self) -> re.Pattern[bytes]:
        return self._whole(self._field(self._marks[2]))

    @cached_property
    def _strict(self) -> re.Pattern[bytes]:
        return self._whole(self._field(""))

    @cached_property
    def _open(self) -> re.Pattern[bytes]:
        delimiter, quote, space = self._marks
        return re.compile(
            f"(?:{self._field(space)}{delimiter})*+{space}{quote}(?:[^{quote}]++|{quote}{quote})*+".encode()
        )

    @cached_property
    def _orderly(self) -> re.Pattern[bytes]:
        delimiter, quote, _ = self._marks
        inner = rf"[^{delimiter}\r\n]"
        whole_field = rf"(?<!{inner}){quote}(?:[^{quote}\r\n]++|{quote}{quote})*+{quote}(?!{inner})"
        in_a_word = rf"(?<=[^ {delimiter}\r\n]){quote}"
        return re.compile(f"[^{quote}]*+(?>(?:(?:{whole_field}|{in_a_word})[^{quote}]*+)*)".encode())

    @cached_property
    def _fields(self) -> re.Pattern[str]:
        delimiter, quote, space = self._marks
        quoted = f"{space}{quote}((?:[^{quote}]++|{quote}{quote})*+){quote}{space}(?![^{delimiter}])"
        return re.compile(f"{delimiter}(?:{quoted if quote else '(?!)()'}|([^{delimiter}]*))")
