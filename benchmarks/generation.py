"""A token of SmolLM2-135M after 512 others: in a loop against llama.cpp; as one step against ONNX engines.

    python -m benchmarks.generation [int8] [int4] [float32] [--folder FOLDER] [--exporter PYTHON]

The first run exports the model with PyTorch, which takes minutes.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import asyncflow as af
from benchmarks.generation_engines import empty_cache, feeds
from benchmarks.harness import ROOT, Job, Timing, compare, duration

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = 512, 64
# llama.cpp's format, and how far either engine's logits may be from float32's, relative to the largest.
NARROW = {"int8": ("Q8_0", 0.1), "int4": ("Q4_0", 0.5)}


def in_a_loop(folder: Path, precision: str, ids: list[int], threads: int, rounds: int) -> None:
    (kind, tolerance), text = NARROW[precision], (ids[:PROMPT], ids[PROMPT : PROMPT + TOKENS], threads)
    jobs = {
        "asyncflow": Job("benchmarks.generation_engines:asyncflow_tokens", [str(folder), precision, *text]),
        f"llama.cpp {kind}": Job("benchmarks.generation_engines:llama_tokens", [str(folder), kind, *text]),
        "exact": Job("benchmarks.generation_engines:exact_logits", [str(folder), ids[: PROMPT + TOKENS]]),
    }
    timings = compare(jobs, "exact", tolerance, rounds)
    del timings["exact"]
    report(f"{precision}, in a loop", timings, TOKENS)


def as_one_step(folder: Path, ids: list[int], threads: int, rounds: int) -> None:
    model, inputs, empty = folder / "model.onnx", folder / "step.npz", empty_cache(str(folder))
    if not inputs.exists():
        names = [f"present.{name}" for name in empty]
        filled = onnxruntime.InferenceSession(model).run(names, feeds(ids[:PROMPT], 0, empty))
        np.savez(inputs, **feeds(ids[: PROMPT + 1], PROMPT, dict(zip(empty, filled))))
    jobs = {
        name: Job(f"benchmarks.cpu_engines:{name}_model", [str(model), str(inputs), threads])
        for name in ("asyncflow", "onnxruntime", "openvino")
    }
    report("float32, one step", compare(jobs, "onnxruntime", 1e-3, rounds), 1)


def report(title: str, timings: dict[str, Timing], tokens: int) -> None:
    ours, *peers = timings.values()
    times = ", ".join(
        f"{name} {duration(each.median / tokens)} (error {each.error:.2g})" for name, each in timings.items()
    )
    ratio = ours.median / min(peer.median for peer in peers)
    print(f"{title}: {times}; ratio {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*NARROW, "float32"])
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/asyncflow-benchmarks/smollm2")
    parser.add_argument("--exporter", default=ROOT / ".venv-pretrained/bin/python")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    if not (options.folder / "float32.gguf").exists():
        options.folder.mkdir(parents=True, exist_ok=True)
        command = [options.exporter, "-m", "benchmarks.generation_export", MODEL, options.folder]
        subprocess.run(command, check=True, cwd=ROOT)
    tokenizer = af.Tokenizer(hf_hub_download(MODEL, "tokenizer.json"))
    ids = tokenizer.encode(" ".join((ROOT / "LICENSE").read_text().split()))["input_ids"][0].tolist()
    for row in options.rows:
        if row == "float32":
            as_one_step(options.folder, ids, options.threads, options.rounds)
        else:
            in_a_loop(options.folder, row, ids, options.threads, options.rounds)


if __name__ == "__main__":
    main()
