"""CSV, TSV and JSON Lines, in UTF-8."""

from abc import abstractmethod
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.values.cells import csv_cells, json_records
from asyncflow.batch.writers.writer import Writer


class _LineWriter(Writer):
    def __init__(self, stream: IO[bytes], schema: Any) -> None:
        self._stream = stream

    @abstractmethod
    def _lines(self, table: Any) -> Any: ...

    def write(self, table: Any) -> None:
        if len(table):
            lines = self._lines(table)
            text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
            self._stream.write(text[0].as_buffer())
            self._stream.write(b"\n")

    def finish(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        del self._stream


class JsonLinesWriter(_LineWriter):
    def _lines(self, table: Any) -> Any:
        return json_records(dict(zip(table.column_names, table.columns)))


class DelimitedWriter(_LineWriter):
    def __init__(self, stream: IO[bytes], schema: Any, delimiter: str) -> None:
        super().__init__(stream, schema)
        self._delimiter = delimiter
        self.write(pa.table({name: [name] for name in schema.names}))

    def _lines(self, table: Any) -> Any:
        cells, escaped = zip(*(csv_cells(column, self._delimiter) for column in table.columns))
        self.escaped += sum(escaped)
        lines = pc.binary_join_element_wise(*cells, self._delimiter)
        # Readers skip a blank line.
        return pc.if_else(pc.equal(lines, ""), '""', lines) if len(cells) == 1 else lines
