"""Integer networks, speech synthesis and TFLite models: `python -m benchmarks.layers [ROW ...]`.

ONNX models run on two threads, against ONNX Runtime and OpenVINO. TFLite models run on one, against LiteRT
from the environment that `make .venv-tensorflow/stamp` sets up.
"""

import argparse
import math
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import cpu_models as models
from benchmarks.cpu import add_model_options
from benchmarks.harness import ROOT, Job, Timing, compare, cost

OURS = "asyncflow"
ONNX_PEERS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO, float32",
    "defaults": "OpenVINO, defaults",
}
TFLITE_PEERS = {"signature": "LiteRT, by signature", "tensors": "LiteRT, by tensor"}


class Row(NamedTuple):
    title: str
    target: float  # Our time over the fastest peer's.
    model: Callable[[argparse.Namespace], Path]
    feeds: Callable[[], models.Feeds]
    tolerance: float


def _resnet_feeds() -> models.Feeds:
    return {"pixel_values": models.floats(1, 3, 224, 224)}


def _resnet_qdq(options: argparse.Namespace) -> Path:
    """The pretrained network, as ONNX Runtime's quantiser writes it by default."""

    def resnet_qdq(path: Path) -> None:
        from onnxruntime import quantization

        class Samples(quantization.CalibrationDataReader):
            get_next = staticmethod(partial(next, iter([_resnet_feeds()]), None))

        quantization.quantize_static(
            models.exported("resnet", options.models, options.exporter), path, Samples()
        )

    return models.built(resnet_qdq, options.models)


def _piper(options: argparse.Namespace) -> Path:
    def piper(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copy(
            hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
            path,
        )

    return models.built(piper, options.models)


def _phonemes() -> models.Feeds:
    """With no noise, so that every engine says the same."""
    ids = np.random.default_rng(1).integers(1, 120, (1, 100))
    return {"input": ids, "input_lengths": np.array([100]), "scales": np.float32([0, 1, 0])}


def _converted(name: str, options: argparse.Namespace) -> Path:
    path: Path = options.models / f"{name}.tflite"
    if not path.exists():
        command = [options.tensorflow, "-m", "benchmarks.tflite_models", name, path]
        subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)
    return path


def _tflite(title: str, name: str, shape: tuple[int, ...], dtype: str) -> Row:
    def feeds() -> models.Feeds:
        return {"x": (models.floats(*shape) * 25).astype(dtype)}

    return Row(title, 1.0, partial(_converted, name), feeds, 0 if dtype == "int8" else 1e-5)


ROWS = {
    # A last-bit difference can move an activation to the next of its 256 levels, and layers compound that.
    "resnet-qdq": Row("ResNet-50 in QDQ form, one image", 0.95, _resnet_qdq, _resnet_feeds, 0.25),
    "piper": Row("Piper speech synthesis, 100 phonemes", 0.9, _piper, _phonemes, 1e-3),
    "wake-word": _tflite("Streaming int8 wake word, one frame", "wake_word", (1, 1, 1, 40), "int8"),
    "dilated": _tflite("Dilated convolutions of any size, 64×64", "dilated", (1, 64, 64, 8), "float32"),
    "mobilenet": _tflite("int8 MobileNetV2, one image", "mobilenet_v2", (1, 224, 224, 3), "int8"),
}


def _onnx_timings(row: Row, files: list[str], options: argparse.Namespace) -> dict[str, Timing]:
    jobs = {
        engine: Job(f"benchmarks.cpu_engines:{engine}_model", [*files, 2])
        for engine in (OURS, "onnxruntime", "openvino")
    }
    jobs["defaults"] = jobs["openvino"]._replace(arguments=[*files, 2, True], tolerance=math.inf)
    return compare(jobs, "onnxruntime", row.tolerance, options.rounds)


def _tflite_timings(row: Row, files: list[str], options: argparse.Namespace) -> dict[str, Timing]:
    """LiteRT's fast kernels round otherwise than its reference kernels, by which we are checked."""
    jobs = {
        engine: Job(f"benchmarks.tflite_engines:{engine}", files, options.tensorflow, tolerance=math.inf)
        for engine in (*TFLITE_PEERS, "reference")
    }
    jobs[OURS] = Job("benchmarks.tflite_engines:asyncflow", files)
    return compare(jobs, "reference", row.tolerance, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default, all")
    parser.add_argument("--rounds", type=int, default=8, help="turns of a quarter second for each engine")
    parser.add_argument(
        "--tensorflow", default=str(ROOT / ".venv-tensorflow/bin/python"), help="an interpreter that has it"
    )
    add_model_options(parser)
    options, shown = parser.parse_args(), None
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    for name in options.rows or ROWS:
        row, inputs = ROWS[name], options.models / f"layers-{name}.npz"
        np.savez(inputs, **row.feeds())
        model = row.model(options)
        peers, measure = (
            (ONNX_PEERS, _onnx_timings) if model.suffix == ".onnx" else (TFLITE_PEERS, _tflite_timings)
        )
        timings = measure(row, [str(model), str(inputs)], options)
        if peers is not shown:
            print(f"\n| Workload | {OURS} | {' | '.join(peers.values())} | Ratio | Target | Difference |")
            print("|---" + "|--:" * (len(shown := peers) + 4) + "|")
        costs = [cost(timings[each]) for each in (OURS, *peers)]
        # At its defaults, OpenVINO may compute in bfloat16.
        ratio = timings[OURS].median / min(timings[peer].median for peer in peers if peer != "defaults")
        print(
            f"| {row.title} | {' | '.join(costs)} | {ratio:.2f} | {row.target} | {timings[OURS].error:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
