"""The kernel that takes a block of rows through several other kernels, while the block is in the cache."""

from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import ENTRY, Module
from asyncflow.backends.cpu.products.kernel import rows_of_block
from asyncflow.backends.cpu.rows.body import Arguments
from asyncflow.ir import INT64
from asyncflow.loops.terms import Argument


class Passed(NamedTuple):
    """An array that one stage writes and the next reads. Only the block's rows exist, in scratch space."""

    slot: int  # Of its address, among the stage's own arguments.
    scratch_offset: Argument
    row_bytes: Argument


class Stage(NamedTuple):
    code: Argument
    arguments: range
    passed: tuple[Passed, ...]
    # Slots among its own arguments: a product's groups of panels, or a row kernel's first row, rows and
    # rows per task.
    division: tuple[int, ...]
    is_product: bool


class PipelineKernel(NamedTuple):
    """A task is a block of rows of one matrix, as in the products that are its first and last stages."""

    arguments: int
    stages: tuple[Stage, ...]
    height: Argument
    blocks: Argument

    def emit(self, module: Module) -> None:
        f = module.function(ENTRY, 3)
        arguments, (given, task, scratch) = Arguments(f, self.arguments), f.parameters
        height, blocks = arguments[self.height], arguments[self.blocks]
        top, bottom = (task // blocks * height + row for row in rows_of_block(height, task % blocks, blocks))
        for stage in self.stages:
            own = f.array(len(stage.arguments))
            with f.loop(0, len(stage.arguments)) as slot:
                own[slot] = given.pointer()[slot + stage.arguments.start]
            for slot_passed, offset, row_bytes in stage.passed:
                own[slot_passed] = scratch + arguments[offset] - top * arguments[row_bytes]
            if stage.is_product:
                first, last = task * own[stage.division[0]], (task + 1) * own[stage.division[0]]
            else:
                first, last = f.literal(0), f.literal(1)
                for place, value in zip(stage.division, (top, bottom, height)):
                    own[place] = value
            with f.loop(first, last) as part:
                failed = f.call(arguments[stage.code], own.address, part, scratch, returns=INT64)
                with f.when(failed.differs(0)):
                    f.give(1)
