"""Output in a folder of parts."""

import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import pipeline
from tests.batch.models import double, people, with_lookup


@pytest.fixture(autouse=True)
def rows(folder):
    pq.write_table(people(100), "in.parquet")


def found_in(folder):
    *parts, success = sorted(Path(folder).iterdir(), key=lambda path: (path.name == "_SUCCESS", path.name))
    assert success.name == "_SUCCESS"
    return [row for part in parts for row in pq.read_table(part)["found"].to_pylist()]


def test_a_reader_sees_the_old_job_until_the_new_one_is_whole(monkeypatch):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 1)
    seen, down = [], [True]

    async def old(user):
        return -user

    async def new(user):
        seen.append(found_in("out"))
        if 95 in user and down:
            raise KeyError(95)
        return user

    batch.run(with_lookup(old), "in.parquet", "out/", batch_size=1)
    assert len(os.listdir("out")) > 10
    with pytest.raises(af.Error, match=r"already exists.*--overwrite"):
        batch.run(double, "in.parquet", "out/")
    function = with_lookup(new)
    with pytest.raises(batch.JobError, match="row 96"):
        batch.run(function, "in.parquet", Path("out"), batch_size=45, concurrency=1, overwrite=True)
    down.clear()
    # Its pieces straddle the parts of this run.
    assert batch.run(function, "in.parquet", "out/", batch_size=20, overwrite=True).resumed == 90
    assert seen == [[-user for user in range(100)]] * len(seen)
    assert found_in("out") == list(range(100))
    assert sorted(os.listdir()) == ["in.parquet", "out"]


@pytest.mark.parametrize("name", ["notes.txt", "part-00000-5e2f.snappy.parquet", ".git/HEAD"])
@pytest.mark.parametrize("comes_late", [False, True])
def test_a_folder_that_holds_other_files_is_never_emptied(name, comes_late):
    def put():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text("mine")

    async def lookup(user):
        put()
        return user

    comes_late or put()
    with pytest.raises(af.Error, match=f"holds {name.split('/')[0]}.*never emptied"):
        batch.run(with_lookup(lookup), "in.parquet", "out/", overwrite=True)
    assert Path("out", name).read_text() == "mine"


def test_a_job_without_rows_leaves_its_columns_in_an_empty_folder():
    os.mkdir("out")
    Path("in.csv").write_text("user\nx\n")
    batch.run(double, "in.csv", "out/", keep="user", rejects="rejects.csv")
    assert pq.read_table("out").to_pydict() == {"user": [], "output": []}


@pytest.mark.parametrize("renames", [1, 2])
def test_a_job_that_dies_while_it_swaps_folders_resumes(monkeypatch, renames):
    batch.run(double, "in.parquet", "out/")
    rename, done = os.rename, []

    def dying(*paths):
        done.append(rename(*paths))
        if len(done) == renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", dying)
        batch.run(double, "in.parquet", "out/", keep="id", overwrite=True)
    assert batch.run(double, "in.parquet", "out/", keep="id").resumed == 100
    assert pq.read_table("out").shape == (100, 2)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("./", {}, "Name a folder inside it"),
        ("in.parquet/", {}, "not a folder"),
        ("out/", {"rejects": "out/bad.csv"}, "can't be inside"),
        ("out", {}, "or in /"),
    ],
)
def test_a_folder_that_cant_be_replaced_is_refused(output, options, message):
    with pytest.raises(af.Error, match=message):
        batch.run(double, "in.parquet", output, **options)
    assert os.listdir() == ["in.parquet"]
