"""MiniLM from process start to first answer, and peak memory: `python -m benchmarks.startup`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asyncflow as af
from benchmarks import cpu_models as models
from benchmarks.harness import ROOT, duration

# Prints once it has its first answer, then again with its peak memory after a few more.
SCRIPT = """
import sys
from benchmarks import cpu_engines
call = getattr(cpu_engines, sys.argv[1] + "_model")(sys.argv[2], sys.argv[3], 2)
result = call()
print((result["last_hidden_state"] if isinstance(result, dict) else result[0])[0, 0, 0], flush=True)
for _ in range(5):
    call()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def start(engine: str, model: Path, inputs: Path, cache: Path) -> tuple[float, float, float]:
    """Seconds to the first answer, its first element, and the peak MiB."""
    command = [sys.executable, "-c", SCRIPT, engine, str(model), str(inputs)]
    # Python's own bytecode is cached, as it is for an installed package.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(inputs.parent / "bytecode")}
    environment, began = {**os.environ, **bytecode, "XDG_CACHE_HOME": str(cache)}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, env=environment) as process:
        assert process.stdout is not None
        answer = float(process.stdout.readline())
        return time.perf_counter() - began, answer, int(process.stdout.readline()) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", type=Path, default=ROOT / "build" / "models", help="where models are kept")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    original = models.built(models.minilm, options.models.resolve())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compiled, inputs = folder / "minilm.afb", folder / "inputs.npz"
        af.save(compiled, af.load(original))
        np.savez(inputs, **models.sentences(1, 128))
        cases = {
            "ONNX Runtime": ("onnxruntime", original),
            "asyncflow, empty compile cache": ("asyncflow", compiled),
            "asyncflow, warm compile cache": ("asyncflow", compiled),
        }
        rounds = [
            [start(*case, inputs, folder / f"cache{number}") for case in cases.values()]
            for number in range(options.rounds + 1)
        ][1:]
    print("| MiniLM 1×128 | First answer | Peak memory |\n|---|--:|--:|")
    for title, runs in zip(cases, zip(*rounds)):
        seconds, answer, peak = map(statistics.median, zip(*runs))
        assert abs(answer - rounds[0][0][1]) < 1e-4
        print(f"| {title} | {duration(seconds)} | {peak:.0f} MiB |")


if __name__ == "__main__":
    main()
