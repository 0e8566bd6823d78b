"""Ops that make arrays, read their sizes, or rearrange them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.layers import flipped
from asyncflow.importers.common.operands import cast, integer, same
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.mlir_syntax.attributes import Opaque
from asyncflow.importers.stablehlo.registry import converts
from asyncflow.importers.stablehlo.values import Value, has_shape, sizes_in, transposed, with_axes
from asyncflow.ir import DType
from asyncflow.ir.dtypes import is_float


@converts("constant", "arith.constant", "chlo.constant")
def constant(*, value: Any, dtype: DType) -> Value:
    if isinstance(value, Opaque):
        raise Unsupported(
            "the text leaves this constant's elements out; print the module without eliding any"
        )
    array = np.asarray(value, dtype)
    is_repeated = array.size > 1 and not any(array.strides)
    return Value(array.flat[0], array.shape) if is_repeated else Value(array)


@converts("iota")
def iota(*, iota_dimension: int, shape: tuple[Any, ...], dtype: DType) -> Value:
    return Value(cast(positions(shape[iota_dimension], iota_dimension, len(shape)), dtype), shape)


@converts("dynamic_iota", takes="values")
def dynamic_iota(sizes: Value, *, iota_dimension: int, dtype: DType) -> Value:
    return iota(iota_dimension=iota_dimension, shape=sizes_in(sizes), dtype=dtype)


@converts("get_dimension_size", takes="values")
def dimension_size(x: Value, *, dimension: int, dtype: DType) -> Any:
    return cast(x.shape[dimension], dtype)


@converts("set_dimension_size")
def set_dimension_size(x: Any, size: Any, *, dimension: int) -> Any:
    return ops.slice_axis(x, 0, integer(size), axis=dimension, step=1)


@converts("broadcast_in_dim", takes="values")
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Sequence[int], shape: tuple[Any, ...]) -> Value:
    if not shape:
        return x
    if not x.compact.ndim:
        return Value(x.compact, shape)
    ordered = transposed(x.aligned, sorted(range(x.ndim), key=broadcast_dimensions.__getitem__))
    first = min(broadcast_dimensions)
    added = [axis - first for axis in range(first, len(shape)) if axis not in broadcast_dimensions]
    return Value(with_axes(ordered, added), shape)


@converts("dynamic_broadcast_in_dim", takes="values")
def dynamic_broadcast_in_dim(x: Value, sizes: Value, *, broadcast_dimensions: Sequence[int]) -> Value:
    return broadcast_in_dim(x, broadcast_dimensions=broadcast_dimensions, shape=sizes_in(sizes))


@converts("broadcast", takes="values")
def broadcast_leading(x: Value, *, broadcast_sizes: Sequence[int]) -> Value:
    return Value(x.compact, (*broadcast_sizes, *x.shape))


@converts("reshape", takes="values")
def reshape(x: Value, *, shape: tuple[Any, ...]) -> Any:
    return x if has_shape(x, shape) else ops.reshape(x.array, *shape)


@converts("dynamic_reshape", takes="values")
def dynamic_reshape(x: Value, sizes: Value) -> Any:
    return reshape(x, shape=sizes_in(sizes))


@converts("transpose")
def transpose(x: Any, *, permutation: Sequence[int]) -> Any:
    return transposed(x, permutation)


@converts("reverse")
def reverse(x: Any, *, dimensions: Sequence[int]) -> Any:
    if is_float(x.dtype):
        # A convolution's gradient reverses its filters. Folded now, they would be stored twice.
        x = control.constant(x)
    for axis in dimensions:
        x = flipped(x, axis)
    return x


@converts("concatenate")
def concatenate(*parts: Any, dimension: int) -> Any:
    filled = [part for part in parts if not same(part.shape[dimension], 0)] or parts[:1]
    return ops.concatenate(*filled, axis=dimension) if len(filled) > 1 else filled[0]
