"""Branches, loops and calls. TensorFlow's converters trace them, as they can carry Flex ops' tensor lists."""

from collections.abc import Sequence
from typing import Any

from asyncflow.importers.common.operands import cast, scalar
from asyncflow.importers.tensorflow.model import Edge, Function
from asyncflow.importers.tflite.registry import Invocation, as_tensorflow, builtin
from asyncflow.ir import BOOL


class _Subgraphs:
    """Shows subgraphs to those converters as functions, and traces them when they are called."""

    def __init__(self, node: Invocation) -> None:
        self._conversion = node.conversion
        self._calls: dict[Function, tuple[int, bool]] = {}

    def function(self, index: int, is_condition: bool = False) -> Function:
        """Its edges tell which results are parameters handed on untouched, and so are no loop state."""
        subgraph = self._conversion.model.subgraphs[index]
        parameters, results = (
            tuple(Edge(str(subgraph.tensors.index(tensor))) for tensor in side)
            for side in (subgraph.inputs, subgraph.outputs)
        )
        function = Function(subgraph.name, {}, parameters, results)
        self._calls[function] = index, is_condition
        return function

    def call(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        index, is_condition = self._calls[function]
        results = self._conversion.call(index, arguments)
        return list(map(scalar, results)) if is_condition else results


def _switch(node: Invocation, index: Any, indices: Sequence[int], operands: Sequence[Any]) -> Any:
    subgraphs = _Subgraphs(node)
    branches = [subgraphs.function(each) for each in indices]
    return as_tensorflow("Case", index, *operands, branches=branches, conversion=subgraphs)


@builtin("IF", stored=True)
def choose(node: Invocation, condition: Any, *operands: Any) -> Any:
    return _switch(
        node, cast(condition, BOOL), (node.options.else_subgraph, node.options.then_subgraph), operands
    )


@builtin("STABLEHLO_CASE", stored=True)
def switch(node: Invocation, index: Any, *operands: Any) -> Any:
    return _switch(node, index, node.options.subgraphs, operands)


@builtin("WHILE", stored=True)
def repeat(node: Invocation, *operands: Any) -> Any:
    subgraphs = _Subgraphs(node)
    condition = subgraphs.function(node.options.cond_subgraph, is_condition=True)
    body = subgraphs.function(node.options.body_subgraph)
    return as_tensorflow("While", *operands, cond=condition, body=body, conversion=subgraphs)


@builtin("CALL_ONCE", stored=True)
def call_once(node: Invocation) -> list[Any]:
    node.conversion.call_at_load(node.options.subgraph)
    return []


@builtin("STABLEHLO_COMPOSITE", stored=True)
def composite(node: Invocation, *operands: Any) -> list[Any]:
    return node.conversion.call(node.options.subgraph, operands)
