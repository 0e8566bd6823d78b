"""The protocol's data types, and its raw form of a tensor."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from asyncflow.ir import STRING, Array, DType
from asyncflow.ir.dtypes import DTYPES, dtype_name
from asyncflow.serving.refusals import Code, Refusal

_DTYPES = {
    "BOOL": DTYPES["bool"],
    **{
        f"{kind}{bits}".upper(): DTYPES[f"{kind}{bits}"]
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    "BF16": DTYPES["bfloat16"],
    "BYTES": STRING,
}
DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_LENGTH = struct.Struct("<I")


def dtype_of(name: str, datatype: str) -> DType:
    if datatype not in _DTYPES:
        raise Refusal(
            f"input {name!r:.80} has datatype {datatype!r:.40}; expected one of {', '.join(_DTYPES)}"
        )
    return _DTYPES[datatype]


def datatype_of(name: str, array: Array) -> str:
    if array.dtype not in DATATYPES:
        message = f"output '{name}' is {dtype_name(array.dtype)}, for which this protocol has no datatype"
        raise Refusal(message, Code.UNIMPLEMENTED)
    return DATATYPES[array.dtype]


def shaped(name: str, elements: Array, shape: Sequence[int]) -> Array:
    if elements.size != math.prod(shape):
        raise Refusal(
            f"input {name!r:.80} has {elements.size} elements, which don't fill shape {list(shape)}"
        )
    return elements.reshape(shape)


def from_raw(name: str, data: bytes, dtype: DType, shape: Sequence[int]) -> Array:
    if dtype == STRING:
        return shaped(name, np.array(_strings(name, data, math.prod(shape)), STRING), shape)
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise Refusal(f"input {name!r:.80} has {len(data)} bytes, but shape {list(shape)} takes {size}")
    # Native kernels count on a bool being 0 or 1.
    flat = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return flat.reshape(shape)


def to_raw(array: Array) -> bytes:
    if array.dtype == STRING:
        return b"".join([part for item in array.flat for part in (_LENGTH.pack(len(item)), item)])
    return array.tobytes()


def _strings(name: str, data: bytes, count: int) -> list[bytes]:
    strings: list[bytes] = []
    at = 0
    while len(strings) < count and at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings.append(data[start:at])
    if at != len(data):
        raise Refusal(f"input {name!r:.80} is not {count} strings, each after its 4-byte length")
    return strings
