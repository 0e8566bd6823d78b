"""TF Serving's REST routes, under /v1."""

import base64
import re
from typing import Any

import numpy as np
from google.protobuf import json_format

from asyncflow.frontend.interface import Port, check_names
from asyncflow.ir import Array
from asyncflow.protos import Message
from asyncflow.serving.models.contract import Contract, Ports
from asyncflow.serving.models.merging import Tensors
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.models.versions import Version
from asyncflow.serving.refusals import Refusal
from asyncflow.serving.tf_serving import calls, examples
from asyncflow.serving.tf_serving.messages import messages
from asyncflow.serving.transport.http import Request, Response, json_response
from asyncflow.serving.transport.json_tensors import (
    array_from_json,
    describe,
    dump,
    field_of,
    is_base64,
    json_ready,
    numbers_as,
    parse_object,
    string_from_json,
)

# As in TF Serving, only the model's name and the label heed letter case.
_ROUTE = re.compile(
    r"/v1/models/([^/:]+)(?:/versions/([0-9]{1,19})|/labels/([^/:]+))?(|/metadata|:predict|:classify|:regress)",
    re.IGNORECASE | re.ASCII,
)


async def respond(repository: Repository, request: Request) -> Response:
    match = _ROUTE.fullmatch(request.path)
    if match is None or request.method != ("POST" if match[4].startswith(":") else "GET"):
        raise Refusal(
            f"can't {request.method} {request.path!r:.200}. Expected GET /v1/models/NAME[/metadata], or POST "
            "/v1/models/NAME:predict, :classify or :regress, where /versions/N or /labels/L may follow NAME"
        )
    name, digits, label, action = match.groups()
    number, action = None if digits is None else int(digits), action.lower()
    if not action:
        return json_response(_status(repository, name, number, label))
    if action == "/metadata":
        return json_response(_metadata(repository.model(name).find(number, label)))
    body = await request.read()
    with Answering(repository, "tf-rest", request.headers, name, number, label) as inference:
        if action == ":predict":
            signature, inputs, by_row = await inference.read(len(body), _read_predict, body)
            outputs = await inference.run(signature, inputs)
            return Response(await inference.write(outputs.values(), (), _write_predict, outputs, by_row))
        signature, serialized = await inference.read(len(body), _read_examples, body)
        outputs = await examples.run(inference, signature, serialized)
        return Response(
            await inference.write(outputs.values(), (), _write_results, action, outputs, len(serialized))
        )


def _status(repository: Repository, name: str, number: int | None, label: str | None) -> dict[str, Any]:
    statuses = [
        {
            "version": str(status.number),
            "state": status.state,
            "status": {"error_code": status.code.name, "error_message": status.error},
        }
        for status in repository.model(name).statuses_of(number, label)
    ]
    return {"model_version_status": statuses}


def _metadata(version: Version) -> dict[str, Any]:
    signatures = json_format.MessageToDict(
        calls.signature_defs(version),
        always_print_fields_with_no_presence=True,
        preserving_proto_field_name=True,
    )
    spec = {"name": version.name, "signature_name": "", "version": str(version.number)}
    return {"model_spec": spec, "metadata": {"signature_def": signatures}}


def _read_predict(contract: Contract, body: bytes) -> tuple[str, Tensors, bool]:
    fields = parse_object(body)
    ports, by_row = contract.ports(field_of(fields, "signature_name", str, "")), "instances" in fields
    if by_row == ("inputs" in fields):
        raise Refusal("the body must have exactly one of 'instances' and 'inputs'")
    values = _from_rows(ports, fields["instances"]) if by_row else _from_columns(ports, fields["inputs"])
    return ports.signature, {name: _array(values[name], ports.inputs[name]) for name in values}, by_row


def _write_predict(outputs: Tensors, by_row: bool) -> bytes:
    written = {
        name: json_ready(array, name, _as_base64 if name.endswith("_bytes") else _as_text)
        for name, array in outputs.items()
    }
    if by_row:
        _require_rows(outputs)
    if len(written) == 1:
        return dump({"predictions" if by_row else "outputs": written.popitem()[1]})
    if by_row:
        return dump({"predictions": [dict(zip(written, row)) for row in zip(*written.values())]})
    return dump({"outputs": written})


def _array(value: Any, port: Port) -> Array:
    """Nesting can't show the sizes that follow a 0, so those are the signature's, where it fixes them."""
    array = array_from_json(value, port.spec.dtype, port.name)
    if array.size or port.spec.shape is None:
        return array
    hidden = [size if isinstance(size, int) else 0 for size in port.spec.shape[array.ndim :]]
    return array.reshape(*array.shape, *hidden)


def _is_named(value: Any) -> bool:
    return type(value) is dict and not is_base64(value)


def _sole_input(ports: Ports) -> str:
    names = [port.name for port in ports.required] or list(ports.inputs)
    if len(names) != 1:
        raise Refusal(f"send objects that name the inputs, which are: {', '.join(ports.inputs) or 'none'}")
    return names[0]


def _from_rows(ports: Ports, rows: Any) -> dict[str, Any]:
    if type(rows) is not list or not rows:
        raise Refusal("'instances' must be a list with at least one item")
    if not _is_named(rows[0]):
        return {_sole_input(ports): rows}
    check_names(ports.inputs, rows[0])
    for at, row in enumerate(rows):
        if type(row) is not dict or row.keys() != rows[0].keys():
            raise Refusal(f"instance {at} must be an object with the first one's keys: {', '.join(rows[0])}")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _from_columns(ports: Ports, columns: Any) -> dict[str, Any]:
    if not _is_named(columns):
        return {_sole_input(ports): columns}
    if columns.keys() == ports.inputs.keys():
        return dict(columns)
    # As in TF Serving, other names are ignored; but beside an input that is left out, one may be a slip.
    if not columns.keys() > ports.inputs.keys():
        check_names(ports.inputs, columns)
    return {name: value for name, value in columns.items() if name in ports.inputs}


def _require_rows(outputs: Tensors) -> None:
    leading = {array.shape[:1] for array in outputs.values()}
    if len(leading) > 1 or () in leading:
        shapes = ", ".join(f"'{name}' {list(array.shape)}" for name, array in outputs.items())
        raise Refusal(f"the outputs ({shapes}) don't divide into rows. Send 'inputs' instead of 'instances'")


def _as_base64(string: bytes) -> Any:
    return {"b64": base64.b64encode(string).decode()}


def _as_text(string: bytes) -> Any:
    try:
        return string.decode()
    except UnicodeDecodeError:
        return _as_base64(string)


def _read_examples(contract: Contract, body: bytes) -> tuple[str, Array]:
    fields, input = parse_object(body), messages.Input()
    signature = contract.ports(field_of(fields, "signature_name", str, "")).signature
    given = input.example_list_with_context
    if type(fields.get("examples")) is not list:
        raise Refusal("'examples' must be a list of objects")
    _fill_example(given.context, fields.get("context", {}))
    for features in fields["examples"]:
        _fill_example(given.examples.add(), features)
    return signature, examples.serialized(input, contract.max_request_bytes)


def _write_results(action: str, outputs: Tensors, count: int) -> bytes:
    if action == ":regress":
        return dump(
            {"results": [np.float32(each.value) for each in examples.regression(outputs, count).regressions]}
        )
    rows = examples.classification(outputs, count).classifications
    return dump({"results": [[[each.label, np.float32(each.score)] for each in row.classes] for row in rows]})


def _fill_example(example: Message, features: Any) -> None:
    """The JSON token picks each feature's kind: 1 is an integer, and 1.0 a float."""
    if type(features) is not dict:
        raise Refusal(f"an example or a context must be an object of features, not {describe(features)}")
    for name, value in features.items():
        items = value if type(value) is list else [value]
        kinds = set(map(type, items))
        feature = example.features.feature[string_from_json(name, name).decode()]
        if not items:
            continue
        if kinds <= {int, bool}:
            feature.int64_list.value.extend(numbers_as(items, np.dtype("int64"), name).tolist())
        elif kinds == {float}:
            feature.float_list.value.extend(numbers_as(items, np.dtype("float32"), name).tolist())
        elif kinds <= {str, dict}:
            feature.bytes_list.value.extend(string_from_json(item, name) for item in items)
        else:
            raise Refusal(
                f"feature {name!r:.80} must be all integers, all floats (1.0, not 1) or all strings"
            )
