"""What TF Serving's gRPC calls do, from bytes to bytes. Warm-up records come here too."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from asyncflow.frontend.interface import Interface, Port, check_names
from asyncflow.ir import Array
from asyncflow.ir.types import MAX_RANK
from asyncflow.protos import Message
from asyncflow.protos.tensorflow import data_type_of
from asyncflow.serving.children import COPY_DISCOUNT
from asyncflow.serving.models.contract import Contract
from asyncflow.serving.models.inference import LISTED_WEIGHT, Inference
from asyncflow.serving.models.merging import Tensors
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Code, Refusal
from asyncflow.serving.tf_serving import examples
from asyncflow.serving.tf_serving.messages import messages
from asyncflow.serving.tf_serving.tensors import read_tensor, write_tensor
from asyncflow.serving.transport.budget import Allowance
from asyncflow.serving.transport.messages import parsed

_PREDICT, _CLASSIFY, _REGRESS = (f"tensorflow/serving/{name}" for name in ("predict", "classify", "regress"))

# A signature, and whether it is to classify or to regress.
_Task = tuple[str, str]


async def predict(inference: Inference, request: Message, data: bytes) -> bytes:
    """`request` is `data` parsed, or only its outline."""
    signature, inputs, wanted = await inference.read(_weight(request, data), _read_predict, data)
    outputs = await inference.run(signature, inputs)
    outputs = {name: array for name, array in outputs.items() if not wanted or name in wanted}
    version, arrays = inference.version, outputs.values()
    as_content = version.settings.tensor_content_replies
    listed, raw = ((), arrays) if as_content else (arrays, ())
    return await inference.write(listed, raw, _write_predict, _spec(version, signature), outputs, as_content)


async def on_examples(kind: str, inference: Inference, _: Message, data: bytes) -> bytes:
    """`kind` starts the names of the messages: Classification, Regression or MultiInference."""
    tasks, inputs = await inference.read(len(data), _read_examples, kind, data)
    results, count = [], len(inputs)
    for signature, method in tasks:
        outputs = await examples.run(inference, signature, inputs)
        results.append((_spec(inference.version, signature), method, outputs))
    listed = [array for _, _, outputs in results for array in outputs.values()]
    return await inference.write(listed, (), _write_results, kind, results, count)


def _weight(request: Message, data: bytes) -> float:
    """Raw content is only copied. A short list stands for as many values as its shape says."""
    copied = values = 0
    for tensor in getattr(request, "inputs", {}).values():
        if content := len(tensor.tensor_content):
            copied += content
        else:
            values += abs(math.prod(dim.size for dim in tensor.tensor_shape.dim[:MAX_RANK]))
    return len(data) - copied + copied / COPY_DISCOUNT + min(values, 2**40) * LISTED_WEIGHT


def _read_predict(contract: Contract, data: bytes) -> tuple[str, Tensors, list[str]]:
    request = parsed(messages.PredictRequest, data)
    ports, wanted = contract.ports(request.model_spec.signature_name), list(request.output_filter)
    check_names(ports.inputs, request.inputs)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= ports.outputs.keys():
        raise Refusal(f"output_filter may name each of these at most once: {', '.join(ports.outputs)}")
    allowance = Allowance(contract.max_request_bytes)
    inputs = {name: read_tensor(name, tensor, allowance) for name, tensor in request.inputs.items()}
    return ports.signature, inputs, wanted


def _write_predict(spec: dict[str, Any], outputs: Tensors, as_content: bool) -> bytes:
    response = messages.PredictResponse(model_spec=spec)
    for name, array in outputs.items():
        write_tensor(name, array, response.outputs[name], as_content)
    return bytes(response.SerializeToString())


def _read_examples(contract: Contract, kind: str, data: bytes) -> tuple[list[_Task], Array]:
    request = parsed(getattr(messages, f"{kind}Request"), data)
    if kind == "MultiInference":
        specs = [(task.model_spec, task.method_name) for task in request.tasks]
    else:
        specs = [(request.model_spec, _CLASSIFY if kind == "Classification" else _REGRESS)]
    tasks = [(contract.ports(spec.signature_name).signature, method) for spec, method in specs]
    if len({spec.name for spec, _ in specs}) != 1 or len(dict(tasks)) < len(tasks):
        raise Refusal("the tasks must all name one model, and each a different signature")
    if any(method not in (_CLASSIFY, _REGRESS) for _, method in tasks):
        raise Refusal(f"a task's method_name must be {_CLASSIFY} or {_REGRESS}", Code.UNIMPLEMENTED)
    return tasks, examples.serialized(request.input, contract.max_request_bytes)


def _write_results(kind: str, results: list[tuple[dict[str, Any], str, Tensors]], count: int) -> bytes:
    response = messages.MultiInferenceResponse()
    for spec, method, outputs in results:
        if method == _CLASSIFY:
            name, result = "classification_result", examples.classification(outputs, count)
        else:
            name, result = "regression_result", examples.regression(outputs, count)
        if kind == "MultiInference":
            response.results.add(model_spec=spec, **{name: result})
        else:
            response = getattr(messages, f"{kind}Response")(model_spec=spec, result=result)
    return bytes(response.SerializeToString())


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


def _spec(version: Version, signature: str) -> dict[str, Any]:
    return {"name": version.name, "version": {"value": version.number}, "signature_name": signature}
