"""The table from TensorFlow's ops to the functions that trace them."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# What an op does with the resources among its inputs.
Access = Literal["read", "write", "forward"]


class Unsupported(Exception):
    """A converter can't handle this use of its op. The message completes "Op: ..."."""


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    access: Access | None

    @property
    def keywords(self) -> tuple[str, ...]:
        code = self.function.__code__
        return code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]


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
            _CONVERTERS[name] = Converter(function, access)
        return function

    return register


@cache
def all_converters() -> dict[str, Converter]:
    package = importlib.import_module("asyncflow.importers.tensorflow.converters")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _CONVERTERS
