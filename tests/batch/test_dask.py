"""The same output from Dask's workers as from one machine."""

import logging
import os
import threading
from pathlib import Path

import distributed
import fsspec
import pyarrow.parquet as pq
import pytest

import asyncflow as af
from asyncflow import batch
from tests.batch import processes
from tests.batch.models import double, people, with_lookup

OPS = """\
import os
import asyncflow as af

with open({log!r}, "a") as log:
    print(os.getpid(), file=log)

@af.op(returns=lambda user: af.Spec(user.shape, "int64"), per_row=True)
async def shifted(user):
    return user + {shift}
"""


@pytest.fixture(scope="module")
def address():
    """A running cluster, as `dask scheduler` and `dask worker` give, with a current folder of its own."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster.scheduler_address


def test_a_worker_that_is_killed_changes_nothing(command):
    command(*processes.arguments("clean.parquet"))
    os.remove("calls")
    Path("SIGKILL-1500").touch()
    done = processes.run(processes.arguments("out.parquet", "--scheduler", "local", "--workers", "2"))
    assert done.returncode == 0, done.stderr
    assert not os.path.exists("SIGKILL-1500")
    assert len({process for process, _ in processes.calls()}) >= 2
    processes.assert_same("out.parquet", "clean.parquet")


@pytest.mark.slow
def test_workers_load_the_ops_once_for_each_job(command, folder, address):
    async def shifted(user):
        return user

    af.save("model.afb", with_lookup(shifted))
    pq.write_table(people(1000), "in.parquet")
    for shift in (1, 20):
        Path("dask_ops.py").write_text(OPS.format(log=str(folder / f"loads{shift}"), shift=shift))
        options = ["--ops", "dask_ops.py", "--batch-size", 10, "--overwrite", "--scheduler", address]
        command("model.afb", "in.parquet", "-o", "out.parquet", *options)
        assert pq.read_table("out.parquet")["found"].to_pylist() == list(range(shift, 1000 + shift))
        loads = Path(f"loads{shift}").read_text().split()
        assert len(loads) == len(set(loads)) > 0


def test_a_job_stops_at_its_first_bad_row_and_resumes_on_one_machine(address):
    async def picky(user):
        if (user % 100 == 99).any():
            raise KeyError(user.max())
        return user

    function = with_lookup(picky, limit=2)
    Path("in.csv").write_text("user\n" + "".join(f"{user}\n" for user in range(500)))
    with pytest.raises(batch.JobError, match=r"in\.csv, line 101: picky failed"):
        batch.run(function, "in.csv", "out.csv", batch_size=10, scheduler=address)
    options = {"batch_size": 10, "rejects": "rejects.csv"}
    with pytest.raises(batch.JobError, match=r"line 401.*limit of 3"):
        batch.run(function, "in.csv", "out.csv", max_rejects=3, scheduler=address, **options)
    assert batch.run(function, "in.csv", "out.csv", **options).resumed > 0
    assert Path("out.csv").read_text().split()[1:] == [str(user) for user in range(500) if user % 100 != 99]


def test_workers_that_cant_see_the_output_say_so(folder, address):
    pq.write_table(people(10), "in.parquet")
    with pytest.raises(batch.JobError, match=r"a worker can't see.*same paths"):
        batch.run(double, "in.parquet", f"memory://{folder.name}/out.csv", scheduler=address)
    fsspec.filesystem("memory").rm(folder.name, recursive=True)


def test_a_kernel_that_cant_be_sent_names_the_remedy(address):
    lock = threading.Lock()

    def guarded(user):
        with lock:
            return user

    pq.write_table(people(10), "in.parquet")
    with pytest.raises(af.Error, match="worker_setup"):
        batch.run(with_lookup(guarded), "in.parquet", "out.csv", scheduler=address)


def test_a_wrong_address_is_named():
    pq.write_table(people(10), "in.parquet")
    with pytest.raises(af.Error, match=r"can't reach a Dask scheduler at nonsense://127\.0\.0\.1"):
        batch.run(double, "in.parquet", "out.csv", scheduler="nonsense://127.0.0.1")
