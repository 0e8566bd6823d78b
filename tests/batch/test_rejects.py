"""Each row is in the output once, or in the rejects file with its place and reason."""

import csv
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import scoring
from tests.batch.models import double, people, traced, with_lookup

TABLE = np.arange(10_000) * 2
take = traced(lambda user, x: TABLE[user] + x.sum(axis=1), user="int64", x=(["n", 2], "int64"))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(scoring, "FIRST_RETRY_SECONDS", 0.001)


def rejected():
    with open("rejects.csv", newline="") as file:
        return list(csv.DictReader(file))


def ten_thousand(format):
    """With a malformed row, one of the wrong length, and one that fails in a kernel."""
    rows = [{"id": f"{at:05}", "user": at, "x": [1, 0]} for at in range(10_000)]
    rows[17]["user"], rows[5000]["x"], rows[9999]["user"] = None, [1], 10**6
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
        return
    lines = [json.dumps(row) if format == "jsonl" else '{id},{user},"{x}"'.format(**row) for row in rows]
    lines[17] = lines[17][:8]
    Path(f"in.{format}").write_text("\n".join(["id,user,x"] * (format == "csv") + lines))


@pytest.mark.parametrize(
    ("format", "lines"),
    [("csv", ["19", "5002", "10001"]), ("jsonl", ["18", "5001", "10000"]), ("parquet", [""] * 3)],
)
def test_ten_thousand_rows_with_three_bad_ones(format, lines):
    ten_thousand(format)
    place = f"line {lines[0]}" if lines[0] else "row 18"
    with pytest.raises(batch.JobError, match=f"in.{format}, {place}: .*--rejects"):
        batch.run(take, f"in.{format}", "out.parquet", keep="id")
    assert not os.path.exists("out.parquet")

    summary = batch.run(take, f"in.{format}", "out.parquet", keep="id", rejects="rejects.csv")
    assert (summary.read, summary.written, summary.rejected) == (10_000, 9997, 3)
    good = [at for at in range(10_000) if at not in (17, 5000, 9999)]
    assert pq.read_table("out.parquet").to_pydict() == {
        "id": [f"{at:05}" for at in good],
        "output": [2 * at + 1 for at in good],
    }
    rejects = rejected()
    assert [(each["file"], each["row"], each["line"]) for each in rejects] == [
        (f"in.{format}", row, line) for row, line in zip(["18", "5001", "10000"], lines)
    ]
    assert rejects[1]["reason"] == "column 'x' has one value, but input 'x' is int64[n, 2]"
    assert "test_rejects.py" in rejects[2]["reason"]
    assert "05000" in rejects[1]["text"]


def test_a_place_counts_the_lines_and_rows_of_its_own_file(score):
    Path("a.csv").write_text("user\n1\n")
    Path("b.csv").write_text('A title\n\nuser,note\n2,"two\nlines"\n\n=bad(),\n')
    assert score(double, ["a.csv", "b.csv"], rejects="rejects.csv") == {"output": [2, 4]}
    reason = "column 'user' has '=bad()', which is not a number"
    assert rejected() == [{"file": "b.csv", "row": "2", "line": "7", "reason": reason, "text": "'=bad(),"}]


def test_the_limit_stops_the_job_and_can_be_raised(score):
    Path("in.csv").write_text("user\n1\nx\n2\ny\nz\n")
    with pytest.raises(batch.JobError, match=r"line 6.*limit of 2 .*--max-rejects"):
        score(double, "in.csv", rejects="rejects.csv", max_rejects=2)
    assert not os.path.exists("rejects.csv")
    assert score(double, "in.csv", rejects="rejects.csv", max_rejects=3) == {"output": [2, 4]}


def test_a_clean_job_leaves_an_empty_rejects_file(score):
    pq.write_table(people(3), "in.parquet")
    score(double, "in.parquet", rejects="rejects.csv")
    assert Path("rejects.csv").read_text() == "file,row,line,reason,text\n"


def test_inputs_that_disagree_about_a_size_are_a_bad_row(score):
    pq.write_table(pa.table({"a": [[1], [1, 2], [3, 4]], "b": [[1], [1], [1, 1]]}), "in.parquet")
    dot = traced(lambda a, b: (a * b).sum(axis=1), a=(["n", "k"], "int64"), b=(["n", "k"], "int64"))
    assert score(dot, "in.parquet", rejects="rejects.csv") == {"output": [1, 7]}
    assert "k = 2" in rejected()[0]["reason"]


def test_a_dependent_batch_is_run_again_whole_without_its_bad_row(score):
    pq.write_table(pa.table({"user": [1, 2, 10**6, 4, 5, 6]}), "in.parquet")
    centred = traced(lambda user: TABLE[user] - TABLE[user].min(), user="int64")
    assert score(centred, "in.parquet", batch_size=4, rejects="rejects.csv") == {"output": [0, 2, 6, 0, 2]}


def test_a_batch_that_fails_through_no_one_row_stops_the_job(score):
    pq.write_table(pa.table({"user": [1, 1, 3, 3]}), "in.parquet")
    capped = traced(lambda user: (af.check(user.sum() < 5, "too much"), user)[1], user="int64")
    with pytest.raises(batch.JobError, match=r"row 3: the batch of 2 rows.*too much.*No one row"):
        score(capped, "in.parquet", batch_size=2, rejects="rejects.csv")


@pytest.mark.parametrize(("retries", "written"), [(1, 0), (2, 4)])
def test_a_failed_lookup_is_retried(retries, written):
    calls = Counter()

    async def flaky(user):
        calls[user[0]] += 1
        if calls[user[0]] <= 2:
            raise ConnectionError("try later")
        return user

    pq.write_table(people(4), "in.parquet")
    options = {"retries": retries, "batch_size": 1, "rejects": "rejects.csv"}
    assert batch.run(with_lookup(flaky), "in.parquet", "out.csv", **options).written == written
    assert set(calls.values()) == {retries + 1}


def test_retries_wait_longer_each_time(score, monkeypatch):
    pauses = []

    def pause(self, seconds):
        pauses.append(seconds)

    async def down(user):
        raise ConnectionError

    monkeypatch.setattr(scoring.Calls, "pause", pause)
    pq.write_table(people(1), "in.parquet")
    with pytest.raises(batch.JobError, match=r"row 1: down failed.*ConnectionError"):
        score(with_lookup(down), "in.parquet", retries=4)
    assert [0.0005 <= pause / 2**at <= 0.001 for at, pause in enumerate(pauses)] == [True] * 4


def test_rows_that_an_outage_rejected_are_tried_again(score):
    state = {"up": False}

    async def store(user):
        if user.max() >= 20 and not state["up"]:
            raise ConnectionError("down")
        return user

    pq.write_table(people(100), "in.parquet")
    function, options = with_lookup(store), {"rejects": "rejects.csv", "max_rejects": 25, "batch_size": 10}
    with pytest.raises(batch.JobError, match="limit of 25"):
        score(function, "in.parquet", concurrency=1, **options)
    state["up"] = True
    assert score(function, "in.parquet", **options) == {"found": list(range(100))}
