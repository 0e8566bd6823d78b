"""The command in a process of its own, on a job that can be interrupted."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from asyncflow.batch.storage import place_of
from tests.batch import models

ROWS = 3000


def arguments(output, *more):
    """Three of the rows fail."""
    if not Path("in").exists():
        Path("in").mkdir()
        pq.write_table(models.people(1010), "in/0.parquet", row_group_size=300)
        pq.write_table(models.people(ROWS - 1010, 1010), "in/1.parquet")
    rejects = f"{output.rstrip('/')}.csv"
    options = ["--keep", "id", "--batch-size", "20", "--concurrency", "2", "--rejects", rejects]
    return [f"{models.__file__}:interruptible", "in", "-o", output, *options, *more]


def run(arguments, **options):
    line = [sys.executable, "-m", "asyncflow", "batch", *arguments]
    return subprocess.run(line, **{"capture_output": True, "text": True, "timeout": 600, **options})


def contents(output):
    """The bytes of an output, by name if it has parts; and of its rejects file."""
    place = place_of(output)
    files = {name: (place / name).read() for name in place.children()} or {"": place.read()}
    return files, place_of(f"{output.rstrip('/')}.csv").read()


def assert_same(output, clean):
    assert len(pq.read_table(clean)) == ROWS - 3
    assert contents(output) == contents(clean)


def calls():
    """The process and the first user of each call so far."""
    return [tuple(map(int, line.split()[:2])) for line in Path("calls").read_text().splitlines()]
