"""Large requests and replies are read and written in child processes, within their deadlines and limits."""

import asyncio
import os
import signal
import time

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http

import asyncflow as af
from asyncflow.serving import children
from asyncflow.serving.tf_serving import rest
from asyncflow.serving.tf_serving.messages import messages
from tests.serving.apps import outputs, predict, serving, under_asyncio, until
from tests.serving.daemons import adder
from tests.serving.stores import Store
from tests.serving.tf_stubs import predict_request


@under_asyncio
async def test_large_json_is_neither_parsed_nor_written_in_the_servers_process(monkeypatch):
    async with serving({"m": adder(1)}) as client:
        for name in ("parse_object", "dump"):
            monkeypatch.setattr(rest, name, None)
        assert await outputs(predict(client, [7] * 100_000)) == [[8] * 100_000]
        reply = await predict(client, [7] * 100_000 + ["x"])
        assert reply.status_code == 400 and "holds text" in reply.json()["error"]


@pytest.mark.parametrize("rows", [20_000, 300_000])
def test_large_tensors_arrive_whole_by_every_protocol(server, rows):
    x = np.arange(2 * rows).reshape(rows, 2)
    for api, address in ((tritonclient.grpc, server.grpc), (tritonclient.http, f"127.0.0.1:{server.port}")):
        input = api.InferInput("x", [rows, 2], "INT64").set_data_from_numpy(x)
        with api.InferenceServerClient(address) as client:
            np.testing.assert_array_equal(client.infer("int64", [input]).as_numpy("output"), x[:, ::-1])
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        call = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
        data, outcome = call.with_call(predict_request("int64", {"x": x << 40}).SerializeToString())
    listed = messages.PredictResponse.FromString(data).outputs["output"].int64_val
    np.testing.assert_array_equal(listed, (x << 40)[:, ::-1].ravel())
    assert dict(outcome.trailing_metadata())["x-request-id"]


@under_asyncio
async def test_a_reply_over_the_limit_is_refused_and_a_split_request_stops_at_its_first_piece():
    store = Store()
    text = af.function(lambda s: np.repeat(s, 3)).trace(af.Spec(["n"], "string"))
    async with serving(store.models | {"text": text}, max_reply_bytes=160, max_batch_size=10) as client:
        assert await outputs(predict(client, [1] * 10), predict(client, ["a" * 30], "text")) == [
            [10] * 10,
            ["a" * 30] * 3,
        ]
        for reply in await asyncio.gather(predict(client, [1] * 11), predict(client, ["a" * 40], "text")):
            assert reply.status_code == 413 and "--max-reply-bytes" in reply.json()["error"]
        store.calls.clear()
        assert await outputs(predict(client, [1] * 1000)) == [413] and len(store.calls) == 1


@under_asyncio
async def test_the_deadline_holds_while_a_request_is_being_read(monkeypatch):
    async def stuck(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(children.Children, "run", stuck)
    async with serving({"m": adder(1)}, timeout=0.05) as client:
        assert await outputs(predict(client, [7] * 100_000)) == [504]


@under_asyncio
async def test_a_heavy_job_leaves_a_child_free_and_is_killed_when_nobody_wants_it():
    pool, before = children.Children(2, 1000), set(psutil.Process().children())
    heavy = [asyncio.create_task(pool.run(children.HEAVY + 1, time.sleep, 1000)) for _ in range(2)]
    await asyncio.sleep(0)
    light = await pool.run(1, os.getpid)
    (sleeper,) = (each for each in set(psutil.Process().children()) - before if each.pid != light)
    for task in heavy:
        task.cancel()
    await until(lambda: not sleeper.is_running())

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        await pool.run(1, divmod, 1, 0)
    with pytest.raises(MemoryError):
        await pool.run(1, signal.raise_signal, signal.SIGKILL)
    assert await pool.run(1, divmod, 7, 2) == (3, 1)
    pool.close()
    await until(lambda: set(psutil.Process().children()) <= before)
