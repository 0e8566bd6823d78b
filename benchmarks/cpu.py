"""asyncflow against ONNX Runtime, OpenVINO and JAX: `python -m benchmarks.cpu [ROW ...]`."""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import cpu_models as models
from benchmarks.harness import ROOT, Job, Timing, compare, cost

OURS, DEFAULTS = "asyncflow", "openvino at its defaults"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "jax": "JAX"}
# Our time over that of OpenVINO at its defaults.
NARROW_TARGETS = {"bfloat16": 0.95, "int8": 0.7}
# This only catches an answer that is plain wrong. `benchmarks.accuracy` measures what narrowing costs.
NARROW_TOLERANCE = 0.75


class Row(NamedTuple):
    title: str
    target: float  # Our time over that of the fastest peer that computes as the model says.
    # What writes an ONNX model, one of `EXPORTED`, or the name of a job in `cpu_engines`.
    model: Callable[[Path], None] | str
    feeds: Callable[[], models.Feeds] = dict
    tolerance: float = 1e-4
    model_peers: tuple[str, ...] = ("onnxruntime", "openvino")
    precisions: tuple[str, ...] = ()


def _narrowed(title: str, model: Callable[[Path], None] | str, feeds: Callable[[], models.Feeds]) -> Row:
    return Row(title, 0.9, model, feeds, 1e-3, precisions=tuple(NARROW_TARGETS))


def _samples(name: str, *shape: int) -> Callable[[], models.Feeds]:
    return lambda: {name: models.floats(*shape) / 2}


def _image() -> models.Feeds:
    return {"x": models.floats(1, 3, 224, 224)}


_STEP = partial(models.decoder_feeds, np.array([[42]]), 512)
ROWS = {
    "bert": _narrowed("BERT-base 1×128", "bert", partial(models.sentences, 1, 128)),
    "vit": _narrowed("ViT-base, one image", "vit", _samples("pixel_values", 1, 3, 224, 224)),
    "wav2vec2": _narrowed("wav2vec2-base, 5 s", "wav2vec2", _samples("input_values", 1, 80_000)),
    "whisper": _narrowed(
        "Whisper-base encoder, 1,500 positions", "whisper_encoder", _samples("input_features", 1, 80, 3000)
    ),
    "smollm2": Row("SmolLM2-135M step, 512 past", 0.9, "smollm2", _STEP, 1e-3),
    "smollm2-4bit": Row("The same with 4-bit MatMulNBits", 0.7, "smollm2_4bit", _STEP, 1e-3),
    "minilm-1x16": Row("MiniLM 1×16", 0.9, models.minilm, partial(models.sentences, 1, 16)),
    "minilm-1x128": _narrowed("MiniLM 1×128", models.minilm, partial(models.sentences, 1, 128)),
    "minilm-16x128": Row("MiniLM 16×128", 0.9, models.minilm, partial(models.sentences, 16, 128)),
    "resnet50": _narrowed("ResNet-50, one image", "resnet", _samples("pixel_values", 1, 3, 224, 224)),
    "mlp": Row("MLP 32-64-64-8, one row", 0.8, models.mlp, lambda: {"x": models.floats(1, 32)}),
    "activations": Row("Normalise, GELU, softmax 4096×500", 0.7, "activations"),
    "loop": Row("Scalar loop, 100,000 steps", 1.0, "loop"),
    "mobilenet": Row("MobileNetV2, one image", 0.9, models.mobilenet_v2, _image),
    "lstm": Row("LSTM 128→256, 100 steps", 0.9, models.lstm, lambda: {"x": models.floats(100, 1, 128)}),
    "gpt2": Row(
        "distilgpt2 step, 128 past", 0.9, models.distilgpt2_step, partial(models.decoding_state, 128)
    ),
    # A last-bit difference can move an activation to the next of its 256 levels, and layers compound that.
    "minilm-int8": Row("int8 MiniLM 1×128", 1.1, models.minilm_int8, partial(models.sentences, 1, 128), 0.15),
    # OpenVINO can't load its operators.
    "mobilenet-int8": Row(
        "int8 MobileNetV2, one image", 1.0, models.mobilenet_v2_int8, _image, 0.15, ("onnxruntime",)
    ),
}


@cache
def _is_installed(python: str, package: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", probe]).returncode == 0


def model_file(model: Callable[[Path], None] | str, options: argparse.Namespace) -> Path:
    if isinstance(model, str):
        return models.exported(model, options.models, options.exporter)
    return models.built(model, options.models)


def measure(name: str, options: argparse.Namespace) -> dict[str, Timing]:
    row = ROWS[name]
    if isinstance(row.model, str) and row.model not in models.EXPORTED:
        kind, peers, arguments = row.model, ["jax"], [options.threads]
    else:
        inputs = options.models / f"{name}.npz"
        np.savez(inputs, **row.feeds())
        kind, peers = "model", list(row.model_peers)
        arguments = [str(model_file(row.model, options)), str(inputs), options.threads]
    pythons = {peer: options.peers_python for peer in peers if _is_installed(options.peers_python, peer)}
    if not pythons:
        return {}
    jobs = {
        engine: Job(f"benchmarks.cpu_engines:{engine}_{kind}", arguments, python)
        for engine, python in {**pythons, OURS: sys.executable}.items()
    }
    variants = {precision: (OURS, precision) for precision in row.precisions}
    for variant, (engine, setting) in ({DEFAULTS: ("openvino", True)} | variants).items():
        if engine in jobs:
            tolerance = NARROW_TOLERANCE if engine == OURS else math.inf
            jobs[variant] = jobs[engine]._replace(arguments=[*arguments, setting], tolerance=tolerance)
    return compare(jobs, next(iter(jobs)), row.tolerance, options.rounds)


def fastest_peer(timings: dict[str, Timing]) -> str:
    return min(timings.keys() & PEERS.keys(), key=lambda peer: timings[peer].median)


def ratio(timings: dict[str, Timing]) -> float:
    return timings[OURS].median / timings[fastest_peer(timings)].median


def _print_line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_header(*titles: str) -> None:
    _print_line("Workload", *titles)
    print("|---" + "|--:" * len(titles) + "|")


def _print_narrowed(results: dict[str, dict[str, Timing]]) -> None:
    if names := [name for name, timings in results.items() if ROWS[name].precisions and DEFAULTS in timings]:
        print()
        columns = (
            title for name, target in NARROW_TARGETS.items() for title in (name, f"Ratio (target {target})")
        )
        _print_header("OpenVINO, defaults", *columns)
    for name in names:
        peer, ours = results[name][DEFAULTS], [results[name][precision] for precision in NARROW_TARGETS]
        cells = (cell for own in ours for cell in (cost(own), f"{own.median / peer.median:.2f}"))
        _print_line(ROWS[name].title, cost(peer), *cells)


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


def add_model_options(parser: argparse.ArgumentParser) -> None:
    def folder(name: str) -> Path:
        Path(name).mkdir(parents=True, exist_ok=True)
        return Path(name).resolve()

    parser.add_argument(
        "--models", type=folder, default=str(ROOT / "build/models"), help="where models are kept"
    )
    parser.add_argument(
        "--exporter",
        default=str(ROOT / ".venv-pretrained/bin/python"),
        help="an interpreter that has PyTorch",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=8, help="turns of a quarter second for each engine")
    parser.add_argument("--peers-python", default=sys.executable, help="an interpreter that has the peers")
    add_model_options(parser)
    parser.add_argument("--chart", type=Path, help="draw the ratios into this SVG file")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])

    _print_header(
        OURS,
        "ONNX Runtime",
        "OpenVINO, float32",
        "JAX",
        "Ratio",
        "Target",
        "Difference",
        "OpenVINO, defaults",
    )
    results = {}
    for name in options.rows or ROWS:
        if not (timings := measure(name, options)):
            print(f"Left out {name}: no peer for it is installed.", file=sys.stderr)
            continue
        results[name] = timings
        costs = (cost(timings.get(engine)) for engine in (OURS, *PEERS))
        figures = f"{ratio(timings):.2f}", str(ROWS[name].target), f"{timings[OURS].error:.0e}"
        _print_line(ROWS[name].title, *costs, *figures, cost(timings.get(DEFAULTS)))
    _print_narrowed(results)
    if options.chart and results:
        draw(results, options.chart, options.threads)


if __name__ == "__main__":
    main()
