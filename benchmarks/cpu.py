"""asyncflow against ONNX Runtime, OpenVINO and JAX: `python -m benchmarks.cpu [ROW ...]`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import cpu_models as models
from benchmarks.harness import ROOT, Job, Timing, compare, duration

OURS = "asyncflow"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "jax": "JAX"}


class Row(NamedTuple):
    title: str
    target: float  # Our time over the fastest peer's.
    # An ONNX model and its inputs, or the name of a job in `cpu_engines`.
    model: Callable[[Path], None] | str
    feeds: Callable[[], models.Feeds] = dict
    tolerance: float = 1e-4
    model_peers: tuple[str, ...] = ("onnxruntime", "openvino")


def _image() -> models.Feeds:
    return {"x": models.floats(1, 3, 224, 224)}


ROWS = {
    "minilm-1x16": Row("MiniLM 1×16", 0.9, models.minilm, partial(models.sentences, 1, 16)),
    "minilm-1x128": Row("MiniLM 1×128", 0.9, models.minilm, partial(models.sentences, 1, 128)),
    "minilm-16x128": Row("MiniLM 16×128", 0.9, models.minilm, partial(models.sentences, 16, 128)),
    "resnet50": Row("ResNet-50, one image", 1.0, models.resnet50, _image),
    "mlp": Row("MLP 32-64-64-8, one row", 0.8, models.mlp, lambda: {"x": models.floats(1, 32)}),
    "activations": Row("Normalise, GELU, softmax 4096×500", 0.7, "activations"),
    "loop": Row("Scalar loop, 100,000 steps", 1.0, "loop"),
    "mobilenet": Row("MobileNetV2, one image", 1.1, models.mobilenet_v2, _image),
    "lstm": Row("LSTM 128→256, 100 steps", 1.1, models.lstm, lambda: {"x": models.floats(100, 1, 128)}),
    "gpt2": Row(
        "distilgpt2 step, 128 past", 1.1, models.distilgpt2_step, partial(models.decoding_state, 128)
    ),
    # A last-bit difference can move an activation to the next of its 256 levels, and layers compound that.
    "minilm-int8": Row("int8 MiniLM 1×128", 1.1, models.minilm_int8, partial(models.sentences, 1, 128), 0.15),
    # OpenVINO can't load its operators.
    "mobilenet-int8": Row(
        "int8 MobileNetV2, one image", 1.1, models.mobilenet_v2_int8, _image, 0.15, ("onnxruntime",)
    ),
}


@cache
def _is_installed(python: str, package: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", probe]).returncode == 0


def measure(name: str, options: argparse.Namespace) -> dict[str, Timing]:
    row = ROWS[name]
    if isinstance(row.model, str):
        kind, peers, arguments = row.model, ["jax"], []
    else:
        inputs = options.models / f"{name}.npz"
        np.savez(inputs, **row.feeds())
        kind, peers = "model", list(row.model_peers)
        arguments = [str(models.built(row.model, options.models)), str(inputs)]
    pythons = {peer: options.peers_python for peer in peers if _is_installed(options.peers_python, peer)}
    if not pythons:
        return {}
    jobs = {
        engine: Job(f"benchmarks.cpu_engines:{engine}_{kind}", [*arguments, options.threads], python)
        for engine, python in {**pythons, OURS: sys.executable}.items()
    }
    return compare(jobs, next(iter(jobs)), row.tolerance, options.rounds)


def fastest_peer(timings: dict[str, Timing]) -> str:
    return min(timings.keys() - {OURS}, key=lambda peer: timings[peer].median)


def ratio(timings: dict[str, Timing]) -> float:
    return timings[OURS].median / timings[fastest_peer(timings)].median


def draw(results: dict[str, dict[str, Timing]], path: Path, threads: int) -> None:
    import matplotlib

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS})
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.36 * len(results) + 1), layout="constrained")
    axes, ratios = figure.subplots(), [ratio(timings) for timings in results.values()]
    colours = ["#2a7ab0" if value <= 1 else "#c8702a" for value in ratios]
    bars = axes.barh([ROWS[name].title for name in results], ratios, color=colours)
    labels = [f"{ratio(timings):.2f}× {PEERS[fastest_peer(timings)]}" for timings in results.values()]
    axes.bar_label(bars, labels, padding=3, fontsize=9, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(
        xlim=(0, max(1, *ratios) * 1.35),
        xlabel=f"Time over the fastest peer's, {threads} threads (less is better)",
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8, help="turns of a quarter second for each engine")
    parser.add_argument("--peers-python", default=sys.executable, help="an interpreter that has the peers")
    parser.add_argument(
        "--models", type=Path, default=ROOT / "build" / "models", help="where models are kept"
    )
    parser.add_argument("--chart", type=Path, help="draw the ratios into this SVG file")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    options.models = options.models.resolve()
    options.models.mkdir(parents=True, exist_ok=True)
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])

    print(f"| Workload | {OURS} | {' | '.join(PEERS.values())} | Ratio | Target | Difference |")
    print("|---" + "|--:" * (len(PEERS) + 4) + "|")
    results = {}
    for name in options.rows or ROWS:
        if not (timings := measure(name, options)):
            print(f"Left out {name}: no peer for it is installed.", file=sys.stderr)
            continue
        results[name] = timings
        times = [duration(timings[engine].median) if engine in timings else "" for engine in (OURS, *PEERS)]
        figures = [f"{ratio(timings):.2f}", str(ROWS[name].target), f"{timings[OURS].error:.0e}"]
        print(f"| {' | '.join([ROWS[name].title, *times, *figures])} |", flush=True)
    if options.chart and results:
        draw(results, options.chart, options.threads)


if __name__ == "__main__":
    main()
