"""NumPy's conveniences that take a Python function, or are subscripted instead of called."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.numpy.calls import call
from asyncflow.frontend.numpy.creation import arange, linspace, meshgrid
from asyncflow.frontend.numpy.dispatch import (
    as_strong,
    as_tuple,
    astype,
    axis_in,
    implements,
    product,
    promoted,
)
from asyncflow.frontend.numpy.joining import column_stack, concatenate, stack
from asyncflow.frontend.numpy.shapes import broadcast_arrays, flat, moveaxis, with_rank
from asyncflow.frontend.trace.tracer import as_operand, is_weak, weakened


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    arr = as_operand(arr)
    axis = axis_in(arr, axis)
    *others, length = moveaxis(arr, axis, -1).shape
    vectors = ops.reshape(moveaxis(arr, axis, -1), product(others), length)
    rows = control.map_rows(lambda vector: as_strong(func1d(vector, *args, **kwargs)), vectors)
    result = ops.reshape(rows, *others, *rows.shape[1:])
    return moveaxis(result, range(len(others), result.ndim), range(axis, axis + rows.ndim - 1))


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Any:
    a = as_operand(a)
    for axis in as_tuple(axes):
        axis = axis_in(a, axis)
        result = as_strong(func(a, axis))
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a


def vectorized(native: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The traced form of an `np.vectorize`, whose function gets Python numbers."""

    def traced(*args: Any) -> Any:
        if native.signature or native.excluded:
            raise TypeError("signature= and excluded= can't be traced; use af.map")
        arrays = broadcast_arrays(*args)
        wide = [flat(astype(x, type(x.dtype.type(0).item()))) for x in arrays]
        rows = control.map_rows(lambda numbers: function(*map(weakened, numbers)), wide)
        columns = rows if isinstance(rows, tuple) else (rows,)
        results = [
            ops.reshape(astype(column, dtype), *arrays[0].shape)
            for column, dtype in zip(columns, native.otypes or [column.dtype for column in columns])
        ]
        return tuple(results) if isinstance(rows, tuple) else results[0]

    return lambda *args, **kwargs: call("np.vectorize", native, traced, "new", args, kwargs)


def _range(item: Any) -> Any:
    """A slice as the numbers that it runs through. An imaginary step is a count."""
    if not isinstance(item, slice):
        if isinstance(item, str):
            raise TypeError(f"the directive '{item}' can't be traced; use np.concatenate")
        return item if is_weak(item) else as_operand(item)
    if isinstance(item.step, complex):
        return linspace(item.start or 0, item.stop, int(abs(item.step)))
    return arange(item.start, item.stop, item.step)


def _grid(items: Any, sparse: bool) -> Any:
    if not isinstance(items, tuple):
        return _range(items)
    grids = meshgrid(*promoted(*map(_range, items)), sparse=sparse, indexing="ij")
    return grids if sparse else stack(grids)


def _parts(items: Any) -> list[Any]:
    return promoted(*map(_range, items if isinstance(items, tuple) else (items,)))


SUBSCRIPTED: dict[str, Callable[[Any], Any]] = {
    "r_": lambda items: concatenate([with_rank(part, 1) for part in _parts(items)]),
    "c_": lambda items: column_stack(_parts(items)),
    "mgrid": lambda items: _grid(items, sparse=False),
    "ogrid": lambda items: _grid(items, sparse=True),
}


class Subscripted:
    """`np.r_` and its kin."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, items: Any) -> Any:
        native = getattr(np, self._name).__getitem__
        return call(f"np.{self._name}", native, SUBSCRIPTED[self._name], "new", (items,), {})
