"""Ops that make arrays, read their sizes, or give the same elements another shape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncflow.ir import BOOL, INT64, STRING, Array, DType, Op, Size, TensorType, Value, dims, tensor
from asyncflow.ir.types import differ
from asyncflow.ops.registry import OpDef, Trait, define
from asyncflow.ops.rules import (
    axes_of,
    axis_of,
    broadcast_rows,
    contents,
    ints,
    moved_sizes,
    require,
    require_integers,
    rows_before_last,
    same_gradient,
    same_size,
    scalar_of,
    size_of,
)


def _free(op: Op) -> int:
    return 0


_define_reader = partial(define, cost=_free, traits=Trait.READS_SHAPE | Trait.SIMPLE)


def define_view(name: str, infer: Callable[..., Any], kernel: Callable[..., Any], **rules: Any) -> OpDef:
    usual = {"sizes": moved_sizes(kernel), "traits": Trait.VIEW | Trait.SIMPLE}
    return define(name, infer, kernel, **usual | rules)


def _reshape_rows(op: Op, index: int, axis: int) -> int | None:
    """An axis stays the outermost part of the result axis that has as many elements before it."""
    before = dims.product(op.operands[0].shape[:axis])
    result = op.result.shape
    matches = [at for at, size in enumerate(result) if size != 1 and dims.product(result[:at]) == before]
    return matches[0] if matches and index == 0 else None


_RESHAPE = Trait.RESHAPE | Trait.VIEW | Trait.SIMPLE
_define_reshape = partial(define_view, rows=_reshape_rows, cost=_free, traits=_RESHAPE)


def _constant_type(*, value: Array) -> TensorType:
    return TensorType(value.shape, value.dtype)


constant = define("constant", _constant_type, lambda *, value: value, cost=_free)


def _dim_type(x: Value, *, axis: int) -> TensorType:
    if x.ranked:
        axis_of(axis, x.ndim)
    return TensorType((), INT64)


dim = _define_reader(
    "dim",
    _dim_type,
    lambda x, *, axis: np.int64(x.shape[axis]),
    sizes=lambda x, *, axis: np.array(x.shape[axis], object) if x.ranked else None,
)

shape = _define_reader(
    "shape",
    lambda x: tensor([x.ndim if x.ranked else None], INT64),
    lambda x: np.array(x.shape, np.int64),
    sizes=lambda x: np.array(x.shape, object),
)


def _iota_type(count: Value) -> TensorType:
    size = scalar_of(count)
    return tensor([None if size is None else dims.relu(size)], INT64)


# 0, 1, ... up to `count`; empty if that is negative.
iota = define(
    "iota", _iota_type, lambda count: np.arange(int(count), dtype=np.int64), traits=Trait.SIMPLE, first_size=0
)


def _ensure_shape_type(x: Value, *sizes: Value) -> TensorType:
    actual = x.shape if x.ranked else tuple(dims.symbol() for _ in sizes)
    require(len(actual) == len(sizes), f"expected rank {len(sizes)}, got {x.type}")
    wanted = [scalar_of(size) for size in sizes]
    return tensor(
        (
            same_size(want, have) if want is not None and dims.is_nonnegative(want) else have
            for want, have in zip(wanted, actual)
        ),
        x.dtype,
    )


def _ensure_shape(x: Array, *sizes: Array) -> Array:
    wanted = ints(sizes)
    if len(wanted) != x.ndim or any(want >= 0 and want != have for want, have in zip(wanted, x.shape)):
        shown = ", ".join("?" if want < 0 else str(want) for want in wanted)
        raise ValueError(f"expected shape ({shown}), got {x.shape}")
    return x


# `x`, checked to have these sizes. A negative size allows any.
ensure_shape = _define_reshape(
    "ensure_shape",
    _ensure_shape_type,
    _ensure_shape,
    sizes=lambda x, *sizes: x.sizes,
    rows=lambda op, index, axis: axis,
    gradient=same_gradient,
    traits=_RESHAPE | Trait.ALIAS,
    first_size=1,
)


def _reshaped(x: Value, wanted: list[Size | None]) -> TensorType:
    require(wanted.count(-1) <= 1, "only one size can be -1")
    require(all(size >= -1 for size in wanted if isinstance(size, int)), f"{wanted} has a negative size")
    # A size that might turn out to be -1 says nothing about the result.
    sizes = [size if size is not None and dims.is_nonnegative(size) else None for size in wanted]
    if x.ranked:
        spare, given = list(x.shape), []
        for size in sizes:
            if size in spare and size != 0:
                spare.remove(size)
            elif size is not None:
                given.append(size)
        have, taken = dims.product(spare), dims.product(given)
        # Beside a zero, -1 is an error, but any other size fits.
        determined = -1 in wanted or all(size is None or dims.is_nonnegative(size - 1) for size in sizes)
        if sizes.count(None) == 1 and taken != 0 and determined:
            sizes[sizes.index(None)] = dims.quotient(have, taken)
        if None not in sizes:
            total = dims.product(size for size in sizes if size is not None)
            require(not differ(total, dims.product(x.shape)), f"can't reshape {x.shape} into {tuple(wanted)}")
    return tensor(sizes, x.dtype)


def _reshape(x: Array, *sizes: Any) -> Array:
    wanted = ints(sizes)
    require(min(wanted, default=0) >= -1, f"shape {wanted} has a negative size")
    return np.asarray(x).reshape(wanted)


def _reshape_gradient(g: Any, result: Any, x: Any, *sizes: Any) -> Any:
    return reshape_to(g, shape(x)) if x.type.shape is None else reshape(g, *x.shape)


# One size may be -1.
reshape = _define_reshape(
    "reshape",
    lambda x, *sizes: _reshaped(x, [scalar_of(size) for size in sizes]),
    _reshape,
    gradient=_reshape_gradient,
    first_size=1,
)


def _reshape_to_type(x: Value, sizes: Value) -> TensorType:
    require_integers(sizes)
    require(not sizes.ranked or sizes.ndim == 1, f"a shape must be a vector, not {sizes.type}")
    known = contents(sizes)
    return TensorType(None, x.dtype) if known is None else _reshaped(x, known.tolist())


# `reshape` with the sizes in one vector, for when even their number is known only at run time.
reshape_to = _define_reshape(
    "reshape_to",
    _reshape_to_type,
    lambda x, sizes: _reshape(x, *sizes),
    sizes=None,
    gradient=_reshape_gradient,
    first_size=1,
)


def _expand_dims_type(x: Value, *, axes: tuple[int, ...]) -> TensorType:
    if not x.ranked:
        return x.tensor
    rank = x.ndim + len(axes)
    new, old = axes_of(axes, rank), iter(x.shape)
    return tensor([1 if axis in new else next(old) for axis in range(rank)], x.dtype)


expand_dims = _define_reshape(
    "expand_dims",
    _expand_dims_type,
    lambda x, *, axes: np.expand_dims(x, axes),
    gradient=lambda g, result, x, *, axes: squeeze(g, axes=axes),
)


def _squeeze_type(x: Value, *, axes: tuple[int, ...]) -> TensorType:
    if not x.ranked:
        return x.tensor
    gone = axes_of(axes, x.ndim)
    for axis in gone:
        require(not differ(x.shape[axis], 1), f"axis {axis} of {x.type} doesn't have size 1")
    return tensor([size for axis, size in enumerate(x.shape) if axis not in gone], x.dtype)


squeeze: OpDef = _define_reshape(
    "squeeze",
    _squeeze_type,
    lambda x, *, axes: np.squeeze(x, axes),
    gradient=lambda g, result, x, *, axes: expand_dims(g, axes=axes),
)


def _transpose_type(x: Value, *, axes: tuple[int, ...]) -> TensorType:
    require(sorted(axes) == list(range(len(axes))), f"{axes} is not a permutation")
    if not x.ranked:
        return tensor([None] * len(axes), x.dtype)
    require(len(axes) == x.ndim, f"axes {axes} don't fit {x.type}")
    return tensor([x.shape[axis] for axis in axes], x.dtype)


transpose: OpDef = define_view(
    "transpose",
    _transpose_type,
    lambda x, *, axes: x.transpose(axes),
    rows=lambda op, index, axis: op.attributes["axes"].index(axis),
    gradient=lambda g, result, x, *, axes: transpose(g, axes=tuple(map(axes.index, range(len(axes))))),
)


def _broadcast_to_type(x: Value, *sizes: Value) -> TensorType:
    wanted = [size_of(size) for size in sizes]
    if x.ranked:
        fits = x.ndim <= len(wanted) and not any(
            differ(have, 1) and differ(have, want) for have, want in zip(x.shape[::-1], wanted[::-1])
        )
        require(fits, f"can't broadcast {x.shape} to {tuple(wanted)}")
    return tensor(wanted, x.dtype)


broadcast_to = define_view(
    "broadcast_to",
    _broadcast_to_type,
    lambda x, *sizes: np.broadcast_to(x, ints(sizes)),
    rows=broadcast_rows,
    gradient=same_gradient,
    first_size=1,
)


def _view_type(x: Value, *, dtype: DType) -> TensorType:
    require(not {STRING, BOOL} & {x.dtype, dtype} and x.ndim > 0, f"can't view {x.type} as {dtype}")
    return tensor([*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize], dtype)


# The bytes along the last axis as elements of another width, little-endian.
view_as = define(
    "view_as", _view_type, lambda x, *, dtype: np.ascontiguousarray(x).view(dtype), rows=rows_before_last
)
