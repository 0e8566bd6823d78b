"""Joins a product, the row kernels that follow it and a second product, as in attention, into one launch.

The arrays between them are then never whole in memory, which for attention is quadratic in the length.
It is found among groups, and not among ops, since it depends only on which rows each kernel reads. So any
spelling of a softmax, a mask or a scale will do.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set

from asyncflow.ir import Size
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Product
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

    places = {group: at for at, group in enumerate(groups)}
    replaced: dict[Group, Group | None] = {}
    for first in groups:
        if first in replaced or (shape := stack_of(first)) is None:
            continue
        if shape[0] == 1 and shape[1] != first.columns:
            continue  # Likely a few rows by weights, which threads share better by columns.
        stages = [first]
        while (len(stages) == 1 or not stages[-1].has_product) and (onward := follower(stages[-1])):
            stages.append(onward)
        last = stages[-1]
        if last is not first and stack_of(last) == shape and replaced.keys().isdisjoint(stages):
            if _is_overwritten_meanwhile(stages, groups[places[first] : places[last]], places):
                continue
            nodes = [node for stage in stages for node in stage.nodes]
            replaced.update(dict.fromkeys(stages))
            replaced[last] = Group(nodes, first.count, first.columns, stored=last.stored, stages=stages)
    return [own for group in groups if (own := replaced.get(group, group)) is not None]


def _is_overwritten_meanwhile(
    stages: Sequence[Group], between: Sequence[Group], places: Mapping[Group, int]
) -> bool:
    """Whether a stage would read what another group updates in place, if it waited for the last."""
    written = {
        node.written: places[group] for group in between if group not in stages for node in group.nodes
    }
    reads = ((view.buffer, stage) for stage in stages for node in stage.nodes for view in node.views)
    return any(buffer in written and written[buffer] > places[stage] for buffer, stage in reads)


def stack_of(group: Group) -> tuple[Size, Size] | None:
    """How many matrices a product makes, and their height, unless it has constant weights."""
    node = group.leader
    if not isinstance(node, Product):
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
    if reader.has_product and (product := reader.leader):
        left = product.arrays[0]
        return reads == [(product, left)] and left.shape[-1] == writer.columns
    in_step = all(
        all(array.buffer is not buffer for array in own.arrays) and count_of(own.shape) == reader.count
        for own, _ in reads
    )
    return in_step and bool(reader.per_row) and reader.columns == writer.columns
