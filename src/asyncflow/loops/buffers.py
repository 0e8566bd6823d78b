"""Lets the buffers that kernels store take turns in memory, for sizes known only at run time.

A slot is free again after the last kernel that uses its buffer. It is as large as the largest of its buffers.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from asyncflow.ir import Size
from asyncflow.loops.fusion import Group
from asyncflow.loops.views import Buffer


@dataclass(eq=False)
class Slot:
    buffers: list[Buffer] = field(default_factory=list)
    # Their distinct sizes, in bytes.
    sizes: dict[Size, None] = field(default_factory=dict)


def slots_for(groups: Sequence[Group], elsewhere: Container[Buffer]) -> list[Slot]:
    """`elsewhere` are the buffers that have memory already."""
    last_use: dict[Buffer | None, int] = {}
    for at, group in enumerate(groups):
        last_use.update((view.buffer, at) for node in group.nodes for view in (node.target, *node.views))

    slot_of: dict[Buffer, Slot] = {}
    free: list[Slot] = []
    ending: dict[int, list[Slot]] = {}
    for at, group in enumerate(groups):
        for buffer in (node.written for node in group.nodes):
            if buffer in group.stored and buffer not in slot_of and buffer not in elsewhere:
                size, free = buffer.count * buffer.dtype.itemsize, free or [Slot()]
                # The slot freed last is the likeliest to be in the cache.
                slot = slot_of[buffer] = next((each for each in free[::-1] if size in each.sizes), free[-1])
                free.remove(slot)
                slot.buffers.append(buffer)
                slot.sizes[size] = None
                ending.setdefault(last_use[buffer], []).append(slot)
        free += ending.pop(at, [])
    return list(dict.fromkeys(slot_of.values()))
