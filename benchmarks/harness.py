"""Times several engines on one job: each in its own process, taking turns, with their outputs compared.

A job is named `module:function`, with arguments that fit JSON. In the engine's process,
`function(*arguments)` sets everything up and returns the callable to time. That returns an array, or a
list, tuple or dict of them.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).parent.parent
BURST_SECONDS = 0.25
# Long enough for the last engine's threads to stop spinning.
REST_SECONDS = 0.1
# Calls shorter than this are timed in batches, so that reading the clock doesn't count.
MIN_SAMPLE_SECONDS = 1e-3


class Job(NamedTuple):
    function: str
    arguments: Sequence[Any] = ()
    python: str = sys.executable
    # In place of the comparison's own, for an engine that computes in narrower numbers.
    tolerance: float | None = None


class Timing(NamedTuple):
    """Seconds a call, and the largest difference from the reference relative to its largest element."""

    median: float
    fastest: float
    error: float
    # The most bytes that its process had in memory, or 0 where the system doesn't say.
    peak: int = 0


def environment(**more: str) -> dict[str, str]:
    """For an engine's process. OpenBLAS is left to choose its own kernels."""
    return {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")} | more


def compare(jobs: Mapping[str, Job], reference: str, tolerance: float, rounds: int = 8) -> dict[str, Timing]:
    """Times the jobs. Raises if one's outputs are further than `tolerance` from the reference's."""
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers, outputs = {}, {}
        for name, job in jobs.items():
            saved = folder / f"{len(workers)}.npz"
            command = [
                job.python,
                "-m",
                "benchmarks.harness",
                job.function,
                json.dumps(job.arguments),
                str(saved),
            ]
            workers[name] = stack.enter_context(
                subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    cwd=ROOT,
                    env=environment(),
                )
            )
            _burst(name, workers[name])
            with np.load(saved) as arrays:
                outputs[name] = list(arrays.values())
        errors = {name: _error(own, outputs[reference]) for name, own in outputs.items()}
        for name, error in errors.items():
            if not error <= (jobs[name].tolerance or tolerance):
                raise AssertionError(f"{name} differs from {reference} by {error:.2g}")
        for _ in range(rounds):
            for name, worker in workers.items():
                time.sleep(REST_SECONDS)
                samples[name] += _burst(name, worker)
        peaks = {name: _peak_bytes(worker.pid) for name, worker in workers.items()}
    return {
        name: Timing(statistics.median(own), min(own), errors[name], peaks[name])
        for name, own in samples.items()
    }


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-4 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def cost(timing: Timing | None) -> str:
    return "" if timing is None else f"{duration(timing.median)}, {timing.peak / 2**20:,.0f} MiB"


def _burst(name: str, worker: "subprocess.Popen[str]") -> list[float]:
    assert worker.stdin is not None and worker.stdout is not None
    print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith("samples "):
            return list(json.loads(line.removeprefix("samples ")))
    raise RuntimeError(f"the process for {name} ended early")


def _error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    errors = []
    for output, wanted in zip(outputs, expected, strict=True):
        if output.shape != wanted.shape:
            return float("inf")
        errors.append(np.abs(output.astype(float) - wanted).max() / (np.abs(wanted).max() or 1))
    return float(np.max(errors))


def _serve(function: str, arguments: str, saved: str) -> None:
    module, name = function.split(":")
    call = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    result = call()
    parts = (
        result.values()
        if isinstance(result, Mapping)
        else result
        if isinstance(result, list | tuple)
        else [result]
    )
    np.savez(saved, *map(np.asarray, parts))
    del result, parts

    batch = 1
    for _ in sys.stdin:
        call()  # Wakes the engine's threads, and refills the caches.
        samples: list[float] = []
        end = time.perf_counter() + BURST_SECONDS
        while time.perf_counter() < end or len(samples) < 2:
            start = time.perf_counter()
            for _ in range(batch):
                call()
            samples.append((time.perf_counter() - start) / batch)
        batch = max(1, int(MIN_SAMPLE_SECONDS / min(samples)))
        print("samples", json.dumps(samples), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
