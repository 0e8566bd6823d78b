"""Walks a graph's nodes, tracing each through its converter or its function body."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from asyncflow.errors import Error, FormatError, Location, UnsupportedError
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import located
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common import layers
from asyncflow.importers.common.folding import Constant, metered, stored
from asyncflow.importers.common.limits import spend_bytes, spend_steps
from asyncflow.importers.common.operands import astype
from asyncflow.importers.common.ordering import dependency_order
from asyncflow.importers.common.registry import NODE_ERRORS
from asyncflow.importers.onnx import tensors
from asyncflow.importers.onnx.cases import at_any_rank
from asyncflow.importers.onnx.functions import (
    Functions,
    domain_of,
    opsets_of,
    require_attribute_types,
    subgraphs_of,
)
from asyncflow.importers.onnx.large_tensors import MIN_BYTES, Lazy, Readers
from asyncflow.importers.onnx.registry import Converter, NodeUse, converter_for
from asyncflow.importers.onnx.values import Entries, Items, runnable
from asyncflow.ir import TensorType
from asyncflow.ir.dtypes import as_array
from asyncflow.ir.types import MAX_RANK

# Hints from the first opsets, which never changed a result.
_IGNORED_ATTRIBUTES = ("consumed_inputs",)


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function body can see."""

    file: str
    path: Path | None
    functions: Functions
    opsets: Mapping[str, int]
    values: ChainMap[str, Any]
    numbers: Iterator[int] = field(default_factory=itertools.count)
    # Inside a function: the attributes that its caller gave, and the node that errors are blamed on.
    attributes: Mapping[str, Any] | None = None
    caller: str | None = None


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it traces its nodes into the current graph, and returns its outputs."""

    graph: onnx.GraphProto
    scope: Scope

    def __call__(self, *arguments: Any) -> list[Any]:
        spend_steps(1, len(self.graph.input) + len(self.graph.output))
        constants = initialisers_of(self.graph, self.scope.path)
        names = [value.name for value in self.graph.input]
        if len(names) != len(arguments):
            names = [name for name in names if name not in constants]
        if len(names) != len(arguments):
            raise ValueError(f"its graph takes {len(names)} inputs, and is given {len(arguments)}")
        return trace_graph(self.graph, self.scope, constants | dict(zip(names, arguments)))


class NodeError(FormatError):
    """A node doesn't fit its inputs. The message names it."""


def initialisers_of(
    graph: onnx.GraphProto, path: Path | None, readers: Readers | None = None
) -> dict[str, Any]:
    dense: dict[str, Any] = {}
    for at, proto in enumerate(graph.initializer):
        read = partial(tensors.array_of, proto, path, (readers or {}).get(at))
        is_apart = at in (readers or ()) or (
            proto.external_data and math.prod(proto.dims[:MAX_RANK]) >= MIN_BYTES
        )
        dense[proto.name] = Lazy(read) if is_apart else read()
    sparse = {p.values.name: tensors.dense_array_of(p, path) for p in graph.sparse_initializer}
    return {name: metered(array) for name, array in (dense | sparse).items()}


def trace_graph(graph: onnx.GraphProto, outer: Scope, given: dict[str, Any]) -> list[Any]:
    scope = replace(outer, values=outer.values.new_child(dict(given)))
    return _trace_nodes(graph.node, [value.name for value in graph.output], scope)


def _trace_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope) -> list[Any]:
    summed = {name for node in nodes if node.op_type == "ReduceSum" for name in node.input}
    for node in _in_order(nodes):
        name = scope.caller or f"{node.op_type} {node.name or next(iter(node.output), '')}"
        location = Location(scope.file, 0, name)
        try:
            with located(location):
                inputs = [_value(input, scope) if input else None for input in node.input]
                if node.op_type == "Exp" and summed.intersection(node.output):
                    inputs = list(map(_unfolded, inputs))
                results = _trace_node(node, inputs, scope, name)
            if any(node.output[len(results) :]):
                raise ValueError(f"it gives {len(results)} outputs, not {len(node.output)}")
        except NodeError:
            raise
        except (Error, *NODE_ERRORS) as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else NodeError
            reason = str(error)
            raise kind(reason if reason.startswith(scope.file) else f"{location}: {reason}") from error
        scope.values.update(zip(node.output, results))
    return [_value(name, scope) for name in outputs]


def _unfolded(value: Any) -> Any:
    """The rewrite that keeps a log-softmax's digits must see its steps, even if they are on constants."""
    return control.constant(stored(value)) if isinstance(value, np.ndarray) else value


def _value(name: str, scope: Scope) -> Any:
    if name not in scope.values:
        raise FormatError(f"nothing in the model computes '{name}'")
    return in_memory(scope.values[name])


def in_memory(value: Any) -> Any:
    return metered(value.array()) if isinstance(value, Lazy) else value


def _names_used(node: onnx.NodeProto) -> Iterator[str]:
    spend_steps(1, len(node.input) + len(node.output) + len(node.attribute))
    yield from node.input
    for graph in subgraphs_of(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(name for inner in graph.node for name in inner.output)
        used = [value.name for value in graph.output]
        used += [name for inner in graph.node for name in _names_used(inner)]
        yield from (name for name in used if name not in own)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The file's order, but each node after those that it needs: graph editors leave nodes unsorted."""
    makers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, at) != at:
                raise FormatError(f"'{name}' is computed twice")
    order = dependency_order(
        [{makers[name] for name in _names_used(node) if name in makers} for node in nodes]
    )
    if len(order) < len(nodes):
        stuck = nodes[min(set(range(len(nodes))).difference(order))]
        raise FormatError(f"the node '{stuck.name or stuck.op_type}' is part of a cycle, or follows one")
    return [nodes[at] for at in order]


def _trace_node(node: onnx.NodeProto, inputs: list[Any], scope: Scope, name: str) -> Sequence[Any]:
    domain = domain_of(node)
    opset = scope.opsets.get(domain, 1)
    require_attribute_types(node, opset)
    attributes = dict(_attributes(node.attribute, scope))
    converter = converter_for(domain, node.op_type, opset)
    function = scope.functions.local(node)
    if function is not None and converter is None:
        return _trace_function(function, inputs, attributes, scope, scope.caller)
    used = NodeUse(opset, tuple(map(bool, node.output)), next(scope.numbers))
    if converter is not None:
        known = attributes.keys() if converter.attributes is None else converter.attributes
        for unknown in attributes.keys() - known:
            raise UnsupportedError(f"the attribute '{unknown}' is not supported at opset {opset}")
        return at_any_rank(lambda inputs: _apply(converter, used, inputs, attributes), inputs, used.outputs)

    def expand(inputs: list[Any]) -> list[Any]:
        types = [None if value is None else type_of(runnable(value)) for value in inputs]
        body, defaults = scope.functions.standard(_resolved(node, scope), opset, types)
        return _trace_function(body, inputs, dict(_attributes(defaults, scope)) | attributes, scope, name)

    return at_any_rank(expand, inputs, used.outputs)


def _trace_function(
    function: onnx.FunctionProto, inputs: list[Any], given: dict[str, Any], outer: Scope, caller: str | None
) -> list[Any]:
    """The body can see the caller's values, as it may hold a copy of one of the caller's subgraphs."""
    spend_steps(1, len(function.input) + len(function.output))
    values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
    attributes = dict(_attributes(function.attribute_proto, outer)) | given
    opsets = {**outer.opsets, **opsets_of(function)}
    scope = replace(
        outer, opsets=opsets, values=outer.values.new_child(values), attributes=attributes, caller=caller
    )
    made = {*values, *(name for node in function.node for name in node.output)}
    results = _trace_nodes(function.node, [name for name in function.output if name in made], scope)
    remaining = iter(results)
    return [next(remaining) if name in made else None for name in function.output]


def _resolved(node: onnx.NodeProto, scope: Scope) -> onnx.NodeProto:
    """The node, with the attributes that it takes from its function's caller written out."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    copy = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            copy.attribute.append(attribute)
        elif (value := (scope.attributes or {}).get(attribute.ref_attr_name)) is not None:
            copy.attribute.append(
                onnx.helper.make_attribute(attribute.name, value, attr_type=attribute.type or None)
            )
    return copy


def _apply(converter: Converter, node: NodeUse, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    narrow = inputs[0].dtype if converter.widens and layers.is_narrow_float(inputs[0].dtype) else None
    if narrow is not None:
        inputs = [value if value is None else layers.widened(value) for value in inputs]
    with np.errstate(all="ignore"):
        returned = converter.function(*([node] if converter.takes_node else []), *inputs, **attributes)
    results = [
        _settled(result) for result in (returned if isinstance(returned, tuple | list) else [returned])
    ]
    if narrow is None:
        return results
    return [astype(x, narrow) if x is not None and x.dtype == np.float32 else x for x in results]


def _settled(result: Any) -> Any:
    """An output with a dtype of its own, which a Python number and a traced size don't have."""
    if isinstance(result, Tracer):
        return astype(result, result.dtype) if result.weak and isinstance(result.type, TensorType) else result
    return (
        result
        if result is None or isinstance(result, Items | Entries | Constant)
        else metered(as_array(result))
    )


def _attributes(protos: Iterable[AttributeProto], scope: Scope) -> Iterator[tuple[str, Any]]:
    for proto in protos:
        if proto.ref_attr_name:
            if proto.ref_attr_name in (scope.attributes or {}):
                yield proto.name, (scope.attributes or {})[proto.ref_attr_name]
        elif proto.name not in _IGNORED_ATTRIBUTES and not proto.name.startswith("__"):
            yield proto.name, _decoded(onnx.helper.get_attribute_value(proto), scope)


def _decoded(value: Any, scope: Scope) -> Any:
    if isinstance(value, list):
        spend_steps(0, len(value))
        is_numeric = not value or isinstance(value[0], int | float)
        return tuple(value if is_numeric else (_decoded(item, scope) for item in value))
    if isinstance(value, bytes):
        spend_bytes(len(value), "an attribute")
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, onnx.TensorProto):
        return tensors.array_of(value, scope.path)
    if isinstance(value, onnx.SparseTensorProto):
        return tensors.dense_array_of(value, scope.path)
    if isinstance(value, onnx.TypeProto):
        return tensors.declared_type(value)
    return Subgraph(value, scope) if isinstance(value, onnx.GraphProto) else value
