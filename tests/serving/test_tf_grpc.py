import grpc
import numpy as np
import pytest

from asyncflow.protos.tensorflow import array_of
from asyncflow.serving.tf_serving.messages import messages
from tests.serving.samples import ALL_DTYPES, sample
from tests.serving.tf_stubs import call, predict_request

A = np.ones((1, 3), "float32")


def tensor(dtype, shape, **values):
    return {"x": {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **values}}


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_every_dtype_returns_exactly_in_a_typed_list(server, dtype):
    output = call(server, "Predict", predict_request(dtype, {"x": sample(dtype)})).outputs["output"]
    assert not output.tensor_content and array_of(output).dtype == sample(dtype).dtype
    assert array_of(output).tolist() == sample(dtype)[:, ::-1].tolist()


def test_the_reply_names_the_version_and_signature_used_and_obeys_the_filter(server):
    request = predict_request("pair", {"a": A, "b": A})
    request.output_filter.append("top")
    reply = call(server, "Predict", request)
    assert list(reply.outputs) == ["top"]
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (1, "serving_default")


@pytest.mark.parametrize(("values", "expected"), [([1], [8, 8, 8]), ([1, 2], [8, 9, 9])])
def test_a_short_list_repeats_its_last_value(server, values, expected):
    request = messages.PredictRequest(
        model_spec={"name": "add"}, inputs=tensor("DT_INT64", [3], int64_val=values)
    )
    assert call(server, "Predict", request).outputs["output"].int64_val == expected


@pytest.mark.parametrize(
    ("spec", "fields", "code"),
    [
        ({}, {}, "INVALID_ARGUMENT"),
        ({"name": "absent"}, {}, "NOT_FOUND"),
        ({"name": "add", "version": {"value": 0}}, {}, "NOT_FOUND"),
        ({"name": "add", "version_label": "new"}, {}, "INVALID_ARGUMENT"),
        ({"name": "add", "signature_name": "x"}, {}, "FAILED_PRECONDITION"),
        ({"name": "add"}, {}, "INVALID_ARGUMENT"),
        ({"name": "add"}, {"inputs": tensor("DT_INT32", [1])}, "INVALID_ARGUMENT"),
        ({"name": "add"}, {"inputs": tensor("DT_RESOURCE", [1])}, "INVALID_ARGUMENT"),
        ({"name": "add"}, {"inputs": tensor("DT_INT64", [2], tensor_content=b"x")}, "INVALID_ARGUMENT"),
        ({"name": "add"}, {"inputs": tensor("DT_INT64", [1]), "output_filter": ["y"]}, "INVALID_ARGUMENT"),
        (
            {"name": "add"},
            {"inputs": tensor("DT_INT64", [1]), "output_filter": ["output"] * 2},
            "INVALID_ARGUMENT",
        ),
        ({"name": "int8"}, {"inputs": tensor("DT_INT8", [1, 2], int_val=[300])}, "INVALID_ARGUMENT"),
        ({"name": "add"}, {"inputs": tensor("DT_INT64", [2**40], int64_val=[1, 2])}, "RESOURCE_EXHAUSTED"),
        (
            {"name": "string"},
            {"inputs": tensor("DT_STRING", [10**6, 2], string_val=[b"x" * 999])},
            "RESOURCE_EXHAUSTED",
        ),
    ],
)
def test_errors_have_tf_servings_codes(server, spec, fields, code):
    with pytest.raises(grpc.RpcError) as caught:
        call(server, "Predict", messages.PredictRequest(model_spec=spec, **fields))
    assert caught.value.code().name == code


def test_metadata_and_status(server):
    request = messages.GetModelMetadataRequest(model_spec={"name": "pair"})
    with pytest.raises(grpc.RpcError, match="signature_def"):
        call(server, "GetModelMetadata", request)
    request.metadata_field.append("signature_def")
    packed = call(server, "GetModelMetadata", request).metadata["signature_def"]
    assert set(messages.SignatureDefMap.FromString(packed.value).signature_def) == {
        "serving_default",
        "other",
    }
    reply = call(server, "GetModelStatus", messages.GetModelStatusRequest(model_spec={"name": "add"}))
    assert [(each.version, each.state) for each in reply.model_version_status] == [(7, 30)]


def test_a_config_reload_is_refused_by_default(server):
    with pytest.raises(grpc.RpcError, match="--allow-model-control"):
        call(
            server,
            "HandleReloadConfigRequest",
            messages.ReloadConfigRequest(config={"model_config_list": {}}),
        )
