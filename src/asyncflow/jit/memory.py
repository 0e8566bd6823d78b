"""Memory for kernels: scratch arenas that calls borrow, and weights packed into panels."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from asyncflow.ir import Array, DType
from asyncflow.jit.views import View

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


class Panels:
    """A constant stack of matrices, as `[*stack, panel, row, column]`."""

    def __init__(self, source: Array, packed: Array) -> None:
        self.source = source  # Kept, since its address is this object's key.
        self.packed = packed


class Packer:
    def __init__(self, expected_bytes: int) -> None:
        """One block for all the weights leaves only one huge page partly used."""
        self._next_chunk = expected_bytes
        self._free = np.empty(0, np.uint8)

    def panels(
        self, view: View, width: int, in_pairs: bool, transform: Callable[[Array], Array] = np.asarray
    ) -> Panels:
        """Packs a constant's view, whose sizes are all known. All programs that need it share the result."""
        assert view.buffer is not None and view.buffer.constant is not None
        source, layout = view.buffer.constant, np.array([view.shape, view.strides], np.int64)
        start = int(view.offset) * source.itemsize  # type: ignore[arg-type]
        key = (source.ctypes.data, source.dtype, start, layout.tobytes(), width, in_pairs, transform)
        found = _packed.get(key)
        if found is None:
            matrices: Array = np.ndarray(layout[0], source.dtype, source, start, layout[1] * source.itemsize)
            found = _packed[key] = Panels(
                source, self._pack(_paired(matrices) if in_pairs else transform(matrices), width)
            )
        return found

    def _pack(self, matrices: Array, width: int) -> Array:
        *stack, depth, columns = matrices.shape
        whole, rest = divmod(columns, width)
        packed = self._zeros((*stack, whole + bool(rest), depth, width), matrices.dtype)
        strips = matrices[..., : whole * width].reshape(*stack, depth, whole, width)
        packed[..., :whole, :, :] = strips.swapaxes(-2, -3)
        if rest:
            packed[..., whole, :, :rest] = matrices[..., whole * width :]
        return packed

    def _zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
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


def _paired(matrices: Array) -> Array:
    """Each two rows of small integers as one row of int16 pairs."""
    halves = [matrices[..., row::2, :].astype(np.int16) for row in range(2)]
    return np.ascontiguousarray(np.stack(halves, axis=-1)).view(np.int32)[..., 0]
