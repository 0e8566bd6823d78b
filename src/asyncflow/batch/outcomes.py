"""What can become of a row, and of a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from asyncflow.errors import Error


class JobError(Error):
    """A job began and had to stop, at a bad row or a failed write. Its checkpoint is kept."""


class TooManyRejects(JobError):
    pass


class BadValue(Exception):
    """A row can't be used. The message is the reason."""


class InDoubt(Exception):
    """A value needs an option to say what it means. That is no fault of one row, so the job stops."""


class Reject(NamedTuple):
    """Its fields are stored in checkpoints, by name."""

    # Counted from 0 over all the input files, blank lines left out.
    row: int
    reason: str
    # Where the record starts, in a text file.
    line: int | None
    text: str
    # A Python kernel failed, so the fault may lie with a service and not with the row.
    from_kernel: bool = False


@dataclass(frozen=True)
class Scored:
    """Each row from `start` to `stop` is in `table` or in `rejects`, in order."""

    start: int
    stop: int
    table: Any
    rejects: Sequence[Reject]
    # The rows in `table` for which `af.recover` gave its default.
    recovered: Sequence[int] = ()

    @staticmethod
    def joined(parts: Sequence[Scored]) -> Scored:
        tables = [part.table for part in parts if len(part.table)] or [parts[0].table]
        rejects = [reject for part in parts for reject in part.rejects]
        recovered = [row for part in parts for row in part.recovered]
        return Scored(parts[0].start, parts[-1].stop, joined_tables(tables), rejects, recovered)

    def between(self, start: int, stop: int) -> Scored:
        start, stop = max(start, self.start), min(stop, self.stop)
        first = start - self.start - sum(reject.row < start for reject in self.rejects)
        rejects = [reject for reject in self.rejects if start <= reject.row < stop]
        table = self.table.slice(first, stop - start - len(rejects))
        return Scored(start, stop, table, rejects, [row for row in self.recovered if start <= row < stop])

    def tally(self) -> Tally:
        return Tally(self.start, self.stop, len(self.table), self.rejects, len(self.recovered))


class Tally(NamedTuple):
    """What became of some rows, without their results."""

    start: int
    stop: int
    written: int
    rejects: Sequence[Reject]
    recovered: int


@dataclass(frozen=True)
class Summary:
    """`read == written + rejected`. Of the rows read, `resumed` had been done by an earlier run.

    Of the rows written, `recovered` got a default from `af.recover`. `escaped` counts the cells of CSV or TSV
    output that got an apostrophe, so that a spreadsheet doesn't run them.
    """

    read: int
    written: int
    rejected: int
    resumed: int
    seconds: float
    recovered: int = 0
    escaped: int = 0


def joined_tables(tables: Sequence[Any]) -> Any:
    for table in tables[1:]:
        require_schema(table.schema, tables[0].schema)
    return pa.concat_tables(tables)


def require_schema(own: Any, schema: Any) -> None:
    for field, usual in () if own.equals(schema) else zip(own, schema, strict=True):
        if field.type != usual.type:
            raise JobError(
                f"output '{field.name}' is {usual.type} for some rows and {field.type} for others, "
                "but a column has one type. Make the function give it one rank"
            )
