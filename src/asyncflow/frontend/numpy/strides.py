"""`x.strides` and `as_strided`, as they are used to cut windows."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_number, as_tuple, check, hook, implements, product
from asyncflow.frontend.numpy.shapes import on_axis
from asyncflow.frontend.trace.aliasing import layout_of, view_of
from asyncflow.frontend.trace.locations import NeedsLooks, trace_error
from asyncflow.frontend.trace.tracer import Layout, Tracer


@hook("strides")
def strides_of(x: Tracer) -> tuple[Any, ...]:
    if x.array is not None:
        return x.array.strides
    if layout_of(x) is not Layout.CONTIGUOUS:
        raise trace_error(
            "the strides of this array aren't known. Take a .copy() first, or use sliding_window_view",
            NeedsLooks,
        )
    return tuple(product((x.itemsize, *x.shape[axis + 1 :])) for axis in range(x.ndim))


@implements(as_strided, memory="view")
def strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Any:
    own = strides_of(x) if isinstance(x, Tracer) else x.strides
    if layout_of(x) is not Layout.CONTIGUOUS or shape is None or strides is None:
        raise ValueError(f"give a shape and strides, and an array in C order (its strides are {own})")
    sizes, steps = as_tuple(shape), [as_number(step) for step in as_tuple(strides)]
    positions: Any = np.int64(0)
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        check((step % x.itemsize == 0) & (step >= 0), "a stride must be a whole number of elements")
        positions = positions + on_axis(ops.iota(size) * (step // x.itemsize), axis, len(sizes))
    return view_of(
        x,
        lambda parent: ops.take(ops.reshape(parent, -1), positions, axis=0),
        "the result of as_strided is read-only",
        Layout.UNKNOWN,
    )
