"""Memory for kernels: scratch arenas that calls borrow, and weights packed into panels."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from asyncflow.ir import Array, DType

ALIGNMENT = 64
HUGE_PAGE = 2**21
# A larger arena goes back to the system when its call ends. Clearing its pages anew costs a few per cent.
MAX_KEPT_ARENA = 64 * 2**20
# An arena of this size or less is kept even when calls come to need far less.
ALWAYS_KEPT_ARENA = 8 * 2**20
MAX_KEPT_ARENAS = 16
# Weights this large lie one after another in huge pages, in the order of their use.
MIN_POOLED_WEIGHTS = 2**17
WEIGHTS_CHUNK = 32 * 2**20

_arenas: list[Array] = []
_packed: weakref.WeakValueDictionary[tuple[Any, ...], "Panels"] = weakref.WeakValueDictionary()


def _pages(size: int) -> Array:
    """Bytes straight from the system, which gets them back when the array goes."""
    is_huge = size >= HUGE_PAGE // 2
    try:
        memory = mmap.mmap(-1, -(-size // HUGE_PAGE) * HUGE_PAGE if is_huge else size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"can't allocate {size} bytes") from error
    if is_huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, (size + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE)
    return np.frombuffer(memory, np.uint8)


def borrow_arena(size: int) -> Array:
    with suppress(IndexError):
        arena = _arenas.pop()
        if size <= len(arena) <= max(4 * size, ALWAYS_KEPT_ARENA):
            return arena
        del arena
    return _pages(size + size // 8)


def return_arena(arena: Array) -> None:
    if len(arena) <= MAX_KEPT_ARENA and len(_arenas) < MAX_KEPT_ARENAS:
        _arenas.append(arena)


class Pool:
    """Memory for weights, which lie one after another."""

    def __init__(self, expected_bytes: int) -> None:
        """One block for all the weights leaves only one huge page partly used."""
        self._next_chunk = expected_bytes
        self._free = np.empty(0, np.uint8)

    def panels(self, shape: tuple[int, ...], width: int, dtype: DType) -> Array:
        """Zeros for a stack of matrices, as `[*stack, panel, row, column]`."""
        *stack, depth, columns = shape
        return self.zeros((*stack, -(-columns // width), depth, width), dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = int(np.prod(shape)) * dtype.itemsize
        if size < MIN_POOLED_WEIGHTS:
            memory = np.zeros(size + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :]
        else:
            if len(self._free) < size:
                self._free, self._next_chunk = _pages(max(size, self._next_chunk)), WEIGHTS_CHUNK
            memory = self._free
            self._free = memory[-(-size // ALIGNMENT) * ALIGNMENT :]
        return memory[:size].view(dtype).reshape(shape)


class Arrangement(NamedTuple):
    """How a kernel wants a constant's elements, before they are cut into panels."""

    dtype: DType
    shape: tuple[int, ...]
    make: Callable[[Array], Array]


def fill_panels(panels: Array, matrices: Array) -> None:
    (*stack, depth, columns), width = matrices.shape, panels.shape[-1]
    whole, rest = divmod(columns, width)
    strips = matrices[..., : whole * width].reshape(*stack, depth, whole, width)
    panels[..., :whole, :, :] = strips.swapaxes(-2, -3)
    if rest:
        panels[..., whole, :, :rest] = matrices[..., whole * width :]


class Panels:
    """The place for a constant stack of matrices. It is zeros until `fill`."""

    def __init__(self, source: Array, arrangement: Arrangement, packed: Array) -> None:
        self.packed = packed
        # Its address is in this object's key, which stands only as long as the memory there does.
        self.owner = weakref.ref(source.base if isinstance(source.base, np.ndarray) else source)
        self._pending: tuple[Array, Arrangement] | None = source, arrangement

    def fill(self) -> None:
        if self._pending is not None:
            source, arrangement = self._pending
            fill_panels(self.packed, arrangement.make(source))
            self._pending = None


class Packer:
    """Hands out places that are filled once the code is made, so that LLVM can leave memory first."""

    def __init__(self, expected_bytes: int) -> None:
        self._pool = Pool(expected_bytes)
        self.placed: list[Panels] = []

    def panels(self, source: Array, width: int, arrangement: Arrangement) -> Array:
        """The place for a constant, which all programs that need it share."""
        key = (source.ctypes.data, source.dtype, source.shape, source.strides, width, arrangement)
        found = _packed.get(key)
        if found is None or found.owner() is None:
            packed = self._pool.panels(arrangement.shape, width, arrangement.dtype)
            found = _packed[key] = Panels(source, arrangement, packed)
        self.placed.append(found)
        return found.packed
