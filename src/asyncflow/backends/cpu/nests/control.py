"""Branches, loops and checks in a nest; and the ops that it leaves to Python."""

from collections import Counter
from collections.abc import Sequence

from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.nests import context
from asyncflow.backends.cpu.nests.arrays import Item, Stored, filled, held_as, scalar_of
from asyncflow.backends.cpu.nests.preparing import is_doomed, prepared, updates_arrays
from asyncflow.backends.cpu.nests.scopes import Nest, Scope
from asyncflow.ir import INT64, Op, Value
from asyncflow.loops.lowering import arrays

# About a tenth of a millisecond of work.
TICKS_BETWEEN_CLOCKS = 2**18
TICKS_OF_AN_ITERATION = 16


class _Register:
    """Holds a value where paths meet. An array there is contiguous, and has a reference of its own."""

    def __init__(self, nest: Nest, value: Value) -> None:
        self.nest, self.value, f = nest, value, nest.f
        self.block, self.data = f.variable(0), f.variable(0 if value.ndim else f.literal(0, held_as(value)))
        self.sizes = [size if isinstance(size, int) else f.variable(0) for size in value.shape]

    def load(self, scope: Scope) -> Item:
        if not self.sizes:
            return filled(self.data.value)
        shape = [size if isinstance(size, int) else size.value for size in self.sizes]
        return scope.adopt(self.block.value, self.data.value, held_as(self.value), shape)

    def store(self, item: Item) -> None:
        if not self.sizes:
            self.data.value = scalar_of(item)
            return
        assert isinstance(item, Stored)
        self.block.value, self.data.value = item.owner.block, item.data.address
        for place, size in zip(self.sizes, self.nest.typed(item.shape, self.value)):
            if not isinstance(place, int):
                place.value = size


def _hand_over(scope: Scope, items: Sequence[Item], registers: Sequence[_Register]) -> None:
    """Gives the registers the scope's own references, where nothing live needs them, and else new ones."""
    users = Counter(owner for item in (*items, *scope.live.values()) for owner in item.owners)

    def settled(item: Item) -> Item:
        # A part would keep the whole from being updated in place.
        is_shared_part = isinstance(item, Stored) and item.is_view and users[item.owner] > 1
        return scope.copied(item) if is_shared_part or not item.shape else scope.contiguous(item)

    for item, register in zip(list(map(settled, items)), registers, strict=True):
        if isinstance(item, Stored):
            if item.owner in scope.owned and item.owner not in scope.borrowed():
                del scope.owned[item.owner]
            else:
                item.owner.block.pointer()[context.REFERENCES] += 1
        register.store(item)


def _leave(scope: Scope, items: Sequence[Item], registers: Sequence[_Register]) -> None:
    scope.live = {}
    _hand_over(scope, items, registers)
    scope.collect()


def _settled(scope: Scope, item: Item) -> Item:
    """What is used several times, or perhaps not at all, is computed now."""
    return item if isinstance(item, Stored) or item.is_free else scope.stored(item)


def switch(scope: Scope, op: Op, index: Item, *given: Item) -> list[Item]:
    nest, f, chosen = scope.nest, scope.f, scalar_of(index).to(INT64)
    operands = [_settled(scope, item) for item in given]
    if any(map(updates_arrays, op.graphs)):
        for item in operands:
            if isinstance(item, Stored) and not item.is_view:
                scope.take_over(item)
    borrowed = scope.borrowed()
    moved = [x for x in scope.owned if x not in borrowed and any(x in item.owners for item in operands)]
    registers, last = [_Register(nest, value) for value in arrays(op.results)], len(op.graphs) - 1
    for number in f.cases(((chosen < 0) | (chosen > last)).choose(last, chosen), range(last + 1)):
        if is_doomed(op.graphs[number]):
            f.give(1)
        else:
            branch, inner = prepared(op.graphs[number]), Scope(nest, moved)
            _leave(inner, inner.run(branch, dict(zip(arrays(branch.parameters), operands))), registers)
    for owner in moved:
        del scope.owned[owner]
    return [register.load(scope) for register in registers]


def loop(scope: Scope, op: Op, first: Item, *given: Item) -> list[Item]:
    nest, f, body = scope.nest, scope.f, prepared(op.attributes["body"])
    parameters, carried = arrays(body.parameters), len(arrays(op.results))
    # What it captures lives as long as it runs.
    keys = [Value(value.type) for value in parameters[carried:]]
    scope.live |= {key: _settled(scope, item) for key, item in zip(keys, given[carried:])}
    for item in given[:carried]:
        if isinstance(item, Stored) and not item.is_view:
            scope.take_over(item)
    registers, go = [_Register(nest, value) for value in parameters[:carried]], f.variable(scalar_of(first))
    _hand_over(scope, given[:carried], registers)
    captured = [scope.live.pop(key) for key in keys]
    with f.repeat() as leave_if:
        leave_if(~go.value)
        inner = Scope(nest)
        state = [register.load(inner) for register in registers]
        again, *results = inner.run(body, dict(zip(parameters, (*state, *captured))))
        go.value = scalar_of(again)
        _leave(inner, results, registers)
        nest.ticks.value += TICKS_OF_AN_ITERATION
        with f.when(nest.ticks.value > TICKS_BETWEEN_CLOCKS):
            nest.ticks.value = 0
            nest.require(f.call("poll_python", f.parameters[0], returns=INT64).equals(0))
    return [register.load(scope) for register in registers]


def hand_to_python(scope: Scope, items: Sequence[Item]) -> None:
    """Lays out each array's address and sizes in the context."""
    nest, words = scope.nest, list[Val | int]()
    for array in list(map(scope.contiguous, items)):
        words += [array.data.address, *array.shape]
    for at, word in enumerate(words):
        scope.f.parameters[0].pointer()[nest.exchange + at] = word
    nest.exchanged = max(nest.exchanged, len(words))


def in_python(scope: Scope, op: Op, *operands: Item) -> list[Item]:
    """Runs an op's NumPy kernel."""
    nest, address = scope.nest, scope.f.parameters[0]
    hand_to_python(scope, operands)
    nest.requests.append(op)
    nest.exchanged = max(nest.exchanged, len(op.results))
    nest.require(scope.f.call("python", address, len(nest.requests) - 1, returns=INT64).equals(0))
    results = (nest.from_numpy(address.pointer()[nest.exchange + at], x) for at, x in enumerate(op.results))
    return list(map(scope.copied, results))
