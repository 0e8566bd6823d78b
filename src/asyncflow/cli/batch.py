"""`asyncflow batch`."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click

import asyncflow as af
from asyncflow.cli.shared.exits import Failure
from asyncflow.cli.shared.imports import import_source
from asyncflow.cli.shared.model import Model, chosen_signature, model_argument, signature_option
from asyncflow.cli.shared.units import counted, duration
from asyncflow.runtime import KernelScope

_FORMATS = click.Choice(["parquet", "arrow", "arrows", "csv", "tsv", "jsonl", "npy", "npz", "files"])
_TIME_UNITS = click.Choice(["s", "ms", "us", "ns"])


def _text(name: str, metavar: str, help: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(name, metavar=metavar, help=help, **more)


def _count(name: str, least: int, help: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(name, type=click.IntRange(min=least), metavar="N", help=help, **more)


@click.command("batch")
@model_argument()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "-o",
    "output",
    required=True,
    metavar="OUT",
    help="A file, whose suffix gives the format; or FOLDER/, for Parquet parts.",
)
@signature_option
@_text("--column", "INPUT=A[,B...]", "Feed an input from these columns. May be repeated.", multiple=True)
@_text("--keep", "[NAME=]COLUMN", "Copy a column to the output. May be repeated.", multiple=True)
@_text("--fill", "COLUMN=VALUE", "What a null in this column stands for. May be repeated.", multiple=True)
@click.option("--time-unit", type=_TIME_UNITS, help="Feed a timestamp or a date as the time since 1970 UTC.")
@click.option(
    "--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read a date such as 01/02/2024."
)
@_text("--rejects", "FILE", "Set bad rows aside here, instead of stopping.")
@_count("--max-rejects", 0, "Stop at more bad rows than this, by default 1,000.")
@_count("--retries", 0, "Try a failed Python kernel again, with back-off. By default 0.", default=0)
@_count("--batch-size", 1, "Rows in a call. Required unless rows are proved independent.")
@_count("--concurrency", 1, "Batches in flight. By default up to 32 with Python kernels.")
@click.option("--overwrite", is_flag=True, help="Replace OUT, and a checkpoint that can't be resumed.")
@click.option(
    "--allow-changed-kernels", is_flag=True, help="Resume though the Python kernels' code has changed."
)
@click.option("--format", type=_FORMATS, help="The inputs' format. With `files`, each file is a row.")
@_text("--encoding", "NAME", "Of text inputs that aren't UTF-8, such as cp1252 or utf-16.")
@_text("--delimiter", "CHARACTER", "Of CSV inputs. Comma, semicolon, tab and | are recognised.")
@_text("--quote", "CHARACTER|none", 'How the cells of CSV inputs are quoted. By default ", unless in doubt.')
@_text("--decimal", ".|,", "The decimal mark of CSV inputs.")
@_count("--header-line", 1, "The line of the header in CSV inputs. By default it is looked for.")
@_count("--footer-rows", 0, "Leave out the last rows of each text input.")
@click.option("--nulls-as-nan", is_flag=True, help="Feed NaN for a missing float, instead of a bad row.")
@click.option("--binary-strings", is_flag=True, help="Write string results as bytes, instead of UTF-8 text.")
@_text("--scheduler", "local|ADDRESS", "Run on a new local Dask cluster, or on a running one.")
@_count("--workers", 1, "Processes of the local cluster. By default, one for each core.")
def command(
    model: Model, signature: str | None, column: tuple[str, ...], fill: tuple[str, ...], **options: Any
) -> None:
    """Score every row of INPUT: files, folders, globs or URLs.

    Each row is in OUT once and in order, or in the rejects file. After an interruption, the same command
    resumes.
    """
    columns: dict[str, list[str]] = {}
    for name, term in _pairs(column, "--column takes INPUT=COLUMN or INPUT=A,B,C"):
        columns.setdefault(name, []).append(term)
    fills = dict(_pairs(fill, "--fill takes COLUMN=VALUE", may_be_empty=True))
    with _lasting():
        from asyncflow import batch
        from asyncflow.batch.job.models import Chosen
    # What the user's code makes must still be finalised, such as a file that it leaves open.
    with nullcontext() if model.ops or model.python else _lasting(), KernelScope().active():
        functions = model.open()
    function = functions[chosen_signature(functions, signature)]
    sources = [*model.ops, model.python[0]] if model.python else model.ops
    path = None if model.python else Path(model.source)
    chosen = Chosen(function, path, (model.feeds, model.fetches, model.tags))
    setup = partial(_import_on_worker, sources, os.getcwd())
    try:
        with _logging_to_stderr():
            summary = batch.run(chosen, columns=columns, fill=fills, worker_setup=setup, **options)
    except batch.JobError as error:
        raise Failure(str(error)) from None
    resumed = f" ({summary.resumed:,} by an earlier run)" if summary.resumed else ""
    rejected = f"{summary.rejected:,} rejected" + (f" to {options['rejects']}" if summary.rejected else "")
    recovered = f" ({summary.recovered:,} with a default from af.recover)" if summary.recovered else ""
    click.echo(
        f"{counted(summary.read, 'row')} read{resumed}, {summary.written:,} written to {options['output']}"
        f"{recovered}, {rejected}, in {duration(summary.seconds)}"
    )
    if summary.escaped:
        click.echo(
            f"{counted(summary.escaped, 'cell')} escaped with an apostrophe, so that no spreadsheet runs a "
            "formula. The other formats keep text exactly"
        )


def _pairs(options: Sequence[str], usage: str, may_be_empty: bool = False) -> Iterator[tuple[str, str]]:
    for option in options:
        name, equals, value = option.partition("=")
        if not (name and equals and (value or may_be_empty)):
            raise af.Error(f"{usage}, not {option!r}")
        yield name, value


@contextmanager
def _lasting() -> Iterator[None]:
    """Keeps the collector off what is made here. Searching it, now and at exit, is a sixth of a short job."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("asyncflow.batch"), logging.StreamHandler()
    level, propagates = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


def _import_on_worker(sources: Sequence[str], folder: str) -> None:
    """Into the job's own scope, and so afresh. The worker has another current folder."""
    if folder not in sys.path:
        sys.path.append(folder)
    for source in sources:
        import_source(os.path.join(folder, source) if source.endswith(".py") else source)
