"""Checkpoints, locks and the output's atomic appearance."""

import errno
import functools
import json
import os
import shutil
import time
from pathlib import Path

import fsspec
import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import trio
from onnx import helper, numpy_helper

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job import locks, pipeline
from asyncflow.batch.job.checkpoint import Checkpoint
from asyncflow.batch.storage import LocalPlace, place_of
from tests.batch.models import double, people, with_lookup

CHECKPOINT = Path(".out.csv.checkpoint")
CLEAN = "found\n" + "".join(f"{user}\n" for user in range(100))


@pytest.fixture(autouse=True)
def rows(folder, monkeypatch):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 1)
    pq.write_table(people(100), "in.parquet")


class Store:
    """A job whose lookup does `action` when user 55 comes."""

    def __init__(self, action=None):
        self.action, self.seen = action, []

        async def lookup(user):
            self.seen += user.tolist()
            if 55 in user and self.action is not None:
                await trio.to_thread.run_sync(self.action)
            return user

        self.function = with_lookup(lookup)

    def run(self, output="out.csv", **options):
        return batch.run(
            self.function, "in.parquet", output, **{"batch_size": 10, "concurrency": 1, **options}
        )


def stopped(output="out.csv"):
    """Halfway, and ready to go on."""
    store = Store(lambda: 1 / 0)
    with pytest.raises(batch.JobError, match="row 56"):
        store.run(output)
    store.action, store.seen = None, []
    return store


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"batch_size": 7}])
def test_finished_rows_are_not_scored_again(options):
    store = stopped()
    assert sorted(os.listdir()) == [CHECKPOINT.name, "in.parquet"]
    assert store.run(**options).resumed == 50
    assert store.seen == list(range(50, 100))
    assert Path("out.csv").read_text() == CLEAN
    assert sorted(os.listdir()) == ["in.parquet", "out.csv"]


def test_a_job_behind_a_url_resumes(folder):
    memory, url = fsspec.filesystem("memory"), f"memory://{folder.name}/out.csv"
    assert stopped(url).run(url).resumed == 50
    assert memory.cat_file(url).decode() == CLEAN
    memory.rm(url)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: b"", lambda data: data.replace(b"\x15", b"\x16")]
)
def test_a_damaged_piece_is_made_again(damage):
    store = stopped()
    piece = sorted(CHECKPOINT.glob("*.arrows"))[2]
    piece.write_bytes(damage(piece.read_bytes()))
    assert store.run().resumed == 40
    assert Path("out.csv").read_text() == CLEAN


def test_another_jobs_piece_is_not_used():
    store = stopped()
    manifest = json.loads((CHECKPOINT / "job.json").read_text())
    (CHECKPOINT / "job.json").write_text(json.dumps({**manifest, "token": "other"}))
    assert store.run().resumed == 0


def _edit_manifest(store):
    (CHECKPOINT / "job.json").write_text(
        (CHECKPOINT / "job.json").read_text().replace('"version": 1', '"version": 2')
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda store: setattr(store, "function", double), {}, "the model has changed"),
        (lambda store: pq.write_table(people(100, 1), "in.parquet"), {}, "the input in.parquet has changed"),
        (lambda store: None, {"keep": "id"}, "--keep has changed"),
        (lambda store: None, {"columns": {"user": "b"}}, "--column has changed"),
        (lambda store: (CHECKPOINT / "job.json").write_text("{"), {}, "damaged"),
        (_edit_manifest, {}, "version 2, which needs a later release"),
    ],
)
def test_a_changed_job_refuses_to_resume(change, options, message):
    store = stopped()
    change(store)
    with pytest.raises(af.Error, match=f"{message}.*--overwrite"):
        store.run(**options)
    assert len(list(CHECKPOINT.glob("*.arrows"))) == 5
    assert store.run(overwrite=True, **options).resumed == 0


def test_an_input_that_changes_during_the_job_gives_no_output():
    with pytest.raises(batch.JobError, match=r"in\.parquet changed while"):
        Store(lambda: os.utime("in.parquet", (0, 1))).run()
    assert os.listdir() == ["in.parquet"]


@pytest.mark.parametrize("name", ["out.csv", "rejects.csv"])
def test_an_existing_file_is_replaced_only_on_request_and_at_the_end(name):
    Path(name).write_text("old")
    during = []
    store = Store(lambda: during.append(Path(name).read_text()))
    with pytest.raises(af.Error, match=f"{name} already exists.*--overwrite"):
        store.run(rejects="rejects.csv")
    store.run(rejects="rejects.csv", overwrite=True)
    assert during == ["old"]
    assert Path("out.csv").read_text() == CLEAN


@pytest.mark.parametrize("step", ["rejects.csv", "out.csv", "removal"])
def test_a_job_that_dies_while_publishing_resumes(monkeypatch, step):
    move = LocalPlace.move_to

    def dying_move(self, target):
        move(self, target)
        if target.name == step:
            raise KeyboardInterrupt

    def dying_removal(self):
        if os.path.exists("out.csv"):
            next(CHECKPOINT.glob("*.arrows")).unlink()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalPlace, "move_to", dying_move)
        patch.setattr(Checkpoint, "remove", dying_removal)
        Store().run(rejects="rejects.csv")
    assert Store().run(rejects="rejects.csv").resumed >= 90
    assert Path("out.csv").read_text() == CLEAN


@pytest.mark.parametrize("room", [0, 1, 4, 11])
def test_a_full_disk_stops_the_job_and_it_resumes(monkeypatch, room):
    write, written = LocalPlace.write, []

    def filling(self, data, **options):
        written.append(self)
        if len(written) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, data, **options)

    with monkeypatch.context() as patch, pytest.raises(batch.JobError, match=r"No space left.*resumes"):
        patch.setattr(LocalPlace, "write", filling)
        Store().run()
    assert sorted(os.listdir()) == [CHECKPOINT.name, "in.parquet"]
    assert Store().run().resumed == 10 * max(0, room - 1)
    assert Path("out.csv").read_text() == CLEAN


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize("second", ["out.csv", "other.csv"])
def test_two_jobs_cant_share_an_output_or_a_rejects_file(folder, scheme, second):
    root, refusals = f"{scheme}{folder}", []

    def intrude():
        with pytest.raises(af.Error, match="another job is writing") as refusal:
            batch.run(double, "in.parquet", f"{root}/{second}", rejects=f"{root}/rejects.csv", overwrite=True)
        refusals.append(refusal)

    Store(intrude).run(f"{root}/out.csv", rejects=f"{root}/rejects.csv")
    assert len(refusals) == 1
    assert place_of(f"{root}/out.csv").read().decode() == CLEAN


def test_a_remote_lock_ends_when_it_is_not_renewed(folder):
    url, lock = f"memory://{folder}/out.csv", place_of(f"memory://{folder}/.out.csv.lock")

    def held(age):
        lock.write(json.dumps({"host": "other", "pid": 1, "token": "t", "time": time.time() - age}).encode())

    held(0)
    with pytest.raises(af.Error, match="process 1 on other"):
        Store().run(url)
    held(locks.LEASE_SECONDS + 1)
    with pytest.raises(batch.JobError, match="lost its lock"):
        Store(lambda: held(0)).run(url)
    assert not place_of(url).exists()


def test_a_checkpoint_of_version_1_resumes(folder):
    """The files in checkpoint_v1 are frozen: every release must resume from them."""
    shutil.copytree(Path(__file__).parent / "checkpoint_v1", "moved")
    os.rename("moved/checkpoint", "moved/.out.csv.checkpoint")
    seen = []

    @af.op(returns=lambda user: af.Spec(user.shape, "float32"), per_row=True, name="frozen_lookup")
    async def lookup(user):
        seen.extend(user.tolist())
        return user.astype(np.float32)

    inputs = ["moved/a.csv", "moved/b.jsonl"]
    summary = batch.run("moved/model.afb", inputs, "moved/out.csv", keep="id", rejects="rejects.jsonl")
    assert (summary.read, summary.rejected, summary.resumed) == (12, 1, 8)
    assert sorted(seen) == [2, 3, 10, 11]
    rows = [f'{user:03},{user + 0.5},"[{user}, {-user}]"\n' for user in range(12) if user != 4]
    assert Path("moved/out.csv").read_text() == "id,score,pair\n" + "".join(rows)
    reason = "column 'user' has 'four', which is not a number"
    reject = {"file": "moved/a.csv", "row": 5, "line": 6, "reason": reason, "text": "004,four"}
    assert json.loads(Path("rejects.jsonl").read_text()) == reject


@pytest.mark.parametrize(
    ("name", "encoding", "resumes"),
    [
        ("western", "cp1252", True),
        ("western", "latin-1", True),
        ("western", "cp1250", False),
        ("wide", "utf-16", True),
    ],
)
def test_a_checkpoint_whose_encoding_was_guessed_resumes_when_it_is_given(name, encoding, resumes):
    """These are frozen too. Their jobs stopped at the row that has no number."""
    shutil.copytree(Path(__file__).parent / "checkpoint_v1_guessed", "moved")
    os.rename(f"moved/{name}", ".out.csv.checkpoint")
    job = functools.partial(
        batch.run, "moved/model.afb", f"moved/{name}.csv", "out.csv", keep="name", rejects="bad.csv"
    )
    if not resumes:
        with pytest.raises(af.Error, match="--encoding has changed"):
            job(encoding=encoding)
        return
    assert job(encoding=encoding).resumed == 2
    assert Path("out.csv").read_text("utf-8") == "name,output\nSøren,2\nZoë,4\nJosé,8\n"


def test_a_job_that_stopped_for_its_encoding_goes_on_when_it_is_given(monkeypatch):
    Path("in.csv").write_bytes("user,name\n1,Ann\n2,Dvořák\n".encode("cp1250"))
    job = functools.partial(batch.run, double, "in.csv", "out.csv", keep="name")
    monkeypatch.setattr("asyncflow.batch.job.pace.MAX_CHUNK_ROWS", 1)
    with pytest.raises(batch.JobError, match="--encoding"):
        job()
    assert job(encoding="cp1250").resumed == 1
    assert Path("out.csv").read_text("utf-8") == "name,output\nAnn,2\nDvořák,4\n"


def _onnx_with_external_weights(step):
    weights = numpy_helper.from_array(np.arange(100) * step, "weights")
    user, found = (
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["n"]) for name in ("user", "found")
    )
    graph = helper.make_graph(
        [helper.make_node("Gather", ["weights", "user"], ["found"])], "g", [user], [found], [weights]
    )
    Path("weights").unlink(missing_ok=True)
    onnx.save(
        helper.make_model(graph),
        "model.onnx",
        save_as_external_data=True,
        location="weights",
        size_threshold=0,
    )


def test_an_unchanged_file_resumes_though_a_release_imports_it_otherwise(command):
    Path("in.csv").write_text("user\n1\n")
    Path("bad.csv").write_text("user\nx\n")
    _onnx_with_external_weights(step=2)
    arguments = ["model.onnx", "in.csv", "bad.csv", "-o", "out.csv", "--no-jit"]
    command(*arguments, exits=1)
    manifest = json.loads((CHECKPOINT / "job.json").read_text())
    (CHECKPOINT / "job.json").write_text(json.dumps({**manifest, "model": "an earlier release's"}))

    _onnx_with_external_weights(step=3)
    assert "the model has changed" in command(*arguments, exits=2).stderr
    _onnx_with_external_weights(step=2)
    assert "the model has changed" in command(*arguments, "--precision", "int8", exits=2).stderr
    assert batch.run("model.onnx", ["in.csv", "bad.csv"], "out.csv", rejects="rejects.csv").resumed == 1
    assert Path("out.csv").read_text() == "found\n2\n"
