"""Reads a GraphDef, binary or text, as one function from its feeds to its fetches."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from asyncflow.errors import Error, FormatError
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common.folding import importing
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.dataflow_loops import ENTERS, EXITS, MERGES, SWITCHES
from asyncflow.importers.tensorflow.decoding import Library, edge_of
from asyncflow.importers.tensorflow.initialisation import defer
from asyncflow.importers.tensorflow.messages import read_message
from asyncflow.importers.tensorflow.model import Edge, Entry, Function, Node
from asyncflow.importers.tensorflow.program import build_program
from asyncflow.importers.tensorflow.resources import dereferenced
from asyncflow.importers.tensorflow.schedule import in_order, needed, roots, sources
from asyncflow.ir import Array, DType, Program, TensorType, Value, tensor
from asyncflow.ir.types import loosened
from asyncflow.protos import Message

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_TABLE_INITIALISERS = ("InitializeTable", "LookupTableImport")
# Nodes that are no model's result, though nothing may use them.
_NEVER_RESULTS = (
    *_PLACEHOLDERS, *_TABLE_INITIALISERS, "Assert", "Assign", "Const", "HashTable", "IsVariable",
    "NoOp", "Print", "Save", "Switch", "Var",
)  # fmt: skip
# Before this version of the format, a placeholder's empty shape meant an unknown one.
_SCALAR_PLACEHOLDERS_SINCE = 22


def read(path: Path, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None) -> Program:
    """By default, it fetches the nodes that nothing uses, and feeds the placeholders that they need."""
    with importing(path):
        return _program(path, inputs, outputs)


def _program(path: Path, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> Program:
    graph = _graph_in(path)
    conversion = Conversion(path.name, path)
    with conversion.blaming("the graph"):
        nodes = Library(graph.library).nodes(graph.node)
        if not nodes or not all(node.name and node.op for node in nodes.values()):
            raise FormatError(f"{path}: it is not a GraphDef, or is damaged (it has no proper nodes)")
        needed(nodes, nodes, frozenset())  # A file cut between two nodes still parses.

        outputs = _unused(path, nodes) if outputs is None else outputs
        existing = partial(_existing, path, nodes, graph.HasField("versions"))
        fetches = {name: existing(name) for name in outputs if not name.startswith("^")}
        targets = tuple(existing(name[1:]).node for name in outputs if name.startswith("^"))
        feeds = {name: existing(name) for name in inputs or ()}
        function = Function("main", nodes, tuple(feeds.values()), tuple(fetches.values()), targets)
        unfed = {f"{edge.node}:0": edge for edge in _unfed_placeholders(function)}
        if inputs is None:
            feeds, function = unfed, replace(function, parameters=tuple(unfed.values()))
        elif unfed:
            raise Error(f"{path}: the outputs also need {list(unfed)}; add them to `inputs`")

        fills = [node.name for node in nodes.values() if _fills_a_table(node, nodes)]
        defer(conversion, Function("tables", nodes, (), (), tuple(fills)), [])
        is_old = 0 < graph.versions.producer < _SCALAR_PLACEHOLDERS_SINCE or not graph.HasField("versions")
        types = {name: _feed_type(conversion, nodes, edge, is_old) for name, edge in feeds.items()}
        defaults = {name: placeholder_default(nodes, edge) for name, edge in feeds.items()}
    given = {name: value for name, value in defaults.items() if value is not None}
    entry = Entry(function, types, tuple(fetches), given, is_ordered=inputs is not None)
    return build_program(conversion, {"main": entry})


def _graph_in(path: Path) -> Message:
    """A MetaGraphDef has the same suffixes, and a GraphDef inside it."""
    try:
        return read_message(path, "GraphDef")
    except FormatError:
        with suppress(FormatError):
            if (graph := read_message(path, "MetaGraphDef").graph_def).node:
                return graph
        raise


def placeholder_default(nodes: Mapping[str, Node], feed: Edge) -> Array | None:
    node = nodes.get(feed.node)
    if node is None or node.op != "PlaceholderWithDefault":
        return None
    source = nodes[node.inputs[0].node]
    return source.attributes["value"] if source.op == "Const" else None


def _unused(path: Path, nodes: Mapping[str, Node]) -> list[str]:
    used = {name for node in nodes.values() for name in (*(edge.node for edge in node.inputs), *node.after)}
    depths = _depths(nodes)
    ends = [node for node in nodes.values() if node.name not in used and not depths[node.name]]
    found = [f"{node.name}:0" for node in ends if not node.op.startswith(_NEVER_RESULTS)]
    # Where a graph has no other ends, a loop's results are its own; otherwise they are leftovers.
    found = [name for name in found if nodes[edge_of(name).node].op not in EXITS] or found
    if not found:
        raise Error(f'{path}: name the tensors to fetch, as in outputs=["{[*nodes][-1]}:0"]')
    return found


def _depths(nodes: Mapping[str, Node]) -> dict[str, int]:
    """How many of TensorFlow 1's loops and conditionals each node lies in."""
    heads = {edge.node for node in nodes.values() if node.op in MERGES for edge in node.inputs}
    turns = frozenset(Edge(name) for name in heads if nodes[name].op.endswith("NextIteration"))
    depths: dict[str, int] = {}
    for node in in_order(nodes, turns):
        opens = node.op in ENTERS or (node.op in SWITCHES and nodes[node.inputs[1].node].op != "LoopCond")
        closes = node.op in EXITS or (node.op in MERGES and turns.isdisjoint(node.inputs))
        depths[node.name] = max(
            max((depths[name] for name in sources(node, turns)), default=0) + opens - closes, 0
        )
    return depths


def _existing(path: Path, nodes: Mapping[str, Node], has_version: bool, name: str) -> Edge:
    edge = edge_of(name)
    if edge.node in nodes:
        return edge
    close = difflib.get_close_matches(edge.node, nodes, 3)
    message = f"{path}: there is no node '{edge.node}'" + f"; did you mean one of {close}?" * bool(close)
    # TensorFlow writes the version last.
    raise Error(message) if has_version else FormatError(f"{message} (The file may be cut short.)")


def _unfed_placeholders(function: Function) -> list[Edge]:
    reached = needed(function.nodes, roots(function), frozenset(function.parameters))
    return [Edge(node.name) for node in reached.values() if node.op in _PLACEHOLDERS]


def _fills_a_table(node: Node, nodes: Mapping[str, Node]) -> bool:
    """A frozen graph keeps the ops that fill its read-only tables, for its user to run first."""
    return node.op.startswith(_TABLE_INITIALISERS) and nodes[node.inputs[0].node].op.startswith("HashTable")


def _feed_type(conversion: Conversion, nodes: Mapping[str, Node], feed: Edge, is_old: bool) -> TensorType:
    node = nodes[feed.node]
    if node.op in (*_PLACEHOLDERS, "PlaceholderWithDefault"):
        shape = node.attributes.get("shape")
        return tensor(None if is_old and shape == () else shape, _array_dtype(node, node.attributes["dtype"]))
    with suppress(Error):
        return _inferred_type(conversion, nodes, feed, is_old)
    # What computes the tensor isn't supported, which is why people feed it.
    attributes = node.attributes
    listed = next(
        (attributes[key] for key in ("output_types", "component_types", "Tout") if key in attributes), None
    )
    dtype = listed[feed.position] if isinstance(listed, tuple) else listed
    for key in ("dtype", "out_type", "T"):
        dtype = attributes.get(key) if dtype is None else dtype
    shapes = attributes.get("_output_shapes") or attributes.get("output_shapes") or attributes.get("shapes")
    return tensor(shapes[feed.position] if shapes else None, _array_dtype(node, dtype))


def _inferred_type(conversion: Conversion, nodes: Mapping[str, Node], feed: Edge, is_old: bool) -> TensorType:
    """The type of an inner tensor, found by tracing what it would have been computed from."""
    upstream = Function(feed.node, nodes, (), (feed,))
    placeholders = tuple(_unfed_placeholders(upstream))
    types = [_feed_type(conversion, nodes, edge, is_old) for edge in placeholders]
    tracing = Tracing(feed.node)
    with tracing.active():
        arguments = [tracing.parameter(type) for type in types]
        (value,) = conversion.call(replace(upstream, parameters=placeholders), arguments)
        value = dereferenced(value)
    if not isinstance(value, Tracer | np.ndarray):
        raise Unsupported(f"'{feed.node}' is not an array, so it can't be fed")
    return Value(loosened(type_of(value))).tensor


def _array_dtype(node: Node, dtype: object) -> DType:
    if not isinstance(dtype, np.dtype):
        raise Unsupported(f"'{node.name}' is not known to be an array, so it can't be fed")
    return dtype
