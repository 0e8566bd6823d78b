"""The StableHLO ops that models from JAX and PyTorch keep, where TFLite has no op of its own.

Their options have the names of StableHLO's attributes, and its converters trace them.
"""

from typing import Any

from asyncflow.errors import Location
from asyncflow.frontend.trace.locations import current_location
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.mlir_syntax.attributes import Type
from asyncflow.importers.mlir_syntax.parser import Parser
from asyncflow.importers.stablehlo.conversion import Conversion
from asyncflow.importers.stablehlo.module import Block, Module, Operation
from asyncflow.importers.stablehlo.values import Value
from asyncflow.importers.tflite.model import Operator, Subgraph
from asyncflow.importers.tflite.registry import Invocation, builtin
from asyncflow.importers.tflite.tensors import Tensor

_PREFIX = "STABLEHLO_"
# Those that LiteRT has kernels for.
_OPS = (
    "ADD",
    "AND",
    "GATHER",
    "MAXIMUM",
    "MINIMUM",
    "MULTIPLY",
    "PAD",
    "REDUCE_WINDOW",
    "SCATTER",
    "SHIFT_LEFT",
)
# What may combine two elements, in the body of a scatter or of a window.
_COMBINERS = {
    **{_PREFIX + name: name.lower() for name in ("ADD", "AND", "OR", "MAXIMUM", "MINIMUM", "MULTIPLY")},
    "ADD": "add", "MUL": "multiply", "MAXIMUM": "maximum", "MINIMUM": "minimum", "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
}  # fmt: skip


def _names(tensors: tuple[Tensor | None, ...]) -> tuple[str, ...]:
    return tuple(str(id(tensor)) for tensor in tensors)


def _operation(name: str, operator: Operator, place: Location, regions: tuple[Block, ...] = ()) -> Operation:
    attributes = dict(vars(operator.options))
    if widths := attributes.get("padding"):
        attributes["padding"] = tuple(zip(widths[::2], widths[1::2], strict=True))
    types = tuple(Type(tensor.dtype.name) for tensor in operator.outputs)
    return Operation(
        name, _names(operator.inputs), _names(operator.outputs), attributes, regions, types, place
    )


def _body(subgraph: Subgraph, place: Location) -> Block:
    for operator in subgraph.operators:
        is_plain = getattr(operator.options, "activation", "NONE") == "NONE"
        if operator.name not in _COMBINERS or not is_plain or not {*operator.inputs} <= {*subgraph.inputs}:
            raise Unsupported(f"a body that does more than combine two elements, with {operator.name}")
    operations = tuple(_operation(_COMBINERS[each.name], each, place) for each in subgraph.operators)
    return Block(_names(subgraph.inputs), operations, _names(subgraph.outputs))


@builtin(*(_PREFIX + name for name in _OPS))
def convert(node: Invocation, *operands: Any) -> list[Any]:
    operator, place = node.operator, current_location() or Location(node.conversion.path.name)
    regions = tuple(_body(node.conversion.model.subgraphs[index], place) for index in operator.callees)
    operation = _operation(operator.name.removeprefix(_PREFIX).lower(), operator, place, regions)
    conversion = Conversion(Module(Parser(""), place.file))
    return [result.array for result in conversion.convert(operation, list(map(Value, operands)), {})]
