"""Lets a native loop update its state where it lies.

An update is lowered as a copy of the array, and then writes into that. If nothing reads the original after
the copy, the two may be one buffer. Only the loop's own state is treated so: a program that fails runs again
from its inputs, and a loop has copied those at its start.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from asyncflow.loops.nodes import Map, Node, Source
from asyncflow.loops.views import Buffer, View


def overwriting(
    nodes: Sequence[Node], state: Mapping[Buffer, Buffer], outputs: Set[Buffer]
) -> tuple[list[Node], dict[Buffer | None, Buffer]]:
    """`state` gives the next value of each piece. Returns the nodes, and the state that each copy became."""
    last_read = {view.buffer: node for node in nodes for view in node.views}
    homes: dict[Buffer | None, Buffer] = {buffer: buffer for buffer in state}
    merged: dict[Buffer | None, Buffer] = {}

    def moved(view: Source) -> Source:
        if isinstance(view, View) and view.buffer in merged:
            return view._replace(buffer=merged[view.buffer])
        return view

    kept = []
    for node in nodes:
        source = node.views[0] if type(node) is Map and node.op == "copy" else None
        if source is not None and source.is_whole and node.target.is_whole and source.buffer in homes:
            home = homes[source.buffer]
            is_free = last_read[source.buffer] is node and source.buffer not in outputs
            if is_free and (node.written not in outputs or state[home] is node.written):
                homes[node.written] = merged[node.written] = home
                continue
        views = {name: tuple(map(moved, getattr(node, name))) for name in ("sources", "arrays")}
        kept.append(replace(node, target=moved(node.target), **views))  # type: ignore[arg-type]
    return kept, merged
