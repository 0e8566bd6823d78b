"""Turns a program into the sections of an `.afb` file. bytecode/README.md specifies them."""

import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import msgpack
import numpy as np

from asyncflow.bytecode.container import pack, padding, pieces
from asyncflow.ir import (
    Fixed,
    Graph,
    Leaf,
    Op,
    Program,
    Resource,
    SequenceType,
    TensorType,
    Trace,
    Tree,
    Type,
)
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ir.stored import TensorPool, functions_of, registers_of, stored_size, tensor_bytes


class Reference(enum.IntEnum):
    """The msgpack extension types of attributes. A dtype holds its name, and the others an index."""

    DTYPE = 0
    TYPE = 1
    TENSOR = 2
    FUNCTION = 3
    RESOURCE = 4


class Table(dict[Any, int]):
    """Numbers its keys in order of first use."""

    def index(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))


def type_record(type: Type) -> tuple[Any, ...]:
    if isinstance(type, TensorType):
        sizes = None if type.shape is None else tuple(map(stored_size, type.shape))
        return "tensor", dtype_name(type.dtype), sizes
    if isinstance(type, SequenceType):
        return "optional" if type.optional else "sequence", type_record(type.item)
    return ("chain",)


def tree_record(tree: Tree, fixed: Callable[[Any], Any] = lambda value: value) -> tuple[Any, ...]:
    if isinstance(tree, Leaf):
        return ("weak",) if tree.weak else ("leaf",)
    if isinstance(tree, Fixed):
        return "fixed", fixed(tree.value)
    return tree.kind, [tree_record(child, fixed) for child in tree.children], tree.keys


def file_pieces(program: Program) -> Iterator[bytes | memoryview]:
    """The bytes of the file, with each numeric tensor as a view of its array."""
    return _Writer(program).pieces()


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.functions = {graph: index for index, graph in enumerate(functions_of(program))}
        self.strings, self.types, self.op_names = Table(), Table(), Table()
        self.locations, self.resources = Table(), Table()
        self.tensors = TensorPool()

    def pieces(self) -> Iterator[bytes | memoryview]:
        # Packing a section fills the tables that it refers to, so those are packed after it.
        sections: dict[str, bytes] = {}

        def add(name: str, records: Any) -> None:
            sections[name] = pack(list(records), default=self.reference)

        add("initialisers", (self.functions[graph] for graph in self.program.initialisers))
        add("signatures", map(self.signature, self.program.signatures))
        add("functions", map(self.function, self.functions))
        add("resources", map(self.resource, self.resources))
        add("locations", ((self.string(file), line, name) for file, line, name in self.locations))
        tensors, data = self.tensor_data()
        add("tensors", tensors)
        add("kernels", self.op_names)
        add("types", self.types)
        add("strings", self.strings)
        return pieces([(name, True, content) for name, content in reversed(sections.items())], data)

    def string(self, text: str | None) -> int | None:
        return None if text is None else self.strings.index(text)

    def type(self, type: Type) -> int:
        return self.types.index(type_record(type))

    def reference(self, attribute: Any) -> Any:
        if isinstance(attribute, np.dtype):
            return msgpack.ExtType(Reference.DTYPE, dtype_name(attribute).encode())
        if isinstance(attribute, np.ndarray):
            code, index = Reference.TENSOR, self.tensors.index(attribute)
        elif isinstance(attribute, Graph):
            code, index = Reference.FUNCTION, self.functions[attribute]
        elif isinstance(attribute, Resource):
            code, index = Reference.RESOURCE, self.resources.index(attribute)
        else:
            code, index = Reference.TYPE, self.type(attribute)
        return msgpack.ExtType(code, index.to_bytes(4, "little"))

    def signature(self, name: str) -> Any:
        signature = self.program.signatures[name]
        return name, dict(signature.attributes), [self.trace(trace) for trace in signature.traces]

    def trace(self, trace: Trace) -> Any:
        parameters = [
            (parameter.name, parameter.kind, tree_record(parameter.tree), self.arrays(parameter.default))
            for parameter in trace.parameters
        ]
        return self.functions[trace.graph], parameters, tree_record(trace.results)

    def arrays(self, arrays: tuple[Any, ...] | None) -> list[int] | None:
        return None if arrays is None else [self.tensors.index(array) for array in arrays]

    def function(self, graph: Graph) -> Any:
        registers = registers_of(graph)
        ops = [self.op(op, [registers[operand] for operand in op.operands]) for op in graph.ops]
        parameters = [self.type(parameter.type) for parameter in graph.parameters]
        results = [registers[result] for result in graph.results]
        return graph.name, dict(graph.attributes), len(registers), parameters, ops, results

    def op(self, op: Op, operands: list[int]) -> Any:
        return (
            self.op_names.index(op.name),
            operands,
            dict(op.attributes),
            [self.type(result.type) for result in op.results],
            None if op.location is None else self.locations.index(op.location),
            self.string(op.device),
        )

    def resource(self, resource: Resource) -> Any:
        types = [self.type(type) for type in resource.types]
        return resource.kind, resource.name, types, self.arrays(resource.state)

    def tensor_data(self) -> tuple[list[Any], list[bytes | memoryview]]:
        records, offset = [], 0
        data: list[bytes | memoryview] = []
        for array in self.tensors.arrays:
            content = tensor_bytes(array)
            records.append((dtype_name(array.dtype), array.shape, offset, len(content)))
            data += [content, padding(len(content))]
            offset += len(content) + len(data[-1])
        return records, data
