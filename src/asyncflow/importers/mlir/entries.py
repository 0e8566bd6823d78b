"""Which of a file's functions users call, and by what names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncflow.importers.common.operands import blank
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.common.signatures import distinct_names
from asyncflow.importers.mlir.lowering import Body, Library
from asyncflow.importers.mlir_syntax.attributes import Type
from asyncflow.importers.mlir_syntax.parser import Operation
from asyncflow.importers.mlir_syntax.scanner import Malformed
from asyncflow.importers.tensorflow.dataflow_loops import SWITCHES
from asyncflow.importers.tensorflow.model import Edge, Entry
from asyncflow.importers.tensorflow.schedule import needed, sources
from asyncflow.ir import TensorType, tensor
from asyncflow.ir.dtypes import DTYPES


def entries_of(library: Library) -> dict[str, Entry]:
    """A lone public function is "main". Several keep their own names."""
    public = {
        name: definition
        for name, definition in library.definitions.items()
        if _text(definition.attributes.get("sym_visibility", b"public")) == "public"
    }
    if not public:
        raise Malformed(1, "there is no public function")
    return {name if len(public) > 1 else "main": _entry(library, name, each) for name, each in public.items()}


def _text(attribute: Any) -> str:
    return attribute.decode("utf-8", "replace") if isinstance(attribute, bytes) else ""


def _entry(library: Library, name: str, definition: Operation) -> Entry:
    block = definition.regions[0]
    body = Body(library, name, block, definition.line)
    if not body.results and not block.arguments:
        return _graph_entry(body)
    given = [_text(argument.attributes.get("tf._user_specified_name")) for argument in block.arguments]
    inputs = _names(definition, "inputs", given)
    types = {key: _input_type(key, argument.type) for key, argument in zip(inputs, block.arguments)}
    return Entry(body.function(), types, tuple(_names(definition, "outputs", [""] * len(body.results))))


def _names(definition: Operation, side: str, fallbacks: Sequence[str]) -> list[str]:
    declared = definition.attributes.get("tf.entry_function")
    listed = _text(declared.get(side)) if isinstance(declared, dict) else ""
    if not listed:
        return distinct_names(fallbacks, side[:-1])
    names = listed.split(",")
    if len(names) != len(fallbacks):
        raise Malformed(definition.line, f"tf.entry_function names {len(names)} {side}, not {len(fallbacks)}")
    return distinct_names(names, side[:-1])


def _input_type(name: str, type: Type) -> TensorType:
    if type.element == "resource":
        raise Unsupported(
            f"the input '{name}' is a variable or a table, whose contents MLIR text doesn't hold. "
            "Freeze the function's variables before converting it, or load a SavedModel"
        )
    if type.element not in DTYPES:
        raise Unsupported(f"the input '{name}' has the type {type.element}, which is not supported")
    return tensor(type.shape, DTYPES[type.element])


def _graph_entry(body: Body) -> Entry:
    """A converted GraphDef has no feeds or fetches: take its placeholders, and what nothing uses."""
    nodes = body.nodes
    used = {name for node in nodes.values() for name in sources(node, frozenset())}
    feeds = [Edge(name) for name, node in nodes.items() if node.op == "Placeholder"]
    for name in (edge.node for edge in feeds if edge not in body.types):
        raise Unsupported(
            f"the placeholder '{name}' has no result type; print the module again from TensorFlow"
        )

    def is_result(edge: Edge) -> bool:
        node = nodes[edge.node]
        # TensorFlow 1's conditionals leave unused markers on both sides of their predicate.
        is_marker = any(nodes[source.node].op in SWITCHES for source in node.inputs)
        is_array = body.types[edge].element in DTYPES
        return edge.node not in used and bool(node.inputs) and is_array and not is_marker

    fetches = list(filter(is_result, body.types))
    if not fetches:
        raise Unsupported(
            f"@{body.name} computes nothing. The default passes of convert_graph_def remove every node: "
            'call it with pass_pipeline="" and show_debug_info=True'
        )

    def names(edges: list[Edge], side: str) -> list[str]:
        places = (nodes[edge.node].location for edge in edges)
        labels = [f"{at.name}:{edge.position}" if at and at.name else "" for at, edge in zip(places, edges)]
        return distinct_names(labels, side)

    types = {key: _input_type(key, body.types[edge]) for key, edge in zip(names(feeds, "input"), feeds)}
    function = replace(body.function(), parameters=tuple(feeds), results=tuple(fetches))
    reached = needed(nodes, (edge.node for edge in fetches), frozenset())
    # A placeholder that no result needs has a default.
    unused = {key: blank(types[key]) for key, edge in zip(types, feeds) if edge.node not in reached}
    return Entry(function, types, tuple(names(fetches, "output")), unused, is_ordered=False)
