"""Sorting with a comparator, and the best few of a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.layers import top_k
from asyncflow.importers.common.operands import cast, integer, is_constant
from asyncflow.importers.stablehlo.conversion import Region
from asyncflow.importers.stablehlo.converters.choices import comparable
from asyncflow.importers.stablehlo.idioms import counts_along, matches
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.importers.stablehlo.registry import converts, dtype_of
from asyncflow.importers.stablehlo.values import Value, broadcast, with_axes


@converts("sort", takes="values")
def sort(*operands: Value, regions: list[Region], dimension: int = -1) -> list[Any]:
    """It is always stable."""
    axis, arrays = dimension % operands[0].ndim, [operand.array for operand in operands]
    keys = _keys(arrays, regions[0])
    if keys is None:
        order = _network_order(arrays, axis, regions[0])
    else:
        order = ops.argsort(keys[-1], axis=axis)
        for key in keys[-2::-1]:
            inner = ops.argsort(ops.take_along_axis(key, order, axis=axis), axis=axis)
            order = ops.take_along_axis(order, inner, axis=axis)
    return [
        cast(order, x.dtype) if counts_along(operand, axis) else ops.take_along_axis(x, order, axis=axis)
        for operand, x in zip(operands, arrays)
    ]


def _keys(arrays: Sequence[Any], comparator: Region) -> list[Any] | None:
    """What to sort upwards by, if the comparator compares the same function of each side, key after key."""
    sides = [(Value(x), Value(x)) for x in arrays]
    comparator.conversion.require_elementwise(comparator.block)
    (test,) = comparator(*(side for pair in sides for side in pair))
    mirrors, keys = _Mirrors(sides), []
    while True:
        found: dict[str, Value] = {}
        has_more = matches(test, ("or", "first", ("and", "tie", "rest")), found)
        first = found["first"] if has_more else test
        if not (first.origin and first.origin.name == "compare"):
            return None
        kind, direction = (
            first.origin.attributes.get(name, "") for name in ("compare_type", "comparison_direction")
        )
        if direction not in ("LT", "GT") or not mirrors.hold(*first.operands):
            return None
        key = broadcast(comparable(first.operands[0].compact, kind), arrays[0].shape)
        keys.append(key if direction == "LT" else -key if key.dtype.kind in "fc" else ~key)
        if not has_more:
            return keys
        tie = found["tie"]
        is_tie = matches(tie, ("EQ", "a", "b"), dict(zip("ab", first.operands)))
        if not (is_tie and tie.origin and tie.origin.attributes.get("compare_type", "") == kind):
            return None
        test = found["rest"]


class _Mirrors:
    """Whether one value is made from the left sides just as another is from the right ones."""

    def __init__(self, sides: Sequence[tuple[Value, Value]]) -> None:
        self._known = set(sides)

    def hold(self, left: Value, right: Value) -> bool:
        if (left, right) in self._known:
            return True
        if left.uniform is not None and is_constant(left.compact, right.compact) and not left.operands:
            return not right.operands and left.compact.tobytes() == right.compact.tobytes()
        a, b = left.origin, right.origin
        if a is None or b is None or not left.operands or (a.name, a.attributes) != (b.name, b.attributes):
            return False
        if left.dtype != right.dtype or not all(map(self.hold, left.operands, right.operands)):
            return False
        self._known.add((left, right))
        return True


def _network_order(arrays: Sequence[Any], axis: int, comparator: Region) -> Any:
    """A bitonic network, which needs nothing but the comparator.

    To merge two sorted halves of a block, each element first meets its mirror image in the block, and then
    the one a quarter of the block away, an eighth, and so on. The smaller always moves to the front, so
    partners past the end can be left out.
    """
    shape, rank = arrays[0].shape, arrays[0].ndim
    own = ops.iota(shape[axis])

    def precedes(lefts: Sequence[Any], rights: Sequence[Any]) -> Any:
        return comparator.on_elements(*(side for pair in zip(lefts, rights) for side in pair))[0]

    def step(block: Any, span: Any, order: Any) -> tuple[Any, Any, Any]:
        partners = own ^ np.where(span == block, span - 1, span // 2)
        partners = np.where(partners < shape[axis], partners, own)
        other = ops.take(order, partners, axis=axis)
        mine, theirs = ([ops.take_along_axis(x, at, axis=axis) for x in arrays] for at in (order, other))
        is_first = precedes(mine, theirs) | (~precedes(theirs, mine) & (order < other))
        order = ops.where(is_first == with_axes(own < partners, range(1, rank - axis)), order, other)
        return np.where(span == 2, 2 * block, block), np.where(span == 2, 2 * block, span // 2), order

    state = np.int64(2), np.int64(2), broadcast(positions(shape[axis], axis, rank), shape)
    return control.while_loop(lambda block, *_: block < 2 * shape[axis], step, state)[2]


@converts("chlo.top_k", "@mhlo.topk", "@stablehlo.dynamic_top_k")
def best(x: Any, count: Any = None, *, operation: Operation, k: int = 0, largest: bool = True) -> list[Any]:
    values, places = top_k(comparable(x), k if count is None else integer(count), largest=largest)
    return [cast(values, x.dtype), cast(places, dtype_of(operation.result_types[1]))]


@converts("@ApproxTopK", "@stablehlo.dynamic_approx_top_k", takes="values")
def roughly_best(
    *operands: Value, regions: list[Region], reduction_dim: int, shape: Sequence[Any], top_k: int = 0
) -> list[Any]:
    """It is exact, as on JAX's CPU. Two arrays and their initial values come before a symbolic count."""
    count = shape[reduction_dim] or (integer(operands[4].compact) if len(operands) > 4 else top_k)
    ordered = sort(*operands[:2], regions=regions, dimension=reduction_dim)
    return [ops.slice_axis(x, 0, count, axis=reduction_dim, step=1) for x in ordered]
