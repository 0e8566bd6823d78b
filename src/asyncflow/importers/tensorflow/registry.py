"""The table from TensorFlow's ops to the functions that trace them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

from asyncflow.importers.common.registry import import_converters, keywords_of

F = TypeVar("F", bound=Callable[..., Any])

# What an op does with the resources among its inputs.
Access = Literal["read", "write", "forward"]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    access: Access | None
    keywords: tuple[str, ...]


_CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, access: Access | None = None) -> Callable[[F], F]:
    """Registers a function as the converter of these ops.

    It takes the node's inputs by position, lists flattened, and the attributes that it needs as keyword-only
    parameters, whose defaults must be TensorFlow's. Two keywords are special: `node` and `conversion`.
    It returns the op's one output, which may be a list; or, if the op has several, a dict from their names
    in TensorFlow, in order. It raises `Unsupported` for what it can't do, and ValueError for a bad node.

    Without `access`, a TensorFlow 1 variable among the inputs is read first.
    """

    def register(function: F) -> F:
        for name in names:
            if name in _CONVERTERS:
                raise ValueError(f"the op '{name}' has two converters")
            _CONVERTERS[name] = Converter(function, access, keywords_of(function))
        return function

    return register


@cache
def all_converters() -> dict[str, Converter]:
    import_converters("asyncflow.importers.tensorflow.converters")
    return _CONVERTERS
