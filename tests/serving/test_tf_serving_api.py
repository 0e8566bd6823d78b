"""The real tensorflow-serving-api stubs, and TensorFlow's own tensor conversions, against a real daemon."""

import json
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from tests.serving.daemons import daemon
from tests.serving.samples import ALL_DTYPES, sample

pytestmark = pytest.mark.tensorflow

EXAMPLE = Path(__file__).parents[2] / "examples" / "from_tf_serving"
RECORDED = json.loads((EXAMPLE / "answers.json").read_text())


@pytest.fixture(scope="module")
def api():
    import tensorflow as tf
    from tensorflow_serving.apis import (
        classification_pb2,
        get_model_metadata_pb2,
        get_model_status_pb2,
        inference_pb2,
        model_management_pb2,
        model_service_pb2_grpc,
        predict_pb2,
        prediction_service_pb2_grpc,
        regression_pb2,
    )

    def predictions(server):
        return prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(server.grpc))

    def predict(server, model, tensors, **spec):
        request = predict_pb2.PredictRequest(model_spec={"name": model, **spec}, inputs=tensors)
        return predictions(server).Predict(request)

    return SimpleNamespace(
        tf=tf,
        predict=predict,
        predictions=predictions,
        models=lambda server: model_service_pb2_grpc.ModelServiceStub(grpc.insecure_channel(server.grpc)),
        Classify=classification_pb2.ClassificationRequest,
        Regress=regression_pb2.RegressionRequest,
        MultiInference=inference_pb2.MultiInferenceRequest,
        Metadata=get_model_metadata_pb2.GetModelMetadataRequest,
        SignatureDefMap=get_model_metadata_pb2.SignatureDefMap,
        Status=get_model_status_pb2.GetModelStatusRequest,
        Reload=model_management_pb2.ReloadConfigRequest,
    )


@pytest.fixture(scope="module")
def parcels():
    flags = "--model_name=parcels", f"--model_base_path={EXAMPLE / 'parcels'}", "--allow-model-control"
    with daemon(*flags, "--enable_serialization_as_tensor_content") as running:
        yield running


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype_arrives_and_returns_exactly(api, server, dtype):
    given = sample(dtype)
    # An array goes as raw bytes, and one element with a shape as a typed list.
    for tensor, expected in [
        (api.tf.make_tensor_proto(given), given[:, ::-1]),
        (api.tf.make_tensor_proto(given[:1, 1], shape=[2, 2]), np.broadcast_to(given[:1, 1], (2, 2))),
    ]:
        result = api.tf.make_ndarray(api.predict(server, dtype, {"x": tensor}).outputs["output"])
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


def test_errors_and_the_spec_in_the_reply(api, server):
    one = {"x": api.tf.make_tensor_proto(np.array([1]))}
    spec = api.predict(server, "pair", one, signature_name="other").model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("pair", 1, "other")
    for model, code in [("absent", "NOT_FOUND"), ("pair", "INVALID_ARGUMENT")]:
        with pytest.raises(grpc.RpcError) as caught:
            api.predict(server, model, one)
        assert caught.value.code().name == code


def test_the_metadata_is_the_saved_models_own(api, parcels):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    request = api.Metadata(model_spec={"name": "parcels"}, metadata_field=["signature_def"])
    served = api.SignatureDefMap()
    assert api.predictions(parcels).GetModelMetadata(request).metadata["signature_def"].Unpack(served)
    (saved,) = SavedModel.FromString((EXAMPLE / "parcels/2/saved_model.pb").read_bytes()).meta_graphs
    for name in ("serving_default", "regress"):
        assert served.signature_def[name] == saved.signature_def[name]


def test_regress_and_multi_inference_parse_real_examples(api, parcels):
    request = api.Regress(model_spec={"name": "parcels", "signature_name": "regress"})
    for parcel in RECORDED["parcels"]:
        features = request.input.example_list.examples.add().features.feature
        for name, value in zip(("km", "kg", "hour"), parcel):
            features[name].float_list.value.append(value)
    result = api.predictions(parcels).Regress(request).result
    np.testing.assert_allclose([each.value for each in result.regressions], RECORDED["late"]["2"], atol=1e-5)
    task = {"model_spec": request.model_spec, "method_name": "tensorflow/serving/regress"}
    reply = api.predictions(parcels).MultiInference(api.MultiInference(tasks=[task], input=request.input))
    assert reply.results[0].regression_result == result


def test_classify(api, tmp_path):
    tf = api.tf

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "inputs")])
    def classify(inputs):
        features = {"tag": tf.io.FixedLenFeature([1], tf.string), "p": tf.io.FixedLenFeature([1], tf.float32)}
        parsed = tf.io.parse_example(inputs, features)
        return {"classes": parsed["tag"], "scores": parsed["p"] * 2}

    tf.saved_model.save(tf.Module(), str(tmp_path / "m"), classify)
    request = api.Classify(model_spec={"name": "m"})
    given = request.input.example_list_with_context
    given.context.features.feature["p"].float_list.value.append(0.25)
    given.examples.add().features.feature["tag"].bytes_list.value.append("é".encode())
    with daemon(tmp_path / "m") as server:
        ((found,),) = (
            row.classes for row in api.predictions(server).Classify(request).result.classifications
        )
    assert (found.label, found.score) == ("é", 0.5)


def test_a_reload_adds_a_version_and_a_label(api, parcels):
    model = {"name": "parcels", "base_path": str(EXAMPLE / "parcels"), "model_platform": "tensorflow"}
    model |= {"model_version_policy": {"specific": {"versions": [1, 2]}}, "version_labels": {"old": 1}}
    reload = api.Reload(config={"model_config_list": {"config": [model]}})
    assert api.models(parcels).HandleReloadConfigRequest(reload).status.error_code == 0
    statuses = api.models(parcels).GetModelStatus(api.Status(model_spec={"name": "parcels"}))
    found = [(each.version, each.state == each.AVAILABLE) for each in statuses.model_version_status]
    assert found == [(2, True), (1, True)]

    tensors = {"parcel": api.tf.make_tensor_proto(RECORDED["parcels"])}
    late = api.predict(parcels, "parcels", tensors, version_label="old").outputs["late"]
    assert late.tensor_content
    np.testing.assert_allclose(api.tf.make_ndarray(late).ravel(), RECORDED["late"]["1"], atol=1e-5)
