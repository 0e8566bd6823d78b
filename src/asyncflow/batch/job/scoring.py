"""One chunk's results. A failed call is retried, then halved until the rows at fault stand alone."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import trio

from asyncflow.batch.columns import column_of
from asyncflow.batch.job.feeding import AmbiguousRow, Feeder, Group
from asyncflow.batch.job.plan import Chunk, Job
from asyncflow.batch.outcomes import JobError, Reject, Scored, joined_tables
from asyncflow.errors import OpError, SignatureError
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.interface import Interface, Port
from asyncflow.ir import STRING, Array

FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 30.0

# A SignatureError means that a row's inputs disagree about a size that they share.
_ROW_FAILURES = (OpError, SignatureError)


class Scorer:
    """`score` runs on trio's worker threads, several at once."""

    def __init__(self, job: Job, function: Function) -> None:
        self.job = job
        self._interface = Interface(function)
        self._interface.prepare()
        self._feeder = Feeder(self._interface.inputs, job.calling.batched, job.settings.nulls_as_nan)
        self._outputs = self._interface.outputs
        self._failed_in_kernels: set[int] = set()

    def score(self, chunk: Chunk) -> Scored:
        """It gives up on the remaining rows once it has more rejects than the job allows."""
        rows = chunk.rows
        try:
            groups = self._feeder.groups(chunk.source, rows)
        except AmbiguousRow as error:
            place = self.job.place(chunk.start + error.at, rows.line(error.at))
            raise JobError(f"{place}: {error}") from None
        failed: list[Reject] = []
        results = [
            result
            for group in groups
            for batch in self._batches(group)
            for result in self._results(chunk, batch, failed)
        ]
        malformed = [rows.reject(at, chunk.start + at, reason) for at, reason in rows.problems.items()]
        table = self._table(chunk, results) if results else self.empty_table()
        return Scored(chunk.start, chunk.start + rows.count, table, sorted([*malformed, *failed]))

    def empty_table(self) -> Any:
        columns = {name: pa.nulls(0, type) for name, type in self.job.kept_types.items()}
        for name, port in self._outputs.items():
            sizes = [size or 0 for size in self._row_shape(port)]
            columns[name] = self._column(port, np.empty((0, *sizes), port.spec.dtype))
        return pa.table(columns)

    def _batches(self, group: Group) -> Iterator[Group]:
        """A batch is what remains of so many consecutive rows, so a bad row changes no other batch."""
        size = self.job.pace.batch_size if self.job.calling.batched else 1
        firsts = np.arange(group.positions[0] // size * size + size, group.positions[-1] + 1, size)
        cuts = [0, *np.searchsorted(group.positions, firsts).tolist(), len(group)]
        return (group[start:stop] for start, stop in itertools.pairwise(cuts) if start < stop)

    def _results(self, chunk: Chunk, batch: Group, failed: list[Reject]) -> list[Group]:
        if self._has_given_up(failed):
            return []
        try:
            return [self._retried(batch)]
        except _ROW_FAILURES as error:
            if self.job.calling.stateful:
                raise self._stopped(
                    chunk, batch, error, "A function that writes variables can't try again"
                ) from error
            results = self._isolated(chunk, batch, error, failed)
            if self.job.calling.independent or len(batch) == 1 or self._has_given_up(failed):
                return results
            if not results:
                raise self._stopped(chunk, batch, error, "Each of them fails alone too") from error
        # Those results came from other batches than the user asked for.
        rest = batch[np.isin(batch.positions, np.concatenate([result.positions for result in results]))]
        try:
            return [self._retried(rest)]
        except _ROW_FAILURES as error:
            raise self._stopped(chunk, batch, error, "No one row is at fault") from error

    def _isolated(self, chunk: Chunk, batch: Group, error: Exception, failed: list[Reject]) -> list[Group]:
        """The results of those rows of a failed batch that succeed apart from the others."""
        if len(batch) == 1:
            failed.append(self._rejected(chunk, int(batch.positions[0]), error))
            return []
        results = []
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if self._has_given_up(failed):
                break
            try:
                results.append(self._retried(half) if len(half) == 1 else self._called(half))
            except _ROW_FAILURES as own:
                results += self._isolated(chunk, half, own, failed)
        return results

    def _rejected(self, chunk: Chunk, at: int, error: Exception) -> Reject:
        reason = str(error).partition(". It accepts:")[0]
        reject = chunk.rows.reject(at, chunk.start + at, reason)._replace(
            from_kernel=self._is_from_kernel(error)
        )
        if reject.from_kernel and self.job.settings.max_rejects:
            # When a service is down every batch in flight fails, and each would use up the whole limit.
            self._failed_in_kernels.add(reject.row)
            self.job.check_rejects(len(self._failed_in_kernels) - 1, [reject])
        return reject

    def _has_given_up(self, failed: Sequence[Reject]) -> bool:
        return len(failed) > (self.job.settings.max_rejects or 0)

    def _is_from_kernel(self, error: Exception) -> bool:
        return isinstance(error, OpError) and error.op in self._interface.kernels

    def _stopped(self, chunk: Chunk, batch: Group, error: Exception, why: str) -> JobError:
        at = int(batch.positions[0])
        place = self.job.place(chunk.start + at, chunk.rows.line(at))
        return JobError(f"{place}: the batch of {len(batch):,} rows that starts here failed: {error}. {why}")

    def _retried(self, batch: Group) -> Group:
        pause = FIRST_RETRY_SECONDS
        for _ in range(0 if self.job.calling.stateful else self.job.settings.retries):
            try:
                return self._called(batch)
            except OpError as error:
                if not self._is_from_kernel(error):
                    raise
            # Batches that failed together shouldn't come back together.
            trio.from_thread.run(trio.sleep, pause * random.uniform(0.5, 1))
            pause = min(2 * pause, MAX_RETRY_SECONDS)
        return self._called(batch)

    def _called(self, batch: Group) -> Group:
        calling = self.job.calling
        count = calling.fixed_rows or len(batch)
        filled = batch if count == len(batch) else batch[np.minimum(np.arange(count), len(batch) - 1)]
        inputs = {
            name: array if name in calling.batched else array[0, ...] for name, array in filled.arrays.items()
        }
        if self._interface.kernels:
            outputs = trio.from_thread.run(self._interface.acall, inputs)
        else:
            trio.from_thread.check_cancelled()
            outputs = self._interface.call(inputs)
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
            pa.table({name: self._column(self._outputs[name], array) for name, array in group.arrays.items()})
            for group in groups
        ]
        table = joined_tables(tables)
        positions = np.concatenate([group.positions for group in groups])
        if (positions[1:] < positions[:-1]).any():
            table = table.take(np.argsort(positions))
        for at, (name, type) in enumerate(self.job.kept_types.items()):
            column = chunk.rows.kept[name]
            column = column if len(positions) == len(column) else column.take(np.sort(positions))
            try:
                table = table.add_column(at, name, column if column.type == type else column.cast(type))
            except pa.ArrowException as error:
                raise JobError(
                    f"{chunk.source.file}: kept column '{name}' is {type} in other files: {error}"
                ) from None
        return table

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
