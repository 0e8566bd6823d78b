"""Turns the sections of an `.afb` file into a program that has yet to be verified."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

from asyncflow.bytecode.container import ALIGNMENT, TensorData, open_container, unpack
from asyncflow.bytecode.writer import Reference
from asyncflow.errors import FormatError, UnsupportedError
from asyncflow.ir import (
    CHAIN,
    Array,
    Container,
    DType,
    Fixed,
    Graph,
    Leaf,
    Location,
    Op,
    Parameter,
    Program,
    Resource,
    SequenceType,
    Signature,
    Trace,
    Tree,
    Type,
    Value,
)
from asyncflow.ir.dtypes import DTYPES
from asyncflow.ir.stored import MAX_NESTING, stored_fixed, tensor_from_bytes, tensor_type

SECTIONS = (
    "strings", "types", "kernels", "tensors", "locations", "resources", "functions", "signatures",
    "initialisers",
)  # fmt: skip

T = TypeVar("T")


def read_unverified(file: BinaryIO, length: int) -> Program:
    return _Reader(*open_container(file, length, SECTIONS)).program()


def _a(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _at(table: Sequence[T], index: Any, what: str) -> T:
    if type(index) is not int or not 0 <= index < len(table):
        raise ValueError(f"there is no {what} {_a(int, index)}")
    return table[index]


def _each(table: Sequence[T], indices: Any, what: str) -> tuple[T, ...]:
    return tuple([_at(table, index, what) for index in _a(tuple, indices)])


def _dtype(name: Any) -> DType:
    if _a(str, name) not in DTYPES:
        raise UnsupportedError(f"it needs the dtype {name!r:.60}, which is unknown. Upgrade asyncflow")
    return DTYPES[name]


def _type(record: Any, depth: int = 0) -> Type:
    match record:
        case ("tensor", dtype, None | tuple() as sizes):
            return tensor_type(_dtype(dtype), sizes)
        case ("sequence" | "optional" as kind, item) if depth < MAX_NESTING:
            return SequenceType(_type(item, depth + 1), kind == "optional")
        case ("chain",):
            return CHAIN
    raise ValueError(f"a type is malformed, or nests over {MAX_NESTING} deep")


def _tree(record: Any, depth: int = 0) -> Tree:
    match record:
        case ("leaf" | "weak" as kind,):
            return Leaf(kind == "weak")
        case ("fixed", value):
            return Fixed(stored_fixed(value))
        case (str() as kind, tuple() as children, tuple() as keys) if depth < MAX_NESTING:
            return Container(kind, tuple(_tree(child, depth + 1) for child in children), keys)  # type: ignore[arg-type]
    raise ValueError(f"a tree is malformed, or nests over {MAX_NESTING} deep")


class _Reader:
    def __init__(self, sections: Mapping[str, bytes], data: TensorData) -> None:
        self.sections = sections
        self.data = data
        self.data_used = 0
        self.types: list[Type] = []
        self.tensors: list[Array] = []
        self.resources: list[Resource] = []
        self.functions: list[Graph] = []
        self.graphs: dict[int, Graph] = {}

    def program(self) -> Program:
        self.strings = self.section("strings", lambda text: _a(str, text))
        self.op_names = self.section("kernels", lambda name: _a(str, name))
        self.types = self.section("types", _type)
        parts = iter(self.data.parts(self.section("tensors", self.span)))
        self.tensors = self.section(
            "tensors", lambda own: tensor_from_bytes(_dtype(own[0]), own[1], next(parts))
        )
        self.locations = self.section("locations", self.location)
        self.resources = self.section("resources", self.resource)
        self.section("functions", self.function)
        signatures = self.section("signatures", self.signature)
        if len(dict(signatures)) != len(signatures):
            raise FormatError("two signatures have the same name")
        initialisers = self.section("initialisers", lambda index: _at(self.functions, index, "function"))
        if len(self.graphs) != len(self.functions):
            raise FormatError(f"an attribute refers to function {max(self.graphs)}, which is not in the file")
        return Program(dict(signatures), tuple(initialisers))

    def section(self, name: str, read: Callable[[Any], T]) -> list[T]:
        if name not in self.sections:
            raise FormatError(f"the section '{name}' is missing")
        entries: list[T] = []
        where = f"the section '{name}'"
        try:
            records = _a(tuple, unpack(self.sections[name], ext_hook=self.reference))
            where = ""
            for record in records:
                entries.append(read(record))
        except (TypeError, ValueError, OverflowError) as error:
            where = where or f"entry {len(entries)} of the section '{name}'"
            raise FormatError(f"{where} is invalid: {error}") from None
        return entries

    def reference(self, code: int, content: bytes) -> Any:
        kind = Reference(code)
        if kind is Reference.DTYPE:
            return _dtype(content.decode())
        if len(content) != 4:
            raise ValueError("a reference must be 4 bytes long")
        index = int.from_bytes(content, "little")
        if kind is Reference.FUNCTION:
            return self.function_at(index)
        if kind is Reference.TENSOR:
            return _at(self.tensors, index, "tensor")
        return (
            _at(self.types, index, "type")
            if kind is Reference.TYPE
            else _at(self.resources, index, "resource")
        )

    def function_at(self, index: int) -> Graph:
        """The function of that number. One that has yet to be read is filled in when it is."""
        if index not in self.graphs:
            self.graphs[index] = Graph("", (), (), ())
        return self.graphs[index]

    def span(self, record: Any) -> tuple[int, int]:
        dtype, shape, offset, length = record
        tensor_type(_dtype(dtype), [_a(int, size) for size in _a(tuple, shape)])
        end = _a(int, offset) + _a(int, length)
        # Without overlaps, the memory that strings take is bounded by the size of the file.
        if not self.data_used <= offset <= end <= self.data.length or offset % ALIGNMENT:
            raise ValueError("its bytes are misaligned, overlap another tensor's, or lie outside the file")
        self.data_used = end
        return offset, end

    def location(self, record: Any) -> Location:
        file, line, name = record
        return Location(_at(self.strings, file, "string"), _a(int, line), _a(str, name))

    def resource(self, record: Any) -> Resource:
        kind, name, types, state = record
        declared: Any = _each(self.types, types, "type")
        return Resource(kind, declared, _each(self.tensors, state, "tensor"), _a(str, name))

    def function(self, record: Any) -> None:
        name, attributes, register_count, parameters, ops, results = record
        graph = self.function_at(len(self.functions))
        graph.name, graph.attributes = _a(str, name), _a(dict, attributes)
        graph.parameters = tuple(Value(type) for type in _each(self.types, parameters, "type"))
        registers = list(graph.parameters)
        graph.ops = tuple([self.op(op, registers) for op in _a(tuple, ops)])
        graph.results = _each(registers, results, "register")
        if _a(int, register_count) != len(registers):
            raise ValueError(f"it declares {register_count} registers, and assigns {len(registers)}")
        self.functions.append(graph)

    def op(self, record: Any, registers: list[Value]) -> Op:
        kernel, operands, attributes, results, location, device = record
        op = Op(
            _at(self.op_names, kernel, "kernel"),
            _each(registers, operands, "value yet in register"),
            _a(dict, attributes),
            tuple([Value(type) for type in _each(self.types, results, "type")]),
            None if location is None else _at(self.locations, location, "location"),
            None if device is None else _at(self.strings, device, "string"),
        )
        registers += op.results
        return op

    def signature(self, record: Any) -> tuple[str, Signature]:
        name, attributes, traces = record
        return _a(str, name), Signature(tuple(map(self.trace, _a(tuple, traces))), _a(dict, attributes))

    def trace(self, record: Any) -> Trace:
        function, parameters, results = record
        graph = _at(self.functions, function, "function")
        return Trace(graph, tuple(map(self.parameter, _a(tuple, parameters))), _tree(results))

    def parameter(self, record: Any) -> Parameter:
        name, kind, tree, default = record
        arrays = None if default is None else _each(self.tensors, default, "tensor")
        return Parameter(_a(str, name), _tree(tree), kind, arrays)
