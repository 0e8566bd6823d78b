"""Operations on arrays that several formats have, as compositions of primitives."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import is_nonnegative, length_is_known


def along(vector: Any, axis: int, rank: int) -> Any:
    """A vector, shaped to broadcast along one axis of an array."""
    others = tuple(at for at in range(rank) if at != axis % rank)
    return ops.expand_dims(vector, axes=others) if others else vector


def positions(count: Any, axis: int, rank: int) -> Any:
    """0, 1, ... along one axis of an array whose others have size 1."""
    return along(ops.iota(count), axis, rank)


def true_positions(mask: Any) -> Any:
    """The indices at which a vector is true."""
    return ops.reshape(ops.argwhere(mask), -1)


def squeezed(x: Any) -> Any:
    """Without its axes of size 1, which may be known only at run time."""
    if length_is_known(x):
        return ops.squeeze(x, axes=tuple(axis for axis, size in enumerate(x.shape) if size == 1))
    sizes = ops.shape(x)
    return ops.reshape_to(x, ops.take(sizes, true_positions(sizes != 1), axis=0))


def reversed_sequences(x: Any, lengths: Any, batch_axis: int, time_axis: int) -> Any:
    """What lies beyond a sequence's length stays where it is."""
    steps, ends = positions(x.shape[time_axis], time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return ops.take_along_axis(x, ops.where(steps < ends, ends - 1 - steps, steps), axis=time_axis)


def truncated_quotient(a: Any, b: Any) -> Any:
    """Of integers, rounded towards zero."""
    return a // b if is_nonnegative(a) and is_nonnegative(b) else (a - np.fmod(a, b)) // b
