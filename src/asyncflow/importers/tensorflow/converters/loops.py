"""While."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.operands import is_constant, same, symbolic_shape
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.converters.branches import truth
from asyncflow.importers.tensorflow.lists import (
    Journal,
    NotJournalled,
    Reserved,
    Slots,
    TensorList,
    covering,
    from_rows,
)
from asyncflow.importers.tensorflow.model import Function, Tensor
from asyncflow.importers.tensorflow.operands import is_array, producer
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import Handle, dereferenced
from asyncflow.importers.tensorflow.schedule import passed_parameter
from asyncflow.ir import dims


class _Widened(Exception):
    """The body stores items of a shape that a list was not known to hold, so it must be traced again."""


@converts("While", "StatelessWhile", access="forward")
def while_loop(
    *initial: Tensor, cond: Function, body: Function, conversion: Conversion, parallel_iterations: int = 10
) -> list[Tensor]:
    loop = _Loop(conversion, cond, body, initial)
    go = loop.condition(initial)
    if is_constant(go) and not go:
        return list(initial)
    while True:
        try:
            return loop.traced(go, parallel_iterations)
        except NotJournalled as error:
            if error.owner is not loop:
                raise
            loop.journalled.remove(error.position)
        except _Widened:
            pass


class _Loop:
    """Sorts a loop's variables. What the body hands on unchanged is no part of the state, and stays as exact
    as it was; a list that gets one item from each iteration becomes a stacked output."""

    def __init__(
        self, conversion: Conversion, cond: Function, body: Function, initial: Sequence[Tensor]
    ) -> None:
        self.conversion, self.cond, self.body = conversion, cond, body
        self.initial = list(initial)
        self.varying = [
            position
            for position, (value, result) in enumerate(zip(initial, body.results, strict=True))
            if (is_array(value) or isinstance(value, TensorList))
            and passed_parameter(body, result) != position
        ]
        self.journalled = [position for position in self.varying if isinstance(initial[position], Reserved)]
        # Whether each journalled list is written at index zero, not at the iteration's number.
        self.only_last: dict[int, bool] = {}

    def condition(self, values: Sequence[Tensor]) -> Tensor:
        (go,) = self.conversion.call(self.cond, values)
        return truth(dereferenced(go))

    def traced(self, go: Tensor, window: int) -> list[Tensor]:
        for position in self._carried():
            if isinstance(self.initial[position], TensorList):
                self.initial[position] = self.initial[position].general()
        state, rows = control.loop(go, self._step, self._state_of(self.initial), window)
        final = self._with_state(state)
        for position, stacked in zip(self.journalled, rows):
            final[position] = from_rows(self.initial[position], stacked, self.only_last[position])
        return final

    def _carried(self) -> list[int]:
        return [position for position in self.varying if position not in self.journalled]

    def _state_of(self, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        carried = (values[position] for position in self._carried())
        return tuple(value.general().slots if isinstance(value, TensorList) else value for value in carried)

    def _with_state(self, state: Sequence[Tensor]) -> list[Tensor]:
        values = list(self.initial)
        for position, value in zip(self._carried(), state):
            values[position] = (
                replace(values[position], slots=value) if isinstance(values[position], Slots) else value
            )
        return values

    def _step(self, *state: Tensor) -> tuple[Tensor, Any, Any]:
        before = self._with_state(state)
        for position in self.journalled:
            reserved = before[position]
            before[position] = Journal(reserved.dtype, reserved.declared, reserved.count, self, position)
        after = self.conversion.call(self.body, before)
        for position, (old, new) in enumerate(zip(before, after)):
            if position in self.varying:
                after[position] = new.general() if isinstance(old, Slots) else dereferenced(new)
            elif isinstance(old, Handle) and new is not old:
                raise Unsupported("it changes which resource one of its variables is")
            else:
                after[position] = old
        outputs = [self._written(position, before, after) for position in self.journalled]
        self._widen_lists(after)
        return self.condition(after), self._state_of(after), outputs

    def _written(self, position: int, before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
        """The item that this iteration gives a journalled list."""
        journal = after[position]
        if (
            isinstance(journal, Journal)
            and (journal.owner, journal.position) == (self, position)
            and journal.write
        ):
            index, item = journal.write
            self.only_last[position] = is_constant(index) and same(index, 0) and same(journal.count, 1)
            counts = (_counts(self.initial[at], before[at], after[at], index) for at in self._carried())
            if (self.only_last[position] or any(counts)) and _has_steady_shape(item):
                return item
        raise NotJournalled(self, position)

    def _widen_lists(self, after: Sequence[Tensor]) -> None:
        widened = False
        for position in self._carried():
            items = self.initial[position]
            if (
                isinstance(items, Slots)
                and (seen := covering(*items.seen, *after[position].seen)) != items.seen
            ):
                self.initial[position], widened = replace(items, seen=seen), True
        if widened:
            raise _Widened


def _counts(initial: Tensor, before: Tensor, after: Tensor, index: Tensor) -> bool:
    """Whether `index` is this variable, and it starts at zero and goes up by one."""
    if not (isinstance(before, Tracer) and isinstance(index, Tracer) and index.value is before.value):
        return False
    step = producer(after)
    if step is None or step.name != "add" or not same(initial, 0):
        return False
    return (
        step.operands[0] is before.value
        and step.operands[1].constant is not None
        and step.operands[1].constant == 1
    )


def _has_steady_shape(item: Tensor) -> bool:
    """Whether all the item's sizes come from outside the loop."""
    tracing, shape = current_tracing(), symbolic_shape(item)
    if tracing is None or tracing.parent is None or shape is None:
        return False
    steady = {local for size, local in tracing.local_sizes.items() if tracing.parent.has_size(size)}
    is_inner = isinstance(item, Tracer) and item.tracing is tracing
    return not is_inner or all(dims.symbols_of(size) <= steady for size in shape)
