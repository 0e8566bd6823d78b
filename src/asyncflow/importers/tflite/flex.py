"""Flex ops: TensorFlow nodes inside a TFLite model, as `SELECT_TF_OPS` leaves them."""

from typing import Any

from asyncflow.errors import needs_extra
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tflite.flatbuffer import Damage
from asyncflow.importers.tflite.registry import Builtin, Invocation

PREFIX = "CUSTOM:Flex"


def flex_builtin(name: str) -> Builtin | None:
    is_known = name.startswith(PREFIX) and name.removeprefix(PREFIX) in all_converters()
    return Builtin(_convert, takes_stored=True) if is_known else None


def _convert(node: Invocation, *operands: Any) -> list[Any]:
    # Most models have no such op, and start sooner without protobuf.
    with needs_extra("tensorflow", "A Flex op"):
        from flatbuffers import flexbuffers
        from google.protobuf.message import DecodeError

        from asyncflow.importers.tensorflow.decoding import node_from_bytes
    try:
        definition = node_from_bytes(
            flexbuffers.GetRoot(node.operator.custom_options).AsVector[1].AsStringBytes
        )
    except DecodeError as error:
        raise Damage(f"its options can't be read: {error}") from error
    # TensorFlow's resources are constants until they are seen to be written, which takes a second pass.
    if all_converters()[definition.op].access in ("read", "write"):
        raise Unsupported("TensorFlow's variables and tables inside a TFLite model")
    return Conversion(node.conversion.path.name, node.conversion.path).convert(definition, operands).flat
