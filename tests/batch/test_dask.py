"""The same output from Dask's workers as from one machine."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import distributed
import fsspec
import pyarrow.parquet as pq
import pytest
from distributed.comm import CommClosedError

import asyncflow as af
from asyncflow import batch
from asyncflow.batch.job.checkpoint import Checkpoint
from asyncflow.batch.writers.parts import PartWriter
from asyncflow.runtime import KernelScope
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


@pytest.mark.parametrize("kind", ["/", pytest.param(".parquet", marks=pytest.mark.slow)])
def test_a_worker_that_is_killed_changes_nothing(command, kind):
    command(*processes.arguments(f"clean{kind}"))
    os.remove("calls")
    Path("SIGKILL-1500").touch()
    done = processes.run(processes.arguments(f"out{kind}", "--scheduler", "local", "--workers", "2"))
    assert done.returncode == 0, done.stderr
    assert not os.path.exists("SIGKILL-1500")
    assert len({process for process, _ in processes.calls()}) >= 2
    processes.assert_same(f"out{kind}", f"clean{kind}")


@pytest.mark.slow
def test_a_job_whose_command_is_killed_resumes_on_a_scheduler_without_the_package(command, folder):
    command(*processes.arguments("clean/"))
    os.remove("calls")
    scheduler = (
        "import sys; sys.modules['asyncflow'] = None; from distributed.cli.dask_scheduler import main; main()"
    )
    shared = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            process = stack.enter_context(
                subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        start("-c", scheduler, "--port", "0", *shared)
        start("-m", "distributed.cli.dask_worker", "--no-nanny", "--nthreads", "1", *shared)
        with distributed.Client(scheduler_file="scheduler.json", set_as_default=False) as client:
            arguments = processes.arguments("out/", "--scheduler", client.scheduler.address)
        job = start("-m", "asyncflow", "batch", *arguments)
        while job.poll() is None and len(list(Path(".out.checkpoint").glob("*.arrows"))) < 3:
            time.sleep(0.01)
        job.kill()
        assert job.wait() == -signal.SIGKILL
        assert not os.path.exists("out")
        assert "by an earlier run" in command(*arguments).stdout
    processes.assert_same("out/", "clean/")


def test_workers_write_the_parts_and_close_what_their_kernels_need(folder, address, monkeypatch):
    @contextlib.contextmanager
    def store():
        mark = folder / f"open-{os.getpid()}"
        mark.touch(exist_ok=False)
        try:
            yield 3
        finally:
            mark.rename(folder / f"closed-{os.getpid()}")

    def scaled(factor, user):
        return factor * user

    pq.write_table(people(100), "in.parquet")
    monkeypatch.setattr(Checkpoint, "_read", None)
    monkeypatch.setattr(PartWriter, "write", None)
    batch.run(with_lookup(scaled, needs=store), "in.parquet", "out/", batch_size=10, scheduler=address)
    assert pq.read_table("out")["found"].to_pylist() == list(range(0, 300, 3))
    assert len(os.listdir("out")) == 11
    assert not [*folder.glob("open-*"), *folder.glob(f"closed-{os.getpid()}")]
    assert list(folder.glob("closed-*"))


def test_a_tasks_own_timeout_ends_the_job(address):
    def setup():
        raise TimeoutError("the store didn't answer")

    pq.write_table(people(10), "in.parquet")
    with pytest.raises(batch.JobError, match="TimeoutError: the store didn't answer"):
        batch.run(double, "in.parquet", "out.csv", scheduler=address, worker_setup=setup)


@pytest.mark.parametrize("failures", [1, 9])
def test_a_connection_that_closes_is_tried_again_and_then_named(address, monkeypatch, failures):
    register, errors = distributed.Client.register_plugin, [CommClosedError("a worker went")] * failures

    def flaky(*arguments, **options):
        if errors:
            raise errors.pop()
        register(*arguments, **options)

    monkeypatch.setattr(distributed.Client, "register_plugin", flaky)
    pq.write_table(people(10), "in.parquet")
    with (
        pytest.raises(batch.JobError, match=r"a worker went.*resumes")
        if failures > 1
        else contextlib.nullcontext()
    ):
        assert batch.run(double, "in.parquet", "out.csv", scheduler=address).written == 10


@pytest.mark.slow
def test_workers_load_the_ops_once_for_each_job(command, folder, address):
    async def shifted(user):
        return user

    with KernelScope().active():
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
