"""Sums, extremes and means."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_tuple, astype, implements


def _axes(axis: Any) -> tuple[int, ...] | None:
    return None if axis is None else tuple(map(int, as_tuple(axis)))


def _accumulation(op: ops.OpDef) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        dtype = np.zeros(0, x.dtype).sum(dtype=dtype).dtype
        return op(astype(x, dtype), axes=_axes(axis), keepdims=bool(keepdims))

    return reduce


def _selection(op: ops.OpDef, dtype: Any = None) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return op(astype(x, dtype or x.dtype), axes=_axes(axis), keepdims=bool(keepdims))

    return reduce


total = implements(np.sum, method="sum")(_accumulation(ops.reduce_sum))
implements(np.prod, method="prod")(_accumulation(ops.reduce_prod))
implements(np.max, method="max")(_selection(ops.reduce_max))
implements(np.min, method="min")(_selection(ops.reduce_min))
implements(np.all, method="all")(_selection(ops.reduce_all, bool))
implements(np.any, method="any")(_selection(ops.reduce_any, bool))


@implements(np.mean, method="mean")
def mean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = np.ones(1, x.dtype).mean().dtype
    wide = np.promote_types(dtype, np.float32)
    count: Any = 1
    for at in range(x.ndim) if axis is None else as_tuple(axis):
        count = count * x.shape[at]
    return astype(total(x, axis, wide, keepdims=keepdims) / count, dtype)
