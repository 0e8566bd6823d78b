"""Buffers, and strided views of them. Reshapes, slices, transposes and broadcasts only make new views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from asyncflow.ir import Array, Dim, DType, Shape, Size, dims

# Axes that have been merged as far as their strides allow: (size, stride), outermost first.
Runs: TypeAlias = tuple[tuple[Size, Size], ...]


@dataclass(eq=False, slots=True)
class Buffer:
    """Elements in a row. One that is made and used within a single kernel never gets any memory."""

    dtype: DType
    count: Size
    constant: Array | None = None


class View(NamedTuple):
    """Without a buffer, each element is its own offset: that is how sizes and ranges become data."""

    buffer: Buffer | None
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0

    @property
    def count(self) -> Size:  # type: ignore[override]
        return count_of(self.shape)

    @property
    def memory(self) -> Buffer:
        """The buffer of a view that is known to have one."""
        assert self.buffer is not None
        return self.buffer

    @property
    def runs(self) -> Runs:
        return runs_of(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        return all(stride == 1 for _, stride in self.runs) and len(self.runs) < 2

    @property
    def is_whole(self) -> bool:
        """Whether this is all of its buffer, in order."""
        fits = self.buffer is not None and self.count == self.buffer.count and self.dtype == self.buffer.dtype
        return fits and self.offset == 0 and self.is_contiguous

    @property
    def is_fixed(self) -> bool:
        """Whether all its elements are known now."""
        is_constant = self.buffer is not None and self.buffer.constant is not None
        sizes = [size for size, stride in zip(self.shape, self.strides) if stride != 0]
        return is_constant and not any(isinstance(size, Dim) for size in (*sizes, *self.strides, self.offset))

    @property
    def is_finite(self) -> bool:
        """Whether it is known to hold no NaN or infinity."""
        known = None if self.buffer is None else self.buffer.constant
        return self.dtype.kind != "f" or (known is not None and bool(np.isfinite(known).all()))

    def elements(self) -> Array:
        """Those of a fixed view. An axis along which it repeats for a run-time size has size 1."""
        assert self.is_fixed
        shape = [1 if isinstance(size, Dim) else size for size in self.shape]
        start, *strides = np.array([self.offset, *self.strides], np.int64) * self.dtype.itemsize
        return np.ndarray(shape, self.dtype, self.memory.constant, start, strides)

    def once(self, rank: int) -> View:
        """Without the repeats along its first `rank` axes."""
        sizes = (1 if stride == 0 else size for size, stride in zip(self.shape[:rank], self.strides))
        return self.laid_out((*sizes, *self.shape[rank:]), self.strides)

    def laid_out(self, shape: Sequence[Size], strides: Sequence[Size]) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def axes(self, order: Sequence[int]) -> View:
        """These axes, in this order. The others stay at index 0."""
        return self.laid_out([self.shape[at] for at in order], [self.strides[at] for at in order])

    def restored(self, order: Sequence[int]) -> View:
        """Undoes `axes(order)`."""
        return self.axes(sorted(range(len(order)), key=order.__getitem__))

    def inserted(self, axis: int, *sizes: Size) -> View:
        """With new axes, along which it repeats."""
        shape, strides = self.shape, self.strides
        return self.laid_out(
            shape[:axis] + sizes + shape[axis:], strides[:axis] + (0,) * len(sizes) + strides[axis:]
        )

    def sliced(self, axis: int, start: Size, count: Size, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(
            self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + start * self.strides[axis]
        )

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape of equal count, or None if that takes a copy.

        Each new axis, from the innermost, is cut from the end of a run. It can't span two.
        """
        if self.is_contiguous:
            return self.laid_out(shape, strides_of(shape))
        runs, strides = list(self.runs), list[Size]()
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            rest = exact_quotient(runs[-1][0], size) if runs else None
            if rest is None:
                return None
            stride = runs.pop()[1]
            strides.append(stride)
            if rest != 1:
                runs.append((rest, stride * size))
        return None if runs else self.laid_out(shape, strides[::-1])

    def memory_order(self) -> tuple[int, ...] | None:
        """The order of axes that makes this contiguous, if there is one."""
        if self.is_contiguous:
            return tuple(range(len(self.shape)))
        left = [at for at, size in enumerate(self.shape) if size != 1]
        order: list[int] = []
        extent: Size = 1
        while left:
            axis = next((at for at in left if self.strides[at] == extent), None)
            if axis is None:
                return None
            left.remove(axis)
            order.insert(0, axis)
            extent = extent * self.shape[axis]
        return (*(at for at, size in enumerate(self.shape) if size == 1), *order)


def new_view(dtype: DType, shape: Sequence[Size], constant: Array | None = None) -> View:
    shape = tuple(shape)
    return View(Buffer(dtype, count_of(shape), constant), dtype, shape, strides_of(shape))


def merged_axes(first: View, second: View) -> tuple[View, View]:
    """Two views of one shape, with as few axes as the strides of both allow."""
    axes: list[tuple[Size, Size, Size]] = []
    for size, one, other in zip(first.shape, first.strides, second.strides):
        if size != 1:
            joins = axes and axes[-1][1:] == (one * size, other * size)
            axes.append((size * axes.pop()[0] if joins else size, one, other))
    shape, ones, others = ([axis[at] for axis in axes] for at in range(3))
    return first.laid_out(shape, ones), second.laid_out(shape, others)


# Symbolic arithmetic is slow, and a model has few distinct shapes.
@lru_cache(1024)
def count_of(shape: Shape) -> Size:
    return dims.product(shape)


@lru_cache(1024)
def strides_of(shape: Shape) -> Shape:
    return tuple(count_of(shape[at + 1 :]) for at in range(len(shape)))


@lru_cache(1024)
def runs_of(shape: Shape, strides: Shape) -> Runs:
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(shape, strides):
        if size != 1:
            if runs and runs[-1][1] == stride * size:
                size = size * runs.pop()[0]
            runs.append((size, stride))
    return tuple(runs)


@lru_cache(1024)
def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if `b` divides `a` whatever the symbols stand for."""
    if a == b:
        return 1
    quotient = dims.quotient(a, b)
    return quotient if quotient * b == a else None
