"""A StableHLO module as the converters see it: functions of operations, whose attributes are plain Python."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from asyncflow.errors import Location
from asyncflow.importers.mlir_syntax import parser as syntax
from asyncflow.importers.mlir_syntax.attributes import Opaque, Symbol, Type
from asyncflow.ir.dtypes import DTYPES
from asyncflow.ir.types import MAX_RANK

# These dialects' ops go by their bare names. MHLO is StableHLO's forerunner, and has the same ones.
_OWN_DIALECTS = re.compile(r"^(?:stablehlo|mhlo|func)\.")
_ENUM = re.compile(r"#\w+<\w+ (\w+)>")
_STRUCTURE = re.compile(r"#(?:stablehlo|mhlo|chlo)\.(?:dot|gather|scatter|ragged_dot)<")
_FIELD = re.compile(r"(\w+) = (\[[^\]]*\]|\d+)")
_CONVOLUTION = re.compile(r"#\w+\.conv<\[(.*)\]x\[(.*)\]->\[(.*)\]>")
# jaxlib calls its standard input "-".
_LINE = re.compile(r'"-":(\d+)')
# A custom call's own attributes are in one of these dictionaries.
_CONFIGURATIONS = ("backend_config", "mhlo.backend_config", "mhlo.attributes")
# An attribute lists at most two numbers for each axis. A longer array is data.
_MAX_LISTED = 2 * MAX_RANK


@dataclass(frozen=True, eq=False)
class Operation:
    """A custom call's name is its target, after "@". The fields of dimension numbers are attributes too."""

    name: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Block, ...]
    result_types: tuple[Type, ...]
    location: Location


@dataclass(frozen=True, eq=False)
class Block:
    arguments: tuple[str, ...]
    operations: tuple[Operation, ...]
    returned: tuple[str, ...]

    @cached_property
    def producers(self) -> dict[str, Operation]:
        return {result: operation for operation in self.operations for result in operation.results}

    def uses(self, value: str) -> int:
        """How often this block and those inside it read a value."""
        inner = (region.uses(value) for operation in self.operations for region in operation.regions)
        own = (operation.operands.count(value) for operation in self.operations)
        return self.returned.count(value) + sum(own) + sum(inner)


@dataclass(frozen=True)
class Port:
    """An argument or a result of a function. `label` is the name that debug information gives it."""

    type: Type
    attributes: Mapping[str, Any]
    label: str = ""


@dataclass(frozen=True, eq=False)
class Function:
    body: Block
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    is_public: bool


class Module:
    def __init__(self, parser: syntax.Parser, file: str) -> None:
        self.file = file
        self.functions: dict[str, Function] = {}
        self.op_names: set[str] = set()
        self._parser = parser
        self._collect(parser.parse())

    def _collect(self, operations: list[syntax.Operation]) -> None:
        for operation in operations:
            if operation.name == "builtin.module":
                self._collect(operation.regions[0].operations)
            elif operation.name == "func.func" and operation.regions[0].operations:
                self.functions[self._plain(operation.attributes["sym_name"])] = self._function(operation)

    def _function(self, definition: syntax.Operation) -> Function:
        block, attributes = definition.regions[0], self._plain(definition.attributes)
        types = block.operations[-1].operand_types
        inputs = (
            Port(argument.type, own, self._parser.name_at(argument.location) or "")
            for argument, own in zip(
                block.arguments, attributes.get("arg_attrs", [{}] * len(block.arguments))
            )
        )
        outputs = map(Port, types, attributes.get("res_attrs", [{}] * len(types)))
        is_public = attributes.get("sym_visibility", "public") == "public"
        return Function(self._block(block), tuple(inputs), tuple(outputs), is_public)

    def _block(self, block: syntax.Block) -> Block:
        *operations, last = block.operations
        arguments = tuple(argument.value for argument in block.arguments)
        return Block(arguments, tuple(map(self._operation, operations)), tuple(last.operands))

    def _operation(self, operation: syntax.Operation) -> Operation:
        name, operands = _OWN_DIALECTS.sub("", operation.name), operation.operands
        attributes: dict[str, Any] = {}
        for key, attribute in operation.attributes.items():
            if isinstance(attribute, Opaque) and (fields := _fields(attribute.text)) is not None:
                attributes.update(fields)
            else:
                attributes[key] = self._constant(attribute) if key == "value" else self._plain(attribute)
        if name == "custom_call":
            name = f"@{attributes['call_target_name']}"
            for configuration in map(attributes.get, _CONFIGURATIONS):
                attributes.update(configuration if isinstance(configuration, dict) else {})
            # These repeat the shapes of the results.
            shapes = attributes.get("indices_of_shape_operands", ())
            operands = [operand for at, operand in enumerate(operands) if at not in shapes]
        self.op_names.add(name)
        line = _LINE.match(self._parser.resolved(operation.location))
        label = self._parser.name_at(operation.location) or name
        return Operation(
            name,
            tuple(operands),
            tuple(operation.results),
            attributes,
            tuple(map(self._block, operation.regions)),
            tuple(operation.result_types),
            Location(self.file, int(line[1]) if line else 0, label),
        )

    def _constant(self, attribute: Any) -> Any:
        """Exporters from PyTorch keep the weights at the end of the text."""
        if not isinstance(attribute, Opaque) or attribute.type is None:
            return attribute
        digits = self._parser.resources.get(attribute.text.removeprefix("dense_resource<")[:-1])
        if digits is None or attribute.type.element not in DTYPES:
            return attribute
        shape: Any = attribute.type.shape
        return np.frombuffer(bytes.fromhex(digits), DTYPES[attribute.type.element]).reshape(shape)

    def _plain(self, attribute: Any) -> Any:
        if isinstance(attribute, np.ndarray):
            return self._plain(attribute.tolist()) if attribute.size <= _MAX_LISTED else attribute
        if isinstance(attribute, list):
            return tuple(map(self._plain, attribute))
        if isinstance(attribute, dict):
            return {key: self._plain(item) for key, item in attribute.items()}
        if isinstance(attribute, bytes):
            return attribute.decode("utf-8", "replace")
        if isinstance(attribute, Opaque) and (enum := _ENUM.fullmatch(attribute.text)):
            return enum[1]
        return attribute.name if isinstance(attribute, Symbol) else attribute


def _fields(text: str) -> dict[str, Any] | None:
    """The parts of an op's dimension numbers, or None for any other attribute."""
    if layouts := _CONVOLUTION.fullmatch(text):
        return {"layouts": tuple(tuple(re.findall(r"\w+", layout)) for layout in layouts.groups())}
    if not _STRUCTURE.match(text):
        return None
    return {
        name: int(value) if value.isdigit() else tuple(map(int, re.findall(r"\d+", value)))
        for name, value in _FIELD.findall(text)
    }
