"""Reductions with a region. The usual regions are single ops; any other is applied in a loop."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.layers import highest, lowest, widened
from asyncflow.importers.common.operands import cast, is_constant, product, same
from asyncflow.importers.stablehlo.conversion import Region
from asyncflow.importers.stablehlo.idioms import counts_along
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.importers.stablehlo.registry import converts, dtype_of
from asyncflow.importers.stablehlo.values import Value, broadcast, repeated, reshaped, transposed
from asyncflow.ir import DType
from asyncflow.ir.dtypes import is_float, portable

_REDUCTIONS = {
    "add": ops.reduce_sum, "multiply": ops.reduce_prod, "maximum": ops.reduce_max, "minimum": ops.reduce_min,
}  # fmt: skip
_BOOLEAN_REDUCTIONS = {
    **dict.fromkeys(("or", "add", "maximum"), ops.reduce_any),
    **dict.fromkeys(("and", "multiply", "minimum"), ops.reduce_all),
}
# A region of these alone depends only on how its arguments are ordered.
_ORDER_OPS = {"compare", "select", "and", "or", "not", "maximum", "minimum"}


def is_neutral(initial: Value, name: str | None) -> bool:
    """Whether the op leaves anything that it combines with `initial` as it was."""
    dtype = portable(initial.dtype)
    if name in ("maximum", "minimum"):
        return (
            dtype.kind != "c" and initial.uniform == (lowest if name == "maximum" else highest)(dtype).item()
        )
    neutrals = {"add": 0, "multiply": 1, **({"or": 0, "and": 1} if dtype.kind == "b" else {})}
    return name in neutrals and initial.uniform == neutrals[name]


@converts("reduce", takes="values")
def reduce(
    *operands: Value, dimensions: Sequence[int], regions: list[Region], operation: Operation
) -> list[Any]:
    count, dtypes = len(operands) // 2, list(map(dtype_of, operation.result_types))
    inputs, initials = operands[:count], operands[count:]
    if (
        count == 2
        and len(dimensions) == 1
        and (found := _searched(inputs, initials, dimensions[0], regions[0]))
    ):
        return found
    return reduced(
        [cast(x.array, dtype) for x, dtype in zip(inputs, dtypes)], initials, dimensions, regions[0]
    )


def reduced(
    arrays: Sequence[Any], initials: Sequence[Value], axes: Sequence[int], region: Region
) -> list[Any]:
    x, name = arrays[0], region.lone_op
    firsts = [cast(initial.array, array.dtype) for initial, array in zip(initials, arrays)]
    reduction = (_BOOLEAN_REDUCTIONS if x.dtype.kind == "b" else _REDUCTIONS).get(name or "")
    if reduction is None or any(same(x.shape[axis], 0) for axis in axes):
        return folded(region.on_elements, arrays, firsts, axes)
    total = cast(reduction(widened(cast(x, portable(x.dtype))), axes=tuple(axes), keepdims=False), x.dtype)
    return [total] if is_neutral(initials[0], name) else region.on_elements(total, firsts[0])


def folded(
    combine: Callable[..., list[Any]], arrays: Sequence[Any], firsts: Sequence[Any], axes: Sequence[int]
) -> list[Any]:
    """Takes the elements one by one, as XLA does, since a region need not be associative."""
    shape = arrays[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rest, length = [shape[axis] for axis in kept], product(shape[axis] for axis in axes)
    rows = [reshaped(transposed(x, [*sorted(axes), *kept]), [length, *rest]) for x in arrays]

    def step(at: Any, *totals: Any) -> list[Any]:
        return combine(*totals, *(ops.take(x, at, axis=0) for x in rows))

    return repeated(length, step, *(broadcast(first, rest) for first in firsts))


def _searched(
    inputs: Sequence[Value], initials: Sequence[Value], axis: int, region: Region
) -> list[Any] | None:
    """The extremes and their places, if the reduction is an `argmax` or an `argmin`."""
    values, places = inputs
    if values.dtype.kind == "c" or not counts_along(places, axis) or same(values.shape[axis], 0):
        return None
    for name, search in (("maximum", ops.argmax), ("minimum", ops.argmin)):
        if _picks_first(region, name, values.dtype, places.dtype):
            x = widened(cast(values.array, portable(values.dtype)))
            extreme = cast(_REDUCTIONS[name](x, axes=(axis,), keepdims=False), values.dtype)
            found = [extreme, cast(search(x, axis=axis, keepdims=False), places.dtype)]
            if is_neutral(initials[0], name) and initials[1].uniform == 0:
                return found
            return region.on_elements(*(broadcast(first.array, extreme.shape) for first in initials), *found)
    return None


def _picks_first(region: Region, extreme: str, dtype: DType, index_dtype: DType) -> bool:
    """Tries the region on every way in which two values can be ordered, which settles what it does."""
    block = region.block
    own = {*block.arguments, *block.producers}
    if not all(each.name in _ORDER_OPS and own.issuperset(each.operands) for each in block.operations):
        return False
    samples = [0.0, -0.0, 1.0, np.nan] if is_float(dtype) else [0, 1]
    pairs = np.array(list(itertools.product(samples, repeat=2))).T
    left, right = pairs.astype(dtype)
    found = region.on_elements(left, np.zeros(len(left), index_dtype), right, np.ones(len(left), index_dtype))
    if not is_constant(*found):
        return False
    wanted = (pairs.max(0), pairs.argmax(0)) if extreme == "maximum" else (pairs.min(0), pairs.argmin(0))
    return all(np.array_equal(np.asarray(a, float), b, equal_nan=True) for a, b in zip(found, wanted))


@converts("map")
def mapped(*arrays: Any, regions: list[Region]) -> list[Any]:
    return regions[0].on_elements(*arrays)
