"""A file that grows under a hidden name, and gets its own once it is whole."""

import gzip
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, cast

import pyarrow as pa

from asyncflow.batch.outcomes import JobError, require_schema
from asyncflow.batch.storage import Place
from asyncflow.batch.writers.writer import Writer
from asyncflow.errors import Error

# The default, 9, takes several times as long for a few percent.
GZIP_LEVEL = 6


class Draft:
    """`schema` serves if no row comes."""

    def __init__(self, target: Place, schema: Any, partial: Place | None = None) -> None:
        self._target, self.schema = target, schema
        self._partial = partial or target.beside(f".{target.base}.partial")
        self._streams = ExitStack()
        self._writer: Writer | None = None
        self._is_on_disk = False

    @property
    def escaped(self) -> int:
        return 0 if self._writer is None else self._writer.escaped

    def write(self, table: Any) -> None:
        if len(table):
            with writing(self._target):
                writer = self._writer or self._open(table.schema)
                require_schema(table.schema, self.schema)
                writer.write(table)

    def finish(self) -> None:
        with writing(self._target):
            (self._writer or self._open(self.schema)).finish()
            self._streams.close()
            self._partial.sync()

    def publish(self) -> None:
        with writing(self._target):
            self._partial.move_to(self._target)
        self._is_on_disk = False
        with suppress(OSError):  # Some file systems can't sync a folder.
            self._target.resolved().parent.sync()

    def discard(self) -> None:
        """A resumed job writes it again from the checkpoint."""
        with suppress(OSError):
            self._streams.close()
        with suppress(OSError):
            if self._is_on_disk:
                self._partial.remove()

    def _open(self, schema: Any) -> Writer:
        self._is_on_disk = True
        stream = self._streams.enter_context(self._partial.open("wb"))
        if self._target.base.lower().endswith(".gz"):
            zipped = gzip.GzipFile("", "wb", GZIP_LEVEL, stream, mtime=0)
            stream = cast(IO[bytes], self._streams.enter_context(zipped))
        self.schema, self._writer = schema, _writer_for(self._target.format, stream, schema)
        self._streams.callback(self._writer.close)
        return self._writer


def check_writable(target: Place, format: str | None, schema: Any) -> None:
    """A column that the format can't hold is best refused before any work is done."""
    try:
        _writer_for(format, pa.MockOutputStream(), schema).close()
    except Error as error:
        raise Error(f"can't write {target}: {error}") from None


@contextmanager
def writing(place: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise JobError(
            f"can't write {place}: {reason}. Put that right, and the same command resumes"
        ) from error


def _writer_for(format: str | None, stream: IO[bytes], schema: Any) -> Writer:
    """A job's start waits only for the writer that it needs."""
    if format in ("parquet", "arrow", "arrows"):
        from asyncflow.batch.writers.columnar import ArrowWriter, ParquetWriter

        return (
            ParquetWriter(stream, schema)
            if format == "parquet"
            else ArrowWriter(stream, schema, format == "arrow")
        )
    if format in ("npy", "npz"):
        from asyncflow.batch.writers.arrays import ArrayWriter

        return ArrayWriter(stream, schema, zipped=format == "npz")
    from asyncflow.batch.writers.text import DelimitedWriter, JsonLinesWriter

    if format in ("csv", "tsv"):
        return DelimitedWriter(stream, schema, "," if format == "csv" else "\t")
    return JsonLinesWriter(stream, schema)
