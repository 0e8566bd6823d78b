"""Compiles one graph of a nest, and keeps account of its memory.

A view or a fused computation only borrows from the `Owner` of the memory that it reads. A scope *owns* some
of those, and releases each once no live value borrows from it. So an array can be updated in place when the
scope owns it, nothing live borrows from it, and, as seen when it runs, its block has no other reference.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncflow.backends.cpu.llvm.emit import Function, Variable
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.machine.cpython import DATA, RANK, SIZES, field
from asyncflow.backends.cpu.nests import context
from asyncflow.backends.cpu.nests.arrays import (
    Amount,
    Computed,
    Item,
    Owner,
    Stored,
    count_of,
    each_place,
    filled,
    held_as,
    is_,
    lanes_for,
    scalar_of,
    strides_for,
)
from asyncflow.ir import INT64, Array, DType, Graph, Op, Value
from asyncflow.ir.dtypes import INT32
from asyncflow.loops.lowering import arrays

# Larger arrays are NumPy's to make, or to refuse.
MAX_BYTES = 2**40


@dataclass
class Nest:
    """What all the scopes share."""

    f: Function
    rule_for: Callable[[Op], Callable[..., Any]]
    # The constants that aren't plain numbers, by id.
    constants: Mapping[int, Item]
    # The first word of the context that Python and the nest exchange arrays through, and how many they need.
    exchange: int
    exchanged: int = 0

    def __post_init__(self) -> None:
        # The ops that Python runs.
        self.requests: list[Op] = []
        # Counts elements and iterations since the clock was last read.
        self.ticks: Variable = self.f.variable(0)

    def require(self, condition: Val | bool) -> None:
        if isinstance(condition, Val):
            self.f.fail_if(~condition)
        elif not condition:
            self.f.give(1)

    def same(self, a: Amount, b: Amount) -> Amount:
        """Requires two sizes to be equal, and gives the one that says more."""
        if a is not b:
            self.require(a.equals(b) if isinstance(a, Val) else b.equals(a) if isinstance(b, Val) else a == b)
        return b if isinstance(b, int) else a

    def typed(self, shape: Sequence[Amount], value: Value) -> tuple[Amount, ...]:
        return tuple(
            self.same(own, n) if isinstance(n, int) else own
            for own, n in zip(shape, value.shape, strict=True)
        )

    def from_numpy(self, address: Val, value: Value) -> Item:
        """A contiguous NumPy array of the value's dtype."""
        self.require(field(address, RANK).to(INT32).equals(value.ndim))
        shape = self.typed([field(address, SIZES).pointer()[axis] for axis in range(value.ndim)], value)
        data = field(address, DATA)
        array = Stored(data.pointer(held_as(value)), shape, strides_for(shape), Owner(self.f.parameters[0]))
        return array if shape else filled(scalar_of(array))

    def allocate(self, size: Amount) -> Val:
        block = self.f.call("allocate", self.f.parameters[0], size, returns=INT64)
        self.require(block.differs(0))
        return block

    def bytes_of(self, dtype: DType, shape: Sequence[Amount]) -> Amount:
        size: Amount = dtype.itemsize
        for each in shape:
            if isinstance(size, int) and isinstance(each, int):
                size = min(size * each, MAX_BYTES)
            else:
                size, overflows = self.f.checked("mul", self.f.integer(size), self.f.integer(each))
                self.require(~overflows)
        self.require(size < MAX_BYTES)
        return size


class Scope:
    def __init__(self, nest: Nest, owned: Iterable[Owner] = ()) -> None:
        self.nest, self.f = nest, nest.f
        # A dict, for its order: the same graph must give the same code.
        self.owned = dict.fromkeys(owned)
        self.live: dict[Value, Item] = {}

    def run(self, graph: Graph, arguments: Mapping[Value, Item]) -> list[Item]:
        """The graph's results, but for chains. `arguments` needs only the parameters that are used."""
        uses = Counter([*(x for op in graph.ops for x in op.operands), *graph.results])
        # An op that only waits for a value, or reads its size, wouldn't find a bad index in it.
        idle = (op.operands[op.name == "after" :] for op in graph.ops if op.name in ("dim", "join", "after"))
        reads = uses - Counter(value for operands in idle for value in operands)
        self.live = {value: item for value, item in arguments.items() if uses[value]}
        for op in graph.ops:
            self.collect()
            if op.results and op.results[0].constant is not None:
                continue
            operands = [self.item(value) for value in arrays(op.operands)]
            uses.subtract(op.operands)
            for value in op.operands:
                if not uses[value]:
                    self.live.pop(value, None)
            found = self.nest.rule_for(op)(self, op, *operands)
            for value, item in zip(arrays(op.results), found if isinstance(found, list) else [found]):
                if isinstance(item, Computed) and not item.is_free and (reads[value] != 1 or not item.shape):
                    item = self.copied(item)
                if uses[value]:
                    self.live[value] = item if item.shape else filled(scalar_of(item))
        return [self.item(value) for value in arrays(graph.results)]

    def item(self, value: Value) -> Item:
        constant: Array | None = value.constant
        if constant is None:
            return self.live[value]
        return self.nest.constants.get(id(constant)) or filled(self.f.literal(constant.item(), value.dtype))

    def borrowed(self) -> set[Owner]:
        return {owner for item in self.live.values() for owner in item.owners}

    def collect(self) -> None:
        borrowed = self.borrowed()
        for owner in [owner for owner in self.owned if owner not in borrowed]:
            self.release(owner)

    def release(self, owner: Owner) -> None:
        del self.owned[owner]
        self.f.call("release", owner.block, returns=INT64)

    def adopt(self, block: Val, data: Val, dtype: DType, shape: Sequence[Amount]) -> Stored:
        """A contiguous array, whose reference to its block is this scope's."""
        self.owned[owner := Owner(block)] = None
        return Stored(data.pointer(dtype), tuple(shape), strides_for(shape), owner)

    def new(self, dtype: DType, shape: Sequence[Amount]) -> Stored:
        block = self.nest.allocate(self.nest.bytes_of(dtype, shape))
        return self.adopt(block, context.data_of(block), dtype, shape)

    def stored_anew(self, item: Item) -> Stored:
        self.assign(target := self.new(item.dtype, item.shape), item)
        return target

    def copied(self, item: Item) -> Item:
        return self.stored_anew(item) if item.shape else filled(scalar_of(item))

    def stored(self, item: Item) -> Stored:
        return item if isinstance(item, Stored) else self.stored_anew(item)

    def contiguous(self, item: Item) -> Stored:
        return item if isinstance(item, Stored) and item.is_contiguous else self.stored_anew(item)

    def assign(self, target: Stored, source: Item, combine: Callable[[Val, Val], Val] | None = None) -> None:
        """They have one shape, and no memory in common."""
        f, shape = self.f, target.shape
        if not all(is_(size, 1) for size in shape):
            self.nest.ticks.value += count_of(shape)
            is_plain = combine is None and target.is_contiguous
            if is_plain and isinstance(source, Stored) and source.is_contiguous:
                f.call("memcpy", target.data, source.data, count_of(shape) * target.width, returns=INT64)
                return
        # A scatter stores one lane at a time, and is no quicker than a loop.
        has_rows = shape and is_(target.strides[-1], 1)
        lanes = lanes_for(f, shape[-1], max(source.width, target.width)) if has_rows else 1
        for at, span in each_place(f, shape, lanes):
            value = source.element(at, span)
            target.store(at, span, value if combine is None else combine(target.element(at, span), value))

    def broadcast(self, item: Item, shape: Sequence[Amount]) -> Item:
        """Supposes that a size which is known only at run time isn't stretched."""
        extra = len(shape) - len(item.shape)
        own = [1] * extra + list(item.shape)
        stretched = [is_(have, 1) and not is_(want, 1) for have, want in zip(own, shape)]
        for have, want, is_stretched in zip(own, shape, stretched):
            if not is_stretched:
                self.nest.same(have, want)
        if not extra and not any(stretched):
            return item
        if all(is_(size, 1) for size in own):
            return filled(scalar_of(item), shape)
        array = self.stored(item)
        strides = [0] * extra + list(array.strides)
        return array.viewed(
            shape, [0 if is_stretched else step for step, is_stretched in zip(strides, stretched)]
        )

    def common_shape(self, items: Sequence[Item]) -> tuple[Amount, ...]:
        rank = max(len(item.shape) for item in items)
        columns = zip(*((1,) * (rank - len(item.shape)) + item.shape for item in items))
        sizes = ([size for size in column if not is_(size, 1)] or [1] for column in columns)
        return tuple(next((size for size in each if isinstance(size, int)), each[0]) for each in sizes)

    def apart_from(self, owner: Owner, item: Item) -> Item:
        """An item that stays as it is when that memory is written."""
        return self.copied(item) if owner in item.owners else item

    def take_over(self, item: Item) -> bool:
        """Whether its memory is the scope's to overwrite or hand on. If so, its borrowers get copies."""
        if not isinstance(item, Stored) or not item.is_contiguous or item.owner not in self.owned:
            return False
        if any(isinstance(x, Stored) and x.owner is item.owner and not x.is_view for x in self.live.values()):
            return False
        self.live = {value: self.apart_from(item.owner, other) for value, other in self.live.items()}
        return True
