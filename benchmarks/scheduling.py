"""What the scheduler costs, beside hand-written trio and Dask: `python -m benchmarks.scheduling [ROW...]`.

Each side of a row runs in a process of its own, the two in turn, and checks its answers.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from functools import reduce

import numpy as np
import trio

import asyncflow as af
from benchmarks.harness import environment

ROUNDS = 3
LOOKUP_SECONDS, COMPUTE_SECONDS = 0.020, 0.015
X = np.arange(4, dtype=np.int64)


async def median_seconds(run: Callable[[], Awaitable[object]], repeats: int) -> float:
    await run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        await run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def sleeping(seconds: float) -> Callable:
    async def lookup(x):
        await trio.sleep(seconds)
        return x

    return lookup


def as_op(kernel: Callable) -> Callable:
    return af.op(returns=lambda x: x)(kernel)


async def overlapped() -> tuple[Callable[[], Awaitable[None]], float]:
    """16 lookups beside compute that is sized to take 15 ms alone, and what that compute does take."""
    weights = np.eye(512, dtype=np.float32)
    lookup = as_op(sleeping(LOOKUP_SECONDS))

    def compute(x):
        for _ in range(4):
            x = np.maximum(x @ weights, 0)
        return x.sum(axis=1)

    alone = af.function(compute).trace(af.Spec(["n", 512], "float32"))
    x = np.ones((512, 512), np.float32)
    for _ in range(3):
        seconds = await median_seconds(lambda x=x: alone.acall(x), 9)
        x = np.ones((round(len(x) * COMPUTE_SECONDS / seconds), 512), np.float32)
    both = af.function(lambda key, x: compute(x) + sum(lookup(key + at) for at in range(16)).sum())

    async def run():
        assert (await both.acall(X, x))[0] == 512 + 16 * 6 + 4 * 120

    return run, await median_seconds(lambda: alone.acall(x), 9)


async def overlap(ours: bool) -> float:
    run, compute_seconds = await overlapped()
    return await median_seconds(run, 30) if ours else max(LOOKUP_SECONDS, compute_seconds)


async def lag(ours: bool) -> float:
    """How late a 1 ms timer fires at p99, with the overlapped call running or with the loop idle."""
    run, _ = await overlapped()
    await run()
    delays = []

    async def tick():
        while True:
            due = trio.current_time() + 0.001
            await trio.sleep_until(due)
            delays.append(trio.current_time() - due)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        for _ in range(60):
            await (run() if ours else trio.sleep(LOOKUP_SECONDS))
        nursery.cancel_scope.cancel()
    return float(np.percentile(delays, 99))


async def async_op(ours: bool, count: int = 1000) -> float:
    kernel = sleeping(0)
    op = as_op(kernel)
    f = af.function(lambda x: [op(x) for _ in range(count)])

    async def by_hand():
        results = [None] * count

        async def task(at):
            results[at] = await kernel(X)

        async with trio.open_nursery() as nursery:
            for at in range(count):
                nursery.start_soon(task, at)
        return results

    run = (lambda: f.acall(X)) if ours else by_hand
    assert np.array_equal(await run(), [X] * count)
    return await median_seconds(run, 20) / count


async def sync_op(ours: bool, jit: bool = True, count: int = 2000) -> float:
    one = np.ones_like(X)

    def chain(x, step):
        return reduce(lambda y, _: y + step, range(count), x)  # A `for` would become one loop op.

    if ours:
        f = af.function(chain, jit=jit)

        async def run():
            return f(X, one)
    else:
        import dask.threaded

        graph = {("x", 0): X, **{("x", at + 1): (np.add, ("x", at), one) for at in range(count)}}

        async def run():
            return dask.threaded.get(graph, ("x", count), num_workers=2)

    assert np.array_equal(await run(), X + count)
    return await median_seconds(run, 5) / count


async def concurrent_calls(ours: bool, count: int = 1000) -> float:
    kernel = sleeping(0.050)
    op = as_op(kernel)
    f = af.function(lambda x: op(x) + 1)

    async def call():
        result = await f.acall(X) if ours else await kernel(X) + 1
        assert result[0] == 1

    async def run():
        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(call)

    return await median_seconds(run, 7)


async def compile_time(longer: bool) -> float:
    """Tracing, planning, compiling and one call."""
    length = 100_000 if longer else 10_000

    def chain(x):
        return reduce(lambda y, _: (y + 1) ^ 2, range(length // 2), x)

    af.function(lambda x: x + 1)(X)  # Loads LLVM, which would flatter the ratio.
    start = time.perf_counter()
    result = af.function(chain)(X)
    seconds = time.perf_counter() - start
    assert np.array_equal(result, chain(X))
    return seconds


async def cancel(jit: bool) -> float:
    """The longest that an endless loop takes to stop, of 20 tries."""
    f = af.function(lambda n: af.while_loop(lambda i: i != n, lambda i: ((i * 5 + 1) % 1021,), (0,)), jit=jit)
    assert await f.acall(6) == (6,)
    delays = []
    for _ in range(20):
        with trio.move_on_after(0.02) as scope:
            await f.acall(-1)
        delays.append(trio.current_time() - scope.deadline)
    return max(delays)


# Each row's measurement, what it is, and what it is set beside.
ROWS: dict[str, tuple[Callable[[bool], Awaitable[float]], str, str]] = {
    "overlap": (overlap, "16 lookups of 20 ms beside 15 ms of compute", "the critical path"),
    "lag": (lag, "Event-loop lag meanwhile, p99", "an idle loop"),
    "async-op": (async_op, "An async op", "a hand-written trio task"),
    "sync-op": (sync_op, "A synchronous op", "a task in Dask's threaded scheduler"),
    "fallback-op": (lambda ours: sync_op(ours, jit=False), "The same with `jit=False`", "the same"),
    "calls": (concurrent_calls, "1,000 concurrent calls that await 50 ms", "a hand-written nursery"),
    "compile": (compile_time, "First call of a 100,000-op chain", "a 10,000-op chain"),
    "cancel": (cancel, "Stopping an endless loop, worst of 20", "the same with `jit=False`"),
}


def measure(row: str, ours: bool) -> float:
    command = [sys.executable, "-m", "benchmarks.scheduling", "--side", row, json.dumps(ours)]
    return float(subprocess.check_output(command, env=environment()))


def shown(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def main(rows: list[str]) -> None:
    print("| What | asyncflow | Beside | Its time | Ratio |\n|---|---|---|---|---|")
    for row in rows or ROWS:
        rounds = [(measure(row, True), measure(row, False)) for _ in range(ROUNDS)]
        ours, other = map(statistics.median, zip(*rounds))
        print(
            f"| {ROWS[row][1]} | {shown(ours)} | {ROWS[row][2]} | {shown(other)} | {ours / other:.3g} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        print(trio.run(ROWS[sys.argv[2]][0], json.loads(sys.argv[3])))
    else:
        main(sys.argv[1:])
