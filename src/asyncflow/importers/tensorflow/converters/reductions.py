"""Reductions, scans and selections along an axis."""

from collections.abc import Callable, Sequence

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import cast, integer, is_constant, product
from asyncflow.importers.tensorflow.converters.arithmetic import divide
from asyncflow.importers.tensorflow.converters.indexing import positions_of
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import (
    checked,
    constant_axis,
    constant_ints,
    filled,
    is_ranked,
    like,
    nonnegative,
    producer,
    rank_of,
    size_along,
    sliced,
)
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import INT64, DType
from asyncflow.ir.dtypes import INT32, is_float
from asyncflow.ops.rules import axes_of

Axes = tuple[int, ...]
Reduction = Callable[[Tensor, Axes, bool], Tensor]


def _reduces(name: str) -> Callable[[Reduction], Reduction]:
    def register(reduction: Reduction) -> Reduction:
        @converts(name)
        def convert(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
            if not is_constant(axes):
                return _along_computed_axes(reduction, x, axes, keep_dims)
            chosen = constant_ints(axes, "the axes")
            return reduction(x, axes_of(chosen, x.ndim) if is_ranked(x) else chosen, keep_dims)

        return reduction

    return register


def _along_computed_axes(reduction: Reduction, x: Tensor, axes: Tensor, keep: bool) -> Tensor:
    """Gradients sum along whichever axes were broadcast, and a tensor of any rank is reduced along all."""
    flat, sizes = ops.reshape(x, -1), ops.shape(x)
    if _is_every_axis(axes, x) and not keep:
        return reduction(flat, (0,), False)
    chosen = ops.scatter(filled(False, sizes.shape), True, axes, combine="set")
    spans = np.maximum(sizes, 1)
    steps = np.prod(spans) // np.cumprod(spans)

    def offsets(along: Tensor) -> Tensor:
        """The flat position of each element that lies at the start of every other axis."""
        own = np.where(along, spans, 1)
        numbers = ops.iota(np.prod(np.where(along, sizes, 1)))
        return np.sum(numbers[:, None] // (np.prod(own) // np.cumprod(own)) % own * steps, axis=1)

    rows = reduction(ops.take(flat, offsets(~chosen)[:, None] + offsets(chosen), axis=0), (1,), False)
    kept = np.where(chosen, 1, sizes) if keep else ops.take(sizes, positions_of(~chosen), axis=0)
    return ops.reshape_to(rows, kept)


def _is_every_axis(axes: Tensor, x: Tensor) -> bool:
    """Whether `axes` is `range(rank(x))`."""
    for name in ("iota", "dim", "shape"):
        op = producer(axes, through=("cast", "ensure", "after"))
        if op is None or op.name != name:
            return False
        axes = Tracer(axes.tracing, op.operands[0])
    return isinstance(x, Tracer) and axes.value is x.value


def _accumulation(op: ops.OpDef) -> Reduction:
    return lambda x, axes, keep: cast(op(layers.widened(x), axes=axes, keepdims=keep), x.dtype)


total = _reduces("Sum")(_accumulation(ops.reduce_sum))
_reduces("Prod")(_accumulation(ops.reduce_prod))
_reduces("All")(_accumulation(ops.reduce_all))
_reduces("Any")(_accumulation(ops.reduce_any))


def _padded(x: Tensor, fill: Tensor, before: Sequence[int], after: Sequence[int] = ()) -> Tensor:
    """`x` with one more element before, or after, along those axes."""
    widths = [int(axis in side) for axis in range(rank_of(x)) for side in (before, after)]
    return ops.pad(x, fill, *widths, mode="constant") if any(widths) else x


def _extreme(op: ops.OpDef, neutral: Callable[[DType], Tensor]) -> Reduction:
    def reduce(x: Tensor, axes: Axes, keep: bool) -> Tensor:
        """The extreme of nothing is the neutral element, where NumPy fails."""
        sizes = {axis: size_along(x, axis) for axis in axes}
        maybe_empty = [axis for axis, size in sizes.items() if not isinstance(size, int) or size == 0]
        return op(_padded(x, neutral(x.dtype), (), maybe_empty), axes=axes, keepdims=keep)

    return reduce


_reduces("Max")(_extreme(ops.reduce_max, layers.lowest))
_reduces("Min")(_extreme(ops.reduce_min, layers.highest))


@_reduces("Mean")
def mean(x: Tensor, axes: Axes, keep: bool) -> Tensor:
    if x.dtype.kind not in "iu":
        return layers.mean(x, axes, keep)
    count = cast(product(size_along(x, axis) for axis in axes), INT64)
    return cast(divide(total(cast(x, INT64), axes, keep), np.maximum(count, 1)), x.dtype)


@_reduces("EuclideanNorm")
def euclidean_norm(x: Tensor, axes: Axes, keep: bool) -> Tensor:
    return cast(np.sqrt(total(np.square(np.abs(layers.widened(x))), axes, keep)), x.dtype)


def _search(op: ops.OpDef, neutral: Callable[[DType], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, *, output_type: DType = INT64) -> Tensor:
        # A NaN never wins.
        numbers = ops.where(np.isnan(x), neutral(x.dtype), x) if is_float(x.dtype) else x
        return cast(op(numbers, axis=constant_axis(axis, x), keepdims=False), output_type)

    return convert


converts("ArgMax")(_search(ops.argmax, layers.lowest))
converts("ArgMin")(_search(ops.argmin, layers.highest))


def _scan(accumulate: Callable[..., Tensor], neutral: float) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        along = constant_axis(axis, x)
        x = layers.flipped(x, along) if reverse else x
        if exclusive:
            x = sliced(_padded(x, like(neutral, x), [along]), along, 0, x.shape[along])
        x = cast(accumulate(layers.widened(x), axis=along), x.dtype)
        return layers.flipped(x, along) if reverse else x

    return convert


converts("Cumsum")(_scan(ops.cumsum, 0))
converts("Cumprod")(_scan(ops.cumprod, 1))
converts("CumulativeLogsumexp")(_scan(np.logaddexp.accumulate, -np.inf))


@converts("TopKV2")
def top_k(x: Tensor, k: Tensor, *, index_type: DType = INT32) -> dict[str, Tensor]:
    """The values are sorted whether or not the node asks for it."""
    count = integer(nonnegative(k, "k"))
    values, indices = layers.top_k(
        checked(x, count <= size_along(x, -1), "k is more than a row holds"), count
    )
    return {"values": values, "indices": cast(indices, index_type)}


@converts("ApproxTopK")
def approximate_top_k(
    x: Tensor, *, k: int, reduction_dimension: int = -1, is_max_k: bool = True
) -> dict[str, Tensor]:
    """Exact, which meets any target for recall."""
    values, indices = layers.top_k(x, k, reduction_dimension, is_max_k)
    return {"values": values, "indices": cast(indices, INT32)}


@converts("NthElement")
def nth_element(x: Tensor, n: Tensor, *, reverse: bool = False) -> Tensor:
    position = integer(nonnegative(n, "n"))
    return ops.take(ops.sort(x, axis=-1), -1 - position if reverse else position, axis=-1)
