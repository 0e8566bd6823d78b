"""Ops that make tensors, read their shapes, or rearrange them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import reversed_sequences, squeezed
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import (
    cast,
    integer,
    is_constant,
    is_nonnegative,
    length_is_known,
    product,
    same,
    scalar,
    vector,
    zero,
)
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import StaticShape, Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    conjugate,
    constant_axis,
    constant_int,
    constant_ints,
    filled,
    integers,
    is_ranked,
    like,
    nonnegative,
    rank_of,
    size_along,
    sliced,
    with_rank,
    with_shape,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, Array, DType
from asyncflow.ir.dtypes import INT32
from asyncflow.ops.rules import axis_of


@converts("Const")
def const(*, value: Array) -> Tensor:
    is_repeated = value.size > 1 and not any(value.strides)
    return filled(value.reshape(-1)[:1].reshape(()), value.shape) if is_repeated else value


@converts("Placeholder", "PlaceholderV2")
def placeholder() -> Tensor:
    raise Unsupported("the outputs depend on it, but it is not among the inputs")


@converts("Shape")
def shape(x: Tensor, *, out_type: DType = INT32) -> Tensor:
    return cast(ops.shape(x), out_type)


@converts("ShapeN")
def shapes(*tensors: Tensor, out_type: DType = INT32) -> list[Tensor]:
    return [shape(x, out_type=out_type) for x in tensors]


@converts("Size")
def size(x: Tensor, *, out_type: DType = INT32) -> Tensor:
    count = product(x.shape) if is_ranked(x) else ops.reduce_prod(ops.shape(x), axes=None, keepdims=False)
    return cast(count, out_type)


converts("Rank")(lambda x: cast(ops.dim(ops.shape(x), axis=0), INT32))


@converts("EnsureShape")
def ensure_shape(x: Tensor, *, shape: StaticShape) -> Tensor:
    return with_shape(x, shape)


@converts("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    if not length_is_known(shape):
        return ops.reshape_to(x, shape)
    sizes = integers(shape)
    return ops.reshape(x, *(_completed(x.shape, sizes) if is_ranked(x) else sizes))


def _completed(given: Sequence[Any], wanted: list[Any]) -> list[Any]:
    """Works out a -1 from the sizes that don't cancel, so that `[batch, -1]` holds for an empty batch."""
    spare, divisor = list(given), 1
    for size in wanted:
        match = next((at for at, other in enumerate(spare) if same(size, other)), None)
        if match is not None:
            del spare[match]
        elif not isinstance(size, int) or size == 0:
            return wanted
        elif size > 0:
            divisor *= size
    if sum(same(size, -1) for size in wanted) != 1 or all(isinstance(s, int) and s for s in wanted):
        return wanted
    return [product(spare) // divisor if same(size, -1) else size for size in wanted]


converts("ExpandDims")(lambda x, axis: ops.expand_dims(x, axes=(constant_int(axis, "the axis"),)))


@converts("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: Sequence[int] = ()) -> Tensor:
    if squeeze_dims:
        axes = {axis_of(axis, x.ndim) if is_ranked(x) else axis for axis in squeeze_dims}
        return ops.squeeze(x, axes=tuple(sorted(axes)))
    return squeezed(x)


@converts("Transpose")
def transpose(x: Tensor, order: Tensor) -> Tensor:
    axes = constant_ints(order, "the order of the axes")
    return ops.transpose(x, axes=tuple(axis_of(axis, len(axes)) for axis in axes))


@converts("ConjugateTranspose")
def conjugate_transpose(x: Tensor, order: Tensor) -> Tensor:
    return transpose(conjugate(x), order)


converts("BroadcastTo")(lambda x, shape: filled(x, integers(shape)))


@converts("Fill")
def fill(shape: Tensor, value: Tensor) -> Tensor:
    if length_is_known(shape):
        return filled(scalar(value), integers(shape))
    count = ops.reduce_prod(cast(nonnegative(shape, "a size"), INT64), axes=None, keepdims=False)
    return ops.reshape_to(filled(scalar(value), [count]), shape)


@converts("Empty")
def empty(shape: Tensor, *, dtype: DType) -> Tensor:
    return fill(shape, zero(dtype))


converts("OnesLike")(lambda x: fill(ops.shape(x), like(1, x)))


@converts("BroadcastArgs")
def broadcast_shapes(a: Tensor, b: Tensor) -> Tensor:
    first, second = (filled(False, integers(shape)) for shape in (a, b))
    both = ops.UFUNCS[np.logical_and](first, second)
    return cast(ops.shape(both), a.dtype)


@converts("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    dtype, (start, limit, delta) = start.dtype, map(scalar, (start, limit, delta))
    if dtype.kind in "iu":
        start, limit, delta = map(integer, (start, limit, delta))
        span = limit if same(start, 0) else limit - start
        count = span if same(delta, 1) else -(-span // _nonzero(delta))
    else:
        count = cast(np.ceil((limit - start) / _nonzero(delta)), INT64)
    steps = ops.iota(count)
    forwards = is_constant(delta) and delta > 0
    ordered = start <= limit if forwards else np.where(delta > 0, start <= limit, start >= limit)
    steps = checked(cast(steps, dtype), ordered, "the limit lies behind the start")
    return steps if same(start, 0) and same(delta, 1) else cast(start, dtype) + steps * cast(delta, dtype)


def _nonzero(delta: Any) -> Any:
    return checked(delta, delta != 0, "the step is zero")


@converts("LinSpace")
def linspace(start: Tensor, stop: Tensor, num: Tensor) -> Tensor:
    count = integer(checked(num, num > 0, "the number of points must be positive"))
    steps = ops.iota(count)
    points = start + cast(steps, start.dtype) * ((stop - start) / cast(np.maximum(count - 1, 1), start.dtype))
    return ops.where((steps == count - 1) & (steps > 0), stop, points)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    rank_of(indices)
    return layers.one_hot(indices, integer(nonnegative(depth, "the depth")), on, off, axis)


@converts("ConcatV2")
def concatenate(*operands: Tensor) -> Tensor:
    *parts, axis = operands
    return ops.concatenate(*parts, axis=constant_int(axis, "the axis"))


converts("Concat")(lambda axis, *parts: concatenate(*parts, axis))
converts("ParallelConcat")(lambda *parts: ops.concatenate(*parts, axis=0))


@converts("ConcatOffset")
def concatenation_offsets(axis: Tensor, *shapes: Tensor) -> list[Tensor]:
    sizes = [integers(shape) for shape in shapes]
    along = axis_of(constant_int(axis, "the axis"), len(sizes[0]))
    starts = accumulate((shape[along] for shape in sizes[:-1]), initial=0)
    return [vector((at if n == along else 0 for n in range(len(sizes[0]))), shapes[0].dtype) for at in starts]


@converts("Pack")
def stack(*parts: Tensor, axis: int = 0) -> Tensor:
    return ops.concatenate(*(ops.expand_dims(part, axes=(axis,)) for part in parts), axis=axis)


@converts("Unpack")
def unstack(x: Tensor, *, num: int, axis: int = 0) -> list[Tensor]:
    x = checked(x, size_along(x, axis) == num, f"the axis doesn't have size {num}")
    return [ops.take(x, position, axis=axis) for position in range(bounded(num, "num"))]


@converts("Split")
def split(axis: Tensor, x: Tensor, *, num_split: int) -> list[Tensor]:
    along = constant_axis(axis, x)
    whole = size_along(x, along)
    x, each = (
        checked(x, whole % num_split == 0, f"the axis doesn't split into {num_split}"),
        whole // num_split,
    )
    return [
        sliced(x, along, each * part, each * (part + 1)) for part in range(bounded(num_split, "num_split"))
    ]


@converts("SplitV")
def split_sizes(x: Tensor, sizes: Tensor, axis: Tensor, *, num_split: int) -> list[Tensor]:
    along, given = constant_axis(axis, x), integers(sizes, num_split)
    whole = size_along(x, along)
    rest = whole - sum(given) - 1
    lengths = [
        rest if same(size, -1) else size if is_nonnegative(size) else np.where(size == -1, rest, size)
        for size in given
    ]
    bounds = list(accumulate(lengths, initial=0))
    for fits in (bounds[-1] == whole, *(length >= 0 for length in lengths)):
        x = checked(x, fits, "the sizes don't add up to the axis")
    return [sliced(x, along, start, stop) for start, stop in pairwise(bounds)]


@converts("Tile")
def tile(x: Tensor, multiples: Tensor) -> Tensor:
    counts = integers(multiples, x.ndim if is_ranked(x) else None)
    x = with_rank(x, len(counts))
    if all(same(count, 1) or same(size, 1) for count, size in zip(counts, x.shape)):
        return filled(x, [size if same(count, 1) else count for count, size in zip(counts, x.shape)])
    spread = ops.expand_dims(x, axes=tuple(range(0, 2 * x.ndim, 2)))
    copies = filled(spread, [size for pair in zip(counts, x.shape) for size in pair])
    return ops.reshape(copies, *(count * size for count, size in zip(counts, x.shape)))


def _widths(x: Tensor, paddings: Tensor) -> list[Any]:
    return integers(paddings, 2 * x.ndim if is_ranked(x) else None)


converts("Pad")(lambda x, paddings: ops.pad(x, zero(x.dtype), *_widths(x, paddings), mode="constant"))
converts("PadV2")(lambda x, paddings, fill: ops.pad(x, scalar(fill), *_widths(x, paddings), mode="constant"))


@converts("MirrorPad")
def mirror_pad(x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    widths = _widths(x, paddings)
    x = with_rank(x, len(widths) // 2)
    for position, width in enumerate(widths):
        if not same(width, 0):
            room = x.shape[position // 2] - int(mode == "REFLECT")
            x = checked(x, width <= room, "the padding is wider than what it mirrors")
    return ops.pad(x, zero(x.dtype), *widths, mode=mode.lower())


@converts("ReverseV2")
def reverse(x: Tensor, axes: Tensor) -> Tensor:
    for axis in constant_ints(axes, "the axes"):
        x = layers.flipped(x, axis)
    return x


converts("Reverse")(lambda x, chosen: reverse(x, np.flatnonzero(constant_ints(chosen, "the axes"))))


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0) -> Tensor:
    steps = x.shape[axis_of(seq_dim, rank_of(x))]
    lengths = with_shape(cast(lengths, INT64), [size_along(x, batch_dim)])
    lengths = checked(lengths, (lengths >= 0) & (lengths <= steps), "a length is out of range")
    return reversed_sequences(x, lengths, batch_dim, seq_dim)


@converts("Roll")
def roll(x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    chosen = constant_ints(axes, "the axes")
    for shift, axis in zip(integers(shifts, len(chosen)), chosen, strict=True):
        size = size_along(x, axis)
        x = ops.take(x, (ops.iota(size) - shift) % np.maximum(size, 1), axis=axis)
    return x


def _permuted(order: str, wanted: str) -> list[int]:
    return [order.index(letter) for letter in wanted]


@converts("DataFormatDimMap")
def axes_in_format(axes: Tensor, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Tensor:
    return ops.take(np.array(_permuted(dst_format, src_format), axes.dtype), axes, axis=0)


@converts("DataFormatVecPermute")
def sizes_in_format(sizes: Tensor, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Tensor:
    """It may hold only the spatial sizes."""
    if not length_is_known(sizes):
        raise Unsupported("the number of sizes must be known")
    if sizes.shape[0] == len(src_format) - 2:
        src_format, dst_format = (text.replace("N", "").replace("C", "") for text in (src_format, dst_format))
    return ops.take(sizes, np.array(_permuted(src_format, dst_format)), axis=0)
