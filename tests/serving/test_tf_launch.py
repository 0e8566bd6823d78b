"""TF Serving's flags, config files and warm-up records."""

import grpc
import numpy as np
import pytest

import asyncflow as af
from asyncflow.serving.tf_serving import config
from asyncflow.serving.tf_serving.messages import messages
from tests.serving import example_models
from tests.serving.apps import outputs, predict, serving, under_asyncio
from tests.serving.daemons import adder, daemon, eventually, put
from tests.serving.stores import Store
from tests.serving.tf_stubs import call, predict_request, record

CONFIG = """
# Both quote styles, and the optional colon.
model_config_list: {{
  config {{
    name: 'm'
    base_path: "{base}"
    model_platform: "tensorflow"
    model_version_policy {{ {policy} }}
    version_labels {{ key: "stable" value: {stable} }}
  }}
}}
"""
BATCHING = """
max_batch_size { value: 4 }
batch_timeout_micros { value: 1500 }
max_enqueued_batches { value: 100 }
num_batch_threads { value: 3 }
allowed_batch_sizes: [2, 4]
pad_variable_length_inputs: true
"""


def test_a_launch_script_runs_unchanged(tmp_path):
    put(tmp_path, "base", 3, {"serving_default": adder(3), **example_models.example_signatures()})
    (tmp_path / "batching").write_text(BATCHING)
    (tmp_path / "monitoring").write_text(
        'prometheus_config { enable: true path: "/monitoring/prometheus/metrics" }'
    )
    flags = f"""--model_name=m --model_base_path={tmp_path}/base --enable_batching --model_config_file=
        --batching_parameters_file={tmp_path}/batching --monitoring_config_file {tmp_path}/monitoring
        --tensorflow_intra_op_parallelism=2 --flush_filesystem_caches=false --rest_api_timeout_in_ms=60000"""
    with daemon(*flags.split(), "--ops", example_models.__file__) as server:
        assert server.predict("m/versions/3", [*range(6)]) == [*range(3, 9)]
        metrics = server.http.get("/monitoring/prometheus/metrics").text
        assert 'asyncflow_batch_rows_count{model="m"} 2.0' in metrics
        assert (
            ':tensorflow:serving:request_count{model_name="m",protocol="tf-rest",status="OK"} 1.0' in metrics
        )
        warned = [event["flag"] for event in server.events("this TF Serving flag has no effect here")]
        assert warned == ["--flush_filesystem_caches", "--tensorflow_intra_op_parallelism"]

        request = messages.MultiInferenceRequest()
        request.input.example_list.examples.add().features.feature["age"].int64_list.value.append(4)
        for name in ("classify", "regress"):
            spec = {"name": "m", "signature_name": name}
            request.tasks.add(model_spec=spec, method_name=f"tensorflow/serving/{name}")
        classified, regressed = call(server, "MultiInference", request).results
        assert classified.classification_result.classifications[0].classes[0].score == 4
        assert regressed.regression_result.regressions[0].value == 4


def test_labels_move_with_the_config_but_never_to_a_missing_version(tmp_path):
    for version in (1, 2, 3):
        put(tmp_path, "base", version, adder(version))
    file, base = tmp_path / "models.config", tmp_path / "base"
    file.write_text(CONFIG.format(base=base, policy="specific { versions: 1 versions: 2 }", stable=1))
    flags = f"--model_config_file={file}", "--model_config_file_poll_wait_seconds=1", "--poll-interval=0.05"
    with daemon(*flags, "--allow-model-control") as server:
        assert [server.predict(model, [0]) for model in ("m", "m/labels/stable")] == [[2], [1]]

        file.write_text(CONFIG.format(base=base, policy="latest { num_versions: 1 }", stable=9))
        eventually(
            lambda: any("version 9" in each["error"] for each in server.events("a change was not applied"))
        )
        assert [server.predict(model, [0]) for model in ("m", "m/labels/stable")] == [[3], [1]]

        model = {"name": "m", "base_path": str(base), "model_version_policy": {"all": {}}}
        models = {"config": [model | {"version_labels": {"stable": 2}}]}
        reload = messages.ReloadConfigRequest(config={"model_config_list": models})
        assert call(server, "HandleReloadConfigRequest", reload).status.error_code == 0
        reply = call(server, "Predict", predict_request("m", {"x": np.array([0])}, version_label="stable"))
        assert reply.outputs["output"].int64_val == [2]

        put(tmp_path, "secret", 1, adder(0))
        reload.config.model_config_list.config[0].base_path = f"{base}/../secret"
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            call(server, "HandleReloadConfigRequest", reload)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_config_files_as_editors_save_them(tmp_path, encoding, newline):
    (file := tmp_path / "config").write_text(
        CONFIG.format(base="/m", policy="all {}", stable=1), encoding, newline=newline
    )
    (entry,) = config.ModelConfigFile(file, 0)()
    assert (entry.name, entry.policy.latest, entry.labels) == ("m", None, {"stable": 1})


def test_a_specific_version_that_is_absent_only_warns(tmp_path, caplog):
    put(tmp_path, "base", 1, adder(1))
    policy = "specific { versions: [1, 5] }"
    (file := tmp_path / "config").write_text(CONFIG.format(base=tmp_path / "base", policy=policy, stable=1))
    (entry,) = config.ModelConfigFile(file, 0)()
    assert entry.policy.only == {1, 5} and "versions=[5]" in caplog.text


def test_batching_parameters_become_settings(tmp_path):
    (tmp_path / "batching").write_text(BATCHING)
    expected = {"max_batch_size": 4, "batch_wait": 0.0015, "concurrency": 3, "max_queued_rows": 400}
    assert config.batching_settings(tmp_path / "batching") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected model_config_list"),
        ("model_config_list {\n config { nam: 'm' } }", '2:11.*no field named "nam"'),
        ("model_config_list { config { name: 'm' base_path: 'm' } }", "must be absolute"),
        ("model_config_list { config { name: 'm' base_path: 'nowhere://m' } }", "Protocol not known"),
        ("model_config_list { config { base_path: '/m' } }", "can't name a model"),
        ("model_config_list {" + "config { name: 'm' base_path: '/m' }" * 2 + "}", "listed twice"),
    ],
)
def test_mistakes_in_a_model_config(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(af.Error, match=message):
        config.ModelConfigFile(tmp_path / "config", 0)()


def warmup(ids):
    log = messages.PredictionLog(predict_log={"request": predict_request("any", {"ids": np.array(ids)})})
    return record(log.SerializeToString())


def put_with_warmup(folder, version, store, data):
    extra = put(folder, "m", version, store.models["m"]).with_name("assets.extra")
    extra.mkdir()
    (extra / "tf_serving_warmup_requests").write_bytes(data)


@pytest.mark.parametrize("rounds", [0, 1, 2])
@under_asyncio
async def test_warmup_records_are_replayed_before_any_request(tmp_path, rounds):
    put_with_warmup(tmp_path, 1, store := Store(), warmup([1]) + warmup([2, 3]))
    async with serving(tmp_path, warmup_rounds=rounds):
        assert store.calls == [[1]] * rounds + [[2, 3]] * rounds


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (warmup([1])[:-1], "record 1 is damaged"),
        (warmup([1]) + warmup([2]).replace(b"any", b"one"), "record 2 is damaged"),
        (record(b"\xff"), "not a PredictionLog"),
        (record(b""), "not a predict"),
        (warmup([-1]), "record 1 failed: kernel fetch failed"),
        (record(b"") * 1001, "at most 1000"),
    ],
    ids=["cut short", "altered", "not a log", "empty", "fails", "too many"],
)
@under_asyncio
async def test_a_bad_warmup_file_fails_the_load(tmp_path, data, message):
    put(tmp_path, "m", 1, adder(1))
    put_with_warmup(tmp_path, 2, Store(), data)
    async with serving(tmp_path) as client:
        failed, _ = (await client.get("/v1/models/m")).json()["model_version_status"]
        assert message in failed["status"]["error_message"]
        assert await outputs(predict(client, [0])) == [[1]]
