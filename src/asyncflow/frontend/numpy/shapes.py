"""Making, reshaping and joining arrays."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_tuple, astype, implements, promoted
from asyncflow.frontend.tracer import as_operand

implements(np.ndim)(lambda x: x.ndim)
implements(np.shape)(lambda x: x.shape)


@implements(np.reshape)
def reshape(x: Any, shape: Any) -> Any:
    return ops.reshape(x, *as_tuple(shape))


implements(method="reshape")(lambda x, *shape: reshape(x, shape[0] if len(shape) == 1 else shape))
implements(np.ravel, method="ravel")(lambda x: reshape(x, -1))


@implements(np.transpose)
def transpose(x: Any, axes: Any = None) -> Any:
    axes = range(x.ndim)[::-1] if axes is None else axes
    return ops.transpose(x, axes=tuple(normalize_axis_index(axis, len(axes)) for axis in axes))


implements(method="transpose")(lambda x, *axes: transpose(x, axes[0] if len(axes) == 1 else axes or None))


@implements(np.moveaxis)
def moveaxis(x: Any, source: Any, destination: Any) -> Any:
    return transpose(x, np.moveaxis(np.empty(range(x.ndim)), source, destination).shape)


@implements(np.swapaxes, method="swapaxes")
def swapaxes(x: Any, axis1: int, axis2: int) -> Any:
    return transpose(x, np.swapaxes(np.empty(range(x.ndim)), axis1, axis2).shape)


@implements(np.expand_dims)
def expand_dims(x: Any, axis: Any) -> Any:
    return ops.expand_dims(x, axes=tuple(map(int, as_tuple(axis))))


@implements(np.squeeze, method="squeeze")
def squeeze(x: Any, axis: Any = None) -> Any:
    axes = [at for at, size in enumerate(x.shape) if int(size) == 1] if axis is None else as_tuple(axis)
    return ops.squeeze(x, axes=tuple(map(int, axes)))


@implements(np.broadcast_to)
def broadcast_to(x: Any, shape: Any) -> Any:
    return ops.broadcast_to(x, *as_tuple(shape))


@implements(np.concatenate)
def concatenate(parts: Any, axis: int = 0) -> Any:
    return ops.concatenate(*promoted(*map(as_operand, parts)), axis=int(axis))


@implements(np.stack)
def stack(parts: Any, axis: int = 0) -> Any:
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@implements(np.full_like)
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    return broadcast_to(astype(fill_value, x.dtype if dtype is None else dtype), x.shape)


implements(np.zeros_like)(lambda x, dtype=None: full_like(x, 0, dtype))
implements(np.ones_like)(lambda x, dtype=None: full_like(x, 1, dtype))
