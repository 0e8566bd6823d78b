"""Compiles a run of ops, or a loop, into a program for the register machine."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np

from asyncflow.backends.cores import usable_cores
from asyncflow.backends.cpu.halves import lower_with_halves, stored_form
from asyncflow.backends.cpu.launches import RULES, Launch, LaunchBuilder, Site, launch_of
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.llvm.emit import Recipe
from asyncflow.backends.cpu.machine import interpreter, memory
from asyncflow.backends.cpu.machine.assembler import Address, Amount, Assembler, Register, aligned, larger
from asyncflow.backends.cpu.machine.pool import MAX_THREADS
from asyncflow.backends.cpu.processor import current_processor
from asyncflow.backends.cpu.products.narrow import ROUNDED_PRODUCTS
from asyncflow.backends.cpu.products.pipelines import pipeline_launch
from asyncflow.backends.cpu.rows.kernels import row_launch, scalar_loop_launch
from asyncflow.backends.cpu.rows.transposes import transpose_launch
from asyncflow.ir import INT64, Array, DType, Graph, Op, TensorType, Value
from asyncflow.ir.dtypes import as_dtype
from asyncflow.loops import fusion
from asyncflow.loops.buffers import slots_for
from asyncflow.loops.conditions import Assumed, Declined
from asyncflow.loops.lowering import Lowering, arrays
from asyncflow.loops.nodes import Producer, Routine
from asyncflow.loops.overwriting import overwriting
from asyncflow.loops.pipelines import with_pipelines
from asyncflow.loops.views import Buffer, View
from asyncflow.passes.in_place import with_state_in_place
from asyncflow.passes.rewrite.quantisation import BYTE_PRODUCTS
from asyncflow.passes.rewrite.rewriter import rewritten
from asyncflow.passes.rewrite.softmax import SOFTMAX

# More would take longer to compile than anyone would wait. Real models have a few dozen.
MAX_DISTINCT_KERNELS = 500
# With this many bytes of weights, it is worth a few milliseconds to give back LLVM's memory before they run.
LARGE_WEIGHTS = 4 * 2**20

REWRITES = [*ROUNDED_PRODUCTS, *BYTE_PRODUCTS, *SOFTMAX]
NO_ARENA = np.empty(0, np.uint8)


class NativeCode:
    def __init__(self, words: Array, dtypes: Sequence[DType], owned: list[object], lines: list[str]) -> None:
        self.start = interpreter.as_function(words)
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


def _launch(builder: LaunchBuilder) -> Launch:
    leader = builder.group.leader
    return launch_of(leader, builder) if leader else transpose_launch(builder) or row_launch(builder)


class _Compilation:
    def __init__(
        self, lowering: Lowering, outputs: Sequence[tuple[View, DType]], threads: int | None
    ) -> None:
        self.lowering, self.assembler, self.nodes = lowering, Assembler(), lowering.needed_nodes()
        self.cores = min(usable_cores(), MAX_THREADS)
        self.threads = self.cores if threads is None else max(1, min(threads, MAX_THREADS))
        inputs = self.assembler.check(lowering.inputs, lowering.conditions)
        self.addresses = dict(zip(lowering.input_buffers, inputs))
        for view, dtype in outputs:
            self.addresses[view.memory] = self.assembler.output(
                dtype, [*map(self.assembler.size, view.shape)]
            )
        self.outputs = set(lowering.output_buffers)
        factors = {view.memory for node in self.nodes if isinstance(node, Producer) for view in node.arrays}
        self.weights_bytes = sum(own.constant.nbytes for own in factors if own.constant is not None)
        packer = memory.Packer(self.weights_bytes)
        self.site = Site(
            self.assembler, self._address_of, current_processor(), self.threads, packer, self._load
        )
        self.arena = self.assembler.register(is_late=True)
        self.offsets: dict[Buffer, Amount] = {}
        # Objects whose addresses the program holds.
        self.owned: list[object] = []
        # Each has its address only once all are compiled.
        self.codes: dict[compiler.Code, Register] = {}
        self.lines: list[str] = []

    def _load(self, recipe: Recipe) -> Register:
        if (code := compiler.load(recipe, self.site.cpu)) not in self.codes:
            self.codes[code] = self.assembler.register()
        return self.codes[code]

    def _address_of(self, buffer: Buffer) -> Address:
        if buffer.constant is not None:
            self.owned.append(buffer.constant)
            return Address(buffer.constant.ctypes.data)
        if buffer in self.addresses:
            return Address(self.addresses[buffer])
        return Address(self.arena).moved(self.offsets[buffer])

    def add_launches(
        self, groups: Sequence[fusion.Group], build: Callable[[LaunchBuilder], Launch] = _launch
    ) -> None:
        groups = with_pipelines(groups, self.outputs)
        end: Amount = 0
        for slot in slots_for(groups, self.addresses, in_place=True):
            self.offsets.update(dict.fromkeys(slot.buffers, end))
            end += aligned(reduce(larger, map(self.assembler.size, slot.sizes)))
        with compiler.together():
            launches = [
                pipeline_launch(self.site, group) if group.stages else build(LaunchBuilder(self.site, group))
                for group in groups
            ]
            if len({launch.recipe for launch in launches}) > MAX_DISTINCT_KERNELS:
                raise Declined("too many distinct kernels")
            for recipe, arguments, tasks, work, scratch_bytes in launches:
                scratch = (self.arena + end, scratch_bytes) if scratch_bytes != 0 else (0, 0)
                self.assembler.launch(self._load(recipe), tasks, work, scratch, arguments)
        scratch_bytes = reduce(larger, dict.fromkeys([0, *(launch.scratch_bytes for launch in launches)]))
        self.assembler.arena(self.arena, end + scratch_bytes * self.threads)
        self.lines = list(map(str, groups))

    def finish(self) -> NativeCode:
        for own, register in self.codes.items():
            self.assembler.preset(register, own.address)
        words = self.assembler.finish(self.threads, max(self.cores, self.threads))
        dtypes, packer = [value.dtype for value in self.lowering.inputs], self.site.packer
        code = NativeCode(words, dtypes, [*self.owned, *self.codes, *packer.placed], self.lines)
        if self.weights_bytes >= LARGE_WEIGHTS:
            compiler.release_memory()
        for panels in packer.placed:
            panels.fill()
        return code


def compile_ops(graph: Graph, threads: int | None, ones: Assumed) -> NativeCode:
    graph, lowering = rewritten(graph, REWRITES), Lowering(RULES, graph.parameters, ones)
    values = dict(zip(graph.parameters, lowering.inputs))
    lower_with_halves(lowering, graph.ops, values)
    outputs = [(lowering.output(stored_form(lowering, x, values[x])), x.dtype) for x in arrays(graph.results)]
    compilation = _Compilation(lowering, outputs, threads)
    compilation.add_launches(fusion.grouped(compilation.nodes, compilation.outputs))
    return compilation.finish()


def compile_loop(loop: Op, threads: int | None, ones: Assumed) -> NativeCode:
    """A program that runs some iterations.

    It takes the state, the captured operands that aren't constants, and `[0, limit]`. It overwrites the
    state, and the 0 with the number of iterations. It returns the last condition first, and the stacks last.

    A body of scalars becomes one kernel that keeps the state in registers. Any other is the usual launches,
    which the machine repeats. Those write a state's next value over its last where `overwriting` allows, and
    otherwise to an output, which is copied back after each step.
    """
    body = rewritten(with_state_in_place(loop, smallest=2, appends=False), REWRITES)
    operands = arrays(loop.operands[1:])
    carried = len(arrays(loop.results[: loop.attributes["carried"]]))
    state = [Value(operand.type) for operand in operands[:carried]]
    captured = [operand for operand in operands[carried:] if operand.constant is None]
    lowering = Lowering(RULES, [*state, *captured, Value(TensorType((2,), INT64))], ones)
    own, given = lowering.inputs[:carried], dict(zip(captured, lowering.inputs[carried:]))
    values = dict(zip(arrays(body.parameters), [*own, *(given.get(x, x) for x in operands[carried:])]))
    lowering.run(body.ops, values)
    flag, *results = (lowering.output(lowering.view(values.get(x, x))) for x in arrays(body.results))
    pairs = [(lowering.view(before), after) for before, after in zip(own, results)]
    for before, after in pairs:
        for have, want in zip(after.shape, before.shape, strict=True):
            lowering.conditions.require_equal(have, want)

    nodes = lowering.needed_nodes()
    is_scalar = all(node.target.is_whole and node.shape.count(1) == len(node.shape) for node in nodes)
    computed = {node.written for node in nodes}
    in_registers = all(
        not isinstance(node, Producer | Routine) and computed.isdisjoint(v.buffer for v in node.arrays)
        for node in nodes
    )
    in_registers &= is_scalar and len(results) == carried and len(nodes) <= 4 * fusion.MAX_NODES
    homes: dict[Buffer | None, Buffer] = {}
    if not in_registers:
        following = {before.memory: after.memory for before, after in pairs}
        lowering.nodes, homes = overwriting(nodes, following, lowering.output_buffers.keys())
        lowering.output_buffers |= dict.fromkeys(homes.values())
        pairs = [(before, after) for before, after in pairs if after.buffer not in homes]

    outputs = [(view, view.dtype) for view in (flag, *results) if view.buffer not in homes]
    compilation = _Compilation(lowering, outputs, threads)
    nodes, assembler, addresses = compilation.nodes, compilation.assembler, compilation.addresses
    if in_registers:
        group = fusion.Group(nodes, 1, 1, stored=compilation.outputs)
        compilation.add_launches([group], lambda builder: scalar_loop_launch(builder, flag, pairs))
    else:
        compilation.add_launches(fusion.grouped(nodes, compilation.outputs, set(homes.values())))

    count = addresses[lowering.input_buffers[-1]]
    limit = assembler.read(count, 1, INT64)
    for before, after in pairs:
        size = assembler.size(after.count * after.dtype.itemsize)
        assembler.copy(addresses[before.memory], addresses[after.memory], size)
    for row in results[carried:]:
        size = assembler.size(row.count * row.dtype.itemsize)
        stack = assembler.output(row.dtype, [limit, *map(assembler.size, row.shape)])
        assembler.copy(stack, addresses[row.memory], size)
        assembler.advance(stack, size)
    assembler.repeat(addresses[flag.memory], count, limit)
    return compilation.finish()
