"""`asyncflow.batch.apply`: a job on a table in memory."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from asyncflow.batch.inputs.dataset import Surveyed
from asyncflow.batch.inputs.selection import Header, MissingColumn, Wanted
from asyncflow.batch.job.locks import locked
from asyncflow.batch.job.models import choose, needs_held
from asyncflow.batch.job.output import Ledger, Targets
from asyncflow.batch.job.pipeline import Pipeline
from asyncflow.batch.job.plan import Job, wanted_by
from asyncflow.batch.job.progress import Progress
from asyncflow.batch.job.runner import Location
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.job.settings import Settings
from asyncflow.batch.outcomes import Scored
from asyncflow.batch.readers.columnar import MemorySource
from asyncflow.batch.storage import place_of
from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.interface import Interface

log = logging.getLogger("asyncflow.batch")

Table = TypeVar("Table")


def apply(
    function: Function | Mapping[str, Function] | Location,
    table: Table,
    *,
    signature: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    keep: str | Sequence[str] = (),
    fill: Mapping[str, object] | None = None,
    time_unit: str | None = None,
    date_order: str | None = None,
    rejects: Location | None = None,
    max_rejects: int | None = None,
    retries: int = 0,
    batch_size: int | None = None,
    concurrency: int | None = None,
    overwrite: bool = False,
    nulls_as_nan: bool = False,
    binary_strings: bool = False,
    progress: bool = True,
) -> Table:
    """Scores a pandas, Polars or Arrow table, and returns the kept columns and the results as the same kind.

    The options are those of `run`. pandas keeps its index, less the rows that go to `rejects`.
    """
    settings = Settings.of(locals())
    targets = Targets(None, None if rejects is None else place_of(rejects))
    frozen = choose(function, signature).function
    interface = Interface(frozen)
    interface.prepare()
    found = Surveyed(MemorySource(_as_arrow(table, wanted_by(interface, settings))), ())
    job = Job.plan(interface, [found], settings)
    with ExitStack() as stack:
        for target in targets.all:
            stack.enter_context(locked(target))
        targets.check_absent(overwrite, Error)
        stack.enter_context(needs_held(frozen))
        scored = _scored(Scorer(job, interface), Ledger(job, targets.rejects), progress)
    if scored.recovered:
        log.warning(
            "%s of %s rows got a default from af.recover", f"{len(scored.recovered):,}", f"{job.rows:,}"
        )
    result: Table = _like(table, scored, job.members[0].selection.kept)
    return result


def _scored(scorer: Scorer, ledger: Ledger, bar: bool) -> Scored:
    parts, rows = [Scored(0, 0, scorer.empty_table, [])], scorer.job.rows

    def deliver(scored: Scored) -> None:
        ledger.add(scored.tally())
        parts.append(scored)
        shown.advance(scored.stop - scored.start)

    try:
        with closing(Progress(rows, 0, bar)) as shown:
            Pipeline(scorer, None, deliver).score(0, rows)
        ledger.check_complete()
        if ledger.draft is not None:
            ledger.draft.finish()
            ledger.draft.publish()
    finally:
        if ledger.draft is not None:
            ledger.draft.discard()
    return Scored.joined(parts)


def _is_frame(table: object, library: str) -> bool:
    """Neither library is imported here, since a user who has such a table already has."""
    return isinstance(table, getattr(sys.modules.get(library), "DataFrame", ()))


def _as_arrow(table: Any, wanted: Wanted) -> Any:
    if isinstance(table, pa.Table | pa.RecordBatch):
        return pa.table(table)
    is_pandas = _is_frame(table, "pandas")
    if not (is_pandas or _is_frame(table, "polars")):
        raise Error(f"expected a pandas or Polars DataFrame, or an Arrow table, not {type(table).__name__}")
    # Other columns may hold any Python objects, so nulls stand in for them.
    names, columns = list(map(str, table.columns)), []
    needed = _needed(names, wanted)
    for at, name in enumerate(names):
        try:
            if name not in needed:
                columns.append(pa.nulls(len(table)))
            else:
                columns.append(pa.array(table.iloc[:, at]) if is_pandas else table.to_series(at).to_arrow())
        except (pa.ArrowException, OverflowError) as error:
            columns.append(_as_lists(table.iloc[:, at], name, error))
    return pa.Table.from_arrays(columns, names)


def _needed(names: Sequence[str], wanted: Wanted) -> set[str]:
    header, needed = Header(names), set[str]()
    for term in (*wanted.keep, *(term for terms in wanted.feeds.values() for term in terms), *wanted.terms):
        # It may be NEW_NAME=COLUMN, or COLUMN.FIELD.
        for own in {term, term.partition("=")[2], term.split("=")[-1].partition(".")[0]} - {""}:
            try:
                needed |= {column for _, column in header.matches(own)}
            except MissingColumn:
                continue
    return needed


def _as_lists(series: Any, name: str, error: Exception) -> Any:
    """pyarrow takes a cell that is an array only if it has one axis."""
    try:
        return pa.array(
            [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in series], from_pandas=True
        )
    except (pa.ArrowException, OverflowError):
        raise Error(
            f"column {name!r} holds values of several kinds ({error}). Give it one, as with astype"
        ) from None


def _like(table: Any, scored: Scored, kept: Mapping[str, str]) -> Any:
    """Kept columns are taken from the table itself, so they keep types that Arrow lacks."""
    results = scored.table
    if isinstance(table, pa.Table):
        return results
    if isinstance(table, pa.RecordBatch):
        return pa.RecordBatch.from_arrays(
            [column.combine_chunks() for column in results.columns], schema=results.schema
        )
    places = {str(name): at for at, name in enumerate(table.columns)}
    own = {name: places[column] for name, column in kept.items() if column in places}
    good = np.delete(np.arange(len(table)), [reject.row for reject in scored.rejects])
    if _is_frame(table, "polars"):
        frame = sys.modules["polars"].from_arrow(results)
        return frame.with_columns(table.to_series(at).gather(good).alias(name) for name, at in own.items())
    frame = results.drop_columns(list(own)).to_pandas().set_axis(table.index[good])
    for name, at in own.items():
        frame.insert(results.column_names.index(name), name, table.iloc[good, at].array)
    return frame
