"""What a call pays for seeing changes outside the function: `python -m benchmarks.guards`."""

import argparse
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import asyncflow as af
from benchmarks.harness import Job, compare, duration

SCALE, SHIFT, LIMIT = 2.0, 0.5, 9
CONFIG = {"gain": 1.5, "mode": "tanh"}
MODEL = SimpleNamespace(bias=0.25, floor=-3.0)
MEANS = np.linspace(0, 1, 8, dtype="float32")
STEPS = [0.1, 0.2]


def _run(python: Callable[..., Any], x: Any, engine: str) -> Callable[[], Any]:
    function = python if engine == "numpy" else af.function(python, threads=2)
    function(x)
    if engine == "saved":
        function = pickle.loads(pickle.dumps(function))
    return lambda: function(x)


def ten_names(engine: str) -> Callable[[], Any]:
    weight = 3.0

    def score(x: Any) -> Any:
        y = (x - MEANS) * SCALE + SHIFT + MODEL.bias + STEPS[1]
        y = np.tanh(y) if CONFIG["mode"] == "tanh" else y
        return np.clip(y * CONFIG["gain"] * weight, MODEL.floor, LIMIT)

    return _run(score, np.ones(8, "float32"), engine)


def weights(engine: str, rows: int, width: int) -> Callable[[], Any]:
    generator = np.random.default_rng(0)
    layers = [generator.standard_normal((width, width), "float32") / width**0.5 for _ in range(3)]
    layers = list(map(af.constant, layers)) if engine == "constant" else layers

    def forward(x: Any) -> Any:
        for layer in layers:
            x = np.maximum(x @ layer, 0)
        return x

    return _run(forward, generator.standard_normal((rows, width), "float32"), engine)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="turns of a quarter second for each engine")
    rounds = parser.parse_args().rounds

    jobs = {engine: Job("benchmarks.guards:ten_names", [engine]) for engine in ("guarded", "saved", "numpy")}
    guarded, saved, plain = (each.median for each in compare(jobs, "numpy", 1e-5, rounds).values())
    print(f"Ten names: {duration(guarded)}; saved, {duration(saved)}; NumPy, {duration(plain)}.")
    print(f"The guards add {duration(guarded - saved)}.\n")
    print("| Three layers | Rows | Writeable | `af.constant` | Saved | NumPy |\n|---" + "|--:" * 5 + "|")
    for width, rows in ((64, 1), (512, 1), (512, 64)):
        engines = ("writeable", "constant", "saved", "numpy")
        jobs = {engine: Job("benchmarks.guards:weights", [engine, rows, width]) for engine in engines}
        times = " | ".join(
            duration(each.median) for each in compare(jobs, "numpy", 1e-4, rounds // 2).values()
        )
        print(f"| {width}×{width} | {rows} | {times} |", flush=True)


if __name__ == "__main__":
    main()
