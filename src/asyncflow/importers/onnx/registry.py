"""The table of converters.

A converter takes a node's inputs by position, None for one left out, and its attributes by keyword. It
returns an output, or a tuple of them. If its first parameter is `node`, it gets a `NodeUse` there.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from asyncflow.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
TRAINING = "ai.onnx.preview.training"
# A later opset may give an op another meaning.
NEWEST_OPSETS = {"": 29, ML: 5, MICROSOFT: 1, TRAINING: 1}


class NodeUse(NamedTuple):
    opset: int
    # One flag per output: whether the model uses it.
    outputs: tuple[bool, ...]
    # Different for each node of a model.
    number: int = 0

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and self.outputs[index]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    since: int
    # Narrow floats are computed as float32, and the outputs rounded once.
    widens: bool
    takes_node: bool
    # None if it takes any attribute.
    attributes: frozenset[str] | None


CONVERTERS: dict[tuple[str, str], list[Converter]] = {}


def converts(*names: str, domain: str = "", since: int = 1, widens: bool = False) -> Callable[[F], F]:
    """Registers the meaning of ops from opset `since`, until a later registration takes over."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        keywords = frozenset(name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY)
        takes_node = next(iter(parameters), None) == "node"
        converter = Converter(function, since, widens, takes_node, None if takes_any else keywords)
        for name in names:
            CONVERTERS.setdefault((domain, name), []).append(converter)
        return function

    return register


def converter_for(domain: str, name: str, opset: int) -> Converter | None:
    usable = [converter for converter in CONVERTERS.get((domain, name), ()) if converter.since <= opset]
    return max(usable, key=lambda converter: converter.since, default=None)


def chosen(options: dict[Any, Any], key: Any, attribute: str) -> Any:
    """The meaning of an attribute that picks one of several modes."""
    if key not in options:
        raise UnsupportedError(f"{attribute}={key!r} is not one of {', '.join(map(repr, options))}")
    return options[key]
