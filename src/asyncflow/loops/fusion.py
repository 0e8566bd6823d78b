"""Groups nodes into kernels.

A kernel runs over a grid of rows and columns. A node joins the groups that make its sources if it reads
them element for element, or once a row. A group stays open until something else reads it; groups run in
the order in which they close, so they can form no cycle. The invariant is that within a group, no row needs
another row's results. So rows may be shared among threads, and only what others read need be stored.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from asyncflow.ir import Size
from asyncflow.ir.graph import tally
from asyncflow.loops.nodes import Node, Producer, Reduce, Routine
from asyncflow.loops.views import Buffer, View, count_of, exact_quotient, runs_of

# A compiler's time grows faster than a kernel's length.
MAX_NODES = 64
# Fusing into rows shorter than this would leave most of each vector empty.
MIN_COLUMNS = 8
# A single row is one thread's work, so a longer one takes in nothing that could be shared.
MAX_LONE_ROW = 16384


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    count: Size
    columns: Size
    # Set by a reduction or a product, which fixes what a row is. Otherwise `columns` may shrink to a divisor.
    rows: Size | None = None
    has_product: bool = False
    # The nodes whose results have one element a row.
    per_row: set[Node] = field(default_factory=set)
    is_open: bool = True
    # The buffers that must be written to memory.
    stored: set[Buffer] = field(default_factory=set)
    # For a pipeline: the groups that its nodes belong to.
    stages: Sequence[Group] = ()

    @property
    def leader(self) -> Node | None:
        """The node that brings its own loops, if one does."""
        return next((node for node in self.nodes if isinstance(node, Producer | Routine)), None)

    def __str__(self) -> str:
        names = tally("_".join(filter(None, (node.kind, node.op))) for node in self.nodes)
        kind = "pipeline" if self.stages else "kernel"
        return f"{kind} over {self.count} elements, {self.columns} a row: {names}"


def grouped(
    nodes: Sequence[Node], outputs: Set[Buffer], overwritten: Set[Buffer] = frozenset()
) -> list[Group]:
    """A write to a full buffer follows every earlier use of it. The `overwritten` are full from the start."""
    order: list[Group] = []
    owner: dict[Node, Group] = {}
    writers: dict[Buffer | None, list[Node]] = {}
    users: dict[Buffer | None, list[Node]] = {buffer: [] for buffer in overwritten}
    last_product = None
    for node in nodes:
        last_product = node if isinstance(node, Producer) else last_product
        for earlier in map(owner.__getitem__, users.get(node.written, ())):
            order += [earlier] * earlier.is_open
            earlier.is_open = False
        if node.target.is_whole:
            users.setdefault(node.written, [])
        for buffer in (node.written, *(view.buffer for view in node.views)):
            users.get(buffer, []).append(node)
        producers = dict.fromkeys(
            owner[writer] for view in node.views for writer in writers.get(view.buffer, ())
        )
        group = _alone(node, [producer for producer in producers if producer.is_open])
        for producer in producers:
            if (
                producer.is_open
                and not (producer.has_product and producer.leader is not last_product and _widens_bytes(node))
                and _reads_in_step(node, group, producer, writers)
                and _merge(producer, group)
            ):
                continue
            if producer.is_open:
                producer.is_open = False
                order.append(producer)
            producer.stored.update(view.buffer for view in node.views if view.buffer is not None)
        owner.update(dict.fromkeys(group.nodes, group))
        writers.setdefault(node.written, []).append(node)
    order += (group for group in dict.fromkeys(owner.values()) if group.is_open)
    for group in order:
        written = (node.written for node in group.nodes)
        group.stored = {buffer for buffer in written if buffer in group.stored or buffer in outputs}
    return order


def _widens_bytes(node: Node) -> bool:
    """Such a node is better with the later product that it is to meet, so that bytes are what is stored."""
    return node.op == "cast" and node.views[0].dtype.itemsize == 1 < node.target.dtype.itemsize


def _alone(node: Node, producers: Sequence[Group]) -> Group:
    count = count_of(node.shape)
    if isinstance(node, Reduce | Producer):
        rows, is_product = count_of(node.shape[:-1]), isinstance(node, Producer)
        return Group([node], count, node.shape[-1], rows, is_product, set() if is_product else {node})
    if isinstance(node, Routine):
        return Group([node], count, count, stored={node.written})
    for producer in producers:
        if producer.per_row and producer.rows == count and len(producer.nodes) < MAX_NODES:
            own = {member.written for member in producer.per_row}
            if any(isinstance(each, View) and each.buffer in own and each.is_whole for each in node.sources):
                return Group([node], producer.count, producer.columns, producer.rows, per_row={node})
    return Group([node], count, _longest_row(node))


def _longest_row(node: Node) -> Size:
    """The most elements along which each of a node's views has one stride."""
    columns = count_of(node.shape)
    for view in (node.target, *node.views):
        runs = runs_of(node.shape, view.strides[: len(node.shape)])
        if runs and runs[-1][0] != columns and exact_quotient(columns, runs[-1][0]) is not None:
            columns = runs[-1][0]
    return columns


def _reads_in_step(
    node: Node, group: Group, producer: Group, writers: dict[Buffer | None, list[Node]]
) -> bool:
    """Whether the node reads only what the producer has just computed for the same row and column."""
    if producer.count != group.count or isinstance(producer.nodes[0], Routine):
        return False
    sources = [source for source in node.sources if isinstance(source, View)]
    is_per_row = node in group.per_row and not isinstance(node, Reduce)
    for at, view in enumerate(node.views):
        for writer in writers.get(view.buffer, ()):
            if writer not in producer.nodes:
                continue
            if at >= len(sources) or len(writers[view.buffer]) > 1 or not writer.target.is_whole:
                return False
            if writer not in producer.per_row:
                in_step = view.is_whole and not is_per_row
            elif is_per_row:
                in_step = view.is_whole
            else:
                assert producer.rows is not None
                each_row = runs_of((producer.rows, producer.columns), (1, 0))
                short = isinstance(producer.columns, int) and producer.columns <= MAX_LONE_ROW
                in_step = view.offset == 0 and view.runs == each_row and (producer.rows != 1 or short)
            if not in_step:
                return False
    return True


def _merge(producer: Group, group: Group) -> bool:
    """Moves the producer's nodes into the group, if one grid suits both."""
    if len(producer.nodes) + len(group.nodes) > MAX_NODES:
        return False
    if (producer.has_product or group.has_product) and producer.rows is not None and group.rows is not None:
        return False
    # The rows become those of the narrower grid. One that a reduction or a product has fixed can't be cut.
    narrow, wide = producer, group
    divides = exact_quotient(group.columns, producer.columns) is not None
    if group.rows is not None or (producer.rows is None and not divides):
        narrow, wide = group, producer
    if wide.columns != narrow.columns:
        too_short = isinstance(narrow.columns, int) and narrow.columns < MIN_COLUMNS
        small = isinstance(group.count, int) and group.count <= MIN_COLUMNS**2
        if wide.rows is not None or exact_quotient(wide.columns, narrow.columns) is None:
            return False
        if too_short and not (small or narrow.has_product) and wide is producer:
            return False
    elif None not in (wide.rows, narrow.rows) and wide.rows != narrow.rows:
        return False
    group.columns, group.rows = narrow.columns, narrow.rows
    group.nodes = producer.nodes + group.nodes
    group.has_product |= producer.has_product
    group.per_row |= producer.per_row
    return True
