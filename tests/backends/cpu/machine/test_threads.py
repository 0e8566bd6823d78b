"""The thread pool, and living alongside other threads and processes."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from asyncflow.backends.cores import usable_cores
from tests.backends.cpu.native import Native, random, spec

WEIGHTS = random(96, 96) / 10


def layers(x):
    y = np.tanh(x @ WEIGHTS)
    return (y - y.mean(-1, keepdims=True)) @ WEIGHTS


def in_new_process(body):
    setup = """
        import os, threading, time
        import numpy as np
        import asyncflow as af
        x = np.ones((500, 200), np.float32)
        f = af.function(lambda x: np.tanh(x @ x.T).sum(1), threads=3)
    """
    script = textwrap.dedent(setup) + textwrap.dedent(body)
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_many_callers_with_many_shapes_get_the_bits_of_one_thread():
    alone, shared = (Native(layers, spec("n", 96), threads=threads) for threads in (1, 4))
    inputs = [random(rows, 96) for rows in (1, 50, 333, 1000)]
    expected = [alone(x)[0].tobytes() for x in inputs]
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda at: shared(inputs[at % 4])[0].tobytes(), range(400)))
    assert results == expected * 100


def test_workers_that_fall_asleep_between_calls_lose_no_task():
    native, x = Native(layers, spec("n", 96), threads=3), random(300, 96)
    (expected,) = native(x)
    for pause in np.linspace(0, 1e-3, 200):
        time.sleep(pause)
        np.testing.assert_array_equal(native(x)[0], expected)


def test_python_threads_run_during_a_native_call():
    native, x = Native(lambda x: np.tanh(x @ x.T).sum(), spec("n", 512), threads=1), random(1500, 512)
    native(x[:1])
    (program,) = native.clusters[0]._programs.values()
    arena, seen, calling = np.empty(2**26, np.uint8), threading.Event(), False

    def watch():
        while not seen.wait(0.001):
            if calling:
                seen.set()

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(100)  # So only a call that releases the GIL lets the watcher run.
    watcher.start()
    try:
        calling = True
        for _ in range(200):
            if program.start([x], arena) and seen.is_set():
                break
        assert seen.is_set()
    finally:
        sys.setswitchinterval(interval)
        seen.set()
        watcher.join()


def test_callers_share_the_workers_which_sleep_when_idle():
    added, busy = in_new_process("""
        import psutil

        def times():
            return {own.id: own.user_time + own.system_time for own in psutil.Process().threads()}

        before = times()
        f(x)
        callers = [threading.Thread(target=lambda: [f(x) for _ in range(20)]) for _ in range(8)]
        [caller.start() for caller in callers], [caller.join() for caller in callers]
        time.sleep(0.5)
        asleep = times()
        workers = asleep.keys() - before.keys()
        time.sleep(0.5)
        print(len(workers), sum(times()[worker] != asleep[worker] for worker in workers))
    """)
    assert 2 <= int(added) < max(3, usable_cores()) and busy == "0"


def test_a_child_forked_amid_calls_can_call_and_compile():
    statuses = in_new_process("""
        expected = f(x)
        threading.Thread(target=lambda: [f(x) for _ in iter(int, 1)], daemon=True).start()
        for _ in range(3):
            if (child := os.fork()) == 0:
                fresh = af.function(lambda x: np.exp(x - 1).min(0))
                os._exit(int(not ((f(x) == expected).all() and (fresh(x) == 1).all())))
            print(os.waitpid(child, 0)[1])
    """)
    assert statuses == ["0"] * 3


def test_processes_that_fill_one_compile_cache_at_once_all_get_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = "from asyncflow.backends.cpu.llvm.compiler import counts; print(f(x).sum(), counts.compiled)"
    with ThreadPoolExecutor(3) as processes:
        assert [total for total, _ in processes.map(in_new_process, [script] * 3)] == ["250000.0"] * 3
    assert in_new_process(script) == ["250000.0", "0"]


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "6400000 100000"}, 8),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
        ({}, 8),
    ],
)
def test_the_default_thread_count_respects_affinity_and_quotas(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == limit
