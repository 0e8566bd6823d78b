"""The fingerprint: a hash of what a program computes, and of nothing else about it."""

import hashlib
from typing import Any

import numpy as np

from asyncflow.bytecode.container import pack
from asyncflow.bytecode.writer import Table, tree_record, type_record
from asyncflow.errors import Error
from asyncflow.ir import Attributes, Graph, Program, Resource, Trace, Tree
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ir.encoded import Encoded
from asyncflow.ir.stored import TensorPool, registers_of, stored_attribute


def fingerprint(program: Program) -> str:
    """A SHA-256 of the program and its weights, which saving and loading don't change.

    It leaves out locations, inferred types, and the names of functions and resources.
    """
    try:
        return _Digest().program(program).hex()
    except (TypeError, ValueError) as error:
        raise Error(f"the program has no fingerprint: {error}") from None


def _hash(record: Any) -> bytes:
    return hashlib.sha256(pack(record)).digest()


class _Digest:
    """Functions and tensors stand in by their own hashes, so it doesn't matter which are shared."""

    def __init__(self) -> None:
        self.functions: dict[Graph, bytes] = {}
        self.tensors = TensorPool()
        self.resources = Table()

    def program(self, program: Program) -> bytes:
        initialisers = [self.function(graph) for graph in program.initialisers]
        signatures = [
            (name, self.attributes(signature.attributes), [self.trace(trace) for trace in signature.traces])
            for name, signature in sorted(program.signatures.items())
        ]
        resources = [
            (resource.kind, self.attribute(resource.types), self.attribute(resource.state))
            for resource in self.resources
        ]
        return _hash((initialisers, signatures, resources))

    def trace(self, trace: Trace) -> Any:
        parameters = [
            (parameter.name, parameter.kind, self.tree(parameter.tree), self.attribute(parameter.default))
            for parameter in trace.parameters
        ]
        return self.function(trace.graph), parameters, self.tree(trace.results)

    def tree(self, tree: Tree) -> Any:
        return tree_record(tree, self.attribute)

    def function(self, graph: Graph) -> bytes:
        if graph not in self.functions:
            registers, attributes, ops = registers_of(graph), self.attributes(graph.attributes), []
            for op in graph.ops:
                operands = [registers[operand] for operand in op.operands]
                ops.append((op.name, operands, self.attributes(op.attributes), len(op.results), op.device))
            parameters = [type_record(parameter.type) for parameter in graph.parameters]
            results = [registers[result] for result in graph.results]
            self.functions[graph] = _hash((attributes, parameters, ops, results))
        return self.functions[graph]

    def attributes(self, attributes: Attributes) -> Any:
        return {name: self.attribute(attributes[name]) for name in sorted(attributes)}

    def attribute(self, value: Any) -> Any:
        if isinstance(value, Encoded):
            return _Digest().attribute(np.asarray(value))  # This pool would keep every decoded matrix.
        value = stored_attribute(value)
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, tuple):
            return [self.attribute(item) for item in value]
        if isinstance(value, np.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, np.ndarray):
            return {"tensor": self.tensors.digests[self.tensors.index(value)]}
        if isinstance(value, Graph):
            return {"function": self.function(value)}
        if isinstance(value, Resource):
            return {"resource": self.resources.index(value)}
        return {"type": type_record(value)}
