"""A request's `TensorProto`s as arrays, and arrays as a reply's."""

import math

import numpy as np

from asyncflow.ir import STRING, Array
from asyncflow.ir.dtypes import dtype_name
from asyncflow.protos import Message
from asyncflow.protos.tensorflow import LISTED_FIELDS, array_of, data_type_of, dtype_of
from asyncflow.serving.refusals import Refusal
from asyncflow.serving.transport.budget import Allowance

_SMALL_INTEGERS = ("int8", "int16", "uint8", "uint16")


def read_tensor(name: str, tensor: Message, allowance: Allowance) -> Array:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    try:
        dtype = dtype_of(tensor.dtype)
        allowance.spend(name, shape, dtype.itemsize)
        if dtype == STRING and tensor.string_val:
            # The last string stands for all those that are left out.
            repeats = max(0, math.prod(shape) - len(tensor.string_val))
            allowance.spend(name, [repeats], len(tensor.string_val[-1]) if repeats else 0)
        if dtype_name(dtype) in _SMALL_INTEGERS and tensor.int_val:
            bounds = np.iinfo(dtype)
            if min(tensor.int_val) < bounds.min or max(tensor.int_val) > bounds.max:
                raise ValueError(f"a number is out of range for {dtype}")
        return array_of(tensor)
    except ValueError as error:
        raise Refusal(f"input {name!r:.80}: {error}") from None


def write_tensor(name: str, array: Array, tensor: Message, as_content: bool = False) -> None:
    """Fills in the typed lists, which is where TF Serving's clients look."""
    try:
        tensor.dtype = data_type_of(array.dtype)
    except ValueError as error:
        raise Refusal(f"output '{name}': {error}") from None
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    kind, flat = dtype_name(array.dtype), array.ravel()
    if as_content and kind != "string":
        tensor.tensor_content = flat.tobytes()
    elif kind in LISTED_FIELDS:
        field, entry = LISTED_FIELDS[kind]
        getattr(tensor, field).extend((flat if entry == kind else flat.view(entry)).tolist())
    elif "int" in kind:
        tensor.int_val.extend(flat.tolist())
    else:
        tensor.float8_val = flat.tobytes()
