"""A folder of Parquet parts.

They are written in a hidden folder, which any machine may do, and put in place together.
"""

import os
import re
import secrets
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from asyncflow.batch.outcomes import Scored, Tally, require_schema
from asyncflow.batch.storage import TRIAL, LocalPlace, Place
from asyncflow.batch.writers.drafts import Draft, writing
from asyncflow.errors import Error

SUCCESS = "_SUCCESS"
# A part is named after its first row.
_PART = re.compile(r"part-[0-9]{12}\.parquet")
_MOVES_AT_ONCE = 16


class Part(NamedTuple):
    """One that is written. It has no file if it has no row."""

    tally: Tally
    schema: Any


class PartWriter:
    """Takes the rows from `start` on, in order."""

    def __init__(self, staging: Place, start: int, schema: Any) -> None:
        # A worker that was given up for dead may still be writing the same part.
        partial = staging.parent / f".{secrets.token_hex(8)}.partial"
        self._draft = Draft(staging / _name_of(start), schema, partial)
        self._tally = Tally(start, start, 0, [], 0)

    def write(self, scored: Scored) -> None:
        self._draft.write(scored.table)
        start, _, written, rejects, recovered = self._tally
        written, recovered = written + len(scored.table), recovered + len(scored.recovered)
        self._tally = Tally(start, scored.stop, written, [*rejects, *scored.rejects], recovered)

    def finish(self, even_if_empty: bool = False) -> Part:
        if self._tally.written or even_if_empty:
            self._draft.finish()
            self._draft.publish()
        return Part(self._tally, self._draft.schema)

    def discard(self) -> None:
        self._draft.discard()


class Parts:
    """`starts` has the first row of each part, and the number of rows."""

    escaped = 0

    def __init__(self, target: Place, schema: Any, checkpoint: Place, starts: Sequence[int]) -> None:
        self._target, self.schema, self._starts = target, schema, starts
        self.staging = checkpoint / f"parts-{secrets.token_hex(8)}"
        self._writer: PartWriter | None = None
        self._names: list[str] = []
        self._count = 0

    def begin(self) -> None:
        with writing(self.staging):
            self.staging.make_folder()

    def write(self, scored: Scored) -> None:
        at = scored.start
        while at < scored.stop:
            start, stop = self._starts[self._count : self._count + 2]
            self._writer = self._writer or PartWriter(self.staging, start, self.schema)
            self._writer.write(scored.between(at, stop))
            at = min(stop, scored.stop)
            if at == stop:
                self.add(self._writer.finish())
                self._writer = None

    def add(self, part: Part) -> None:
        self._count += 1
        if part.tally.written:
            self.schema = self.schema if self._names else part.schema
            require_schema(part.schema, self.schema)
            self._names.append(_name_of(part.tally.start))

    def finish(self) -> None:
        if not self._names:  # So that readers learn the columns.
            PartWriter(self.staging, 0, self.schema).finish(even_if_empty=True)
            self._names.append(_name_of(0))

    def publish(self) -> None:
        with writing(self._target):
            if isinstance(self._target, LocalPlace):
                self._swap_folders()
            else:
                self._move_parts()

    def discard(self) -> None:
        if self._writer is not None:
            self._writer.discard()
        with suppress(OSError):
            self.staging.remove()

    def _swap_folders(self) -> None:
        (self.staging / SUCCESS).write(b"", durable=True)
        self.staging.sync()
        target = self._target.resolved()
        if target.exists():
            shutil.copymode(target.path, self.staging.path)
            os.rename(target.path, f"{self.staging.path}-replaced")
        os.rename(self.staging.path, target.path)
        with suppress(OSError):
            target.parent.sync()

    def _move_parts(self) -> None:
        """A store can't rename a folder.

        The old parts go before any new one comes, and `_SUCCESS` says when all have.
        """
        target = self._target
        (target / SUCCESS).remove()
        target.remove_children(filter(_PART.fullmatch, target.children()))
        target.make_folder()
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as threads:
            list(threads.map(lambda name: (self.staging / name).move_to(target / name), self._names))
        (target / SUCCESS).write(b"")


def holds_output(folder: Place) -> bool:
    """Whether the folder has the parts of an earlier job. Raises if it has anything else."""
    children = folder.children()
    for name, status in sorted(children.items()):
        if status.kind != "file" or not (name in (SUCCESS, TRIAL) or _PART.fullmatch(name)):
            raise Error(
                f"{folder} holds {name}, which is not a part that a job wrote. Such a folder is never "
                "emptied, even with --overwrite: choose a new or an empty one"
            )
    return bool(children)


def _name_of(start: int) -> str:
    return f"part-{start:012}.parquet"
