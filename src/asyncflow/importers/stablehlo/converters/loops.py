"""`while`.

JAX writes a scan as a loop that counts from zero, and carries every array that it reads or fills. Here what
the body hands on unchanged stays outside the loop, and an array that gets one row in each iteration becomes
a stacked output. What is left is the loop that `af.map` or a recurrent layer would have made.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.importers.common.layers import flipped
from asyncflow.importers.common.limits import spend_steps
from asyncflow.importers.common.operands import cast, integer, is_constant, same
from asyncflow.importers.stablehlo.conversion import Conversion, Region
from asyncflow.importers.stablehlo.idioms import ramp_of
from asyncflow.importers.stablehlo.module import Block
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import Value, equal_sizes, known_size, leaves_of, with_arrays

# As `af.while_loop`'s default.
_PARALLEL_ITERATIONS = 10


class _NotStacked(Exception):
    """An array turns out not to be filled row by row, so the loop must be traced again."""

    def __init__(self, position: int) -> None:
        self.position = position


@converts("while", takes="values")
def repeat(*initial: Value, regions: list[Region]) -> list[Value]:
    condition, body = regions
    (go,) = condition(*initial)
    if is_constant(go.compact) and not go.compact:
        return list(initial)
    loop = _Loop(condition, body, initial)
    if loop.trips is not None and same(loop.trips, 1):
        return body(*initial)
    while True:
        try:
            return loop.traced(go.compact)
        except _NotStacked as error:
            loop.stacked.remove(error.position)


class _Loop:
    def __init__(self, condition: Region, body: Region, initial: Sequence[Value]) -> None:
        self.condition, self.body, self.initial = condition, body, initial
        block = body.block
        self.varying = [at for at, name in enumerate(block.arguments) if block.returned[at] != name]
        self.counter, self.trips = self._counting()
        candidates = self.varying if self.trips is not None and current_tracing() is not None else []
        self.stacked = [at for at in candidates if _is_only_updated(body.conversion, block, at, at)]
        self.backwards: set[int] = set()

    def traced(self, go: Any) -> list[Value]:
        state = tuple(leaf.array for leaf in leaves_of([self.initial[at] for at in self._carried()]))
        if self.counter is not None:
            go, state = self.trips > 0, (np.int64(0), *state)
        trips = self.trips if self.stacked else None
        state, rows = control.loop(go, self._step, state, _PARALLEL_ITERATIONS, trips)
        final = self._with_state(state)
        for at, stack in zip(self.stacked, rows if self.stacked else ()):
            final[at] = Value(flipped(stack, 0) if at in self.backwards else stack)
        return final

    def _carried(self) -> list[int]:
        return [at for at in self.varying if at != self.counter and at not in self.stacked]

    def _with_state(self, state: Sequence[Any]) -> list[Value]:
        values, arrays = list(self.initial), iter(state)
        if self.counter is not None:
            values[self.counter] = Value(cast(next(arrays), values[self.counter].dtype))
        for at in self._carried():
            (values[at],) = with_arrays([values[at]], arrays)
        return values

    def _step(self, *state: Any) -> tuple[Any, Any, Any]:
        before = self._with_state(state)
        if self.counter is not None:
            before[self.counter].trips = self.trips
        after = self.body(*before)
        following = tuple(leaf.array for leaf in leaves_of([after[at] for at in self._carried()]))
        if self.counter is None:
            return self.condition(*after)[0].compact, following, ()
        count = state[0] + 1
        return (
            count < self.trips,
            (count, *following),
            [self._row(at, before, after[at]) for at in self.stacked],
        )

    def _row(self, position: int, before: Sequence[Value], updated: Value) -> Any:
        """What this iteration writes, if the iterations together write each row once."""
        assert self.counter is not None
        whole, row, *starts = updated.operands
        ramp = ramp_of(starts[0]) if starts else None
        if ramp is None or ramp.source is not before[self.counter] or ramp.least != 0:
            raise _NotStacked(position)
        fits = same(row.shape[0], 1) and all(map(equal_sizes, whole.shape, [self.trips, *row.shape[1:]]))
        if not fits:
            raise _NotStacked(position)
        self.backwards |= {position} if ramp.sign < 0 else set()
        return ops.squeeze(row.array, axes=(0,))

    def _counting(self) -> tuple[int | None, Any]:
        """The variable that goes from zero, by ones, up to a size; and that size."""
        test = self.condition.block.producers.get(self.condition.block.returned[0])
        arguments = self.condition.block.arguments
        if (
            test is None
            or test.attributes.get("comparison_direction") != "LT"
            or test.operands[0] not in arguments
        ):
            return None, None
        at = arguments.index(test.operands[0])
        step = self.body.block.producers.get(self.body.block.returned[at])
        if step is None or step.name != "add" or step.operands[0] != self.body.block.arguments[at]:
            return None, None
        first, limit = self.initial[at], self._steady(self.condition, test.operands[1])
        stride = self._steady(self.body, step.operands[1])
        if first.dtype.kind not in "iu" or first.uniform != 0 or stride is None or stride.uniform != 1:
            return None, None
        if limit is None or known_size(trips := integer(self.body.conversion.local(limit).compact)) is None:
            return None, None
        return at, trips

    def _steady(self, region: Region, name: str) -> Value | None:
        """A value that a region reads, if it is the same in every iteration."""
        block = region.block
        if name in block.arguments:
            at = block.arguments.index(name)
            return None if at in self.varying else self.initial[at]
        if name not in block.producers:
            return region.scope[name]
        producer = block.producers[name]
        return region.conversion.convert(producer, [], {})[0] if producer.name == "constant" else None


def _is_only_updated(conversion: Conversion, block: Block, argument: int, result: int) -> bool:
    """Whether all that happens to an argument is one `dynamic_update_slice`, which nothing reads."""
    spend_steps(1, len(block.operations))
    name, returned = block.arguments[argument], block.returned[result]
    producer = block.producers.get(returned)
    if (
        producer is None
        or name not in producer.operands
        or (block.uses(name), block.uses(returned)) != (1, 1)
    ):
        return False
    at = producer.operands.index(name)
    if producer.name == "call":
        callee = conversion.function(producer.attributes["callee"]).block
        return _is_only_updated(conversion, callee, at, producer.results.index(returned))
    return producer.name == "dynamic_update_slice" and at == 0
