"""Restores and initialises resources at import, each only when a signature first uses it.

A model's restore and init ops cover all that it was trained with. Running them lazily leaves an optimiser's
state unread, and an op that no signature depends on is no obstacle.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from asyncflow.importers.common.folding import metered
from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.tensorflow.conversion import Conversion, Outputs
from asyncflow.importers.tensorflow.model import Edge, Function, Node, Tensor
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tensorflow.resources import Handle

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_HANDLE_MAKERS = ("Variable", "VarHandleOp", "HashTable")


class Lazy:
    """A value that is computed when it is first needed."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute = cache(compute)


def forced(value: Tensor) -> Tensor:
    while isinstance(value, Lazy):
        value = value.compute()
    return metered(value)


def defer(conversion: Conversion, function: Function, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Queues each node that may change a resource on that resource. Returns the results, lazy or handles."""
    fed = dict(zip(function.parameters, arguments))
    outputs: dict[str, Outputs | Lazy] = {}

    def value(edge: Edge) -> Tensor:
        if edge in fed:
            return fed[edge]
        source = outputs[edge.node]
        return Lazy(lambda: source.compute()[edge]) if isinstance(source, Lazy) else source[edge]

    with conversion.nested(function), conversion.blaming(f"the initialiser '{function.name}'"):
        for node in conversion.schedule(function):
            spend_steps(1, len(node.inputs))
            outputs[node.name] = _deferred(conversion, node, [value(edge) for edge in node.inputs])
        return [value(edge) for edge in function.results]


def _deferred(conversion: Conversion, node: Node, inputs: list[Tensor]) -> Outputs | Lazy:
    if node.op in CALLS:
        return Outputs(defer(conversion, node.attributes["f"], inputs))
    converter = all_converters().get(node.op)
    handles = [item for item in inputs if isinstance(item, Handle)]
    if node.op in ("Identity", "IdentityN"):
        return Outputs(inputs)
    if converter and not handles and any(part in node.op for part in _HANDLE_MAKERS) and _is_plain(node):
        return conversion.convert(node, [forced(item) for item in inputs])
    step = Lazy(partial(_run, conversion, node, inputs))
    if converter is None or converter.access == "forward":
        for handle in handles:
            handle.steps.append(step.compute)
    elif converter.access == "write" and inputs and isinstance(inputs[0], Handle):
        inputs[0].steps.append(step.compute)
    return step


def _is_plain(node: Node) -> bool:
    """Whether a resource holds arrays. One that doesn't is refused only if a signature uses it."""
    return not any(isinstance(node.attributes.get(name), str) for name in ("dtype", "value_dtype"))


def _run(conversion: Conversion, node: Node, inputs: list[Tensor]) -> Outputs:
    return conversion.convert(node, [forced(item) for item in inputs])
