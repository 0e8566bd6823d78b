"""Parses MLIR's operations: the generic form, and the short forms that TensorFlow prints."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from asyncflow.importers.common.limits import MAX_COUNT
from asyncflow.importers.mlir_syntax.attributes import (
    Type,
    parse_attribute,
    parse_dictionary,
    parse_symbol,
    parse_type,
)
from asyncflow.importers.mlir_syntax.scanner import STRING, WORD, Malformed, Scanner, unquoted

_VALUE = re.compile(r"%[\w$.\-]+")
_USE = re.compile(r"%[\w$.\-]+(?:#\d+)?")
_COUNT = re.compile(r"\d{1,6}\b")
_ALIAS = re.compile(r"[#!][\w$.]+(?=\s*=)")
_LABEL = re.compile(r"\^[\w$.]+")
_REST_OF_LINE = re.compile(r"[^\n]*")
# A location is a tree of aliases and strings. The strings that end in ":" are op types, not node names.
_LOCATION_PART = re.compile(rf"#[\w$.]+|{STRING.pattern}(?!:)")
# A resource starts with four bytes that give its alignment.
_RESOURCE = re.compile(r'^\s*("[^"\n]*"|[\w$.\-]+): "0x\w{8}(\w*)"', re.MULTILINE)
_SHORT_NAMES = {"module": "builtin.module", "func": "func.func", "return": "func.return", "call": "func.call"}


@dataclass
class Argument:
    value: str
    type: Type
    attributes: dict[str, Any]
    location: str


@dataclass
class Block:
    arguments: list[Argument]
    operations: list[Operation]


@dataclass
class Operation:
    """Values are named `%name#index`. `name` keeps its dialect, as in "tf.AddV2"."""

    name: str
    line: int
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)
    operand_types: list[Type] = field(default_factory=list)
    result_types: list[Type] = field(default_factory=list)
    location: str = ""


class Parser:
    def __init__(self, text: str) -> None:
        self.scanner = Scanner(text)
        self._locations: dict[str, str] = {}
        # The bytes of each `dense_resource`, in hexadecimal, by its name as written.
        self.resources: dict[str, str] = {}
        # `%name:count` is short, but nearly every value also takes some text, for its type or its uses.
        self._values_left = len(text) + MAX_COUNT

    def parse(self) -> list[Operation]:
        scanner, operations = self.scanner, []
        while not scanner.at_end():
            if alias := scanner.match(_ALIAS):
                scanner.expect("=")
                if scanner.sees("loc"):
                    self._locations[alias] = self._location()
                else:
                    parse_attribute(scanner)
            elif scanner.sees("{-#"):
                self.resources.update(_RESOURCE.findall(scanner.balanced()))
            else:
                operations.append(self._operation())
        return operations

    def resolved(self, location: str) -> str:
        """A location's own text, if it is an alias."""
        return self._locations.get(location, location)

    def name_at(self, location: str) -> str | None:
        """The name of the node or the argument that a location stands for, if it has one."""
        pending, seen = _LOCATION_PART.findall(location)[::-1], set()
        while pending:
            part = pending.pop()
            if part.startswith('"') and not part.endswith(':"'):
                return unquoted(part).decode("utf-8", "replace").partition("@")[0]
            if part not in seen:
                seen.add(part)
                pending += _LOCATION_PART.findall(self._locations.get(part, ""))[::-1]
        return None

    def _operation(self) -> Operation:
        scanner = self.scanner
        line, results = scanner.line, []
        if scanner.sees("%"):
            results = [value for group in scanner.separated(self._definitions) for value in group]
            scanner.expect("=")
        if scanner.sees('"'):
            operation = Operation(scanner.name(), line, results)
            self._generic(operation)
        else:
            name = scanner.require(WORD, "an operation")
            operation = Operation(_SHORT_NAMES.get(name, name), line, results)
            self._short_form(operation)
        operation.location = self._location() or operation.location
        return operation

    def _definitions(self) -> list[str]:
        name = self.scanner.require(_VALUE, "a value")
        count = int(self.scanner.require(_COUNT, "a count")) if self.scanner.take(":") else 1
        self._values_left -= count
        if self._values_left < 0:
            raise Malformed(self.scanner.line, "it names more results than a file of this size can have")
        return [f"{name}#{at}" for at in range(count)]

    def _use(self) -> str:
        name = self.scanner.require(_USE, "a value")
        return name if "#" in name else f"{name}#0"

    def _location(self) -> str:
        return self.scanner.balanced() if self.scanner.take("loc") else ""

    def _dictionary(self) -> dict[str, Any]:
        return parse_dictionary(self.scanner) if self.scanner.sees("{") else {}

    def _type(self) -> Type:
        return parse_type(self.scanner)

    def _result_types(self) -> list[Type]:
        def annotated() -> Type:
            return (self._type(), self._dictionary())[0]

        return self.scanner.enclosed("(", annotated, ")") if self.scanner.sees("(") else [self._type()]

    def _function_type(self, operation: Operation) -> None:
        operation.operand_types = self.scanner.enclosed("(", self._type, ")")
        self.scanner.expect("->")
        operation.result_types = self._result_types()

    def _argument(self) -> Argument:
        value = self._use()
        self.scanner.expect(":")
        return Argument(value, self._type(), self._dictionary(), self._location())

    def _region(self, arguments: list[Argument] | None = None) -> Block:
        scanner = self.scanner
        scanner.expect("{")
        block = Block(arguments or [], [])
        if scanner.match(_LABEL):
            block.arguments += scanner.enclosed("(", self._argument, ")") if scanner.sees("(") else []
            scanner.expect(":")
        while not scanner.take("}"):
            block.operations.append(self._operation())
        return block

    def _generic(self, operation: Operation) -> None:
        scanner = self.scanner
        operation.operands = scanner.enclosed("(", self._use, ")")
        if scanner.take("<"):
            operation.attributes = parse_dictionary(scanner)
            scanner.expect(">")
        if scanner.sees("("):
            operation.regions = scanner.enclosed("(", self._region, ")")
        operation.attributes.update(self._dictionary())
        scanner.expect(":")
        self._function_type(operation)

    def _short_form(self, operation: Operation) -> None:
        scanner = self.scanner
        match operation.name:
            case "builtin.module":
                if scanner.sees("@"):
                    parse_symbol(scanner)
                operation.attributes = self._dictionary() if scanner.take("attributes") else {}
                operation.regions = [self._region()]
            case "func.func":
                self._function(operation)
            case "func.call":
                operation.attributes["callee"] = parse_symbol(scanner)
                self._generic(operation)
            case "arith.constant":
                operation.attributes["value"] = parse_attribute(scanner)
            case "tf_executor.graph":
                operation.regions = [self._region()]
                self._dictionary()
            case "tf_executor.island":
                self._island(operation)
            case name if name == "func.return" or name.startswith("tf_executor."):
                self._executor_op(operation)
            case name if "." in name:
                # Another dialect's own syntax. It is reported by name, with all the others.
                scanner.position -= len(name)
                if scanner.require(_REST_OF_LINE, "an operation").rstrip().endswith("{"):
                    scanner.position = scanner.text.rindex("{", 0, scanner.position)
                    scanner.balanced()
            case name:
                raise Malformed(operation.line, f"expected an operation, but found {name[:30]!r}")

    def _function(self, operation: Operation) -> None:
        scanner = self.scanner
        visibility = scanner.match(WORD) or "public"
        name = parse_symbol(scanner).name
        arguments = scanner.enclosed("(", self._argument, ")")
        operation.result_types = self._result_types() if scanner.take("->") else []
        operation.attributes = self._dictionary() if scanner.take("attributes") else {}
        operation.attributes.update(sym_name=name.encode(), sym_visibility=visibility.encode())
        operation.regions = [self._region(arguments)]

    def _island(self, operation: Operation) -> None:
        """`wraps` is short for a region that yields the results of its one operation."""
        scanner = self.scanner
        operation.operands = scanner.enclosed("(", self._use, ")") if scanner.sees("(") else []
        if scanner.take("wraps"):
            inner = self._operation()
            inner.results = [f"%<wrapped>#{at}" for at in range(len(inner.result_types))]
            last = Operation("tf_executor.yield", inner.line, operands=inner.results)
            operation.regions = [Block([], [inner, last])]
        else:
            operation.regions = [self._region()]
            self._dictionary()

    def _executor_op(self, operation: Operation) -> None:
        """Operands, keywords, types and attributes, each where the op has them."""
        scanner = self.scanner
        if scanner.sees("["):
            operation.operands = scanner.enclosed("[", self._use, "]")
        # Without operands, a value on the next line is the next operation's result.
        if scanner.sees("%") and scanner.line == operation.line:
            operation.operands += scanner.separated(self._use)
        if scanner.take("of"):
            operation.attributes["num_outs"] = int(scanner.require(_COUNT, "a count"))
        if scanner.sees("("):
            operation.operands += scanner.enclosed("(", self._use, ")")
        if scanner.take("frame"):
            operation.attributes["frame_name"] = scanner.name().encode()
        if scanner.take("parallel_iterations"):
            operation.attributes["parallel_iterations"] = int(scanner.require(_COUNT, "a count"))
        if scanner.take("constant"):
            operation.attributes["is_constant"] = True
        if scanner.take(":"):
            if scanner.sees("("):
                self._function_type(operation)
            else:
                operation.result_types = scanner.separated(self._type)
        operation.attributes.update(self._dictionary())
