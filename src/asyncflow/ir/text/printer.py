"""Writes a program as text: signatures, then functions, resources and the large tensors."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from asyncflow.ir.dtypes import Array, dtype_name
from asyncflow.ir.graph import Attributes, Graph, Op, Resource, Value
from asyncflow.ir.program import RESULT_KINDS, Fixed, Leaf, Parameter, Program, Signature, Tree
from asyncflow.ir.stored import MAJOR, MINOR, TensorPool, functions_of, tensor_bytes
from asyncflow.ir.text.literals import MAX_INLINE_ELEMENTS, scalar_text, tensor_text, type_text
from asyncflow.ir.text.tokens import WORD, quoted, word_or_quoted

# A few strings may still be long.
MAX_INLINE_BYTES = 512

_KIND_MARKS = {"positional": "", "keyword": "keyword ", "*args": "*", "**kwargs": "**"}


def text_lines(program: Program) -> Iterator[str]:
    """The text in pieces, so that one tensor at a time is held as base64."""
    return _Printer().program(program)


def _tuple(items: Iterable[str]) -> str:
    return f"({', '.join(items)})"


def _is_small(array: Array) -> bool:
    return array.size <= MAX_INLINE_ELEMENTS and len(tensor_bytes(array)) <= MAX_INLINE_BYTES


class _Labels(dict[Any, str]):
    """Labels things by their names. A name that is taken gets `#2`, `#3` and so on."""

    def __init__(self, sigil: str) -> None:
        self.sigil = sigil
        self.uses: Counter[str] = Counter()

    def __missing__(self, thing: Graph | Resource) -> str:
        self.uses[thing.name] += 1
        suffix = f"#{self.uses[thing.name]}" if self.uses[thing.name] > 1 else ""
        self[thing] = f"{self.sigil}{word_or_quoted(thing.name)}{suffix}"
        return self[thing]


class _Printer:
    def __init__(self) -> None:
        self.functions, self.resources = _Labels("@"), _Labels("$")
        self.tensors = TensorPool()
        self.argument_names: dict[Graph, list[str]] = {}

    def program(self, program: Program) -> Iterator[str]:
        yield f"asyncflow {MAJOR}.{MINOR}\n"
        for name, signature in program.signatures.items():
            yield from self.signature(name, signature)
        for graph in program.initialisers:
            yield f"\ninitialiser {self.functions[graph]}\n"
        for graph in reversed(functions_of(program)):
            yield from self.function(graph)
        for resource, label in self.resources.items():
            held = (
                f"{type_text(type)} = {self.attribute(array)}"
                for type, array in zip(resource.types, resource.state)
            )
            yield f"\n{label} = {resource.kind}{_tuple(held)}\n"
        for index, array in enumerate(self.tensors.arrays):
            yield f"\n#{index} = {tensor_text(array)}\n"

    def signature(self, name: str, signature: Signature) -> Iterator[str]:
        attributes = self.attributes(signature.attributes, " attributes ")
        yield f"\nsignature {word_or_quoted(name)}{attributes} {{\n"
        for trace in signature.traces:
            if all(isinstance(each.tree, Leaf) and WORD.fullmatch(each.name) for each in trace.parameters):
                self.argument_names[trace.graph] = [parameter.name for parameter in trace.parameters]
            parameters = _tuple(map(self.parameter, trace.parameters))
            yield f"  {self.functions[trace.graph]}{parameters} -> {self.tree(trace.results)}\n"
        yield "}\n"

    def parameter(self, parameter: Parameter) -> str:
        text = _KIND_MARKS[parameter.kind] + word_or_quoted(parameter.name)
        if parameter.tree != Leaf():
            text += f": {self.tree(parameter.tree)}"
        return text if parameter.default is None else f"{text} = {self.attribute(parameter.default)}"

    def tree(self, tree: Tree) -> str:
        if isinstance(tree, Leaf):
            return "weak" if tree.weak else "_"
        if isinstance(tree, Fixed):
            return f"fixed({self.attribute(tree.value)})"
        children = [self.tree(child) for child in tree.children]
        if tree.kind in RESULT_KINDS:
            return f"{tree.kind}({', '.join(children)})"
        if tree.kind in ("tuple", "list"):
            return _tuple(children) if tree.kind == "tuple" else f"[{', '.join(children)}]"
        entries = ", ".join(f"{scalar_text(key)}: {child}" for key, child in zip(tree.keys, children))
        return f"{'namedtuple ' if tree.kind == 'namedtuple' else ''}{{{entries}}}"

    def function(self, graph: Graph) -> Iterator[str]:
        names = self.argument_names.get(graph) or range(len(graph.parameters))
        registers = {value: f"%{name}" for value, name in zip(graph.parameters, names)}
        parameters = _tuple(f"{name}: {type_text(value.type)}" for value, name in registers.items())
        attributes = self.attributes(graph.attributes, " attributes ")
        yield f"\nfunc {self.functions[graph]}{parameters}{attributes} {{\n"
        for op in graph.ops:
            for result in op.results:
                registers[result] = f"%{len(registers)}"
            yield f"  {self.op(op, registers)}\n"
        yield f"  return {', '.join(registers[result] for result in graph.results)}".rstrip() + "\n}\n"

    def op(self, op: Op, registers: dict[Value, str]) -> str:
        operands = _tuple(registers[operand] for operand in op.operands)
        text = word_or_quoted(op.name) + operands + self.attributes(op.attributes, " ")
        if op.results:
            results = ", ".join(registers[result] for result in op.results)
            text = f"{results} = {text} : {', '.join(type_text(result.type) for result in op.results)}"
        if op.device is not None:
            text += f" on {quoted(op.device)}"
        if op.location is not None:
            file, line, name = op.location
            text += f" loc({quoted(file)}, {line}{f', {quoted(name)}' if name else ''})"
        return text

    def attributes(self, attributes: Attributes, prefix: str) -> str:
        entries = [f"{word_or_quoted(name)} = {self.attribute(value)}" for name, value in attributes.items()]
        return f"{prefix}{{{', '.join(entries)}}}" if entries else ""

    def attribute(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str | bytes):
            return scalar_text(value)
        if isinstance(value, tuple):
            return _tuple(map(self.attribute, value))
        if isinstance(value, np.dtype):
            return dtype_name(value)
        if isinstance(value, np.ndarray):
            return tensor_text(value) if _is_small(value) else f"#{self.tensors.index(value)}"
        if isinstance(value, Graph | Resource):
            return (self.functions if isinstance(value, Graph) else self.resources)[value]
        return type_text(value)
