"""The process: its command line, signals, workers, TLS and token."""

import os
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from click.testing import CliRunner
from tritonclient.utils import InferenceServerException

import asyncflow as af
from asyncflow.cli import main
from asyncflow.serving import daemon as daemon_module
from asyncflow.serving import logs
from asyncflow.serving.settings import Settings
from tests.serving import kernels
from tests.serving.daemons import FREE_PORTS, PATIENCE, adder, counter, daemon, eventually, put
from tests.serving.kernels import naps

FUNCTION = """
import asyncio, threading
import numpy as np
import asyncflow as af

@af.op(returns=lambda x: x, loop="asyncio")
async def on_main_thread(x):
    await asyncio.sleep(0)
    return x * (threading.current_thread() is threading.main_thread())

@af.function
def double(x):
    return on_main_thread(x) * 2

double.trace(af.Spec(["n"], "int64"))
"""


@pytest.fixture
def nappers(tmp_path):
    for name, function in kernels.functions().items():
        put(tmp_path, name, 1, function)
    return tmp_path, "--ops", kernels.__file__


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs `serve` in this process, up to the point where it would start serving."""
    daemons = []
    monkeypatch.setattr(logs, "to_stderr", lambda *_: None)
    monkeypatch.setattr(daemon_module.Daemon, "run", lambda self: daemons.append(self))
    monkeypatch.chdir(tmp_path)
    af.save("m.afb", adder(1))
    yield lambda *arguments: (CliRunner().invoke(main, ["serve", *arguments]), daemons)
    for bound in (each for made in daemons for each in (made.ports.http, made.ports.grpc) if each):
        bound.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a PATH"),
        ("absent.onnx", "no such file or folder"),
        ("m.afb --model_base_path=.", "or else"),
        ("m.afb --http-port 9 --grpc-port 9", "can't both use port 9"),
        ("m.afb --port=0", "both ports are off"),
        ("m.afb --tls-cert m.afb", "go together"),
        ("m.afb --tls-cert m.afb --tls-key m.afb", "must be a PEM certificate"),
        ("m.afb --ssl_config_file=ssl.cfg", "--tls-cert"),
        ("m.afb --batching_parameters_file=x", "needs --enable_batching"),
        ("m.afb --workers 2 --allow-model-control", "needs one worker"),
        ("m.afb --device cuda:99", "cuda:99"),
    ],
)
def test_mistakes_on_the_command_line(command, arguments, message):
    result, daemons = command(*arguments.split())
    assert (result.exit_code, daemons) == (2, []) and message in result.stderr


def test_options_become_settings(command):
    flags = "--concurrency 3 --max-queued-rows 5 --timeout 2 --force-batching m --max-batch-size 7"
    _, (made,) = command("m.afb", *flags.split(), *FREE_PORTS)
    expected = {"concurrency": 3, "max_queued_rows": 5, "timeout": 2, "max_batch_size": 7}
    assert made.settings == Settings(**expected, force_batching=("m",))


def test_a_port_in_use_is_reported(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result, _ = command("m.afb", "--http-port", str(taken.getsockname()[1]))
    assert result.exit_code == 2 and "Choose another with --http-port" in result.stderr


def test_tf_servings_port_flags_mean_what_they_do_there(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    _, (rest_only,) = command("m.afb", "--port=0", f"--rest_api_port={port}", "--enable_batching=false")
    assert (rest_only.ports.http.getsockname(), rest_only.ports.grpc) == (("127.0.0.1", port), None)
    assert rest_only.settings.max_batch_size == 0
    _, (_, grpc_only) = command("m.afb", f"--port={port}")
    assert (grpc_only.ports.http, grpc_only.ports.grpc.getsockname()) == (None, ("127.0.0.1", port))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_single_model_that_does_not_load_ends_the_command(tmp_path, workers):
    (tmp_path / "m.afb").write_bytes(b"rubbish")
    command = [
        sys.executable,
        "-m",
        "asyncflow",
        "serve",
        tmp_path / "m.afb",
        f"--workers={workers}",
        *FREE_PORTS,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"Error: can't load {tmp_path / 'm.afb'}")


def test_a_python_function_is_served_and_its_asyncio_kernels_run_on_the_servers_loop(tmp_path):
    (tmp_path / "model.py").write_text(FUNCTION)
    with daemon(f"{tmp_path}/model.py:double", "--log-requests") as server:
        assert server.predict("double", [4]) == [8]
        (event,) = server.events("request")
        assert (event["model"], event["code"], event["level"]) == ("double", "OK", "info")


def test_sigterm_finishes_the_requests_in_flight_and_exits_0(nappers):
    with daemon(*nappers) as server, ThreadPoolExecutor() as threads:
        input = tritonclient.grpc.InferInput("seconds", [1], "FP32").set_data_from_numpy(np.float32([2]))
        over_grpc = threads.submit(tritonclient.grpc.InferenceServerClient(server.grpc).infer, "nap", [input])
        over_http = threads.submit(server.predict, "nap", [2])
        eventually(lambda: naps(server)[0] == 2)
        server.process.send_signal(signal.SIGTERM)
        assert over_http.result() == over_grpc.result().as_numpy("output").tolist() == [2]
        assert server.process.wait(PATIENCE) == 0
        assert [event["event"] for event in server.events()][-2:] == ["draining", "stopped"]


def test_a_worker_that_dies_is_replaced_and_the_metrics_add_up(nappers):
    put(nappers[0], "counter", 1, counter())
    with daemon(*nappers, "--workers", 2, headers={"connection": "close"}) as server:
        assert "each of the 2 workers would have its own" in server.http.get("/v1/models/counter").text
        victim, survivor = eventually(lambda: server.events("all workers are listening"))[0]["pids"]
        for _ in range(10):
            server.predict("nap", [0])
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: len(server.events("listening")) == 3)
        os.kill(survivor, signal.SIGKILL)
        eventually(lambda: len(server.events("a worker died, and is being replaced")) == 2)
        assert server.predict("report", 0)[2] not in (victim, survivor)
        assert tritonclient.grpc.InferenceServerClient(server.grpc).is_model_ready("nap")
        counted = 'asyncflow_requests_total{code="OK",model="nap",protocol="tf-rest"} 10.0'
        assert counted in server.http.get("/metrics").text
        workers = [event["pid"] for event in server.events("listening")]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert not any(map(psutil.pid_exists, workers))


def test_tls_and_the_token_guard_both_ports(tmp_path):
    key, certificate, token = tmp_path / "key.pem", tmp_path / "cert.pem", tmp_path / "token"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    token.write_text("s3cret\r\n", "utf-8-sig")
    af.save(tmp_path / "m.afb", adder(1))
    guards = "--tls-cert", certificate, "--tls-key", key, "--token-file", token
    with daemon(tmp_path / "m.afb", *guards, verify=ssl.create_default_context(cafile=certificate)) as server:
        good, bad = {"authorization": "Bearer s3cret"}, {"authorization": "Bearer s3cre"}
        for path in ("/v1/models/m", "/v2/models/m", "/metrics", "/status.json"):
            statuses = [server.http.get(path, headers=headers).status_code for headers in ({}, bad, good)]
            assert statuses == [401, 401, 200]
        assert server.http.get("/v2/health/ready").status_code == 200
        with pytest.raises(httpx.TransportError):
            server.http.get(f"http://127.0.0.1:{server.port}/v2/health/ready")

        client = tritonclient.grpc.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=str(certificate)
        )
        assert client.is_server_ready() and client.is_model_ready("m", headers=good)
        for headers in (None, bad):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.get_model_metadata("m", headers=headers)
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            tritonclient.grpc.InferenceServerClient(server.grpc).is_server_live()


def test_the_soft_limit_on_descriptors_is_raised():
    script = (
        "from resource import *; from asyncflow.serving.transport.listening import *\n"
        "setrlimit(RLIMIT_NOFILE, (100, 1000)); raise_descriptor_limit(); print(descriptor_limit())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1000\n"


def test_the_standard_grpc_health_check(server):
    with grpc.insecure_channel(server.grpc) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_unknown_names_add_no_metric_labels(server):
    server.http.post("/v1/models/made-up:predict", json={})
    metrics = server.http.get("/metrics").text
    assert "made-up" not in metrics and 'code="NOT_FOUND",model=""' in metrics
