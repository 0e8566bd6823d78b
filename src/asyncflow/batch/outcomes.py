"""What can become of a row, and of a job."""

from dataclasses import dataclass
from typing import NamedTuple

from asyncflow.errors import Error


class JobError(Error):
    """A job began and had to stop, at a bad row or a failed write. Its checkpoint is kept."""


class BadValue(Exception):
    """A row can't be used. The message is the reason."""


class Reject(NamedTuple):
    # Counted from 0 within its file, blank lines left out.
    row: int
    reason: str
    # Where the record starts and what it says, in a text file.
    line: int | None = None
    text: str | None = None


@dataclass(frozen=True)
class Summary:
    """`read == written + rejected`. Of the rows read, `resumed` had been done by an earlier run."""

    read: int
    written: int
    rejected: int
    resumed: int
    seconds: float


def place_of(file: str, row: int, line: int | None) -> str:
    return f"{file}, row {row + 1}" if line is None else f"{file}, line {line}"


def too_many_rejects(file: str, reject: Reject, limit: int | None) -> JobError:
    """A limit of None means that there is no rejects file."""
    remedy = (
        "To set bad rows aside and go on, add --rejects FILE"
        if limit is None
        else f"That is more than the limit of {limit:,} bad rows. To go on, raise --max-rejects"
    )
    return JobError(f"{place_of(file, reject.row, reject.line)}: {reject.reason}. {remedy}")
