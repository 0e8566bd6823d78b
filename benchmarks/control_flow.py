"""Programs with Python's own control flow, against NumPy: `python -m benchmarks.control_flow [NAME ...]`."""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import asyncflow as af
from asyncflow.frontend.nests import split
from benchmarks.harness import ROOT, Job, compare, duration
from tests.frontend.flow.programs import algebra, boxes, decoding, rules, stencils  # noqa: F401
from tests.frontend.flow.programs.catalogue import PROGRAMS


def _prepared(name: str, engine: str) -> tuple[Callable[..., Any], Any]:
    python, arguments, size = PROGRAMS[name]
    function = python if engine == "numpy" else af.function(python, threads=2)
    return function, arguments(np.random.default_rng(size), size)


def job(name: str, engine: str) -> Callable[[], Any]:
    """Both engines pay for a fresh copy of the arguments that the program writes to."""
    function, given = _prepared(name, engine)
    after = copy.deepcopy(given)
    result = function(*after)
    written = [not all(map(np.array_equal, split(a)[0], split(b)[0])) for a, b in zip(given, after)]
    leaves = (np.asarray(leaf) for leaf in split((result, after))[0])
    checked = [np.nan_to_num(x.astype(float)) for x in leaves if x.size and x.dtype.kind in "biuf"]

    def call() -> Any:
        function(*(copy.deepcopy(x) if is_written else x for x, is_written in zip(given, written)))
        return checked

    return call


def first_answer(name: str) -> float:
    """In a new process, with nothing in the code cache."""
    command = [sys.executable, "-m", "benchmarks.control_flow", "--first", name]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        return float(
            subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True).stdout
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=2, help="turns of a quarter second for each engine")
    parser.add_argument("--first", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first:
        function, given = _prepared(options.names[0], "asyncflow")
        start = time.perf_counter()
        function(*given)
        print(time.perf_counter() - start)
        return
    print("| Program | First answer | NumPy | asyncflow | Ratio |\n|---" + "|--:" * 4 + "|")
    ratios = []
    for name in options.names:
        jobs = {
            engine: Job("benchmarks.control_flow:job", [name, engine]) for engine in ("numpy", "asyncflow")
        }
        plain, own = (each.median for each in compare(jobs, "numpy", 1e-4, options.rounds).values())
        ratios.append(own / plain)
        times = " | ".join(map(duration, (first_answer(name), plain, own)))
        print(f"| `{name}` | {times} | {ratios[-1]:.2g} |", flush=True)
    print(f"\nThe median ratio is {statistics.median(ratios):.2g}, and the largest {max(ratios):.2g}.")


if __name__ == "__main__":
    main()
