"""A request's bytes as a protobuf message."""

from typing import Any

from google.protobuf.message import DecodeError

from asyncflow.protos import Message
from asyncflow.serving.refusals import Refusal


def parsed(type: Any, data: bytes) -> Message:
    try:
        return type.FromString(data)
    except DecodeError:
        raise Refusal(f"the request is not a {type.DESCRIPTOR.full_name}") from None
