"""What converters ask of their inputs: ranks, sizes and constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common.limits import MAX_ELEMENTS, bounded, spend_steps
from asyncflow.importers.common.operands import (
    integer,
    is_constant,
    is_nonnegative,
    length_is_known,
    product,
    same,
    symbolic_shape,
)
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.ir import Array, Op
from asyncflow.ir.types import MAX_RANK
from asyncflow.ops.arrays.indexing import END
from asyncflow.ops.flow.checks import ensure
from asyncflow.ops.rules import axis_of

UNKNOWN_RANK = "an input's rank is unknown; export the model with a shape for each of its inputs"


def is_ranked(x: Tensor) -> bool:
    return symbolic_shape(x) is not None


def rank_of(x: Tensor) -> int:
    shape = symbolic_shape(x)
    if shape is None:
        raise Unsupported(UNKNOWN_RANK)
    return len(shape)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x`, which the op requires to have this rank."""
    if not is_ranked(x):
        return ops.ensure_shape(x, *[-1] * bounded(rank, "the rank", MAX_RANK))
    if x.ndim != rank:
        raise ValueError(f"expected rank {rank}, got {type_of(x)}")
    return x


def with_shape(x: Tensor, sizes: Sequence[Any] | None) -> Tensor:
    """`x`, checked to have these sizes unless its type says so. None allows any."""
    if sizes is None:
        return x
    x = with_rank(x, len(sizes))
    wanted = [-1 if want is None or same(want, have) else want for want, have in zip(sizes, x.shape)]
    return x if all(same(want, -1) for want in wanted) else ops.ensure_shape(x, *wanted)


def is_array(value: Tensor) -> bool:
    """Whether it is a value of the program, traced or not, and not a handle or a list."""
    return isinstance(value, Tracer | np.ndarray)


def constant(x: Tensor, what: str) -> Array:
    if not is_constant(x):
        raise Unsupported(f"{what} must be a constant")
    spend_steps(0, np.size(x))
    return np.asarray(x)


def constant_int(x: Tensor, what: str) -> int:
    return int(constant(x, what).item())


def constant_ints(x: Tensor, what: str) -> tuple[int, ...]:
    numbers = constant(x, what).ravel()
    bounded(len(numbers), f"the length of {what}")
    return tuple(numbers.tolist())


def constant_axis(axis: Tensor, x: Tensor) -> int:
    """An axis of `x`, counted from the start if its rank is known."""
    given = constant_int(axis, "the axis")
    return axis_of(given, x.ndim) if is_ranked(x) else given


def like(number: Any, x: Tensor) -> Array:
    """A number in the dtype of `x`. NumPy would widen a narrow float that meets a Python number."""
    return np.array(number, x.dtype)


def conjugate(x: Tensor) -> Tensor:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def integers(vector: Tensor, count: int | None = None) -> list[Any]:
    """The elements of a short tensor, such as a shape, each as `integer` gives it."""
    if is_constant(vector):
        return list(constant_ints(vector, "a shape"))
    if not length_is_known(vector):
        if count is None:
            raise Unsupported("the length of a shape is unknown; export the model with shapes for its inputs")
        vector = ops.reshape(vector, count)
    flat = vector if vector.ndim == 1 else ops.reshape(vector, -1)
    length = bounded(flat.shape[0], "the length of a shape", MAX_ELEMENTS)
    return [integer(ops.take(flat, at, axis=0)) for at in range(length)]


def size_along(x: Tensor, axis: int) -> Any:
    return x.shape[axis] if is_ranked(x) else ops.dim(x, axis=axis)


def sliced(x: Tensor, axis: int, start: Any = 0, stop: Any = END) -> Tensor:
    return ops.slice_axis(x, start, stop, axis=axis, step=1)


def last_two_merged(x: Tensor) -> Tensor:
    return ops.reshape(x, *x.shape[:-2], product(x.shape[-2:]))


def filled(value: Tensor, sizes: Sequence[Any]) -> Tensor:
    return ops.broadcast_to(value, *sizes)


def checked(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x`, or a failure at run time unless `condition` is true everywhere."""
    if is_constant(condition) and np.all(condition):
        return x
    return ensure(x, condition, message=message)


def nonnegative(indices: Tensor, what: str = "an index") -> Tensor:
    """TensorFlow refuses the negative indices that NumPy counts from the end."""
    return indices if is_nonnegative(indices) else checked(indices, indices >= 0, f"{what} is negative")


def producer(x: Tensor, through: Sequence[str] = ()) -> Op | None:
    """The op that computes a traced value, looking through the named ops to their first operands."""
    if not isinstance(x, Tracer):
        return None
    value = x.value
    for op in reversed(x.tracing.builder.ops):
        if value in op.results:
            if op.name not in through:
                return op
            value = op.operands[0]
    return None
