"""Lets the buffers that kernels store take turns in memory, for sizes known only at run time.

A slot is free again after the last kernel that uses its buffer. It is as large as the largest of its buffers.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from asyncflow.ir import Size, dims
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Map
from asyncflow.loops.views import Buffer

# What each free size is taken to be, in guessing which of two buffers is the larger.
_NOMINAL_SIZE = 4096


@dataclass(eq=False)
class Slot:
    buffers: list[Buffer] = field(default_factory=list)
    # Their distinct sizes, in bytes.
    sizes: dict[Size, None] = field(default_factory=dict)

    def misfit(self, size: Size) -> tuple[int, int]:
        """How much it would probably grow by, and how much of it would be unused."""
        if size in self.sizes:
            return 0, 0
        spare = max(map(_nominal, self.sizes), default=0) - _nominal(size)
        return max(-spare, 0), spare


@lru_cache(1024)
def _nominal(size: Size) -> int:
    guess = dims.substitute(size, dict.fromkeys(dims.symbols_of(size), _NOMINAL_SIZE))
    return guess if isinstance(guess, int) else 0


def _overwritable(group: Group) -> list[Buffer]:
    """The buffers of which it reads each element just before it writes the same one of its only result."""
    *_, last = group.nodes
    if group.stored & {node.written for node in group.nodes} != {last.written} or not last.target.is_whole:
        return []
    if not all(type(node) is Map and node.target.count == last.target.count for node in group.nodes):
        return []
    views = [view for node in group.nodes for view in node.views if view.buffer is not None]
    alike = last.target.count, last.target.dtype.itemsize
    others = {
        view.memory for view in views if not view.is_whole or (view.count, view.dtype.itemsize) != alike
    }
    return [view.memory for view in views if view.memory not in others]


def slots_for(groups: Sequence[Group], elsewhere: Container[Buffer], in_place: bool = False) -> list[Slot]:
    """`elsewhere` have memory already. With `in_place`, an elementwise kernel may overwrite what it reads."""
    last_use: dict[Buffer | None, int] = {}
    for at, group in enumerate(groups):
        last_use.update((view.buffer, at) for node in group.nodes for view in (node.target, *node.views))

    slot_of: dict[Buffer, Slot] = {}
    free: list[Slot] = []
    ending: dict[int, list[Slot]] = {}
    for at, group in enumerate(groups):
        for buffer in _overwritable(group) if in_place else ():
            if buffer in slot_of and slot_of[buffer] in ending.get(at, ()):
                ending[at].remove(slot_of[buffer])
                free.append(slot_of[buffer])
        for buffer in (node.written for node in group.nodes):
            if buffer in group.stored and buffer not in slot_of and buffer not in elsewhere:
                size, free = buffer.count * buffer.dtype.itemsize, free or [Slot()]
                # Of those that fit equally well, the slot freed last is the likeliest to be in the cache.
                slot = slot_of[buffer] = min(reversed(free), key=lambda each: each.misfit(size))
                free.remove(slot)
                slot.buffers.append(buffer)
                slot.sizes[size] = None
                ending.setdefault(last_use[buffer], []).append(slot)
        free += ending.pop(at, [])
    return list(dict.fromkeys(slot_of.values()))
