"""Floats as integers in the same order, and a heap of such keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncflow.backends.cpu.llvm.emit import Function
from asyncflow.backends.cpu.llvm.values import Val
from asyncflow.ir import INT64, DType


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def ordered(x: Any) -> Any:
    """Generated floats or NumPy's, as integers that compare as they do. Adding 0 gives both zeros one key."""
    bits = (x + 0).viewed(key_dtype(x.dtype)) if isinstance(x, Val) else (x + 0).view(key_dtype(x.dtype))
    width = 8 * x.dtype.itemsize
    return bits ^ ((bits >> (width - 1)) & (2 ** (width - 1) - 1))


class Heap:
    """Entries of a few int64 at the start of a kernel's scratch space. The largest tuple is at the root."""

    def __init__(self, f: Function, words: int) -> None:
        self.f, self.words, self.start = f, words, f.parameters[2].pointer()
        if f.name != "sink":  # That takes the heap as its third parameter, as a kernel does.
            Heap(f.module.function("sink", 3 + words), words)._emit_sink()

    def __getitem__(self, at: Val | int) -> list[Val]:
        return [self.start[at * self.words + word] for word in range(self.words)]

    def __setitem__(self, at: Val | int, entry: Sequence[Val]) -> None:
        for word, value in enumerate(entry):
            self.start[at * self.words + word] = value

    def sink(self, size: Val, hole: Val | int, entry: Sequence[Val]) -> None:
        """Puts the entry in the hole, or below it."""
        self.f.call("sink", size, hole, self.start.address, *entry, returns=INT64)

    def settle(self, size: Val) -> None:
        """Makes a heap of entries in any order."""
        with self.f.loop(0, parents := size >> 1) as done:
            parent = parents - 1 - done
            self.sink(size, parent, self[parent])

    def pop(self, left: Val) -> list[Val]:
        """The root of a heap that then has `left` entries."""
        root = self[0]
        self.sink(left, 0, self[left])
        return root

    def _emit_sink(self) -> None:
        size, first_hole, _, *entry = self.f.parameters
        hole = self.f.variable(first_hole)
        with self.f.repeat() as leave_if:
            left = 2 * hole.value + 1
            leave_if(left >= size)
            child = left + _is_larger(self[(left + 1).at_most(size - 1)], self[left]).to(INT64)
            leave_if(~_is_larger(self[child], entry))
            self[hole.value] = self[child]
            hole.value = child
        self[hole.value] = entry


def _is_larger(a: Sequence[Val], b: Sequence[Val]) -> Val:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | (a[0].equals(b[0]) & _is_larger(a[1:], b[1:]))
