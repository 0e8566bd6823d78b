"""Ops that make arrays, read their sizes, or give the same elements another shape."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.trace.tracer import Tracer, type_of
from asyncflow.importers.common import layers
from asyncflow.importers.common.arrays import squeezed
from asyncflow.importers.common.operands import (
    astype,
    is_constant,
    is_nonnegative,
    is_unranked,
    length_is_known,
    product,
    same,
    scalar,
    vector,
    zero,
)
from asyncflow.importers.onnx.cases import with_axes
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import indices_along, integers, is_empty, moved, part, transposed
from asyncflow.ir import INT64, STRING, Value
from asyncflow.ir.dtypes import as_array, is_float
from asyncflow.ops.arrays.indexing import END
from asyncflow.ops.rules import require

_BLOCK_ORDERS = {"DCR": "channels_inner", "CRD": "channels_outer"}


@converts("Constant")
def constant(**attributes: Any) -> Any:
    require(len(attributes) == 1, f"a constant has one value, not {len(attributes)}")
    ((name, value),) = attributes.items()
    if name in ("value", "sparse_value"):
        return value
    dtypes = {"value_float": np.float32, "value_int": INT64, "value_string": STRING}
    return as_array(np.array(value, chosen(dtypes, name.removesuffix("s"), "the attribute")))


@converts("Identity")
def identity(x: Any) -> Any:
    return x


@converts("ConstantOfShape")
def constant_of_shape(sizes: Any, *, value: Any = None) -> Any:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    if length_is_known(sizes):
        return ops.broadcast_to(fill, *integers(sizes, "the shape"))
    count = ops.reduce_prod(sizes, axes=None, keepdims=False)
    return ops.reshape_to(ops.broadcast_to(fill, count), sizes)


@converts("Range")
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Any:
    dtype = start.dtype
    start, limit, delta = (layers.widened(scalar(value)) for value in (start, limit, delta))
    if is_float(dtype):
        count = np.ceil(astype(limit - start, np.float64) / astype(delta, np.float64))
    else:
        count = -((astype(start, INT64) - astype(limit, INT64)) // astype(delta, INT64))
    steps = astype(ops.iota(astype(count, INT64)), start.dtype)
    steps = steps if same(delta, 1) else steps * delta
    return astype(steps if same(start, 0) else steps + start, dtype)


@converts("EyeLike")
def eye_like(x: Any, *, dtype: int | None = None, k: int = 0) -> Any:
    return astype(indices_along(x, 0) + k == indices_along(x, 1), dtype_of(dtype) if dtype else x.dtype)


@converts("Shape")
def shape(x: Any, *, start: int = 0, end: int = END) -> Any:
    return part(ops.shape(x), start, end) if is_unranked(x) else vector(x.shape[start:end])


@converts("Size")
def size(x: Any) -> Any:
    return ops.reduce_prod(shape(x), axes=None, keepdims=False)


@converts("Reshape")
def reshape(x: Any, sizes: Any, *, allowzero: int = 0) -> Any:
    if not length_is_known(sizes):
        count = ops.dim(sizes, axis=0)
        own = ops.pad(ops.shape(x), 0, 0, count, mode="constant")
        return ops.reshape_to(x, sizes if allowzero else np.where(sizes == 0, part(own, 0, count), sizes))
    wanted = integers(sizes, "the shape")
    for axis, size in enumerate([] if allowzero else wanted):
        if same(size, 0):
            wanted[axis] = ops.dim(x, axis=axis)
        # A size that is computed from shapes is meant as it is, even when an empty array makes it zero.
        elif isinstance(size, Tracer) and not is_nonnegative(size) and axis < x.ndim:
            wanted[axis] = np.where(size == 0, x.shape[axis], size)
    result = ops.reshape(x, *wanted)
    # With its size spelt out, -1 also works on an empty batch.
    found = Value(type_of(result)).shape
    spelt = [own if same(size, -1) and isinstance(own, int) else size for size, own in zip(wanted, found)]
    return result if all(a is b for a, b in zip(spelt, wanted)) else ops.reshape(x, *spelt)


@converts("Flatten")
def flatten(x: Any, *, axis: int = 1) -> Any:
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    return ops.reshape(x, product(x.shape[:axis]), product(x.shape[axis:]))


@converts("Squeeze")
def squeeze(x: Any, given: Any = None, *, axes: Any = None) -> Any:
    axes = axes if given is None else given
    if axes is not None and is_constant(axes) and np.size(axes):
        return ops.squeeze(x, axes=tuple(dict.fromkeys(integers(axes, "the axes"))))
    if axes is not None and not is_empty(axes):
        return with_axes(axes, x.ndim, lambda axes: ops.squeeze(x, axes=axes))
    return squeezed(x)


@converts("Unsqueeze")
def unsqueeze(x: Any, given: Any = None, *, axes: Any = None) -> Any:
    new = integers(axes if given is None else given, "the axes")
    if is_constant(*new):
        return ops.expand_dims(x, axes=tuple(new))
    return with_axes(given, x.ndim + len(new), lambda axes: ops.expand_dims(x, axes=axes))


@converts("Transpose")
def transpose(x: Any, *, perm: tuple[int, ...] | None = None) -> Any:
    return transposed(x, tuple(range(x.ndim))[::-1] if perm is None else perm)


@converts("Expand")
def expand(x: Any, sizes: Any) -> Any:
    if not length_is_known(sizes):
        return ops.where(constant_of_shape(sizes, value=np.array(True)), x, x)
    wanted = integers(sizes, "the shape")
    rank = max(x.ndim, len(wanted))
    pairs = zip([1] * (rank - x.ndim) + list(x.shape), [1] * (rank - len(wanted)) + wanted)
    return ops.broadcast_to(x, *(_broadcast(own, size) for own, size in pairs))


def _broadcast(own: Any, wanted: Any) -> Any:
    if is_constant(wanted):
        return own if wanted == 1 else wanted
    if is_constant(own):
        return wanted if own == 1 else own
    if same(own, wanted) or not is_nonnegative(wanted):
        return np.where(wanted == 1, own, wanted)
    # Read from a shape, it is known before any data is. So a decoder's layers stay in one run of native code.
    return ops.dim(ops.broadcast_to(False, own) | ops.broadcast_to(False, wanted), axis=0)


@converts("Tile", since=6)
def tile(x: Any, repeats: Any) -> Any:
    counts = integers(ops.ensure_shape(repeats, x.ndim), "the repeats")
    for axis, count in enumerate(counts):
        if not same(count, 1):
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = ops.broadcast_to(ops.expand_dims(x, axes=(axis,)), *before, count, size, *after)
            x = ops.reshape(copies, *before, count * size, *after)
    return x


@converts("DepthToSpace")
def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    return moved(
        layers.depth_to_space(moved(x, 1, -1), blocksize, chosen(_BLOCK_ORDERS, mode, "mode")), -1, 1
    )


@converts("SpaceToDepth")
def space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    return moved(
        layers.space_to_depth(moved(x, 1, -1), blocksize, chosen(_BLOCK_ORDERS, mode, "mode")), -1, 1
    )


@converts("Trilu")
def triangle(x: Any, k: Any = 0, *, upper: int = 1) -> Any:
    offset = indices_along(x, -1) - indices_along(x, -2)
    kept = offset >= scalar(k) if upper else offset <= scalar(k)
    return ops.where(kept, x, zero(x.dtype))
