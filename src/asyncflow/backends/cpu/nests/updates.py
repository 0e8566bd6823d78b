"""The ops of a nest that may be done in place: indexed assignments, and appending."""

from collections.abc import Sequence
from itertools import islice

from asyncflow.backends.cpu.nests import context, movement
from asyncflow.backends.cpu.nests.arrays import Amount, Item, Stored, each_place, filled
from asyncflow.backends.cpu.nests.scopes import Scope
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.ir import INT64, Op

VIEWS = {"slice": movement.sliced, "take": movement.taken, "transpose": movement.transposed}


def _exclusive(scope: Scope, x: Stored, shape: Sequence[Amount] | None = None) -> Stored:
    """An array that the scope has taken over, with no other reference; and with room for a longer shape."""
    f, nest, header = scope.f, scope.nest, x.owner.block.pointer()
    size, block, data = nest.bytes_of(x.dtype, x.shape), f.variable(x.owner.block), f.variable(x.data.address)
    needed = size if shape is None else nest.bytes_of(x.dtype, shape)
    must_move = header[context.REFERENCES].differs(1)
    with f.when(must_move if shape is None else must_move | (data.value + needed > header[context.END])):
        block.value = nest.allocate(needed if shape is None else needed * 2)
        data.value = context.data_of(block.value)
        f.call("memcpy", data.value.pointer(), x.data, size, returns=INT64)
        scope.release(x.owner)
    return scope.adopt(block.value, data.value, x.dtype, x.shape if shape is None else shape)


def write(scope: Scope, op: Op, x: Item, *others: Item) -> Item:
    """Some views of `x`, and then a scatter or an update of a slice."""
    if scope.take_over(x):
        assert isinstance(x, Stored)
        operands = iter([scope.apart_from(x.owner, item) for item in others])
        whole = _exclusive(scope, x)
    else:
        operands, whole = iter(others), scope.stored_anew(x)
    *views, update = op.attributes["path"]
    part: Stored = whole
    for definition, attributes, count in views:
        part = VIEWS[definition.name](scope, part, *islice(operands, count), **attributes)  # type: ignore[operator]
    value, *rest = operands
    if update.definition.name == "scatter":
        _scatter(scope, part, value, rest, update.attributes["combine"])
    else:
        part = movement.sliced(scope, part, *rest, **update.attributes)
        scope.assign(part, scope.broadcast(value, part.shape))
    return whole


def _scatter(scope: Scope, target: Stored, value: Item, given: Sequence[Item], combine: str) -> None:
    picks = scope.common_shape(given)
    indices = [scope.broadcast(index, picks) for index in given]
    updates = scope.broadcast(value, (*picks, *target.shape[len(given) :]))
    if picks and len(updates.shape) > len(picks):
        updates = scope.stored(updates)
    for at, _ in each_place(scope.f, picks):
        row, source = target, updates
        for index in indices:
            row = row.picked(0, movement.checked(scope, index.element(at, None), row.shape[0]))
        if not row.shape:
            source = filled(updates.element(at, None))
        for position in at if row.shape else ():
            assert isinstance(source, Stored)
            source = source.picked(0, position)
        scope.assign(row, source, None if combine == "set" else OPERATIONS[combine].emit)


def concatenate(scope: Scope, op: Op, *parts: Item) -> Item:
    first, axis = parts[0], op.attributes["axis"] % op.result.ndim
    shape = list(first.shape)
    for part in parts[1:]:
        shape = [
            a + b if at == axis else scope.nest.same(a, b) for at, (a, b) in enumerate(zip(shape, part.shape))
        ]
    start: Amount = 0
    if axis == 0 and not isinstance(first.shape[0], int) and scope.take_over(first):
        assert isinstance(first, Stored)
        parts, start = tuple(scope.apart_from(first.owner, part) for part in parts[1:]), first.shape[0]
        whole = _exclusive(scope, first, shape)
    else:
        whole = scope.new(first.dtype, shape)
    for part in parts:
        scope.assign(whole.sliced(axis, start, part.shape[axis]), part)
        start = start + part.shape[axis]
    return whole
