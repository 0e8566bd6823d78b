"""Traces a module's functions, operation by operation, through the converters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow.errors import TraceError
from asyncflow.frontend.trace.recording import current_tracing, located
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.common.registry import NODE_ERRORS, Unsupported
from asyncflow.importers.stablehlo.module import Block, Module, Operation
from asyncflow.importers.stablehlo.registry import Converter, all_converters, dtype_of
from asyncflow.importers.stablehlo.values import Value, agree, broadcast, elementwise

# Calls are inlined, by recursion.
MAX_CALL_DEPTH = 60

# The values of one call of a function, by name. Its regions see them too.
Scope = dict[str, Value]


class _Refusal(Unsupported):
    """It says already which operation it is about."""


@dataclass(frozen=True)
class Region:
    """A block, with the values around it."""

    conversion: Conversion
    block: Block
    scope: Scope

    def __call__(self, *arguments: Value) -> list[Value]:
        for name, argument in zip(self.block.arguments, arguments, strict=True):
            self.scope[name], argument.is_argument = argument, True
        for operation in self.block.operations:
            operands = [self.scope[name] for name in operation.operands]
            self.scope.update(
                zip(operation.results, self.conversion.convert(operation, operands, self.scope))
            )
        return [self.scope[name] for name in self.block.returned]

    def on_elements(self, *arrays: Any) -> list[Any]:
        """Applies a region that is written for scalars to arrays of one shape."""
        self.conversion.require_elementwise(self.block)
        return [broadcast(result.compact, arrays[0].shape) for result in self(*map(Value, arrays))]

    @property
    def lone_op(self) -> str | None:
        """The op, if all that the region does is to apply one to its two arguments."""
        block = self.block
        if len(block.operations) != 1 or block.operations[0].results != block.returned:
            return None
        name, operands = block.operations[0].name, block.operations[0].operands
        is_swapped = operands[::-1] == block.arguments and name in _COMMUTATIVE
        return name if operands == block.arguments or is_swapped else None


_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_ELEMENTWISE_ON_VALUES = ("add", "multiply", "maximum", "compare", "select", "convert")
# On scalars, these too do to each element of an array what they would do to it alone.
_ALSO_IN_REGIONS = (
    "constant",
    "call",
    "composite",
    "bitcast_convert",
    "broadcast_in_dim",
    "tuple",
    "get_tuple_element",
)


class Conversion:
    def __init__(self, module: Module, checks_shapes: bool = True) -> None:
        self.module = module
        self.checks_shapes = checks_shapes
        self._depth = 0

    def function(self, name: str) -> Region:
        if name not in self.module.functions:
            raise Unsupported(f"the module doesn't hold the body of @{name}")
        return Region(self, self.module.functions[name].body, {})

    def call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        if self._depth >= MAX_CALL_DEPTH:
            raise Unsupported(f"the function @{name} recurs, or is {MAX_CALL_DEPTH} calls deep")
        self._depth += 1
        try:
            return self.function(name)(*arguments)
        finally:
            self._depth -= 1

    def convert(self, operation: Operation, operands: Sequence[Value], scope: Scope) -> list[Value]:
        if operation.name not in all_converters():
            raise _Refusal(self._missing_ops())
        with located(operation.location), np.errstate(all="ignore"):
            spend_steps(1, len(operands))
            try:
                return self._converted(operation, tuple(map(self.local, operands)), scope)
            except _Refusal:
                raise
            except (Unsupported, *NODE_ERRORS) as error:
                # Where jaxlib has verified the module, this is no sign of damage.
                reason = error.__cause__ if isinstance(error, TraceError) and error.__cause__ else error
                place = operation.location
                at = f"line {place.line}" if place.line else f"'{place.name}'"
                message = f"StableHLO's {operation.name} at {at} can't be converted: {reason}"
                raise _Refusal(message) from error

    def _converted(self, operation: Operation, operands: tuple[Value, ...], scope: Scope) -> list[Value]:
        converter = all_converters()[operation.name]
        keywords = self._keywords(converter, operation, scope)
        if converter.takes == "elements" or operation.name in _ELEMENTWISE_ON_VALUES:
            agree(operands)
        if converter.takes == "elements":
            result = converter.function(*(operand.compact for operand in operands), **keywords)
            returned = elementwise(result, operands)
        else:
            given = operands if converter.takes == "values" else [operand.array for operand in operands]
            returned = converter.function(*given, **keywords)
        items = returned if isinstance(returned, list) else [returned]
        results = [item if isinstance(item, Value) else Value(item) for item in items]
        for result, type in zip(results, operation.result_types, strict=True):
            # A value that is only handed on stays what it was.
            if result.origin is None and not result.is_argument:
                result.origin, result.operands = operation, operands
                if isinstance(result.compact, Tracer) and len(type.shape or ()) == result.ndim:
                    result.require_sizes(type.shape or ())
        return results

    def _keywords(self, converter: Converter, operation: Operation, scope: Scope) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for name in converter.keywords:
            if name == "regions":
                called = map(self.function, operation.attributes.get("called_computations", ()))
                keywords[name] = [*(Region(self, block, scope) for block in operation.regions), *called]
            elif name in ("dtype", "shape"):
                first = operation.result_types[0]
                keywords[name] = dtype_of(first) if name == "dtype" else first.shape
            elif name in ("operation", "conversion"):
                keywords[name] = operation if name == "operation" else self
            elif name in operation.attributes:
                keywords[name] = operation.attributes[name]
        return keywords

    def local(self, value: Value) -> Value:
        """A number that a loop or a branch captures is data to it, so sizes are worked out again inside."""
        x, tracing = value.compact, current_tracing()
        if not isinstance(x, Tracer) or x.tracing is tracing or x.value.sizes is None:
            return value
        if value.origin is None or tracing is None or len(value.origin.results) != 1:
            return value
        if tracing not in value.copies:
            (value.copies[tracing],) = self.convert(value.origin, value.operands, {})
        return value.copies[tracing]

    def require_elementwise(self, block: Block) -> None:
        for operation in block.operations:
            converter = all_converters().get(operation.name)
            is_scalar = all(not type.shape for type in operation.result_types)
            if converter and not (
                is_scalar
                and (
                    converter.takes == "elements"
                    or operation.name in _ELEMENTWISE_ON_VALUES + _ALSO_IN_REGIONS
                )
            ):
                raise Unsupported(f"its region uses {operation.name}, and may use only elementwise ops")
            if callee := operation.attributes.get("callee") or operation.attributes.get("decomposition"):
                spend_steps()
                self.require_elementwise(self.function(callee).block)

    def _missing_ops(self) -> str:
        missing = sorted(self.module.op_names - all_converters().keys())
        listed = ", ".join(f"the custom call {name}" if name[0] == "@" else name for name in missing)
        return (
            f"these StableHLO ops are not supported: {listed}. Export the model for the CPU and for one "
            "device, without that part, and do its work in an @af.function or an @af.op"
        )
