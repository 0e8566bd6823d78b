"""Parquet and Arrow files."""

import bisect
import gzip
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from asyncflow.batch.readers.source import ReadOptions, Rows, Source
from asyncflow.batch.selection import Wanted
from asyncflow.batch.storage import Place

# With a buffer, a row group is decoded page by page, so its size doesn't decide the memory used.
PARQUET_BUFFER_BYTES = 1 << 18
# Decoding has a cost for each call, which small batches would pay too often.
MIN_DECODED_BYTES = 4 << 20


class _TypedSource(Source):
    def _choose(self, schema: pa.Schema, wanted: Wanted) -> None:
        fields = list(_fields(schema))
        self.selection = wanted.select_nested(schema.names, (".".join(path) for path, _ in fields))
        found = {".".join(path): (path, type) for path, type in fields}
        self._paths = {name: found[name][0] for name in self.selection.columns}
        self._outermost = list(dict.fromkeys(path[0] for path in self._paths.values()))
        self.kept_types = {name: _decoded_type(found[own][1]) for name, own in self.selection.kept.items()}

    def _cut(self, batches: Iterable[Any], at: int, start: int, stop: int, size: int) -> Iterator[Rows]:
        """Record batches of any sizes that begin at row `at`, as the rows asked for."""
        held: list[Any] = []
        for batch in batches:
            first, at = at, at + len(batch)
            position = max(first, start)
            while position < min(at, stop):
                end = min(start + size, stop)
                held.append(batch.slice(position - first, min(end, at) - position))
                position = min(end, at)
                if position == end:
                    yield self._rows(held)
                    held, start = [], end
            if at >= stop:
                return

    def _rows(self, batches: Sequence[Any]) -> Rows:
        columns = {}
        for name, (outermost, *inner) in self._paths.items():
            parts = [batch.column(outermost) for batch in batches]
            parts = [_decoded(pc.struct_field(part, inner) if inner else part) for part in parts]
            columns[name] = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
        return Rows(sum(map(len, batches)), columns, self.selection.kept_from(columns))


class ParquetSource(_TypedSource):
    def __init__(self, file: Place, wanted: Wanted, options: ReadOptions) -> None:
        self.file = file
        with self._opened() as parquet:
            self._choose(parquet.schema_arrow, wanted)
            groups = [parquet.metadata.row_group(at) for at in range(parquet.num_row_groups)]
            self._starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
            self._row_bytes = 1 + sum(group.total_byte_size for group in groups) // max(1, self._starts[-1])
        self.rows = self._starts[-1]

    def read(self, start: int, stop: int, size: int) -> Generator[Rows, None, None]:
        groups = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))
        # Dictionaries can make rows far larger than they are in the file, hence the cap.
        decoded = size * max(1, min(MIN_DECODED_BYTES // self._row_bytes, 1 << 15) // size)
        with self._opened() as parquet:
            # One group at a time: a reader of several keeps something of each until it is closed.
            batches = (
                batch
                for group in groups
                for batch in parquet.iter_batches(decoded, [group], self._outermost, use_threads=False)
            )
            yield from self._cut(batches, self._starts[groups.start], start, stop, size)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with _native(self.file) as stream:
            yield pq.ParquetFile(
                stream, pre_buffer=False, buffer_size=PARQUET_BUFFER_BYTES, page_checksum_verification=True
            )


class ArrowSource(_TypedSource):
    """The IPC file format, which is also Feather 2, or the IPC stream format."""

    def __init__(self, file: Place, wanted: Wanted, options: ReadOptions) -> None:
        self.file = file
        with _native(file) as stream:
            schema, batches = _record_batches(stream, 0)
            self._choose(schema, wanted)
            self._starts = [0, *itertools.accumulate(map(len, batches))]
        self.rows = self._starts[-1]

    def read(self, start: int, stop: int, size: int) -> Generator[Rows, None, None]:
        first = bisect.bisect_right(self._starts, start) - 1
        with _native(self.file) as stream:
            yield from self._cut(_record_batches(stream, first)[1], self._starts[first], start, stop, size)


def _record_batches(stream: Any, first: int) -> tuple[pa.Schema, Iterator[Any]]:
    has_index = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if has_index:
        reader = pa.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(first, reader.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, itertools.islice(reader, first, None)


@contextmanager
def _native(file: Place) -> Iterator[Any]:
    """pyarrow reads its own kind of file without the GIL."""
    with file.unzipped() as stream:
        if file.is_local and not isinstance(stream, gzip.GzipFile):
            with pa.OSFile(file.path) as native:
                yield native
        else:
            yield stream


def _fields(fields: Iterable[Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        yield (*parents, field.name), field.type
        if pa.types.is_struct(field.type):
            yield from _fields(field.type, (*parents, field.name))


def _decoded_type(type: pa.DataType) -> pa.DataType:
    """Each batch may have a dictionary of its own, and few kernels take views."""
    if pa.types.is_dictionary(type):
        return _decoded_type(type.value_type)
    if pa.types.is_string_view(type):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(type) else type


def _decoded(column: Any) -> Any:
    type = _decoded_type(column.type)
    return column if type == column.type else column.cast(type)
