"""Gather and scatter.

Each index vector is the corner of a window in the operand. Both ops move the axes along which the windows
differ or fall short to the front, where they become NumPy's integer indexing: an index array for each such
axis, shaped `[*batch, *window]`. The axes that every window spans stay whole, at the end.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.arrays import positions
from asyncflow.importers.common.operands import cast, is_constant, product, same, zero
from asyncflow.importers.stablehlo.conversion import Region
from asyncflow.importers.stablehlo.converters.slicing import as_index, clamped
from asyncflow.importers.stablehlo.idioms import is_within
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.importers.stablehlo.registry import converts, dtype_of
from asyncflow.importers.stablehlo.values import (
    Value,
    broadcast,
    equal_sizes,
    repeated,
    restored,
    sizes_in,
    transposed,
    with_axes,
)

Axes = Sequence[int]

_COMBINED = {name: name for name in ("add", "multiply", "minimum", "maximum")}
_COMBINED_BOOLEANS = {"or": "maximum", "and": "minimum"}


class _Windows:
    """`batching` pairs axes of the operand with those of the indices that they go along with."""

    def __init__(
        self,
        shape: Sequence[Any],
        sizes: Sequence[Any],
        indices: Value,
        vector_axis: int,
        index_map: Axes,
        collapsed: Axes,
        batching: dict[int, int],
    ) -> None:
        self.shape, self.sizes = shape, sizes
        self.batch = [size for axis, size in enumerate(indices.shape) if axis != vector_axis]
        self._vector_axis = vector_axis
        self._starts = dict(zip(index_map, _components(indices, vector_axis, len(index_map))))
        self._batching = {axis: own - (own > vector_axis) for axis, own in batching.items()}
        kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batching)]
        whole = [axis for axis in kept if axis not in index_map and equal_sizes(sizes[axis], shape[axis])]
        self.picked = [axis for axis in range(len(shape)) if axis not in whole]
        self._partial = [axis for axis in kept if axis not in whole]
        self.operand_order = self.picked + whole
        self._window_order = [kept.index(axis) for axis in self._partial + whole]
        self._rank = len(self.batch) + len(self._partial)

    def order(self, window_axes: Axes) -> list[int]:
        """The transposition that lines a gather's result, or a scatter's updates, up with the indices."""
        rank = len(self.batch) + len(window_axes)
        batch_axes = [axis for axis in range(rank) if axis not in window_axes]
        return batch_axes + [window_axes[at] for at in self._window_order]

    def indices(self) -> tuple[list[Any], dict[int, Any]]:
        """For each picked axis, the indices with their starts clamped; and where those had no need of it."""
        arrays, fitting = [], {}
        for at, axis in enumerate(self.picked):
            index: Any = np.zeros((), np.int64)
            if axis in self._batching:
                index = positions(self.batch[self._batching[axis]], self._batching[axis], self._rank)
            elif axis in self._starts:
                given, last = self._starts[axis], self.shape[axis] - self.sizes[axis]
                index = as_index(given.array)
                index = (
                    ops.squeeze(index, axes=(self._vector_axis,)) if index.ndim > len(self.batch) else index
                )
                index = with_axes(index, range(len(self.batch), self._rank))
                if not is_within(given, last):
                    start = clamped(index, last)
                    index, fitting[at] = start, start == index
            if axis in self._partial:
                index = index + positions(
                    self.sizes[axis], len(self.batch) + self._partial.index(axis), self._rank
                )
            arrays.append(index)
        if not self._starts:
            # Nothing else would give them the batch's shape.
            whole = [*self.batch, *(self.sizes[axis] for axis in self._partial)]
            arrays = [broadcast(index, whole) for index in arrays or [np.zeros((), np.int64)]]
        return arrays, fitting

    def in_front(self, x: Any) -> Any:
        return transposed(x, self.operand_order) if self.picked else ops.expand_dims(x, axes=(0,))

    def back(self, x: Any) -> Any:
        return restored(x, self.operand_order) if self.picked else ops.squeeze(x, axes=(0,))


def _components(indices: Value, axis: int, count: int) -> list[Value]:
    """Each place of the index vectors. Those that were concatenated are given back as they were."""
    if count == 1:
        return [indices]
    origin = indices.origin
    is_joined = origin and origin.name == "concatenate" and origin.attributes["dimension"] == axis
    if is_joined and all(same(part.shape[axis], 1) for part in indices.operands):
        return list(indices.operands)
    return [Value(ops.take(indices.array, at, axis=axis)) for at in range(count)]


@converts("gather", "dynamic_gather", takes="values")
def gather(
    x: Value,
    indices: Value,
    dynamic_sizes: Value | None = None,
    *,
    slice_sizes: Sequence[int] = (),
    offset_dims: Axes = (),
    collapsed_slice_dims: Axes = (),
    operand_batching_dims: Axes = (),
    start_indices_batching_dims: Axes = (),
    start_index_map: Axes = (),
    index_vector_dim: int = 0,
) -> Any:
    sizes = slice_sizes if dynamic_sizes is None else sizes_in(dynamic_sizes)
    batching = dict(zip(operand_batching_dims, start_indices_batching_dims))
    windows = _Windows(
        x.shape, sizes, indices, index_vector_dim, start_index_map, collapsed_slice_dims, batching
    )
    table, (picks, _) = windows.in_front(x.array), windows.indices()
    taken = ops.take(table, picks[0], axis=0) if len(picks) == 1 else ops.gather(table, *picks)
    return restored(taken, windows.order(offset_dims))


@converts("scatter", takes="values")
def scatter(
    *operands: Value,
    regions: list[Region],
    operation: Operation,
    update_window_dims: Axes = (),
    inserted_window_dims: Axes = (),
    input_batching_dims: Axes = (),
    scatter_indices_batching_dims: Axes = (),
    scatter_dims_to_operand_dims: Axes = (),
    index_vector_dim: int = 0,
    unique_indices: bool = False,
) -> list[Any]:
    """As in XLA, a window that doesn't fit the operand is dropped whole."""
    count = len(operands) // 2
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dtypes, shape = list(map(dtype_of, operation.result_types)), inputs[0].shape
    if any(same(size, 0) for size in (*shape, *updates[0].shape)):
        return [cast(x.array, dtype) for x, dtype in zip(inputs, dtypes)]
    lengths = (updates[0].shape[axis] for axis in update_window_dims)
    gone = (*inserted_window_dims, *input_batching_dims)
    if len(update_window_dims) + len(gone) != len(shape):
        raise ValueError(f"its window, inserted and batching axes aren't the operand's {len(shape)} axes")
    sizes = [1 if axis in gone else next(lengths) for axis in range(len(shape))]
    batching = dict(zip(input_batching_dims, scatter_indices_batching_dims))
    windows = _Windows(
        shape, sizes, indices, index_vector_dim, scatter_dims_to_operand_dims, inserted_window_dims, batching
    )
    order = windows.order(update_window_dims)
    results = scattered(
        [windows.in_front(cast(x.array, dtype)) for x, dtype in zip(inputs, dtypes)],
        [transposed(cast(update.array, dtype), order) for update, dtype in zip(updates, dtypes)],
        *windows.indices(),
        regions[0],
        unique_indices,
    )
    return list(map(windows.back, results))


def scattered(
    inputs: list[Any],
    updates: list[Any],
    indices: list[Any],
    fitting: dict[int, Any],
    combine: Region,
    is_unique: bool = False,
) -> list[Any]:
    """`fitting` says, for some of the indexed axes, which updates count. The others go to a spare row."""
    fitting = {axis: fits for axis, fits in fitting.items() if not (is_constant(fits) and np.all(fits))}
    if not fitting:
        return _combined(inputs, updates, indices, combine, is_unique)
    (axis, fits), *others = fitting.items()
    for _, also in others:
        fits = fits & also
    size, widths = inputs[0].shape[axis], [0] * (2 * inputs[0].ndim)
    widths[2 * axis + 1] = 1
    padded = [ops.pad(x, zero(x.dtype), *widths, mode="constant") for x in inputs]
    indices = [np.where(fits, index, size) if at == axis else index for at, index in enumerate(indices)]
    results = _combined(padded, updates, indices, combine, is_unique)
    return [ops.slice_axis(x, 0, size, axis=axis, step=1) for x in results]


def _combined(
    inputs: list[Any], updates: list[Any], indices: list[Any], combine: Region, is_unique: bool
) -> list[Any]:
    block, name = combine.block, combine.lone_op or ""
    if block.returned == block.arguments[len(inputs) :]:
        return [ops.scatter(x, update, *indices, combine="set") for x, update in zip(inputs, updates)]
    known = _COMBINED | _COMBINED_BOOLEANS if inputs[0].dtype.kind == "b" else _COMBINED
    if name == "subtract":
        return [ops.scatter(inputs[0], -updates[0], *indices, combine="add")]
    if name in known:
        return [ops.scatter(inputs[0], updates[0], *indices, combine=known[name])]

    def applied(arrays: Sequence[Any], given: Sequence[Any], places: Sequence[Any]) -> list[Any]:
        fresh = combine.on_elements(*(ops.gather(x, *places) for x in arrays), *given)
        return [ops.scatter(x, update, *places, combine="set") for x, update in zip(arrays, fresh)]

    if is_unique:
        return applied(inputs, updates, indices)
    # Updates of one place must see each other, so they take turns.
    rank = updates[0].ndim - (inputs[0].ndim - len(indices))
    picks, count = updates[0].shape[:rank], product(updates[0].shape[:rank])
    rows = [ops.reshape(update, count, *update.shape[rank:]) for update in updates]
    places = [ops.reshape(broadcast(index, picks), count) for index in indices]

    def step(at: Any, *arrays: Any) -> list[Any]:
        return applied(arrays, *([ops.take(x, at, axis=0) for x in group] for group in (rows, places)))

    return repeated(count, step, *inputs)
