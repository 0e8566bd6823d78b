"""What the text formats share: numbered lines, and the places where reading can start."""

from __future__ import annotations

import bisect
import io
import itertools
import logging
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, NamedTuple

from asyncflow.batch.readers.encodings import detect_encoding
from asyncflow.batch.readers.source import ReadOptions, Rows, Source
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

MAX_RECORD_CHARACTERS = 64 << 20
# Columns and the decimal mark are judged from this many records.
SAMPLE_RECORDS = 1000
# Memory for a survey, and the distance between the places where reading can start.
SURVEY_BYTES = 1 << 20
MARK_BYTES = 4 << 20
# Text in these is as long when it is encoded again, and decoding it needs no history.
_SEEKABLE = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252")


class Mark(NamedTuple):
    """The place of a row: its first byte, and how many lines come before it."""

    row: int
    offset: int
    line: int


class Lines:
    """Lines with their ends, which may be LF, CRLF or CR. Bytes that aren't text become surrogates."""

    def __init__(self, stream: IO[bytes], encoding: str, mark: Mark) -> None:
        stream.seek(mark.offset)
        self.offset, self.number = mark.offset, mark.line
        self._codec = encoding, "surrogatepass" if encoding[:6] in ("utf-16", "utf-32") else "surrogateescape"
        text = io.TextIOWrapper(stream, *self._codec, newline="")
        self._unread = iter(partial(text.readline, MAX_RECORD_CHARACTERS), "")
        self._returned: list[str] = []

    def take(self, count: int) -> list[str]:
        lines = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        size = 0
        for line in itertools.islice(self._unread, count - len(lines)):
            lines.append(line)
            size += len(line)
            if size >= MAX_RECORD_CHARACTERS:
                if len(line) == MAX_RECORD_CHARACTERS:
                    raise Error(
                        f"line {self.number + len(lines)} passes the limit of {len(line):,} characters"
                    )
                break
        self._move(lines, 1)
        return lines

    def give_back(self, lines: Sequence[str]) -> None:
        self._returned += reversed(lines)
        self._move(lines, -1)

    def _move(self, lines: Sequence[str], direction: int) -> None:
        self.number += direction * len(lines)
        self.offset += direction * len("".join(lines).encode(*self._codec))


@dataclass
class Records:
    """Each record's text and the line that it starts on."""

    texts: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.texts)

    def add(self, text: str, line: int, problem: str | None = None) -> None:
        if problem is not None:
            self.problems[len(self.texts)] = problem
        self.texts.append(text)
        self.lines.append(line)

    def add_filled(self, lines: Sequence[str], first: int, filler: str) -> None:
        """A record for each line that holds anything but `filler`."""
        filled = [at for at, line in enumerate(lines) if line.strip(filler)]
        self.texts += lines if len(filled) == len(lines) else [lines[at] for at in filled]
        self.lines += [first + at for at in filled]


class TextSource(Source):
    def __init__(self, file: Place, options: ReadOptions) -> None:
        self.file = file
        with file.unzipped() as stream:
            self.encoding, offset = detect_encoding(stream, options.encoding)
        if self.encoding == "cp1252" and options.encoding is None:
            log.warning("%s is not UTF-8. Reading it as Windows-1252; --encoding chooses another", file)
        self._marks = [Mark(0, offset, 0)]
        self._start = self._marks[0]

    @abstractmethod
    def _take(self, lines: Lines, count: int) -> Records:
        """Fewer than `count` only at the end of the file."""

    @abstractmethod
    def _parse(self, records: Records) -> Rows: ...

    def read(self, start: int, stop: int, size: int) -> Generator[Rows, None, None]:
        mark = self._marks[bisect.bisect_right(self._marks, start, key=lambda mark: mark.row) - 1]
        with self._lines(mark) as lines:
            for at in range(mark.row, start, max(size, 256)):
                self._take(lines, min(max(size, 256), start - at))
            for at in range(start, stop, size):
                records = self._take(lines, min(size, stop - at))
                if not records:
                    return
                self._find_stray_bytes(records)
                yield self._parse(records)

    @contextmanager
    def _lines(self, mark: Mark) -> Iterator[Lines]:
        with self.file.unzipped() as stream:
            if self.encoding in _SEEKABLE:
                yield Lines(stream, self.encoding, mark)
                return
            lines = Lines(stream, self.encoding, self._start)
            while lines.number < mark.line and lines.take(min(256, mark.line - lines.number)):
                pass
            yield lines

    def _scan(self) -> Iterator[Records]:
        """Every record from the first mark on. It counts them, and leaves more marks."""
        self.rows, count = 0, 16
        with self._lines(self._marks[0]) as lines:
            offset = lines.offset
            while records := self._take(lines, count):
                self.rows += len(records)
                if lines.offset - self._marks[-1].offset >= MARK_BYTES:
                    self._marks.append(Mark(self.rows, lines.offset, lines.number))
                count = max(1, min(2 * count, count * SURVEY_BYTES // max(1, lines.offset - offset)))
                offset = lines.offset
                yield records

    def _find_stray_bytes(self, records: Records) -> None:
        if not is_unicode("".join(records.texts)):
            reason = (
                f"it is not {self.encoding.upper()} text (if the file has another encoding, give --encoding)"
            )
            records.problems |= {at: reason for at, text in enumerate(records.texts) if not is_unicode(text)}


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
