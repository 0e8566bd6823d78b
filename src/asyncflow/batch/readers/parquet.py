"""Parquet files, alone or in a Delta table."""

import io
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncflow.batch.inputs.selection import Wanted
from asyncflow.batch.readers.columnar import TypedSource, native
from asyncflow.batch.readers.source import DataFile, Needs, ReadOptions, batch_of
from asyncflow.batch.values.columns import unnested_values
from asyncflow.errors import Error

# With a buffer, a row group is decoded page by page, so its size doesn't decide the memory used.
BUFFER_BYTES = 1 << 18
# Decoding has a cost for each call, which small batches would pay too often.
DECODED_BYTES = 4 << 20
# Dictionaries can make rows far larger than they are in the file.
MAX_DECODED_ROWS = 1 << 15
_SPARK_KEYS = {b"org.apache.spark.version", b"org.apache.spark.sql.parquet.row.metadata"}
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"


class ParquetSource(TypedSource):
    def __init__(self, file: DataFile, wanted: Wanted, options: ReadOptions) -> None:
        self.name, self._file, self._delta = file.place.name, file.place, file.delta
        # pyarrow's own unit for INT96 is nanoseconds, which wrap round outside the years 1677 to 2262.
        self._int96_unit = "us"
        if file.delta is not None and file.delta.empty:
            self._has(file.delta.schema)
            self.rows, self.sizes, self._int96 = 0, ([0], [0]), set[str]()
            return
        with self._opened() as parquet:
            leaves = [parquet.schema.column(at) for at in range(parquet.metadata.num_columns)]
            int96 = [
                path
                for path, leaf in zip(parquet.reader.column_paths, leaves)
                if leaf.physical_type == "INT96"
            ]
            self._int96 = {path[0] for path in int96}
            self._is_from_spark = bool(_SPARK_KEYS & (parquet.metadata.metadata or {}).keys())
            self._has(self._schema(parquet))
            counts = (parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups))
            self._stored_starts = [0, *itertools.accumulate(counts)]
        deleted = np.zeros(0) if file.delta is None else file.delta.deleted
        starts = (self._stored_starts - deleted.searchsorted(self._stored_starts)).tolist()
        self.rows, self.sizes = starts[-1], (starts, starts)

    def choose(self, needs: Needs) -> Mapping[str, Any]:
        int96 = list(self._int96 & {self._found[name][0][0] for name in needs.columns})
        if int96 and self._delta is None and not self._is_from_spark and self._has_nanoseconds(int96):
            self._int96_unit = "ns"
            with self._opened() as parquet:
                self._has(self._schema(parquet))
        types = super().choose(needs)
        if self.rows:
            with self._opened() as parquet:
                self.sizes = self.sizes[0], [0, *itertools.accumulate(self._group_bytes(parquet))]
        return types

    def _group_bytes(self, parquet: Any) -> Iterator[int]:
        """Of the chosen columns. A dictionary makes values smaller in the file than they will be."""
        names = set(self._outermost if self._delta is None else map(_stored_name, self._fields(parquet)))
        leaves = [at for at, path in enumerate(parquet.reader.column_paths) if path[0] in names]
        _check_footer(parquet.metadata, leaves)
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
            yield sum(
                max(each.total_uncompressed_size, 4 * each.num_values) for each in map(group.column, leaves)
            )

    def _fields(self, parquet: Any) -> list[Any]:
        return list(map(self._schema(parquet).field, self._outermost))

    def _schema(self, parquet: Any) -> Any:
        if self._delta is not None:
            return self._delta.schema
        # To Spark, INT96 is an instant. Without a zone, it would read the output as a time on a local clock.
        instants = self._int96 if self._is_from_spark else ()
        if not instants:
            return parquet.schema_arrow
        return pa.schema(
            field.with_type(pa.timestamp("us", "UTC"))
            if field.name in instants and pa.types.is_timestamp(field.type)
            else field
            for field in parquet.schema_arrow
        )

    def _has_nanoseconds(self, columns: list[str]) -> bool:
        """Hive and Impala can store them. No Arrow type holds both those and far dates."""
        has_fraction = has_far_date = False
        with self._opened("us") as coarse, self._opened("ns") as fine:
            for batches in zip(coarse.iter_batches(columns=columns), fine.iter_batches(columns=columns)):
                for pair in zip(*(unnested_values(batch.to_struct_array()) for batch in batches)):
                    if pair[0].type != pair[1].type:
                        micros, nanos = (each.drop_null().cast(pa.int64()).to_numpy() for each in pair)
                        has_fraction |= bool((micros * 1000 != nanos).any())
                        has_far_date |= bool((abs(micros) >= 2**63 // 1000).any())
        if has_fraction and has_far_date:
            raise Error(
                f"the timestamps in {', '.join(map(repr, columns))} have both nanoseconds and dates "
                "outside the years 1677 to 2262, and no type holds both. Round them to microseconds"
            )
        return has_fraction

    @contextmanager
    def _batches(self, first: int) -> Iterator[Iterator[Any]]:
        with self._opened() as parquet:
            yield self._decoded(parquet, first)

    def _decoded(self, parquet: Any, first: int) -> Iterator[Any]:
        stored, schema = parquet.schema_arrow, self._schema(parquet)
        is_as_stored = self._delta is None and schema.equals(stored)
        fields = [] if is_as_stored else self._fields(parquet)
        columns = (
            self._outermost
            if is_as_stored
            else [name for name in map(_stored_name, fields) if name in stored.names]
        )
        # One group at a time: a reader of several keeps something of each until it is closed.
        for group in range(first, parquet.num_row_groups):
            at, stop = self._stored_starts[group : group + 2]
            row_bytes = 1 + (self.sizes[1][group + 1] - self.sizes[1][group]) // max(1, stop - at)
            size = 1 << max(1, min(DECODED_BYTES // row_bytes, MAX_DECODED_ROWS)).bit_length() - 1
            for batch in parquet.iter_batches(size, [group], columns, use_threads=False) if at < stop else ():
                count = len(batch)
                if not is_as_stored:
                    batch = batch_of(
                        _conformed(dict(zip(batch.column_names, batch.columns)), fields, count), count
                    )
                yield batch if self._delta is None else _without(batch, self._delta.deleted, at)
                at += count

    @contextmanager
    def _opened(self, int96_unit: str | None = None) -> Iterator[Any]:
        with native(self._file) as stream:
            yield pq.ParquetFile(
                stream,
                pre_buffer=False,
                buffer_size=BUFFER_BYTES,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit or self._int96_unit,
            )


class _Unread(io.RawIOBase):
    """Stands for a file of any length, and stops a reader at its first read."""

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.tell()

    def tell(self) -> int:
        return 2**62

    def read(self, size: int = -1) -> bytes:
        raise EOFError


def _check_footer(metadata: Any, leaves: list[int]) -> None:
    """A damaged entry aborts the process in a row group's `column()`, but is an error to a reader."""
    stream = pa.PythonFile(_Unread(), "r")
    reader = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False, buffer_size=1).reader
    for group in range(metadata.num_row_groups):
        with suppress(EOFError):
            next(reader.iter_batches(1, [group], leaves, use_threads=False), None)


def _without(batch: Any, deleted: Any, at: int) -> Any:
    first, last = deleted.searchsorted([at, at + len(batch)])
    return batch.take(np.delete(np.arange(len(batch)), deleted[first:last] - at)) if first < last else batch


def _stored_name(field: Any) -> str:
    return str((field.metadata or {}).get(_PHYSICAL_NAME, b"").decode() or field.name)


def _conformed(stored: Mapping[str, Any], fields: Any, count: int) -> dict[str, Any]:
    """A table's columns from those of a file, which may lack some, or have other names for them."""
    columns = {field.name: (stored.get(_stored_name(field)), field.type) for field in fields}
    return {
        name: pa.nulls(count, type) if own is None else _cast(own, type)
        for name, (own, type) in columns.items()
    }


def _cast(column: Any, type: Any) -> Any:
    if pa.types.is_struct(type):
        children = _conformed(dict(zip(column.type.names, column.flatten())), type, len(column))
        return pa.StructArray.from_arrays(children.values(), fields=list(type), mask=column.is_null())
    if pa.types.is_list(type) and pa.types.is_nested(type.value_type):
        column = pa.concat_arrays([column])  # Offsets from 0, as a mask needs.
        values = _cast(column.values, type.value_type)
        return pa.ListArray.from_arrays(column.offsets, values, type, mask=column.is_null())
    return column if column.type == type else column.cast(type)
