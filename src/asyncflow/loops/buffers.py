"""Places a cluster's intermediate buffers in one block of memory, for sizes known only at run time."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import reduce

from asyncflow.backends.cpu.machine.assembler import Amount, Assembler, ceil_divide, larger
from asyncflow.backends.cpu.machine.memory import ALIGNMENT
from asyncflow.ir import Size
from asyncflow.loops.fusion import Group
from asyncflow.loops.views import Buffer


@dataclass(eq=False)
class _Slot:
    """A place that buffers take turns in, with their sizes in bytes."""

    sizes: dict[Size, None]


def plan_arena(
    groups: Sequence[Group], elsewhere: Container[Buffer], assembler: Assembler
) -> tuple[dict[Buffer, Amount], Amount]:
    """Each stored buffer's offset, and the bytes that they need together."""
    last_use: dict[Buffer | None, int] = {}
    for at, group in enumerate(groups):
        last_use.update((view.buffer, at) for node in group.nodes for view in (node.target, *node.views))

    slot_of: dict[Buffer, _Slot] = {}
    free: list[_Slot] = []
    ending: dict[int, list[_Slot]] = {}
    for at, group in enumerate(groups):
        for buffer in (node.written for node in group.nodes):
            if buffer in group.stored and buffer not in slot_of and buffer not in elsewhere:
                size = buffer.count * buffer.dtype.itemsize
                # The slot freed last is the likeliest to be in the cache.
                slot = next(
                    (slot for slot in reversed(free) if size in slot.sizes), free[-1] if free else None
                )
                if slot is None:
                    slot = _Slot({})
                else:
                    free.remove(slot)
                slot.sizes[size] = None
                slot_of[buffer] = slot
                ending.setdefault(last_use[buffer], []).append(slot)
        free += ending.pop(at, [])

    offsets: dict[_Slot, Amount] = {}
    total: Amount = 0
    for slot in dict.fromkeys(slot_of.values()):
        offsets[slot] = total
        total = total + aligned(reduce(larger, map(assembler.size, slot.sizes)))
    return {buffer: offsets[slot] for buffer, slot in slot_of.items()}, total


def aligned(size: Amount) -> Amount:
    return ceil_divide(size, ALIGNMENT) * ALIGNMENT
