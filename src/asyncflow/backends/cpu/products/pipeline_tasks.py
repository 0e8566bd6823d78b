"""Joins a product, the row kernels that follow it and a second product, as in attention, into one launch.

The arrays between them are then never whole in memory, which for attention is quadratic in the length.
"""

from collections import Counter
from collections.abc import Sequence, Set
from functools import reduce

from asyncflow.backends.cpu.launches import Launch, LaunchBuilder, Site
from asyncflow.backends.cpu.machine.assembler import Address, Amount, larger
from asyncflow.backends.cpu.products.kernel import ProductKernel
from asyncflow.backends.cpu.products.pipelines import Passed, PipelineKernel, Stage
from asyncflow.backends.cpu.products.tasks import most_block_rows, pipeline_blocks
from asyncflow.backends.cpu.rows.kernels import RowKernel
from asyncflow.ir import Size
from asyncflow.loops.buffers import aligned
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Node
from asyncflow.loops.views import Buffer, count_of


def with_pipelines(groups: Sequence[Group], outputs: Set[Buffer]) -> list[Group]:
    """Each pipeline takes the place of its last stage."""
    users: dict[Buffer | None, dict[Group, None]] = {}
    writes = Counter(node.written for group in groups for node in group.nodes)
    for group in groups:
        for view in (view for node in group.nodes for view in node.views):
            users.setdefault(view.buffer, {})[group] = None

    def follower(group: Group) -> Group | None:
        if len(group.stored) != 1 or group.stored & outputs:
            return None
        (buffer,) = group.stored
        others = [user for user in users.get(buffer, ()) if user is not group]
        fits = len(others) == 1 and writes[buffer] == 1 and _passes_rows(group, buffer, others[0])
        return others[0] if fits else None

    replaced: dict[Group, Group | None] = {}
    for first in groups:
        if first in replaced or (shape := _stack(first)) is None:
            continue
        if shape[0] == 1 and shape[1] != first.columns:
            continue  # Likely a few rows by weights, which threads share better by columns.
        stages = [first]
        while (len(stages) == 1 or not stages[-1].has_product) and (onward := follower(stages[-1])):
            stages.append(onward)
        last = stages[-1]
        if last is not first and _stack(last) == shape and replaced.keys().isdisjoint(stages):
            nodes = [node for stage in stages for node in stage.nodes]
            replaced.update(dict.fromkeys(stages))
            replaced[last] = Group(nodes, first.count, first.columns, stored=last.stored, stages=stages)
    return [own for group in groups if (own := replaced.get(group, group)) is not None]


def _product(group: Group) -> Node | None:
    return next((node for node in group.nodes if node.op == "product"), None)


def _stack(group: Group) -> tuple[Size, Size] | None:
    """How many matrices a product makes, and their height, unless it has constant weights."""
    node = _product(group)
    if node is None or node.method is not None:
        return None
    left, right = node.arrays
    if right.buffer is None or right.buffer.constant is not None or len(left.shape) != len(node.shape):
        return None
    stack = len(right.shape) - 2
    return count_of(node.shape[:stack]), count_of(node.shape[stack:-1])


def _passes_rows(writer: Group, buffer: Buffer, reader: Group) -> bool:
    """Whether each row of the reader needs only the same row of the buffer."""
    node = next(node for node in writer.nodes if node.written is buffer)
    if not node.target.is_whole or node in writer.per_row or reader.rows != writer.rows:
        return False
    reads = [(own, view) for own in reader.nodes for view in own.views if view.buffer is buffer]
    if not all(view.is_whole for _, view in reads):
        return False
    if (product := _product(reader)) is not None:
        left = product.arrays[0]
        return (
            len(reads) == 1
            and reads[0][0] is product
            and reads[0][1] is left
            and left.shape[-1] == writer.columns
        )
    in_step = all(
        all(array.buffer is not buffer for array in own.arrays) and count_of(own.shape) == reader.count
        for own, _ in reads
    )
    return in_step and bool(reader.per_row) and reader.columns == writer.columns


def pipeline_launch(site: Site, group: Group) -> Launch:
    size, shape = site.assembler.size, _stack(group.stages[0])
    assert shape is not None
    matrices, height = map(size, shape)
    passed = {buffer: stage.columns for stage in group.stages[:-1] for buffer in stage.stored}
    row_bytes = {buffer: size(columns * buffer.dtype.itemsize) for buffer, columns in passed.items()}
    blocks = pipeline_blocks(site.target, site.threads, matrices, height, size(group.columns))

    inner = site._replace(
        threads=1, address_of=lambda buffer: Address(0) if buffer in passed else site.address_of(buffer)
    )
    builders = [LaunchBuilder(inner, stage) for stage in group.stages]
    launches = [builder.launch(blocks) for builder in builders]
    scratch_bytes = reduce(larger, (launch.scratch_bytes for launch in launches))
    offsets: dict[Buffer, Amount] = {}
    for buffer, own_bytes in row_bytes.items():
        offsets[buffer] = scratch_bytes
        scratch_bytes += aligned(own_bytes * most_block_rows(site.target, height, blocks))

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
        shares = (
            [recipe.groups]
            if isinstance(recipe, ProductKernel)
            else [recipe.first_row, recipe.rows, recipe.rows_per_task]
        )
        division = tuple(share.slot for share in shares)
        stages.append(Stage(whole.code(recipe), slots, places, division, builder.group.has_product))
    counts = whole.argument(height), whole.argument(blocks)
    work: Amount = sum(launch.work for launch in launches)
    recipe = PipelineKernel(len(whole.arguments), tuple(stages), *counts)
    return whole.launching(recipe, matrices * blocks, work, scratch_bytes)
