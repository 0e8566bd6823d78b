"""TF Serving's gRPC services."""

from collections.abc import Awaitable, Callable
from functools import partial

from asyncflow.errors import Error
from asyncflow.protos import Message
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.refusals import Refusal
from asyncflow.serving.tf_serving import calls
from asyncflow.serving.tf_serving.config import entries_of
from asyncflow.serving.tf_serving.messages import messages
from asyncflow.serving.transport.services import Call, Method, Service


def _address(spec: Message) -> tuple[str, int | None, str | None]:
    if not spec.name:
        raise Refusal("model_spec.name is missing")
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label or None


async def _infer(
    answer: Callable[[Inference, Message, bytes], Awaitable[bytes]],
    repository: Repository,
    request: Message,
    call: Call,
) -> bytes:
    tasks = getattr(request, "tasks", [request])
    if not tasks:
        raise Refusal("there must be at least one task")
    with Answering(repository, "tf-grpc", call.metadata, *_address(tasks[0].model_spec)) as inference:
        inference.timing.shorten(call.timeout)
        return await answer(inference, request, call.data)


def _on_examples(name: str, kind: str, outline: Message) -> Method:
    answer = partial(_infer, partial(calls.on_examples, kind))
    return Method(name, getattr(messages, f"{kind}Request"), answer, outline)


async def _metadata(repository: Repository, request: Message, _: Call) -> Message:
    if set(request.metadata_field) != {"signature_def"}:
        raise Refusal("metadata_field must be ['signature_def']")
    name, number, label = _address(request.model_spec)
    version = repository.model(name).find(number, label)
    spec = {"name": name, "version": {"value": version.number}}
    response = messages.GetModelMetadataResponse(model_spec=spec)
    packed = response.metadata["signature_def"]
    packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
    packed.value = calls.signature_defs(version).SerializeToString()
    return response


async def _status(repository: Repository, request: Message, _: Call) -> Message:
    name, number, label = _address(request.model_spec)
    response = messages.GetModelStatusResponse()
    for status in repository.model(name).statuses_of(number, label):
        outcome = {"error_code": status.code.number, "error_message": status.error}
        response.model_version_status.add(version=status.number, state=status.state, status=outcome)
    return response


async def _reload(repository: Repository, request: Message, _: Call) -> Message:
    try:
        entries = entries_of(request.config)
    except Error as error:
        raise Refusal(str(error)) from None
    await repository.reconfigure(entries)
    return messages.ReloadConfigResponse(status={})


SERVICES = [
    Service(
        "tensorflow.serving.PredictionService",
        Method("Predict", messages.PredictRequest, partial(_infer, calls.predict), messages.RequestOutline),
        _on_examples("Classify", "Classification", messages.RequestOutline),
        _on_examples("Regress", "Regression", messages.RequestOutline),
        _on_examples("MultiInference", "MultiInference", messages.MultiInferenceOutline),
        Method("GetModelMetadata", messages.GetModelMetadataRequest, _metadata),
    ),
    Service(
        "tensorflow.serving.ModelService",
        Method("GetModelStatus", messages.GetModelStatusRequest, _status),
        Method("HandleReloadConfigRequest", messages.ReloadConfigRequest, _reload),
    ),
]
