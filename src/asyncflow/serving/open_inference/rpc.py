"""The protocol's gRPC service."""

from functools import partial
from typing import Any

import numpy as np

from asyncflow.ir import STRING, Array
from asyncflow.protos import Message
from asyncflow.serving.children import COPY_DISCOUNT, LIGHT
from asyncflow.serving.models.contract import Contract
from asyncflow.serving.models.repository import Repository
from asyncflow.serving.models.requests import Answering
from asyncflow.serving.open_inference import calls, inferring, tensors
from asyncflow.serving.open_inference.messages import messages
from asyncflow.serving.refusals import Refusal, as_refusal
from asyncflow.serving.transport.budget import Allowance
from asyncflow.serving.transport.json_tensors import numbers_as
from asyncflow.serving.transport.messages import parsed
from asyncflow.serving.transport.services import Call, Method, Service

_CONTENTS = {
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


async def _live(repository: Repository, request: Message, _: Call) -> Message:
    return messages.Answer(yes=True)


async def _ready(repository: Repository, request: Message, _: Call) -> Message:
    return messages.Answer(yes=repository.ready)


async def _model_ready(repository: Repository, request: Message, _: Call) -> Message:
    return messages.Answer(yes=calls.is_ready(repository, request.name, request.version))


async def _server_metadata(repository: Repository, request: Message, _: Call) -> Message:
    return messages.ServerMetadataResponse(**calls.server_metadata())


async def _model_metadata(repository: Repository, request: Message, _: Call) -> Message:
    return messages.ModelMetadataResponse(**calls.model_metadata(repository, request.name, request.version))


async def _model_config(repository: Repository, request: Message, _: Call) -> Message:
    return messages.ModelConfigResponse(config=calls.model_config(repository, request.name, request.version))


async def _statistics(repository: Repository, request: Message, _: Call) -> Message:
    return messages.ModelStatisticsResponse(**calls.statistics(repository, request.name, request.version))


async def _index(repository: Repository, request: Message, _: Call) -> Message:
    return messages.RepositoryIndexResponse(models=calls.index(repository, request.ready))


async def _load(repository: Repository, request: Message, _: Call) -> Message:
    await calls.load(repository, request.model_name, request.parameters)
    return messages.Empty()


async def _unload(repository: Repository, request: Message, _: Call) -> Message:
    await repository.unload(request.model_name)
    return messages.Empty()


async def _infer(repository: Repository, request: Message, call: Call) -> bytes:
    number = calls.version_number(request.model_version)
    with Answering(repository, "v2-grpc", call.metadata, request.model_name, number) as inference:
        inference.timing.shorten(call.timeout)
        asked = await inference.read(_weight(request, call), _read, call.data)
        return await inferring.infer(inference, asked, _write)


async def _infer_in_stream(repository: Repository, request: Message, call: Call) -> Message | None:
    """Gives a request's last reply, if it has one after those emitted. A failure doesn't end the stream."""

    async def send(reply: bytes) -> None:
        await call.send(messages.ModelStreamInferResponse(infer_response=reply))

    last = partial(_write, is_final=True)
    try:
        number = calls.version_number(request.model_version)
        with Answering(repository, "v2-grpc", call.metadata, request.model_name, number) as inference:
            inference.timing.shorten(call.timeout)
            asked = await inference.read(_weight(request, call), _read, call.data)
            if not inferring.is_decoupled(inference, asked):
                reply = await inferring.infer(inference, asked, last)
            else:
                await inferring.stream(inference, asked, partial(_write, is_final=False), send)
                if not asked.wants_end:
                    return None
                reply = await inferring.reply(inference, asked, {}, last)
        return messages.ModelStreamInferResponse(infer_response=reply)
    except Exception as error:
        reply = last({"id": request.id}, [])
        return messages.ModelStreamInferResponse(error_message=str(as_refusal(error)), infer_response=reply)


def _weight(request: Message, call: Call) -> float:
    """Raw numbers are only copied."""
    size = len(call.data)
    if size <= LIGHT or call.is_long or any(each.datatype == "BYTES" for each in request.inputs[:1024]):
        return size
    copied = sum(map(len, request.raw_input_contents[:1024]))
    return size - copied + copied / COPY_DISCOUNT


def _read(contract: Contract, data: bytes) -> inferring.Asked:
    request = parsed(messages.ModelInferRequest, data)
    inputs = _read_inputs(request, Allowance(contract.max_request_bytes))
    wanted = [(output.name, _parameters(output)) for output in request.outputs]
    # tritonclient reads numbers from the raw form alone.
    return inferring.asked(contract, inputs, wanted, _parameters(request), request.id, is_always_raw=True)


def _write(head: dict[str, str], outputs: list[inferring.Output], is_final: bool | None = None) -> bytes:
    reply = messages.ModelInferResponse(**head)
    if is_final is not None:
        reply.parameters["triton_final_response"].bool_param = is_final
    for output in outputs:
        name, array = output.name, output.tensor()
        reply.outputs.add(name=name, datatype=tensors.datatype_of(name, array), shape=array.shape)
        reply.raw_output_contents.append(tensors.to_raw(array))
    return bytes(reply.SerializeToString())


def _parameters(message: Message) -> dict[str, Any]:
    return {name: value for name, each in message.parameters.items() for _, value in each.ListFields()}


def _read_inputs(request: Message, allowance: Allowance) -> list[tuple[str, Array]]:
    raw, inputs = request.raw_input_contents, []
    if raw and (len(raw) != len(request.inputs) or any(each.contents.ByteSize() for each in request.inputs)):
        raise Refusal(
            "raw_input_contents must have one entry for each input, and can't be mixed with contents"
        )
    for at, tensor in enumerate(request.inputs):
        name, shape = tensor.name, list(tensor.shape)
        dtype = tensors.dtype_of(name, tensor.datatype)
        allowance.spend(name, shape, dtype.itemsize)
        inferring.refuse_shared_memory(tensor.parameters)
        if raw:
            inputs.append((name, tensors.from_raw(name, raw[at], dtype, shape)))
        elif tensor.datatype in _CONTENTS:
            listed = list(getattr(tensor.contents, _CONTENTS[tensor.datatype]))
            flat = np.array(listed, STRING) if dtype == STRING else numbers_as(listed, dtype, name)
            inputs.append((name, tensors.shaped(name, flat, shape)))
        else:
            raise Refusal(f"input {name!r:.80} is {tensor.datatype}, which must go in raw_input_contents")
    return inputs


SERVICE = Service(
    "inference.GRPCInferenceService",
    Method("ServerLive", messages.Empty, _live, needs_token=False),
    Method("ServerReady", messages.Empty, _ready, needs_token=False),
    Method("ModelReady", messages.ModelRequest, _model_ready),
    Method("ServerMetadata", messages.Empty, _server_metadata),
    Method("ModelMetadata", messages.ModelRequest, _model_metadata),
    Method("ModelConfig", messages.ModelRequest, _model_config),
    Method("ModelStatistics", messages.ModelRequest, _statistics),
    Method("ModelInfer", messages.ModelInferRequest, _infer, messages.InferOutline),
    Method(
        "ModelStreamInfer", messages.ModelInferRequest, _infer_in_stream, messages.InferOutline, streams=True
    ),
    Method("RepositoryIndex", messages.RepositoryIndexRequest, _index),
    Method("RepositoryModelLoad", messages.RepositoryModelRequest, _load),
    Method("RepositoryModelUnload", messages.RepositoryModelRequest, _unload),
)
