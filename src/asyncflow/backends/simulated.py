"""`stream:N`: the host as a device, with threads, queues and buffers of its own.

It is as unforgiving as a GPU. A buffer holds rubbish until it is written, and can't be read once it is
released. So a missing event, transfer or reference shows on any machine.
"""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncflow.backends.cuda.expressions import RULES
from asyncflow.backends.interface import DeviceKernel, Stream
from asyncflow.backends.plans import DevicePlan, FusingDevice, KernelFor
from asyncflow.ir import BOOL, Array, DType, TensorType, Value
from asyncflow.ops.registry import Trait, all_definitions, definition_of

# Each has three threads.
MAX_DEVICES = 64
RUBBISH = 0xA5


class _Memory:
    """What a queued job holds. As with a raw pointer, that doesn't keep the buffer from being released."""

    def __init__(self, shape: Any, dtype: DType) -> None:
        try:
            self.array = np.empty(shape, dtype)
        except ValueError as error:  # Too large even to ask for.
            raise MemoryError(str(error)) from None
        self.failure: Exception | None = None
        self.is_released = False
        self.array.reshape(-1).view("u1").fill(RUBBISH)

    def read(self) -> Array:
        if self.is_released:
            raise RuntimeError("a buffer was read after it was released")
        if self.failure is not None:
            raise self.failure
        return self.array


class SimulatedBuffer:
    def __init__(self, memory: _Memory) -> None:
        self.memory = memory

    def __del__(self) -> None:
        self.memory.is_released = True

    @property
    def __array_interface__(self) -> Any:
        return self.memory.array.__array_interface__

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)  # That array keeps this buffer alive.

    def __dlpack_device__(self) -> Any:
        return self.memory.array.__dlpack_device__()


class SimulatedEvent(threading.Event):
    failure: Exception | None = None

    def wait(self, timeout: float | None = None) -> bool:
        is_set = super().wait(timeout)
        if self.failure is not None:
            raise self.failure
        return is_set


class SimulatedStream(Stream):
    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._process: int | None = None
        # What has gone wrong since the last event.
        self._failure: Exception | None = None

    def enqueue(self, job: Callable[[], object]) -> None:
        if self._process != os.getpid():  # A forked child has none of its parent's threads.
            self._process, self._jobs = os.getpid(), queue.SimpleQueue[Callable[[], object]]()
            name = f"asyncflow stream:{self._device.index}"
            threading.Thread(target=self._work, name=name, daemon=True).start()
        self._jobs.put(job)

    def upload(self, array: Array) -> SimulatedBuffer:
        memory = _Memory(array.shape, array.dtype)
        self.enqueue(lambda: self._device.before_work())
        self.enqueue(lambda: np.copyto(memory.array, array))
        return SimulatedBuffer(memory)

    def download(self, buffer: SimulatedBuffer, array: Array) -> None:
        memory = buffer.memory
        self.enqueue(lambda: self._device.before_work())
        self.enqueue(lambda: np.copyto(array, memory.read()))

    def record(self) -> SimulatedEvent:
        event = SimulatedEvent()

        def reach() -> None:
            event.failure, self._failure = self._failure, None
            event.set()

        self.enqueue(reach)
        return event

    def wait(self, event: SimulatedEvent) -> None:
        self.enqueue(lambda: threading.Event.wait(event))

    def clock(self) -> Callable[[], float]:
        times: list[float] = []
        self.enqueue(lambda: times.append(time.perf_counter()))
        return lambda: times[0]

    def _work(self) -> None:
        np.seterr(all="ignore")
        while True:
            try:
                self._jobs.get()()
            except Exception as error:
                self._failure = error


class SimulatedDevice(FusingDevice, kind="stream"):
    rules = RULES

    @classmethod
    def count(cls) -> int:
        return MAX_DEVICES

    def before_work(self) -> None:
        """Runs on a stream's thread before each copy and kernel. Tests put their delays here."""

    def stream(self) -> SimulatedStream:
        return SimulatedStream(self)

    def kernel(self, op: str, attributes: Mapping[str, Any], dtypes: Sequence[DType]) -> DeviceKernel:
        definition = all_definitions()[op]

        def compute(*operands: Array) -> Any:
            results = definition.compute(operands, attributes)
            return results if definition.multiple else [results]

        return self._queued(compute, may_fail=Trait.INFALLIBLE not in definition.traits)

    def compile(self, plan: DevicePlan, resident: Callable[[Array], Any]) -> KernelFor:
        """One job, on NumPy, for any sizes that the plan suits."""
        graph = plan.graph
        last_use = {value: op for op in graph.ops for value in op.operands if value not in graph.results}

        def compute(*operands: Array) -> list[Array]:
            values: dict[Value, Any] = dict(zip(graph.parameters, operands))
            for op in graph.ops:
                given = [values.get(operand, operand.constant) for operand in op.operands]
                values[op.result] = definition_of(op).compute(given, op.attributes)
                for operand in op.operands:
                    if last_use.get(operand) is op:
                        values.pop(operand, None)
            return [values[result] for result in graph.results]

        return lambda measure: self._queued(compute, plan.can_fail)

    def _queued(self, compute: Callable[..., Any], may_fail: bool) -> DeviceKernel:
        def kernel(
            stream: SimulatedStream, operands: Sequence[Any], types: Sequence[TensorType]
        ) -> list[SimulatedBuffer]:
            sources = [each.memory if isinstance(each, SimulatedBuffer) else each for each in operands]
            results = [_Memory(type.shape, type.dtype) for type in types]
            flags = [_Memory((), BOOL)] if may_fail else []

            def job() -> None:
                self.before_work()
                try:
                    arrays = compute(
                        *(each.read() if isinstance(each, _Memory) else each for each in sources)
                    )
                    for memory, array in zip(results, arrays, strict=True):
                        np.copyto(memory.array, array)
                except Exception as error:
                    for memory in results:
                        memory.failure = error
                    if not flags:
                        raise
                    flags[0].array.fill(True)
                else:
                    for flag in flags:
                        flag.array.fill(False)

            stream.enqueue(job)
            return [SimulatedBuffer(memory) for memory in results + flags]

        return kernel
