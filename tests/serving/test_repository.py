import asyncio
import os
import shutil
import weakref

import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import asyncflow as af
from asyncflow.backends.cpu.clusters import Cluster
from asyncflow.frontend.interface import Interface
from asyncflow.serving import App
from asyncflow.serving.models import model as models
from asyncflow.serving.models.sources import source_of
from tests.serving.apps import client_of, outputs, predict, serving, under_asyncio, until
from tests.serving.daemons import adder, put
from tests.serving.stores import IDS, Store

QUICKLY = {"poll_interval": 0.01}


@pytest.fixture(autouse=True)
def settle_quickly(monkeypatch):
    monkeypatch.setattr(models, "SETTLE_SECONDS", 0.005)


async def states(client):
    statuses = (await client.get("/v1/models/m")).json().get("model_version_status", [])
    return {int(each["version"]): (each["state"], each["status"]["error_message"]) for each in statuses}


async def until_state(client, number, state, failed=False):
    async def reached():
        found, error = (await states(client)).get(number, (None, ""))
        return (found, bool(error)) == (state, failed)

    await until(reached)


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        (["a.afb"], "a.afb", ["a"]),
        (["a/model.afb", "a/notes.txt"], "a", ["a"]),
        (["a/saved_model.pb"], "a/saved_model.pb", ["a"]),
        (["a/1/model.afb", "a/config.pbtxt"], "a", ["a"]),
        (
            ["r/a/1/model.afb", "r/b.onnx", "r/c/model.tflite", "r/.git/1/x", "r/README.md"],
            "r",
            ["a", "b", "c"],
        ),
        (["r/2024/1/model.afb"], "r", ["2024"]),
    ],
)
def test_what_a_path_holds(tmp_path, files, path, expected):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert [entry.name for entry in source_of(tmp_path / path)()] == expected


@under_asyncio
async def test_the_highest_number_serves_and_removing_it_rolls_back(tmp_path):
    for folder, amount in [(9, 9), ("0010", 10), ("tmp-11", 11)]:
        put(tmp_path, "m", folder, adder(amount))
    async with serving(tmp_path, **QUICKLY) as client:
        assert await outputs(predict(client, [0]), predict(client, [0], "m/versions/9")) == [[10], 404]
        shutil.rmtree(tmp_path / "m" / "0010")
        await until_state(client, 10, "END")
        assert await outputs(predict(client, [0])) == [[9]]


@under_asyncio
async def test_a_half_copied_version_shows_in_the_status_and_is_tried_again_when_it_changes(tmp_path):
    put(tmp_path, "m", 1, adder(1))
    whole = put(tmp_path, ".staging", 2, adder(2)).read_bytes()
    async with serving(tmp_path, **QUICKLY) as client:
        (tmp_path / "m/2").mkdir()
        (tmp_path / "m/2/model.afb").write_bytes(whole[: len(whole) // 2])
        await until_state(client, 2, "END", failed=True)
        assert await outputs(predict(client, [0])) == [[1]]
        index = (await client.post("/v2/repository/index")).json()
        assert [(each["state"], bool(each["reason"])) for each in index] == [
            ("READY", False),
            ("UNAVAILABLE", True),
        ]
        (tmp_path / "m/2/model.afb").write_bytes(whole)
        await until_state(client, 2, "AVAILABLE")
        assert await outputs(predict(client, [0])) == [[2]]


@under_asyncio
async def test_a_broken_version_is_passed_over_at_the_start_and_not_retried_unchanged(tmp_path, caplog):
    put(tmp_path, "m", 1, adder(1))
    put(tmp_path, "m", 2, adder(2)).write_bytes(b"rubbish")
    put(tmp_path, "broken", 1, adder(2)).write_bytes(b"rubbish")
    async with serving(tmp_path, **QUICKLY) as client:
        put(tmp_path, "later", 1, adder(5))

        async def appeared():
            return await outputs(predict(client, [0], "later")) == [[5]]

        await until(appeared)
        assert await outputs(predict(client, [0]), predict(client, [0], "broken")) == [[1], 404]
        assert (await client.get("/v2/health/ready")).status_code == 200
    assert caplog.text.count('failed to load model="m"') == 1


@under_asyncio
async def test_a_version_with_a_missing_kernel_never_takes_traffic(tmp_path):
    put(tmp_path, "m", 1, adder(1))
    text = tmp_path / "m/2/model.aft"
    text.parent.mkdir()
    af.save(text, Store().models["m"])
    text.write_text(text.read_text().replace("fetch", "never_registered"))
    async with serving(tmp_path) as client:
        assert "never_registered" in (await states(client))[2][1]
        assert await outputs(predict(client, [0])) == [[1]]


@under_asyncio
async def test_a_lone_file_is_reloaded_when_replaced_and_outlives_a_bad_copy(tmp_path):
    af.save(file := tmp_path / "m.afb", adder(1))
    async with serving(file, **QUICKLY) as client:
        file.write_bytes(b"")
        await until_state(client, 1, "AVAILABLE", failed=True)
        assert await outputs(predict(client, [0])) == [[1]]
        af.save(file, adder(2))
        await until_state(client, 1, "AVAILABLE")
        assert await outputs(predict(client, [0])) == [[2]]


@under_asyncio
async def test_a_request_finishes_on_its_version_which_is_then_freed(tmp_path, monkeypatch):
    loaded, compile = [], Interface.compile

    def noting(interface):
        loaded.append(weakref.ref(interface._function))
        compile(interface)

    monkeypatch.setattr(Interface, "compile", noting)
    store = Store()
    put(tmp_path, "m", 1, store.models["m"])
    async with serving(tmp_path, **QUICKLY) as client:
        store.gate.clear()
        slow = predict(client, [1])
        await until(lambda: store.calls)
        put(tmp_path, "m", 2, adder(2))
        await until_state(client, 1, "UNLOADING")
        assert await outputs(predict(client, [1])) == [[3]]
        assert loaded[0]() is not None
        store.gate.set()
        assert await outputs(slow) == [[10]]
        await until_state(client, 1, "END")
        assert loaded[0]() is None


@under_asyncio
async def test_removing_a_models_folder_unloads_it_but_losing_the_repository_does_not(tmp_path, caplog):
    put(root := tmp_path / "root", "m", 1, adder(1))
    async with serving(root, **QUICKLY) as client:
        os.rename(root, tmp_path / "away")
        await until(lambda: "not applied" in caplog.text)
        assert await outputs(predict(client, [0])) == [[1]]
        (root / "lost+found").mkdir(parents=True)
        await until(lambda: "holds no model any more" in caplog.text)
        assert await outputs(predict(client, [0])) == [[1]]
        put(root, "other", 1, adder(2))

        async def gone():
            return await outputs(predict(client, [0])) == [404]

        await until(gone)


@pytest.mark.parametrize("kind", ["lookup", "effect", "branch"])
@under_asyncio
async def test_what_a_trial_call_cannot_reach_is_compiled_before_any_request(kind, monkeypatch):
    compiled, build = [], Cluster._compile
    monkeypatch.setattr(Cluster, "_compile", lambda *args: compiled.append(args) or build(*args))
    store, total = Store(), af.Variable(np.int64(0))

    def lookup(x):
        return store.fetch(x * 2) * 2 + 1

    def effect(x):
        total.assign_add(x.sum())
        return x * 40 + 1

    def branch(x):
        return af.cond(x.sum() > 0, lambda y: y * 40 + 1, lambda y: y, x)

    function = af.function({"lookup": lookup, "effect": effect, "branch": branch}[kind]).trace(IDS)
    async with serving({"m": function}) as client:
        before = len(compiled)
        assert await outputs(predict(client, [1, 2])) == [[41, 81]]
        assert len(compiled) == before > 0


@under_asyncio
async def test_warming_up_changes_no_state():
    count = af.Variable(np.int64(0))

    @af.function
    def bump(by):
        count.assign_add(by + 1)
        return count.read()

    async with serving({"m": bump.trace(af.Spec([], "int64"))}) as client:
        assert await outputs(predict(client, 0)) == [1]


@under_asyncio
async def test_the_app_mounts_in_another_and_starts_at_its_first_request():
    app = App({"m": adder(1)}, poll_interval=0)
    async with client_of(Starlette(routes=[Mount("/ml", app)])) as client:
        requests = [client.post("/ml/v1/models/m:predict", json={"inputs": [x]}) for x in (1, 2)]
        assert await outputs(*requests) == [[2], [3]]
        assert "status.js" in (await client.get("/ml/")).text


@under_asyncio
async def test_the_app_follows_its_servers_lifespan():
    app, told, said = App({"m": adder(1)}), asyncio.Queue(), asyncio.Queue()
    before = asyncio.all_tasks()
    lifespan = asyncio.create_task(app({"type": "lifespan"}, told.get, said.put))
    for phase in ("startup", "shutdown"):
        await told.put({"type": f"lifespan.{phase}"})
        assert await said.get() == {"type": f"lifespan.{phase}.complete"}
    await lifespan
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(
    ("served", "settings", "message"),
    [
        ("no/such/folder", {}, "no such file or folder"),
        ({"a/b": adder(1)}, {}, "can't name a model"),
        ({"m": len}, {}, "must be a path"),
        ({}, {"timeout": 0}, "more than 0"),
        ({}, {"token": ""}, "one word"),
    ],
)
def test_mistakes_in_making_an_app(served, settings, message):
    with pytest.raises(af.Error, match=message):
        App(served, **settings)
