"""Malformed, oversized and abandoned requests, against a real daemon."""

import asyncio
import gzip
import json
import random
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from asyncflow.serving import App
from asyncflow.serving.transport import budget
from asyncflow.serving.transport.json_tensors import MAX_JSON_VALUES
from tests.serving import kernels
from tests.serving.apps import client_of, metric, outputs, predict, serving, under_asyncio, until
from tests.serving.daemons import adder, connect, daemon, eventually, put, raw_post, read_to_end
from tests.serving.kernels import naps
from tests.serving.stores import Store

LIMIT = 100_000
X = {"name": "x", "datatype": "INT64", "shape": [2]}
INFERENCE_PATHS = ["/v1/models/add:predict", "/v1/models/add:classify", "/v2/models/add/infer"]
RAW = np.array([1, 2]).tobytes()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    put(folder := tmp_path_factory.mktemp("strict"), "add", 1, adder(7))
    put(folder, "nap", 1, kernels.functions()["nap"])
    limits = ("--max-request-bytes", LIMIT, "--idle-timeout", 1, "--ops", kernels.__file__)
    with daemon(folder, *limits, headers={"connection": "close"}) as running:
        yield running


def binary_post(server, fields, tail, model="add"):
    head = b"" if fields is None else json.dumps(fields).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return server.http.post(f"/v2/models/{model}/infer", content=head + tail, headers=headers)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(strict, chunked):
    body = b" " * (LIMIT + 1)
    response = strict.http.post(
        "/v1/models/add:predict",
        content=iter([body]) if chunked else body,
        headers={"connection": "keep-alive"},
    )
    assert response.status_code == 413 and str(LIMIT) in response.json()["error"]


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("gzip", gzip.compress(b" " * 100 * LIMIT), 413),
        ("deflate", zlib.compress(b" " * 100 * LIMIT), 413),
        ("gzip", gzip.compress(b'{"inputs": [1]}')[:-4], 400),
        ("gzip", b'{"inputs": [1]}', 400),
        ("br", b"{}", 415),
    ],
    ids=["gzip bomb", "deflate bomb", "cut short", "not compressed", "unknown"],
)
def test_compressed_bodies_are_checked(strict, encoding, body, status):
    response = strict.http.post(
        "/v1/models/add:predict", content=body, headers={"content-encoding": encoding}
    )
    assert response.status_code == status


@pytest.mark.parametrize("depth", [40, 20_000])
@pytest.mark.parametrize("core", [b"1", b"NaN"])
def test_deep_nesting_is_refused(strict, depth, core):
    body = b'{"inputs": ' + b"[" * depth + core + b"]" * depth + b"}"
    assert strict.http.post("/v1/models/add:predict", content=body).status_code == 400


def test_a_body_of_too_many_json_values_is_refused_unparsed(server):
    body = b'{"inputs": [' + b"[]," * (MAX_JSON_VALUES // 2) + b"[]]}"
    response = server.http.post("/v1/models/add:predict", content=body)
    assert response.status_code == 413 and "binary tensors" in response.json()["error"]


def test_a_grpc_message_over_the_limit_is_refused(strict):
    input = tritonclient.grpc.InferInput("x", [LIMIT], "INT64").set_data_from_numpy(np.zeros(LIMIT, "int64"))
    with tritonclient.grpc.InferenceServerClient(strict.grpc) as client:
        for algorithm in (None, "gzip"):
            with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
                client.infer("add", [input], compression_algorithm=algorithm)


def test_a_grpc_message_that_does_not_parse_is_an_invalid_argument(server):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("input", "tail", "status", "message"),
    [
        (X | {"data": [1]}, b"", 400, "1 elements"),
        (X | {"data": [1, 2]}, b"x", 400, "belong to no input"),
        (X, b"", 400, "exactly one of"),
        (X | {"shape": [-2], "data": []}, b"", 400, "negative"),
        (X | {"shape": [2.0], "data": []}, b"", 400, "list of integers"),
        (X | {"shape": [1] * 33, "data": [1]}, b"", 400, "32 axes"),
        (X | {"shape": [2**40], "data": []}, b"", 413, "over the limit"),
        (X | {"shape": [2**40, 0], "data": []}, b"", 413, "over the limit"),
        (X | {"datatype": "int64", "data": [1, 2]}, b"", 400, "expected one of BOOL"),
        (X | {"parameters": {"binary_data_size": 16}}, RAW[:9], 400, "only 9 are left"),
        (X | {"parameters": {"binary_data_size": 8}}, RAW[:8], 400, "takes 16"),
        (X | {"parameters": {"binary_data_size": -1}}, RAW, 400, "0 or more"),
        (
            X | {"datatype": "BYTES", "parameters": {"binary_data_size": 16}},
            b"\xff" * 16,
            400,
            "not 2 strings",
        ),
        (X | {"parameters": {"shared_memory_region": "/etc/hostname"}}, b"", 501, "shared memory"),
    ],
)
def test_tensors_must_be_what_they_claim(server, input, tail, status, message):
    response = binary_post(server, {"inputs": [input]}, tail)
    assert response.status_code == status and message in response.json()["error"]


def test_binary_and_json_tensors_share_a_message_and_data_may_be_nested(server):
    a = {"name": "a", "datatype": "FP32", "shape": [1, 3], "data": [[1, 2, 3]]}
    b = {"name": "b", "datatype": "FP32", "shape": [1, 3], "parameters": {"binary_data_size": 12}}
    wanted = [{"name": "top", "parameters": {"binary_data": False}}, {"name": "sum"}]
    fields = {"inputs": [a, b], "outputs": wanted, "parameters": {"binary_data_output": True}}
    response = binary_post(server, fields, np.ones(3, "float32").tobytes(), "pair")
    length = int(response.headers["inference-header-content-length"])
    assert json.loads(response.content[:length])["outputs"][0]["data"] == [3]
    assert np.frombuffer(response.content[length:], "float32").tolist() == [2, 3, 4]


def test_a_body_may_be_one_bare_tensor(server):
    assert binary_post(server, None, RAW).content.endswith(np.array([8, 9]).tobytes())


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/", 200),
        ("GET", "/v2/models/add/infer", 405),
        ("GET", "/v2/logging", 501),
        ("GET", "/x", 404),
    ],
)
def test_routes_have_tritons_statuses(server, method, path, status):
    assert server.http.request(method, path).status_code == status


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v2 HT", raw_post(b"/v1/models/add:predict", b'{"inputs": [1]}')[:-3]],
    ids=["nothing", "head", "body"],
)
def test_a_stalled_connection_is_closed(strict, sent):
    with connect(strict) as connection:
        connection.sendall(sent)
        assert read_to_end(connection) == b""


def test_waiting_for_an_answer_is_not_idling(strict):
    assert strict.predict("nap", [2]) == [2]


def test_endless_headers_are_cut_off(server):
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nX-Long: ")
        for _ in range(1000):
            connection.sendall(b"a" * 65536)


@under_asyncio
async def test_the_bodies_and_tensors_held_at_once_are_bounded(monkeypatch):
    monkeypatch.setattr(budget, "FLOOR_BYTES", 0)
    store = Store(per_row=False)
    async with (
        App(store.models, max_request_bytes=len('{"inputs":[10]}') + 8) as app,
        client_of(app) as client,
    ):
        store.gate.clear()
        held = [predict(client, [10]) for _ in range(budget.REQUESTS_AT_ONCE)]
        await until(lambda: len(store.calls) == len(held))
        assert await outputs(predict(client, [10])) == [503]
        store.gate.set()
        await asyncio.gather(*held)
        assert await outputs(predict(client, [10])) == [[100]]


def test_a_good_request_is_answered_after_disconnects_and_malformed_bodies(server):
    before, connections = naps(server), [connect(server) for _ in range(200)]
    for at, connection in enumerate(connections):
        request = raw_post(b"/v1/models/nap:predict", b'{"inputs": [1000]}')
        connection.sendall(request if at % 4 else request[: at // 2 % len(request)])
    eventually(lambda: (naps(server) - before)[0] >= 150)
    for connection in connections:
        connection.close()
    eventually(lambda: len(set(naps(server) - before)) == 1)

    chance, valid = random.Random(0), json.dumps({"inputs": [X | {"data": [1, 2]}]}).encode()
    for _ in range(400):
        body = valid[: chance.randrange(len(valid) - 1)] + chance.randbytes(1)
        response = server.http.post(chance.choice(INFERENCE_PATHS), content=body)
        assert response.status_code == 400 and b"Traceback" not in response.content
    assert server.predict("nap", [0]) == [0] and server.predict("add", [1]) == [8]
    assert 'asyncflow_queued_rows{model="nap"} 0.0' in server.http.get("/metrics").text


@under_asyncio
async def test_running_out_of_memory_is_counted_as_the_client_was_told(monkeypatch):
    def exhausted(body):
        raise MemoryError

    monkeypatch.setattr("asyncflow.serving.tf_serving.rest.parse_object", exhausted)
    async with serving({"m": adder(1)}) as client:
        assert await outputs(predict(client, [1])) == [429]
        assert await metric(client, "asyncflow_requests_total", code="RESOURCE_EXHAUSTED") == 1
