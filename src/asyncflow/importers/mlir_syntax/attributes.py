"""Parses MLIR's types and attributes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow.importers.mlir_syntax.scanner import STRING, WORD, Malformed, Scanner, unquoted
from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import DTYPES, is_float
from asyncflow.ir.types import MAX_RANK

_ELEMENT_NAMES = {
    "i1": "bool", "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64",
    "complex<f32>": "complex64", "complex<f64>": "complex128", "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2", "f8E4M3FNUZ": "float8_e4m3fnuz", "f8E5M2FNUZ": "float8_e5m2fnuz",
    "f8E8M0FNU": "float8_e8m0fnu", "f6E2M3FN": "float6_e2m3fn", "f6E3M2FN": "float6_e3m2fn",
    "f4E2M1FN": "float4_e2m1fn", "index": "int64",
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
}  # fmt: skip
_SIZE = re.compile(r"(\d+|\?|\*)x")
_NUMBER = re.compile(r"-?(?:0x[0-9A-Fa-f]+|\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)")
_ELEMENT = re.compile(rf"{_NUMBER.pattern}|true|false")
_SYMBOL = re.compile(r"[\w$.\-]+")
_DIALECT_NAME = re.compile(r"[!#][\w$.]+")
# Any such number fits in 64 bits.
_MAX_DIGITS = 18


@dataclass(frozen=True)
class Type:
    """`element` is a dtype's name, "resource", "variant", or the text of a type that we don't know."""

    element: str
    # None for any rank, or for what is no tensor.
    shape: tuple[int | None, ...] | None = None
    # What a resource or a variant holds.
    subtypes: tuple[Type, ...] = ()


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int | None, ...] | None


@dataclass(frozen=True)
class Symbol:
    name: str


@dataclass(frozen=True)
class Opaque:
    """An attribute of another dialect, or a constant whose elements aren't in the file."""

    text: str
    type: Type | None = None


def parse_type(scanner: Scanner) -> Type:
    if scanner.take("tensor"):
        scanner.expect("<")
        sizes = []
        while size := scanner.match(_SIZE):
            sizes.append(size[:-1])
        element = parse_type(scanner)
        if scanner.take(","):
            parse_attribute(scanner)
        scanner.expect(">")
        return Type(element.element, _sizes(scanner, sizes), element.subtypes)
    name = scanner.match(_DIALECT_NAME) or scanner.require(WORD, "a type")
    dialect, _, kind = name.partition(".")
    if dialect in ("!tf_type", "!tf"):
        # A TF1 reference variable's type is its element's, with "ref" after it.
        kind = kind.removesuffix("ref")
        kind = {"f32": "float32", "f64": "float64", "half": "float16"}.get(kind, kind)
        held = scanner.enclosed("<", lambda: parse_type(scanner), ">") if scanner.sees("<") else []
        return Type(kind, None, tuple(held))
    if scanner.sees("<"):
        name += f"<{scanner.balanced()}>"
    return Type(_ELEMENT_NAMES.get(name, name))


def _sizes(scanner: Scanner, sizes: list[str]) -> tuple[int | None, ...] | None:
    if len(sizes) > MAX_RANK or any(len(size) > _MAX_DIGITS for size in sizes):
        raise Malformed(scanner.line, f"a shape may have {MAX_RANK} sizes, of {_MAX_DIGITS} digits each")
    return None if "*" in sizes else tuple(int(size) if size.isdecimal() else None for size in sizes)


def parse_symbol(scanner: Scanner) -> Symbol:
    scanner.expect("@")
    return Symbol(scanner.match(_SYMBOL) or scanner.name())


def parse_dictionary(scanner: Scanner) -> dict[str, Any]:
    """A name without a value stands for true."""

    def entry() -> tuple[str, Any]:
        return scanner.name(), parse_attribute(scanner) if scanner.take("=") else True

    return dict(scanner.enclosed("{", entry, "}"))


def parse_attribute(scanner: Scanner) -> Any:
    """A bool, number, `bytes`, list, dict, array, `Type`, `Shape`, `Symbol` or `Opaque`."""
    if scanner.sees("["):
        return scanner.enclosed("[", lambda: parse_attribute(scanner), "]")
    if scanner.sees("{"):
        return parse_dictionary(scanner)
    if scanner.sees("@"):
        return parse_symbol(scanner)
    if scanner.sees("("):
        return _function_type(scanner)
    if scanner.sees("#"):
        return _dialect_attribute(scanner)
    if text := scanner.match(STRING):
        return unquoted(text)
    if number := scanner.match(_NUMBER):
        return _number(scanner, number)
    for word in ("true", "false", "unit"):
        if scanner.take(word):
            return word != "false"
    if scanner.take("dense"):
        return _dense(scanner)
    if scanner.take("array"):
        return [_untyped(item) for item in _ELEMENT.findall(scanner.balanced().partition(":")[2])]
    for word in ("dense_resource", "opaque", "sparse"):
        if scanner.take(word):
            return _opaque(scanner, word)
    return parse_type(scanner)


def _opaque(scanner: Scanner, name: str) -> Opaque:
    text = f"{name}<{scanner.balanced()}>" if scanner.sees("<") else name
    return Opaque(text, parse_type(scanner) if scanner.take(":") else None)


def _function_type(scanner: Scanner) -> Opaque:
    """A function's arguments and its return repeat these types."""
    scanner.balanced()
    scanner.expect("->")
    scanner.balanced() if scanner.sees("(") else parse_type(scanner)
    return Opaque("a function type")


def _dialect_attribute(scanner: Scanner) -> Any:
    name = scanner.require(_DIALECT_NAME, "an attribute")
    if name in ("#tf_type.shape", "#tf.shape"):
        return Shape(
            _sizes(scanner, [size.strip() for size in scanner.balanced().split("x") if size.strip()])
        )
    if name in ("#tf_type.func", "#tf.func"):
        return parse_symbol(Scanner(scanner.balanced()))
    return _opaque(scanner, name)


def _untyped(literal: str) -> bool | int | float:
    if literal in ("true", "false"):
        return literal == "true"
    if "0x" in literal:
        return int(literal, 16)
    return int(literal) if literal.lstrip("-").isdigit() else float(literal)


def _number(scanner: Scanner, literal: str) -> Any:
    element = parse_type(scanner).element if scanner.take(":") else ""
    if "float" in element and element in DTYPES:
        return float(_numbers([literal], DTYPES[element])[0])
    return _untyped(literal)


def _dense(scanner: Scanner) -> Array | Opaque:
    line, text = scanner.line, scanner.balanced().strip()
    scanner.expect(":")
    type = parse_type(scanner)
    if type.element not in DTYPES:
        return Opaque(f"a constant of {type.element}")
    shape = tuple(size for size in type.shape or () if size is not None)
    if shape != type.shape:
        raise Malformed(line, "a constant needs a static shape")
    try:
        elements = _elements(text, DTYPES[type.element], math.prod(shape))
        if elements.size == 1 and not text.startswith("["):
            return np.broadcast_to(elements.reshape(()), shape)
        return elements.reshape(shape)
    except (ValueError, OverflowError) as error:
        raise Malformed(line, f"the elements of a constant don't fit its type: {error}") from error


def _elements(text: str, dtype: DType, count: int) -> Array:
    if dtype.hasobject:
        return np.array([unquoted(item) for item in STRING.findall(text)], dtype)
    if text.startswith('"0x'):
        raw = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        if dtype.kind != "b":
            return raw.view(dtype)
        # Older printers pack eight booleans into a byte.
        return (raw if raw.size in (1, count) else np.unpackbits(raw, bitorder="little")[:count]).astype(bool)
    if stray := _ELEMENT.sub("", text).strip("[](), \t\r\n"):
        raise ValueError(f"{stray[:20]!r} is no number")
    if dtype.kind == "c":
        return _numbers(_ELEMENT.findall(text), np.finfo(dtype).dtype).view(dtype)
    return _numbers(_ELEMENT.findall(text), dtype)


def _numbers(literals: list[str], dtype: DType) -> Array:
    if not is_float(dtype):
        return np.array([_untyped(literal) for literal in literals], dtype)
    # A float in hexadecimal gives its bits: that is how infinities and NaN are written.
    numbers = np.array([0.0 if "0x" in literal else float(literal) for literal in literals]).astype(dtype)
    for at, literal in enumerate(literals):
        if "0x" in literal:
            numbers.view(f"u{dtype.itemsize}")[at] = int(literal, 16)
    return numbers
