"""Each version has its own Python kernels and connections, and a client learns nothing of their code."""

import asyncio
import contextlib
import contextvars
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import asyncflow as af
from asyncflow.serving import App
from tests.serving.apps import client_of, metric, outputs, predict, serving, under_asyncio, until
from tests.serving.daemons import PATIENCE, counter, daemon, eventually, put
from tests.serving.stores import IDS, Store

CODE = """
import asyncio, contextlib, logging, pathlib, time
import asyncflow as af
folder = pathlib.Path({folder!r})

def note(text):
    with open(folder / "notes", "a") as file:
        print(text, file=file)

@contextlib.asynccontextmanager
async def store():
    if (folder / "down").exists():
        raise ConnectionError("store://app:MADE-UP-PASSWORD@store.invalid")
    note("open {mark}")
    yield {mark}
    note("close {mark}")

@af.op(returns=lambda x: x, needs=store, loop="{loop}")
async def feature(mark, x):
    logging.getLogger("mine").info("looking up")
    if x[0] < 0:
        note("waiting")
        while not (folder / "go").exists():
            await __import__("{loop}").sleep(0.01)
    return x * 0 + mark
"""


def code(folder, mark, loop="asyncio"):
    return CODE.format(folder=str(folder), mark=mark, loop=loop)


def notes(folder):
    return (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []


def release(folder, number, source=None):
    @af.op(returns=lambda x: x, name="stand_in")
    async def feature(x):
        raise NotImplementedError

    (staging := folder / "staging").mkdir()
    af.save(file := staging / "model.aft", af.function(lambda x: feature(x) + 100 * number).trace(IDS))
    file.write_text(file.read_text().replace("stand_in", "feature"))
    if source is not None:
        (staging / "kernels.py").write_text(source)
    (folder / "models/m").mkdir(parents=True, exist_ok=True)
    staging.rename(folder / f"models/m/{number}")


def test_a_version_keeps_its_code_and_connections_until_it_has_drained(tmp_path):
    (ops := tmp_path / "ops.py").write_text(code(tmp_path, 1, "trio"))
    release(tmp_path, 1)
    flags = "--ops", ops, "--poll-interval", 0.05, "--log-slow", 0
    with daemon(tmp_path / "models", *flags) as server, ThreadPoolExecutor() as threads:
        assert notes(tmp_path) == ["open 1"]
        held = threads.submit(server.predict, "m", [-1])
        eventually(lambda: "waiting" in notes(tmp_path))
        ops.write_text(code(tmp_path, 2, "trio"))
        assert server.predict("m", [0]) == [101]
        release(tmp_path, 2)
        eventually(lambda: len(server.events("loaded")) == 2)
        reply = server.http.post(
            "/v1/models/m:predict", json={"inputs": [0]}, headers={"x-request-id": "r-7"}
        )
        assert (reply.json(), reply.headers["x-request-id"]) == ({"outputs": [202]}, "r-7")
        assert "close 1" not in notes(tmp_path)
        (tmp_path / "go").touch()
        assert held.result() == [101]
        eventually(lambda: "close 1" in notes(tmp_path))

        own, slow = (event for event in server.events() if event.get("request_id") == "r-7")
        assert (own["event"], own["logger"], slow["event"]) == ("looking up", "mine", "a slow request")
        assert list(slow["stages"]) == ["read", "wait", "batch", "write"] and list(slow["kernels"]) == [
            "feature"
        ]
    assert notes(tmp_path) == ["open 1", "waiting", "open 2", "close 1", "close 2"]


def test_a_lone_model_waits_for_its_store_and_the_drain_is_bounded(tmp_path):
    release(tmp_path, 1, code(tmp_path, 1))
    (tmp_path / "down").touch()
    flags = "--allow-code", "--drain-timeout", 0.2, "--timeout", 1000, "--poll-interval", 0.05
    with daemon(tmp_path / "models/m/1", *flags) as server, ThreadPoolExecutor() as threads:
        assert server.http.get("/v2/health/ready").status_code == 400
        told = server.http.get("/v1/models/1").text + server.http.get("/status.json").text
        assert "connections can't be opened" in told and "PASSWORD" not in told
        assert "MADE-UP-PASSWORD" in server.events("a version failed to load")[0]["traceback"]
        (tmp_path / "down").unlink()
        eventually(lambda: server.http.get("/v2/health/ready").status_code == 200)

        endless = threads.submit(server.http.post, "/v1/models/1:predict", json={"inputs": [-1]})
        eventually(lambda: "waiting" in notes(tmp_path))
        server.process.send_signal(signal.SIGTERM)
        assert endless.result().status_code == 503 and server.process.wait(PATIENCE) == 0
    assert notes(tmp_path)[-1] == "close 1"


@under_asyncio
async def test_a_folders_code_is_imported_only_if_that_is_allowed(tmp_path):
    release(tmp_path, 1, code(tmp_path, 1) + "note('imported')")
    async with serving(tmp_path / "models") as client:
        assert "--allow-code" in (await predict(client, [0])).json()["error"]
    assert notes(tmp_path) == []


@under_asyncio
async def test_a_folders_own_modules_and_files_are_its_versions_alone_and_are_watched(tmp_path):
    source = """
import pathlib, asyncflow as af, scale
offset = int(pathlib.Path(__file__).with_name("offset.txt").read_text())
@af.op(returns=lambda x: x)
def feature(x):
    pathlib.Path(__file__).with_name("calls.log").write_text("called")
    return x * scale.FACTOR + offset
"""
    for model, factor in (("a", 2), ("b", 3)):
        release(tmp_path, 0, source)
        folder = (tmp_path / "models/m").rename(tmp_path / "models" / model) / "0"
        (folder / "scale.py").write_text(f"FACTOR = {factor}")
        (folder / "offset.txt").write_text("0")
    async with serving(tmp_path / "models", allow_code=True, poll_interval=0.01) as client:
        assert await outputs(predict(client, [1], "a"), predict(client, [1], "b")) == [[2], [3]]
        (folder / "offset.txt").write_text("5")

        async def changed():
            return await outputs(predict(client, [1], "b")) == [[8]]

        await until(changed)
        assert await metric(client, "asyncflow_loads_total", model="a") == 1


@pytest.mark.parametrize(
    "source", ["raise KeyError('MADE-UP-PASSWORD')", "import sys; sys.exit('MADE-UP-PASSWORD')", ""]
)
@under_asyncio
async def test_a_failed_loads_reason_has_no_exception_text_and_no_path(tmp_path, source, caplog):
    release(tmp_path, 1, source)
    put(tmp_path / "models", "damaged", 1, counter()).write_bytes(b"rubbish")
    put(tmp_path / "models", "mixing", 1, af.function(lambda x: x - x.sum()).trace(IDS))
    async with serving(tmp_path / "models", allow_code=True) as client:
        replies = [client.get("/status.json"), client.post("/v2/repository/index"), predict(client, [0])]
        told = "".join(each.text for each in await asyncio.gather(*replies))
    assert "can't load 1/model.afb" in told and "at test_kernel_versions.py" in told
    assert not any(secret in told for secret in ("PASSWORD", str(tmp_path), "tests/serving"))
    assert str(tmp_path) in caplog.text and ("PASSWORD" in caplog.text) == bool(source)


@under_asyncio
async def test_a_reply_names_the_kernel_and_the_request_and_the_log_has_the_rest(caplog):
    table = np.arange(3)
    models = Store().models | {"pick": af.function(lambda ids: table[ids]).trace(IDS)}
    async with serving(models) as client:
        first, second = [await predict(client, [-1]) for _ in range(2)]
        refused = (await predict(client, [9], "pick")).json()["error"]
        assert await metric(client, "asyncflow_kernel_failures_total", kernel="fetch", error="KeyError") == 2
    id = second.headers["x-request-id"]
    assert second.json() == {
        "error": f"kernel fetch failed; the server's log has the cause, under request id {id}"
    }
    logged = {record.fields["request_id"]: record for record in caplog.records}
    assert "no such user" in logged[id].fields["error"] and not logged[id].exc_info
    assert logged[first.headers["x-request-id"]].exc_info[0] is KeyError
    assert "index 9" in refused and ".py" not in refused


@under_asyncio
async def test_every_default_is_counted():
    store = Store()
    async with serving({"m": af.function(lambda ids: af.recover(store.fetch(ids), 0)).trace(IDS)}) as client:
        assert await outputs(*(predict(client, [id]) for id in (-1, 1, -2))) == [[0], [10], [0]]
        assert await metric(client, "asyncflow_recoveries_total", kernel="fetch", error="KeyError") == 2
        (model,) = (await client.get("/status.json")).json()["models"]
    assert model["kernels"] == [{"name": "fetch", "failures": 3, "defaults": 2}]
    assert list(model["slowest"]["kernels"]) == ["fetch"]


TENANT = contextvars.ContextVar("tenant")


@pytest.mark.parametrize(
    ("wrap", "unwrap", "calls"),
    [(int, int, 2), (lambda n: {"id": n}, lambda d: d["id"], 2), (lambda n: np.array([n, n]), max, 4)],
    ids=["hashable", "a dict", "an array"],
)
@under_asyncio
async def test_requests_share_a_call_only_if_their_context_variables_are_equal(wrap, unwrap, calls):
    seen = []

    @af.op(returns=lambda x: x, loop="asyncio", per_row=True)
    async def whose(x):
        seen.append(len(x))
        return np.full_like(x, unwrap(TENANT.get()))

    async def ask(tenant):
        TENANT.set(wrap(tenant))
        return await predict(client, [0])

    async with serving({"m": af.function(lambda x: whose(x)).trace(IDS)}) as client:
        assert await outputs(*map(ask, [1, 2, 1, 2])) == [[1], [2], [1], [2]]
    assert len(seen) == calls


@under_asyncio
async def test_leaving_the_app_closes_the_connections_of_functions_in_memory():
    events = []

    @contextlib.contextmanager
    def connection():
        events.append("open")
        yield 5
        events.append("close")

    add = af.op(lambda amount, x: x + amount, name="add_on", returns=lambda x: x, needs=connection)
    app = App({"m": af.function(lambda x: add(x)).trace(IDS)})
    for _ in range(2):
        async with app, client_of(app) as client:
            assert events[-1] == "open" and await outputs(predict(client, [1])) == [[6]]
    assert events == ["open", "close"] * 2
