"""Rewrites the twenty nodes of an unweighted `tf.nn.safe_embedding_lookup_sparse` as one.

Feature columns use it for every sparse feature. It drops negative ids, gives each empty row a stand-in, looks
up the distinct ids, combines them by row, and blanks the empty rows again. Nearly all of that is overhead.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from asyncflow.importers.tensorflow.model import Edge, Function, Node
from asyncflow.importers.tensorflow.schedule import BAGS, FORWARD, needed, roots

_COMBINERS = {"SparseSegmentSum": "sum", "SparseSegmentMean": "mean", "SparseSegmentSqrtN": "root"}
_FIRST_COLUMN = {
    "begin_mask": 1,
    "end_mask": 1,
    "shrink_axis_mask": 2,
    "ellipsis_mask": 0,
    "new_axis_mask": 0,
}


class _Mismatch(Exception):
    pass


def with_embedding_bags(function: Function, nodes: dict[str, Node]) -> dict[str, Node]:
    if not any(node.op in _COMBINERS for node in nodes.values()):
        return nodes
    fed = frozenset(function.parameters)
    for select in [node for node in nodes.values() if node.op == "Select"]:
        with suppress(_Mismatch, ValueError, IndexError):
            bags, *reads = _Pattern(nodes, fed).matched(select)
            changed = needed({**nodes, **{node.name: node for node in (bags, *reads)}}, roots(function), fed)
            # A gather has become a read of the whole table, so nothing else may use it.
            edges = (*function.results, *(edge for node in changed.values() for edge in node.inputs))
            if all(sum(edge.node == read.name for edge in edges) == 1 for read in reads):
                nodes = changed
    return nodes


class _Pattern:
    def __init__(self, nodes: Mapping[str, Node], fed: frozenset[Edge]) -> None:
        self.nodes, self.fed = nodes, {edge.node for edge in fed}

    def matched(self, select: Node) -> list[Node]:
        """The node to stand for the Select; and one for the gather, if there is one."""
        mask, zeros, combined = select.inputs
        segments = self.source(combined, *_COMBINERS)
        self.require_same(self.source(zeros, "ZerosLike").inputs[0], combined)
        table, ids, rows = segments.inputs
        reads = []
        with suppress(_Mismatch):
            read, ids = self.without_unique(table, ids)
            table, reads = Edge(read.name), [read]
        fill = self.source(ids, "SparseFillEmptyRows", output=(1, "output_values"))
        is_empty, column = self.source(self.source(mask, "Tile").inputs[0], "Reshape").inputs
        self.require_constant(column, [-1, 1])
        _require(self.source(is_empty, fill.op, output=(2, "empty_row_indicator")) is fill)
        _require(self.source(self.first_column_of(rows), fill.op, output=(0, "output_indices")) is fill)

        indices, ids = self.unpruned(*fill.inputs[:2])
        inputs = table, ids, *self.unreshaped(indices, fill.inputs[2])
        return [
            replace(select, op=BAGS, inputs=inputs, attributes={"combine": _COMBINERS[segments.op]}),
            *reads,
        ]

    def without_unique(self, rows: Edge, numbers: Edge) -> tuple[Node, Edge]:
        """A read of the table, in the gather's place among the writes; and the ids with their repeats."""
        unique = self.source(numbers, "Unique", output=(1, "idx"))
        gather = self.source(rows, "ResourceGather", "GatherV2", may_wait=True)
        _require(self.source(gather.inputs[1], "Unique", output=(0, "y")) is unique)
        _require(not gather.attributes.get("batch_dims"))
        for axis in gather.inputs[2:]:
            self.require_constant(axis, 0)
        read = "ReadVariableOp" if gather.op == "ResourceGather" else FORWARD
        return replace(gather, op=read, inputs=gather.inputs[:1], attributes={}), unique.inputs[0]

    def first_column_of(self, rows: Edge) -> Edge:
        with suppress(_Mismatch):
            cast = self.source(rows, "Cast")
            _require(cast.attributes["DstT"] == np.int32)
            rows = cast.inputs[0]
        column = self.source(rows, "StridedSlice")
        _require(all(column.attributes.get(name, 0) == mask for name, mask in _FIRST_COLUMN.items()))
        for edge, value in zip(column.inputs[1:], ([0, 0], [0, 1], [1, 1])):
            self.require_constant(edge, value)
        return column.inputs[0]

    def unpruned(self, indices: Edge, ids: Edge) -> tuple[Edge, Edge]:
        """What these were before the entries with negative ids were dropped."""
        (indices, kept, axis), (ids, same, other_axis) = (
            self.source(e, "GatherV2").inputs for e in (indices, ids)
        )
        self.require_same(kept, same)
        places, flat = self.source(kept, "Reshape").inputs
        tested, bound = self.source(self.source(places, "Where").inputs[0], "GreaterEqual").inputs
        self.require_same(tested, ids)
        for edge, value in ((axis, 0), (other_axis, 0), (flat, [-1]), (bound, 0)):
            self.require_constant(edge, value)
        return indices, ids

    def unreshaped(self, indices: Edge, shape: Edge) -> tuple[Edge, Edge]:
        """A SparseReshape that keeps the first size leaves each entry in its row."""
        with suppress(_Mismatch):
            reshape = self.source(indices, "SparseReshape", output=(0, "output_indices"))
            _require(self.source(shape, reshape.op, output=(1, "output_shape")) is reshape)
            count = self.source(self.source(reshape.inputs[2], "Pack").inputs[0], "Prod")
            sizes, begin, length = self.source(count.inputs[0], "Slice").inputs
            self.require_same(sizes, reshape.inputs[1])
            self.require_constant(begin, [0])
            self.require_constant(length, [1])
            return reshape.inputs[0], sizes
        return indices, shape

    def origin(self, edge: Edge) -> Edge:
        for _ in self.nodes:
            if edge.node in self.fed or self.nodes[edge.node].op != "Identity" or self.nodes[edge.node].after:
                break
            edge = self.nodes[edge.node].inputs[0]
        return edge

    def source(
        self, edge: Edge, *ops: str, output: tuple[int, str] | None = None, may_wait: bool = False
    ) -> Node:
        """The node that makes a tensor. A graph knows an output by position, and a function by name."""
        edge = self.origin(edge)
        _require(edge.node not in self.fed)
        node = self.nodes[edge.node]
        _require(node.op in ops and (may_wait or node.op == "Const" or not node.after))
        _require(output is None or (edge.group or edge.position) in output)
        return node

    def require_same(self, first: Edge, second: Edge) -> None:
        _require(self.origin(first) == self.origin(second))

    def require_constant(self, edge: Edge, value: int | list[int]) -> None:
        _require(np.array_equal(self.source(edge, "Const").attributes["value"], value))


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch
