"""The real tritonclient, with its default settings, against a real daemon."""

import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import asyncflow as af
from tests.serving.apps import serving, under_asyncio
from tests.serving.daemons import PATIENCE, adder, daemon, eventually, put
from tests.serving.kernels import naps
from tests.serving.samples import COMMON_DTYPES, sample

A = np.array([[1, 5, 2], [9, 0, 4]], "float32")


class Triton:
    def __init__(self, api, server):
        self.api, self.is_http = api, api is tritonclient.http
        self.client = api.InferenceServerClient(f"127.0.0.1:{server.port}" if self.is_http else server.grpc)

    def inputs(self, arrays, **options):
        inputs = []
        for name, array in arrays.items():
            datatype = "BF16" if array.dtype.name == "bfloat16" else np_to_triton_dtype(array.dtype)
            inputs.append(self.api.InferInput(name, list(array.shape), datatype))
            inputs[-1].set_data_from_numpy(array, **options)
        return inputs

    def infer(self, model, arrays, **options):
        return self.client.infer(model, self.inputs(arrays), **options)

    def json(self, call, *args):
        return getattr(self.client, call)(*args, **({} if self.is_http else {"as_json": True}))


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def triton(request, server):
    triton = Triton(request.param, server)
    with triton.client:
        yield triton


@pytest.mark.parametrize("dtype", COMMON_DTYPES)
def test_every_datatype_arrives_and_returns_exactly(triton, dtype):
    result = triton.infer(dtype, {"x": sample(dtype)}).as_numpy("output")
    assert result.dtype == sample(dtype).dtype
    assert result.tolist() == sample(dtype)[:, ::-1].tolist()


def test_bytes_need_not_be_text(triton):
    given = np.array([[b"\xff\xfe", b"\0"]], object)
    assert triton.infer("string", {"x": given}).as_numpy("output").tolist() == [[b"\0", b"\xff\xfe"]]


@pytest.mark.parametrize("dtype", ["float32", "string"])
def test_a_request_may_have_no_rows(triton, dtype):
    assert triton.infer(dtype, {"x": sample(dtype)[:0]}).as_numpy("output").shape == (0, 2)


def test_health_and_metadata(triton):
    client = triton.client
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("add") and client.is_model_ready("add", "7")
    assert not client.is_model_ready("add", "1") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in triton.json("get_server_metadata")["extensions"]
    metadata = triton.json("get_model_metadata", "pair")
    assert metadata["versions"] == ["1"]
    described = [(each["name"], each["datatype"], [*map(int, each["shape"])]) for each in metadata["outputs"]]
    assert described == [("sum", "FP32", [-1, 3]), ("top", "FP32", [-1])]


def test_the_config_leaves_the_rows_out_of_a_batched_models_dims(triton):
    config = triton.json("get_model_config", "string")
    config = config.get("config", config)
    (input,) = config["input"]
    assert (config["max_batch_size"], input["data_type"], [*map(int, input["dims"])]) == (
        256,
        "TYPE_STRING",
        [2],
    )


def test_only_the_outputs_asked_for_come_back_with_the_id(triton):
    wanted = [triton.api.InferRequestedOutput("top")]
    result = triton.infer(
        "pair", {"b": A, "a": A}, outputs=wanted, request_id="r1", model_version="1", priority=2
    )
    reply = result.get_response() if triton.is_http else result.get_response(as_json=True)
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("r1", "pair", "1")
    assert result.as_numpy("top").tolist() == [5, 9] and result.as_numpy("sum") is None


def test_a_parameter_chooses_the_signature(triton):
    result = triton.infer("pair", {"x": np.array([1])}, parameters={"signature_name": "other"})
    assert result.as_numpy("output").tolist() == [2]


def test_classification_gives_each_rows_largest_values(triton):
    wanted = [triton.api.InferRequestedOutput("sum", class_count=2)]
    result = triton.infer("pair", {"a": A, "b": A}, outputs=wanted).as_numpy("sum")
    assert result.tolist() == [[b"10.000000:1", b"4.000000:2"], [b"18.000000:0", b"8.000000:2"]]


def test_classification_of_one_score_a_row_keeps_the_rows(triton):
    wanted = [triton.api.InferRequestedOutput("top", class_count=3)]
    result = triton.infer("pair", {"a": A, "b": A}, outputs=wanted).as_numpy("top")
    assert result.tolist() == [[b"5.000000:0"], [b"9.000000:0"]]


@under_asyncio
async def test_classification_ranks_the_whole_output_of_a_model_that_does_not_batch():
    input = {"name": "x", "datatype": "INT32", "shape": [2, 2], "data": [1, 4, 3, 2]}
    body = {"inputs": [input], "outputs": [{"name": "output", "parameters": {"classification": 2}}]}
    async with serving({"m": af.function(lambda x: x + 1).trace(af.Spec([2, 2], "int32"))}) as client:
        (output,) = (await client.post("/v2/models/m/infer", json=body)).json()["outputs"]
    assert (output["shape"], output["data"]) == ([2], ["5:1", "4:2"])


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, algorithm):
    names = ["request_compression_algorithm", "response_compression_algorithm"]
    options = dict.fromkeys(names if triton.is_http else ["compression_algorithm"], algorithm)
    x = np.arange(20_000)
    np.testing.assert_array_equal(triton.infer("add", {"x": x}, **options).as_numpy("output"), x + 7)


@pytest.mark.parametrize(
    ("model", "arrays", "statuses", "message"),
    [
        ("absent", {"x": A}, ("404", "NOT_FOUND"), "no model 'absent'"),
        ("pair", {"a": A}, ("400", "INVALID_ARGUMENT"), "'b' is missing"),
        ("pair", {"a": A, "b": A[:1]}, ("400", "INVALID_ARGUMENT"), "n = 2"),
        ("add", {"x": A[0]}, ("400", "INVALID_ARGUMENT"), r"should be int64\[n\], not float32\[3\]"),
        ("nap", {"seconds": -A[0]}, ("500", "INTERNAL"), "serving_nap failed"),
    ],
)
def test_errors_have_a_status_and_a_reason(triton, model, arrays, statuses, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        triton.infer(model, arrays)
    assert caught.value.status().removeprefix("StatusCode.") == statuses[not triton.is_http]
    assert "Traceback" not in caught.value.message()


def test_the_timeout_parameter_is_in_microseconds_and_cancels_the_work(triton, server):
    before = naps(server)
    with pytest.raises(InferenceServerException, match="deadline"):
        triton.infer("nap", {"seconds": np.array([1000], "float32")}, timeout=300_000)
    eventually(lambda: (naps(server) - before).tolist() == [1, 1])


def test_a_grpc_deadline_cancels_the_work(server):
    before, triton = naps(server), Triton(tritonclient.grpc, server)
    assert triton.client.is_server_live()
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        triton.infer("nap", {"seconds": np.array([1000], "float32")}, client_timeout=0.5)
    eventually(lambda: (naps(server) - before).tolist() == [1, 1])


def test_the_index_is_open_but_loading_is_not(triton):
    index = triton.json("get_model_repository_index")
    entries = [
        (each["name"], each["version"], each["state"])
        for each in (index if triton.is_http else index["models"])
    ]
    assert ("add", "7", "READY") in entries
    for call in (triton.client.load_model, triton.client.unload_model):
        with pytest.raises(InferenceServerException, match="--allow-model-control"):
            call("add")


def test_models_load_and_unload_when_that_is_allowed(tmp_path):
    put(tmp_path, "m", 1, adder(1))
    with daemon(tmp_path, "--allow-model-control", "--poll-interval", 0) as server:
        for version, api in enumerate((tritonclient.http, tritonclient.grpc), 2):
            triton = Triton(api, server)
            triton.client.unload_model("m")
            assert not triton.client.is_model_ready("m")
            put(tmp_path, "m", version, adder(version))
            triton.client.load_model("m")
            assert triton.infer("m", {"x": np.array([0])}).as_numpy("output").tolist() == [version]
            with pytest.raises(InferenceServerException, match="can't carry a config or files"):
                triton.client.load_model("m", config="{}", files={"file:1/model.afb": b"x"})
            with pytest.raises(InferenceServerException, match="no model"):
                triton.client.load_model("..")
        put(tmp_path, "m", 4, adder(4)).write_bytes(b"broken")
        with pytest.raises(InferenceServerException, match="version 4 of model 'm' failed to load"):
            triton.client.load_model("m")
        assert server.predict("m", [0]) == [3]


@pytest.mark.parametrize("dtype", [name for name in COMMON_DTYPES if name != "bfloat16"])
def test_json_tensors_over_http(server, dtype):
    triton = Triton(tritonclient.http, server)
    wanted = [triton.api.InferRequestedOutput("output", binary_data=False)]
    result = triton.client.infer(
        dtype, triton.inputs({"x": sample(dtype)}, binary_data=False), outputs=wanted
    )
    expected = sample(dtype)[:, ::-1].tolist()
    if dtype == "string":
        expected = [[item.decode() for item in row] for row in expected]
    assert result.as_numpy("output").tolist() == expected


def test_a_stream_outlives_a_bad_request(server):
    triton, replies = Triton(tritonclient.grpc, server), queue.Queue()
    with triton.client:
        triton.client.start_stream(lambda result, error: replies.put(error or result))
        for model in ("absent", "add"):
            triton.client.async_stream_infer(model, triton.inputs({"x": np.array([1])}))
        assert "no model 'absent'" in str(replies.get(timeout=PATIENCE))
        assert replies.get(timeout=PATIENCE).as_numpy("output").tolist() == [8]


@pytest.mark.parametrize(
    ("model", "datatype", "contents", "expected"),
    [
        ("int8", "INT8", {"int_contents": [1, -2]}, b"\xfe\x01"),
        ("uint16", "UINT16", {"uint_contents": [1, 2]}, b"\x02\0\x01\0"),
        ("bool", "BOOL", {"bool_contents": [True, False]}, b"\0\x01"),
        ("string", "BYTES", {"bytes_contents": [b"a", b""]}, b"\0\0\0\0\x01\0\0\0a"),
        ("int8", "INT8", {"int_contents": [1, 200]}, "out of range for int8"),
        ("int8", "INT8", {"int64_contents": [1, 2]}, "has 0 elements"),
        ("float16", "FP16", {"fp32_contents": [1, 2]}, "raw_input_contents"),
    ],
)
def test_typed_grpc_contents(server, model, datatype, contents, expected):
    input = {"name": "x", "datatype": datatype, "shape": [1, 2], "contents": contents}
    request = service_pb2.ModelInferRequest(model_name=model, inputs=[input])
    with grpc.insecure_channel(server.grpc) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        if isinstance(expected, bytes):
            assert infer(request).raw_output_contents == [expected]
        else:
            with pytest.raises(grpc.RpcError, match=expected):
                infer(request)
