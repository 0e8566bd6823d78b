"""Builds well-typed graphs. Tracing, loading and every pass go through it."""

from collections.abc import Iterable, Sequence

from asyncflow.ir import Array, Attributes, Dim, Graph, Location, Op, TensorType, Type, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.encoded import Encoded
from asyncflow.ir.types import MAX_RANK, map_dims
from asyncflow.ops.arrays import shapes
from asyncflow.ops.registry import OpDef
from asyncflow.ops.rules import is_tracked, require

# What type rules raise about operands that don't fit.
RULE_ERRORS = (TypeError, ValueError, IndexError, OverflowError)

# A longer size expression becomes an unknown size, which keeps inference linear in the graph.
MAX_DIM_LENGTH = 1500


class Builder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.parameters: list[Value] = []
        self.ops: list[Op] = []

    def parameter(self, type: Type) -> Value:
        self.parameters.append(Value(type))
        return self.parameters[-1]

    def add(
        self,
        definition: OpDef,
        operands: Sequence[Value],
        attributes: Attributes,
        location: Location | None = None,
        device: str | None = None,
    ) -> Op:
        """Appends an op, with the types that its rule gives. Raises one of `RULE_ERRORS`."""
        results = infer_results(definition, operands, attributes)
        self.ops.append(Op(definition.name, tuple(operands), attributes, results, location, device))
        return self.ops[-1]

    def constant(self, array: Array) -> Value:
        return self.add(shapes.constant, (), {"value": frozen(array)}).result

    def finish(self, results: Iterable[Value], attributes: Attributes | None = None) -> Graph:
        return Graph(self.name, tuple(self.parameters), tuple(self.ops), tuple(results), attributes or {})


def infer_results(definition: OpDef, operands: Sequence[Value], attributes: Attributes) -> tuple[Value, ...]:
    inferred = definition.infer(*operands, **attributes)
    results = tuple(Value(_bounded(type)) for type in (inferred if definition.multiple else [inferred]))
    if definition is shapes.constant:
        results[0].constant = None if isinstance(attributes["value"], Encoded) else attributes["value"]
    elif definition.sizes is not None and is_tracked(results[0].type):
        sizes = definition.sizes(*operands, **attributes)
        known = [] if sizes is None else [size for size in sizes.flat if size is not None]
        if known and all(map(_is_small, known)):
            results[0].sizes = sizes
    return results


def _is_small(size: int | Dim) -> bool:
    return len(size.key) <= MAX_DIM_LENGTH if isinstance(size, Dim) else -(2**63) <= size < 2**63


def _bounded(type: Type) -> Type:
    if isinstance(type, TensorType) and type.shape:
        require(len(type.shape) <= MAX_RANK, f"rank {len(type.shape)} is over the limit of {MAX_RANK}")
        for size in type.shape:
            if isinstance(size, Dim):
                if not _is_small(size):
                    return _bounded(map_dims(type, lambda dim: dim if _is_small(dim) else None))
            elif not 0 <= size < 2**63:
                raise ValueError(f"{size} is not a possible size")
    return type
