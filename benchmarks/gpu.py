"""A GPU beside PyTorch eager, CuPy and `jax.jit`: `python -m benchmarks.gpu`."""

import argparse
import sys

import asyncflow as af
from benchmarks.harness import Job, Timing, compare, duration

DEVICE = "cuda:0"
ENGINES = {"asyncflow": "asyncflow", "torch": "PyTorch eager", "cupy": "CuPy", "jax": "`jax.jit`"}
# By batch size: the most of PyTorch's time.
MINILM_TARGETS = {1: 0.5, 64: 1.0}
LENGTH = 128
# The least of a plain copy's bandwidth.
PIPELINE_TARGET = 0.8


def timed(job: str, engines: list[str], *arguments: int) -> dict[str, Timing]:
    jobs = {name: Job(f"benchmarks.gpu_engines:{job}", [name, DEVICE, *arguments]) for name in engines}
    return compare(jobs, reference="torch" if "torch" in jobs else engines[0], tolerance=1e-3)


def row(title: str, timings: dict[str, Timing], result: str, is_met: bool) -> None:
    times = " | ".join(duration(timings[name].median) for name in ENGINES)
    print(f"| {title} | {times} | {result} | {'yes' if is_met else 'no'} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--elements", type=int, default=2**29, help="the pipeline's float32s (default: 2 GiB)"
    )
    count = parser.parse_args().elements
    try:
        af.function(abs, device=DEVICE)
    except af.Error as error:
        sys.exit(str(error))

    print(f"| | {' | '.join(ENGINES.values())} | Against the target | Met |")
    print(f"|---|{'--:|' * len(ENGINES)}---|---|")
    for batch, target in MINILM_TARGETS.items():
        timings = timed("minilm", [*ENGINES], batch, LENGTH)
        ratio = timings["asyncflow"].median / timings["torch"].median
        row(
            f"MiniLM {batch}×{LENGTH}",
            timings,
            f"{ratio:.2f} of PyTorch's time (at most {target})",
            ratio <= target,
        )
    timings, copy = timed("pipeline", [*ENGINES], count), timed("pipeline", ["copy"], count)["copy"].median
    share = copy / timings["asyncflow"].median
    result = f"{share:.0%} of a copy's {8 * count / copy / 1e9:.0f} GB/s (at least {PIPELINE_TARGET:.0%})"
    row(f"Elementwise, {count:,} floats", timings, result, share >= PIPELINE_TARGET)


if __name__ == "__main__":
    main()
