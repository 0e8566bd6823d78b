"""Where the records and fields of a CSV file begin and end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from asyncflow.batch.readers.text import MAX_RECORD_CHARACTERS, Lines, Records

_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_STILL_OPEN = re.compile(_INSIDE_QUOTES)
_UNCLOSED = "a quoted value has no closing quote, or has text after it"


@dataclass(frozen=True)
class Dialect:
    """RFC 4180 with any delimiter. A quote is special only at the start of a field."""

    delimiter: str
    # Fields have spaces around them for looks.
    padded: bool = False
    # In a file of one column, `""` is a row. In others, a row of empty fields is a blank line.
    one_column: bool = False

    def take(self, lines: Lines, count: int) -> Records:
        records = Records()
        filler = f" \t\r\n\x1a\xa0{self.delimiter}" + ("" if self.one_column else '"')
        while len(records) < count and (block := lines.take(count - len(records))):
            first = lines.number - len(block) + 1
            if '"' not in "".join(block):
                records.add_filled(block, first, filler)
                continue
            at = 0
            while at < len(block):
                text, problem, length = block[at], None, 1
                if '"' in text and not self._record.fullmatch(text):
                    length = self._length(block, at, lines)
                    text, problem = "".join(block[at : at + (length or 1)]), None if length else _UNCLOSED
                if problem or text.strip(filler) or ('"' in text and any(self.fields(text))):
                    records.add(text, first + at, problem)
                at += length or 1
                if len(records) == count:
                    lines.give_back(block[at:])
                    break
        return records

    def _length(self, block: list[str], first: int, lines: Lines) -> int:
        """How many lines the record has, drawing more into `block`. It is 0 if its quotes are wrong.

        Then only its first line is lost, and the rows that a stray quote would swallow are still read.
        """
        at, size, text = first, 0, block[first]
        while self._open_record.fullmatch(text):
            text = ""
            while _STILL_OPEN.fullmatch(text):
                at += 1
                if at == len(block):
                    block += lines.take(1)
                if at == len(block) or size > MAX_RECORD_CHARACTERS:
                    return 0
                text = block[at]
                size += len(text)
            # What is left reads like a record that begins with this quoted field.
            text = f'"{text}'
        return at - first + 1 if self._record.fullmatch(text) else 0

    def fields(self, record: str) -> list[str]:
        fields = []
        for quoted, bare in self._fields.findall(self.delimiter + record.rstrip("\r\n")):
            fields.append(quoted.replace('""', '"') or (bare.strip(" ") if self.padded else bare))
        return fields

    def standard(self, records: Sequence[str]) -> str:
        """The records as a strict parser would want them."""
        text = "".join(records)
        if not (self.padded or ' "' in text or '" ' in text):
            return text
        return "".join(
            self._quoted(record) if self.padded or not self._strict_record.fullmatch(record) else record
            for record in records
        )

    def _quoted(self, record: str) -> str:
        return self.delimiter.join('"' + each.replace('"', '""') + '"' for each in self.fields(record)) + "\n"

    def _field(self, space: str) -> str:
        return rf'(?:{space}"{_INSIDE_QUOTES}"{space}|(?!{self._space}")[^{re.escape(self.delimiter)}\r\n]*+)'

    def _whole(self, field: str) -> re.Pattern[str]:
        return re.compile(rf"{field}(?:{re.escape(self.delimiter)}{field})*+\r?\n?")

    @property
    def _space(self) -> str:
        return "" if self.delimiter == " " else " *+"

    @cached_property
    def _record(self) -> re.Pattern[str]:
        return self._whole(self._field(self._space))

    @cached_property
    def _strict_record(self) -> re.Pattern[str]:
        return self._whole(self._field(""))

    @cached_property
    def _open_record(self) -> re.Pattern[str]:
        field, delimiter = self._field(self._space), re.escape(self.delimiter)
        return re.compile(rf'(?:{field}{delimiter})*+{self._space}"{_INSIDE_QUOTES}')

    @cached_property
    def _fields(self) -> re.Pattern[str]:
        space, delimiter = self._space, re.escape(self.delimiter)
        return re.compile(rf'{delimiter}(?:{space}"({_INSIDE_QUOTES})"{space}|([^{delimiter}]*))')
