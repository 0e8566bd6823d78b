"""Python kernels in a job: `af.recover`, `needs=`, and code that changes."""

import contextlib
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import pipeline, scoring
from tests.batch.models import people, traced, with_lookup

MODEL = """\
import asyncflow as af

def rate():
    return {rate}

@af.op(returns=lambda user: af.Spec(user.shape, "int64"), per_row=True, timeout={timeout})
async def price(user):
    if 55 in user and open("state").read() == "down":
        raise KeyError(55)
    return user * rate()

score = af.function(lambda user: price(user), jit=False).trace(af.Spec(["n"], "int64"))
"""


@pytest.fixture(autouse=True)
def rows(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 1)
    pq.write_table(people(100), "in.parquet")


def recovering(kernel, then=lambda found, user: found):
    lookup = af.op(kernel, returns=lambda user: af.Spec(user.shape, "int64"), per_row=True)
    return traced(lambda user: then(af.recover(lookup(user), -1), user), user="int64")


async def picky(user):
    if (user % 40 == 13).any():
        raise KeyError
    return user


@pytest.mark.parametrize("batch_size", [None, 1, 64])
def test_only_the_rows_at_fault_get_the_default_and_they_are_counted(batch_size):
    summary = batch.run(recovering(picky), "in.parquet", "out.parquet", batch_size=batch_size)
    assert pq.read_table("out.parquet")["output"].to_pylist() == [
        -1 if at % 40 == 13 else at for at in range(100)
    ]
    assert (summary.written, summary.recovered, summary.rejected) == (100, 3, 0)


def test_the_count_of_defaults_survives_a_resume_and_is_printed(command):
    checked = recovering(picky, lambda found, user: (af.check((user != 70).all(), "bad"), found)[1])
    af.save("model.afb", checked)
    arguments = ["model.afb", "in.parquet", "-o", "out/", "--batch-size", 10, "--concurrency", 1, "--no-jit"]
    command(*arguments, exits=1)
    said = command(*arguments, "--rejects", "bad.csv").stdout
    assert "(70 by an earlier run), 99 written to out/ (3 with a default from af.recover), 1 rejected" in said


def test_rows_that_depend_on_each_other_share_their_default():
    ranked = recovering(picky, lambda found, user: found - user.min())
    with pytest.raises(af.Error, match="--batch-size"):
        batch.run(ranked, "in.parquet", "out.parquet")
    assert batch.run(ranked, "in.parquet", "out.parquet", batch_size=10).recovered == 30


def test_a_lookup_is_retried_before_a_row_gets_the_default(monkeypatch):
    monkeypatch.setattr(scoring, "FIRST_RETRY_SECONDS", 0.001)
    calls = Counter()

    async def flaky(user):
        calls[user[0]] += 1
        if calls[user[0]] == 1:
            raise ConnectionError
        return user

    assert batch.run(recovering(flaky), "in.parquet", "out.csv", retries=1, batch_size=1).recovered == 0


def test_what_kernels_need_is_opened_once_and_closed_with_the_job():
    events = []

    @contextlib.asynccontextmanager
    async def store():
        events.append("open")
        if len(events) == 1:
            raise ConnectionError("no route")
        try:
            yield 10
        finally:
            events.append("close")

    async def scaled(factor, user):
        return factor * user

    function = with_lookup(scaled, needs=store)
    with pytest.raises(af.Error, match="no route"):
        batch.run(function, "in.parquet", "out.parquet", rejects="rejects.csv")
    batch.run(function, "in.parquet", "out.parquet", batch_size=10)
    assert events == ["open", "open", "close"]
    assert batch.apply(function, people(3))["found"].to_pylist() == [0, 10, 20]
    assert events[3:] == ["open", "close"]


@pytest.mark.parametrize(
    ("rate", "flags", "first", "last"),
    [(1, [], 1, 99), (2, ["--allow-changed-kernels"], 1, 198), (2, ["--overwrite"], 2, 198)],
)
def test_a_resume_refuses_changed_kernel_code_unless_told(command, rate, flags, first, last):
    arguments = ["model.py:score", "in.parquet", "-o", "out.csv", "--batch-size", 10, "--concurrency", 1]
    Path("model.py").write_text(MODEL.format(rate=1, timeout=60))
    Path("state").write_text("down")
    command(*arguments, exits=1)
    Path("state").write_text("up")
    Path("model.py").write_text("# A comment.\n" + MODEL.format(rate=rate, timeout=90))
    if flags:
        assert "'price' has changed" in (refusal := command(*arguments, exits=2).stderr)
        assert "--allow-changed-kernels" in refusal
    command(*arguments, *flags)
    lines = Path("out.csv").read_text().split()
    assert (lines[2], lines[-1]) == (str(first), str(last))
