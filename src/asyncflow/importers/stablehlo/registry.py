"""The table from StableHLO's ops to the functions that trace them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

from asyncflow.importers.common.registry import Unsupported, import_converters, keywords_of
from asyncflow.importers.mlir_syntax.attributes import Type
from asyncflow.ir import DType
from asyncflow.ir.dtypes import DTYPES

F = TypeVar("F", bound=Callable[..., Any])

# How a converter gets its operands: as whole arrays; as arrays that broadcast together, if it works element
# by element; or as `Value`s, if it asks how they were made.
Takes = Literal["arrays", "elements", "values"]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    takes: Takes
    keywords: tuple[str, ...]


_CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, takes: Takes = "arrays") -> Callable[[F], F]:
    """Registers a function as the converter of these ops.

    It takes the operands by position, and the attributes that it needs as keyword-only parameters. Some
    keywords are special: `operation` and `conversion`; `regions`, which includes the functions that a custom
    call names; and `dtype` and `shape`, as the first result declares them.
    It returns an array or a `Value`; or a list of them, if the op may have several results.
    """

    def register(function: F) -> F:
        _CONVERTERS.update(dict.fromkeys(names, Converter(function, takes, keywords_of(function))))
        return function

    return register


@cache
def all_converters() -> dict[str, Converter]:
    import_converters("asyncflow.importers.stablehlo.converters")
    return _CONVERTERS


def dtype_of(type: Type) -> DType:
    if type.element not in DTYPES:
        raise Unsupported(f"the type {type.element[:80]} is not supported; export the model in another")
    return DTYPES[type.element]
