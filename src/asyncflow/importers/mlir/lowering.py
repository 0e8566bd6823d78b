"""From MLIR's functions and regions to TensorFlow's functions and nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from asyncflow.errors import Location
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.mlir.derived import derived_attributes, element_of
from asyncflow.importers.mlir_syntax.attributes import Opaque, Shape, Symbol, Type
from asyncflow.importers.mlir_syntax.parser import Block, Operation, Parser
from asyncflow.importers.mlir_syntax.scanner import Malformed
from asyncflow.importers.tensorflow.model import Edge, Function, Node

# A value is an edge, or a control token: the names of the nodes that it stands for.
Token = frozenset[str]

_TERMINATORS = ("func.return", "tf.Yield", "tf_executor.fetch", "tf_executor.yield")
_RENAMED = {
    "arith.constant": "Const",
    "func.call": "PartitionedCall",
    "tf.LegacyCall": "PartitionedCall",
    "tf_executor.ControlTrigger": "NoOp",
}


class Library:
    """A file's functions, each lowered when it is first needed."""

    def __init__(self, file: str, parser: Parser) -> None:
        self.file = file
        self.parser = parser
        self.definitions: dict[str, Operation] = {}
        self._lowered: dict[str, Function | None] = {}
        self._collect(parser.parse())

    def function(self, name: str, line: int) -> Function:
        if name not in self.definitions:
            raise Malformed(line, f"there is no function @{name}")
        if name not in self._lowered:
            self._lowered[name] = None
            self._lowered[name] = Body(self, name, self.definitions[name].regions[0], line).function()
        function = self._lowered[name]
        if function is None:
            raise Unsupported(f"the function @{name} is recursive")
        return function

    def _collect(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            name = operation.attributes.get("sym_name")
            if operation.name == "builtin.module" and operation.regions:
                self._collect(operation.regions[0].operations)
            elif operation.name == "func.func" and operation.regions and isinstance(name, bytes):
                first = self.definitions.setdefault(name.decode("utf-8", "replace"), operation)
                if first is not operation:
                    raise Malformed(operation.line, "an earlier function has this one's name")


class Body:
    """The nodes of a function or a region. What a region uses from outside becomes further parameters."""

    def __init__(
        self, library: Library, name: str, block: Block, line: int, captured: Sequence[str] = ()
    ) -> None:
        self.library = library
        self.name = name
        self.nodes: dict[str, Node] = {}
        self.types: dict[Edge, Type] = {}
        taken = [*(argument.value for argument in block.arguments), *captured]
        self.parameters = tuple(map(Edge, taken))
        self._values: dict[str, Edge | Token] = dict(zip(taken, self.parameters))
        # Outside a graph every operation runs. Inside one, only those that it fetches do.
        self.results, self.effects = self._block(block, line, Token())

    def function(self) -> Function:
        return Function(self.name, self.nodes, self.parameters, self.results, self.effects)

    def _block(self, block: Block, line: int, after: Token) -> tuple[tuple[Edge, ...], tuple[str, ...]]:
        """Adds a block's nodes. Returns what it yields, and the nodes that must run."""
        if not block.operations or block.operations[-1].name not in _TERMINATORS:
            raise Malformed(line, "the body doesn't end with a return, a fetch or a yield")
        *operations, last = block.operations
        ran = [name for operation in operations for name in self._operation(operation, after)]
        results, fetched = self._operands(last.operands, last.line)
        return results, tuple(sorted(fetched) if last.name == "tf_executor.fetch" else ran)

    def _operands(self, names: Iterable[str], line: int) -> tuple[tuple[Edge, ...], Token]:
        edges, tokens = [], Token()
        for name in names:
            if name not in self._values:
                raise Malformed(line, f"the value {name.removesuffix('#0')} isn't defined")
            value = self._values[name]
            if isinstance(value, Edge):
                edges.append(value)
            else:
                tokens |= value
        return tuple(edges), tokens

    def _operation(self, operation: Operation, after: Token) -> Sequence[str]:
        """Returns the names of the nodes that stand for its having run."""
        inputs, tokens = self._operands(operation.operands, operation.line)
        if operation.name in ("tf_executor.graph", "tf_executor.island") and operation.regions:
            results, ran = self._block(operation.regions[0], operation.line, after | tokens)
            self._define(operation, [*results, Token(ran) or tokens])
            return ran
        if operation.name == "tf_executor.NextIteration.Sink":
            self._close_loop(operation, inputs)
            return ()
        node = self._node(operation, inputs, after | tokens)
        self.nodes[node.name] = node
        outputs: list[Edge | Token] = [Edge(node.name, at) for at in range(len(operation.results))]
        if operation.name.startswith("tf_executor.") and outputs:
            outputs[-1] = Token([node.name])
        else:
            self.types.update({Edge(node.name, at): type for at, type in enumerate(operation.result_types)})
        self._define(operation, outputs)
        return [node.name]

    def _define(self, operation: Operation, values: Sequence[Edge | Token]) -> None:
        if len(operation.results) > len(values):
            raise Malformed(operation.line, f"it names {len(operation.results)} results, but has fewer")
        self._values.update(zip(operation.results, values))

    def _close_loop(self, sink: Operation, inputs: tuple[Edge, ...]) -> None:
        """A sink and the source whose token it takes are one NextIteration node."""
        source = self.nodes.get(inputs[0].node) if len(inputs) == 2 else None
        if source is None or source.op != "NextIteration":
            raise Malformed(sink.line, "a sink needs a source's token and a value")
        _, tokens = self._operands(sink.operands, sink.line)
        self.nodes[source.name] = replace(source, inputs=inputs[1:], after=tuple(sorted(tokens)))

    def _node(self, operation: Operation, inputs: tuple[Edge, ...], after: Token) -> Node:
        dialect, _, op = operation.name.removesuffix(".Source").partition(".")
        op = _RENAMED.get(operation.name, op if dialect in ("tf", "tf_executor") else operation.name)
        attributes = {} if dialect == "tf_executor" else derived_attributes(op, operation)
        for key, value in operation.attributes.items():
            attributes["f" if key == "callee" else key] = self._attribute(value, operation.line)
        if isinstance(attributes.get("value"), Opaque):
            raise Unsupported(f"line {operation.line}: {attributes['value'].text[:60]} can't be read")
        if op in ("IfRegion", "CaseRegion", "WhileRegion"):
            op = op.removesuffix("Region")
            inputs += self._lift_regions(op, operation, attributes)
        label = self.library.parser.name_at(operation.location) or ""
        name = label if label and label not in self.nodes else f"{op} on line {operation.line}"
        while name in self.nodes:
            name += "'"
        location = Location(self.library.file, operation.line, label)
        return Node(name, op, inputs, attributes, tuple(sorted(after)), location)

    def _attribute(self, value: Any, line: int) -> Any:
        if isinstance(value, list):
            return tuple(self._attribute(item, line) for item in value)
        if isinstance(value, bytes):
            return value.decode("utf-8", "surrogateescape")
        if isinstance(value, Symbol):
            return self.library.function(value.name, line)
        if isinstance(value, Type):
            return element_of(value)
        return value.sizes if isinstance(value, Shape) else value

    def _lift_regions(self, op: str, operation: Operation, attributes: dict[str, Any]) -> tuple[Edge, ...]:
        """Makes the regions function attributes, and returns the further inputs that they need."""
        used = (name for region in operation.regions for name in _free_values(region))
        captured = list(dict.fromkeys(used))
        bodies = [
            Body(self.library, f"{self.name}_region{at}", region, operation.line, captured)
            for at, region in enumerate(operation.regions)
        ]
        if op == "Case":
            attributes["branches"] = tuple(body.function() for body in bodies)
        elif len(bodies) != 2:
            raise Malformed(operation.line, f"{operation.name} needs two regions")
        elif op == "If":
            attributes.update(then_branch=bodies[0].function(), else_branch=bodies[1].function())
        else:
            condition, step = (body.function() for body in bodies)
            handed_on = step.parameters[len(step.parameters) - len(captured) :]
            attributes["cond"] = replace(condition, results=condition.results[:1])
            attributes["body"] = replace(step, results=step.results + handed_on)
        return self._operands(captured, operation.line)[0]


def _free_values(block: Block) -> list[str]:
    defined, free = {argument.value for argument in block.arguments}, []
    for operation in block.operations:
        inner = (name for region in operation.regions for name in _free_values(region))
        free += [name for name in (*operation.operands, *inner) if name not in defined]
        defined.update(operation.results)
    return free
