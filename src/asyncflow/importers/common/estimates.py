"""What it would take to compute an op on constants, before it is computed."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from asyncflow import ops
from asyncflow.ir import Array, Op, TensorType

# What Python takes for a string, beside its text.
_STRING_BYTES = 64
_INDEX_BYTES = 8


def bytes_for(op: Op) -> int:
    """The bytes that an op writes or, if they are more, its arithmetic steps. An unknown size counts as 1."""
    definition = ops.definition_of(op)
    arrays = [value.constant for value in op.operands if value.constant is not None]
    if ops.Trait.RESHAPE in definition.traits:
        return 0
    if definition is ops.UFUNCS[np.add]:
        return broadcast_bytes(arrays)  # Of the predictable ops, only this makes strings longer.
    if definition is ops.argwhere:
        return _INDEX_BYTES * arrays[0].ndim * arrays[0].size
    written = sum(_bytes_of(value.type) for value in op.results if isinstance(value.type, TensorType))
    if definition is ops.scatter:
        x, _, *indices = arrays
        return written + _INDEX_BYTES * broadcast_size(indices) * max(math.prod(x.shape[len(indices) :]), 1)
    work = definition.cost(op) if definition.cost else sum(array.size for array in arrays)
    return max(written, work) if isinstance(work, int) else written


def broadcast_size(arrays: Sequence[Array]) -> int:
    """Unlike NumPy's, this has no upper limit."""
    columns = zip_longest(*(array.shape[::-1] for array in arrays), fillvalue=1)
    return math.prod(min(sizes) and max(sizes) for sizes in columns)


def broadcast_bytes(arrays: Sequence[Array]) -> int:
    """The most that an elementwise function of these writes."""
    longest = [max(map(len, array.flat), default=0) for array in arrays if array.dtype.hasobject]
    each = _STRING_BYTES + sum(longest) if longest else max(array.itemsize for array in arrays)
    return broadcast_size(arrays) * each


def _bytes_of(type: TensorType) -> int:
    count = math.prod(size for size in type.shape or () if isinstance(size, int))
    return count * (_STRING_BYTES if type.dtype.hasobject else type.dtype.itemsize)
