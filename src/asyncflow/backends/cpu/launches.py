"""Turns a group of nodes into a kernel's recipe, its arguments, and its division into tasks.

Each kind of kernel registers its rules in `RULES`, and the launch of its node with `launch_of`.
"""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import NamedTuple

from asyncflow.backends.cpu.llvm.emit import Recipe
from asyncflow.backends.cpu.machine.assembler import Address, Amount, Assembler, aligned, ceil_divide
from asyncflow.backends.cpu.machine.memory import Packer
from asyncflow.backends.cpu.processor import Processor
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.backends.cpu.rows.body import Share
from asyncflow.ir import Dim, Size
from asyncflow.loops.conditions import Declined
from asyncflow.loops.fusion import Group
from asyncflow.loops.nodes import Fold, Node
from asyncflow.loops.rules import rules_for
from asyncflow.loops.terms import Access, Argument, Number, TermBuilder, schedule
from asyncflow.loops.views import Buffer, View, count_of

RULES = rules_for({name: operation.kinds for name, operation in OPERATIONS.items()})
# Enough for threads to end at about the same time.
TASKS_PER_THREAD = 4


class Launch(NamedTuple):
    recipe: Recipe
    arguments: list[Address]
    tasks: Amount
    work: Amount
    scratch_bytes: Amount = 0


class Site(NamedTuple):
    """What the launches of one program share."""

    assembler: Assembler
    address_of: Callable[[Buffer], Address]
    cpu: Processor
    threads: int
    packer: Packer
    # The address of a recipe's code.
    load: Callable[[Recipe], Amount]


class LaunchBuilder(TermBuilder):
    """Fixed sizes are built into the kernel, which then needs no code for the cases that they rule out."""

    def __init__(self, site: Site, group: Group) -> None:
        self.site, self.size = site, site.assembler.size
        self.arguments: list[Address] = []
        self._slots: dict[object, Argument] = {}
        super().__init__(group)

    @property
    def element_work(self) -> Amount:
        """What the terms cost for one element, in the machine's units of work."""
        folds = (node for node in self.group.nodes if isinstance(node, Fold))
        work: Amount = sum(self.size(count_of(node.arrays[0].shape[len(node.shape) :])) for node in folds)
        for term, varies in zip(self.terms, schedule(self.terms).varies):
            if term.op in OPERATIONS and (varies or self.group.columns == 1):
                work += OPERATIONS[term.op].work
            elif term.op in ("load", "position"):
                work += 1 if term.accesses[0].step in (0, 1) else 8
            else:
                work += {"pick": 4, "index": 0, "literal": 0, "fold": 0}.get(term.op, 1)
        return work

    def argument(self, value: Address | Amount) -> Argument:
        self.arguments.append(value if isinstance(value, Address) else Address(value))
        return Argument(len(self.arguments) - 1)

    def number(self, size: Size) -> Number:
        if not isinstance(size, Dim):
            if abs(size) >= 2**62:
                raise Declined("a size is too large")
            return int(size)
        if size not in self._slots:
            self._slots[size] = self.argument(self.size(size))
        return self._slots[size]

    def start(self, view: View) -> Argument:
        key = view.buffer, view.offset, view.dtype
        if key not in self._slots:
            offset = self.size(view.offset)
            self._slots[key] = self.argument(
                offset
                if view.buffer is None
                else self.site.address_of(view.buffer).moved(offset * view.dtype.itemsize)
            )
        return self._slots[key]

    def lines(self, view: View, rows: Sequence[int], along: int) -> Access:
        """A view's rows over these axes, with columns along another."""
        return self.access(view.axes(rows), len(rows), 1)._replace(step=self.number(view.strides[along]))

    def start_of(self, buffer: Buffer) -> Argument | None:
        """The argument that holds the address of a whole buffer, if the kernel uses it."""
        return self._slots.get((buffer, 0, buffer.dtype))

    def code(self, recipe: Recipe) -> Argument:
        """The address of a routine that the kernel calls."""
        return self.argument(self.site.load(recipe))

    def share(self, rows: Amount, per_task: Amount) -> tuple[Share, Amount]:
        """Also the number of tasks."""
        return Share(self.argument(rows), self.argument(per_task)), ceil_divide(rows, per_task)

    def launching(self, recipe: Recipe, tasks: Amount, work: Amount, scratch_bytes: Amount = 0) -> Launch:
        return Launch(recipe, self.arguments, tasks, work, aligned(scratch_bytes))


@singledispatch
def launch_of(leader: Node, builder: LaunchBuilder) -> Launch:
    """The launch of a group whose leader is of a registered class."""
    raise Declined(f"there is no kernel for {leader.op}")
