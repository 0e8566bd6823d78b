"""ONNX's tensors and types, as arrays and IR types."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from asyncflow.errors import FormatError, UnsupportedError
from asyncflow.importers.common.files import refuse_pointer
from asyncflow.importers.common.limits import bounded, count_file, spend_bytes, spend_steps
from asyncflow.importers.onnx.large_tensors import read_bytes
from asyncflow.ir import BOOL, STRING, Array, DType, SequenceType, Size, Type, tensor
from asyncflow.ir.dtypes import DTYPES, frozen, is_float
from asyncflow.ir.stored import string_tensor
from asyncflow.ir.types import MAX_RANK

# In the order of `TensorProto.DataType`, from 1.
_ELEMENT_NAMES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 complex128
    bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu
    uint2 int2 float6_e2m3fn float6_e3m2fn
"""
_ELEMENTS = {code: DTYPES[name] for code, name in enumerate(_ELEMENT_NAMES.split(), 1)}
_CODES = {dtype: code for code, dtype in _ELEMENTS.items()}


def dtype_of(code: int) -> DType:
    if code not in _ELEMENTS:
        raise UnsupportedError(f"the ONNX element type {code} is not supported")
    return _ELEMENTS[code]


def declared_type(proto: onnx.TypeProto, named: Callable[[str], Size | None] = lambda name: None) -> Type:
    """`named` gives the size for a `dim_param`, or None for one that equals no other."""
    kind = proto.WhichOneof("value")
    if kind == "sequence_type":
        return SequenceType(declared_type(proto.sequence_type.elem_type))
    if kind == "optional_type":
        return SequenceType(declared_type(proto.optional_type.elem_type), optional=True)
    if kind != "tensor_type":
        raise UnsupportedError(f"a value of {kind or 'no declared type'} is not supported; use a tensor")
    dtype = dtype_of(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return tensor(None, dtype)
    if len(proto.tensor_type.shape.dim) > MAX_RANK:
        raise UnsupportedError(f"rank {len(proto.tensor_type.shape.dim)} is over the limit of {MAX_RANK}")
    # Some exporters write an unknown size as -1.
    sizes = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else named(size.dim_param)
        for size in proto.tensor_type.shape.dim
    )
    return tensor(sizes, dtype)


def type_proto(type: Type) -> onnx.TypeProto:
    if isinstance(type, SequenceType):
        wrap = onnx.helper.make_optional_type_proto if type.optional else onnx.helper.make_sequence_type_proto
        return wrap(type_proto(type.item))
    shape = getattr(type, "shape", None)
    sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return onnx.helper.make_tensor_type_proto(_CODES[getattr(type, "dtype", STRING)], sizes)


def array_of(
    proto: onnx.TensorProto, model_path: Path | None, read: Callable[[], Array] | None = None
) -> Array:
    """`model_path` is where external data is looked for. `read` gives raw data that was left in the file."""
    dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
    try:
        _require_possible(shape)
        array = _elements(proto, dtype, shape, model_path, read)
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"the tensor '{proto.name}' is damaged: {error}") from error
    # The file holds it, but a subgraph is read again at each use, and tensors may share their data.
    text = sum(map(len, array.flat)) if dtype == STRING else 0
    spend_bytes(array.nbytes + text, f"the tensor '{proto.name}'")
    spend_steps()
    return array


def _require_possible(shape: Sequence[int]) -> None:
    bounded(len(shape), "its rank", MAX_RANK)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {tuple(shape)}")


def _elements(
    proto: onnx.TensorProto,
    dtype: DType,
    shape: tuple[int, ...],
    model_path: Path | None,
    read: Callable[[], Array] | None,
) -> Array:
    if dtype == STRING:
        return string_tensor(list(proto.string_data), shape)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        read = partial(_external_bytes, proto, model_path)
    if read is not None:
        raw = read()
        if _bits(dtype) >= 8:
            return frozen(raw.view(dtype).reshape(shape))
        proto = onnx.TensorProto(data_type=proto.data_type, dims=shape, raw_data=raw.tobytes())
    if _bits(dtype) < 8:
        # `onnx` may make room for the whole shape before it looks at the data.
        held = 8 * len(proto.raw_data) + 32 * len(proto.int32_data)
        bounded(math.prod(shape), "the number of its elements", held // _bits(dtype))
    return frozen(numpy_helper.to_array(proto).view(dtype))


def dense_array_of(proto: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = array_of(proto.values, model_path), array_of(proto.indices, model_path)
    try:
        _require_possible(proto.dims)
        spend_bytes(math.prod(proto.dims) * values.itemsize, f"the sparse tensor '{proto.values.name}'")
        dense = np.full(tuple(proto.dims), b"" if values.dtype == STRING else 0, values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError) as error:
        raise FormatError(f"the sparse tensor '{proto.values.name}' is damaged: {error}") from error
    dense.flags.writeable = False
    return dense


def _bits(dtype: DType) -> int:
    """How many an element takes in a file."""
    if dtype.itemsize > 1 or dtype == BOOL:
        return 8 * dtype.itemsize
    return int((ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits)


def _external_bytes(proto: onnx.TensorProto, model_path: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    try:
        file = _external_file(location, model_path)
        count_file(file)
        with file.open("rb") as stream:
            refuse_pointer(file, stream.read(64))
            offset, available = int(entries.get("offset", 0)), stream.seek(0, os.SEEK_END)
            expected = -(-math.prod(proto.dims) * _bits(dtype_of(proto.data_type)) // 8)
            length = int(entries.get("length", 0)) or expected
            if min(offset, length) < 0 or offset + length > available:
                raise ValueError(
                    f"it takes {length} bytes from offset {offset}, but '{location}' has {available}; "
                    "copy that file again"
                )
            return read_bytes(stream, offset, length)
    except OSError as error:
        raise FormatError(f"can't read the external data file '{location:.200}': {error.strerror}") from error


def _external_file(location: str, model_path: Path | None) -> Path:
    if model_path is None:
        raise FormatError(f"its weights are in the file '{location}': load the model by its path")
    file = Path(os.path.realpath(model_path.parent / location))
    # A download cache links the model and its data into one other folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    named_inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (named_inside and any(map(file.is_relative_to, folders))):
        raise FormatError(
            f"the external data file '{location}' is outside the model's folder. Copy it in, beside the model"
        )
    if not file.is_file():
        raise FormatError(f"the external data file '{location}' is missing; keep it beside the model")
    return file
