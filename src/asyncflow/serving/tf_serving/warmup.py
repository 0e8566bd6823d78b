"""Replays the requests that a version brings with it, before it takes any others."""

import asyncio
import struct
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from google.protobuf.message import DecodeError

from asyncflow.errors import Error, FormatError
from asyncflow.importers.tensorflow.crc32c import masked_crc32c
from asyncflow.protos import Message
from asyncflow.serving import logs
from asyncflow.serving.models.inference import Inference
from asyncflow.serving.models.timing import Timing
from asyncflow.serving.models.versions import Version
from asyncflow.serving.tf_serving import calls
from asyncflow.serving.tf_serving.messages import messages

MAX_RECORDS = 1000

_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_CALLS: dict[str, Callable[[Inference, Message, bytes], Awaitable[bytes]]] = {
    "predict_log": calls.predict,
    "classify_log": partial(calls.on_examples, "Classification"),
    "regress_log": partial(calls.on_examples, "Regression"),
    "multi_inference_log": partial(calls.on_examples, "MultiInference"),
}


async def replay_warmup(version: Version) -> None:
    if version.path is None or not version.settings.warmup_rounds:
        return
    folder = version.path if version.path.is_dir() else version.path.parent
    file = folder / "assets.extra" / "tf_serving_warmup_requests"
    if not file.exists():
        return
    records = await asyncio.to_thread(_read, file)
    for number, record in enumerate(records, 1):
        kind = record.WhichOneof("log_type")
        try:
            if kind is None:
                raise Error("it is not a predict, classify, regress or multi-inference log")
            request = getattr(record, kind).request
            for _ in range(version.settings.warmup_rounds):
                inference = Inference(version, Timing(version.settings.timeout))
                await _CALLS[kind](inference, request, request.SerializeToString())
        except Error as error:
            raise Error(f"{file}: warm-up record {number} failed: {error}") from None
    logs.info("replayed warm-up records", model=version.name, version=version.number, records=len(records))


def _read(file: Path) -> list[Message]:
    """A TFRecord file: each record is a length and then data, with a checksum after each."""
    data, at = file.read_bytes(), 0
    records: list[Message] = []

    def take(size: int) -> bytes:
        nonlocal at
        part, at = data[at : at + size], at + size + _CHECKSUM.size
        if data[at - _CHECKSUM.size : at] != _CHECKSUM.pack(masked_crc32c(part)):
            raise FormatError(f"{file}: record {len(records) + 1} is damaged, cut short or compressed")
        return part

    while at < len(data):
        if len(records) == MAX_RECORDS:
            raise Error(f"{file}: there may be at most {MAX_RECORDS} warm-up records")
        try:
            records.append(messages.PredictionLog.FromString(take(*_LENGTH.unpack(take(_LENGTH.size)))))
        except DecodeError:
            raise FormatError(f"{file}: record {len(records) + 1} is not a PredictionLog") from None
    return records
