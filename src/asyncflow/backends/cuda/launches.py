"""The launches of a fused function: one by one at first, then as a CUDA graph.

A graph's addresses are fixed. So its inputs are copied into a workspace, and its outputs out of it. A device
has one stream for kernels, which lets all its graphs share one workspace.
"""

import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from asyncflow.backends.cuda.libraries import GemmCall
from asyncflow.backends.cuda.source import KernelSource, Launch, Pointer
from asyncflow.backends.cuda.streams import WORKSPACE_BYTES, CudaStream
from asyncflow.backends.plans import DevicePlan, Gemm
from asyncflow.ir import BOOL, Array, TensorType
from asyncflow.ir.dtypes import UINT8
from asyncflow.loops.buffers import slots_for
from asyncflow.loops.conditions import Measure
from asyncflow.loops.views import Buffer

# Shapes count as steady after this many runs, by when cuBLAS has also loaded its kernels.
RUNS_BEFORE_CAPTURE = 2
# A graph must save this many times the launches that its copies add.
MIN_SAVING = 2
ALIGNMENT = 256


class RenderedPlan:
    """What is the same for all sizes. `load` gives the kernels for some sources."""

    def __init__(self, plan: DevicePlan, resident: Callable[[Array], Any], load: Callable[..., Any]) -> None:
        self.plan, self.load, flag, read = plan, load, Buffer(BOOL, 1), plan.buffers_read
        self.steps = [g.leader if isinstance(g.leader, Gemm) else KernelSource(g, flag) for g in plan.groups]
        self.constants = {x: resident(x.constant).data.ptr for x in read if x and x.constant is not None}
        self.inputs = {at: buffer for at, buffer in enumerate(plan.input_buffers) if buffer in read}
        self.flags = [flag] * plan.can_fail
        self.outside = [*self.inputs.values(), *plan.output_buffers, *self.flags]
        self.slots = slots_for(plan.groups, self.outside)


class Launches:
    """The `DeviceKernel` for one set of sizes."""

    def __init__(self, plan: RenderedPlan, measure: Measure) -> None:
        steps = (GemmCall(x, measure) if isinstance(x, Gemm) else x.launch(measure) for x in plan.steps)
        self._plan, self._steps = plan, [step for step in steps if not step.is_empty]
        self._kernels = plan.load([step.source for step in self._steps if isinstance(step, Launch)])
        # Where each buffer is: in an arena, and in the workspace, the inputs and outputs after that.
        self._offsets: dict[Buffer, int] = {}
        end = 0
        for slot in plan.slots:
            self._offsets.update(dict.fromkeys(slot.buffers, end))
            end += _aligned(max(map(measure, slot.sizes)))
        sizes = (_aligned(measure(buffer.count) * buffer.dtype.itemsize) for buffer in plan.outside)
        self._arena_bytes, (*self._places, end) = end, accumulate(sizes, initial=end)
        saves_launches = len(self._steps) >= MIN_SAVING * (len(plan.outside) + 1)
        self._suits_graph = end <= WORKSPACE_BYTES and saves_launches
        self._runs = 0
        self._graph: Any = None

    def __call__(self, stream: CudaStream, operands: Sequence[Any], types: Sequence[TensorType]) -> list[Any]:
        operands = [operands[at] for at in self._plan.inputs]
        with stream.current():
            results = [stream.empty(type.shape, type.dtype) for type in types]
            results += [stream.empty((), BOOL) for _ in self._plan.flags]
            if self._suits_graph and self._graph is None and self._runs >= RUNS_BEFORE_CAPTURE:
                self._capture(stream)
            if self._graph is None:
                # The pool hands memory on in the stream's order, so this needn't outlive the launches.
                arena = stream.empty((self._arena_bytes,), UINT8)
                self._launch(stream, arena.data.ptr, [array.data.ptr for array in (*operands, *results)])
                self._runs += 1
            else:
                self._replay(stream, operands, results)
        return results

    def _launch(self, stream: CudaStream, arena: int, outside: Sequence[int]) -> None:
        starts = {buffer: arena + offset for buffer, offset in self._offsets.items()}
        starts |= self._plan.constants | dict(zip(self._plan.outside, outside))
        for flag in self._plan.flags:
            stream.clear(starts[flag], 1)
        for step in self._steps:
            if isinstance(step, Launch):
                given = (np.uint64(starts[x[0]] + x[1]) if type(x) is Pointer else x for x in step.arguments)
                self._kernels[step.source](step.grid, step.block, tuple(given), stream=stream.raw)
            else:
                stream.cublas.multiply(step, [starts[buffer] + offset for buffer, offset in step.pointers])

    def _capture(self, stream: CudaStream) -> None:
        self._suits_graph = False  # One try is all that it gets.
        try:
            start = stream.workspace.data.ptr
            stream.raw.begin_capture()
            try:
                self._launch(stream, start, [start + place for place in self._places])
            finally:
                graph = stream.raw.end_capture()
            self._graph = graph
        except Exception as error:
            warnings.warn(f"kernels are launched singly, as no CUDA graph was made: {error}", stacklevel=1)

    def _replay(self, stream: CudaStream, operands: Sequence[Any], results: Sequence[Any]) -> None:
        start = stream.workspace.data.ptr
        for array, place in zip(operands, self._places):
            stream.copy(start + place, array.data.ptr, array.nbytes)
        self._graph.launch(stream.raw)
        for array, place in zip(results, self._places[len(operands) :]):
            stream.copy(array.data.ptr, start + place, array.nbytes)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
