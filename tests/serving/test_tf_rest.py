"""TF Serving's REST protocol, in plain HTTP, against a real daemon."""

import gzip
import json
import math

import numpy as np
import pytest

import asyncflow as af
from tests.serving.apps import serving, under_asyncio
from tests.serving.example_models import example_signatures
from tests.serving.samples import COMMON_DTYPES, sample


def post(server, model, body, **options):
    return server.http.post(f"/v1/models/{model}:predict", content=body, **options)


@pytest.mark.parametrize("dtype", COMMON_DTYPES)
@pytest.mark.parametrize(("key", "reply_key"), [("instances", "predictions"), ("inputs", "outputs")])
def test_every_dtype_arrives_and_returns_exactly(server, dtype, key, reply_key):
    given = sample(dtype)
    reply = post(server, dtype, json.dumps({key: given.tolist()}, default=bytes.decode)).json()[reply_key]
    if dtype == "string":
        reply = [[item.encode() for item in row] for row in reply]
    assert np.array(reply, given.dtype).tolist() == given[:, ::-1].tolist()


def test_rows_with_several_inputs_and_outputs_are_objects(server):
    rows = [{"a": [1, 2, 3], "b": [1, 1, 1]}, {"b": [0, 0, 0], "a": [6, 5, 4]}]
    reply = post(server, "pair", json.dumps({"instances": rows, "unknown": 1})).json()
    assert reply == {"predictions": [{"sum": [2, 3, 4], "top": 3}, {"sum": [6, 5, 4], "top": 6}]}


def test_an_empty_list_is_a_tensor_of_no_rows(server):
    assert server.predict("pair", {"a": [], "b": []}) == {"sum": [], "top": []}


def test_columns_ignore_extra_names(server):
    columns = {"a": [[1, 2, 3]], "b": [[1, 1, 1]], "extra": None}
    assert server.predict("pair", columns) == {"sum": [[2, 3, 4]], "top": [3]}


@pytest.mark.parametrize(("model", "signature"), [("pair", "other"), ("add", "serving_default"), ("add", "")])
def test_signature_names(server, model, signature):
    reply = post(server, model, json.dumps({"signature_name": signature, "instances": [0]})).json()
    assert reply == {"predictions": [1 if model == "pair" else 7]}


def test_nan_and_infinity_are_bare_tokens(server):
    response = post(server, "float32", '{"instances": [[NaN, Infinity], [-Infinity, 1e-1]]}')
    (infinity, nan), (tenth, negative) = json.loads(response.text)["predictions"]
    assert (
        math.isnan(nan)
        and (infinity, negative) == (math.inf, -math.inf)
        and np.float32(tenth) == np.float32(0.1)
    )


def test_tf_servings_other_spellings(server):
    body = '{"instances": [[Inf, -Inf], [-NaN, 1]], "note": "Inf \\" Inf"}'
    reply = server.http.post("/v1/Models/float32/VERSIONS/1:Predict", content=body)
    assert reply.text == '{"predictions":[[-Infinity,Infinity],[1.0,NaN]]}'
    assert server.http.get("/V1/models/add/METADATA").status_code == 200
    assert post(server, "string", '{"inputs": [["Inf", "-NaN"]], "x": Inf}').json() == {
        "outputs": [["-NaN", "Inf"]]
    }
    assert post(server, "float64", '{"inputs": [[NaN, 1e999]]}').status_code == 400


def test_base64_is_read_anywhere_and_written_where_bytes_are_not_text(server):
    assert server.predict("string", [[{"b64": "/w=="}, {"b64": "aGk"}]]) == [["hi", {"b64": "/w=="}]]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b'{"instances": [1]}', {"content-type": "application/x-www-form-urlencoded"}),
        (gzip.compress(b'{"instances": [1]}'), {"content-encoding": "gzip"}),
        ('{"instances": [1]}\r\n'.encode("utf-8-sig"), {}),
        ('{"instances": [1]}'.encode("utf-16"), {}),
    ],
    ids=["form type", "gzip", "byte order mark", "utf-16"],
)
def test_bodies_as_people_send_them(server, body, headers):
    response = post(server, "add/versions/007", body, headers=headers)
    assert (response.json(), response.headers["content-type"]) == ({"predictions": [8]}, "application/json")


@pytest.mark.parametrize(
    ("model", "body", "status", "message"),
    [
        ("absent", '{"inputs": [1]}', 404, "no model 'absent'"),
        ("add/versions/1", '{"inputs": [1]}', 404, "no version 1 (available: 7)"),
        ("add/labels/new", '{"inputs": [1]}', 400, "no label 'new'"),
        ("add", "", 400, "not valid JSON"),
        ("add", "[1]", 400, "must be a JSON object"),
        ("add", "{}", 400, "exactly one of"),
        ("add", '{"inputs": [1], "instances": [1]}', 400, "exactly one of"),
        ("add", '{"instances": []}', 400, "at least one item"),
        ("add", '{"inputs": [1], "signature_name": "x"}', 400, "no signature 'x'"),
        ("add", '{"inputs": [1], "signature_name": 1}', 400, "must be text"),
        ("add", '{"inputs": [1.0]}', 400, "a number with a point (1.0)"),
        ("add", '{"inputs": ["1"]}', 400, "holds text"),
        ("add", '{"inputs": [true]}', 400, "true or false"),
        ("add", '{"inputs": [null]}', 400, "null"),
        ("add", '{"inputs": [9223372036854775808]}', 400, "out of range"),
        ("add", '{"inputs": [[1], [1, 2]]}', 400, "ragged"),
        ("add", '{"inputs": [1, [1]]}', 400, "ragged"),
        ("add", '{"inputs": [[1]]}', 400, "should be int64[n]"),
        ("add", '{"instances": [{"x": 1}, 2]}', 400, "instance 1"),
        ("add", '{"instances": [{"x": 1, "y": 2}]}', 400, "no input 'y'"),
        ("pair", '{"instances": [[1, 2, 3]]}', 400, "name the inputs, which are: a, b"),
        ("pair", '{"inputs": {"a": [[1, 2, 3]]}}', 400, "'b' is missing"),
        ("bool", '{"inputs": [[0, 1]]}', 400, "holds an integer"),
        ("uint8", '{"inputs": [[0, 256]]}', 400, "out of range"),
        ("float32", '{"inputs": [[0, 1e39]]}', 400, "out of range"),
        ("bfloat16", '{"inputs": [[0, 1e39]]}', 400, "out of range"),
        ("string", '{"inputs": [["", {"b64": "*"}]]}', 400, "can't be decoded"),
        ("complex64", '{"inputs": [[0, 1]]}', 501, "JSON can't carry"),
    ],
)
def test_bad_requests_say_what_is_wrong(server, model, body, status, message):
    response = post(server, model, body)
    assert response.status_code == status and message in response.json()["error"]


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "model"),
        ("GET", "models/add:predict"),
        ("POST", "models/add"),
        ("GET", "models/add/versions/x"),
    ],
)
def test_other_routes_are_bad_requests(server, method, path):
    assert server.http.request(method, f"/v1/{path}").status_code == 400


def test_status(server):
    status = {"version": "7", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for path in ("add", "add/versions/7"):
        assert server.http.get(f"/v1/models/{path}").json() == {"model_version_status": [status]}
    assert server.http.get("/v1/models/add/versions/8").status_code == 404


def test_metadata(server):
    metadata = server.http.get("/v1/models/pair/metadata").json()
    assert metadata["model_spec"] == {"name": "pair", "signature_name": "", "version": "1"}
    signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
    shape = {"dim": [{"size": "-1", "name": ""}, {"size": "3", "name": ""}], "unknown_rank": False}
    assert signature["inputs"]["a"] == {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "a:0"}
    assert signature["method_name"] == "tensorflow/serving/predict"


@under_asyncio
async def test_outputs_named_bytes_are_base64_and_scalars_need_columns():
    function = af.function(lambda s: {"text": s, "text_bytes": s, "count": np.int32(1)})
    async with serving({"my model": function.trace(af.Spec(["n"], "string"))}) as client:
        reply = await client.post("/v1/models/my%20model:predict", json={"inputs": ["hi"]})
        assert reply.json() == {"outputs": {"text": ["hi"], "text_bytes": [{"b64": "aGk="}], "count": 1}}
        reply = await client.post("/v1/models/my%20model:predict", json={"instances": ["hi"]})
        assert reply.status_code == 400 and "Send 'inputs'" in reply.json()["error"]


@under_asyncio
async def test_classify_and_regress_take_examples_with_a_context():
    examples = [{"age": 30, "tags": ["a", {"b64": "Yg=="}]}, {"age": [True, 2], "tags": []}]
    body = {"examples": examples, "context": {"rate": 0.5}}
    async with serving({"m": example_signatures()}) as client:
        reply = await client.post("/v1/models/m:classify", json=body | {"signature_name": "classify"})
        assert reply.json() == {"results": [[["ab", 30], ["rate", 0.5]], [["", 3], ["rate", 0.5]]]}
        reply = await client.post("/v1/models/m:regress", json=body | {"signature_name": "regress"})
        assert reply.json() == {"results": [30.5, 3.5]}
        for bad in ([], [{"age": [1, 2.5]}], [{"age": None}], [{"age": [[1]]}], [{"age": 2**63}], [1]):
            reply = await client.post(
                "/v1/models/m:regress", json={"signature_name": "regress", "examples": bad}
            )
            assert reply.status_code == 400
        reply = await client.post("/v1/models/m:classify", json=body | {"signature_name": "regress"})
        assert "classify needs" in reply.json()["error"]


@under_asyncio
async def test_cors_is_off_unless_asked_for():
    for cors in (False, True):
        async with serving({}, cors=cors) as client:
            reply = await client.options("/v1/models/m:predict", headers={"origin": "https://example.org"})
            assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (200, cors)
            assert (await client.options("/v1/models/m:predict")).status_code == 400
