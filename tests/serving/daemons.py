"""Starts real daemons on free loopback ports, and waits for things to happen in them."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

import asyncflow as af

PATIENCE = 90
FREE_PORTS = ("--http-port", "0", "--grpc-port", "0")


def eventually(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Daemon:
    def __init__(self, process, log):
        self.process, self._log = process, log

    def events(self, name=None):
        lines = self._log.read_text().splitlines(keepends=True)
        events = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [event for event in events if name in (None, event["event"])]

    def wait_until_listening(self, **client_options):
        eventually(lambda: self.events("listening") or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        listening = self.events("listening")[0]
        self.url, self.grpc = listening["http"], listening["grpc"]
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, **client_options)

    def predict(self, model, inputs):
        response = self.http.post(f"/v1/models/{model}:predict", json={"inputs": inputs})
        assert response.status_code == 200, response.text
        return response.json()["outputs"]


@contextmanager
def daemon(*arguments, ports=FREE_PORTS, **client_options):
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as stream:
        command = [sys.executable, "-m", "asyncflow", "serve", *map(str, (*arguments, *ports))]
        running = Daemon(subprocess.Popen(command, stderr=stream), log)
        try:
            running.wait_until_listening(**client_options)
            with running.http:
                yield running
            assert not running.events("internal error")
        finally:
            running.process.terminate()
            try:
                running.process.wait(PATIENCE)
            finally:
                running.process.kill()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


def raw_post(path, body, headers=b""):
    return b"POST %b HTTP/1.1\r\nHost: localhost\r\n%bContent-Length: %d\r\n\r\n%b" % (
        path,
        headers,
        len(body),
        body,
    )


def read_to_end(connection):
    try:
        return b"".join(iter(lambda: connection.recv(65536), b""))
    except ConnectionResetError:
        return b""


def put(repository, name, version, functions):
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    af.save(folder / "model.afb", functions)
    return folder / "model.afb"


def adder(amount):
    return af.function(lambda x: x + amount).trace(af.Spec(["n"], "int64"))


def counter():
    count = af.Variable(np.int64(0))

    def bump(x):
        count.assign_add(1)
        return x + count.read()

    return af.function(bump).trace(af.Spec(["n"], "int64"))
