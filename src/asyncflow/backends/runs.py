"""Ops on one device, made ready for the shapes at hand.

The results' shapes, and any misfit, are found before anything is enqueued. All that is left to fail on the
device is what depends on data, and that sets a flag.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from asyncflow.backends.driver import DeviceArray, Driver, Label
from asyncflow.backends.interface import DeviceKernel
from asyncflow.backends.plans import MAX_REDUCED_ROW, DevicePlan, FusingDevice, KernelFor
from asyncflow.ir import CHAIN, Array, DType, Graph, Op, Size, TensorType, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ir.graph import inputs_of
from asyncflow.loops.conditions import Assumed, Declined, Measure, free_sizes, ones_among
from asyncflow.loops.lowering import arrays, is_known
from asyncflow.ops.builder import RULE_ERRORS, infer_results
from asyncflow.ops.registry import Trait, definition_of
from asyncflow.passes.placement import data_operands, is_size_arithmetic
from asyncflow.passes.simplify import without_dead_code

K = TypeVar("K")
T = TypeVar("T")

# The sets of shapes that one run of ops stays ready for, and the most plans that it keeps.
MAX_REMEMBERED = 64


class DeviceAbilities:
    """What a device can run, with or without fusion."""

    def __init__(self, driver: Driver, jit: bool) -> None:
        self.driver, self.name, device = driver, driver.name, driver.device
        self.fuser = device if jit and isinstance(device, FusingDevice) else None

    def holds(self, dtype: DType) -> bool:
        return self.driver.device.holds(dtype)

    def fuses(self, op: Op) -> bool:
        return self.fuser is not None and self.fuser.rules.supports(op)

    def runs(self, op: Op) -> bool:
        return self.fuses(op) or (definition_of(op).is_pure and self.kernel(op) is not None)

    def kernel(self, op: Op) -> DeviceKernel | None:
        return self.driver.device.kernel(op.name, op.attributes, [x.dtype for x in data_operands(op)])


class _Ready(NamedTuple):
    # None if every result is empty.
    kernel: DeviceKernel | None
    # Each is the position of an input, or the operand itself.
    operands: Sequence[int | DeviceArray | Array]
    types: Sequence[TensorType]
    # Each is the position of a result of the kernel; or else sizes, an empty array, or None for a chain.
    outputs: Sequence[int | DeviceArray | Array | None]


class Run(ABC):
    def __init__(self, device: DeviceAbilities, ops: Sequence[Op], needed: Container[Value]) -> None:
        self.device, self.ops, self.inputs = device, ops, tuple(inputs_of(ops))
        self.outputs = [value for op in ops for value in op.results if value in needed]
        self.work = [op for op in ops if not is_size_arithmetic(op)]
        # The values that belong on the device.
        self.computed = {value for op in self.work for value in arrays(op.results)}
        names = [*dict.fromkeys(op.name for op in self.work)]
        self.summary = ", ".join(names[:4] + ["..."] * (len(names) > 4))
        self._ready: dict[tuple[Any, ...], _Ready | None] = {}
        self._plans: dict[object, tuple[DevicePlan, KernelFor] | None] = {}
        self._lock = threading.Lock()

    def launch(self, inputs: Sequence[Any]) -> tuple[list[Any], DeviceArray | None] | None:
        """The outputs, and the flag that says if they are invalid. None if the host must run the ops."""
        # What isn't on the device is a chain, or some sizes.
        key = [x.shape if type(x) is DeviceArray else x is None or (x.shape, x.tobytes()) for x in inputs]
        with self._lock:
            ready = _remembered(self._ready, (*key,), lambda: self._prepared(dict(zip(self.inputs, inputs))))
        if ready is None:
            return None  # The host's kernels say what is wrong, in the same words on every device.
        operands = [inputs[each] if type(each) is int else each for each in ready.operands]
        kernel, driver = ready.kernel, self.device.driver
        label = Label(self.summary, self.ops)
        results = [] if kernel is None else driver.launch(kernel, operands, ready.types, label)
        outputs = [results[each] if type(each) is int else each for each in ready.outputs]
        return outputs, results[-1] if len(results) > len(ready.types) else None

    @abstractmethod
    def _prepared(self, given: dict[Value, Any]) -> _Ready | None: ...


class LoneRun(Run):
    """One op, by the device's own kernel for it. Those kernels are spared empty arrays."""

    def _prepared(self, given: dict[Value, Any]) -> _Ready | None:
        (op,), resident = self.ops, self.device.driver.resident
        definition = definition_of(op)
        actual: list[Any] = [given.get(x, x.constant) for x in op.operands]
        values = [Value(TensorType(x.shape, x.dtype), None if type(x) is DeviceArray else x) for x in actual]
        try:
            results = arrays(infer_results(definition, values, op.attributes))
            # An empty result needs no work. NumPy has the last word on the shapes, but mustn't need the data.
            if Trait.INFALLIBLE in definition.traits and not definition.multiple and 0 in results[0].shape:
                stand_ins = [_zeros(x) if x.constant is None else x.constant for x in values]
                empty = resident(frozen(definition.compute(stand_ins, op.attributes)))
                return _Ready(None, (), (), [empty] * len(self.outputs))
        except (*RULE_ERRORS, ArithmeticError):
            return None
        # A size may also turn out to depend on data.
        has_elements = all(isinstance(size, int) and size for x in (*values, *results) for size in x.shape)
        if not has_elements or (kernel := self.device.kernel(op)) is None:
            return None
        data = [
            self.inputs.index(x) if own.constant is None else resident(frozen(np.asarray(own.constant)))
            for x, own in zip(data_operands(op), values)
        ]
        operands: list[Any] = [*data, *(size.constant for size in values[len(data) :])]
        outputs = [None if x.type == CHAIN else op.results.index(x) for x in self.outputs]
        return _Ready(kernel, operands, [x.tensor for x in results], outputs)


class FusedRun(Run):
    """New sizes seldom need a new plan: only the numbers of its launches are worked out again."""

    @cached_property
    def _sizing(self) -> Sequence[Op]:
        """The arithmetic on sizes that leads to outputs. A plan knows what `dim` and `shape` give."""
        ops = tuple(filter(is_size_arithmetic, self.ops))
        return without_dead_code(Graph("sizes", (), ops, tuple(self.outputs))).ops

    def _prepared(self, given: dict[Value, Any]) -> _Ready | None:
        declared = arrays(self.inputs)
        actual = [given[value] for value in declared]
        # From the most general plan to one for just these sizes.
        for assumed in frozenset(), ones_among(declared, actual), frozenset(free_sizes(declared, actual)):
            with suppress(Declined, ValueError, IndexError):  # As NumPy raises about sizes.
                plan, kernel_for, measure = self._fitting(assumed, frozenset(), actual)
                if long_rows := frozenset(row for row in plan.row_lengths if measure(row) > MAX_REDUCED_ROW):
                    plan, kernel_for, measure = self._fitting(assumed, long_rows, actual)
                return self._bound(plan, kernel_for(measure), measure, given)
        return None

    def _fitting(
        self, assumed: Assumed, long_rows: frozenset[Size], actual: Sequence[Any]
    ) -> tuple[DevicePlan, KernelFor, Measure]:
        found = _remembered(self._plans, (assumed, long_rows), lambda: self._planned(assumed, long_rows))
        if found is None or (measure := found[0].conditions.met_by(actual)) is None:
            raise Declined("the plan doesn't suit these sizes")
        return *found, measure

    def _planned(self, assumed: Assumed, long_rows: frozenset[Size]) -> tuple[DevicePlan, KernelFor] | None:
        driver, fuser = self.device.driver, self.device.fuser
        assert fuser is not None
        results = tuple(value for value in self.outputs if value in self.computed)
        graph = Graph(self.summary, tuple(arrays(self.inputs)), tuple(self.ops), results)
        # The plan holds its constants, and their copies on the device live as long as they do.
        with suppress(Declined):
            plan = DevicePlan(fuser.rules, graph, assumed, long_rows)
            return plan, fuser.compile(plan, lambda array: driver.buffer_for_kernels(driver.resident(array)))
        return None

    def _bound(
        self, plan: DevicePlan, kernel: DeviceKernel, measure: Measure, given: dict[Value, Any]
    ) -> _Ready:
        operands: list[Any] = []
        for value, buffer in zip(plan.graph.parameters, plan.input_buffers):
            goes_up = type(given[value]) is not DeviceArray and buffer in plan.buffers_read
            operands.append(self.device.driver.upload(given[value]) if goes_up else self.inputs.index(value))
        types = [TensorType(tuple(map(measure, view.shape)), view.dtype) for view in plan.results]
        # Later ops may need some of the arithmetic on sizes, on the host.
        known = {value: given[value] for value in self.inputs if type(given[value]) is not DeviceArray}
        for op in self._sizing:
            if is_known(own := plan.values[op.result]) and own.sizes is not None:
                known[op.result] = np.asarray(np.frompyfunc(measure, 1, 1)(own.sizes)).astype(own.dtype)
            else:
                arguments = [known.get(x, x.constant) for x in op.operands]
                known[op.result] = definition_of(op).compute(arguments, op.attributes)
        outputs = [plan.graph.results.index(x) if x in self.computed else known.get(x) for x in self.outputs]
        return _Ready(kernel, operands, types, outputs)


def _remembered(recent: dict[K, T], key: K, make: Callable[[], T]) -> T:
    recent[key] = found = recent.pop(key) if key in recent else make()
    if len(recent) > MAX_REMEMBERED:
        del recent[next(iter(recent))]
    return found


def _zeros(like: Any) -> Array:
    return np.broadcast_to(np.zeros((), like.dtype), like.shape)
