"""`asyncflow.batch.run`: a job from its arguments to its summary."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeAlias

from asyncflow.batch.inputs import find_files, stamp_of, version_of
from asyncflow.batch.job.checkpoint import PUBLISHING, Checkpoint, Gap, Piece
from asyncflow.batch.job.locks import locked
from asyncflow.batch.job.models import Chosen, choose
from asyncflow.batch.job.pipeline import Pipeline
from asyncflow.batch.job.plan import Job, Settings
from asyncflow.batch.job.progress import Progress
from asyncflow.batch.job.scoring import Scorer
from asyncflow.batch.outcomes import JobError, Scored, Summary, TooManyRejects
from asyncflow.batch.output import Output
from asyncflow.batch.readers import reading
from asyncflow.batch.readers.source import ReadOptions
from asyncflow.batch.storage import KNOWN_SUFFIXES, Place
from asyncflow.errors import Error, needs_extra
from asyncflow.frontend.calling.compiled_function import Function

log = logging.getLogger("asyncflow.batch")

Location: TypeAlias = str | os.PathLike[str]

DEFAULT_MAX_REJECTS = 1000


def run(
    model: Function | Mapping[str, Function] | Location | Chosen,
    inputs: Location | Iterable[Location],
    output: Location,
    *,
    signature: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    keep: str | Sequence[str] = (),
    rejects: Location | None = None,
    max_rejects: int | None = None,
    retries: int = 0,
    batch_size: int | None = None,
    concurrency: int | None = None,
    overwrite: bool = False,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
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
    """Scores every row of `inputs`, and writes the results in order to `output`.

    The options are those of `asyncflow batch`; `columns` maps an input to its column or columns.
    `worker_setup` is called once in each Dask worker, to register the function's Python kernels. Without it
    they are sent to the workers by value.

    Raises `JobError` if the job began and had to stop; the same call then resumes it.
    """
    began = time.monotonic()
    _check_counts(1, batch_size=batch_size, concurrency=concurrency, workers=workers, header_line=header_line)
    _check_counts(0, max_rejects=max_rejects, retries=retries, footer_rows=footer_rows)
    if max_rejects is not None and rejects is None:
        raise Error("--max-rejects needs --rejects FILE, where the bad rows go")
    if workers is not None and scheduler != "local":
        raise Error("--workers needs --scheduler local")
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    settings = Settings(
        {name: _names(terms) for name, terms in (columns or {}).items()},
        _names(keep),
        ReadOptions(format, encoding, delimiter, decimal, header_line, footer_rows),
        nulls_as_nan,
        binary_strings,
        batch_size,
        concurrency,
        retries,
        DEFAULT_MAX_REJECTS if max_rejects is None and rejects is not None else max_rejects,
    )
    files = find_files(map(Place.of, [inputs] if isinstance(inputs, str | os.PathLike) else inputs))
    targets = [Place.of(each) for each in (output, rejects) if each is not None]
    _check_targets(targets, files)
    chosen = choose(model, signature)
    function = chosen.function
    folder = Checkpoint.folder_of(targets[0])

    with ExitStack() as stack:
        lock_checks = [stack.enter_context(locked(target)) for target in targets]
        may_replace = overwrite or (folder / PUBLISHING).exists()
        _check_absent(targets, may_replace, Error)
        versions = list(map(version_of, files))
        job = Job.plan(function, files, settings)
        if job.calling.stateful and scheduler is not None:
            raise Error(
                "the function writes a variable, so its rows must run in order. Leave out --scheduler"
            )
        scorer = Scorer(job, function)
        out = Output(job, scorer.empty_table().schema, targets[0], None if rejects is None else targets[1])
        stack.callback(out.discard)
        checkpoint = Checkpoint.open(folder, _identity(job, chosen), overwrite, not job.calling.stateful)
        spans = checkpoint.spans(0, job.rows)
        resumed = sum(span.stop - span.start for span in spans if isinstance(span, Piece))

        try:
            with closing(Progress(job.rows, resumed, progress)) as shown:
                if scheduler is None or resumed == job.rows:
                    _score_here(scorer, checkpoint, spans, out, shown)
                else:
                    with needs_extra("batch", "--scheduler"):
                        from asyncflow.batch.job.cluster import Cluster
                    with Cluster(scheduler, workers) as cluster:
                        for piece in cluster.pieces(job, function, worker_setup, checkpoint, spans, shown):
                            out.add(checkpoint.load(piece))
        except TooManyRejects:
            checkpoint.forget_kernel_failures()
            raise

        def last_check() -> None:
            for check in lock_checks:
                check()
            _check_unchanged(files, versions, checkpoint)
            _check_absent(targets, may_replace, JobError)
            checkpoint.begin_publishing()

        out.publish(last_check)
        checkpoint.remove()
    return Summary(out.read, out.written, out.rejected, resumed, time.monotonic() - began)


def _score_here(
    scorer: Scorer, checkpoint: Checkpoint, spans: Sequence[Piece | Gap], out: Output, shown: Progress
) -> None:
    def deliver(_: Piece, scored: Scored) -> None:
        out.add(scored)
        shown.advance(scored.stop - scored.start)

    for span in spans:
        if isinstance(span, Piece):
            out.add(checkpoint.load(span))
        else:
            Pipeline(scorer, checkpoint, deliver, out.rejected).run(span)


def _names(terms: str | Sequence[str]) -> tuple[str, ...]:
    return (terms,) if isinstance(terms, str) else tuple(terms)


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= least):
            raise Error(f"{name} must be an integer of at least {least}, not {count!r}")


def _check_targets(targets: Sequence[Place], files: Sequence[Place]) -> None:
    if targets[0].format is None:
        raise Error(f"can't tell the format of {targets[0]}. Its name must end in {KNOWN_SUFFIXES}")
    if len(targets) > 1 and targets[0].same_as(targets[1]):
        raise Error(f"{targets[0]} can't be both the output and the rejects file")
    if len(targets) > 1 and targets[1].format in ("npy", "npz"):
        raise Error(f"the rejects file {targets[1]} can't be an array. Try .csv or .jsonl")
    for target in targets:
        if any(map(target.same_as, files)):
            raise Error(
                f"{target} is among the inputs, so it can't be written. Choose another name or folder"
            )
        if target.is_local and target.exists() and not os.path.isfile(target.path):
            raise Error(f"can't write {target}: it is not a regular file")
        if target.is_local and not target.beside("").exists():
            raise Error(f"can't write {target}: there is no folder {os.path.dirname(target.name)}")


def _check_absent(targets: Sequence[Place], may_replace: bool, kind: type[Error]) -> None:
    for target in targets:
        if not may_replace and target.exists():
            raise kind(f"{target} already exists. To replace it, add --overwrite")


def _check_unchanged(files: Sequence[Place], versions: Sequence[Any], checkpoint: Checkpoint) -> None:
    for file, version in zip(files, versions):
        with reading(file, JobError):
            if version_of(file) != version:
                checkpoint.remove()
                raise JobError(f"{file} changed while the job ran, so its results are dropped. Run it again")


def _identity(job: Job, chosen: Chosen) -> dict[str, Any]:
    """All that the results depend on, but for what Python kernels do."""
    settings, inputs = job.settings, []
    for source in job.sources:
        with reading(source.file, Error):
            inputs.append({"name": source.file.name, **stamp_of(source.file), "rows": source.rows})
    return {
        **chosen.identity(),
        "inputs": inputs,
        "settings": {
            "column": settings.columns,
            "keep": settings.keep,
            "batch_size": None if job.calling.independent else settings.batch_size,
            "nulls_as_nan": settings.nulls_as_nan,
            "binary_strings": settings.binary_strings,
            **dataclasses.asdict(settings.reading),
        },
    }
