"""A job's plan: its files, their columns and how their rows are called. It pickles, for Dask's workers."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from asyncflow.batch.job.calling import Calling
from asyncflow.batch.job.feeding import AmbiguousRow, Feeder
from asyncflow.batch.job.pace import Pace, bytes_per_row
from asyncflow.batch.outcomes import JobError, Reject, TooManyRejects
from asyncflow.batch.readers import reading, survey
from asyncflow.batch.readers.source import ReadOptions, Rows, Source
from asyncflow.batch.selection import Wanted
from asyncflow.batch.storage import Place
from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.interface import Interface
from asyncflow.ir import STRING

# The default batch size is judged from this many rows.
SAMPLE_ROWS = 16


@dataclass(frozen=True)
class Settings:
    columns: Mapping[str, tuple[str, ...]]
    keep: tuple[str, ...]
    reading: ReadOptions
    nulls_as_nan: bool
    binary_strings: bool
    batch_size: int | None
    concurrency: int | None
    retries: int
    # None if there is no rejects file.
    max_rejects: int | None


@dataclass(frozen=True)
class Chunk:
    """Rows of one file, the first of which is row `start` of the job."""

    source: Source
    rows: Rows
    start: int


@dataclass(frozen=True)
class Job:
    """Its rows are numbered from 0, through all the files in order."""

    settings: Settings
    sources: Sequence[Source]
    kept_types: Mapping[str, Any]
    calling: Calling
    pace: Pace

    @staticmethod
    def plan(function: Function, files: Sequence[Place], settings: Settings) -> Job:
        interface = Interface(function)
        interface.prepare()
        calling = Calling.of(function, interface, settings.batch_size)
        sources = _surveyed(files, _wanted(interface, settings), settings.reading)
        kept_types = _kept_types(sources)
        for name in kept_types.keys() & interface.outputs.keys():
            raise Error(
                f"'{name}' is both a kept column and an output. Rename it, with --keep NEW_NAME={name}"
            )
        stored_bytes, length = _measured(sources, interface, calling)
        row_bytes = max(stored_bytes, bytes_per_row(function, length))
        concurrency = 1 if calling.stateful else settings.concurrency
        pace = Pace.of(interface, row_bytes, settings.batch_size, concurrency)
        return Job(settings, sources, kept_types, calling, pace)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(source.rows for source in self.sources)]

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def locate(self, row: int) -> tuple[Source, int]:
        """A row's file, and its number there."""
        at = bisect.bisect_right(self._starts, row) - 1
        return self.sources[at], row - self._starts[at]

    def next_boundary(self, row: int) -> int:
        """The first row from this one on at which a chunk would begin, in a run from the start."""
        if row >= self.rows:
            return self.rows
        source, own = self.locate(row)
        return row + min(-own % self.pace.chunk_size, source.rows - own)

    def chunks(self, start: int, stop: int) -> Generator[Chunk, None, None]:
        while start < stop:
            source, first = self.locate(start)
            offset, last = start - first, min(source.rows, first + stop - start)
            with (
                reading(source.file, JobError),
                closing(source.read(first, last, self.pace.chunk_size)) as parts,
            ):
                for rows in parts:
                    yield Chunk(source, rows, start)
                    start += rows.count
            if start != offset + last:
                raise JobError(f"{source.file} ends early: it is damaged, or was changed while the job ran")

    def place(self, row: int, line: int | None) -> str:
        source, own = self.locate(row)
        return f"{source.file}, row {own + 1}" if line is None else f"{source.file}, line {line}"

    def check_rejects(self, earlier: int, rejects: Sequence[Reject]) -> None:
        """Raises at the first of these that is one too many."""
        limit = self.settings.max_rejects
        if rejects and earlier + len(rejects) > (limit or 0):
            reject = rejects[max(0, (limit or 0) - earlier)]
            remedy = (
                "To set bad rows aside and go on, add --rejects FILE"
                if limit is None
                else f"That is more than the limit of {limit:,} bad rows. To go on, raise --max-rejects"
            )
            raise TooManyRejects(f"{self.place(reject.row, reject.line)}: {reject.reason}. {remedy}")


def _wanted(interface: Interface, settings: Settings) -> Wanted:
    inputs = interface.inputs
    for name in settings.columns.keys() - inputs.keys():
        raise Error(f"--column names {name!r}, which is not an input. The inputs are: {', '.join(inputs)}")
    return Wanted(
        {name: settings.columns.get(name, (name,)) for name in inputs},
        settings.keep,
        frozenset(name for name, port in inputs.items() if port.optional and name not in settings.columns),
        frozenset(name for name, port in inputs.items() if port.spec.dtype != STRING),
    )


def _surveyed(files: Sequence[Place], wanted: Wanted, options: ReadOptions) -> list[Source]:
    sources: list[Source] = []
    settled = False
    for file in files:
        sources.append(survey(file, wanted, options))
        if sources[-1].rows and not settled:
            wanted, settled = wanted.settled(sources[-1].selection), True
    return sources


def _kept_types(sources: Sequence[Source]) -> dict[str, Any]:
    """A file without rows has no say, unless all are empty."""
    first, *others = [source for source in sources if source.rows] or sources[:1]
    schema = pa.schema(first.kept_types.items())
    for source in others:
        try:
            schema = pa.unify_schemas(
                [schema, pa.schema(source.kept_types.items())], promote_options="permissive"
            )
        except pa.ArrowException as error:
            raise Error(
                f"{source.file}: a kept column has another type than in the files before it ({error}). "
                "Score the files apart, or leave the column out of --keep"
            ) from None
    return {field.name: field.type for field in schema}


def _measured(sources: Sequence[Source], interface: Interface, calling: Calling) -> tuple[int, int | None]:
    """The bytes of a row as it is read, and the longest of its sizes that vary."""
    source = next((source for source in sources if source.rows), None)
    if source is None:
        return 1, None
    count = min(SAMPLE_ROWS, source.rows)
    with reading(source.file, Error), closing(source.read(0, count, count)) as parts:
        rows = next(parts, None)
    if rows is None:
        return 1, None
    stored = sum(map(len, rows.texts)) if rows.texts else sum(each.nbytes for each in rows.columns.values())
    lengths = []
    with suppress(AmbiguousRow):  # The run will name it.
        for group in Feeder(interface.inputs, calling.batched, nulls_as_nan=True).groups(source, rows):
            for name, array in group.arrays.items():
                declared = interface.inputs[name].spec.shape or [None] * array.ndim
                pairs = zip(reversed(array.shape[1:]), reversed(declared))
                lengths += [size for size, own in pairs if not isinstance(own, int)]
    return 1 + stored // count, max(lengths, default=None)
