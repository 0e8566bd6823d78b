"""What a function emits, through Triton's routes of a real daemon."""

import json
import queue
import time

import numpy as np
import pytest
import tritonclient.grpc

import asyncflow as af
from tests.serving.daemons import PATIENCE, adder, connect, daemon, eventually, put, raw_post

TIMEOUT = 1.5
ENDLESS = 2**62


def counter():
    steps = af.Variable(np.int64(0))

    def count(text_input, n=3, fails_at=-1, width=1):
        def step(i):
            af.check(i != fails_at, "it was told to fail")
            af.emit({"text_output": text_input[0], "square": np.full(width, i * i)})
            steps.assign_add(1)
            return i + 1

        return {"total": af.while_loop(lambda i: i < n, step, (np.int64(0),))[0]}

    return {
        "serving_default": af.function(count).trace(af.Spec(["rows"], "string")),
        "steps": af.function(lambda: steps.read()).trace(),
    }


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    repository = tmp_path_factory.mktemp("streaming")
    put(repository, "count", 1, counter())
    (repository / "count" / "config.pbtxt").write_text("model_transaction_policy { decoupled: true }")
    put(repository, "add", 1, adder(1))
    with daemon(repository, "--timeout", TIMEOUT) as server:
        yield server


def events(server, model, **body):
    response = server.http.post(f"/v2/models/{model}/generate_stream", json=body)
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8", response.text
    return [json.loads(each.removeprefix("data: ")) for each in response.text.split("\n\n")[:-1]]


def steps(server):
    return server.http.post("/v2/models/count/generate", json={"signature_name": "steps"}).json()["output"]


def steps_once_still(server):
    def still():
        before = steps(server)
        time.sleep(0.1)
        return steps(server) == before and before

    return eventually(still)


def test_each_value_is_an_event_and_generate_gives_the_results(streaming):
    body = {"id": "a", "text_input": "é", "parameters": {"n": 3, "stream": True}}
    head = {"model_name": "count", "model_version": "1", "id": "a"}
    assert events(streaming, "count", **body) == [
        {**head, "text_output": "é", "square": x} for x in (0, 1, 4)
    ]
    assert events(streaming, "count/versions/1", text_input="x", n=0) == []
    assert streaming.http.post("/v2/models/count/generate", json=body).json() == {**head, "total": 3}


def test_a_model_that_does_not_emit_has_one_event(streaming):
    assert [each["output"] for each in events(streaming, "add", x=[1, 2])] == [[2, 3]]


def test_a_failure_is_a_status_at_first_and_an_event_later(streaming):
    *sent, last = events(streaming, "count", text_input="x", fails_at=2)
    assert len(sent) == 2 and "it was told to fail" in last["error"]
    for body, reason in [
        ({"text_input": "x", "fails_at": 0}, "it was told to fail"),
        ({}, "'text_input' is missing"),
        ({"text_input": 1}, "holds an integer"),
        ({"text_input": "x", "n": [1, 2]}, "2 values don't fill"),
        ({"text_input": "x", "n": 1, "parameters": {"n": 2}}, "both"),
    ]:
        response = streaming.http.post("/v2/models/count/generate_stream", json=body)
        assert response.status_code == 400 and reason in response.json()["error"]
    assert streaming.http.post("/v2/models/nothing/generate_stream", json={}).status_code == 404


def test_a_stream_outlives_the_timeout_and_a_disconnect_cancels_it(streaming):
    body, end = {"text_input": "x", "n": ENDLESS}, time.monotonic() + TIMEOUT * 1.2
    with streaming.http.stream("POST", "/v2/models/count/generate_stream", json=body) as response:
        lines = response.iter_lines()
        while time.monotonic() < end:
            assert "error" not in next(lines)
    eventually(
        lambda: 'code="CANCELLED",model="count",protocol="v2-rest"' in streaming.http.get("/metrics").text
    )
    steps_once_still(streaming)


def test_a_client_that_does_not_read_holds_the_function_back_until_the_timeout(streaming):
    before, body = steps(streaming), json.dumps({"text_input": "x", "n": ENDLESS, "width": 20_000})
    with connect(streaming) as connection:
        connection.sendall(raw_post(b"/v2/models/count/generate_stream", body.encode()))
        eventually(lambda: steps(streaming) > before)
        assert steps_once_still(streaming) - before < 1000
        eventually(lambda: 'code="DEADLINE_EXCEEDED"' in streaming.http.get("/metrics").text)


class Stream:
    def __init__(self, server):
        self.client, self.replies = tritonclient.grpc.InferenceServerClient(server.grpc), queue.Queue()
        self.client.start_stream(lambda result, error: self.replies.put(error or result))

    def ask(self, numbers, **options):
        inputs = [tritonclient.grpc.InferInput("text_input", [1], "BYTES")]
        inputs[0].set_data_from_numpy(np.array([b"\xff"], object))
        for name, number in numbers.items():
            inputs.append(
                tritonclient.grpc.InferInput(name, [], "INT64").set_data_from_numpy(np.array(number))
            )
        self.client.async_stream_infer("count", inputs, **options)

    def take(self, count):
        return [self.replies.get(timeout=PATIENCE) for _ in range(count)]


def is_final(reply):
    return reply.get_response().parameters["triton_final_response"].bool_param


def test_tritonclient_sees_a_decoupled_model(streaming):
    stream = Stream(streaming)
    with stream.client:
        config = stream.client.get_model_config("count").config
        assert config.model_transaction_policy.decoupled
        assert [each.name for each in config.output] == ["total", "text_output", "square"]
        assert not stream.client.get_model_config("add").config.model_transaction_policy.decoupled

        stream.ask({"n": 3}, request_id="a", enable_empty_final_response=True)
        *sent, end = stream.take(4)
        assert [each.as_numpy("square").tolist() for each in sent] == [[0], [1], [4]]
        assert sent[0].as_numpy("text_output").item() == b"\xff"
        assert [is_final(each) for each in (*sent, end)] == [False, False, False, True]
        assert (end.get_response().id, len(end.get_response().outputs)) == ("a", 0)

        stream.ask({"n": 1}, outputs=[tritonclient.grpc.InferRequestedOutput("square")])
        stream.ask({"fails_at": 1})
        chosen, first, error = stream.take(3)
        assert [each.name for each in chosen.get_response().outputs] == ["square"]
        assert first.as_numpy("square") == 0 and "it was told to fail" in str(error)


def test_cancelling_a_grpc_stream_cancels_the_work(streaming):
    stream = Stream(streaming)
    with stream.client:
        stream.ask({"n": ENDLESS})
        stream.take(10)
        stream.client.stop_stream(cancel_requests=True)
    eventually(
        lambda: 'code="CANCELLED",model="count",protocol="v2-grpc"' in streaming.http.get("/metrics").text
    )
    steps_once_still(streaming)
