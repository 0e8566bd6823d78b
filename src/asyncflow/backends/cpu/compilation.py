"""Compiles a run of ops, or a loop, into a program for the register machine."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from functools import reduce
from typing import Any, Literal

import numpy as np

from asyncflow.backends.cores import usable_cores
from asyncflow.backends.cpu.halves import lower_with_halves, stored_form
from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, Site
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.machine import interpreter as machine
from asyncflow.backends.cpu.machine import memory
from asyncflow.backends.cpu.machine.assembler import Address, Amount, Declined, Register, larger
from asyncflow.backends.cpu.machine.pool import MAX_THREADS
from asyncflow.backends.cpu.processor import current_target
from asyncflow.backends.cpu.products.pipeline_tasks import pipeline_launch, with_pipelines
from asyncflow.backends.cpu.rules import Lowering
from asyncflow.ir import INT64, Array, DType, Op, TensorType, Value
from asyncflow.ir.dtypes import as_dtype
from asyncflow.loops import fusion
from asyncflow.loops.buffers import plan_arena
from asyncflow.loops.lowering import arrays
from asyncflow.loops.views import Buffer, View

# More would take longer to compile than anyone would wait. Real models have a few dozen.
MAX_DISTINCT_KERNELS = 500
# Before this many bytes are packed, it is worth a few milliseconds to make room for them.
LARGE_WEIGHTS = 4 * 2**20

NO_ARENA = np.empty(0, np.uint8)


class Program:
    def __init__(self, words: Array, dtypes: Sequence[DType], owned: list[object], lines: list[str]) -> None:
        self.start = machine.as_function(words)
        self.lines = lines
        self._dtypes = [as_dtype(dtype) for dtype in dtypes]
        self._owned = owned

    def run(self, inputs: Sequence[Any]) -> tuple[Array, ...] | Literal[False] | None:
        """The outputs; None if the sizes don't suit this program; False if no program would do better."""
        try:
            answer = self.start(inputs, NO_ARENA)
            if answer is NotImplemented:
                inputs = [_plain(given, dtype) for given, dtype in zip(inputs, self._dtypes)]
                answer = self.start(inputs, NO_ARENA)
            if type(answer) is int:
                arena = memory.borrow_arena(answer)
                answer = self.start(inputs, arena)
                memory.return_arena(arena)
        except (MemoryError, ValueError):  # NumPy raises either for an array that is too large.
            return False
        return answer if type(answer) is tuple or answer is None else False


def _plain(given: Any, dtype: DType) -> Array:
    array = np.asarray(given, order="C")
    if not array.flags.aligned:
        array = array.copy()
    return array.view(dtype) if array.dtype is not dtype and array.dtype == dtype else array


class _Compilation:
    def __init__(
        self, lowering: Lowering, results: Sequence[tuple[Value, Value]], threads: int | None
    ) -> None:
        """Each result comes as the op declares it, and as the lowering has it."""
        self.lowering, self.assembler = lowering, lowering.assembler
        self.cores = min(usable_cores(), MAX_THREADS)
        self.threads = self.cores if threads is None else max(1, min(threads, MAX_THREADS))
        self.addresses: dict[Buffer, Register] = dict(lowering.input_addresses)
        self.outputs = [
            self._output(stored_form(lowering, declared, own), declared.dtype) for declared, own in results
        ]
        self.output_buffers = {view.buffer for view in self.outputs if view.buffer is not None}
        self.nodes = fusion.needed(lowering.nodes, self.output_buffers)
        factors = {view.buffer for node in self.nodes if node.op == "product" for view in node.arrays}
        packer = memory.Packer(
            sum(own.constant.nbytes for own in factors if own and own.constant is not None)
        )
        self.site = Site(self.assembler, self._address_of, current_target(), self.threads, packer, [])
        self.arena = self.assembler.register(is_late=True)
        self.offsets: dict[Buffer, Amount] = {}
        self.lines: list[str] = []

    def _output(self, view: View, dtype: DType) -> View:
        if (
            view.buffer is None
            or view.buffer.constant is not None
            or view.buffer in self.addresses
            or not view.is_whole
        ):
            view = self.lowering.copied(view)
        assert view.buffer is not None
        self.addresses[view.buffer] = self.assembler.output(dtype, [*map(self.assembler.size, view.shape)])
        return view

    def register_of(self, view: View) -> Register:
        assert view.buffer is not None
        return self.addresses[view.buffer]

    def _address_of(self, buffer: Buffer) -> Address:
        if buffer.constant is not None:
            self.site.owned.append(buffer.constant)
            return Address(buffer.constant.ctypes.data)
        if buffer in self.addresses:
            return Address(self.addresses[buffer])
        return Address(self.arena).moved(self.offsets[buffer])

    def add_launches(
        self, groups: Sequence[fusion.Group], build: Callable[[LaunchBuilder], Launch] = LaunchBuilder.launch
    ) -> None:
        groups = with_pipelines(groups, self.output_buffers)
        self.offsets, buffer_bytes = plan_arena(groups, self.addresses, self.assembler)
        launches = [
            pipeline_launch(self.site, group) if group.stages else build(LaunchBuilder(self.site, group))
            for group in groups
        ]
        if len({launch.recipe for launch in launches}) > MAX_DISTINCT_KERNELS:
            raise Declined("too many distinct kernels")
        for launch in launches:
            code = compiler.load(launch.recipe, self.site.target)
            self.site.owned.append(code)
            scratch = (
                (self.arena + buffer_bytes, launch.scratch_bytes) if launch.scratch_bytes != 0 else (0, 0)
            )
            self.assembler.launch(code.address, launch.tasks, launch.work, scratch, launch.arguments)
        scratch_bytes = reduce(larger, dict.fromkeys([0, *(launch.scratch_bytes for launch in launches)]))
        self.assembler.arena(self.arena, buffer_bytes + scratch_bytes * self.threads)
        self.lines = [_described(group) for group in groups]

    def finish(self) -> Program:
        words = self.assembler.finish(self.threads, max(self.cores, self.threads))
        dtypes, packer = [buffer.dtype for buffer in self.lowering.input_addresses], self.site.packer
        program = Program(words, dtypes, [*self.site.owned, *packer.placed], self.lines)
        if sum(panels.packed.nbytes for panels in packer.placed) >= LARGE_WEIGHTS:
            compiler.release_memory()
        for panels in packer.placed:
            panels.fill()
        return program


def _described(group: fusion.Group) -> str:
    counts = Counter(f"{node.op}_{node.combine}" if node.combine else node.op for node in group.nodes)
    names = ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in counts.items())
    kind = "pipeline" if group.stages else "kernel"
    return f"{kind} over {group.count} elements, {group.columns} a row: {names}"


def compile_ops(
    ops: Sequence[Op],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    threads: int | None,
    ones: Set[tuple[int, int]],
) -> Program:
    lowering = Lowering()
    values = dict(zip(inputs, lowering.add_inputs(inputs, ones)))
    lower_with_halves(lowering, ops, values)
    compilation = _Compilation(lowering, [(output, values[output]) for output in outputs], threads)
    compilation.add_launches(fusion.grouped(compilation.nodes, compilation.output_buffers))
    return compilation.finish()


def compile_loop(loop: Op, threads: int | None, ones: Set[tuple[int, int]]) -> Program:
    """A program that runs some iterations.

    It takes the state, the captured operands that aren't constants, and `[0, limit]`. It overwrites the
    state, and the 0 with the number of iterations. It returns the last iteration's results, then the stacks.
    """
    body, operands = loop.attributes["body"], arrays(loop.operands[1:])
    carried = len(arrays(loop.results[: loop.attributes["carried"]]))
    state = [Value(operand.type) for operand in operands[:carried]]
    captured = [operand for operand in operands[carried:] if operand.constant is None]
    lowering = Lowering()
    *own, progress = lowering.add_inputs([*state, *captured, Value(TensorType((2,), INT64))], ones)
    given = dict(zip(captured, own[carried:]))
    arguments = [*own[:carried], *(given.get(operand, operand) for operand in operands[carried:])]
    values = dict(zip(arrays(body.parameters), arguments))
    lowering.run(body.ops, values)

    compilation = _Compilation(
        lowering, [(result, values.get(result, result)) for result in arrays(body.results)], threads
    )
    assembler, (flag, *results) = lowering.assembler, compilation.outputs
    pairs = [(lowering.view(before), after) for before, after in zip(own[:carried], results)]
    for before, after in pairs:
        for have, want in zip(after.shape, before.shape, strict=True):
            assembler.require_equal(have, want)

    nodes = compilation.nodes
    is_scalar = all(node.target.is_whole and node.shape.count(1) == len(node.shape) for node in nodes)
    computed = {node.written for node in nodes}
    in_registers = all(
        node.op not in ("product", "routine") and computed.isdisjoint(v.buffer for v in node.arrays)
        for node in nodes
    )
    if is_scalar and in_registers and len(results) == carried and len(nodes) <= 4 * fusion.MAX_NODES:
        group = fusion.Group(nodes, 1, 1, stored=compilation.output_buffers)
        compilation.add_launches([group], lambda builder: builder.scalar_loop(flag, pairs))
    else:
        compilation.add_launches(fusion.grouped(nodes, compilation.output_buffers))

    count = compilation.register_of(lowering.view(progress))
    limit = assembler.read(count, 1, INT64)
    for before, after in pairs:
        size = assembler.size(after.count * after.dtype.itemsize)
        assembler.copy(compilation.register_of(before), compilation.register_of(after), size)
    for row in results[carried:]:
        size = assembler.size(row.count * row.dtype.itemsize)
        stack = assembler.output(row.dtype, [limit, *map(assembler.size, row.shape)])
        assembler.copy(stack, compilation.register_of(row), size)
        assembler.advance(stack, size)
    assembler.repeat(compilation.register_of(flag), count, limit)
    return compilation.finish()
