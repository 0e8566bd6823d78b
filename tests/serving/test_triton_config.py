"""A model's config.pbtxt, and ensembles."""

import asyncio
import shutil

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

import asyncflow as af
from asyncflow.serving.models.triton_config import config_in
from tests.serving.apps import metric, outputs, predict, serving, under_asyncio
from tests.serving.clocks import on_virtual_clock
from tests.serving.daemons import adder, daemon, put
from tests.serving.stores import IDS, Store

FULL = """
# As Triton's own examples write it.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 8
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NONE dims: [ 3 ] } ]
output [
  { name: "output", data_type: TYPE_FP32, dims: 3, label_filename: "labels.txt" }
]
instance_group [ { count: 2 kind: KIND_CPU gpus: [ 0, 1 ] rate_limiter { resources [ { name: "R" } ] } } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
optimization { execution_accelerators { gpu_execution_accelerator : [ {
  name : "tensorrt" parameters { key: "precision_mode" value: "FP16" } } ] } }
model_warmup [ { name: "zeros" batch_size: 1 inputs: { key: "x" value: { dims: [3] zero_data: true } } } ]
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
metric_tags [ { key: "team" value: "a" } ]
version_policy: { latest: { num_versions: 2 } }
"""


def configure(root, name, text):
    (root / name).mkdir(exist_ok=True)
    (root / name / "config.pbtxt").write_text(text)


def step(model, input, output, version=-1):
    maps = f'input_map {{ key: "x" value: "{input}" }} output_map {{ key: "output" value: "{output}" }}'
    return f'{{ model_name: "{model}" model_version: {version} {maps} }}'


def ensemble(root, name, results, *steps):
    listed = ", ".join(f'{{ name: "{each}" data_type: TYPE_INT64 }}' for each in results)
    head = 'platform: "ensemble" max_batch_size: 8 input [ { name: "in" data_type: TYPE_INT64 } ]'
    configure(root, name, f"{head} output [ {listed} ] ensemble_scheduling {{ step [ {', '.join(steps)} ] }}")


async def error_of(client, model):
    return (await client.get(f"/v1/models/{model}")).json()["model_version_status"][0]["status"][
        "error_message"
    ]


def test_tritons_clients_get_labels_versions_an_ensemble_and_statistics(tmp_path):
    for version in (1, 2, 3):
        put(tmp_path, "m", version, af.function(lambda x: x * 2).trace(af.Spec(["n", 3], "float32")))
    configure(tmp_path, "m", FULL)
    (tmp_path / "m/labels.txt").write_text("cat\r\nžába \r\n\r\n", "utf-8-sig")
    put(tmp_path, "add", 1, adder(7))
    ensemble(tmp_path, "a_chain", ["out"], step("add", "half", "out"), step("add", "in", "half"))
    with daemon(tmp_path) as server:
        assert not server.events("a version failed to load")
        for calls, api in enumerate((tritonclient.http, tritonclient.grpc), 1):
            is_http = api is tritonclient.http
            client = api.InferenceServerClient(f"127.0.0.1:{server.port}" if is_http else server.grpc)
            as_json = {} if is_http else {"as_json": True}
            x = api.InferInput("x", [2, 3], "FP32").set_data_from_numpy(np.float32([[1, 3, 2], [5, 0, 0]]))
            classes = client.infer("m", [x], outputs=[api.InferRequestedOutput("output", class_count=2)])
            assert classes.as_numpy("output")[0].tolist() == ["6.000000:1:žába".encode(), b"4.000000:2"]
            assert client.get_model_metadata("m", **as_json)["versions"] == ["2", "3"]
            config = client.get_model_config("m", **as_json)
            assert config.get("config", config)["max_batch_size"] == 8

            ids = api.InferInput("in", [1], "INT64").set_data_from_numpy(np.array([1]))
            assert client.infer("a_chain", [ids]).as_numpy("out").tolist() == [15]
            assert len(client.get_inference_statistics(**as_json)["model_stats"]) == 4
            (stats,) = client.get_inference_statistics("m", "3", **as_json)["model_stats"]
            assert (int(stats["inference_count"]), int(stats["execution_count"])) == (2 * calls, calls)
            assert int(stats["inference_stats"]["success"]["count"]) == calls
            assert int(stats["batch_stats"][0]["batch_size"]) == 2 and int(stats["last_inference"]) > 10**12
            client.close()
        (warning,) = {tuple(each["parts"]) for each in server.events() if "parts" in each}
        assert warning == ("instance_group", "optimization", "model_warmup")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "sequence_batching { oldest { max_candidate_sequences: 4 } }",
            "sequence_batching can't be honoured",
        ),
        ("sequence_batching { }", "sequence_batching"),
        ('backend: "python"', "the backend 'python'"),
        ('platform: "tensorrt_plan"', "the platform 'tensorrt_plan'"),
        ('input [ { name: "x" allow_ragged_batch: true } ]', "allow_ragged_batch on 'x'"),
        ('batch_input [ { kind: BATCH_ITEM_SHAPE target_name: "n" } ]', "batch_input"),
        ('default_model_filename: "../../x.afb"', "outside the model's folder"),
        ('output { name: "y" label_filename: "/x" }', "outside the model's folder"),
        ('output { name: "y" label_filename: "absent.txt" }', "can't read 'absent.txt'"),
        ("max_batch_size: many", "1:17"),
        ('platform: "ensemble"', "needs steps"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, text, message):
    configure(tmp_path, "m", text)
    assert message in config_in(tmp_path / "m").problem


@on_virtual_clock
async def test_a_config_is_followed_as_it_changes_and_a_broken_one_changes_nothing(tmp_path):
    for version in (1, 2):
        put(tmp_path, "m", version, adder(version))
        af.save(tmp_path / f"m/{version}/other.afb", adder(10 * version))
    configure(tmp_path, "m", "version_policy { specific { versions: [1] } }")
    put(tmp_path, "stateful", 1, adder(1))
    configure(tmp_path, "stateful", "sequence_batching {}")
    async with serving(tmp_path) as client:
        assert await outputs(predict(client, [0]), predict(client, [0], "stateful")) == [[1], 404]
        assert "sequence_batching" in await error_of(client, "stateful")
        for text, expected in [
            ("version_policy { specific", [[1], [1]]),
            ("version_policy { all {} }", [[2], [1]]),
            ('default_model_filename: "other.afb"', [[20], 404]),
        ]:
            configure(tmp_path, "m", text)
            await asyncio.sleep(5)
            assert await outputs(predict(client, [0]), predict(client, [0], "m/versions/1")) == expected
        assert await metric(client, "asyncflow_loads_total", model="m", outcome="ok") == 3


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("max_batch_size: 0", [[1], [2], [3], [4]]),
        ("max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 1000000000 }", [[1, 2], [3, 4]]),
    ],
)
@under_asyncio
async def test_batch_limits_and_the_queue_delay(tmp_path, text, calls):
    store = Store()
    put(tmp_path, "m", 1, store.models["m"])
    configure(tmp_path, "m", text)
    async with serving(tmp_path) as client:
        requests = []
        for id in (1, 2, 3, 4):
            requests.append(predict(client, [id]))
            await asyncio.sleep(0.01)
        await outputs(*requests)
    assert store.calls == calls


@under_asyncio
async def test_reshape_gives_clients_the_configs_shapes(tmp_path):
    put(tmp_path, "m", 1, adder(1))
    tensor = "data_type: TYPE_INT64 dims: [1] reshape: { shape: [] }"
    configure(
        tmp_path,
        "m",
        f'max_batch_size: 4 input {{ name: "x" {tensor} }} output {{ name: "output" {tensor} }}',
    )
    async with serving(tmp_path) as client:
        assert await outputs(predict(client, [[1], [2]]), predict(client, [[5]])) == [[[2], [3]], [[6]]]
        assert await metric(client, "asyncflow_batch_rows_count") == 1


@on_virtual_clock
async def test_an_ensemble_is_rebuilt_when_a_member_changes_unless_it_names_the_version(tmp_path):
    put(tmp_path, "add", 1, adder(1))
    put(tmp_path, "other", 1, adder(1))
    configure(tmp_path, "add", "version_policy { all {} }")
    ensemble(tmp_path, "inner", ["output"], step("add", "in", "output"))
    nested = step("inner", "in", "new").replace('"x"', '"in"')
    ensemble(tmp_path, "a_pair", ["new", "old"], nested, step("add", "in", "old", 1))
    async with serving(tmp_path) as client:
        assert await outputs(*(predict(client, [x], "a_pair") for x in (0, 5))) == [
            {"new": [1], "old": [1]},
            {"new": [6], "old": [6]},
        ]
        assert await metric(client, "asyncflow_batch_rows_count") == 1
        put(tmp_path, "add", 2, adder(2))
        await asyncio.sleep(5)
        assert await outputs(predict(client, [0], "a_pair")) == [{"new": [2], "old": [1]}]
        shutil.rmtree(tmp_path / "add")
        await asyncio.sleep(5)
        assert "no model 'add'" in await error_of(client, "a_pair")
        assert await outputs(predict(client, [0], "a_pair")) == [{"new": [2], "old": [1]}]


@under_asyncio
async def test_independent_steps_overlap_and_each_keeps_its_own_kernel_of_one_name(tmp_path):
    stand_in = af.op(lambda x: x, returns=lambda x: x, name="members_lookup", per_row=True)
    source = """
import asyncio, pathlib, asyncflow as af
@af.op(returns=lambda x: x, loop="asyncio", per_row=True, name="own_lookup")
async def lookup(x):
    pathlib.Path("{root}/.{name}").touch()
    while len(list(pathlib.Path("{root}").glob(".*"))) < 2:
        await asyncio.sleep(0.001)
    return x * {factor}
"""
    for name, factor in (("a", 2), ("b", 3)):
        (folder := tmp_path / name / "1").mkdir(parents=True)
        af.save(file := folder / "model.aft", af.function(lambda x: stand_in(x)).trace(IDS))
        file.write_text(file.read_text().replace("members_lookup", "own_lookup"))
        (folder / "kernels.py").write_text(source.format(root=tmp_path, name=name, factor=factor))
    ensemble(tmp_path, "m", ["p", "q"], step("a", "in", "p"), step("b", "in", "q"))
    async with serving(tmp_path, allow_code=True) as client:
        assert await outputs(predict(client, [1])) == [{"p": [2], "q": [3]}]


@under_asyncio
async def test_an_ensemble_that_does_not_fit_together_says_where(tmp_path):
    put(tmp_path, "add", 1, adder(1))
    put(tmp_path, "floats", 1, af.function(lambda x: x).trace(af.Spec(["n"], "float32")))
    cases = {
        "absent": ([step("nobody", "in", "out")], "no model 'nobody'"),
        "circle": ([step("add", "out", "half"), step("add", "half", "out")], "waits for 'out'"),
        "dtype": ([step("floats", "in", "out")], "step 'floats'"),
        "unmade": ([step("add", "in", "other")], "no step makes the output 'out'"),
        "twice": ([step("add", "in", "out")] * 2, "made twice"),
        "hen": ([step("egg", "in", "out")], "model 'egg' has no version"),
        "egg": ([step("hen", "in", "out")], "model 'hen' has no version"),
    }
    for name, (steps, _) in cases.items():
        ensemble(tmp_path, name, ["out"], *steps)
    async with serving(tmp_path) as client:
        for name, (_, message) in cases.items():
            assert message in await error_of(client, name)
