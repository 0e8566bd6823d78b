"""Arrow files and tables in memory, and what Parquet shares with them."""

import bisect
import gzip
import itertools
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from asyncflow.batch.inputs.selection import Wanted
from asyncflow.batch.readers.source import (
    DataFile,
    Needs,
    ReadOptions,
    Rows,
    Source,
    Unparsed,
    batch_of,
    recut,
)
from asyncflow.batch.storage import LocalPlace, Place


class TypedSource(Source):
    """Its rows are stored in groups, and `sizes` has the first row of each."""

    def _has(self, schema: Any) -> None:
        fields = list(_fields(schema))
        self.names, self.paths = schema.names, [".".join(path) for path, _ in fields]
        self._found = dict(zip(self.paths, fields))

    def choose(self, needs: Needs) -> Mapping[str, Any]:
        found = {name: self._found[name] for name in needs.columns}
        self._paths = {name: path for name, (path, _) in found.items()}
        self._outermost = list(dict.fromkeys(path[0] for path in self._paths.values()))
        self._is_as_stored = all(
            len(path) == 1 and _decoded_type(type) == type for path, type in found.values()
        )
        self._found = {}
        return {name: _decoded_type(found[name][1]) for name in needs.kept}

    def read(self, start: int, stops: Iterable[int]) -> Generator[Unparsed, None, None]:
        first = bisect.bisect_right(self.sizes[0], start) - 1
        with self._batches(first) as batches:
            runs = map(self._chosen, batches)
            for table in recut(runs, self.sizes[0][first], start, stops, pa.concat_batches):
                yield partial(Rows, table)

    @abstractmethod
    def _batches(self, first: int) -> Any:
        """A context manager for the record batches from this group on."""

    def _chosen(self, batch: Any) -> Any:
        if self._is_as_stored:
            return batch.select(self._outermost)
        columns = {}
        for name, (outermost, *inner) in self._paths.items():
            column = batch.column(outermost)
            for field in inner:
                column = column.flatten()[column.type.get_field_index(field)]
            type = _decoded_type(column.type)
            columns[name] = column if type == column.type else column.cast(type)
        return batch_of(columns, len(batch))

    def _measure(self, batches: Iterable[Any]) -> None:
        rows, sizes = [0], [0]
        for batch in batches:
            rows.append(rows[-1] + len(batch))
            sizes.append(sizes[-1] + batch.nbytes)
        self.rows, self.sizes = rows[-1], (rows, sizes)


class ArrowSource(TypedSource):
    """The IPC file format, which is also Feather 2, or the IPC stream format."""

    def __init__(self, file: DataFile, wanted: Wanted, options: ReadOptions) -> None:
        self.name, self._file = file.place.name, file.place
        with native(self._file) as stream:
            schema, batches = _record_batches(stream, 0)
            self._has(schema)
            self._measure(batches)

    @contextmanager
    def _batches(self, first: int) -> Iterator[Iterator[Any]]:
        with native(self._file) as stream:
            yield _record_batches(stream, first)[1]


class MemorySource(TypedSource):
    name = "the table"
    # So that `sizes` tells where the long rows are.
    _GROUP_ROWS = 1 << 12

    def __init__(self, table: Any) -> None:
        self._groups = table.to_batches(self._GROUP_ROWS)
        self._has(table.schema)
        self._measure(self._groups)

    @contextmanager
    def _batches(self, first: int) -> Iterator[Iterator[Any]]:
        yield iter(self._groups[first:])


def _record_batches(stream: Any, first: int) -> tuple[pa.Schema, Iterator[Any]]:
    has_index = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if has_index:
        reader = pa.ipc.open_file(stream)
        batches: Iterator[Any] = map(reader.get_batch, range(first, reader.num_record_batches))
    else:
        reader = pa.ipc.open_stream(stream)
        batches = itertools.islice(reader, first, None)
    return reader.schema, map(_checked, batches)


def _checked(batch: Any) -> Any:
    """pyarrow trusts a file's lengths and offsets, and would read the memory beyond a buffer."""
    batch.validate()
    for column in batch.columns:
        # The full check would refuse a date with a time of day, which some writers store.
        column.validate(full=not pa.types.is_primitive(column.type))
    return batch


@contextmanager
def native(file: Place) -> Iterator[Any]:
    """pyarrow reads its own kind of file without the GIL."""
    with file.unzipped() as stream:
        if isinstance(file, LocalPlace) and not isinstance(stream, gzip.GzipFile):
            with pa.OSFile(file.path) as own:
                yield own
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
