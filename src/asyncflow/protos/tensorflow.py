"""TensorFlow's tensors, signatures and examples: the messages that both the importer and the server use."""

import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from asyncflow.ir import STRING, Array, DType
from asyncflow.ir.dtypes import DTYPES, dtype_name
from asyncflow.protos.schema import Message, Schema, declare

# Each `DataType`, in order of its number, with the dtype that holds it here if one does.
_DATA_TYPES = {
    "INVALID": None, "FLOAT": "float32", "DOUBLE": "float64", "INT32": "int32", "UINT8": "uint8",
    "INT16": "int16", "INT8": "int8", "STRING": "string", "COMPLEX64": "complex64", "INT64": "int64",
    "BOOL": "bool", "QINT8": "int8", "QUINT8": "uint8", "QINT32": "int32", "BFLOAT16": "bfloat16",
    "QINT16": "int16", "QUINT16": "uint16", "UINT16": "uint16", "COMPLEX128": "complex128", "HALF": "float16",
    "RESOURCE": None, "VARIANT": None, "UINT32": "uint32", "UINT64": "uint64", "FLOAT8_E5M2": "float8_e5m2",
    "FLOAT8_E4M3FN": "float8_e4m3fn", "FLOAT8_E4M3FNUZ": "float8_e4m3fnuz", "FLOAT8_E4M3B11FNUZ": None,
    "FLOAT8_E5M2FNUZ": "float8_e5m2fnuz", "INT4": "int4", "UINT4": "uint4", "INT2": "int2", "UINT2": "uint2",
    "FLOAT4_E2M1FN": "float4_e2m1fn",
}  # fmt: skip
# A reference type's number is its element type's plus this.
_REFERENCE = 100
_NAMES = dict(enumerate(_DATA_TYPES))
_NUMBERS = {_DATA_TYPES[name]: number for number, name in _NAMES.items() if not name.startswith("Q")}
_ENUM = " ".join(f"DT_{name} = {n}; DT_{name}_REF = {n + _REFERENCE};" for n, name in _NAMES.items())

# The field that lists each dtype's elements, and the dtype of its entries. Other integers are in `int_val`.
LISTED_FIELDS = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
    "string": ("string_val", "string"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "float16": ("half_val", "uint16"),
    "bfloat16": ("half_val", "uint16"),
}

messages: Schema = declare(
    "tensorflow",
    f"enum DataType {{ {_ENUM} }}"
    """
    message TensorShapeProto {
      message Dim { int64 size = 1; string name = 2; }
      repeated Dim dim = 2;
      bool unknown_rank = 3;
    }
    message TensorProto {
      DataType dtype = 1;
      TensorShapeProto tensor_shape = 2;
      int32 version_number = 3;
      bytes tensor_content = 4;
      repeated float float_val = 5;
      repeated double double_val = 6;
      repeated int32 int_val = 7;
      repeated bytes string_val = 8;
      repeated float scomplex_val = 9;
      repeated int64 int64_val = 10;
      repeated bool bool_val = 11;
      repeated double dcomplex_val = 12;
      repeated int32 half_val = 13;
      repeated uint32 uint32_val = 16;
      repeated uint64 uint64_val = 17;
      bytes float8_val = 18;
    }
    message TensorInfo {
      message CooSparse {
        string values_tensor_name = 1;
        string indices_tensor_name = 2;
        string dense_shape_tensor_name = 3;
      }
      message CompositeTensor {
        message TypeSpec {
          enum Class { UNKNOWN = 0; SPARSE_TENSOR_SPEC = 1; INDEXED_SLICES_SPEC = 2; RAGGED_TENSOR_SPEC = 3; }
          Class type_spec_class = 1;
        }
        TypeSpec type_spec = 1;
        repeated TensorInfo components = 2;
      }
      oneof encoding { string name = 1; CooSparse coo_sparse = 4; CompositeTensor composite_tensor = 5; }
      DataType dtype = 2;
      TensorShapeProto tensor_shape = 3;
    }
    message SignatureDef {
      map<string, TensorInfo> inputs = 1;
      map<string, TensorInfo> outputs = 2;
      string method_name = 3;
      map<string, TensorProto> defaults = 4;
    }

    message BytesList { repeated bytes value = 1; }
    message FloatList { repeated float value = 1; }
    message Int64List { repeated int64 value = 1; }
    message Feature {
      oneof kind { BytesList bytes_list = 1; FloatList float_list = 2; Int64List int64_list = 3; }
    }
    message Features { map<string, Feature> feature = 1; }
    message Example { Features features = 1; }
    """,
)


def data_type_name(number: int) -> str:
    """A `DataType` in lower case, such as "resource"."""
    return _NAMES.get(number % _REFERENCE, f"number {number}").lower()


def dtype_of(number: int) -> DType:
    """The dtype for a `DataType`. Raises ValueError if there is none."""
    name = _DATA_TYPES.get(_NAMES.get(number % _REFERENCE, ""))
    if name is None:
        raise ValueError(f"an array can't have the data type '{data_type_name(number)}'")
    return DTYPES[name]


def data_type_of(dtype: DType) -> int:
    """The `DataType` for a dtype. Raises ValueError if there is none."""
    if dtype_name(dtype) not in _NUMBERS:
        raise ValueError(f"TensorFlow has no data type for {dtype_name(dtype)}")
    return _NUMBERS[dtype_name(dtype)]


def shape_of(shape: Message) -> tuple[int | None, ...] | None:
    """A `TensorShapeProto`, with None for an unknown size or rank."""
    return None if shape.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def array_of(tensor: Message, spend: Callable[[int], None] = lambda count: None) -> Array:
    """A `TensorProto`'s elements. Raises ValueError.

    A short list repeats its last element, so a small message can stand for a huge array. One that lists at
    most one element becomes a broadcast view, which takes no memory. `spend` is told the bytes of any other.
    """
    dtype, shape = dtype_of(tensor.dtype), [dim.size for dim in tensor.tensor_shape.dim]
    if min(shape, default=0) < 0 or tensor.tensor_shape.unknown_rank:
        raise ValueError(f"a tensor's shape must be fully known, not {shape_of(tensor.tensor_shape)}")
    count, content = math.prod(shape), tensor.tensor_content
    if content:
        spend(len(content))
        if dtype == STRING:
            return np.array(split_strings(content, count), object).reshape(shape)
        if len(content) != count * dtype.itemsize:
            raise ValueError(f"{count} {dtype_name(dtype)} elements don't take {len(content)} bytes")
        return _from_bytes(content, dtype).reshape(shape)
    listed = _listed(tensor, dtype)
    if len(listed) > count > 0:
        raise ValueError(f"{len(listed)} elements are too many for shape {shape}")
    if len(listed) > 1:
        # A repeated string is shared here, but not by the ops that use it.
        repeated = sys.getsizeof(listed[-1]) if dtype == STRING else 0
        spend(count * dtype.itemsize + (count - len(listed)) * repeated)
    if len(listed) == count or count == 0:
        return listed[:count].reshape(shape)
    if len(listed) > 1:
        padded = np.pad(listed, (0, count - len(listed)), "edge")
        padded.flags.writeable = False
        return padded.reshape(shape)
    only = listed if len(listed) else np.full(1, b"" if dtype == STRING else 0, dtype)
    return np.broadcast_to(only.reshape(()), shape)


def split_strings(content: bytes, count: int) -> list[bytes]:
    """Strings that are stored as all their lengths, and then all their bytes."""
    lengths, at = read_varints(content, 0, count)
    return cut_strings(content, at, lengths)


def read_varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    """`count` varints from offset `at`, and the offset after them."""
    numbers: list[int] = []
    number = shift = 0
    while len(numbers) < count:
        if at >= len(data) or shift > 63:
            raise ValueError("a number is cut short")
        byte, at = data[at], at + 1
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers, at


def cut_strings(data: bytes, at: int, lengths: Sequence[int]) -> list[bytes]:
    if at + sum(lengths) != len(data):
        raise ValueError("the strings' lengths don't add up to their bytes")
    strings = []
    for length in lengths:
        strings.append(data[at : at + length])
        at += length
    return strings


def _from_bytes(content: bytes, dtype: DType) -> Array:
    return np.frombuffer(content, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(content, dtype)


def _listed(tensor: Message, dtype: DType) -> Array:
    if dtype_name(dtype).startswith(("float8", "float4")):
        return _from_bytes(tensor.float8_val, dtype)
    field, entry = LISTED_FIELDS.get(dtype_name(dtype), ("int_val", "int32"))
    values = getattr(tensor, field)
    if field == "half_val":
        return np.array(values, np.int32).astype(np.uint16).view(dtype)
    listed = np.fromiter(values, DTYPES[entry], len(values))
    return listed.view(dtype) if dtype.kind == "c" else listed.astype(dtype, copy=False)
