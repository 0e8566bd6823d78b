"""From a GraphDef's messages to nodes and functions. Attributes are decoded only when they are used."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from asyncflow.importers.common.limits import bounded, spend_bytes, spend_steps
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.messages import messages
from asyncflow.importers.tensorflow.model import CAPTURES, GRADIENT, HAS_GRADIENT, Edge, Function, Node
from asyncflow.ir import Array, Attributes
from asyncflow.ir.types import MAX_RANK
from asyncflow.protos import Message
from asyncflow.protos.tensorflow import array_of, data_type_name, dtype_of, shape_of

# TensorFlow 1's control flow is matched by position, so edges from these ops lose their outputs' names.
_BY_POSITION = frozenset(
    f"{prefix}{op}" for prefix in ("", "Ref") for op in ("Switch", "Merge", "Enter", "Exit")
)
_SECOND_OUTPUTS = ("output_true", "value_index")


def edge_of(name: str) -> Edge:
    """A tensor's name in a graph: "node" or "node:1"."""
    node, _, position = name.rpartition(":")
    return Edge(node, int(position)) if node and position.isdecimal() else Edge(name)


def constant_of(tensor: Message) -> Array:
    """A `TensorProto`'s elements. A single one that stands for them all is only broadcast."""
    bounded(len(tensor.tensor_shape.dim), "a constant's rank", MAX_RANK)
    return array_of(tensor, lambda count: spend_bytes(count, "a constant"))


def node_from_bytes(node_def: bytes) -> Node:
    """A lone serialised NodeDef, which calls no function."""
    (node,) = Library(messages.FunctionDefLibrary()).nodes([messages.NodeDef.FromString(node_def)]).values()
    return node


class Library:
    """A graph's functions."""

    def __init__(self, library: Message, objects: Message | None = None) -> None:
        self._objects = messages.SavedObjectGraph() if objects is None else objects
        self._definitions = {function.signature.name: function for function in library.function}
        self._gradients = {entry.function_name: entry.gradient_func for entry in library.gradient}
        self._op_gradients = {e.registered_op_type: e.gradient_func for e in library.registered_gradients}
        self._plain = cache(lambda name: self._instantiated(name, {}))

    def function(self, name: str, bindings: Attributes | None = None) -> Function:
        """`bindings` give values to the placeholders among its nodes' attributes."""
        if name not in self._definitions:
            raise ValueError(f"the graph refers to a function '{name}' that it doesn't have")
        return self._instantiated(name, bindings) if bindings else self._plain(name)

    def nodes(
        self, definitions: Iterable[Message], bindings: Attributes | None = None, owner: str = ""
    ) -> dict[str, Node]:
        ops = {definition.name: definition.op for definition in definitions}
        nodes: dict[str, Node] = {}
        for definition in definitions:
            name, op, inputs = definition.name, definition.op, list(definition.input)
            spend_steps(1, len(inputs))
            if name in nodes:
                raise ValueError(f"two nodes are called '{name}'")
            attributes = _Attributes(definition.attr, self, bindings or {})
            if op in self._definitions:
                op, attributes.callees["f"] = "PartitionedCall", op
            elif self._op_gradients and attributes.get("_gradient_op_type") in self._op_gradients:
                attributes.callees[GRADIENT] = self._op_gradients[attributes["_gradient_op_type"]]
                inputs += self._gradient_captures(attributes, owner) if op == "IdentityN" else []
            edges = tuple(_edge(source, ops) for source in inputs if not source.startswith("^"))
            after = tuple(source[1:] for source in inputs if source.startswith("^"))
            nodes[name] = Node(name, op, edges, attributes, after)
        return nodes

    def _gradient_captures(self, attributes: "_Attributes", owner: str) -> list[str]:
        """The tensors of `owner` that a custom gradient uses. Only the object graph says which."""
        saved = self._objects.concrete_functions.get(attributes.callees[GRADIENT])
        if saved is None or not owner:
            return []
        results = [*saved.output_signature.list_value.values, *saved.output_signature.tuple_value.values]
        captured = [self._objects.nodes[number].captured_tensor for number in saved.bound_inputs]
        body = self._definitions[owner]
        known = {item.name for item in (*body.node_def, *body.signature.input_arg)}
        if not results or any(
            t.concrete_function != owner or edge_of(t.name).node not in known for t in captured
        ):
            return []  # Then `af.grad` says that the gradient can't be used.
        attributes.stated = {
            CAPTURES: len(captured),
            HAS_GRADIENT: tuple(not result.HasField("none_value") for result in results),
        }
        return [tensor.name for tensor in captured]

    def _instantiated(self, name: str, bindings: Attributes) -> Function:
        definition = self._definitions[name]
        inputs, outputs = definition.signature.input_arg, definition.signature.output_arg
        if any(argument.number_attr or argument.type_list_attr for argument in (*inputs, *outputs)):
            raise Unsupported(f"the function '{name}' takes or returns a list of varying length")
        nodes = self.nodes(definition.node_def, bindings, name)
        ops = {node.name: node.op for node in nodes.values()}
        attributes = _Attributes(definition.attr, self, {})
        if name in self._gradients:
            attributes.callees[GRADIENT] = self._gradients[name]
        return Function(
            name,
            nodes,
            tuple(Edge(argument.name) for argument in inputs),
            tuple(_edge(definition.ret.get(argument.name, ""), ops) for argument in outputs),
            tuple(sorted(definition.control_ret.values())),
            attributes,
        )


def _edge(name: str, ops: Mapping[str, str]) -> Edge:
    """In a function, a node's output is "node:group:position"."""
    if name.count(":") != 2:
        return edge_of(name)
    node, group, position = name.split(":")
    if ops.get(node) in _BY_POSITION:
        return Edge(node, int(group in _SECOND_OUTPUTS))
    return Edge(node, int(position), group)


class _Attributes(Mapping[str, Any]):
    def __init__(self, values: Message, library: Library, bindings: Attributes) -> None:
        self._values, self._library, self._bindings = values, library, bindings
        self._decoded: dict[str, Any] = {}
        # Function attributes that the file states elsewhere, by the function's name.
        self.callees: dict[str, str] = {}
        # Other attributes that it states elsewhere.
        self.stated: dict[str, Any] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._values or name in self.callees or name in self.stated

    def __iter__(self) -> Iterator[str]:
        return iter([*self._values, *self.callees, *self.stated])

    def __len__(self) -> int:
        return len(self._values) + len(self.callees) + len(self.stated)

    def __getitem__(self, name: str) -> Any:
        if name in self.stated:
            return self.stated[name]
        if name not in self._decoded:
            if name in self.callees:
                bindings = _Attributes(self._values, self._library, self._bindings) if name == "f" else None
                self._decoded[name] = self._library.function(self.callees[name], bindings)
            elif name == "_implements" and name in self._values and self._values[name].HasField("func"):
                self._decoded[name] = self._values[name].func.name  # It names no function of the library.
            elif name in self._values:
                self._decoded[name] = self._value(self._values[name])
            else:
                raise KeyError(name)
        return self._decoded[name]

    def _value(self, value: Message) -> Any:
        kind = value.WhichOneof("value")
        if kind is None or kind == "list":
            spend_steps(0, sum(len(items) for _, items in value.list.ListFields()))
            return tuple(
                self._item(field.name, item) for field, items in value.list.ListFields() for item in items
            )
        return self._item(kind, getattr(value, kind))

    def _item(self, kind: str, item: Any) -> Any:
        if kind == "s":
            return item.decode("utf-8", "surrogateescape")
        if kind == "shape":
            return shape_of(item)
        if kind == "placeholder":
            return self._bindings[item]
        if kind == "func":
            return self._library.function(item.name, _Attributes(item.attr, self._library, self._bindings))
        if kind not in ("type", "tensor"):
            return item
        number = item if kind == "type" else item.dtype
        try:
            dtype = dtype_of(number)
        except ValueError:
            if kind == "tensor":
                raise Unsupported(f"a constant of type '{data_type_name(number)}' is not supported") from None
            return data_type_name(number)
        return dtype if kind == "type" else constant_of(item)
