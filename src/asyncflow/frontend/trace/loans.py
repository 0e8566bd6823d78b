"""Finds the objects that keep an array's memory, such as a pandas Series, and would miss a traced write.

Code that the tracer can't see into gets a *loan*: the same memory by way of a base of its own, which lives
for exactly as long as the loan or any view of it does.
"""

import gc
import sys
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from asyncflow.frontend.trace.locations import current_location, trace_error, traced_line
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Array


class _Base:
    def __init__(self, array: Array, owner: Array) -> None:
        # As bare bytes, since the interface can't name every dtype.
        bare = array if array.dtype.hasobject else array.view(f"V{array.itemsize}")
        self.__array_interface__, self._owner = bare.__array_interface__, owner


def rebased(array: Array, owner: Array) -> Array:
    """The same elements, in an array that keeps `owner` alive instead of its own base."""
    return np.asarray(_Base(array, owner)).view(array.dtype)


def _can_rebase(array: Array) -> bool:
    """The interface can't describe a StringDType, or every record that holds objects."""
    return not array.dtype.hasobject or array.dtype.kind == "O"


def borrow(root: Tracer, array: Array) -> None:
    """For a new root whose memory may be an object's. Its own views then add no reference to that."""
    if array.flags.writeable and _can_rebase(array):
        root.array, root.borrowed = rebased(array, array), (array, traced_line() or current_location())


def _has_other_holders(root: Tracer) -> bool:
    # A link is held by the one before it, by `link` and by the call that counts; the first, by the root too.
    link: Any = root.borrowed and root.borrowed[0]
    expected = 4
    while link is not None:
        # Another library's tensor may share its storage in a way that no count shows.
        is_tensor = hasattr(link, "__array__") and not isinstance(link, np.ndarray)
        if is_tensor or sys.getrefcount(link) > expected:
            return True
        link, expected = link.obj if isinstance(link, memoryview) else getattr(link, "base", None), 3
    return False


def lend(x: Tracer, array: Array) -> Array:
    """`array`, which has the contents of `x`, for code that may keep it."""
    if x.root.refusal is not None or not _can_rebase(array):
        return array
    loan = rebased(array, array)
    note_keeper(x, loan.base)
    return loan


def note_keeper(x: Tracer, keeper: Any) -> None:
    keepers = vars(x.root).setdefault("keepers", WeakValueDictionary())
    keepers[traced_line() or current_location(), id(keeper)] = keeper


def check_not_kept(root: Tracer) -> None:
    """For a root whose memory is about to stop showing its contents."""
    if root.keepers or _has_other_holders(root):
        gc.collect()  # What keeps it may be garbage.
    if root.borrowed and _has_other_holders(root):
        raise trace_error(
            f"this array shares memory with what it was made from at {root.borrowed[1]}, which wouldn't see "
            "a traced write to it, or one in a traced branch or loop. Write to a .copy() of it"
        )
    for location, _ in root.keepers:
        raise trace_error(
            f"an object made at {location} still holds this array, and wouldn't see a traced write to it, or "
            "one in a traced branch or loop. Give that object a .copy(), or make it in an @af.op"
        )
