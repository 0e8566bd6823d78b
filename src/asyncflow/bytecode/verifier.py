"""Checks a program by building it again, so that what comes out holds inferred types only.

A file is trusted in nothing. First its calls are measured, which refuses cycles and bounds all the work that
follows. Then each function, callees first, goes op by op through the builder that tracing uses. So a loaded
graph is one that could have been traced, and passes and code generators may rely on its types and attributes.
"""

from collections.abc import Iterator
from typing import Any

from asyncflow.bytecode.attributes import check_attributes
from asyncflow.bytecode.traces import checked_trace
from asyncflow.errors import FormatError, MissingExtra, UnsupportedError
from asyncflow.ir import Attributes, Dim, Graph, Op, Program, Resource, Signature, TensorType, Type, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.stored import (
    MAX_CALL_DEPTH,
    MAX_INLINED_SIZE,
    MAX_NESTING,
    UNDECLARED,
    stored_attribute,
    stored_type,
)
from asyncflow.ir.text.parser import Places
from asyncflow.ir.types import conflicts, loosened
from asyncflow.ops.builder import Builder
from asyncflow.ops.registry import definition_of, lookup
from asyncflow.ops.rules import require


def verified(program: Program, places: Places = lambda part: "") -> Program:
    """An equal program that is safe to run, with a snapshot of each resource.

    Raises FormatError, or UnsupportedError with every op that is unknown.
    """
    return _Verifier(places).program(program)


def _callees(attributes: Attributes) -> Iterator[Graph]:
    # Without recursion, as nothing has bounded the nesting yet.
    pending = list(attributes.values())
    while pending:
        item = pending.pop()
        if isinstance(item, Graph):
            yield item
        elif isinstance(item, tuple | list):
            pending += item


def _contradicts(declared: Type, inferred: Type) -> bool:
    """A declared type may say less than the inferred one, as an earlier release may have known less."""
    if declared is UNDECLARED or declared == inferred:
        return False
    if conflicts(declared, inferred):
        return True
    if not (isinstance(declared, TensorType) and isinstance(inferred, TensorType)):
        return False
    return any(
        isinstance(claim, int) and isinstance(size, Dim) and size.name is not None
        for claim, size in zip(declared.shape or (), inferred.shape or ())
    )


class _Verifier:
    def __init__(self, places: Places) -> None:
        self.places = places
        # Each function's size once its calls are inlined, and how deep those calls go. Callees come first.
        self.extents: dict[Graph, tuple[int, int]] = {}
        self.graphs: dict[Graph, Graph] = {}
        self.resources: dict[Resource, Resource] = {}

    def fault(self, part: object, where: str, reason: object) -> FormatError:
        place = self.places(part)
        return FormatError(f"{place and f'{place}: '}{where}: {reason}")

    def program(self, program: Program) -> Program:
        roots = list(program.initialisers)
        for signature in program.signatures.values():
            roots += [*(trace.graph for trace in signature.traces), *_callees(signature.attributes)]
        if sum(self.extent(root, ())[0] for root in roots) > MAX_INLINED_SIZE:
            raise FormatError(f"with its calls inlined, it is over the limit of {MAX_INLINED_SIZE:,} ops")
        self.require_known_ops()
        for graph in self.extents:
            self.graphs[graph] = self.function(graph)
        for graph in program.initialisers:
            if graph.parameters:
                raise self.fault(graph, f"function {graph.name!r}", "an initialiser can't take parameters")
        return Program(
            {name: self.signature(name, signature) for name, signature in program.signatures.items()},
            tuple(self.graphs[graph] for graph in program.initialisers),
        )

    def extent(self, graph: Graph, callers: tuple[Graph, ...]) -> tuple[int, int]:
        if graph in callers:
            raise self.fault(graph, f"function {graph.name!r}", "it calls itself, directly or through others")
        if graph not in self.extents and len(callers) < MAX_CALL_DEPTH:
            size, depth = len(graph.parameters) + len(graph.ops) + len(graph.results), 0
            for attributes in (graph.attributes, *(op.attributes for op in graph.ops if op.attributes)):
                for callee in _callees(attributes):
                    callee_size, callee_depth = self.extent(callee, (*callers, graph))
                    size, depth = size + callee_size, max(depth, callee_depth)
            self.extents[graph] = size, depth + 1
        if graph not in self.extents or len(callers) + self.extents[graph][1] > MAX_CALL_DEPTH:
            raise self.fault(graph, f"function {graph.name!r}", f"calls nest over {MAX_CALL_DEPTH} deep")
        return self.extents[graph]

    def require_known_ops(self) -> None:
        first_uses = {op.name: op for graph in reversed(self.extents) for op in reversed(graph.ops)}
        unknown = [
            f"{name!r:.80}" + (f" ({place})" if (place := self.places(op)) else "")
            for name, op in sorted(first_uses.items())
            if lookup(name) is None
        ]
        if unknown:
            raise UnsupportedError(
                f"it needs ops that this release lacks: {', '.join(unknown)}. "
                "If a newer release wrote it, upgrade asyncflow"
            )

    def function(self, graph: Graph) -> Graph:
        builder = Builder(graph.name)
        values = {value: builder.parameter(stored_type(value.type)) for value in graph.parameters}
        for number, op in enumerate(graph.ops):
            try:
                self.op(op, builder, values)
            except (FormatError, MissingExtra):
                raise
            except Exception as error:  # A type rule may fail in any way on operands that no tracer gives it.
                origin = f", from {op.location}" if op.location else ""
                where = f"function {graph.name!r}, op {number} ({op.name}{origin})"
                raise self.fault(op, where, str(error) or type(error).__name__) from None
        try:
            require(all(result in values for result in graph.results), "it returns a value that it lacks")
            attributes = self.attributes(graph.attributes)
        except (TypeError, ValueError) as error:
            raise self.fault(graph, f"function {graph.name!r}", error) from None
        return builder.finish([values[result] for result in graph.results], attributes)

    def op(self, op: Op, builder: Builder, values: dict[Value, Value]) -> None:
        definition = definition_of(op)
        attributes = self.attributes(op.attributes)
        check_attributes(definition, attributes)
        try:
            operands = [values[operand] for operand in op.operands]
        except KeyError:
            raise ValueError("an operand is used before it is assigned") from None
        results = builder.add(definition, operands, attributes, op.location, op.device).results
        if len(results) != len(op.results):
            raise ValueError(f"it gives {len(results)} results, not {len(op.results)}")
        for declared, inferred in zip(op.results, results):
            if _contradicts(declared.type, inferred.type):
                raise ValueError(f"its result is {inferred.type}, not {declared.type} as declared")
            values[declared] = inferred

    def attributes(self, attributes: Attributes) -> dict[str, Any]:
        checked = {}
        for name, value in attributes.items():
            require(type(name) is str, "an attribute's name must be text")
            checked[name] = self.attribute(value, 0)
        return checked

    def attribute(self, value: Any, depth: int) -> Any:
        value = stored_attribute(value)
        if isinstance(value, tuple):
            require(depth < MAX_NESTING, f"an attribute nests over {MAX_NESTING} deep")
            return tuple([self.attribute(item, depth + 1) for item in value])
        if isinstance(value, Resource):
            if value not in self.resources:
                self.resources[value] = self.resource(value)
            return self.resources[value]
        return self.graphs[value] if isinstance(value, Graph) else value

    def resource(self, resource: Resource) -> Resource:
        state = tuple(map(frozen, resource.state))
        try:
            require(resource.kind in ("variable", "table"), "it must be a variable or a table")
            count = 1 if resource.kind == "variable" else 2
            require(len(resource.types) == len(state) == count, f"a {resource.kind} holds {count} tensors")
            for type, array in zip(resource.types, state):
                held = TensorType(array.shape, array.dtype)
                require(not conflicts(loosened(type), held), f"it is declared {type}, but holds {held}")
            if resource.kind == "table":
                keys, rows = state
                require(keys.ndim == 1 and keys.dtype.kind in "iuO", "its keys must be integers or strings")
                require(rows.shape[:1] == keys.shape, "it must have one value for each key")
        except ValueError as error:
            raise self.fault(resource, f"resource {resource.name!r}", error) from None
        types = tuple(Value(stored_type(type)).tensor for type in resource.types)
        return Resource(resource.kind, types, state, resource.name)

    def signature(self, name: str, signature: Signature) -> Signature:
        part: object = signature
        try:
            require(signature.traces, "it has no trace")
            attributes = self.attributes(signature.attributes)
            traces = []
            for trace in signature.traces:
                part = trace
                traces.append(checked_trace(trace, self.graphs[trace.graph]))
        except (TypeError, ValueError) as error:
            raise self.fault(part, f"signature {name!r}", error) from None
        return Signature(tuple(traces), attributes)
