"""The daemon against FastAPI with ONNX Runtime, over HTTP: `python -m benchmarks.serving [ROW ...]`."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asyncflow.backends.cores import usable_cores
from benchmarks import cpu_models, serving_models
from benchmarks.harness import REST_SECONDS, ROOT, duration, environment
from benchmarks.serving_load import burst

OURS = "asyncflow"
PEER_STYLES = ("inline", "pooled")
PATH = "/v1/models/m:predict"
BURST_SECONDS = 1.0
START_SECONDS = 300


class Row(NamedTuple):
    title: str
    is_text: bool
    looks_up: bool
    connections: tuple[int, ...]


ROWS = {
    "mlp": Row("MLP 32-64-64-8", False, False, (32, 1)),
    "minilm": Row("MiniLM, 8 to 20 tokens", True, False, (32, 1)),
    "lookup-mlp": Row("5 ms lookup and the MLP", False, True, (32, 1)),
    "lookup-minilm": Row("5 ms lookup and MiniLM", True, True, (32, 1)),
}


class Result(NamedTuple):
    """Each is the median over the bursts."""

    rate: float
    p50: float
    p99: float

    def __str__(self) -> str:
        return f"{self.rate:,.0f} | {duration(self.p50)} | {duration(self.p99)}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _keep_to(cores: int | None) -> None:
    """A server that runs several calls at once could otherwise use more cores than it has threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


@contextmanager
def running(arguments: list[str], port: int, cores: int | None = None) -> Iterator[subprocess.Popen]:
    """A module as a server, once it listens."""
    with tempfile.TemporaryFile("w+") as log:
        command, confine = [sys.executable, "-m", *arguments], partial(_keep_to, cores)
        process = subprocess.Popen(command, cwd=ROOT, env=environment(), stderr=log, preexec_fn=confine)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{arguments[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()
            process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _answers(port: int, bodies: list[bytes]) -> np.ndarray:
    connection, answers = HTTPConnection("127.0.0.1", port), []
    for body in bodies:
        connection.request("POST", PATH, body, {"Content-Type": "application/json"})
        answers.append(json.load(connection.getresponse())["outputs"])
    connection.close()
    return np.array(answers)


def measure(row: Row, threads: int, rounds: int) -> Iterator[tuple[int, dict[str, Result]]]:
    """Every server's result, for each number of connections. The servers take turns."""
    bodies = [json.dumps(body).encode() for body in serving_models.requests(row.is_text, row.looks_up)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = cpu_models.built(cpu_models.minilm if row.is_text else cpu_models.mlp, folder)
        serving_models.save_function(model, row.is_text, row.looks_up, folder / "m.afb")
        port = free_port()
        flags = f"--http-port {port} --grpc-port off --threads {threads} --ops {serving_models.__name__}"
        command = ["asyncflow", "serve", str(folder / "m.afb"), *flags.split()]
        stack.enter_context(running(command, port, threads))
        ports = {OURS: port}
        for style in PEER_STYLES:
            arguments = [port := free_port(), str(model), row.is_text, row.looks_up, style, threads]
            command = ["benchmarks.serving_peers", json.dumps(arguments)]
            stack.enter_context(running(command, port, threads))
            ports[style] = port

        ours, *others = (_answers(port, bodies[:32]) for port in ports.values())
        for expected in others:
            np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
        for connections in row.connections:
            bursts: dict[str, list[Result]] = {name: [] for name in ports}
            for name in list(ports) * rounds:
                time.sleep(REST_SECONDS)
                latencies, elapsed = burst(ports[name], PATH, bodies, connections, BURST_SECONDS)
                bursts[name].append(Result(len(latencies) / elapsed, *np.percentile(latencies, [50, 99])))
            yield connections, {name: Result(*map(statistics.median, zip(*b))) for name, b in bursts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()!r}")

    print("| Model | Connections | Requests/s | p50 | p99 | Peer | Requests/s | p50 | p99 | Ratio |")
    print("|---|--:|--:|--:|--:|---|--:|--:|--:|--:|")
    for row in (ROWS[name] for name in options.rows or ROWS):
        for connections, results in measure(row, options.threads, options.rounds):
            style = max(PEER_STYLES, key=lambda name: results[name].rate)
            ours, peer = results[OURS], results[style]
            cells = row.title, connections, ours, style, peer, f"{ours.rate / peer.rate:.2f}×"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
