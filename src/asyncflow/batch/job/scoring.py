"""One chunk's results.

A call that fails is retried, then halved until the rows at fault stand alone. So is one in which `af.recover`
gives its default, which is for the whole batch: the results of such a call are used only if it has one row.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from asyncflow.batch.job.calls import Calls
from asyncflow.batch.job.feeding import AmbiguousRow, Group
from asyncflow.batch.job.plan import Chunk, Job
from asyncflow.batch.outcomes import JobError, Reject, Scored, joined_tables
from asyncflow.batch.values.columns import column_of
from asyncflow.errors import OpError, SignatureError
from asyncflow.frontend.interface import Interface, Port
from asyncflow.ir import STRING, Array
from asyncflow.runtime import observing_recoveries

FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 30.0

# A SignatureError means that a row's inputs disagree about a size that they share.
_ROW_FAILURES = (OpError, SignatureError)


class _Attempt(NamedTuple):
    """It has both if `af.recover` replaced the error."""

    result: Group | None
    error: Exception | None


@dataclass
class _Work:
    """A chunk while it is scored."""

    chunk: Chunk
    calls: Calls
    failed: list[Reject] = field(default_factory=list)
    recovered: list[int] = field(default_factory=list)


class Scorer:
    """`score` runs on several threads at once."""

    def __init__(self, job: Job, interface: Interface) -> None:
        self.job, self._interface = job, interface
        self._outputs = interface.outputs
        self._failed_in_kernels: set[int] = set()

    def score(self, chunk: Chunk, calls: Calls) -> Scored:
        """It gives up on the remaining rows once it has more rejects than the job allows."""
        try:
            groups = self.job.feeder(chunk.member).groups(chunk.rows)
        except AmbiguousRow as error:
            raise JobError(f"{self._place(chunk, error.at)}: {error}") from None
        work = _Work(chunk, calls)
        results = [
            each
            for group in groups
            for batch in self._batches(group)
            for each in self._unaffected(work, batch)
        ]
        malformed = [chunk.reject(at, reason) for at, reason in chunk.rows.problems.items()]
        table = self._table(chunk, results) if results else self.empty_table
        recovered = sorted(chunk.start + at for at in work.recovered)
        return Scored(chunk.start, chunk.stop, table, sorted([*malformed, *work.failed]), recovered)

    @cached_property
    def empty_table(self) -> Any:
        columns = {name: pa.nulls(0, type) for name, type in self.job.kept_types.items()}
        for name, port in self._outputs.items():
            sizes = [size or 0 for size in self._row_shape(port)]
            columns[name] = self._column(port, np.empty((0, *sizes), port.spec.dtype))
        return _table_of(columns)

    def _batches(self, group: Group) -> Iterator[Group]:
        """A batch is what remains of so many consecutive rows, so a bad row changes no other batch."""
        size = self.job.pace.batch_size if self.job.calling.batched else 1
        firsts = np.arange(group.positions[0] // size * size + size, group.positions[-1] + 1, size)
        cuts = [0, *np.searchsorted(group.positions, firsts).tolist(), len(group)]
        return (group[start:stop] for start, stop in itertools.pairwise(cuts) if start < stop)

    def _unaffected(self, work: _Work, batch: Group) -> list[Group]:
        """`_results`, but the rows of a short batch are bad if what fills it up makes a difference."""
        count = self.job.calling.fixed_rows
        if count is None:
            return self._results(work, batch)
        if len(batch) < count and self._interface.has_effects:
            why = "copies of a row would repeat its effects"
        else:
            results = self._results(work, batch)
            batch = batch[np.isin(batch.positions, [at for each in results for at in each.positions])]
            if len(batch) in (0, count) or not self._depends_on_filling(work, batch, results[0]):
                return results
            why = "their results depend on what fills it up"
        reason = (
            f"its batch has only {len(batch):,} of {count:,} rows, and {why}. "
            "Export the model with a free first size, or give it whole batches"
        )
        work.failed += [work.chunk.reject(at, reason) for at in batch.positions.tolist()]
        work.recovered = [at for at in work.recovered if at not in batch.positions]
        return []

    def _depends_on_filling(self, work: _Work, batch: Group, result: Group) -> bool:
        """Tries another of its rows in place of the last, which the function is sure to take; or zeros."""
        if self._interface.has_effects:
            return False  # A bad row made it short, so its rows have been run again anyway.
        last = batch[-1:].arrays
        others = (batch[at : at + 1].arrays for at in range(len(batch) - 1))
        filling = next((row for row in others if not _are_equal(row, last)), None) or {
            name: _unlike(x) if name in self.job.calling.batched else x for name, x in last.items()
        }
        try:
            with observing_recoveries((replaced := list[Exception]()).append):
                other = self._called(batch, work.calls, filling)
        except _ROW_FAILURES:
            return False
        return not replaced and not _are_equal(other.arrays, result.arrays)

    def _results(self, work: _Work, batch: Group) -> list[Group]:
        if self._has_given_up(work):
            return []
        result, error = attempt = self._retried(work, batch)
        if self.job.calling.independent or error is None:
            return self._isolated(work, batch, attempt)
        if result is None:
            if self.job.calling.stateful:
                raise self._stopped(
                    work, batch, error, "A function that writes variables can't try again"
                ) from error
            results = self._isolated(work, batch, attempt)
            if len(batch) == 1 or self._has_given_up(work):
                return results
            if not results:
                raise self._stopped(work, batch, error, "Each of them fails alone too") from error
            # Those results came from other batches than the user asked for.
            rest = batch[np.isin(batch.positions, np.concatenate([each.positions for each in results]))]
            result, error = self._retried(work, rest)
            if result is None:
                raise self._stopped(work, batch, error, "No one row is at fault") from error
        if error is not None:
            work.recovered += result.positions.tolist()
        return [result]

    def _isolated(self, work: _Work, batch: Group, attempt: _Attempt) -> list[Group]:
        """The results of those rows of a batch that succeed apart from the others."""
        result, error = attempt
        if result is not None and (error is None or not self.job.calling.independent):
            return [result]
        if len(batch) == 1:
            if result is None:
                work.failed.append(self._rejected(work.chunk, int(batch.positions[0]), error))
                return []
            work.recovered.append(int(batch.positions[0]))
            return [result]
        results = []
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if not self._has_given_up(work):
                results += self._isolated(
                    work, half, (self._retried if len(half) == 1 else self._attempt)(work, half)
                )
        return results

    def _rejected(self, chunk: Chunk, at: int, error: Exception | None) -> Reject:
        reason = str(error).partition(". It accepts:")[0]
        reject = chunk.reject(at, reason)._replace(from_kernel=self._is_from_kernel(error))
        if reject.from_kernel and self.job.settings.max_rejects:
            # When a service is down every batch in flight fails, and each would use up the whole limit.
            self._failed_in_kernels.add(reject.row)
            self.job.check_rejects(len(self._failed_in_kernels) - 1, [reject])
        return reject

    def _has_given_up(self, work: _Work) -> bool:
        return len(work.failed) > (self.job.settings.max_rejects or 0)

    def _is_from_kernel(self, error: Exception | None) -> bool:
        return isinstance(error, OpError) and error.op in self._interface.kernels

    def _place(self, chunk: Chunk, at: int) -> str:
        return self.job.place(chunk.start + at, chunk.rows.line(at))

    def _stopped(self, work: _Work, batch: Group, error: Exception | None, why: str) -> JobError:
        place = self._place(work.chunk, int(batch.positions[0]))
        return JobError(f"{place}: the batch of {len(batch):,} rows that starts here failed: {error}. {why}")

    def _retried(self, work: _Work, batch: Group) -> _Attempt:
        pause = FIRST_RETRY_SECONDS
        for _ in range(0 if self.job.calling.stateful else self.job.settings.retries):
            attempt = self._attempt(work, batch)
            if not self._is_from_kernel(attempt.error):
                return attempt
            # Batches that failed together shouldn't come back together.
            work.calls.pause(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, MAX_RETRY_SECONDS)
        return self._attempt(work, batch)

    def _attempt(self, work: _Work, batch: Group) -> _Attempt:
        replaced: list[Exception] = []
        try:
            with observing_recoveries(replaced.append):
                return _Attempt(self._called(batch, work.calls), next(iter(replaced), None))
        except _ROW_FAILURES as error:
            return _Attempt(None, error)

    def _called(self, batch: Group, calls: Calls, filling: Mapping[str, Array] | None = None) -> Group:
        calling = self.job.calling
        count = calling.fixed_rows or len(batch)
        inputs = {name: x if name in calling.batched else x[0, ...] for name, x in batch.arrays.items()}
        for name in calling.batched if count > len(batch) else ():
            row = (filling or batch.arrays)[name][-1:]
            inputs[name] = np.concatenate([inputs[name], row.repeat(count - len(batch), axis=0)])
        outputs = calls.call(self._interface, inputs)
        rows = {name: self._rows_of(name, outputs, count)[: len(batch)] for name in self._outputs}
        return Group(batch.positions, rows)

    def _rows_of(self, name: str, outputs: Mapping[str, Array], count: int) -> Array:
        if name not in outputs:
            raise SignatureError(f"the optional output '{name}' is absent")
        array, axis = outputs[name], self.job.calling.row_axes[name]
        array = array[None] if axis is None or not array.ndim else array
        array = np.moveaxis(array, axis, 0) if axis else array
        if len(array) != count:
            raise JobError(
                f"output '{name}' has {len(array):,} rows for a batch of {count:,}. "
                "Each output must have a row for each input row"
            )
        return array

    def _table(self, chunk: Chunk, results: Sequence[Group]) -> Any:
        groups = Group.by_shape(results)
        tables = [
            _table_of(
                {name: self._column(self._outputs[name], array) for name, array in group.arrays.items()}
            )
            for group in groups
        ]
        table = joined_tables(tables)
        positions = np.concatenate([group.positions for group in groups])
        if (positions[1:] < positions[:-1]).any():
            table = table.take(np.argsort(positions))
        kept = {}
        for name, type in self.job.kept_types.items():
            column = chunk.rows.table.column(chunk.member.selection.kept[name])
            column = column if len(positions) == len(column) else column.take(np.sort(positions))
            try:
                if column.type != type:
                    column = (
                        pa.nulls(len(column), type) if pa.types.is_null(column.type) else column.cast(type)
                    )
                kept[name] = column
            except pa.ArrowException as error:
                raise JobError(
                    f"{chunk.member.source.name}: kept column '{name}' is {type} in other files: {error}"
                ) from None
        return _table_of(kept | dict(zip(table.column_names, table.columns)))

    def _row_shape(self, port: Port) -> list[int | None]:
        """It is empty if the rank is unknown."""
        rows = self.job.calling.row_axes[port.name]
        sizes = (size for axis, size in enumerate(port.spec.shape or ()) if axis != rows)
        return [size if isinstance(size, int) else None for size in sizes]

    def _column(self, port: Port, array: Array) -> Any:
        fixed = [size is not None for size in self._row_shape(port) or [None] * (array.ndim - 1)]
        as_text = array.dtype == STRING and not self.job.settings.binary_strings
        try:
            return column_of(array, fixed, pa.string() if as_text else None)
        except pa.ArrowInvalid:
            if not as_text:
                raise
            raise JobError(
                f"output '{port.name}' has a string that is not UTF-8. Give --binary-strings"
            ) from None


def _are_equal(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return all(np.array_equal(x, b[name], equal_nan=x.dtype != STRING) for name, x in a.items())


def _unlike(row: Array) -> Array:
    return np.full_like(row, b"") if row.dtype == STRING else np.full_like(row, not row.any())


def _table_of(columns: Mapping[str, Any]) -> Any:
    return pa.Table.from_arrays(list(columns.values()), list(columns))
