"""Real processes, killed in mid-run."""

import os
import random
import resource
import signal
from pathlib import Path

import pytest

from tests.batch import processes
from tests.batch.processes import ROWS

SLOW = [
    pytest.param(seed, kind, marks=pytest.mark.slow) for seed in range(1, 4) for kind in (".parquet", "/")
]


@pytest.mark.parametrize(("seed", "kind"), [(0, "/"), *SLOW])
def test_a_job_killed_at_random_points_gives_a_clean_runs_bytes(command, seed, kind):
    command(*processes.arguments(f"clean{kind}"))
    arguments = processes.arguments(f"out{kind}")
    chance = random.Random(seed)
    for quarter, name in enumerate(chance.sample(["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT"], 4)):
        Path(f"{name}-{quarter * ROWS // 4 + chance.randrange(100, ROWS // 4)}").touch()
        # A shell's background jobs start with Ctrl-C ignored.
        done = processes.run(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        assert done.returncode == (130 if name == "SIGINT" else -getattr(signal, name)), done.stderr
        assert "Traceback" not in done.stderr
        assert not os.path.exists(f"out{kind}")

    os.remove("calls")
    assert "by an earlier run" in command(*arguments).stdout
    assert min(user for _, user in processes.calls()) > 0
    processes.assert_same(f"out{kind}", f"clean{kind}")
    assert not [name for name in os.listdir() if name.startswith(".")]


def test_a_job_whose_output_the_system_refuses_resumes(command):
    command(*processes.arguments("clean.parquet"))
    os.remove("calls")
    room = os.path.getsize("clean.parquet") - 100
    arguments = processes.arguments("out.parquet")
    done = processes.run(
        arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: can't write")
    assert "Traceback" not in done.stderr
    assert "by an earlier run" in command(*arguments).stdout
    processes.assert_same("out.parquet", "clean.parquet")
