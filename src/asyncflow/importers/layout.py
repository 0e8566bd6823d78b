"""Keeps images channels-last between convolutions, for formats that have their channels first.

A converter wraps each convolution in two transposes. Here the second one is put off for as long as the ops
that follow can work in either layout, so that it usually cancels against the next convolution's first.
"""

from typing import Any

from asyncflow import ops
from asyncflow.frontend.trace.recording import Tracing, located
from asyncflow.ir import Graph, Op, TensorType, Value
from asyncflow.ops.registry import definition_of

_WINDOW_OPS = (ops.conv, ops.conv_transpose, ops.pool)
_ELEMENTWISE = {*ops.UFUNCS.values(), ops.where, ops.cast, ops.erf}
_REDUCTIONS = (ops.reduce_sum, ops.reduce_max, ops.reduce_min, ops.reduce_prod)


def _to_first(rank: int) -> tuple[int, ...]:
    """Also, for each channels-first axis, where it lies with channels last."""
    return 0, rank - 1, *range(1, rank - 1)


def _to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def with_fewer_transposes(graph: Graph) -> Graph:
    if not _has_windows(graph):
        return graph
    tracing = Tracing(graph.name)
    with tracing.active():
        rewriter = _Rewriter({value: tracing.parameter(value.type) for value in graph.parameters})
        for op in graph.ops:
            with located(op.location):
                rewriter.add(op)
        with located(graph.ops[-1].location):
            return tracing.finish([rewriter.plain(result) for result in graph.results], graph.attributes)


def _has_windows(graph: Graph) -> bool:
    return any(definition_of(op) in _WINDOW_OPS or any(map(_has_windows, op.graphs)) for op in graph.ops)


def _rewritten(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(_rewritten, attribute))
    return with_fewer_transposes(attribute) if isinstance(attribute, Graph) else attribute


class _Rewriter:
    def __init__(self, parameters: dict[Value, Any]) -> None:
        # What stands for each old value: as it was, or with its axis 1 moved to the end, or both.
        self._plain = parameters
        self._last: dict[Value, Any] = {}

    def plain(self, value: Value) -> Any:
        if value not in self._plain:
            self._plain[value] = ops.transpose(self._last[value], axes=_to_first(value.ndim))
        return self._plain[value]

    def last(self, value: Value, rank: int) -> Any:
        """The value, broadcast to `rank` axes, with its channels last."""
        if value in self._last and value.ndim == rank:
            return self._last[value]
        x = self.plain(value)
        if value.ndim in range(1, rank):
            x = ops.expand_dims(x, axes=tuple(range(rank - value.ndim)))
        return ops.transpose(x, axes=_to_last(rank)) if value.ndim else x

    def add(self, op: Op) -> None:
        definition = definition_of(op)
        if definition is ops.constant:
            self._plain[op.result] = op.attributes["value"]
        elif not (
            len(op.results) == 1 and all(map(_is_ranked, (*op.operands, op.result))) and self._moved(op)
        ):
            attributes = {name: _rewritten(attribute) for name, attribute in op.attributes.items()}
            results = definition(*map(self.plain, op.operands), **attributes)
            self._plain.update(zip(op.results, results if definition.multiple else [results]))

    def _moved(self, op: Op) -> bool:
        """Adds the op in its channels-last form, if it has one and an operand is that way already."""
        definition, rank = definition_of(op), op.result.ndim
        if definition is ops.transpose:
            return self._transposed(op.operands[0], op.attributes["axes"], op.result)
        if definition in _ELEMENTWISE or definition is ops.concatenate:
            if not any(operand in self._last and operand.ndim == rank for operand in op.operands):
                return False
            operands = [self.last(operand, rank) for operand in op.operands]
            self._last[op.result] = definition(*operands, **_with_moved_axes(op, rank))
            return True
        if not op.operands or op.operands[0] not in self._last:
            return False
        first, *others = op.operands
        x, rank = self._last[first], first.ndim
        if definition is ops.dim:
            self._plain[op.result] = ops.dim(x, **_with_moved_axes(op, rank))
        elif definition is ops.pad:
            widths = [others[1 + 2 * axis + side] for axis in _to_last(rank) for side in (0, 1)]
            self._last[op.result] = ops.pad(x, *map(self.plain, [others[0], *widths]), **op.attributes)
        elif definition in (ops.slice_axis, ops.take, *_REDUCTIONS) and op.result.ndim == rank:
            self._last[op.result] = definition(x, *map(self.plain, others), **_with_moved_axes(op, rank))
        elif definition in _REDUCTIONS and _keeps_order(op.attributes["axes"], rank):
            self._plain[op.result] = definition(x, **_with_moved_axes(op, rank))
        else:
            return False
        return True

    def _transposed(self, x: Value, axes: tuple[int, ...], result: Value) -> bool:
        if x in self._last:
            both = tuple(_to_first(x.ndim)[axis] for axis in axes)
            is_same = both == tuple(range(x.ndim))
            self._plain[result] = self._last[x] if is_same else ops.transpose(self._last[x], axes=both)
        elif x.ndim > 2 and axes == _to_first(x.ndim):
            self._last[result] = self.plain(x)
        else:
            return False
        return True


def _is_ranked(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.ranked


def _keeps_order(reduced: tuple[int, ...] | None, rank: int) -> bool:
    """Whether the axes that a reduction leaves are in the same order in both layouts."""
    gone = {axis % rank for axis in (range(rank) if reduced is None else reduced)}
    return 1 in gone or gone >= set(range(2, rank))


def _with_moved_axes(op: Op, rank: int) -> dict[str, Any]:
    attributes = dict(op.attributes)
    if "axis" in attributes:
        attributes["axis"] = _to_first(rank)[attributes["axis"]]
    if attributes.get("axes") is not None:
        attributes["axes"] = tuple(sorted(_to_first(rank)[axis] for axis in attributes["axes"]))
    return attributes
