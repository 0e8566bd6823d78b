"""Ops on one device, compiled for the shapes at hand.

With every size known, the type rules give the results' shapes and find the misfits before anything is
enqueued. All that is left to fail on the device is what depends on data, and that sets a flag.
"""

from __future__ import annotations

import threading
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow.backends.driver import DeviceArray, Driver, Label
from asyncflow.backends.interface import FusingDevice, Kernel
from asyncflow.ir import CHAIN, Array, DType, Graph, Op, TensorType, Value
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.builder import RULE_ERRORS, Builder
from asyncflow.ops.registry import Trait, definition_of
from asyncflow.passes.placement import data_operands, is_size_arithmetic

# The shapes for which one run of ops keeps its programs.
MAX_PROGRAMS = 64


class Target:
    """What a device can run, with or without fusion."""

    def __init__(self, driver: Driver, jit: bool) -> None:
        self.driver, self.name, device = driver, driver.name, driver.device
        self.fuser = device if jit and isinstance(device, FusingDevice) else None

    def holds(self, dtype: DType) -> bool:
        return self.driver.device.holds(dtype)

    def fuses(self, op: Op, sizes: Container[Value] = ()) -> bool:
        if self.fuser is None:
            return False
        from asyncflow.backends.fusable import is_fusable  # Only functions that use a device need it.

        return is_fusable(op, sizes)

    def runs(self, op: Op) -> bool:
        return self.fuses(op) or (definition_of(op).is_pure and self.kernel(op) is not None)

    def kernel(self, op: Op) -> Kernel | None:
        data = data_operands(op)
        return self.driver.device.kernel(op.name, op.attributes, [operand.dtype for operand in data])


@dataclass(frozen=True)
class Program:
    # None if every result is empty.
    kernel: Kernel | None
    # Each is the position of an input, or the operand itself.
    operands: Sequence[int | DeviceArray | Array]
    types: Sequence[TensorType]
    # Each is the position of a result of the kernel; or else sizes, an empty array, or None for a chain.
    outputs: Sequence[int | DeviceArray | Array | None]


class Run:
    """One op, or several that the device fuses."""

    def __init__(
        self,
        target: Target,
        ops: Sequence[Op],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        name: str,
        is_fused: bool,
    ) -> None:
        self.target, self.ops, self.inputs, self.outputs = target, ops, inputs, outputs
        self.is_fused = is_fused
        # The values that belong on the device.
        self.computed = {x for op in ops if not is_size_arithmetic(op) for x in op.results if x.type != CHAIN}
        self._label = Label(name, ops)
        self._programs: dict[tuple[Any, ...], Program | None] = {}
        self._lock = threading.Lock()

    def launch(self, inputs: Sequence[Any]) -> tuple[list[Any], DeviceArray | None] | None:
        """The outputs, and the flag that says if they are invalid. None if the host must run the ops."""
        program = self._program(inputs)
        if program is None:
            return None
        operands = [inputs[each] if type(each) is int else each for each in program.operands]
        kernel, driver = program.kernel, self.target.driver
        results = [] if kernel is None else driver.launch(kernel, operands, program.types, self._label)
        outputs = [results[each] if type(each) is int else each for each in program.outputs]
        return outputs, results[-1] if len(results) > len(program.types) else None

    def _program(self, inputs: Sequence[Any]) -> Program | None:
        # What isn't on the device is a chain, or some sizes.
        key = tuple(
            x.shape if type(x) is DeviceArray else x is None or (x.shape, x.tobytes()) for x in inputs
        )
        with self._lock:
            program = self._programs.pop(key) if key in self._programs else self._compile(inputs)
            self._programs[key] = program
            if len(self._programs) > MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return program

    def _compile(self, inputs: Sequence[Any]) -> Program | None:
        builder, own = Builder("run"), dict[Value, Value]()
        positions: dict[Value, int] = {}
        for at, (value, given) in enumerate(zip(self.inputs, inputs)):
            if type(given) is DeviceArray and 0 in given.shape:
                own[value] = _constant(np.empty(given.shape, given.dtype))
            elif type(given) is DeviceArray:
                own[value] = builder.parameter(TensorType(given.shape, given.dtype))
                positions[own[value]] = at
            elif given is not None:
                own[value] = _constant(given)
        try:
            for op in self.ops:
                own.update(zip(op.results, _specialised(builder, op, [own.get(x, x) for x in op.operands])))
        except (*RULE_ERRORS, ArithmeticError):
            return None  # The host's kernel says what is wrong, in the same words on every device.
        # Devices are spared empty arrays, but for a fused join to one, such as a decoder's first cache.
        for op in builder.ops:
            spared = op.results if self.is_fused and op.name == "concatenate" else op.operands + op.results
            if not all(map(_has_elements, spared)):
                return None

        outputs = [own[value] for value in self.outputs]
        results: list[Value] = []
        operands: list[Any] = []
        if not builder.ops:
            kernel = None
        elif self.is_fused:
            results = [value for value in outputs if value.constant is None and value.type != CHAIN]
            kernel, operands = self._fused(builder.finish(results)), [*positions.values()]
        else:
            (op,) = builder.ops
            results, kernel, operands = [*op.results], self.target.kernel(op), self._operands(op, positions)
        if builder.ops and kernel is None:
            return None
        sources: list[Any] = [results.index(x) if x in results else x.constant for x in outputs]
        for at, value in enumerate(self.outputs):
            if value in self.computed and isinstance(sources[at], np.ndarray):
                sources[at] = self.target.driver.resident(sources[at])
        return Program(kernel, operands, [value.tensor for value in results], sources)

    def _fused(self, graph: Graph) -> Kernel | None:
        driver, fuser = self.target.driver, self.target.fuser
        assert fuser is not None
        constants: list[Array] = []

        def resident(array: Array) -> Any:
            constants.append(array)
            return driver.buffer_for_kernels(driver.resident(array))

        kernel = fuser.compile(graph, resident)
        return kernel and _Keeping(kernel, constants)

    def _operands(self, op: Op, positions: dict[Value, int]) -> list[Any]:
        first = len(data_operands(op))
        resident = self.target.driver.resident
        data = [positions[x] if x.constant is None else resident(x.constant) for x in op.operands[:first]]
        return [*data, *(setting.constant for setting in op.operands[first:])]


@dataclass(frozen=True)
class _Keeping:
    """A kernel with its constants, whose copies on the device live as long as they do."""

    kernel: Kernel
    constants: Sequence[Array]

    def __call__(self, stream: Any, operands: Sequence[Any], types: Sequence[TensorType]) -> Sequence[Any]:
        return self.kernel(stream, operands, types)


def _specialised(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    definition = definition_of(op)
    known: list[Any] = [operand.constant for operand in operands]
    if Trait.READS_SHAPE in definition.traits:
        known = [operands[0].tensor]  # Only the shape is read, and a type has one too.
    elif not is_size_arithmetic(op):
        made = builder.add(definition, operands, op.attributes, op.location).results
        # An empty result needs no work. NumPy has the last word on the shapes, but mustn't need the data.
        if Trait.INFALLIBLE not in definition.traits or not all(
            0 in (result.tensor.shape or ()) for result in made
        ):
            return made
        builder.ops.pop()
        known = [_stand_in(operand) if operand.constant is None else operand.constant for operand in operands]
    results = definition.compute(known, op.attributes)
    return [_constant(result) for result in (results if definition.multiple else [results])]


def _stand_in(value: Value) -> Array:
    shape: Any = value.shape
    return np.broadcast_to(np.zeros((), value.dtype), shape)


def _constant(given: Any) -> Value:
    array = frozen(np.asarray(given))
    return Value(TensorType(array.shape, array.dtype), array)


def _has_elements(value: Value) -> bool:
    """A size may also turn out to depend on data."""
    if value.type == CHAIN:
        return True
    return value.ranked and all(isinstance(size, int) and size > 0 for size in value.shape)
