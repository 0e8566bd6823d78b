"""The daemon while everything goes wrong: `python -m benchmarks.serving_soak [--seconds 600]`.

Three models look users up in Redis. The store of two is stopped, restarted and frozen in turn, new versions
with other kernel code roll out, and one client sends endless and huge requests. An answer holds the stored
value, the version of the kernel and the version of the graph, so a wrong or mixed one shows.
"""

import argparse
import itertools
import json
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import redis

import asyncflow as af
from benchmarks.serving import free_port, running

USERS = 100
KERNEL_UNIT, GRAPH_UNIT = 10**3, 10**7
DEFAULT = -1

_ASYNCIO = """
import contextlib, numpy as np, redis.asyncio, asyncflow as af

@contextlib.asynccontextmanager
async def store():
    async with redis.asyncio.Redis(host="127.0.0.1", port={port}) as client:
        await client.ping()
        yield client

@af.op(returns=lambda x: x, name="{model}", needs=store, loop="asyncio", timeout={timeout}, per_row=True)
async def lookup(client, user):
    return np.array([int(each) for each in await client.mget(user.tolist())]) + {mark}
"""
_BLOCKING = """
import contextlib, numpy as np, redis, asyncflow as af

@contextlib.contextmanager
def store():
    with redis.Redis(host="127.0.0.1", port={port}) as client:
        client.ping()
        yield client

@af.op(returns=lambda x: x, name="{model}", needs=store, blocking=True, timeout={timeout}, per_row=True)
def lookup(client, user):
    return np.array([int(each) for each in client.mget(user.tolist())]) + {mark}
"""
# By model: its kernel, and that kernel's timeout.
MODELS = {"awaiting": (_ASYNCIO, 0.1), "blocking": (_BLOCKING, 0.1), "healthy": (_BLOCKING, 20)}


@dataclass
class Report:
    # By model: how many answers were right, were defaults, or were refused with each status.
    answers: dict[str, Counter[str]] = field(default_factory=lambda: {name: Counter() for name in MODELS})
    wrong: list[tuple[str, int, int]] = field(default_factory=list)
    versions: dict[str, set[int]] = field(default_factory=lambda: {name: set() for name in MODELS})
    abuse: Counter[tuple[str, int]] = field(default_factory=Counter)
    probes: list[float] = field(default_factory=list)
    # The daemon's threads, descriptors and resident bytes, with its children's.
    usage: list[tuple[int, int, int]] = field(default_factory=list)

    def peaks(self) -> np.ndarray:
        """Of each kind of usage, in each third of the run."""
        return np.array([part.max(axis=0) for part in np.array_split(np.array(self.usage), 3)])


class _Redis:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.port, self._folder = free_port(), folder
        self.start()
        with redis.Redis("127.0.0.1", self.port) as client:
            client.mset({user: user * 7 for user in range(USERS)})
            client.save()

    def start(self) -> None:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--dir", self._folder]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(redis.RedisError), redis.Redis("127.0.0.1", self.port) as client:
                if client.ping():
                    return
        raise RuntimeError("Redis did not start")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def troubles(self) -> Iterator[None]:
        while True:
            for step in (self.close, self.start, *map(self._sender, (signal.SIGSTOP, signal.SIGCONT))):
                yield
                step()

    def _sender(self, number: int) -> Callable[[], None]:
        return lambda: self.process.send_signal(number)


def _release(folder: Path, model: str, version: int, port: int) -> None:
    """The first model's kernel is in the daemon's --ops file. The others bring their own."""

    @af.op(returns=lambda user: user, name=model, per_row=True)
    async def lookup(user: np.ndarray) -> np.ndarray:
        raise NotImplementedError("only its name is saved")

    def collatz(x: np.ndarray) -> np.ndarray:
        """It never ends for -1."""
        return af.while_loop(lambda v: v != 1, lambda v: (np.where(v % 2, 3 * v + 1, v // 2),), (x + 1,))[0]

    table, ids = np.random.default_rng(0).random((8, 384), np.float32), af.Spec(["n"], "int64")
    functions = {
        "serving_default": af.function(lambda x: af.recover(lookup(x), DEFAULT) + version * GRAPH_UNIT).trace(
            ids
        ),
        "steps": af.function(collatz).trace(af.Spec([], "int64")),
        "embed": af.function(lambda x: table[x]).trace(ids),
        "total": af.function(lambda x: x.sum(keepdims=True)).trace(af.Spec(["n"], "float32")),
    }
    (staging := folder / "staging").mkdir()
    af.save(staging / "model.afb", functions)
    source, timeout = MODELS[model]
    code = source.format(model=model, port=port, timeout=timeout, mark=version * KERNEL_UNIT)
    (folder / "ops.py" if model == "awaiting" else staging / "kernels.py").write_text(code)
    (folder / "models" / model).mkdir(parents=True, exist_ok=True)
    staging.rename(folder / "models" / model / str(version))


class _Soak:
    def __init__(self, folder: Path, port: int, ports: dict[str, int], huge: int) -> None:
        self.report, self._folder, self._port, self._ports = Report(), folder, port, ports
        self._released = dict.fromkeys(MODELS, 1)
        self._turns, self._users = itertools.cycle(MODELS), itertools.cycle(range(USERS))
        self._local = threading.local()
        self._abuses = {
            "huge body": ("total", b"[%b1]" % (b"0.123456," * huge)),
            "huge reply": ("embed", b"[%b1]" % (b"1," * (huge // 384))),
            "reply over the limit": ("embed", b"[%b1]" % (b"1," * 10**6)),
        }

    def _ask(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """The status, and the start of the reply."""
        if not hasattr(self._local, "connection"):
            self._local.connection = HTTPConnection("127.0.0.1", self._port, timeout=120)
        self._local.connection.request("GET" if body is None else "POST", path, body)
        reply = self._local.connection.getresponse()
        start = reply.read(2**16)
        while reply.read(2**16):
            pass
        return reply.status, start

    def look_up(self, model: str) -> None:
        user = next(self._users)
        status, text = self._ask(f"/v1/models/{model}:predict", b'{"inputs": [%d]}' % user)
        if status != 200:
            self.report.answers[model][str(status)] += 1
            return
        (answer,) = json.loads(text)["outputs"]
        version = round(answer / GRAPH_UNIT)
        kind = {user * 7 + version * KERNEL_UNIT: "right", DEFAULT: "default"}.get(
            answer - version * GRAPH_UNIT
        )
        if kind is None:
            self.report.wrong.append((model, user, answer))
        self.report.answers[model][kind or "wrong"] += 1
        self.report.versions[model].add(version)

    def probe(self) -> None:
        start = time.perf_counter()
        status, _ = self._ask("/v2/health/ready")
        assert status == 200
        self.report.probes.append(time.perf_counter() - start)

    def send_endless(self, seconds: float) -> None:
        input = {"name": "x", "datatype": "INT64", "shape": [], "data": [-1]}
        body = {"inputs": [input], "parameters": {"signature_name": "steps", "timeout": int(seconds * 1e6)}}
        self.report.abuse[
            "endless", self._ask("/v2/models/awaiting/infer", json.dumps(body).encode())[0]
        ] += 1

    def send_huge(self) -> None:
        for kind, (signature, inputs) in self._abuses.items():
            body = b'{"signature_name": "%b", "inputs": %b}' % (signature.encode(), inputs)
            self.report.abuse[kind, self._ask("/v1/models/awaiting:predict", body)[0]] += 1

    def roll_out(self) -> None:
        """One release of a model at a time, since a version takes the --ops file as it finds it."""
        model = next(self._turns)
        if self._released[model] in self.report.versions[model]:
            version = self._released[model] = self._released[model] + 1
            _release(self._folder, model, version, self._ports[model])
            shutil.rmtree(self._folder / "models" / model / str(version - 2), ignore_errors=True)

    def measure(self, daemon: psutil.Process) -> None:
        with suppress(psutil.Error):
            processes = [daemon, *daemon.children()]
            usage = [(each.num_threads(), each.num_fds(), each.memory_info().rss) for each in processes]
            self.report.usage.append(tuple(np.sum(usage, axis=0)))


def soak(
    seconds: float, step: float, rate: float, huge: int, is_enough: Callable[[Report], bool], rest: float = 0
) -> Report:
    """Runs for `seconds`, and on until `is_enough`. Something changes each `step` seconds.

    Each model gets up to `rate` requests a second, and a huge request or reply has `huge` numbers.
    The abusive client rests for `rest` seconds between its requests.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        troubled, healthy = (stack.enter_context(closing(_Redis(folder / name))) for name in ("a", "b"))
        ports = {model: (healthy if model == "healthy" else troubled).port for model in MODELS}
        for model in MODELS:
            _release(folder, model, 1, ports[model])
        port = free_port()
        flags = f"--http-port {port} --grpc-port off --allow-code --poll-interval {step / 5}"
        command = [
            "asyncflow",
            "serve",
            str(folder / "models"),
            "--ops",
            str(folder / "ops.py"),
            *flags.split(),
        ]
        daemon = psutil.Process(stack.enter_context(running(command, port)).pid)
        run, stop = _Soak(folder, port, ports, huge), threading.Event()
        jobs = [
            *((2 / rate, partial(run.look_up, model)) for model in [*MODELS] * 2),
            *[(rest, partial(run.send_endless, 2 * step))] * 2,
            (step / 2 + rest, run.send_huge),
            (0.02, run.probe),
            (step, partial(next, troubled.troubles())),
            (step * 0.7, run.roll_out),
            (step / 5, partial(run.measure, daemon)),
        ]

        def repeat(pause: float, job: Callable[[], None]) -> None:
            try:
                while not stop.wait(pause):
                    job()
            finally:
                stop.set()

        with ThreadPoolExecutor(len(jobs)) as threads:
            futures, end = [threads.submit(repeat, *job) for job in jobs], time.monotonic() + seconds
            while not stop.wait(0.1) and (time.monotonic() < end or not is_enough(run.report)):
                if time.monotonic() > end + 120:
                    break
            stop.set()
        for future in futures:
            future.result()
        return run.report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rate", type=float, default=50, help="requests a second to each model")
    parser.add_argument("--rest", type=float, default=0, help="seconds between abusive requests")
    options = parser.parse_args()
    report = soak(options.seconds, 3, options.rate, 4 * 10**6, lambda _: True, options.rest)
    for model in MODELS:
        print(f"{model}: {dict(report.answers[model])}, from {len(report.versions[model])} versions")
    print("abuse:", ", ".join(f"{kind} {status} ×{count}" for (kind, status), count in report.abuse.items()))
    print("wrong answers:", report.wrong)
    for name, unit, peaks in zip(("threads", "descriptors", "MiB"), (1, 1, 2**20), report.peaks().T):
        print(f"peak {name} in each third: {(peaks // unit).tolist()}")
    p50, p99, worst = np.percentile(report.probes, [50, 99, 100]) * 1000
    print(
        f"health probe, {len(report.probes)} times: p50 {p50:.1f} ms, p99 {p99:.1f} ms, worst {worst:.0f} ms"
    )


if __name__ == "__main__":
    main()
