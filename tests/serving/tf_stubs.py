"""TF Serving's gRPC calls, made with the server's own messages. `test_tf_serving_api` uses the real ones."""

import struct

import grpc

from asyncflow.importers.tensorflow.crc32c import masked_crc32c
from asyncflow.serving.tf_serving.messages import messages
from asyncflow.serving.tf_serving.tensors import write_tensor

MODEL_SERVICE = {
    "GetModelStatus": "GetModelStatusResponse",
    "HandleReloadConfigRequest": "ReloadConfigResponse",
}


def call(server, method, request):
    service = "ModelService" if method in MODEL_SERVICE else "PredictionService"
    reply_type = getattr(
        messages, MODEL_SERVICE.get(method) or type(request).__name__.replace("Request", "Response")
    )
    with grpc.insecure_channel(server.grpc) as channel:
        reply = channel.unary_unary(f"/tensorflow.serving.{service}/{method}")(request.SerializeToString())
    return reply_type.FromString(reply)


def predict_request(model, arrays, **spec):
    request = messages.PredictRequest(model_spec={"name": model, **spec})
    for name, array in arrays.items():
        write_tensor(name, array, request.inputs[name])
    return request


def record(data):
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
