"""A writer for each format. It is given tables of one schema, and a stream that may be unable to seek."""

from collections.abc import Callable
from functools import partial
from typing import IO, Any, Protocol

from asyncflow.batch.writers.arrays import ArrayWriter
from asyncflow.batch.writers.columnar import ArrowWriter, ParquetWriter
from asyncflow.batch.writers.text import DelimitedWriter, JsonLinesWriter


class Writer(Protocol):
    """Its constructor raises `Error` for a schema that the format can't hold."""

    def write(self, table: Any) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Lets go of what it holds, finished or not."""


WRITERS: dict[str, Callable[[IO[bytes], Any], Writer]] = {
    "parquet": ParquetWriter,
    "arrow": partial(ArrowWriter, indexed=True),
    "arrows": partial(ArrowWriter, indexed=False),
    "csv": partial(DelimitedWriter, delimiter=","),
    "tsv": partial(DelimitedWriter, delimiter="\t"),
    "jsonl": JsonLinesWriter,
    "npy": partial(ArrayWriter, zipped=False),
    "npz": partial(ArrayWriter, zipped=True),
}
