"""The output and the rejects file. They grow under hidden names, and get their own once they are whole."""

import gzip
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Any, cast

import pyarrow as pa

from asyncflow.batch.job.checkpoint import writing
from asyncflow.batch.job.plan import Job
from asyncflow.batch.outcomes import JobError, Scored, require_schema
from asyncflow.batch.readers.source import printable
from asyncflow.batch.storage import Place
from asyncflow.batch.writers import WRITERS, Writer
from asyncflow.errors import Error

# The default, 9, takes several times as long for a few percent.
GZIP_LEVEL = 6
REJECTS = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "line": pa.int64(), "reason": pa.string(), "text": pa.string()}
)


class Draft:
    """One file. `schema` serves if no row comes."""

    def __init__(self, target: Place, schema: Any) -> None:
        self._target, self._schema = target, schema
        self._partial = target.beside(f".{target.base}.partial")
        self._streams = ExitStack()
        self._writer: Writer | None = None
        # A column that the format can't hold is best refused before any work is done.
        try:
            WRITERS[target.format or "jsonl"](pa.MockOutputStream(), schema).close()
        except Error as error:
            raise Error(f"can't write {target}: {error}") from None

    def write(self, table: Any) -> None:
        if len(table):
            with writing(self._target):
                writer = self._writer or self._open(table.schema)
                require_schema(table, self._schema)
                writer.write(table)

    def finish(self) -> None:
        with writing(self._target):
            (self._writer or self._open(self._schema)).finish()
            self._streams.close()
            self._partial.sync()

    def publish(self) -> None:
        with writing(self._target):
            self._partial.move_to(self._target)
        with suppress(OSError):  # Some file systems can't sync a folder.
            self._target.beside("").sync()

    def discard(self) -> None:
        """A resumed job writes it again from the checkpoint."""
        with suppress(OSError):
            self._streams.close()
        with suppress(OSError):
            self._partial.remove()

    def _open(self, schema: Any) -> Writer:
        stream = self._streams.enter_context(self._partial.open("wb"))
        if self._target.base.lower().endswith(".gz"):
            zipped = gzip.GzipFile("", "wb", GZIP_LEVEL, stream, mtime=0)
            stream = cast(IO[bytes], self._streams.enter_context(zipped))
        self._schema, self._writer = schema, WRITERS[self._target.format or "jsonl"](stream, schema)
        self._streams.callback(self._writer.close)
        return self._writer


class Output:
    """Takes a job's rows in order, and holds that each comes exactly once."""

    def __init__(self, job: Job, schema: Any, results: Place, rejects: Place | None) -> None:
        self._job = job
        self._results = Draft(results, schema)
        self._rejects = None if rejects is None else Draft(rejects, REJECTS)
        self._drafts = [draft for draft in (self._rejects, self._results) if draft is not None]
        self.written = self.rejected = 0

    @property
    def read(self) -> int:
        return self.written + self.rejected

    def add(self, scored: Scored) -> None:
        self._job.check_rejects(self.rejected, scored.rejects)
        if (scored.start, scored.stop) != (self.read, self.read + len(scored.table) + len(scored.rejects)):
            raise JobError(
                f"rows {scored.start:,} to {scored.stop:,} don't add up. This is a fault in asyncflow"
            )
        self._results.write(scored.table)
        if self._rejects is not None and scored.rejects:
            records = []
            for reject in scored.rejects:
                source, row = self._job.locate(reject.row)
                records.append({**reject._asdict(), "file": printable(source.file.name), "row": row + 1})
            self._rejects.write(pa.Table.from_pylist(records, REJECTS))
        self.written += len(scored.table)
        self.rejected += len(scored.rejects)

    def publish(self, last_check: Callable[[], None]) -> None:
        """The results come last, so that if they are there, so are the rejects."""
        if self.read != self._job.rows:
            raise JobError(
                f"only {self.read:,} of {self._job.rows:,} rows came. This is a fault in asyncflow"
            )
        for draft in self._drafts:
            draft.finish()
        last_check()
        for draft in self._drafts:
            draft.publish()

    def discard(self) -> None:
        for draft in self._drafts:
            draft.discard()
