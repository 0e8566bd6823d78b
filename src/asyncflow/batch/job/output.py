"""The output and the rejects file: where they may go, and that each row reaches one of them exactly once."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from asyncflow.batch.job.plan import Job
from asyncflow.batch.outcomes import JobError, Scored, Tally
from asyncflow.batch.readers.source import printable
from asyncflow.batch.storage import KNOWN_SUFFIXES, LocalPlace, Place
from asyncflow.batch.writers.drafts import Draft, check_writable
from asyncflow.batch.writers.parts import Part, Parts, holds_output
from asyncflow.errors import Error

REJECTS = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "line": pa.int64(), "reason": pa.string(), "text": pa.string()}
)


class Targets:
    """`results` is None for a table in memory."""

    def __init__(self, results: Place | None, rejects: Place | None) -> None:
        self.rejects = rejects
        self.all = [target for target in (results, rejects) if target is not None]
        self.folder = results if results is not None and _is_folder(results) else None
        if results is not None and self.folder is None and results.format is None:
            raise Error(
                f"can't tell the format of {results}. Its name must end in {KNOWN_SUFFIXES}; "
                "or in /, for a folder of Parquet parts"
            )
        if results is not None and rejects is not None and results.holds(rejects):
            if self.folder is None:
                raise Error(f"{results} can't be both the output and the rejects file")
            raise Error(f"the rejects file {rejects} can't be inside {results}, which holds only parts")
        if rejects is not None and rejects.format in ("npy", "npz"):
            raise Error(f"the rejects file {rejects} can't be an array. Try .csv or .jsonl")
        for target in self.all:
            self._check_place(target)

    def check_apart_from(self, inputs: Sequence[Place]) -> None:
        for target in self.all:
            if any(map(target.holds, inputs)):
                raise Error(
                    f"{target} is among the inputs, so it can't be written. Choose another name or folder"
                )

    def check_absent(self, may_replace: bool, kind: type[Error]) -> None:
        for target in self.all:
            try:
                exists = holds_output(target) if target is self.folder else target.exists()
            except OSError as error:
                raise kind(f"can't write {target}: {error.strerror or error}") from error
            if exists and not may_replace:
                raise kind(f"{target} already exists. To replace it, add --overwrite")

    def _check_place(self, target: Place) -> None:
        if isinstance(target, LocalPlace):
            wanted = "folder" if target is self.folder else "file"
            if os.path.exists(target.path) and target.kind() != wanted:
                raise Error(
                    f"can't write {target}: it is not a {wanted if wanted == 'folder' else 'regular file'}"
                )
            if not os.path.isdir(target.resolved().parent.path):
                raise Error(f"can't write {target}: there is no folder {target.parent}")
            is_fixed = os.path.ismount(target.address) or target.address == os.path.realpath(".")
        else:
            is_fixed = not target.parent.path
        if is_fixed and target is self.folder:
            raise Error(
                f"can't write {target}: a job replaces its folder whole, and keeps its checkpoint beside it. "
                f"Name a folder inside it, such as {target / 'scores'}/"
            )


def _is_folder(target: Place) -> bool:
    """`pathlib` drops the slash at the end of a name."""
    is_local_folder = isinstance(target, LocalPlace) and os.path.isdir(target.path)
    return target.name.endswith(("/", os.sep)) or (is_local_folder and target.format is None)


class Ledger:
    """Counts a job's rows as they come, in order, and writes down the bad ones."""

    def __init__(self, job: Job, rejects: Place | None) -> None:
        self._job = job
        self.draft = None if rejects is None else Draft(rejects, REJECTS)
        self.written = self.rejected = self.recovered = 0

    @property
    def read(self) -> int:
        return self.written + self.rejected

    def add(self, tally: Tally) -> None:
        self._job.check_rejects(self.rejected, tally.rejects)
        if (tally.start, tally.stop) != (self.read, self.read + tally.written + len(tally.rejects)):
            raise JobError(
                f"rows {tally.start:,} to {tally.stop:,} don't add up. This is a fault in asyncflow"
            )
        if self.draft is not None and tally.rejects:
            records = []
            for reject in tally.rejects:
                file, row = self._job.origin(reject.row)
                records.append({**reject._asdict(), "file": printable(file), "row": row})
            self.draft.write(pa.Table.from_pylist(records, REJECTS))
        self.written += tally.written
        self.rejected += len(tally.rejects)
        self.recovered += tally.recovered

    def check_complete(self) -> None:
        if self.read != self._job.rows:
            raise JobError(
                f"only {self.read:,} of {self._job.rows:,} rows came. This is a fault in asyncflow"
            )


class Output:
    def __init__(self, job: Job, schema: Any, targets: Targets) -> None:
        self._targets, self._schema = targets, schema
        check_writable(targets.all[0], "parquet" if targets.folder else targets.all[0].format, schema)
        self.ledger = Ledger(job, targets.rejects)
        self.results: Draft | Parts = Draft(targets.all[0], schema)

    def divide(self, checkpoint: Place, starts: Sequence[int]) -> Parts | None:
        """If the output is a folder, it gets a part from each start to the next."""
        if self._targets.folder is None:
            return None
        self.results = parts = Parts(self._targets.folder, self._schema, checkpoint, starts)
        parts.begin()
        return parts

    def add(self, done: Scored | Part) -> None:
        """Rows to write, or a part that a worker has written."""
        if isinstance(done, Part):
            assert isinstance(self.results, Parts)
            self.ledger.add(done.tally)
            self.results.add(done)
        else:
            self.ledger.add(done.tally())
            self.results.write(done) if isinstance(self.results, Parts) else self.results.write(done.table)

    def publish(self, last_check: Callable[[], None]) -> None:
        """The results come last, so that if they are there, so are the rejects."""
        self.ledger.check_complete()
        for draft in self._drafts:
            draft.finish()
        last_check()
        for draft in self._drafts:
            draft.publish()

    def discard(self) -> None:
        for draft in self._drafts:
            draft.discard()

    @property
    def _drafts(self) -> list[Draft | Parts]:
        return [draft for draft in (self.ledger.draft, self.results) if draft is not None]
