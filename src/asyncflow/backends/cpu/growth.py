"""Runs a cluster on arrays that have room to grow, and appends to them where they lie.

Native code takes contiguous arrays. So it gets each such array's whole store, and a vector of their lengths.
An append writes only past the end of its operand, so a cluster that fails can still be run again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.backends.cpu.launches import RULES
from asyncflow.ir import CHAIN, INT64, Array, Dim, Graph, Op, Size, TensorType, Value, dims, tensor
from asyncflow.loops.lowering import Lowering, is_plain
from asyncflow.loops.views import View
from asyncflow.ops.flow import ownership
from asyncflow.ops.flow.in_place import append
from asyncflow.ops.registry import define_internal
from asyncflow.ops.rules import with_axis


def _start_type(store: Value, lengths: Value, *, axis: int, at: int) -> TensorType:
    assert lengths.sizes is not None
    return tensor(with_axis(store.shape, axis, lengths.sizes[at]), store.dtype)


_start = define_internal(
    "start", _start_type, lambda store, lengths, *, axis, at: store.take(range(lengths[at]), axis)
)


@RULES.rule(_start.name, is_free=True)
def _lower_start(lowering: Lowering, op: Op) -> View:
    store, axis = lowering.view(op.operands[0]), op.attributes["axis"]
    lowering.conditions.require_at_most(op.result.shape[axis], store.shape[axis])
    return store.sliced(axis, 0, op.result.shape[axis])


@RULES.rule(append.name)
def _lower_append(lowering: Lowering, op: Op) -> View:
    """Its operand is the start of a store: `Growth` turns any other append into a concatenation."""
    (x, *parts), axis = map(lowering.view, op.operands), op.attributes["axis"]
    for part in parts:
        target = x.sliced(axis, x.shape[axis], part.shape[axis])
        for have, want in zip(part.shape, target.shape):
            lowering.conditions.require_equal(have, want)
        lowering.copy(part, target)
        x = x.sliced(axis, 0, x.shape[axis] + part.shape[axis])
    lowering.conditions.require_at_most(x.count, x.memory.count)
    lowering.output_buffers[x.memory] = None
    return x


def can_grow(value: Value) -> bool:
    return value.grows is not None and is_plain(value)


class Growth:
    """`graph` is a cluster's, in terms of stores. `inputs` and `outputs` are the arrays it stands for."""

    def __init__(self, body: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        # Where each size is to be read: the input and the axis, or with None the input's one element.
        self._sources: dict[Dim, tuple[int, int | None]] = {}
        for at, x in enumerate(inputs):
            sizes: list[tuple[int | None, Any]] = [*enumerate(x.shape)]
            sizes += [(None, x.sizes.item())] if x.sizes is not None and not x.ndim else []
            self._sources |= {size: (at, axis) for axis, size in sizes if isinstance(size, Dim)}
        self._axes = {at: x.grows or 0 for at, x in enumerate(inputs) if can_grow(x)}
        # What is appended to each of those inputs in all. And each version: of which, and how much longer.
        self._added: dict[int, Size] = {}
        self._versions: dict[Value, tuple[int, Size]] = {inputs[at]: (at, 0) for at in self._axes}
        body = [self._follow(op) for op in body]
        wanted = {symbol for size in self._added.values() for symbol in dims.symbols_of(size)}
        self._sources = {x: place for x, place in self._sources.items() if dims.symbols_of(x) <= wanted}
        self._results = [self._result(x) for x in outputs]

        lengths = Value(TensorType((len(self._axes),), INT64))
        lengths.sizes = np.array([inputs[at].shape[axis] for at, axis in self._axes.items()], object)
        parameters, starts = list(inputs), list[Op]()
        for at, axis in self._axes.items():
            parameters[at] = Value(tensor(with_axis(inputs[at].shape, axis, dims.symbol()), inputs[at].dtype))
            starts.append(
                Op(_start.name, (parameters[at], lengths), {"axis": axis, "at": len(starts)}, (inputs[at],))
            )
        # The versions aren't results of the native code, but it must make them.
        made = Op(ops.join.name, tuple(self._versions), {}, (Value(CHAIN),))
        results = [x for x, found in zip(outputs, self._results) if found is None]
        parameters += [lengths] if starts else []
        self.graph = Graph("cluster", tuple(parameters), (*starts, *body, made), (*results, made.result))

    def _follow(self, op: Op) -> Op:
        found = self._versions.get(op.operands[0]) if op.operands else None
        if ops.has_trait(op, ops.Trait.ALIAS) and found is not None:
            self._versions[op.result] = found
        if op.name != append.name:
            return op
        axis = op.attributes["axis"]
        if found is not None and self._axes[found[0]] == axis and self._added.get(found[0], 0) == found[1]:
            added = sum((part.shape[axis] for part in op.operands[1:]), found[1])
            is_known = dims.substitute(added, dict.fromkeys(self._sources, 1)) is not None
            if is_known and all(0 not in part.shape for part in op.operands):
                self._added[found[0]], self._versions[op.result] = added, (found[0], added)
                return op
        return replace(op, name=ops.concatenate.name, attributes={"axis": axis})

    def _result(self, output: Value) -> tuple[int, bool] | None:
        """The input that it is, and whether with all that is appended. None if native code must copy it."""
        at, added = self._versions.get(output, (None, None))
        return None if at is None or added not in (0, self._added.get(at)) else (at, added != 0)

    def arguments(self, inputs: Sequence[Any]) -> tuple[list[Any], dict[int, int]] | None:
        """Those of `graph`, and the new length of each input that is appended to."""
        sizes = {
            x: int(inputs[at] if axis is None else inputs[at].shape[axis])
            for x, (at, axis) in self._sources.items()
        }
        try:
            added: dict[Size, Any] = {
                size: dims.substitute(size, sizes) for size in set(self._added.values())
            }
        except ValueError:  # They don't broadcast, which the op itself will say.
            return None
        arguments, lengths, ends = list(inputs), [], {}
        for at, axis in self._axes.items():
            x = inputs[at]
            lengths.append(length := x.shape[axis])
            if at in self._added:
                ends[at] = length + added[self._added[at]]
                arguments[at] = ownership.claimed_store(x, axis, ends[at])
            else:
                arguments[at] = ownership.store_to_read(x, axis)
        return [*arguments, np.array(lengths, INT64)], ends

    def outputs(
        self, inputs: Sequence[Any], arguments: Sequence[Any], ends: dict[int, int], results: Sequence[Array]
    ) -> tuple[Array, ...]:
        tips = {at: ownership.new_tip(arguments[at], self._axes[at], end) for at, end in ends.items()}
        own = iter(results)
        return tuple(
            [next(own) if x is None else tips[x[0]] if x[1] else inputs[x[0]] for x in self._results]
        )
