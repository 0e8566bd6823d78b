"""Parquet and Arrow files."""

from contextlib import suppress
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from asyncflow.batch.values.columns import is_bytes, is_text, row_bytes
from asyncflow.batch.writers.writer import Writer
from asyncflow.errors import Error

GROUP_BYTES = 16 << 20
MAX_GROUP_ROWS = 1 << 17
# A column's dictionary is given up at this size, which ids soon reach.
DICTIONARY_BYTES = 1 << 17


class _GroupingWriter(Writer):
    """Row groups don't depend on how the rows arrived, so a resumed job gives the same bytes."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._held: list[Any] = []
        self._held_rows = self._held_bytes = 0

    def write(self, table: Any) -> None:
        for batch in table.to_batches():
            sizes = sum(map(row_bytes, batch.columns), np.zeros(len(batch), int))
            while len(batch):
                totals = self._held_bytes + np.cumsum(sizes[: MAX_GROUP_ROWS - self._held_rows])
                count = min(len(totals), int(totals.searchsorted(GROUP_BYTES)) + 1)
                self._held.append(batch[:count])
                self._held_rows, self._held_bytes = self._held_rows + count, int(totals[count - 1])
                batch, sizes = batch[count:], sizes[count:]
                if self._held_rows == MAX_GROUP_ROWS or self._held_bytes >= GROUP_BYTES:
                    self._write_group()

    def finish(self) -> None:
        if self._held:
            self._write_group()
        self._writer.close()

    def close(self) -> None:
        with suppress(OSError, ValueError, pa.ArrowException):
            self._writer.close()

    def _write_group(self) -> None:
        try:
            self._writer.write_batch(pa.concat_batches(self._held))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise Error(f"the output can't hold a kept value ({error}). Write .arrow, or keep less") from None
        self._held, self._held_rows, self._held_bytes = [], 0, 0


class ParquetWriter(_GroupingWriter):
    def __init__(self, stream: IO[bytes], schema: Any) -> None:
        # Scores and ids seldom repeat, and trying a dictionary for them takes longer than the rest.
        repeating = [field.name for field in schema if is_text(field.type) or is_bytes(field.type)]
        try:
            super().__init__(
                pq.ParquetWriter(
                    stream, schema, use_dictionary=repeating, dictionary_pagesize_limit=DICTIONARY_BYTES
                )
            )
        except pa.ArrowNotImplementedError as error:
            raise Error(f"Parquet can't hold a kept column ({error}). Write .arrow instead") from None


class ArrowWriter(_GroupingWriter):
    def __init__(self, stream: IO[bytes], schema: Any, indexed: bool) -> None:
        super().__init__((pa.ipc.new_file if indexed else pa.ipc.new_stream)(stream, schema))
