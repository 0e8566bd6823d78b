"""Reading elements by index."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import implements
from asyncflow.frontend.tracer import as_operand
from asyncflow.frontend.tracing import trace_error
from asyncflow.ops.indexing import BEFORE_START, END


@implements(method="__getitem__")
def getitem(x: Any, key: Any) -> Any:
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in items)
    arrays = [item for item in items if not (item is None or item is ... or isinstance(item, slice))]
    if len(arrays) > 1 and any(as_operand(item).ndim for item in arrays):
        raise trace_error("this index can't be traced")
    axis = 0
    for item in items:
        if item is ...:
            axis += x.ndim - axis - used
        elif item is None:
            x, axis = ops.expand_dims(x, axes=(axis,)), axis + 1
        elif isinstance(item, slice):
            x, axis, used = _sliced(x, item, axis), axis + 1, used - 1
        else:
            x, axis, used = ops.take(x, item, axis=axis), axis + as_operand(item).ndim, used - 1
    return x


def _sliced(x: Any, item: slice, axis: int) -> Any:
    step = 1 if item.step is None else int(item.step)
    if item.start is None and item.stop is None and step == 1:
        return x
    start, stop = (0, END) if step > 0 else (END, BEFORE_START)
    start, stop = start if item.start is None else item.start, stop if item.stop is None else item.stop
    return ops.slice_axis(x, start, stop, axis=axis, step=step)


@implements(np.take, method="take")
def take(x: Any, indices: Any, axis: int | None = None) -> Any:
    return ops.take(np.ravel(x) if axis is None else x, indices, axis=int(axis or 0))
