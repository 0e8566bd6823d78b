"""MiniLM from process start to first answer, and peak memory: `python -m benchmarks.startup`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import asyncflow as af
from benchmarks import cpu_models as models
from benchmarks.harness import ROOT, duration, environment

# Prints an element of its first answer, then its peak memory after a few calls on each of its inputs.
SCRIPT = """
import sys
import numpy as np
engine, model, *inputs = sys.argv[1:]
if engine == "asyncflow":
    import asyncflow as af
    function = af.load(model, threads=2)["main"]
    call = lambda feeds: function(**feeds)["last_hidden_state"]
else:
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    call = lambda feeds: session.run(None, feeds)[0]
for path in inputs:
    feeds = dict(zip(["input_ids", "attention_mask", "token_type_ids"], np.load(path)))
    if path == inputs[0]:
        print(call(feeds)[0, 0, 0], flush=True)
    for _ in range(2):
        call(feeds)
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
SHAPES = [(1, 128), (16, 128)]


def start(engine: str, model: Path, inputs: list[Path], cache: Path) -> list[float]:
    """Seconds to the first answer, its first element, and the peak MiB after each input."""
    command = [sys.executable, "-c", SCRIPT, engine, str(model), *map(str, inputs)]
    # Python's own bytecode is cached, as it is for an installed package.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache.parent / "bytecode")}
    variables = environment(**bytecode, XDG_CACHE_HOME=str(cache))
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT, env=variables) as process:
        assert process.stdout is not None
        answer = float(process.stdout.readline())
        return [time.perf_counter() - began, answer, *(int(line) / 1024 for line in process.stdout)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--models", type=Path, default=ROOT / "build" / "models", help="where models are kept"
    )
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    original = models.built(models.minilm, options.models.resolve())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compiled, inputs = folder / "minilm.afb", [folder / f"{batch}.npy" for batch, _ in SHAPES]
        af.save(compiled, af.load(original))
        for path, shape in zip(inputs, SHAPES):
            np.save(path, list(models.sentences(*shape).values()))
        cases = {
            "ONNX Runtime": ("onnxruntime", original),
            "asyncflow, empty compile cache": ("asyncflow", compiled),
            "asyncflow, warm compile cache": ("asyncflow", compiled),
        }
        rounds = [
            [start(*case, inputs, folder / f"cache{number}") for case in cases.values()]
            for number in range(options.rounds + 1)
        ][1:]
    print("| MiniLM | First answer, 1×128 | Peak memory, 1×128 | After 16×128 |\n|---|--:|--:|--:|")
    for title, runs in zip(cases, zip(*rounds)):
        seconds, answer, small, large = map(statistics.median, zip(*runs))
        assert abs(answer - rounds[0][0][1]) < 1e-4
        print(f"| {title} | {duration(seconds)} | {small:.0f} MiB | {large:.0f} MiB |")


if __name__ == "__main__":
    main()
