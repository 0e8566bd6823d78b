"""A repository that outlasts failed loads, touched files and slow neighbours."""

import asyncio
import os
import shutil

import numpy as np
import onnx
import onnx.parser
import pytest

import asyncflow as af
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.serving.models import compiling, files
from tests.serving.apps import metric, outputs, predict, serving, under_asyncio
from tests.serving.clocks import on_virtual_clock
from tests.serving.daemons import adder, counter, put


def save_onnx(path, value, location):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (int64[n] i) => (float[n] y) { y = Gather(w, i) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(500, value, "float32"), "w"))
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location)


@pytest.mark.parametrize("poll_interval", [1, 0])
@on_virtual_clock
async def test_a_failed_load_is_tried_again_ever_more_slowly(tmp_path, monkeypatch, caplog, poll_interval):
    loop, tries, load = asyncio.get_running_loop(), [], af.load

    def short_of_memory(path):
        if path.parent.name == "2":
            tries.append(loop.time())
            if len(tries) < 10:
                raise MemoryError
        return load(path)

    monkeypatch.setattr(af, "load", short_of_memory)
    put(tmp_path, "m", 1, adder(1))
    put(tmp_path, "m", 2, adder(2))
    async with serving(tmp_path, poll_interval=poll_interval) as client:
        await asyncio.sleep(200)
        assert await outputs(predict(client, [0])) == [[1]]
        await asyncio.sleep(100)
        assert await outputs(predict(client, [0])) == [[2]]
    np.testing.assert_allclose(np.diff(tries), [1, 2, 4, 8, 16, 32, 60, 60, 60], atol=1)
    assert caplog.text.count("a version failed to load") == 1


@on_virtual_clock
async def test_only_a_change_of_contents_reloads_a_version(tmp_path):
    file = put(tmp_path, "m", 1, counter())
    async with serving(tmp_path) as client:
        assert await outputs(predict(client, [0])) == [[1]]
        os.utime(file, (1, 1))
        file.chmod(0o600)
        os.replace(shutil.copy(file, tmp_path / ".copy"), file)
        file.with_name("_SUCCESS").touch()
        await asyncio.sleep(5)
        assert await outputs(predict(client, [0])) == [[2]]
        af.save(file, adder(100))
        os.utime(file, (1, 1))
        await asyncio.sleep(5)
        assert await outputs(predict(client, [0])) == [[100]]
        assert await metric(client, "asyncflow_loads_total") == 2


@pytest.mark.parametrize("model", ["m.onnx", "m/model.onnx", "m/1/model.onnx", "m/1/model.onnx/model.onnx"])
def test_an_onnx_models_weights_are_watched_whatever_their_name(tmp_path, model, monkeypatch):
    monkeypatch.setattr("asyncflow.importers.common.files._BLOCK_BYTES", 7)
    location = f"parts/{'long' * 40}.bin"
    save_onnx(tmp_path / model, 1, location)
    (tmp_path / model).with_name("server.log").touch()
    watched = files.survey(tmp_path / model.replace("/model.onnx", ""), "", with_code=False).needed
    assert set(watched) == {str(tmp_path / model), str((tmp_path / model).parent / location)}


@on_virtual_clock
async def test_new_weights_are_converted_in_a_child_process_and_served(tmp_path, monkeypatch):
    save_onnx(tmp_path / "m/1/model.onnx/model.onnx", 1, "weights.bin")
    async with serving(tmp_path) as client:
        assert await outputs(predict(client, [0])) == [[1]]
        monkeypatch.setattr("asyncflow.importers.onnx.read", None)
        (tmp_path / "m/1/model.onnx/weights.bin").write_bytes(np.full(500, 2, "float32").tobytes())
        await asyncio.sleep(5)
        assert await outputs(predict(client, [0])) == [[2]]
        assert (await client.get("/v2/models/m")).json()["platform"] == "onnx_onnxv1"


def test_a_child_compiles_around_kernels_that_it_does_not_have(tmp_path):
    @af.op(returns=lambda x: x, per_row=True, name="nowhere_defined")
    async def lookup(x):
        return x

    function = af.function(lambda x: np.tanh(lookup(x)) * np.exp(x) - x**5)
    af.save(file := tmp_path / "m.aft", function.trace(af.Spec(["n", 13], "float64")))
    file.write_text(file.read_text().replace("nowhere_defined", "nowhere_at_all"))
    before = compiler.counts.loaded
    assert compiling.precompile(af.load, file, converts=False) is None
    assert compiler.counts.loaded > before


@under_asyncio
async def test_an_input_with_an_initialiser_is_used_when_a_request_gives_it(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 21]>
        g (float[n] price, float[1] off) => (float[n] total)
        <float[1] off = {1}> { total = Sub(price, off) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    async with serving(tmp_path) as client:
        bodies = [{"price": [10], "off": [4]}, {"price": [10]}, [10], {"price": [10], "of": [4]}]
        assert await outputs(*(predict(client, body) for body in bodies)) == [[6], [9], [9], 400]
        given = [{"name": n, "shape": [1], "datatype": "FP32", "data": [x]} for n, (x,) in bodies[0].items()]
        reply = await client.post("/v2/models/m/infer", json={"inputs": given})
        assert reply.json()["outputs"][0]["data"] == [6]


@under_asyncio
async def test_a_slow_load_holds_no_other_model_back(tmp_path):
    gate = asyncio.Event()

    class Connection:
        async def __aenter__(self):
            await gate.wait()

        async def __aexit__(self, *_):
            pass

    @af.op(returns=lambda x: x, needs=Connection, loop="asyncio")
    async def behind_a_gate(_, x):
        return x

    async def answers(model):
        return await outputs(predict(client, [0], model))

    async def until_answers(model, expected):
        while await answers(model) != [expected]:
            await asyncio.sleep(0.002)

    async with serving(tmp_path, poll_interval=0.01) as client:
        put(tmp_path, "a", 1, af.function(lambda x: behind_a_gate(x)).trace(af.Spec(["n"], "int64")))
        await until_answers("a", 503)
        put(tmp_path, "b", 1, adder(2))
        await until_answers("b", [2])
        assert (await client.get("/v2/models/a/ready")).status_code == 400
        gate.set()
        await until_answers("a", [0])
