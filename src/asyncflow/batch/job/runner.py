"""`asyncflow.batch.run`: a job from its arguments to its summary."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from asyncflow.batch.inputs.dataset import for_each_file, surveyed
from asyncflow.batch.inputs.delta import DeltaTables
from asyncflow.batch.inputs.finding import find_files
from asyncflow.batch.job.checkpoint import PUBLISHING, Checkpoint, Piece, manifest_in, pieces_in
from asyncflow.batch.job.identity import Identity
from asyncflow.batch.job.locks import locked
from asyncflow.batch.job.models import Chosen, choose, needs_held
from asyncflow.batch.job.output import Output, Targets
from asyncflow.batch.job.pipeline import Pipeline
from asyncflow.batch.job.plan import Job, wanted_by
from asyncflow.batch.job.progress import Progress
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.job.settings import Settings, check_counts
from asyncflow.batch.outcomes import JobError, Scored, Summary, TooManyRejects
from asyncflow.batch.readers import reading
from asyncflow.batch.readers.source import DataFile, ReadOptions
from asyncflow.batch.storage import Place, place_of
from asyncflow.batch.writers.drafts import writing
from asyncflow.errors import Error, needs_extra
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.interface import Interface

log = logging.getLogger("asyncflow.batch")

Location: TypeAlias = str | os.PathLike[str]


class _Plan(NamedTuple):
    scorer: Scorer
    files: Sequence[DataFile]
    identity: Identity


def run(
    model: Function | Mapping[str, Function] | Location | Chosen,
    inputs: Location | Iterable[Location],
    output: Location,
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
    allow_changed_kernels: bool = False,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    footer_rows: int | None = None,
    nulls_as_nan: bool = False,
    binary_strings: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    worker_setup: Callable[[], None] | None = None,
    progress: bool = True,
) -> Summary:
    """Scores every row of `inputs`, and writes the results in order to `output`: a file, or `FOLDER/`.

    The options are those of `asyncflow batch`; `columns` maps an input to its column or columns, and `fill` a
    column to what its nulls stand for. `worker_setup` is called once in each Dask worker, to register the
    function's Python kernels. Without it they are sent to the workers by value.

    Raises `JobError` if the job began and had to stop; the same call then resumes it.
    """
    began = time.monotonic()
    check_counts(1, workers=workers, header_line=header_line)
    check_counts(0, footer_rows=footer_rows)
    if workers is not None and scheduler != "local":
        raise Error("--workers needs --scheduler local")
    settings = Settings.of(locals())
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    options = ReadOptions(format, encoding, delimiter, quote, decimal, header_line, footer_rows)
    locations = list(map(place_of, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    targets = Targets(place_of(output), None if rejects is None else place_of(rejects))
    chosen = choose(model, signature)
    folder = Checkpoint.folder_of(targets.all[0])

    # Whatever else a store fails at is named by the checkpoint's folder.
    with writing(folder), ExitStack() as stack:
        lock_checks = [stack.enter_context(locked(target)) for target in targets.all]
        may_replace = overwrite or (folder / PUBLISHING).exists()
        planned = partial(_planned, chosen, locations, settings, options, targets, may_replace)
        plan, manifest = _resumed_or_new(planned, folder, overwrite, allow_changed_kernels)
        scorer, job = plan.scorer, plan.scorer.job
        if job.calling.stateful and scheduler is not None:
            raise Error(
                "the function writes a variable, so its rows must run in order. Leave out --scheduler"
            )
        out = Output(job, scorer.empty_table.schema, targets)
        stack.callback(out.discard)
        if scheduler is None:
            stack.enter_context(needs_held(chosen.function))
        token = secrets.token_hex(16) if manifest is None else manifest["token"]
        checkpoint = Checkpoint(folder, token, job.kept_types, scorer.empty_table.num_columns)
        checkpoint.begin(plan.identity.record) if manifest is None else checkpoint.record(manifest)

        try:
            if scheduler is None:
                resumed = _score_here(scorer, checkpoint, out, progress)
            else:
                with needs_extra("batch", "--scheduler"):
                    from asyncflow.batch.job.cluster import Cluster
                with Cluster(scheduler, workers) as cluster:
                    resumed = cluster.score(job, chosen.function, worker_setup, checkpoint, out, progress)
        except TooManyRejects:
            checkpoint.forget_kernel_failures()
            raise

        def last_check() -> None:
            for check in lock_checks:
                check()
            # A file that is a row is read at one go.
            _check_unchanged([] if format == "files" else plan.files, checkpoint)
            targets.check_absent(may_replace, JobError)
            checkpoint.begin_publishing()

        out.publish(last_check)
        checkpoint.remove()
    done, seconds = out.ledger, time.monotonic() - began
    return Summary(
        done.read, done.written, done.rejected, resumed, seconds, done.recovered, out.results.escaped
    )


def _planned(
    chosen: Chosen,
    locations: Sequence[Place],
    settings: Settings,
    options: ReadOptions,
    targets: Targets,
    may_replace: bool,
    versions: Mapping[str, int],
) -> _Plan:
    tables = DeltaTables(versions)
    files = find_files(locations, options.format, tables)
    targets.check_apart_from([file.place for file in files])
    targets.check_absent(may_replace, Error)
    interface = Interface(chosen.function)
    interface.prepare()
    found = surveyed(files, wanted_by(interface, settings), options)
    job = Job.plan(interface, found, settings)
    return _Plan(Scorer(job, interface), files, Identity(job, chosen, found, options, tables.versions))


def _resumed_or_new(
    planned: Callable[[Mapping[str, int]], _Plan], folder: Place, overwrite: bool, any_kernels: bool
) -> tuple[_Plan, dict[str, Any] | None]:
    """With the manifest of the checkpoint that is there, if it belongs to this job."""
    done, versions = pieces_in(folder), dict[str, int]()
    with suppress(Error):
        versions = manifest_in(folder).get("tables", {}) if done else {}
    # With versions to keep, even planning can fail for the checkpoint's sake: a table may have dropped them.
    plan = None if versions else planned({})
    if plan is not None and (not done or plan.scorer.job.calling.stateful):
        return plan, None
    try:
        plan = plan or planned(versions)
        if not plan.scorer.job.calling.stateful:
            return plan, plan.identity.continued(manifest_in(folder), done, any_kernels)
    except Error as error:
        if not overwrite:
            raise Error(
                f"can't resume from {folder}: {error}. To start again from the first row, add --overwrite"
            ) from None
        log.warning("Starting again from the first row: %s", error)
    return planned({}) if versions or plan is None else plan, None


def _score_here(scorer: Scorer, checkpoint: Checkpoint, out: Output, bar: bool) -> int:
    """Gives the number of rows that were done before."""
    job = scorer.job
    out.divide(checkpoint.folder, job.divided(workers=1))
    spans = checkpoint.spans(0, job.rows)
    resumed = sum(span.stop - span.start for span in spans if isinstance(span, Piece))

    def deliver(scored: Scored) -> None:
        out.add(scored)
        if not isinstance(span, Piece):
            shown.advance(scored.stop - scored.start)

    with closing(Progress(job.rows, resumed, bar)) as shown:
        pipeline = Pipeline(scorer, checkpoint, deliver)
        for span in spans:
            pipeline.resume(span) if isinstance(span, Piece) else pipeline.score(*span)
    return resumed


def _check_unchanged(files: Sequence[DataFile], checkpoint: Checkpoint) -> None:
    def has_changed(file: DataFile) -> bool:
        with reading(file.place, JobError):
            return file.delta is None and file.place.status() != file.status

    for file, changed in zip(files, for_each_file(has_changed, files, files)):
        if changed:
            checkpoint.remove()
            raise JobError(
                f"{file.place} changed while the job ran, so its results are dropped. Run it again"
            )
