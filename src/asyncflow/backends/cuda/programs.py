"""The launches of a fused function: one by one at first, then as a CUDA graph.

A graph's addresses are fixed. So its inputs are copied into a workspace, and its outputs out of it. A device
has one stream for kernels, which lets all its graphs share one workspace.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncflow.backends.cuda.cublas import Gemm
from asyncflow.backends.cuda.lowering import GEMM, Lowered
from asyncflow.backends.cuda.source import Launch, Pointer, launch_of
from asyncflow.ir import BOOL, Array, TensorType
from asyncflow.loops.views import Buffer

if TYPE_CHECKING:
    from asyncflow.backends.cuda.device import CudaDevice, CudaStream

# Shapes count as steady after this many runs, by when cuBLAS has also loaded its kernels.
RUNS_BEFORE_CAPTURE = 2
# A graph must save this many times the launches that its copies add.
MIN_SAVING = 2
# Larger functions keep the GPU busy for longer than their launches take.
WORKSPACE_BYTES = 64 * 2**20
ALIGNMENT = 256


class _Product(NamedTuple):
    gemm: Gemm
    pointers: Sequence[Pointer]


class Program:
    """A `Kernel`."""

    def __init__(self, device: CudaDevice, lowered: Lowered, resident: Callable[[Array], Any]) -> None:
        self._device, self._lowered, flag = device, lowered, Buffer(BOOL, 1)
        self._steps = [_step(group, flag) for group in lowered.groups]
        self._kernels = device.kernels([step.source for step in self._steps if isinstance(step, Launch)])
        used = dict.fromkeys(pointer.buffer for step in self._steps for pointer in step.pointers)
        self._constants = {
            each: resident(each.constant).data.ptr for each in used if each.constant is not None
        }
        self._flags = [flag] if flag in used else []
        self._outside = [*lowered.inputs, *lowered.outputs, *self._flags]

        # In the workspace, those come after the arena.
        self._places, end = [], lowered.arena_bytes
        for buffer in self._outside:
            self._places.append(-(-end // ALIGNMENT) * ALIGNMENT)
            end = self._places[-1] + buffer.count * buffer.dtype.itemsize
        self._suits_graph = end <= WORKSPACE_BYTES and len(self._steps) >= MIN_SAVING * (
            len(self._outside) + 1
        )
        self._runs = 0
        self._graph: Any = None

    def __call__(self, stream: CudaStream, operands: Sequence[Any], types: Sequence[TensorType]) -> list[Any]:
        with stream.current():
            results = [stream.empty(type.shape, type.dtype) for type in types]
            results += [stream.empty((), BOOL) for _ in self._flags]
            if self._suits_graph and self._graph is None and self._runs >= RUNS_BEFORE_CAPTURE:
                self._capture(stream)
            if self._graph is None:
                # The pool hands memory on in the stream's order, so this needn't outlive the launches.
                arena = stream.empty((self._lowered.arena_bytes,), np.dtype(np.uint8))
                self._launch(stream, arena.data.ptr, [array.data.ptr for array in (*operands, *results)])
                self._runs += 1
            else:
                self._replay(stream, operands, results)
        return results

    def _launch(self, stream: CudaStream, arena: int, outside: Sequence[int]) -> None:
        addresses = {buffer: arena + offset for buffer, offset in self._lowered.offsets.items()}
        addresses |= self._constants | dict(zip(self._outside, outside))
        for flag in self._flags:
            stream.clear(addresses[flag], 1)
        for step in self._steps:
            pointers = [addresses[buffer] + offset for buffer, offset in step.pointers]
            if isinstance(step, Launch):
                arguments = (*map(np.uint64, pointers), *step.numbers)
                self._kernels[step.source](step.grid, step.block, arguments, stream=stream.raw)
            else:
                stream.cublas.multiply(step.gemm, pointers)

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
            warnings.warn(
                f"kernels are launched one by one, as no CUDA graph was made: {error}", stacklevel=1
            )

    def _replay(self, stream: CudaStream, operands: Sequence[Any], results: Sequence[Any]) -> None:
        start = stream.workspace.data.ptr
        for array, place in zip(operands, self._places):
            stream.copy(start + place, array.data.ptr, array.nbytes)
        self._graph.launch(stream.raw)
        for array, place in zip(results, self._places[len(operands) :]):
            stream.copy(array.data.ptr, start + place, array.nbytes)


def _step(group: Any, flag: Buffer) -> Launch | _Product:
    if group.nodes[0].op != GEMM:
        return launch_of(group, flag)
    (node,) = group.nodes
    gemm = Gemm(node)
    views: Any = gemm.views
    return _Product(gemm, [Pointer(view.buffer, view.offset * view.dtype.itemsize) for view in views])
