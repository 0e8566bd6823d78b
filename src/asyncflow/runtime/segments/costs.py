"""Whether a segment is worth a thread, judged from its inputs.

The event loop runs only work that is known to be small. Sizes that follow from the inputs' shapes give an
estimate, and so does the longest string. A size that comes from a value, as in `np.arange(k)`, could be
anything, so it always takes a thread.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.ir import STRING, Dim, Op, Size, TensorType, Value, dims
from asyncflow.ir.graph import symbols_in
from asyncflow.ops.flow.emission import emit
from asyncflow.ops.registry import NO_EFFECTS, Form, Trait, definition_of, effects_of

# In elementwise steps, of about a nanosecond each. Going to a thread and back takes over 100 µs, and
# this much work holds the event loop up for about as long.
THREAD_THRESHOLD = 250_000
STEPS_PER_INSTRUCTION = 1_000
# Python touches each string, and some ops each character.
STEPS_PER_STRING = 100
STEPS_PER_CHARACTER = 10
MAX_REMEMBERED_SHAPES = 256
# What a size is supposed to be when a function is planned.
TYPICAL_SIZE = 64


class Cost:
    def __init__(self, ops: Sequence[Op], inputs: Sequence[Value], instructions: int) -> None:
        self._inputs = inputs
        self._terms: Counter[Size] = Counter({STEPS_PER_INSTRUCTION: instructions})
        # How many strings each op reads.
        self._strings: Counter[Size] = Counter()
        self._add(ops)
        self._symbols = dims.symbols_of(*(self._terms + self._strings))
        # Sizes that an earlier segment worked out arrive as numbers.
        self._numbers = [at for at, value in enumerate(inputs) if value.sizes is not None]
        self._texts = [at for at, value in enumerate(inputs) if _is_text(value)]
        self._decided: dict[tuple[Any, ...], float] = {}

    def _add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            definition = definition_of(op)
            if definition.form is Form.SWITCH:
                for branch in op.graphs:
                    self._terms[STEPS_PER_INSTRUCTION] += len(branch.ops)
                    self._add(branch.ops)
            if (
                definition.form is Form.LOOP
                or definition is emit
                or op.device is not None
                or _is_unbounded(op)
            ):
                self._terms[THREAD_THRESHOLD] += 1  # It may run, or wait for a device or a reader, for long.
            elif definition.cost is not None:
                self._terms[definition.cost(op)] += 1
            elif definition.form is not Form.SWITCH:
                self._terms.update(map(_steps, op.operands + op.results))
                self._strings.update(dims.product(value.shape) for value in op.operands if _is_text(value))

    def deserves_thread(self, inputs: Sequence[Any]) -> bool:
        shapes: Any = ()
        if self._symbols:
            shapes = [getattr(value, "shape", ()) for value in inputs]
            for at in self._numbers:
                shapes[at] = tuple(np.ravel(inputs[at]).tolist()) if _is_array(inputs[at]) else ()
            shapes = tuple(shapes)
        longest = self._decided.get(shapes)
        if longest is None:
            if len(self._decided) >= MAX_REMEMBERED_SHAPES:
                self._decided = {}
            longest = self._decided[shapes] = self._longest_cheap_string(shapes)
        if longest < 0 or not self._texts or longest == math.inf:
            return longest < 0
        texts = [np.asarray(inputs[at]) for at in self._texts if _is_array(inputs[at])]
        return any(x.size > THREAD_THRESHOLD // STEPS_PER_STRING or _longest(x) > longest for x in texts)

    def _longest_cheap_string(self, shapes: Sequence[tuple[int, ...]]) -> float:
        """Negative if the work is costly whatever the strings."""
        # A size that data can only shrink, as after `x[x > 0]`, is taken to be that of the largest input.
        largest = max(map(math.prod, shapes), default=1)
        sizes: dict[Dim, Size] = dict.fromkeys(self._symbols, max(largest, 1))
        for value, shape in zip(self._inputs, shapes):
            if isinstance(value.type, TensorType):
                named = value.type.shape or () if value.sizes is None else value.sizes.flat
                sizes.update((size, n) for size, n in zip(named, shape) if isinstance(size, Dim))
        try:
            spare, strings = THREAD_THRESHOLD - 1 - _total(self._terms, sizes), _total(self._strings, sizes)
        except ValueError:  # Sizes don't broadcast: a guess is wrong, or the op will say so itself.
            return -1
        if spare < 0:
            return -1
        return spare / (strings * STEPS_PER_CHARACTER) if strings else math.inf


def typical_steps(ops: Sequence[Op], most: int) -> float:
    """For planning, before any size is known. Infinite if there is an effect, or plainly more than `most`."""
    if len(ops) * STEPS_PER_INSTRUCTION > most or any(effects_of(op) != NO_EFFECTS for op in ops):
        return math.inf
    cost = Cost(ops, (), len(ops))
    try:
        return _total(cost._terms, dict.fromkeys(cost._symbols, TYPICAL_SIZE))
    except ValueError:
        return math.inf


def _total(terms: Counter[Size], sizes: dict[Dim, Size]) -> int:
    counted = [(dims.substitute(term, sizes), count) for term, count in terms.items()]
    return sum(size * count for size, count in counted if isinstance(size, int))


def _is_unbounded(op: Op) -> bool:
    """Whether the values of its operands, not their sizes, can make it large."""
    definition = definition_of(op)
    if any(isinstance(value.type, TensorType) and not value.ranked for value in op.operands + op.results):
        return True
    if definition.form is not Form.KERNEL or (
        Trait.VIEW in definition.traits and definition is not ops.broadcast_to
    ):
        return False
    numbers = [value for value in op.operands if _is_unknown_integer(value)]
    has_new_size = not symbols_in(*op.results) <= symbols_in(*op.operands)
    if Trait.PREDICTABLE in definition.traits:
        return has_new_size and any(value.shape == () for value in numbers)
    # A number may also be the width of a string.
    return has_new_size or bool(numbers and definition.effects is None and any(map(_is_text, op.results)))


def _is_unknown_integer(value: Value) -> bool:
    if not isinstance(value.type, TensorType) or value.dtype.kind not in "iu" or value.constant is not None:
        return False
    return value.sizes is None or None in value.sizes.ravel().tolist()


def _is_text(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype == STRING


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def _longest(strings: Any) -> int:
    return max(map(len, strings.flat), default=0)


def _steps(value: Value) -> Size:
    if not isinstance(value.type, TensorType):
        return 0
    return dims.product(value.shape) * (STEPS_PER_STRING if value.dtype.hasobject else 1)
