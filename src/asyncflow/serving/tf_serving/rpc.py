"""TF Serving's gRPC services."""

from collections.abc import Awaitable, Callable
from functools import partial

from asyncflow.errors import Error
from asyncflow.protos import Message
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Refusal
from asyncflow.serving.tf_serving import calls
from asyncflow.serving.tf_serving.config import entries_of
from asyncflow.serving.tf_serving.messages import messages
from asyncflow.serving.transport.services import Method, Service


def _address(spec: Message) -> tuple[str, int | None, str | None]:
    if not spec.name:
        raise Refusal("model_spec.name is missing")
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label or None


async def _infer(
    call: Callable[[Version, Message, float | None], Awaitable[Message]],
    repository: Repository,
    request: Message,
    timeout: float | None,
) -> Message:
    if call is calls.multi_inference and not request.tasks:
        raise Refusal("there must be at least one task")
    spec = (request.tasks[0] if call is calls.multi_inference else request).model_spec
    with repository.request("tf-grpc", *_address(spec)) as version:
        return await call(version, request, timeout)


async def _metadata(repository: Repository, request: Message, _: float | None) -> Message:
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


async def _status(repository: Repository, request: Message, _: float | None) -> Message:
    name, number, label = _address(request.model_spec)
    response = messages.GetModelStatusResponse()
    for status in repository.model(name).statuses_of(number, label):
        outcome = {"error_code": status.code.number, "error_message": status.error}
        response.model_version_status.add(version=status.number, state=status.state, status=outcome)
    return response


async def _reload(repository: Repository, request: Message, _: float | None) -> Message:
    try:
        entries = entries_of(request.config)
    except Error as error:
        raise Refusal(str(error)) from None
    await repository.reconfigure(entries)
    return messages.ReloadConfigResponse(status={})


SERVICES = [
    Service(
        "tensorflow.serving.PredictionService",
        Method("Predict", messages.PredictRequest, partial(_infer, calls.predict)),
        Method("Classify", messages.ClassificationRequest, partial(_infer, calls.classify)),
        Method("Regress", messages.RegressionRequest, partial(_infer, calls.regress)),
        Method("MultiInference", messages.MultiInferenceRequest, partial(_infer, calls.multi_inference)),
        Method("GetModelMetadata", messages.GetModelMetadataRequest, _metadata),
    ),
    Service(
        "tensorflow.serving.ModelService",
        Method("GetModelStatus", messages.GetModelStatusRequest, _status),
        Method("HandleReloadConfigRequest", messages.ReloadConfigRequest, _reload),
    ),
]
