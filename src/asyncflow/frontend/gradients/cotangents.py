"""Arithmetic on cotangents. Each has the dtype and, at run time, the shape of its value."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.control import constant
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.ir import SequenceType, TensorType
from asyncflow.ops.arrays import reductions
from asyncflow.ops.flow import sequences


def zeros(value: Any) -> Any:
    type = type_of(value)
    if isinstance(type, TensorType) and type.shape is not None:
        return ops.broadcast_to(np.zeros((), type.dtype), *value.shape)
    return sequences.zeros_like(value)


def or_zeros(cotangent: Any, value: Any) -> Any:
    return zeros(value) if cotangent is None else cotangent


def added(a: Any, b: Any) -> Any:
    """The sum of two cotangents of one value, where None is zero."""
    if a is None or b is None:
        return b if a is None else a
    return sequences.sequence_add(a, b) if isinstance(type_of(a), SequenceType) else ops.UFUNCS[np.add](a, b)


def fitted(cotangent: Any, value: Any) -> Any:
    """What a rule returned, with the broadcasting and the conversion of `value` undone."""
    wanted = type_of(value)
    if not isinstance(wanted, TensorType):
        return cotangent
    cotangent = constant(cotangent)
    if wanted.shape is not None and cotangent.type.shape is not None:
        extra = cotangent.ndim - len(wanted.shape)
        if extra > 0:
            cotangent = ops.reduce_sum(cotangent, axes=tuple(range(extra)), keepdims=False)
        sizes = enumerate(zip(wanted.shape, cotangent.type.shape))
        stretched = tuple(axis for axis, (want, have) in sizes if want == 1 and have != 1)
        if stretched and extra >= 0:
            cotangent = ops.reduce_sum(cotangent, axes=stretched, keepdims=True)
    if wanted.shape is None or cotangent.type.shape != wanted.shape:
        cotangent = reductions.sum_to(cotangent, _shape_of(value))
    return cotangent if cotangent.dtype == wanted.dtype else ops.cast(cotangent, dtype=wanted.dtype)


def _shape_of(value: Any) -> Any:
    """From the sizes where they are known, so that the array itself need not be kept."""
    type = type_of(value)
    if not isinstance(type, TensorType) or not type.shape:
        return ops.shape(value)
    return ops.concatenate(*(ops.reshape(size, 1) for size in value.shape), axis=0)
