"""What a step costs that writes or appends one row, as the array grows: `python -m benchmarks.in_place`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Job, compare, duration

STEPS, WIDTH, HEIGHTS = 2000, 256, (256, 4096)


def write(cache: Any, steps: Any) -> Any:
    cache = cache.copy()
    for i in range(steps):
        cache[i % 256] = cache[(i - 1) % 256] + 1
    return cache[:256]


def append(cache: Any, steps: Any) -> Any:
    for _ in range(steps):
        cache = np.concatenate([cache, cache[-1:] + 1])
    return cache[-1]


def job(name: str, engine: str, height: int) -> Callable[[], Any]:
    import asyncflow as af

    function = globals()[name]
    if engine != "NumPy":
        function = af.function(function, jit=engine == "asyncflow")
    cache = np.ones((height, WIDTH), np.float32)
    return lambda: function(cache, np.int64(STEPS))


def main() -> None:
    engines = ("asyncflow", "jit=False", "NumPy")
    print(f"| A step | Rows | {' | '.join(engines)} |\n|---|--:|--:|--:|--:|")
    for name in ("write", "append"):
        for height in HEIGHTS:
            jobs = {engine: Job("benchmarks.in_place:job", [name, engine, height]) for engine in engines}
            times = (duration(each.median / STEPS) for each in compare(jobs, "NumPy", 0, rounds=2).values())
            print(f"| {name} | {height:,} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
