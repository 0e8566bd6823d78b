"""A job's plan: its files, their columns and how their rows are called. It pickles, for Dask's workers."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from asyncflow.batch.inputs.dataset import Member, Surveyed, kept_types_of, members_of, selected, with_fills
from asyncflow.batch.inputs.selection import Wanted
from asyncflow.batch.job.calling import Calling
from asyncflow.batch.job.feeding import Feeder, varying_lengths
from asyncflow.batch.job.pace import USUAL_LENGTH, Growth, Pace
from asyncflow.batch.job.settings import Settings
from asyncflow.batch.outcomes import JobError, Reject, TooManyRejects
from asyncflow.batch.readers import reading
from asyncflow.batch.readers.source import Rows, Unparsed, printable
from asyncflow.errors import Error
from asyncflow.frontend.interface import Interface, Port
from asyncflow.ir import STRING

MAX_REJECT_TEXT = 10_000
# A job is divided into at least this many parts, if it has the chunks, since Dask's workers may join late.
MIN_PARTS = 16
# Enough to even out the workers' loads. No more, because a task may have to skip the rows before its own.
PARTS_PER_WORKER = 4
MAX_PART_BYTES = 512 << 20


@dataclass(frozen=True)
class Chunk:
    """Rows of one file, which are the job's rows from `start` to `stop`."""

    member: Member
    start: int
    stop: int
    unparsed: Unparsed

    @property
    def rows(self) -> Rows:
        # `cached_property` would hold one lock for all chunks while it parsed.
        if "_rows" not in self.__dict__:
            with reading(self.member.source.name, JobError):
                self.__dict__["_rows"] = self.unparsed()
        rows: Rows = self.__dict__["_rows"]
        return rows

    def reject(self, at: int, reason: str) -> Reject:
        rows = self.rows
        text = self._as_json(at) if rows.records is None else rows.records.text(at).rstrip("\r\n")
        return Reject(self.start + at, printable(reason), rows.line(at), printable(text[:MAX_REJECT_TEXT]))

    def _as_json(self, at: int) -> str:
        """Kept columns come first, so that an id isn't what a long row loses."""
        from asyncflow.batch.values.cells import json_records  # It is slow to import.

        selection = self.member.selection
        names = {**selection.kept, **{name: name for name in selection.fed if name not in selection.kept}}
        return str(
            json_records({name: self.rows.column(own)[at : at + 1] for name, own in names.items()})[0].as_py()
        )


@dataclass(frozen=True)
class Job:
    """Its rows are numbered from 0, through all the files in order."""

    settings: Settings
    members: Sequence[Member]
    kept_types: Mapping[str, Any]
    # The inputs that columns feed.
    ports: Mapping[str, Port]
    calling: Calling
    pace: Pace
    growth: Growth

    @staticmethod
    def plan(interface: Interface, found: Sequence[Surveyed], settings: Settings) -> Job:
        whole = selected(found, wanted_by(interface, settings))
        supplied = interface.supplying(whole.feeds)
        ports = {name: supplied.inputs[name] for name in whole.feeds}
        calling = Calling.of(supplied, settings.batch_size)
        members = members_of(found, with_fills(whole, ports, settings.fill, settings.nulls_as_nan), ports)
        kept_types = kept_types_of(members)
        for name in kept_types.keys() & interface.outputs.keys():
            raise Error(
                f"'{name}' is both a kept column and an output. Rename it, with --keep NEW_NAME={name}"
            )
        growth = Growth.of(interface.graphs)
        stored = _stored_bytes(members) // max(1, sum(member.source.rows for member in members))
        lengths = [len(columns) for name, columns in whole.feeds.items() if _varies(ports[name], calling)]
        row_bytes = max(1 + stored, int(growth.bytes_at(max(lengths, default=USUAL_LENGTH))))
        concurrency = 1 if calling.stateful else settings.concurrency
        pace = Pace.of(supplied, row_bytes, len(whole.columns), settings.batch_size, concurrency)
        job = Job(settings, members, kept_types, ports, calling, pace, growth)
        for member in members if settings.fill else ():
            job.feeder(member).check_fills()
        return job

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(member.source.rows for member in self.members)]

    @property
    def rows(self) -> int:
        return self._starts[-1]

    def feeder(self, member: Member) -> Feeder:
        return Feeder(member, self.ports, self.calling.batched, self.settings)

    def origin(self, row: int) -> tuple[str, int]:
        """A row's file, and its number there, from 1."""
        member, own = self._locate(row)
        return member.source.origin(own)

    def place(self, row: int, line: int | None) -> str:
        file, number = self.origin(row)
        return f"{file}, row {number}" if line is None else f"{file}, line {line}"

    def divided(self, workers: int) -> list[int]:
        """The first row of each part, and then the number of rows. No batch of a given size is cut."""
        count = max(MIN_PARTS, PARTS_PER_WORKER * workers, _stored_bytes(self.members) // MAX_PART_BYTES)
        size = math.ceil(self.rows / count)
        starts = [0]
        while (row := starts[-1] + size) < self.rows:
            member, own = self._locate(row)
            grain = self.pace.step if self._measured(member) else self.pace.chunk_size
            starts.append(row + min(-own % grain, member.source.rows - own))
        return [*starts, self.rows] if starts[-1] < self.rows else starts

    def chunks(self, start: int, stop: int) -> Generator[Chunk, None, None]:
        while start < stop:
            member, first = self._locate(start)
            source, offset = member.source, start - first
            last = min(source.rows, stop - offset)
            stops, own_stops = itertools.tee(self.pace.stops(source, first, last))
            with reading(source.name, JobError), closing(member.read(first, own_stops)) as parts:
                for unparsed, end in zip(parts, stops):
                    yield from self._within_budget(Chunk(member, start, offset + end, unparsed))
                    start = offset + end
            if start != offset + last:
                raise JobError(f"{source.name} ends early: it is damaged, or was changed while the job ran")

    def _within_budget(self, chunk: Chunk) -> Iterator[Chunk]:
        measured = self._measured(chunk.member)
        if not measured:
            yield chunk
            return
        rows, feeds = chunk.rows, chunk.member.selection.feeds
        lengths = [varying_lengths(rows.column(feeds[port.name][0]), port) for port in measured]
        costs = self.growth.bytes_at(np.maximum.reduce(lengths))
        for part in self.pace.cuts(costs, is_padded=any(port.spec.dtype == STRING for port in measured)):
            start, stop = chunk.start + part.start, chunk.start + part.stop
            yield Chunk(chunk.member, start, stop, partial(rows.__getitem__, part))

    def _measured(self, member: Member) -> list[Port]:
        """The inputs whose rows decide how large the tensors are.

        Gathered columns give all rows one length.
        """
        feeds = member.selection.feeds if max(self.growth.factors) else {}
        return [
            self.ports[name]
            for name in feeds
            if len(feeds[name]) == 1 and _varies(self.ports[name], self.calling)
        ]

    def _locate(self, row: int) -> tuple[Member, int]:
        at = bisect.bisect_right(self._starts, row) - 1
        return self.members[at], row - self._starts[at]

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


def wanted_by(interface: Interface, settings: Settings) -> Wanted:
    inputs = interface.inputs | interface.overrides
    for name in settings.columns.keys() - inputs.keys():
        raise Error(f"--column names {name!r}, which is not an input. The inputs are: {', '.join(inputs)}")
    return Wanted(
        {name: settings.columns.get(name, (name,)) for name in inputs},
        settings.keep,
        frozenset(name for name, port in inputs.items() if port.optional and name not in settings.columns),
    )


def _varies(port: Port, calling: Calling) -> bool:
    if port.spec.shape is None or port.spec.dtype == STRING:
        return True
    return not all(isinstance(size, int) for size in port.spec.shape[port.name in calling.batched :])


def _stored_bytes(members: Sequence[Member]) -> int:
    return sum(member.source.sizes[1][-1] for member in members if member.source.rows)
