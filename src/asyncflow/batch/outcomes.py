"""What can become of a row, and of a job."""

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

    @staticmethod
    def joined(parts: Sequence["Scored"]) -> "Scored":
        tables = [part.table for part in parts if len(part.table)] or [parts[0].table]
        rejects = [reject for part in parts for reject in part.rejects]
        return Scored(parts[0].start, parts[-1].stop, joined_tables(tables), rejects)


@dataclass(frozen=True)
class Summary:
    """`read == written + rejected`. Of the rows read, `resumed` had been done by an earlier run."""

    read: int
    written: int
    rejected: int
    resumed: int
    seconds: float


def joined_tables(tables: Sequence[Any]) -> Any:
    for table in tables[1:]:
        require_schema(table, tables[0].schema)
    return pa.concat_tables(tables)


def require_schema(table: Any, schema: Any) -> None:
    for field, usual in zip(table.schema, schema, strict=True):
        if field.type != usual.type:
            raise JobError(
                f"output '{field.name}' is {usual.type} for some rows and {field.type} for others, "
                "but a column has one type. Make the function give it one rank"
            )
