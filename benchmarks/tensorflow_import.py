"""SavedModels in asyncflow and in TensorFlow: `python -m benchmarks.tensorflow_import`.

It times the way from process start to first answer, with its peak memory, and warm calls. TensorFlow comes
from the environment that `make .venv-tensorflow/stamp` sets up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, Job, compare, cost, duration, environment

ENGINES = "benchmarks.tensorflow_engines"
MODELS = {"small_keras": "Small Keras model", "wide_and_deep": "Wide and deep"}


def start(python: str, engine: str, model: Path, threads: int, cache: Path) -> tuple[float, float, float]:
    """Seconds to the first answer, its first element, and the peak MiB."""
    # Python's own bytecode is cached, as it is for an installed package.
    variables = environment(PYTHONDONTWRITEBYTECODE="", XDG_CACHE_HOME=str(cache))
    command, began = [python, "-m", ENGINES, engine, str(model), str(threads)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, env=variables) as process:
        assert process.stdout is not None
        answer = float(process.stdout.readline())
        return time.perf_counter() - began, answer, int(process.stdout.readline()) / 1024


def print_starts(python: str, model: Path, threads: int, rounds: int) -> None:
    cases = {
        "TensorFlow": (python, "signature"),
        "asyncflow, empty compile cache": (sys.executable, "asyncflow"),
        "asyncflow, warm compile cache": (sys.executable, "asyncflow"),
    }
    start(sys.executable, "asyncflow", model, threads, model.parent / "cache")
    runs = [
        [start(*case, model, threads, model.parent / f"cache{at}") for case in cases.values()]
        for at in range(rounds)
    ]
    medians = [list(map(statistics.median, zip(*own))) for own in zip(*runs)]
    print("| Small Keras model | First answer | Ratio | Peak memory | Ratio |\n|---|--:|--:|--:|--:|")
    for title, (seconds, answer, peak) in zip(cases, medians):
        assert abs(answer - medians[0][1]) < 1e-5
        memory = f"{peak:.0f} MiB | {peak / medians[0][2]:.2f}"
        print(f"| {title} | {duration(seconds)} | {seconds / medians[0][0]:.2f} | {memory} |")


def print_calls(python: str, folder: Path, threads: int, rounds: int) -> None:
    print("| Warm call | asyncflow | TensorFlow signature | Ratio | TensorFlow session | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    pythons = {"asyncflow": sys.executable, "signature": python, "session": python}
    for name, title in MODELS.items():
        for batch in (1, 32):
            arguments = str(folder / name), batch, threads
            jobs = {engine: Job(f"{ENGINES}:{engine}", arguments, own) for engine, own in pythons.items()}
            ours, *theirs = compare(jobs, "signature", 1e-5, rounds).values()
            cells = (f"{cost(peer)} | {ours.median / peer.median:.2f}" for peer in theirs)
            print(f"| {title}, batch {batch} | {cost(ours)} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", default=str(ROOT / ".venv-tensorflow/bin/python"), help="one that has TensorFlow"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not Path(options.python).exists():
        parser.error(f"there is no {options.python}; run: make .venv-tensorflow/stamp")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([options.python, "-m", "benchmarks.tensorflow_models", folder], cwd=ROOT, check=True)
        print_starts(options.python, Path(folder, "small_keras"), options.threads, options.rounds)
        print()
        print_calls(options.python, Path(folder), options.threads, options.rounds)


if __name__ == "__main__":
    main()
