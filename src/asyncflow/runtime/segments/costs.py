"""Whether a segment is worth a thread, judged from the sizes of its inputs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from asyncflow.ir import Dim, Op, Size, TensorType, Value, dims
from asyncflow.ops.registry import Form, definition_of

# In elementwise steps, of about a nanosecond each. Going to a thread and back takes over 100 µs, and
# this much work holds the event loop up for about as long.
THREAD_THRESHOLD = 250_000
STEPS_PER_INSTRUCTION = 1_000
# Python touches each string.
STEPS_PER_STRING = 100
MAX_REMEMBERED_SHAPES = 256

_UNKNOWN = dims.symbol()


class Cost:
    def __init__(self, ops: Sequence[Op], inputs: Sequence[Value], instructions: int) -> None:
        self._inputs = inputs
        self._terms: Counter[Size] = Counter({STEPS_PER_INSTRUCTION: instructions})
        self._add(ops)
        self._symbols = {symbol for term in self._terms for symbol in dims.symbols_of(term)}
        self._decided: dict[tuple[Any, ...], bool] = {}

    def _add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            definition = definition_of(op)
            if definition.form is Form.LOOP or op.device is not None:
                self._terms[THREAD_THRESHOLD] += 1  # It may run, or wait for a device, for any time.
            elif definition.form is Form.SWITCH:
                for branch in op.graphs:
                    self._terms[STEPS_PER_INSTRUCTION] += len(branch.ops)
                    self._add(branch.ops)
            elif definition.cost is not None:
                self._terms[definition.cost(op)] += 1
            else:
                self._terms.update(map(_steps, op.operands + op.results))

    def deserves_thread(self, inputs: Sequence[Any]) -> bool:
        shapes = tuple([getattr(value, "shape", ()) for value in inputs]) if self._symbols else ()
        decision = self._decided.get(shapes)
        if decision is None:
            if len(self._decided) >= MAX_REMEMBERED_SHAPES:
                self._decided = {}
            decision = self._decided[shapes] = self._estimate(shapes) >= THREAD_THRESHOLD
        return decision

    def _estimate(self, shapes: Sequence[tuple[int, ...]]) -> int:
        # A size that depends on data, as after `x[x > 0]`, is taken to be that of the largest input.
        largest = max(map(math.prod, shapes), default=1)
        sizes: dict[Dim, Size] = dict.fromkeys(self._symbols, largest)
        for value, shape in zip(self._inputs, shapes):
            if isinstance(value.type, TensorType):
                sizes.update(
                    (size, n) for size, n in zip(value.type.shape or (), shape) if isinstance(size, Dim)
                )
        try:
            estimates = [(dims.substitute(term, sizes), count) for term, count in self._terms.items()]
        except ValueError:  # Sizes don't broadcast: a guess is wrong, or the op will say so itself.
            return THREAD_THRESHOLD
        return sum(steps * count for steps, count in estimates if isinstance(steps, int))


def _steps(value: Value) -> Size:
    if not isinstance(value.type, TensorType):
        return 0
    elements = _UNKNOWN if value.type.shape is None else dims.product(value.type.shape)
    return elements * STEPS_PER_STRING if value.dtype.hasobject else elements
