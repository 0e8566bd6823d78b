"""Request bodies as functions of bytes, for a fuzzer. The first byte chooses the route or the method.

Whatever the rest is, the server must answer, or refuse for a reason other than a fault of its own.
`TARGETS` gives each function's valid inputs, and `OUTCOMES` counts what came of each input.
"""

import asyncio
import gzip
import json
from collections import Counter
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import numpy as np

import asyncflow as af
from asyncflow.serving import App
from asyncflow.serving.open_inference import rpc as open_inference
from asyncflow.serving.open_inference.messages import messages as v2
from asyncflow.serving.open_inference.tensors import DATATYPES, to_raw
from asyncflow.serving.tf_serving import rpc as tf_serving
from asyncflow.serving.tf_serving.messages import messages as tf
from tests.serving.samples import sample, swap
from tests.serving.tf_stubs import predict_request

DTYPES = ["bool", "int8", "uint64", "bfloat16", "float32", "string"]
OUTCOMES = Counter()


def _models():
    table, rows = np.arange(12, dtype="float32").reshape(4, 3), af.Spec(["n", 3], "float32")

    texts = af.Spec(["n"], "string")

    def pick(a, ids):
        return {"sum": a + af.constant(table)[ids], "top": a.max(axis=1)}

    def classify(inputs):
        ones = np.ones((inputs.shape[0], 1), "float32")
        return {"classes": inputs[:, None], "scores": ones, "outputs": ones}

    return {name: swap(name) for name in DTYPES} | {
        "pick": af.function(pick).trace(rows, af.Spec(["n"], "int64")),
        "examples": af.function(classify).trace(texts),
        "embed": af.function(lambda text: np.ones((text.shape[0], 2), "float32")).trace(texts),
        "rank": af.function(lambda a, b: (a == b).astype("float32")).trace(texts, texts),
    }


@cache
def _server():
    loop = asyncio.new_event_loop()
    app = App(_models(), max_request_bytes=2**18, poll_interval=0)
    return loop, loop.run_until_complete(app.__aenter__())


def _post(target, path, body, headers=()):
    sent = []

    async def receive():
        return events.pop() if events else await asyncio.Future()

    async def send(event):
        sent.append(event)

    (loop, app), events = _server(), [{"type": "http.request", "body": body}]
    scope = {"type": "http", "method": "POST", "path": path, "headers": list(headers)}
    loop.run_until_complete(app(scope, receive, send))
    status, reply = sent[0]["status"], sent[1]["body"]
    length = dict(sent[0]["headers"]).get(b"inference-header-content-length", len(reply))
    fields = json.loads(reply[: int(length)])
    assert status != 500 and (status == 200 or fields.get("error") or fields["message"]), (path, body, fields)
    OUTCOMES[target, status == 200] += 1


def _tensor(name, array, **fields):
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape, **fields}


_EXAMPLES = {"examples": [{"a": [1, True], "b": ["x", {"b64": "YQ=="}]}], "context": {"c": 1.5}}
_PICK = {"a": np.float32([[1, 2, 3]]), "ids": np.array([2])}
_WANTED = [{"name": "sum", "parameters": {"classification": 2, "binary_data": True}}, {"name": "top"}]
JSON_BODIES = {
    **{f"/v1/models/{name}:predict": {"inputs": {"x": sample(name).tolist()}} for name in DTYPES},
    **{
        f"/v2/models/{name}/infer": {"inputs": [_tensor("x", sample(name), data=sample(name).tolist())]}
        for name in DTYPES
    },
    "/v1/models/pick:predict": {"instances": [{"a": [1, 2, np.nan], "ids": 3}] * 2, "signature_name": ""},
    "/v1/models/examples:classify": _EXAMPLES,
    "/v1/models/examples:regress": _EXAMPLES,
    "/v2/models/pick/infer": {
        "id": "a",
        "inputs": [_tensor(name, array, data=array.tolist()) for name, array in _PICK.items()],
        "outputs": _WANTED,
        "parameters": {"timeout": 10**8, "signature_name": "main"},
    },
    "/v2/repository/index": {"ready": True},
    "/v1/embeddings": {"model": "embed", "input": ["a", "b"], "encoding_format": "base64", "dimensions": 2},
    "/v1/rerank": {
        "query": "q",
        "documents": ["a", {"text": "b", "id": 1}],
        "top_n": 1,
        "rank_fields": ["text"],
        "return_documents": True,
    },
    "/v2/models/pick/generate": {"id": "a", "a": [1, 2, 3], "parameters": {"ids": 2, "timeout": 10**8}},
}


def rest_json(data: bytes) -> None:
    _post("rest_json", list(JSON_BODIES)[sum(data[:1]) % len(JSON_BODIES)], data[1:])


def json_input(path, fields):
    return bytes([list(JSON_BODIES).index(path)]) + json.dumps(fields, default=bytes.decode).encode()


_BINARY_INPUTS = {name: {"x": sample(name)} for name in DTYPES} | {"pick": _PICK}


def binary_tensors(data: bytes) -> None:
    """The JSON ends at the first newline. An odd second byte says that the rest is compressed."""
    model = list(_BINARY_INPUTS)[sum(data[:1]) % len(_BINARY_INPUTS)]
    head, _, tail = data[2:].partition(b"\n")
    if sum(data[1:2]) % 2:
        headers, body = [(b"content-encoding", b"gzip"), (b"inference-header-content-length", b"0")], data[2:]
    else:
        headers, body = [(b"inference-header-content-length", b"%d" % len(head))], head + tail
    _post("binary_tensors", f"/v2/models/{model}/infer", body, headers)


def _binary_seeds():
    for at, arrays in enumerate(_BINARY_INPUTS.values()):
        raw = {name: to_raw(array) for name, array in arrays.items()}
        inputs = [
            _tensor(name, arrays[name], parameters={"binary_data_size": len(raw[name])}) for name in raw
        ]
        head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        yield bytes([at, 0]) + head + b"\n" + b"".join(raw.values())
        if len(raw) == 1 and arrays["x"].dtype != object:
            yield bytes([at, 0]) + b"\n" + raw["x"]
            yield bytes([at, 1]) + gzip.compress(raw["x"], mtime=0)


def _grpc_requests():
    def infer(model, arrays, **fields):
        inputs = [_tensor(name, array) for name, array in arrays.items()]
        raw = list(map(to_raw, arrays.values()))
        return v2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=raw, **fields)

    spec, features = {"name": "examples"}, {"features": {"feature": {"a": {"int64_list": {"value": [1]}}}}}
    input = {"example_list_with_context": {"examples": [features], "context": features}}
    tasks = [{"model_spec": spec, "method_name": "tensorflow/serving/classify"}]
    typed = _tensor("x", sample("int8"), contents={"int_contents": [1, 2, 3, 4]})
    wanted = [{"name": "sum", "parameters": {"classification": {"int64_param": 2}}}]
    arrays = _BINARY_INPUTS.items()
    return {
        "tensorflow.serving.PredictionService/Predict": [predict_request(*each) for each in arrays],
        "tensorflow.serving.PredictionService/Classify": [
            tf.ClassificationRequest(model_spec=spec, input=input)
        ],
        "tensorflow.serving.PredictionService/Regress": [tf.RegressionRequest(model_spec=spec, input=input)],
        "tensorflow.serving.PredictionService/MultiInference": [
            tf.MultiInferenceRequest(tasks=tasks, input=input)
        ],
        "tensorflow.serving.PredictionService/GetModelMetadata": [
            tf.GetModelMetadataRequest(model_spec=spec, metadata_field=["signature_def"])
        ],
        "tensorflow.serving.ModelService/GetModelStatus": [tf.GetModelStatusRequest(model_spec=spec)],
        "inference.GRPCInferenceService/ModelInfer": [
            *(infer(*each) for each in arrays),
            infer("pick", _PICK, outputs=wanted, parameters={"timeout": {"int64_param": 10**8}}),
            v2.ModelInferRequest(model_name="int8", model_version="1", inputs=[typed]),
        ],
        "inference.GRPCInferenceService/ModelConfig": [v2.ModelRequest(name="pick", version="1")],
        "inference.GRPCInferenceService/ModelMetadata": [v2.ModelRequest(name="pick")],
    }


_GRPC_REQUESTS = _grpc_requests()


class _Aborted(Exception):
    pass


@cache
def _handler(method):
    services = (
        each.handler(_server()[1]._repository) for each in (*tf_serving.SERVICES, open_inference.SERVICE)
    )
    return next(filter(None, (each.service(SimpleNamespace(method=f"/{method}")) for each in services)))


def grpc_messages(data: bytes) -> None:
    method, codes = list(_GRPC_REQUESTS)[sum(data[:1]) % len(_GRPC_REQUESTS)], []

    async def abort(code, *_):
        codes.append(code.name)
        raise _Aborted

    context = SimpleNamespace(
        abort=abort, time_remaining=lambda: None, invocation_metadata=tuple, set_trailing_metadata=len
    )
    with suppress(_Aborted):
        _server()[0].run_until_complete(_handler(method).unary_unary(data[1:], context))
    assert codes != ["INTERNAL"], (method, data[1:])
    OUTCOMES["grpc_messages", not codes] += 1


TARGETS = {
    rest_json: [json_input(path, fields) for path, fields in JSON_BODIES.items()],
    binary_tensors: list(_binary_seeds()),
    grpc_messages: [
        bytes([at]) + request.SerializeToString(deterministic=True)
        for at, requests in enumerate(_GRPC_REQUESTS.values())
        for request in requests
    ],
}
