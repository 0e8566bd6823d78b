"""What the text formats share: a file is UTF-8 in blocks of whole records, and reading can start at any."""

from __future__ import annotations

import bisect
import codecs
import io
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, NamedTuple, TypeAlias

from asyncflow.batch.readers.records import MAX_RECORD_BYTES, Records
from asyncflow.batch.readers.source import ReadOptions, Rows, Source, Unparsed, recut
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

# A block is this long unless a record is longer. The first are shorter, for finding the header.
BLOCK_BYTES = 1 << 20
FIRST_BLOCK_BYTES = 1 << 16
_OTHER_FILES = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"\xd0\xcf\x11\xe0": "an Excel workbook"}

# Given lines, and whether more may follow: the records, and how many lines they and the blanks take up.
Split: TypeAlias = Callable[[Records, bool], tuple[Records, int]]


class Block(NamedTuple):
    offset: int
    size: int
    line: int
    # Each line is a record with no flaw, so it needn't be split again.
    is_simple: bool


class Utf8:
    """A file's text as UTF-8, without a BOM. Bytes that aren't text give bytes that aren't UTF-8."""

    def __init__(self, stream: IO[bytes], codec: str) -> None:
        self._stream, self._codec = stream, codec
        self._text: io.TextIOWrapper | None = None
        self._unread, self._at = b"", 0
        self._start = len(codecs.BOM_UTF8) * (self.read(0, len(codecs.BOM_UTF8), 0) == codecs.BOM_UTF8)

    def read(self, offset: int, size: int, start: int | None = None) -> bytes:
        offset += self._start if start is None else start
        if self._codec == "utf-8":
            self._stream.seek(offset)
            return self._stream.read(size)
        # Another encoding can only be decoded from the start.
        if self._text is None or offset < self._at:
            if self._text is not None:
                self._text.detach()
            self._stream.seek(0)
            errors = "surrogatepass" if self._codec.startswith(("utf-16", "utf-32")) else "surrogateescape"
            self._text, self._unread, self._at = (
                io.TextIOWrapper(self._stream, self._codec, errors, ""),
                b"",
                0,
            )
        while True:
            passed = min(offset - self._at, len(self._unread))
            self._unread, self._at = self._unread[passed:], self._at + passed
            if len(self._unread) >= size or not (more := self._text.read(max(size, FIRST_BLOCK_BYTES))):
                return self._unread[:size]
            self._unread += more.encode("utf-8", "surrogatepass")

    def blocks(self, split: Split, offset: int = 0, line: int = 1) -> Iterator[tuple[Block, Records]]:
        held, size = b"", min(FIRST_BLOCK_BYTES, BLOCK_BYTES)
        while True:
            wanted = max(size, min(len(held), MAX_RECORD_BYTES // 4))
            more = self.read(offset + len(held), wanted)
            has_more = len(more) == wanted
            # A CR at the very end may be half of a CRLF.
            end = more.rfind(b"\n") + 1
            end = max(end, more.rfind(b"\r", end, -1) + 1) if has_more else len(more)
            whole, held = (
                (held + memoryview(more)[:end], more[end:]) if end or not has_more else (b"", held + more)
            )
            lines = Records.of_lines(whole, line)
            records, count = split(lines, has_more)
            used = int(lines.stops[count - 1]) if count else 0
            held = whole[used:] + held
            if len(held) > 2 * MAX_RECORD_BYTES or (len(lines) and lines.stops[0] > MAX_RECORD_BYTES):
                raise Error(
                    f"a record at or after line {line} passes the limit of {MAX_RECORD_BYTES >> 20} MiB"
                )
            if len(records):
                yield Block(offset, used, line, len(records) == count and not records.flaws.any()), records
            if not has_more:
                return
            offset, line, size = offset + used, line + count, min(4 * size, BLOCK_BYTES)


class TextSource(Source):
    def __init__(self, file: Place, options: ReadOptions) -> None:
        self.name, self._file, self._codec = file.name, file, options.codec
        self._blocks: list[Block] = []

    @abstractmethod
    def _split(self, lines: Records, has_more: bool) -> tuple[Records, int]: ...

    @abstractmethod
    def _parse(self, records: Records) -> Rows: ...

    def read(self, start: int, stops: Iterable[int]) -> Generator[Unparsed, None, None]:
        first = bisect.bisect_right(self.sizes[0], start) - 1
        with self._opened() as text:
            runs = (self._records(text, self._blocks[at]) for at in range(first, len(self._blocks)))
            for records in recut(runs, self.sizes[0][first], start, stops, Records.joined):
                yield partial(self._parse, records)

    @contextmanager
    def _opened(self) -> Iterator[Utf8]:
        with self._file.unzipped() as stream:
            if other := _OTHER_FILES.get(stream.read(4)):
                raise Error(f"it is {other}, not text. Save or unpack it as CSV")
            yield Utf8(stream, self._codec)

    def _scan(self, text: Utf8, offset: int = 0, line: int = 1) -> Iterator[Records]:
        """Every record from there on. It counts them, and notes the blocks."""
        rows, sizes = [0], [0]
        for block, records in text.blocks(self._split, offset, line):
            self._blocks.append(block)
            rows.append(rows[-1] + len(records))
            sizes.append(sizes[-1] + block.size)
            yield records
        self.rows, self.sizes = rows[-1], (rows, sizes)

    def _records(self, text: Utf8, block: Block) -> Records:
        lines = Records.of_lines(text.read(block.offset, block.size), block.line)
        return lines if block.is_simple else self._split(lines, False)[0]

    @property
    def _not_text(self) -> str:
        return f"it is not {self._codec.upper()} text (give its encoding, as in --encoding cp1252 or utf-16)"
