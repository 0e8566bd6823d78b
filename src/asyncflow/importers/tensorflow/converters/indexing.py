"""Slices, gathers and scatters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import (
    cast,
    is_constant,
    is_nonnegative,
    product,
    same,
    symbolic_shape,
    zero,
)
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import Node, Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    constant_axis,
    filled,
    integers,
    is_ranked,
    nonnegative,
    rank_of,
    size_along,
    sliced,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64
from asyncflow.ops.arrays.indexing import BEFORE_START, END, Combine
from asyncflow.ops.rules import axis_of


@converts("Slice")
def slice_by_size(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    """Unlike Python's, it fails past the end. A size of -1 takes the rest."""
    rank = x.ndim if is_ranked(x) else None
    starts, sizes = integers(begin, rank), integers(size, rank)
    x = with_rank(x, len(starts))
    lengths = []
    for axis, (start, length) in enumerate(zip(starts, sizes, strict=True)):
        whole = x.shape[axis]
        if not is_nonnegative(length):
            rest = whole - start
            length = rest if same(length, -1) else np.where(length == -1, rest, length)
        if not (same(start, 0) and same(length, whole)):
            for fits in (start >= 0, length >= 0, start + length <= whole):
                x = checked(x, fits, f"the slice is out of range along axis {axis}")
            x = sliced(x, axis, start, start + length)
        lengths.append(length)
    return with_shape(x, lengths) if is_constant(*lengths) and min(lengths, default=0) >= 0 else x


class Span(NamedTuple):
    start: Any
    stop: Any
    step: Any


def _strided_key(begin: Tensor, end: Tensor, strides: Tensor, node: Node) -> Iterator[Any]:
    """The items of the Python index that a StridedSlice was made from."""
    steps = integers(strides)
    for position, (start, stop, step) in enumerate(
        zip(integers(begin, len(steps)), integers(end, len(steps)), steps)
    ):
        masks = {
            name
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
            if node.attributes.get(f"{name}_mask", 0) >> position & 1
        }
        if "ellipsis" in masks:
            yield ...
        elif "new_axis" in masks:
            yield None
        elif "shrink_axis" in masks:
            yield start
        else:
            yield Span(None if "begin" in masks else start, None if "end" in masks else stop, step)


def _indexed(x: Tensor, key: Sequence[Any]) -> Tensor:
    """Items after an ellipsis count their axes from the end, so the rank need not be known."""
    middle = next((at for at, item in enumerate(key) if item is ...), len(key))
    for items, axis, direction in ((key[:middle], 0, 1), (key[:middle:-1], -1, -1)):
        for item in items:
            if item is None:
                x, axis = ops.expand_dims(x, axes=(axis,)), axis + direction
            elif isinstance(item, Span):
                x, axis = _spanned(x, item, axis), axis + direction
            else:
                x = ops.take(x, item, axis=axis)
    return x


def _spanned(x: Tensor, span: Span, axis: int) -> Tensor:
    start, stop, step = span
    if not isinstance(step, int):
        return ops.take(x, _positions(span, size_along(x, axis)), axis=axis)
    if step == 1 and stop is None and (start is None or same(start, 0)):
        return x
    first, last = (0, END) if step > 0 else (END, BEFORE_START)
    return ops.slice_axis(
        x, first if start is None else start, last if stop is None else stop, axis=axis, step=step
    )


def _positions(span: Span, size: Any) -> Tensor:
    """`range(size)[span]`, for a step that is known only at run time."""
    step = checked(span.step, span.step != 0, "a slice's step is zero")
    low, high = np.where(step > 0, 0, -1), np.where(step > 0, size, size - 1)

    def bound(given: Any, default: Any) -> Tensor:
        return (
            default
            if given is None
            else np.minimum(np.maximum(np.where(given < 0, given + size, given), low), high)
        )

    start = bound(span.start, np.where(step > 0, low, high))
    stop = bound(span.stop, np.where(step > 0, high, low))
    return start + step * ops.iota(-((start - stop) // step))


@converts("StridedSlice")
def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, *, node: Node) -> Tensor:
    return _indexed(x, list(_strided_key(begin, end, strides, node)))


@converts("TensorStridedSliceUpdate")
def strided_update(
    x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, value: Tensor, *, node: Node
) -> Tensor:
    rank_of(x)
    targets = strided_positions(x.shape, begin, end, strides, node)
    updated = ops.scatter(ops.reshape(x, -1), filled(value, targets.shape), targets, combine="set")
    return ops.reshape(updated, *x.shape)


def strided_positions(
    sizes: Sequence[Any], begin: Tensor, end: Tensor, strides: Tensor, node: Node
) -> Tensor:
    """Where each element of a strided slice lies in the flattened whole."""
    return strided_slice(ops.reshape(ops.iota(product(sizes)), *sizes), begin, end, strides, node=node)


@converts("GatherV2")
def gather(x: Tensor, indices: Tensor, axis: Tensor, *, batch_dims: int = 0) -> Tensor:
    along, indices = constant_axis(axis, x), nonnegative(indices)
    if batch_dims == 0:
        return ops.take(x, indices, axis=along)
    batch = batch_dims + rank_of(indices) if batch_dims < 0 else batch_dims
    along = axis_of(max(along, batch), rank_of(x))
    picked = with_rank(indices, rank_of(indices)).shape[batch:]
    indices = with_shape(indices, [*x.shape[:batch], *[None] * len(picked)])
    flat = ops.reshape(
        indices, *x.shape[:batch], *[1] * (along - batch), product(picked), *[1] * (x.ndim - along - 1)
    )
    return ops.reshape(
        ops.take_along_axis(x, flat, axis=along), *x.shape[:along], *picked, *x.shape[along + 1 :]
    )


converts("Gather")(lambda x, indices: gather(x, indices, np.array(0)))


def coordinates_of(indices: Tensor) -> list[Tensor]:
    """The indices along each axis, from a tensor that has them in its last."""
    rank_of(indices)
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise Unsupported("the number of axes that it indexes must be known")
    return [
        ops.take(indices, axis, axis=-1)
        for axis in range(bounded(depth, "the number of axes that it indexes"))
    ]


def _in_range(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    inside: Tensor = True
    for axis, coordinate in enumerate(coordinates):
        inside = inside & (coordinate >= 0) & (coordinate < size_along(x, axis))
    return inside


@converts("GatherNd")
def gather_nd(x: Tensor, indices: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    if bad_indices_policy == "IGNORE":
        coordinates = coordinates_of(indices)
        inside = _in_range(x, coordinates)
        picked = ops.gather(x, *(np.where(inside, coordinate, 0) for coordinate in coordinates))
        spread = ops.expand_dims(inside, axes=tuple(range(inside.ndim, rank_of(picked))))
        return ops.where(spread, picked, zero(x.dtype))
    coordinates = coordinates_of(nonnegative(indices))
    return ops.gather(x, *coordinates) if coordinates else filled(x, [*indices.shape[:-1], *x.shape])


def scattered_nd(x: Tensor, indices: Tensor, updates: Tensor, combine: Combine, policy: str = "") -> Tensor:
    if rank_of(indices) == 1:
        indices = ops.expand_dims(indices, axes=(1,))
    if policy == "IGNORE":
        kept = coordinates_of(ops.argwhere(_in_range(x, coordinates_of(indices))))
        indices, updates = ops.gather(indices, *kept), ops.gather(updates, *kept)
    if (
        symbolic_shape(x) is not None
        and not isinstance(indices.shape[-1], int)
        and same(rank_of(updates), indices.ndim - 1)
    ):
        indices = with_shape(indices, [*[None] * (indices.ndim - 1), x.ndim])
    coordinates = coordinates_of(nonnegative(indices))
    if is_ranked(x):
        updates = with_shape(updates, [*indices.shape[:-1], *x.shape[len(coordinates) :]])
    return ops.scatter(x, updates, *coordinates, combine=combine)


@converts("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    return scattered_nd(
        filled(zero(updates.dtype), integers(shape)), indices, updates, "add", bad_indices_policy
    )


def _tensor_scatter(combine: Combine, negated: bool = False) -> Callable[..., Tensor]:
    def convert(x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str = "") -> Tensor:
        return scattered_nd(x, indices, -updates if negated else updates, combine, bad_indices_policy)

    return convert


converts("TensorScatterUpdate")(_tensor_scatter("set"))
converts("TensorScatterAdd", "ScatterNdNonAliasingAdd")(_tensor_scatter("add"))
converts("TensorScatterSub")(_tensor_scatter("add", negated=True))
converts("TensorScatterMax")(_tensor_scatter("maximum"))
converts("TensorScatterMin")(_tensor_scatter("minimum"))

# These three wrap their indices around.
converts("InplaceUpdate")(lambda x, i, v: ops.scatter(x, v, i % size_along(x, 0), combine="set"))
converts("InplaceAdd")(lambda x, i, v: ops.scatter(x, v, i % size_along(x, 0), combine="add"))
converts("InplaceSub")(lambda x, i, v: ops.scatter(x, -v, i % size_along(x, 0), combine="add"))

converts("Where")(lambda x: ops.argwhere(x))


def positions_of(mask: Tensor) -> Tensor:
    """The indices at which a vector is true."""
    return ops.squeeze(ops.argwhere(with_rank(mask, 1)), axes=(1,))


def merged_rows(x: Tensor, indices: Tensor) -> Tensor:
    """`x`, whose shape starts with that of `indices`, with those axes as one."""
    rank_of(x)
    x = with_shape(x, [*indices.shape, *[None] * (x.ndim - rank_of(indices))])
    return x if indices.ndim == 1 else ops.reshape(x, product(indices.shape), *x.shape[indices.ndim :])


@converts("DynamicPartition")
def partition(x: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    rank_of(partitions)
    rows, flat = merged_rows(x, partitions), ops.reshape(partitions, -1)
    flat = checked(flat, (flat >= 0) & (flat < num_partitions), "a partition is out of range")
    return [
        ops.take(rows, positions_of(flat == part), axis=0)
        for part in range(bounded(num_partitions, "num_partitions"))
    ]


@converts("DynamicStitch", "ParallelDynamicStitch")
def stitch(*operands: Tensor) -> Tensor:
    indices, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    targets = nonnegative(ops.concatenate(*(ops.reshape(part, -1) for part in indices), axis=0))
    rows = ops.concatenate(*map(merged_rows, parts, indices), axis=0)
    if is_constant(targets) and sorted(targets.tolist()) == list(range(len(targets))):
        return ops.take(rows, np.argsort(targets), axis=0)  # It keeps shapes known.
    return ops.scatter(
        filled(zero(rows.dtype), [count_of(targets), *rows.shape[1:]]), rows, targets, combine="set"
    )


def count_of(ids: Tensor) -> Tensor:
    """One more than the largest of a vector of ids, or zero if it is empty."""
    return ops.reduce_max(ops.pad(cast(ids, INT64), -1, 1, 0, mode="constant"), axes=None, keepdims=False) + 1


@converts("InvertPermutation")
def invert_permutation(order: Tensor) -> Tensor:
    is_permutation = ops.sort(order, axis=0) == cast(ops.iota(size_along(order, 0)), order.dtype)
    return cast(ops.argsort(checked(order, is_permutation, "it is not a permutation"), axis=0), order.dtype)


@converts("UnravelIndex")
def unravel_index(indices: Tensor, shape: Tensor) -> Tensor:
    sizes = integers(shape)
    indices = checked(indices, (indices >= 0) & (indices < product(sizes)), "an index is out of range")
    parts = (indices // product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))
    return ops.concatenate(*(ops.expand_dims(cast(part, indices.dtype), axes=(0,)) for part in parts), axis=0)
