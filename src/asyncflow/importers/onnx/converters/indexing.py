"""Ops that pick, place and order elements."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import along, positions, reversed_sequences, true_positions
from asyncflow.importers.common.limits import bounded
from asyncflow.importers.common.operands import astype, integer, is_constant, product, same
from asyncflow.importers.onnx.registry import NodeUse, chosen, converts
from asyncflow.importers.onnx.values import filled, indices_along, part, static
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import FLOAT64, is_float
from asyncflow.ir.types import MAX_RANK
from asyncflow.ops.flow.checks import ensure
from asyncflow.ops.rules import axis_of, require

_COMBINES = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@converts("Gather")
def gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    return ops.take(x, indices, axis=axis)


@converts("GatherElements")
def gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    require(x.ndim == indices.ndim, f"the indices have rank {indices.ndim}, and the data {x.ndim}")
    # Along the other axes, the indices may cover only the start of `x`.
    for other in range(x.ndim):
        if other != axis_of(axis, x.ndim) and not same(x.shape[other] == indices.shape[other], 1):
            x = part(x, 0, indices.shape[other], other)
    return ops.ensure_shape(ops.take_along_axis(x, indices, axis=axis), *indices.shape)


def _coordinates(indices: Any) -> list[Any]:
    count = static(indices.shape[-1], "the last size of the indices")
    return [
        ops.take(indices, at, axis=-1)
        for at in range(bounded(count, "the number of axes that it indexes", MAX_RANK))
    ]


@converts("GatherND")
def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    batch = [positions(indices.shape[axis], axis, indices.ndim - 1) for axis in range(batch_dims)]
    picks = [*batch, *_coordinates(indices)]
    if len(picks) > batch_dims:
        return ops.gather(x, *picks)
    whole = ops.expand_dims(x, axes=tuple(range(batch_dims, indices.ndim - 1)))
    return ops.broadcast_to(whole, *indices.shape[:-1], *x.shape[batch_dims:])


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none") -> Any:
    picks = [indices if at == axis_of(axis, x.ndim) else indices_along(indices, at) for at in range(x.ndim)]
    return _scattered(x, updates, picks, reduction)


@converts("ScatterND")
def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    if coordinates := _coordinates(indices):
        return _scattered(x, updates, coordinates, reduction)
    # A new leading axis lets indices of no coordinates stand for the whole array.
    first = ops.broadcast_to(np.int64(0), *indices.shape[:-1])
    return ops.squeeze(_scattered(ops.expand_dims(x, axes=(0,)), updates, [first], reduction), axes=(0,))


def _scattered(x: Any, updates: Any, picks: list[Any], reduction: str) -> Any:
    if reduction != "mean":
        return ops.scatter(x, updates, *picks, combine=chosen(_COMBINES, reduction, "reduction"))
    # Sums are kept wide, because only the mean has to fit the dtype.
    wide = FLOAT64 if is_float(x.dtype) else np.dtype(np.uint64 if x.dtype.kind == "u" else np.int64)
    totals = ops.scatter(astype(x, wide), astype(updates, wide), *picks, combine="add")
    counts = ops.scatter(filled(1, wide, x.shape), np.ones((), wide), *picks, combine="add")
    return astype(totals / counts if is_float(wide) else totals // counts, x.dtype)


@converts("TensorScatter")
def tensor_scatter(
    cache: Any, update: Any, starts: Any = None, *, axis: int = -2, mode: str = "linear"
) -> Any:
    axis = axis_of(axis, cache.ndim)
    picks = [positions(update.shape[at], at, axis + 1) for at in range(axis + 1)]
    if starts is not None:
        picks[axis] = picks[axis] + along(starts, 0, axis + 1)
    if chosen({"linear": False, "circular": True}, mode, "mode"):
        picks[axis] = picks[axis] % cache.shape[axis]
    return ops.scatter(cache, update, *picks, combine="set")


@converts("NonZero")
def nonzero(x: Any) -> Any:
    flags = x != b"" if x.dtype.hasobject else astype(x, bool)
    return ops.transpose(ops.argwhere(ops.reshape(flags, 1) if x.ndim == 0 else flags), axes=(1, 0))


@converts("Compress")
def compress(x: Any, condition: Any, *, axis: int | None = None) -> Any:
    x = ops.reshape(x, -1) if axis is None else x
    condition = part(condition, 0, ops.dim(x, axis=axis or 0))
    return ops.take(x, true_positions(condition), axis=axis or 0)


@converts("OneHot")
def one_hot(node: NodeUse, indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    indices, depth = astype(indices, INT64), integer(depth)
    if node.opset >= 11:
        indices = np.where(indices < 0, indices + depth, indices)
    return layers.one_hot(indices, depth, ops.take(values, 1, axis=0), ops.take(values, 0, axis=0), axis)


@converts("TopK")
def top_k(x: Any, given: Any = None, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1) -> Any:
    count = k if given is None else integer(given)
    fits, message = (
        (count >= 0) & (count <= ops.dim(x, axis=axis)),
        "k must be from 0 to the size of the axis",
    )
    if is_constant(fits):
        require(fits, message)
    else:
        x = ensure(x, fits, message=message)
    sizes = [count if at == axis_of(axis, x.ndim) else -1 for at in range(x.ndim)]
    return [ops.ensure_shape(result, *sizes) for result in layers.top_k(x, count, axis, bool(largest))]


@converts("ReverseSequence")
def reverse_sequence(x: Any, lengths: Any, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    return reversed_sequences(x, astype(lengths, INT64), batch_axis, time_axis)


@converts("Unique")
def unique(x: Any, *, axis: int | None = None, sorted: int = 1) -> Any:
    if axis is None:
        x, axis = ops.reshape(x, -1), 0
    others = [at for at in range(x.ndim) if at != axis_of(axis, x.ndim)]
    count, width = x.shape[axis], product([x.shape[at] for at in others])
    rows = ops.reshape(ops.transpose(layers.widened(x), axes=(axis % x.ndim, *others)), count, width)

    # Stable sorts, from the last column to the first, put the rows in dictionary order.
    def sort_by(column: Any, order: Any) -> tuple[Any, Any, Any]:
        keys = ops.take(ops.take(rows, column, axis=1), order, axis=0)
        return column > 0, (column - 1, ops.take(order, ops.argsort(keys, axis=0), axis=0)), ()

    if same(width, 1):
        order = ops.argsort(ops.reshape(rows, count), axis=0)
    else:
        _, order = control.loop(width > 0, sort_by, (width - 1, ops.iota(count)), 1)[0]
    ordered, places = ops.take(rows, order, axis=0), ops.iota(count)
    changes = ordered != ops.take(ordered, places - 1, axis=0)
    is_first = ops.reduce_any(changes, axes=(1,), keepdims=False) | (places == 0)
    starts = true_positions(is_first)
    firsts = ops.take(order, starts, axis=0)
    counts = part(ops.pad(starts, astype(count, INT64), 0, 1, mode="constant"), 1, ops.END) - starts
    inverse = ops.take(ops.cumsum(astype(is_first, INT64), axis=0) - 1, ops.argsort(order, axis=0), axis=0)
    if not sorted:
        arrival = ops.argsort(firsts, axis=0)
        firsts, counts = ops.take(firsts, arrival, axis=0), ops.take(counts, arrival, axis=0)
        inverse = ops.take(ops.argsort(arrival, axis=0), inverse, axis=0)
    return ops.take(x, firsts, axis=axis), firsts, inverse, counts
