import json
import sys

import pytest
from click.testing import CliRunner

from asyncflow import batch
from asyncflow.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCH_TEST_FOLDER", str(tmp_path))
    return tmp_path


@pytest.fixture
def score(folder):
    """Runs a job, and gives its output as a list for each column."""

    def run(function, inputs, **options):
        batch.run(function, inputs, "scored.jsonl", overwrite=True, **options)
        rows = [json.loads(line) for line in (folder / "scored.jsonl").read_bytes().splitlines()]
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}

    return run


@pytest.fixture
def command(monkeypatch):
    """Runs `asyncflow batch` in this process, and checks how it exits."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, exits=0):
        result = CliRunner().invoke(main, ["batch", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == exits, result.output
        return result

    return run
