"""What TF Serving's calls do, from message to message. REST, gRPC and warm-up all come here."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from asyncflow.frontend.interface import Interface, Port, check_names
from asyncflow.ir import STRING, Array
from asyncflow.protos import Message
from asyncflow.protos.tensorflow import data_type_of
from asyncflow.serving.models.batching import Tensors
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Code, Refusal, too_large
from asyncflow.serving.tf_serving.messages import messages
from asyncflow.serving.tf_serving.tensors import read_tensor, write_tensor
from asyncflow.serving.transport.shapes import Allowance

_PREDICT, _CLASSIFY, _REGRESS = (f"tensorflow/serving/{name}" for name in ("predict", "classify", "regress"))


async def predict(version: Version, request: Message, timeout: float | None) -> Message:
    signature = version.signature_name(request.model_spec.signature_name)
    batcher, wanted = version.signatures[signature], list(request.output_filter)
    check_names(batcher.interface.inputs, request.inputs)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= batcher.interface.outputs.keys():
        known = ", ".join(batcher.interface.outputs)
        raise Refusal(f"output_filter may name each of these at most once: {known}")
    allowance = Allowance(version.settings.max_request_bytes)
    inputs = {name: read_tensor(name, tensor, allowance) for name, tensor in request.inputs.items()}
    response = messages.PredictResponse(model_spec=_spec(version, signature))
    for name, array in (await batcher.run(inputs, timeout)).items():
        if not wanted or name in wanted:
            write_tensor(name, array, response.outputs[name], version.settings.tensor_content_replies)
    return response


async def classify(version: Version, request: Message, timeout: float | None) -> Message:
    spec, outputs, count = await _run_examples(version, request.model_spec, request.input, timeout)
    return messages.ClassificationResponse(model_spec=spec, result=_classification(outputs, count))


async def regress(version: Version, request: Message, timeout: float | None) -> Message:
    spec, outputs, count = await _run_examples(version, request.model_spec, request.input, timeout)
    return messages.RegressionResponse(model_spec=spec, result=_regression(outputs, count))


async def multi_inference(version: Version, request: Message, timeout: float | None) -> Message:
    signatures = [version.signature_name(task.model_spec.signature_name) for task in request.tasks]
    if len({task.model_spec.name for task in request.tasks}) != 1 or len(set(signatures)) < len(signatures):
        raise Refusal("the tasks must all name one model, and each a different signature")
    if any(task.method_name not in (_CLASSIFY, _REGRESS) for task in request.tasks):
        raise Refusal(f"a task's method_name must be {_CLASSIFY} or {_REGRESS}", Code.UNIMPLEMENTED)
    response = messages.MultiInferenceResponse()
    for task in request.tasks:
        spec, outputs, count = await _run_examples(version, task.model_spec, request.input, timeout)
        if task.method_name == _CLASSIFY:
            response.results.add(model_spec=spec, classification_result=_classification(outputs, count))
        else:
            response.results.add(model_spec=spec, regression_result=_regression(outputs, count))
    return response


def signature_defs(version: Version) -> Message:
    found = messages.SignatureDefMap()
    for name, batcher in version.signatures.items():
        interface, signature = batcher.interface, found.signature_def[name]
        signature.method_name = interface.attributes.get("method_name") or _PREDICT
        _describe(interface.inputs.values(), _tensor_names(interface, "input_tensors"), signature.inputs)
        _describe(interface.outputs.values(), _tensor_names(interface, "output_tensors"), signature.outputs)
    return found


def _tensor_names(interface: Interface, attribute: str) -> dict[str, str]:
    return dict(interface.attributes.get(attribute, ()))


def _describe(ports: Iterable[Port], tensor_names: dict[str, str], infos: Message) -> None:
    for port in ports:
        info = infos[port.name]
        info.name = tensor_names.get(port.name, f"{port.name}:0")
        with suppress(ValueError):  # It stays DT_INVALID if TensorFlow lacks the type.
            info.dtype = data_type_of(port.spec.dtype)
        info.tensor_shape.unknown_rank = port.spec.shape is None
        for size in port.spec.shape or ():
            info.tensor_shape.dim.add(size=size if isinstance(size, int) else -1)


def _spec(version: Version, signature: str) -> Message:
    return messages.ModelSpec(name=version.name, version={"value": version.number}, signature_name=signature)


async def _run_examples(
    version: Version, spec: Message, input: Message, timeout: float | None
) -> tuple[Message, Tensors, int]:
    signature = version.signature_name(spec.signature_name)
    batcher = version.signatures[signature]
    ports = [port for port in batcher.interface.inputs.values() if not port.optional]
    if len(ports) != 1 or ports[0].spec.dtype != STRING:
        raise Refusal(
            f"signature '{signature}' doesn't take serialized examples as its one input; use predict"
        )
    examples = _serialized(input, version.settings.max_request_bytes)
    return _spec(version, signature), await batcher.run({ports[0].name: examples}, timeout), len(examples)


def _serialized(input: Message, limit: int) -> Array:
    with_context = input.example_list_with_context
    examples = input.example_list.examples or with_context.examples
    if not examples:
        raise Refusal("there must be at least one example")
    # Messages merge when their bytes are joined.
    context = with_context.context.SerializeToString()
    if len(context) * len(examples) > limit:
        raise too_large("the context, repeated for each example,", limit)
    return np.array([context + example.SerializeToString() for example in examples], STRING)


def _classification(outputs: Tensors, count: int) -> Message:
    classes, scores = outputs.get("classes"), outputs.get("scores")
    shapes = {array.shape for array in (classes, scores) if array is not None}
    shape: tuple[int, ...] = shapes.pop() if len(shapes) == 1 else ()
    typed = (classes is None or classes.dtype == STRING) and (scores is None or scores.dtype.kind == "f")
    if len(shape) != 2 or shape[0] != count or not typed:
        raise Refusal(
            f"classify needs string 'classes', float 'scores' or both, of one shape [{count}, classes], "
            f"but the signature gave {_listed(outputs)}"
        )
    labels = np.full(shape, b"", STRING) if classes is None else classes
    result = messages.ClassificationResult()
    for names, numbers in zip(labels, (np.zeros(shape) if scores is None else scores).tolist()):
        row = result.classifications.add()
        for name, score in zip(names, numbers):
            row.classes.add(label=name.decode(errors="backslashreplace"), score=score)
    return result


def _regression(outputs: Tensors, count: int) -> Message:
    values = outputs.get("outputs", next(iter(outputs.values())) if len(outputs) == 1 else None)
    if values is None or values.shape not in ((count,), (count, 1)) or values.dtype.kind != "f":
        raise Refusal(
            f"regress needs float 'outputs' of shape [{count}] or [{count}, 1], "
            f"but the signature gave {_listed(outputs)}"
        )
    return messages.RegressionResult(regressions=[{"value": value} for value in values.ravel().tolist()])


def _listed(outputs: Tensors) -> str:
    return ", ".join(f"'{name}' of shape {list(array.shape)}" for name, array in outputs.items())
