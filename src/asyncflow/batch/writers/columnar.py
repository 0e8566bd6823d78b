"""Parquet and Arrow files."""

from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from asyncflow.batch.columns import is_bytes, is_text
from asyncflow.errors import Error

GROUP_BYTES = 16 << 20
MAX_GROUP_ROWS = 1 << 17


class _GroupingWriter:
    """Row groups don't depend on how the rows arrived, so a resumed job gives the same bytes."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._held: Any = None
        self._group_rows = 0

    def write(self, table: Any) -> None:
        if not len(table):
            return
        if self._held is None:
            # A copy, whose size doesn't depend on whether the rows around it have nulls.
            first = table.take([0])
            self._group_rows = (
                1 << max(1, min(MAX_GROUP_ROWS, GROUP_BYTES // (first.nbytes + 1))).bit_length() - 1
            )
        self._held = table if self._held is None else pa.concat_tables([self._held, table])
        # The second test is for rows that are far larger than the first.
        while len(self._held) >= self._group_rows or self._held.nbytes > 8 * GROUP_BYTES:
            self._write_group()

    def finish(self) -> None:
        if self._held is not None and len(self._held):
            self._write_group()
        self._writer.close()

    def close(self) -> None:
        with suppress(OSError, ValueError, pa.ArrowException):
            self._writer.close()

    def _write_group(self) -> None:
        self._writer.write_table(self._held.slice(0, self._group_rows).combine_chunks())
        self._held = self._held.slice(min(self._group_rows, len(self._held)))


class ParquetWriter(_GroupingWriter):
    def __init__(self, stream: IO[bytes], schema: Any) -> None:
        # Scores and ids seldom repeat, and trying a dictionary for them takes longer than the rest.
        repeating = [field.name for field in schema if is_text(field.type) or is_bytes(field.type)]
        try:
            super().__init__(pq.ParquetWriter(stream, schema, use_dictionary=repeating))
        except pa.ArrowNotImplementedError as error:
            raise Error(f"Parquet can't hold a kept column ({error}). Write .arrow instead") from None


class ArrowWriter(_GroupingWriter):
    def __init__(self, stream: IO[bytes], schema: Any, indexed: bool) -> None:
        super().__init__((pa.ipc.new_file if indexed else pa.ipc.new_stream)(stream, schema))
