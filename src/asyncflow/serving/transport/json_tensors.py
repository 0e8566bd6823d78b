"""JSON to arrays and back, with the tokens NaN and Infinity, and with no silent change of a value."""

import base64
import binascii
import json
import math
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import orjson

from asyncflow.ir import STRING, Array, DType
from asyncflow.ir.dtypes import DTYPES, dtype_name, is_float, is_integer, portable
from asyncflow.ir.types import MAX_RANK
from asyncflow.serving.refusals import Code, Refusal

# Parsed, a value of two bytes takes tens of them.
MAX_JSON_VALUES = 2**24

# A string, which is passed over, or a spelling that TF Serving and Triton read and Python doesn't.
_OTHER_SPELLINGS = re.compile(rb'"(?:[^"\\]|\\.)*+"?|-NaN|Inf\b', re.DOTALL)
_RESPELT = {b"-NaN": b"NaN", b"Inf": b"Infinity"}

_KIND_NAMES = {
    int: "an integer",
    float: "a number with a point",
    bool: "true or false",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
}
_ACCEPTED: dict[DType, set[type]] = {
    **{dtype: {int, float} for dtype in DTYPES.values() if is_float(dtype)},
    **{dtype: {int} for dtype in DTYPES.values() if is_integer(dtype)},
    DTYPES["bool"]: {bool},
    STRING: {str, dict},
}


def parse_object(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        message = f"the body has more than {MAX_JSON_VALUES} JSON values. Send binary tensors, or use gRPC"
        raise Refusal(message, Code.RESOURCE_EXHAUSTED, 413)
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError:
        value = _parse_leniently(body)
    if type(value) is not dict:
        raise Refusal(f"the body must be a JSON object, not {describe(value)}")
    return value


def _parse_leniently(body: bytes) -> Any:
    """Only Python's slower parser reads NaN and Infinity."""
    if b"Inf" in body or b"-NaN" in body:
        body = _OTHER_SPELLINGS.sub(lambda match: _RESPELT.get(match[0], match[0]), body)
    try:
        return json.loads(body, parse_float=_finite)
    except RecursionError:
        raise Refusal("the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is out of range")
    return number


def describe(value: Any) -> str:
    return _KIND_NAMES[type(value)]


def field_of(fields: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    """A null counts as left out. Without a default, the field is required."""
    value = default if fields.get(name) is None else fields[name]
    if type(value) is not kind:
        found = f"not {describe(value)}" if name in fields else "and is missing"
        raise Refusal(f"'{name}' must be {describe(kind())}, {found}")
    return value


def is_base64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and "b64" in value


def array_from_json(value: Any, dtype: DType, name: str) -> Array:
    """Nested lists as an array. The shape comes from the nesting."""
    if dtype not in _ACCEPTED:
        raise Refusal(f"input '{name}' is {dtype_name(dtype)}, which JSON can't carry", Code.UNIMPLEMENTED)
    shape: list[int] = []
    items, kinds = [value], {type(value)}
    while list in kinds:
        if len(kinds) > 1 or len(set(map(len, items))) > 1:
            raise Refusal(
                f"input '{name}' is ragged: its lists differ in length or depth on axis {len(shape)}"
            )
        if len(shape) == MAX_RANK:
            raise Refusal(f"input '{name}' is nested more than {MAX_RANK} deep")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
        kinds = set(map(type, items))
    if not kinds <= _ACCEPTED[dtype]:
        wrong = next(item for item in items if type(item) not in _ACCEPTED[dtype])
        shown = "" if isinstance(wrong, dict) or wrong is None else f" ({json.dumps(wrong):.40})"
        raise Refusal(f"input '{name}' is {dtype_name(dtype)}, but holds {describe(wrong)}{shown}")
    if dtype == STRING:
        return np.array([string_from_json(item, name) for item in items], STRING).reshape(shape)
    return numbers_as(items, dtype, name).reshape(shape)


def numbers_as(numbers: Any, dtype: DType, name: str) -> Array:
    """A list of Python numbers as an array, unless one is out of range."""
    try:
        with np.errstate(over="raise"):
            if dtype.isbuiltin == 1:
                return np.array(numbers, dtype)
            wide = np.array(numbers, np.float64)
            array = wide.astype(dtype)
        # The narrow types wrap round or saturate without a word.
        back = array.astype(np.float64)
        if np.all(np.isfinite(back) == np.isfinite(wide) if is_float(dtype) else back == wide):
            return array
    except (OverflowError, FloatingPointError):
        pass
    raise Refusal(f"input '{name}' holds a number that is out of range for {dtype_name(dtype)}")


def string_from_json(item: Any, name: str) -> bytes:
    try:
        if type(item) is str:
            return item.encode()
        if is_base64(item) and type(item["b64"]) is str:
            text = "".join(item["b64"].split()).replace("-", "+").replace("_", "/")
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except (binascii.Error, ValueError) as error:
        raise Refusal(f"input '{name}' holds a string that can't be decoded: {error}") from None
    raise Refusal(f'input \'{name}\' may hold text or {{"b64": "..."}}, and no other object')


def json_ready(array: Array, name: str, write_string: Callable[[bytes], Any]) -> Any:
    """An array in a form that `dump` takes, and that has the same rows."""
    if array.dtype == STRING:
        strings = np.empty(array.size, object)
        strings[:] = [write_string(item) for item in array.flat]
        return strings.reshape(array.shape).tolist()
    if array.dtype not in _ACCEPTED:
        raise Refusal(f"output '{name}' is {dtype_name(array.dtype)}, which JSON can't carry; use gRPC")
    array = array.astype(portable(array.dtype), copy=False)
    return np.ascontiguousarray(array) if array.ndim else array[()]


def dump(value: Any) -> bytes:
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in text:  # That may be how orjson wrote NaN or infinity.
        return json.dumps(value, separators=(",", ":"), default=lambda array: array.tolist()).encode()
    return text
