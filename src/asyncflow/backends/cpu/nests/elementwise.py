"""Elementwise ops and reductions in a nest."""

from collections.abc import Callable, Sequence
from functools import partial

from asyncflow.backends.cpu.llvm.spans import Span
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.backends.cpu.nests.arrays import (
    Item,
    Place,
    Stored,
    computed_from,
    count_of,
    each_place,
    filled,
    held_as,
    is_,
    lanes_for,
    scalar_of,
)
from asyncflow.backends.cpu.nests.movement import with_new_axes
from asyncflow.backends.cpu.nests.scopes import Scope
from asyncflow.backends.cpu.rows import arithmetic
from asyncflow.backends.cpu.rows.arithmetic import OPERATIONS
from asyncflow.ir import INT64, DType, Op
from asyncflow.loops.nodes import identity
from asyncflow.ops.registry import definition_of
from asyncflow.ops.rules import axes_of

# NumPy's `power` has the first four of these shortcuts too.
POWERS: dict[float, Callable[[Val], Val]] = {
    2: lambda x: x * x,
    1: lambda x: x,
    0.5: OPERATIONS["sqrt"].emit,
    -1: OPERATIONS["reciprocal"].emit,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
# From this length on, a reduction keeps several vectors of totals, so that no step waits for the last.
MIN_LONG_ROW = 128


def applied(scope: Scope, function: Callable[..., Val], dtype: DType, *operands: Item) -> Item:
    shape = scope.common_shape(operands)
    sources = [scope.broadcast(operand, shape) for operand in operands]

    def element(at: Place, span: Span | None) -> Val:
        values = [source.element(at, span) for source in sources]
        return function(*(value.spread(max(each.lanes for each in values)) for value in values))

    return computed_from(sources, dtype, shape, element)


def elementwise(scope: Scope, op: Op, *operands: Item) -> Item:
    return applied(scope, OPERATIONS[op.name].emit, held_as(op.result), *operands)


def cast(scope: Scope, op: Op, x: Item) -> Item:
    return applied(scope, partial(arithmetic.cast, dtype=op.result.dtype), op.result.dtype, x)


def power(scope: Scope, op: Op, base: Item, exponent: Item) -> Item:
    known = op.operands[1].constant
    shortcut = POWERS.get(known.item()) if known is not None and known.ndim == 0 else None
    if shortcut is not None and (base.dtype.kind == "f" or known > 0):  # type: ignore[operator]
        return applied(scope, shortcut, base.dtype, base)
    if base.dtype.kind == "f":
        return elementwise(scope, op, base, exponent)
    return applied(scope, partial(_integer_power, scope), base.dtype, base, exponent)


def _integer_power(scope: Scope, base: Val, exponent: Val) -> Val:
    f = scope.f
    scope.nest.require(~(exponent < 0).any())
    total, square, left = f.variable(base.like(1)), f.variable(base), f.variable(exponent)
    with f.repeat() as leave_if:
        leave_if(~left.value.differs(0).any())
        total.value *= (left.value & 1).differs(0).choose(square.value, 1)
        square.value, left.value = square.value * square.value, left.value >> 1
    return total.value


def _divide_floats(a: Val, b: Val) -> tuple[Val, Val]:
    """The floored quotient and the remainder, rounded as NumPy's are."""
    rest = OPERATIONS["fmod"].emit(a, b)
    wraps = rest.differs(0) & ((b < 0) ^ (rest < 0))
    near = (a - rest) / b - wraps.to(a.dtype)
    whole = near.intrinsic("floor")
    whole = near.equals(0).choose(
        a.like(0).intrinsic("copysign", a / b), whole + (near - whole > 0.5).to(a.dtype)
    )
    rest = rest.equals(0).choose(a.like(0).intrinsic("copysign", b), wraps.choose(rest + b, rest))
    return b.equals(0).choose(a / b, whole), rest


def division(scope: Scope, op: Op, a: Item, b: Item) -> list[Item]:
    """`floor_divide`, `remainder` or `divmod`."""
    names = ("floor_divide", "remainder")

    def part(name: str, a: Val, b: Val) -> Val:
        return _divide_floats(a, b)[names.index(name)] if a.dtype.kind == "f" else OPERATIONS[name].emit(a, b)

    return [
        applied(scope, partial(part, name), a.dtype, a, b) for name in names if op.name in (name, "divmod")
    ]


def reduced(scope: Scope, x: Item, combine: str, axes: Sequence[int]) -> Item:
    """Without those axes."""
    f, rank, step = scope.f, len(x.shape), OPERATIONS[combine].emit
    if not axes:
        return x
    kept = [axis for axis in range(rank) if axis not in axes]
    kept_shape, gone_shape = [x.shape[axis] for axis in kept], [x.shape[axis] for axis in axes]
    for size in gone_shape if combine in ("maximum", "minimum") else ():
        scope.nest.require(size > 0)
    scope.nest.ticks.value += count_of(x.shape)
    is_along_rows, last = rank - 1 in axes, x.shape[-1]
    lanes = lanes_for(f, last, x.width)
    lanes *= (4 if last >= MIN_LONG_ROW else 1) if isinstance(last, int) else 2 if is_along_rows else 1
    target = scope.new(x.dtype, kept_shape) if kept else None
    start = f.literal(identity(combine, x.dtype), x.dtype, lanes)
    for outer, own in each_place(f, kept_shape, 1 if is_along_rows else lanes):
        total = f.variable(start)
        for inner, span in each_place(f, gone_shape, lanes if is_along_rows else 1):
            at = dict(zip((*kept, *axes), (*outer, *inner)))
            value = x.element([at[axis] for axis in range(rank)], span or own).spread(lanes)
            total.value = step(total.value, value if span is None else span.active.choose(value, start))
        result = arithmetic.across_lanes(combine, total.value) if is_along_rows else total.value
        if target is not None:
            target.store(outer, own, result)
    return filled(result) if target is None else target


def reduction(scope: Scope, op: Op, x: Item) -> Item:
    given, rank = op.attributes["axes"], len(x.shape)
    axes = sorted(range(rank) if given is None else axes_of(given, rank))
    result = reduced(scope, x, definition_of(op).combine, axes)
    return with_new_axes(scope, result, axes) if op.attributes["keepdims"] else result


def search(scope: Scope, op: Op, given: Item) -> Item:
    """`argmax` or `argmin`: the first element that is the extreme one, or NaN."""
    f, axis, x = scope.f, op.attributes["axis"] % len(given.shape), scope.stored(given)
    best = reduced(scope, x, "maximum" if op.name == "argmax" else "minimum", [axis])
    target = scope.new(INT64, best.shape) if best.shape else None
    rows = x.axes([*(each for each in range(len(x.shape)) if each != axis), axis])
    size, lanes = rows.shape[-1], lanes_for(f, rows.shape[-1], 8) if is_(rows.strides[-1], 1) else 1
    for at, _ in each_place(f, best.shape):
        wanted, column = best.element(at, None), f.variable(0)
        # The last element stands in for none, so that this ends whatever another thread writes.
        with f.repeat() as leave_if:
            positions = f.lane_numbers(lanes) + column.value
            span = Span(column.value, lanes, positions < size)
            value = rows.element([*at, span.column], span)
            hits = (value.equals(wanted) | value.differs(value) | (positions + 1).equals(size)) & span.active
            leave_if(hits.any())
            column.value += lanes
        first = arithmetic.across_lanes("minimum", hits.choose(positions, 2**62))
        if target is not None:
            target.store(at, None, first)
    result = filled(first) if target is None else target
    return with_new_axes(scope, result, [axis]) if op.attributes["keepdims"] else result


def matmul(scope: Scope, op: Op, a: Item, b: Item) -> Item:
    """Of two matrices, or rows or columns. The innermost loop is over adjacent elements."""
    scope.nest.same(a.shape[1], b.shape[0])
    is_row, is_column = is_(a.shape[0], 1), is_(b.shape[1], 1)
    a, b = scope.stored(a), scope.stored(b)
    a, b = a.picked(0, 0) if is_row else a, b.picked(1, 0) if is_column else b
    if is_row and _lies_across(b):
        b, axis = b.axes([1, 0]), 1
    elif is_column and _lies_across(a):
        a, b, axis = a.axes([1, 0]), with_new_axes(scope, b, [1]), 0
    else:
        a, axis = a if is_column else with_new_axes(scope, a, [len(a.shape)]), len(a.shape) - 1
    sums = reduced(scope, applied(scope, OPERATIONS["multiply"].emit, a.dtype, a, b), "add", [axis])
    return with_new_axes(scope, sums, [0] * is_row + [1] * is_column)


def _lies_across(x: Item) -> bool:
    return isinstance(x, Stored) and len(x.shape) == 2 and is_(x.strides[0], 1) and not is_(x.strides[1], 1)


def check(scope: Scope, op: Op, condition: Item) -> list[Item]:
    scope.nest.require(scalar_of(reduced(scope, condition, "logical_and", range(len(condition.shape)))))
    return []


def ensure(scope: Scope, op: Op, x: Item, condition: Item) -> Item:
    check(scope, op, condition)
    return x
