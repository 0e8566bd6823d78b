"""Pieces that the rules of many ops share."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from asyncflow.ir import BOOL, INT64, STRING, Array, DType, Op, Shape, Size, TensorType, Type, Value, dims
from asyncflow.ir.dtypes import dtype_name
from asyncflow.ir.types import differ, fixed_shape

# Shape arithmetic is followed through tensors up to this long: two entries for each axis.
MAX_TRACKED_ELEMENTS = 64
_TRACKED_DTYPES = (INT64, np.dtype(np.int32), BOOL)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for an array of rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    resolved = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(resolved)) == len(resolved), f"axes {resolved} repeat")
    return resolved


def same_dtype(*operands: Value) -> DType:
    dtypes = dict.fromkeys(operand.dtype for operand in operands)
    if len(dtypes) != 1:
        raise TypeError(f"operands must share one dtype, not {' and '.join(map(dtype_name, dtypes))}")
    return operands[0].dtype


def require_integers(*operands: Value) -> None:
    for operand in operands:
        if operand.dtype.kind not in "iu":
            raise TypeError(f"an index or size must be an integer, not {dtype_name(operand.dtype)}")


def require_numbers(x: Value) -> None:
    require(x.dtype != STRING, "expected numbers, not strings")


def same_size(a: Size, b: Size) -> Size:
    """The more exact of two sizes that the kernel will require to be equal."""
    require(not differ(a, b), f"sizes {a} and {b} must be equal")
    return b if isinstance(b, int) else a


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    if any(shape is None for shape in shapes):
        return None
    if all(shape in (shapes[0], ()) for shape in shapes):
        return shapes[0]
    columns = zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1)
    try:
        return tuple(dims.broadcast(*column) for column in columns)[::-1]
    except ValueError:
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} don't broadcast") from None


def with_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with the size at `axis` replaced by `sizes`."""
    axis = axis_of(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_tracked(type: Type) -> bool:
    """Whether a value of this type can have `Value.sizes`."""
    shape = fixed_shape(type) if isinstance(type, TensorType) and type.dtype in _TRACKED_DTYPES else None
    return shape is not None and max((math.prod(shape), *shape)) <= MAX_TRACKED_ELEMENTS


def contents(value: Value) -> Array | None:
    """A small integer tensor's elements as ints, `Dim`s and None; or None for any other value."""
    if value.sizes is not None or not is_tracked(value.type):
        return value.sizes
    if value.constant is not None:
        return value.constant.astype(np.int64).astype(object)
    return np.full(ints(value.shape), None, object)


def scalar_of(value: Value) -> Size | None:
    """What is known of an integer scalar operand."""
    require_integers(value)
    require(value.tensor.shape == (), f"a size or bound must be a scalar, not {value.type}")
    if value.constant is not None:
        return int(value.constant)
    return None if value.sizes is None else value.sizes.item()


def size_of(value: Value) -> Size:
    """The size that a scalar operand asks for, where a negative one is an error at run time."""
    size = scalar_of(value)
    require(not isinstance(size, int) or size >= 0, f"a size can't be negative, as {size} is")
    return dims.symbol() if size is None else dims.relu(size)


def moved_sizes(kernel: Callable[..., Any], data: int | None = 1) -> Callable[..., Array | None]:
    """The `sizes` rule of an op that only moves the elements of its first `data` operands."""

    def rule(*operands: Value, **attributes: Any) -> Array | None:
        moved = [contents(operand) for operand in operands[:data]]
        rest = [operand.constant for operand in operands[len(moved) :]]
        if any(item is None for item in moved + rest):
            return None
        return np.asarray(kernel(*moved, *rest, **attributes), object)

    return rule


def broadcast_rows(op: Op, index: int, axis: int) -> int:
    """The row rule of an op whose operands line up with its result from the right."""
    return axis + op.results[0].ndim - op.operands[index].ndim


def leading_rows(op: Op, index: int, axis: int) -> int | None:
    """The row rule of an op that treats axis 0 of its first operand as a batch."""
    return 0 if index == axis == 0 else None


def rows_of_first(op: Op, index: int, axis: int) -> int | None:
    """The row rule of an op that keeps the leading axes of its first operand, as many as the result has."""
    return axis if index == 0 and axis < op.result.ndim else None


def rows_before_last(op: Op, index: int, axis: int) -> int | None:
    """The row rule of an op that works along the last axis of its first operand."""
    return axis if index == 0 and axis < op.result.ndim - 1 else None


def rows_beside_axis(op: Op, index: int, axis: int) -> int | None:
    """The row rule of an op that keeps the rank, and works along its `axis` attribute alone."""
    return None if axis == op.attributes["axis"] % op.operands[index].ndim else axis


def rows_beside_reduced(axis: int, axes: Iterable[int], rank: int, keepdims: bool) -> int | None:
    """Where an axis of the operand is in the result of a reduction over `axes`."""
    gone = axes_of(axes, rank)
    if axis in gone:
        return None
    return axis if keepdims else axis - sum(at < axis for at in gone)


def ints(operands: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, operands))


def same_gradient(g: Any, result: Any, *operands: Any, **attributes: Any) -> Any:
    """The gradient rule of an op that at most broadcasts or converts its first operand."""
    return g


def zero_gradient(g: Any, result: Any, *operands: Any, **attributes: Any) -> tuple[None, ...]:
    """The gradient rule of a step function."""
    return (None,) * len(operands)
