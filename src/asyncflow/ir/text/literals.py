"""Numbers, types and tensors as text, each with the function that reads it back."""

import base64
import math
import re
import struct
from typing import Any

import ml_dtypes
import numpy as np

from asyncflow.ir.dtypes import BOOL, DTYPES, STRING, Array, DType, dtype_name, frozen, is_integer
from asyncflow.ir.stored import (
    INTEGERS,
    MAX_NESTING,
    stored_size,
    string_tensor,
    tensor_bytes,
    tensor_from_bytes,
    tensor_type,
)
from asyncflow.ir.text.tokens import Tokens, quoted, unquoted, word_or_quoted
from asyncflow.ir.types import CHAIN, SequenceType, TensorType, Type, fixed_shape

# Larger tensors go to the end of the file, out of the reader's way, and their numbers into base64.
MAX_INLINE_ELEMENTS = 32

_WORDS = {"none": None, "true": True, "false": False, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER_START = re.compile(r"[-+]?\.?[0-9]")


def scalar_text(value: bool | int | float | str | bytes | None) -> str:
    if isinstance(value, str | bytes):
        return quoted(value)
    if isinstance(value, float) and math.isnan(value):
        bits = struct.pack(">d", value)
        return "nan" if bits == struct.pack(">d", math.nan) else f"nan:0x{bits.hex()}"
    return repr(value).lower()


def read_scalar(tokens: Tokens, what: str = "a value") -> Any:
    token = tokens.peek()
    if token.startswith('"'):
        return tokens.string()
    if token.startswith('b"'):
        if not token.isascii():
            raise tokens.error("bytes must be written in ASCII, with \\x escapes")
        with tokens.blame():
            return unquoted(tokens.take()).encode("latin-1")
    if token in _WORDS:
        return _WORDS[tokens.take()]
    if token.startswith("nan:0x"):
        return struct.unpack(">d", bytes.fromhex(tokens.take().removeprefix("nan:0x")))[0]
    if _INTEGER.fullmatch(token):
        return read_integer(tokens)
    if _NUMBER_START.match(token):
        return float(tokens.take())
    raise tokens.expected(what)


def read_integer(tokens: Tokens, what: str = "an integer") -> int:
    if not _INTEGER.fullmatch(tokens.peek()):
        raise tokens.expected(what)
    if len(tokens.peek()) > 21 or int(tokens.peek()) not in INTEGERS:
        raise tokens.error("an integer must fit in 64 bits")
    return int(tokens.take())


def type_text(type: Type) -> str:
    if isinstance(type, TensorType):
        sizes = ["..."] if type.shape is None else [_size_text(stored_size(size)) for size in type.shape]
        return f"{dtype_name(type.dtype)}[{', '.join(sizes)}]"
    if isinstance(type, SequenceType):
        return f"{'optional' if type.optional else 'sequence'}<{type_text(type.item)}>"
    return "chain"


def _size_text(size: int | str | None) -> str:
    return "?" if size is None else word_or_quoted(size) if isinstance(size, str) else str(size)


def read_type(tokens: Tokens, depth: int = 0) -> Type:
    if tokens.accept("chain"):
        return CHAIN
    if tokens.peek() not in ("sequence", "optional"):
        return _read_tensor_type(tokens)
    if depth >= MAX_NESTING:
        raise tokens.error(f"a type nests over {MAX_NESTING} deep")
    optional = tokens.take() == "optional"
    tokens.expect("<")
    item = read_type(tokens, depth + 1)
    tokens.expect(">")
    return SequenceType(item, optional)


def _read_tensor_type(tokens: Tokens) -> TensorType:
    if tokens.peek() not in DTYPES:
        raise tokens.expected("a type, such as float32[n, 3]")
    with tokens.blame():
        dtype = DTYPES[tokens.take()]
        if tokens.peek(1) != "...":
            return tensor_type(dtype, tokens.items("[", "]", lambda: _read_size(tokens)))
    for token in ("[", "...", "]"):
        tokens.expect(token)
    return TensorType(None, dtype)


def _read_size(tokens: Tokens) -> int | str | None:
    if tokens.accept("?"):
        return None
    return read_integer(tokens) if _INTEGER.fullmatch(tokens.peek()) else tokens.name("a size")


def tensor_text(array: Array) -> str:
    head = type_text(TensorType(array.shape, array.dtype))
    if array.dtype == STRING:
        return f"{head}({', '.join(map(_string_text, array.flat))})"
    if array.size <= MAX_INLINE_ELEMENTS:
        with np.errstate(all="ignore"):
            numbers = [_shortest(element, array.dtype) for element in array.flat]
        # Decimals can't spell every bit pattern, such as a NaN's payload.
        if tensor_bytes(_from_numbers(numbers, array.dtype)) == tensor_bytes(array):
            return f"{head}({', '.join(map(_number_text, numbers))})"
    return f'{head}(base64 "{base64.b64encode(tensor_bytes(array)).decode()}")'


def _string_text(item: bytes) -> str:
    try:
        return quoted(item.decode())
    except UnicodeDecodeError:
        return quoted(item)


def _shortest(element: Any, dtype: DType) -> Any:
    """A Python number with few digits that gives `element` back."""
    if dtype == BOOL or is_integer(dtype):
        return bool(element) if dtype == BOOL else int(element)
    if dtype.kind == "c":
        return complex(float(str(element.real)), float(str(element.imag)))
    return float(str(element))


def _number_text(number: Any) -> str:
    if isinstance(number, complex):
        return f"({scalar_text(number.real)}, {scalar_text(number.imag)})"
    return scalar_text(number)


def _from_numbers(numbers: list[Any], dtype: DType) -> Array:
    if dtype == BOOL or is_integer(dtype):
        return np.array(numbers, dtype)
    with np.errstate(all="ignore"):
        return np.array(numbers, np.complex128 if dtype.kind == "c" else np.float64).astype(dtype)


def read_tensor(tokens: Tokens, type: Type) -> Array:
    """The elements in brackets that follow a tensor's type."""
    if not isinstance(type, TensorType) or type.shape is None:
        raise tokens.error(f"a tensor can't have the type {type}")
    if (shape := fixed_shape(type)) is None:
        raise tokens.error(f"a tensor's sizes must be numbers, unlike those of {type}")
    dtype = type.dtype
    with tokens.blame():
        if tokens.peek(1) == "base64":
            tokens.expect("(")
            tokens.expect("base64")
            raw = np.frombuffer(base64.b64decode(tokens.string(), validate=True), np.uint8)
            tokens.expect(")")
            return tensor_from_bytes(dtype, shape, raw)
        elements = tokens.items("(", ")", lambda: _read_element(tokens, dtype))
        if len(elements) != math.prod(shape):
            raise ValueError(f"{type} has {math.prod(shape)} elements, not {len(elements)}")
        if dtype == STRING:
            return string_tensor(elements, shape)
        return frozen(_from_numbers(elements, dtype).reshape(shape))


def _read_element(tokens: Tokens, dtype: DType) -> Any:
    at = tokens.at
    if dtype.kind == "c" and tokens.peek() == "(":
        parts = tokens.items("(", ")", lambda: _read_element(tokens, DTYPES["float64"]))
        if len(parts) != 2:
            raise tokens.error("a complex number is (real, imaginary)", at)
        return complex(*parts)
    value = read_scalar(tokens, "an element")
    if dtype == STRING:
        value = value.encode() if isinstance(value, str) else value
        fits = isinstance(value, bytes)
    elif dtype == BOOL:
        fits = isinstance(value, bool)
    elif is_integer(dtype):
        bounds = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        fits = type(value) is int and bounds.min <= value <= bounds.max
    else:
        fits = type(value) in (int, float)
    if not fits:
        raise tokens.error(f"{tokens.all[at][:40]} is not a possible {dtype_name(dtype)}", at)
    return value
