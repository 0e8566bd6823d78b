"""The kernel that takes a block of rows through several other kernels, while the block is in the cache.

Each stage is an ordinary kernel, which is called with a copy of its arguments in which a few are changed: its
rows become the block's, and an array that is passed on gets the address at which those rows of it fall in
scratch space. So no stage knows that it is in a pipeline.
"""

from functools import reduce
from typing import NamedTuple

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, Site
from asyncflow.backends.cpu.llvm.emit import Function, Module, Recipe
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine.assembler import Address, Amount, aligned, ceil_divide, larger, smaller
from asyncflow.backends.cpu.products.kernel import ProductKernel, rows_of_block
from asyncflow.backends.cpu.products.tasks import most_block_rows, pipeline_division, product_launch
from asyncflow.backends.cpu.rows.body import Arguments, kernel_entry
from asyncflow.backends.cpu.rows.kernels import RowKernel, row_launch
from asyncflow.ir import INT64
from asyncflow.loops.fusion import Group
from asyncflow.loops.pipelines import stack_of
from asyncflow.loops.terms import Argument, schedule
from asyncflow.loops.views import Buffer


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
    # For a product: its two slots for `ProductKernel.kept`, and the offset to give it.
    kept: tuple[int, int, Argument] | None = None


class PipelineKernel(NamedTuple):
    """A task is some blocks of rows of one matrix, as in the products that are its first and last stages.

    Those pack their right-hand matrices for its first block, and keep the panels for the others.
    """

    stages: tuple[Stage, ...]
    height: Argument
    blocks: Argument
    blocks_per_task: Argument

    def emit(self, module: Module) -> None:
        f, arguments = kernel_entry(module)
        first = f.parameters[1] * arguments[self.blocks_per_task]
        with f.loop(first, first + arguments[self.blocks_per_task]) as block:
            self._block(f, arguments, block, block > first)

    def _block(self, f: Function, arguments: Arguments, block: Val, is_packed: Val) -> None:
        given, _, scratch = f.parameters
        height, blocks = arguments[self.height], arguments[self.blocks]
        top, bottom = (
            block // blocks * height + row for row in rows_of_block(height, block % blocks, blocks)
        )
        for stage in self.stages:
            own = f.array(len(stage.arguments))
            with f.loop(0, len(stage.arguments)) as slot:
                own[slot] = given.pointer()[slot + stage.arguments.start]
            for slot_passed, offset, row_bytes in stage.passed:
                own[slot_passed] = scratch + arguments[offset] - top * arguments[row_bytes]
            if stage.kept is not None:
                own[stage.kept[0]], own[stage.kept[1]] = arguments[stage.kept[2]], is_packed.to(INT64)
            if stage.is_product:
                first, last = block * own[stage.division[0]], (block + 1) * own[stage.division[0]]
            else:
                first, last = f.literal(0), f.literal(1)
                for place, value in zip(stage.division, (top, bottom, height)):
                    own[place] = value
            with f.loop(first, last) as part:
                f.fail_if(f.call(arguments[stage.code], own.address, part, scratch, returns=INT64).differs(0))


def _works_in_place(recipe: Recipe, source: Buffer, target: Buffer) -> bool:
    """Whether a stage stores each element last of all, and so may overwrite the one that it read."""
    if not isinstance(recipe, RowKernel) or source.dtype != target.dtype:
        return False
    sweeps = schedule(recipe.terms).sweep
    return recipe.terms[-1].op == "store" and sweeps[-1] == max(sweeps)


def _division(recipe: ProductKernel | RowKernel) -> tuple[int, ...]:
    if isinstance(recipe, ProductKernel):
        return (recipe.groups.slot,)
    return recipe.first_row.slot, recipe.share.rows.slot, recipe.share.per_task.slot


def pipeline_launch(site: Site, group: Group) -> Launch:
    size, shape = site.assembler.size, stack_of(group.stages[0])
    assert shape is not None
    matrices, height = map(size, shape)
    passed = {buffer: stage.columns for stage in group.stages[:-1] for buffer in stage.stored}
    row_bytes = {buffer: size(columns * buffer.dtype.itemsize) for buffer, columns in passed.items()}
    tasks, blocks = pipeline_division(site, matrices, height, size(group.columns))
    blocks_per_task = blocks // larger(tasks, 1)
    keeps_panels = smaller(blocks_per_task // 2, 1)

    inner = site._replace(
        threads=1, address_of=lambda buffer: Address(0) if buffer in passed else site.address_of(buffer)
    )
    builders = [LaunchBuilder(inner, stage) for stage in group.stages]
    launches = [
        product_launch(node, builder, blocks) if (node := builder.group.leader) else row_launch(builder)
        for builder in builders
    ]
    scratch_bytes = reduce(larger, (launch.scratch_bytes for launch in launches))
    offsets: dict[Buffer, Amount] = {}
    for at, (buffer, own_bytes) in enumerate(row_bytes.items()):
        if at and _works_in_place(launches[at].recipe, earlier := list(row_bytes)[at - 1], buffer):
            offsets[buffer] = offsets[earlier]
        else:
            offsets[buffer] = scratch_bytes
            scratch_bytes += aligned(own_bytes * most_block_rows(site.cpu, height, blocks))

    whole, stages = LaunchBuilder(site, Group([], 0, 0)), []
    for builder, (recipe, arguments, *_) in zip(builders, launches):
        assert isinstance(recipe, ProductKernel | RowKernel)
        places = tuple(
            Passed(start.slot, whole.argument(offsets[buffer]), whole.argument(row_bytes[buffer]))
            for buffer in passed
            if (start := builder.start_of(buffer)) is not None
        )
        slots = range(len(whole.arguments), len(whole.arguments) + len(arguments))
        whole.arguments += arguments
        kept = None
        if isinstance(recipe, ProductKernel) and recipe.kept and (product := builder.group.leader):
            kept = recipe.kept[0].slot, recipe.kept[1].slot, whole.argument(scratch_bytes * keeps_panels)
            depth, columns = map(size, product.arrays[1].shape[-2:])
            panels = ceil_divide(depth, 1 + recipe.rounds) * ceil_divide(columns, recipe.width) * recipe.width
            scratch_bytes += aligned(panels * product.target.dtype.itemsize) * keeps_panels
        stages.append(
            Stage(whole.code(recipe), slots, places, _division(recipe), builder.group.has_product, kept)
        )
    counts = map(whole.argument, (height, blocks, blocks_per_task))
    work: Amount = sum(launch.work for launch in launches)
    recipe = PipelineKernel(tuple(stages), *counts)
    return whole.launching(recipe, matrices * tasks, work, scratch_bytes)
