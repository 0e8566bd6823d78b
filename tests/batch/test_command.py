"""`asyncflow batch`: its options, messages and exit codes."""

import io
import logging
import os
import re
from pathlib import Path

import pytest

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import progress
from tests.batch.models import double, weigh


@pytest.fixture(autouse=True)
def files(folder):
    af.save("model.afb", {"weigh": weigh, "double": double})
    Path("in.csv").write_text("id,user,a,b,c\n007,1,1,2,3\n008,x,4,5,6\n")


def test_the_summary_counts_the_rows(command):
    options = ["--signature", "weigh", "--column", "x=a,b", "--column", "x=c", "--keep", "id"]
    result = command("model.afb", "in.csv", "-o", "out.csv", *options)
    assert re.fullmatch(r"2 rows read, 2 written to out\.csv, 0 rejected, in .*s\n", result.stdout)
    assert Path("out.csv").read_text() == "id,score\n007,321.0\n008,654.0\n"


def test_a_bad_row_fails_the_run(command):
    arguments = ["model.afb", "in.csv", "-o", "out.csv", "--signature", "double"]
    assert "in.csv, line 3: column 'user' has 'x'" in command(*arguments, exits=1).stderr
    assert "1 written to out.csv, 1 rejected to bad.txt" in command(*arguments, "--rejects", "bad.txt").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv -o out.csv", "missing.csv: there is no such file"),
        ("model.afb -o out.csv", "--format"),
        ("in.csv -o out.xlsx", "can't tell the format of out.xlsx"),
        ("in.csv -o missing/out.csv", "there is no folder missing"),
        ("in.csv -o out.csv --rejects out.csv", "both the output and the rejects file"),
        ("in.csv -o out.csv --max-rejects 1", "needs --rejects"),
        ("in.csv -o out.csv --workers 2", "needs --scheduler local"),
        ("in.csv -o out.csv --keep name", "no column 'name' to --keep"),
        ("in.csv -o out.csv --column user", "INPUT=COLUMN"),
        ("in.csv -o out.csv --delimiter ab", "one ASCII character"),
        ("in.csv -o out.csv --decimal x", "--decimal must be"),
        ("in.csv -o out.csv --encoding klingon", "no encoding 'klingon'"),
        ("nonsense://in.csv -o out.csv", "can't open nonsense://in.csv"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing(command, arguments, message):
    assert message in command("model.afb", "--signature", "double", *arguments.split(), exits=2).stderr
    assert sorted(os.listdir()) == ["in.csv", "model.afb"]


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    batch.run("model.afb", "in.csv", "out.csv", signature="double", rejects="rejects.csv")
    assert re.search(r"\r.*%\|.*rows/s", terminal.getvalue())


def test_progress_is_log_lines_elsewhere(monkeypatch, caplog):
    clock = iter([0, 4, 20])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    with caplog.at_level(logging.INFO, "asyncflow.batch"):
        shown = progress.Progress(10_000, resumed=1000, bar=True)
        shown.advance(1000)
        shown.advance(1000)
    assert caplog.messages == [
        "Resuming: 1,000 of 10,000 rows are done",
        "3,000 of 10,000 rows (30%), 100 rows/s, 0:01:10 left",
    ]
