"""Stores a weight once, although the model uses it in several layouts.

An embedding that is also the output layer is transposed for the product, by the exporter or by our own
folding. Here each such copy becomes a transpose of the first again. It is folded when the program is planned,
so only the file changes.
"""

from collections.abc import Hashable
from itertools import permutations

import numpy as np

from asyncflow import ops
from asyncflow.ir import Array, Graph, Op, Program, TensorType, Value

# A smaller copy takes about as much room as the op that would replace it is worth.
_SMALLEST = 4096
# Every order of the axes is tried.
_MAX_RANK = 5


def tie_weights(program: Program) -> None:
    """Changes the program's graphs in place."""
    originals: dict[Hashable, Array] = {}
    # A default is stored as it is, whatever else is.
    for signature in program.signatures.values():
        for parameter in (each for trace in signature.traces for each in trace.parameters):
            for array in filter(_is_weight, parameter.default or ()):
                originals.setdefault(_key(array), array)
    for graph in program.graphs():
        _tie(graph, originals)


def _tie(graph: Graph, originals: dict[Hashable, Array]) -> None:
    tied = []
    for op in graph.ops:
        if op.name == ops.constant.name and _is_weight(array := op.attributes["value"]):
            original = originals.setdefault(_key(array), array)
            if axes := _transposition(original, array):
                source = Value(TensorType(original.shape, original.dtype), original)
                tied.append(Op(op.name, (), {"value": original}, (source,), op.location))
                op = Op(ops.transpose.name, (source,), {"axes": axes}, op.results, op.location)
        tied.append(op)
    graph.ops = tuple(tied)
    graph.derived.clear()


def _is_weight(array: Array) -> bool:
    return (
        array.size >= _SMALLEST
        and 1 < array.ndim <= _MAX_RANK
        and array.dtype.itemsize <= 8
        and (not array.dtype.hasobject)
    )


def _key(array: Array) -> Hashable:
    """What no transpose changes: among the elements, those whose indices are all equal, and the last."""
    diagonal = array[(np.arange(min(array.shape)),) * array.ndim]
    return array.dtype, tuple(sorted(array.shape)), diagonal.tobytes(), array.flat[-1:].tobytes()


def _transposition(original: Array, copy: Array) -> tuple[int, ...] | None:
    """The axes that make one into the other, bit for bit. None if there are none, or none are needed."""
    if original is copy:
        return None
    source, target = (array.view(f"u{array.itemsize}") for array in (original, copy))
    for tried, axes in enumerate(permutations(range(copy.ndim))):
        moved = source.transpose(axes)
        if moved.shape == target.shape and all(np.array_equal(moved[at], target[at]) for at in (0, ...)):
            return axes if tried else None
    return None
