"""`asyncflow batch`."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

import asyncflow as af
from asyncflow.cli.shared.exits import Failure
from asyncflow.cli.shared.imports import import_source
from asyncflow.cli.shared.model import Model, chosen_signature, model_argument, signature_option
from asyncflow.cli.shared.units import counted, duration

_FORMATS = click.Choice(["parquet", "arrow", "arrows", "csv", "tsv", "jsonl", "npy", "npz"])


def _text(name: str, metavar: str, help: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(name, metavar=metavar, help=help, **more)


def _count(name: str, least: int, help: str, **more: Any) -> Callable[[Any], Any]:
    return click.option(name, type=click.IntRange(min=least), metavar="N", help=help, **more)


@click.command("batch")
@model_argument()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("-o", "output", required=True, metavar="OUT", help="The results. The suffix gives the format.")
@signature_option
@_text("--column", "INPUT=A[,B...]", "Feed an input from these columns. May be repeated.", multiple=True)
@_text("--keep", "[NAME=]COLUMN", "Copy a column to the output. May be repeated.", multiple=True)
@_text("--rejects", "FILE", "Set bad rows aside here, instead of stopping.")
@_count("--max-rejects", 0, "Stop at more bad rows than this, by default 1,000.")
@_count("--retries", 0, "Try a failed Python kernel again, with back-off. By default 0.", default=0)
@_count("--batch-size", 1, "Rows in a call. Required unless rows are proved independent.")
@_count("--concurrency", 1, "Batches in flight. By default up to 32 with Python kernels.")
@click.option("--overwrite", is_flag=True, help="Replace OUT, and a checkpoint that can't be resumed.")
@click.option("--format", type=_FORMATS, help="The inputs' format, if their names don't tell.")
@_text("--encoding", "NAME", "Of text inputs. UTF-8, UTF-16 and Windows-1252 are recognised.")
@_text("--delimiter", "CHARACTER", "Of CSV inputs. Comma, semicolon, tab and | are recognised.")
@_text("--decimal", ".|,", "The decimal mark of CSV inputs.")
@_count("--header-line", 1, "The line of the header in CSV inputs. By default it is looked for.")
@_count("--footer-rows", 0, "Leave out the last rows of each text input.")
@click.option("--nulls-as-nan", is_flag=True, help="Feed NaN for a missing float, instead of a bad row.")
@click.option("--binary-strings", is_flag=True, help="Write string results as bytes, instead of UTF-8 text.")
@_text("--scheduler", "local|ADDRESS", "Run on a new local Dask cluster, or on a running one.")
@_count("--workers", 1, "Processes of the local cluster. By default, one for each core.")
def command(model: Model, signature: str | None, column: tuple[str, ...], **options: Any) -> None:
    """Score every row of INPUT: files, folders, globs or URLs.

    Each row is in OUT once and in order, or in the rejects file. After an interruption, the same command
    resumes.
    """
    from asyncflow import batch
    from asyncflow.batch.job.models import Chosen

    columns = _columns(column)
    functions = model.open()
    function = functions[chosen_signature(functions, signature)]
    sources = [*model.ops, model.python[0]] if model.python else model.ops
    path = None if model.python else Path(model.source)
    chosen = Chosen(function, path, (model.feeds, model.fetches, model.tags))
    setup = partial(_import_on_worker, sources, os.getcwd())
    try:
        with _logging_to_stderr():
            summary = batch.run(chosen, columns=columns, worker_setup=setup, **options)
    except batch.JobError as error:
        raise Failure(str(error)) from None
    resumed = f" ({summary.resumed:,} by an earlier run)" if summary.resumed else ""
    rejected = f"{summary.rejected:,} rejected" + (f" to {options['rejects']}" if summary.rejected else "")
    click.echo(
        f"{counted(summary.read, 'row')} read{resumed}, {summary.written:,} written to {options['output']}, "
        f"{rejected}, in {duration(summary.seconds)}"
    )


def _columns(options: Sequence[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for option in options:
        name, _, term = option.partition("=")
        if not (name and term):
            raise af.Error(f"--column takes INPUT=COLUMN or INPUT=A,B,C, not {option!r}")
        columns.setdefault(name, []).append(term)
    return columns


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
    """Afresh: the worker's last job may have had an older file, or other kernels of these names."""
    if folder not in sys.path:
        sys.path.append(folder)
    sources = [
        os.path.realpath(os.path.join(folder, each)) if each.endswith(".py") else each for each in sources
    ]
    for name, module in list(sys.modules.items()):
        if name in sources or getattr(module, "__dict__", {}).get("__file__") in sources:
            del sys.modules[name]
    for source in sources:
        import_source(source)
