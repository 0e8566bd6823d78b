"""Python's `str` methods on each element, which is read as UTF-8; and NumPy's conversions of numbers."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow.ir import BOOL, INT64, STRING, Array, DType, TensorType, Value
from asyncflow.ir.dtypes import as_array
from asyncflow.ops.registry import OpDef, define
from asyncflow.ops.rules import broadcast_rows, broadcast_shapes, require

_DTYPES = {"s": STRING, "i": INT64, "b": BOOL}


def _decoded(item: Any) -> Any:
    return item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else item


def _define(name: str, signature: str, function: Callable[..., Any] | None = None) -> OpDef:
    """`signature` has a letter for each operand and for the result: string, integer or boolean."""
    *wanted, result = (_DTYPES[letter] for letter in signature.replace(">", ""))
    apply = function or getattr(str, name)

    def infer(*operands: Value) -> TensorType:
        given = [operand.dtype for operand in operands]
        require(given == wanted, f"{name} doesn't take {', '.join(str(x.type) for x in operands)}")
        return TensorType(broadcast_shapes(*(operand.tensor.shape for operand in operands)), result)

    def kernel(*operands: Any) -> Array:
        arrays = np.broadcast_arrays(*(np.asarray(x, dtype) for x, dtype in zip(operands, wanted)))
        items = [apply(*map(_decoded, row)) for row in zip(*(x.ravel().tolist() for x in arrays))]
        flat = np.array(items, result)
        return (as_array(flat) if result == STRING else flat).reshape(arrays[0].shape)

    return define(f"str_{name}", infer, kernel, rows=broadcast_rows)


_SIGNATURES = {
    "s>s": "capitalize lower swapcase title upper",
    "s>b": "isalnum isalpha isdecimal isdigit islower isnumeric isspace istitle isupper",
    "si>s": "expandtabs zfill",
    "sis>s": "center ljust rjust",
    "ssii>i": "count find index rfind rindex",
    "ssii>b": "endswith startswith",
    "sssi>s": "replace",
    "ss>s": "lstrip rstrip strip",
}
METHODS = {
    name: _define(name, signature) for signature, names in _SIGNATURES.items() for name in names.split()
}
# The three strips again, of white space.
TRIMS = {name: _define(f"{name}_space", "s>s", getattr(str, name)) for name in ("lstrip", "rstrip", "strip")}

length = _define("length", "s>i", len)
repeat = _define("repeat", "si>s", lambda text, count: text * count)
substring = _define("slice", "siii>s", lambda text, *bounds: text[slice(*bounds)])
# The last operand picks what is before the separator, the separator itself, or what is after it.
partition = _define("partition", "ssi>s", lambda text, separator, part: text.partition(separator)[part])
rpartition = _define("rpartition", "ssi>s", lambda text, separator, part: text.rpartition(separator)[part])


def _from_number_type(x: Value) -> TensorType:
    require(x.dtype.kind in "biufc", f"expected numbers, not {x.type}")
    return TensorType(x.tensor.shape, STRING)


from_number = define(
    "str_from_number", _from_number_type, lambda x: as_array(np.asarray(x).astype(str)), rows=broadcast_rows
)


def _to_number_type(x: Value, *, dtype: DType) -> TensorType:
    require(x.dtype == STRING and dtype.kind in "biufc", f"can't read {x.type} as {dtype}")
    return TensorType(x.tensor.shape, dtype)


def _to_number(x: Array, *, dtype: DType) -> Array:
    texts = np.asarray(x, object)
    return np.array([_decoded(item) for item in texts.flat], str).astype(dtype).reshape(texts.shape)


to_number = define("str_to_number", _to_number_type, _to_number, rows=broadcast_rows)


def _format_type(pattern: Value, x: Value) -> TensorType:
    require(pattern.dtype == STRING, f"the pattern must be a string, not {pattern.type}")
    return TensorType(broadcast_shapes(pattern.tensor.shape, x.tensor.shape), STRING)


def _format(pattern: Array, x: Array) -> Array:
    patterns, values = np.broadcast_arrays(
        np.asarray(pattern, object), np.asarray(x, getattr(x, "dtype", object))
    )
    texts = [_formatted(_decoded(each), _decoded(value)) for each, value in zip(patterns.flat, values.flat)]
    return as_array(np.array(texts, object)).reshape(patterns.shape)


def _formatted(pattern: str, value: Any) -> str:
    require(not re.search(r"%[-+ #0.\d]*?[1-9]\d{4}", pattern), "a width or precision is over 9999")
    return str(pattern % value)


# Python's `pattern % x`.
percent_format = define("str_format", _format_type, _format, rows=broadcast_rows)
