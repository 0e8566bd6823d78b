"""When an op may reuse its operand's memory, though values never change.

An array may be *overwritten* if nothing else refers to it. Every view, reader and caller holds a reference,
so CPython's count of them decides that, under any schedule.

An array may be *lengthened* even while others read it, since they don't see past its end. It must be the tip
of a store: the start of a larger array, whose rest no other op has claimed.
"""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.ir import Array

# A new store has twice the length that is needed, so an element is copied twice on average.
MIN_CAPACITY = 16


class _Memory(np.ndarray[Any, Any]):
    """What a store is a view of. NumPy keeps a plain view of a subclass as the base of its own views."""

    # The tip, by its id and the axis. An op claims the rest of the store by popping it, which is atomic.
    tips: dict[tuple[int, int], "weakref.ref[Array]"]


def _references(holder: Sequence[Any]) -> int:
    return sys.getrefcount(holder[0]) if hasattr(sys, "getrefcount") else -1


_ONE = _references([object()]) if hasattr(sys, "getrefcount") else -2


def is_unshared(holder: Sequence[Any]) -> bool:
    """Whether `holder[0]` is an array whose memory can be reached through that place alone."""
    if _references(holder) != _ONE or type(holder[0]) is not np.ndarray:
        return False
    array = holder[0]
    if array.base is None:
        return bool(array.flags.owndata)
    if _references([array.base]) != _ONE + 1 or type(array.base) is not np.ndarray:
        return False
    has_no_repeats = array.flags.c_contiguous or array.strides == array.base.strides
    return bool(has_no_repeats and (array.base.flags.owndata or type(array.base.base) is _Memory))


def is_alone(holder: Sequence[Any]) -> bool:
    """Whether nothing else refers to `holder[0]`."""
    return _references(holder) == _ONE


def claimed_store(x: Array, axis: int, length: int) -> Array:
    """A contiguous array that starts with `x`, and is the caller's to fill up to that length."""
    store: Any = x.base
    if type(memory := getattr(store, "base", None)) is _Memory and store.shape[axis] >= length:
        tip = memory.tips.pop((id(x), axis), None)
        if tip is not None and tip() is x:
            return store  # type: ignore[no-any-return]
    memory = _Memory((*x.shape[:axis], max(2 * length, MIN_CAPACITY), *x.shape[axis + 1 :]), x.dtype)
    memory.tips = {}
    store = memory.view(np.ndarray)
    store[(slice(None),) * axis + (slice(x.shape[axis]),)] = x
    return store  # type: ignore[no-any-return]


def new_tip(store: Array, axis: int, length: int) -> Array:
    """Gives up the claim on a store, which is now filled to that length."""
    tip = store[(slice(None),) * axis + (slice(length),)]
    store.base.tips[id(tip), axis] = weakref.ref(tip)  # type: ignore[union-attr]
    return tip


def store_to_read(x: Array, axis: int) -> Array:
    """A contiguous array that starts with `x` along that axis, if there is one. Otherwise `x`."""
    store: Any = x.base
    if x.flags.c_contiguous or type(getattr(store, "base", None)) is not _Memory:
        return x
    shape = (*store.shape[:axis], x.shape[axis], *store.shape[axis + 1 :])
    is_start = (x.shape, x.strides, x.dtype) == (shape, store.strides, store.dtype)
    return store if is_start and x.ctypes.data == store.ctypes.data else x
